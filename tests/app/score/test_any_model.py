"""`score` on models that transformers runs, against those models' own logits in float64."""

import logging
import shutil

import pytest
import safetensors.torch
import torch
import transformers

from megatron_kl.app.model.folder import ModelFiles
from tests.mcore.hf.test_folders import configure
from tests.mcore.hf.test_weights import check_scores
from tests.support.commands import execute
from tests.support.folders import refused
from tests.support.models import VOCAB, distributions, load, make_rollouts, read_jsonl, with_keep_sets, write_jsonl
from tests.support.ranks import on_ranks

SMALL = {"num_hidden_layers": 2, "pad_token_id": 0}
# Its frequencies change with the length of the batch, and the rollouts lie on both sides of that length.
LONG_ROPE = {
    "original_max_position_embeddings": 8,
    "rope_parameters": {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [9.0] * 4},
}


def eager(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float64, attn_implementation="eager")


def _score_pairs(folder, pairs):
    for number, options in enumerate(pairs):
        execute("score", rollouts=folder / "in.jsonl", output=folder / f"{number}.jsonl", temperature=0.7, **options)


def test_caps_scales_and_biases_beside_each_other_and_beside_a_mapped_model(tiny, tmp_path):
    capped = tiny("gemma2", **SMALL, head_dim=8, final_logit_softcapping=2.0, attn_logit_softcapping=0.5)
    configure(capped, attn_implementation="someone/kernel", _attn_implementation="someone/kernel")
    pairs = [
        (capped, tiny("cohere", **SMALL, hidden_size=16, logit_scale=0.4)),
        (tiny(num_hidden_layers=2), tiny("phi", **SMALL)),
        (tiny("phi3", **SMALL, **LONG_ROPE), tiny(num_hidden_layers=2, hidden_act="gelu")),
    ]
    rows = make_rollouts(7)
    rows[3].update(response_ids=[], loss_mask=[])
    write_jsonl(tmp_path / "in.jsonl", rows)
    jobs = [{"model": model, "ref_model": other, "batch_size": 6} for model, other in pairs]  # a rank gets no last row
    on_ranks(2, _score_pairs, tmp_path, jobs)
    for number, (model, other) in enumerate(pairs):
        scored = read_jsonl(tmp_path / f"{number}.jsonl")
        assert scored.pop(3)["kl"] == []
        # Without its last token, which `score` doesn't need to feed, a row might get the other frequencies.
        kept = [pair for pair in zip(scored, rows[:3] + rows[4:], strict=True) if _length(pair[1]) != 9]
        check_scores(*zip(*kept, strict=True), eager(model), eager(other), 0.7)


def _length(row):
    return len(row["prompt_ids"]) + len(row["response_ids"])


def _in_small_chunks(folder, pairs):
    from megatron_kl.app.score import heads, loop

    heads._CPU_ROWS = 5
    heads._NARROW = 0
    loop._CPU_PASS_TOKENS = 1
    _score_pairs(folder, pairs)


def test_keep_sets_and_a_top_k_are_the_same_in_megatron_and_in_transformers(tiny, tmp_path):
    policy = tiny(num_hidden_layers=2)
    reference = tiny(num_hidden_layers=2, drift=0.05)
    unmapped = shutil.copytree(reference, tmp_path / "unmapped")
    configure(unmapped, attention_dropout=0.5)
    rows = make_rollouts(6)
    write_jsonl(tmp_path / "in.jsonl", [*with_keep_sets(rows[:4]), *rows[4:]])
    common = {"model": policy, "ref_top_k": 4, "kl_estimator": "jsd"}
    layout = {"tp": 2, "sequence_parallel": True}
    on_ranks(
        2, _in_small_chunks, tmp_path, [{**common, **layout, "ref_model": reference}, {**common, "ref_model": unmapped}]
    )
    first, second = (read_jsonl(tmp_path / f"{number}.jsonl") for number in range(2))
    models = {"policy": load(policy), "ref": load(reference)}
    for ours, theirs in zip(first, second, strict=True):
        assert ours.keys() == theirs.keys()
        for name in ours.keys() - {"keep_ids"}:
            torch.testing.assert_close(ours[name], theirs[name], rtol=0, atol=1e-5)
        for name, model in models.items():
            for token, logprobs in enumerate(distributions(model, ours, 0.7)):
                kept = ours["keep_ids"][token] if "keep_ids" in ours else []
                wanted = logprobs[ours["response_ids"][token]] - (logprobs[kept].logsumexp(0) if kept else 0)
                assert ours[f"{name}_logprobs"][token] == pytest.approx(wanted.item(), abs=1e-4)
                assert ours[f"{name}_argmax"][token] == logprobs.argmax()


class Doubling(torch.nn.Linear):
    def forward(self, hidden):
        return 2 * super().forward(hidden)


def _odd_heads(folder):
    from megatron_kl.app.score.heads import chunks_of_logits
    from megatron_kl.app.score.transformers_model import TransformersModel

    changes = {
        None: lambda model: model.lm_head.register_forward_hook(lambda _, __, logits: (logits / 3).tanh() * 5),
        "it applies clamp": lambda model: model.lm_head.register_forward_hook(lambda _, __, x: x.clamp(max=0.5)),
        "differ from the chunked": lambda model: model.lm_head.register_forward_hook(lambda _, __, x: x.bfloat16()),
        "more than a Linear": lambda model: setattr(model.lm_head, "__class__", Doubling),
        "isn't a Linear": lambda model: setattr(model, "lm_head", torch.nn.Sequential(model.lm_head)),
    }
    ids = torch.arange(14).view(2, 7)
    for reason, change in changes.items():
        change(loaded := load(folder, torch.float32))
        model = TransformersModel(loaded, name="m", vocab_size=VOCAB)
        assert (reason or "gets the chunked head") in model.path()
        head = model.up_to_the_head(ids)
        assert isinstance(head, torch.Tensor) == bool(reason)
        chunks = [chunk.clone() for chunk in chunks_of_logits(head, torch.ones_like(ids).nonzero(), rows=4)]
        torch.testing.assert_close(torch.cat(chunks), loaded(ids).logits.flatten(0, 1).float())


def test_a_head_is_chunked_only_if_that_gives_its_own_logits(tiny):
    on_ranks(1, _odd_heads, tiny(num_hidden_layers=2))


def _refusals(cases):
    logging.disable()
    return [refused(execute, "score", **options) for options in cases]


def test_what_transformers_would_get_wrong_is_refused_on_every_rank(tiny, tmp_path):
    good = tiny("phi", **SMALL)

    def changed(name, **changes):
        folder = shutil.copytree(good, tmp_path / name)
        configure(folder, **changes)
        return {"model": folder}

    pickled = changed("pickled")["model"]
    torch.save(safetensors.torch.load_file(pickled / "model.safetensors"), pickled / "pytorch_model.bin")
    (pickled / "model.safetensors").unlink()
    own_code = changed("code", auto_map={"AutoModelForCausalLM": "own.Own"})
    cases = {
        "on one rank or data-parallel. Leave out --tp": {"tp": 2},
        "Leave out --pp and --packed": {"pp": 2, "packed": True},
        "vocabularies differ": {"model": tiny(vocab_size=102)},
        "have to be in safetensors": {"model": pickled},
        "has code of its own": own_code,
        "doesn't know": changed("unknown", model_type="mine"),
        "quantization_config": changed("quantized", quantization_config={"quant_method": "mxfp4"}),
        "PhiForSequenceClassification, which is no causal": changed(
            "judge", architectures=["PhiForSequenceClassification"]
        ),
        "lacks the tensor model.layers.2": changed("deeper", num_hidden_layers=3),
        "has shape (48,), but config.json implies (64,)": changed("wider", intermediate_size=64),
        "depend on the tokens that follow": changed("both_ways", is_causal=False),
        "short takes 6. Shorten the row": changed("short", max_position_embeddings=6),
    }
    rollouts = write_jsonl(tmp_path / "in.jsonl", make_rollouts())
    common = {"model": good, "ref_model": good, "rollouts": rollouts, "output": tmp_path / "out.jsonl"}
    first, second = on_ranks(2, _refusals, [{**common, **options} for options in cases.values()])
    assert first == second
    for wanted, said in zip(cases, first, strict=True):
        assert wanted in said
    assert not list(tmp_path.glob("out*"))

    # A model that came with code, and that transformers has taken in since, runs as transformers' own.
    configure(own_code["model"], auto_map={"AutoModelForCausalLM": "modeling_phi.PhiForCausalLM"})
    assert ModelFiles(str(own_code["model"]), any_architecture=True).vocab_size == VOCAB
