"""Hugging Face checkpoints in Megatron, through `score`, against transformers in float64."""

import json
import shutil

import pytest
import safetensors.torch
import torch
import transformers

from megatron_kl.app.model.folder import ModelFiles
from megatron_kl.mcore.hf.architecture import Architecture
from tests.support.commands import assert_same_metrics, assert_same_weights, execute, refusal
from tests.support.models import distributions, load, logprobs, make_rollouts, read_jsonl, write_jsonl
from tests.support.oracle import Oracle
from tests.support.ranks import on_ranks

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 3.0, "original_max_position_embeddings": 16}


def score(tmp_path, ranks, rows, **options):
    paths = {"rollouts": write_jsonl(tmp_path / "in.jsonl", rows), "output": tmp_path / "out.jsonl"}
    on_ranks(ranks, execute, "score", **paths, **options)
    return read_jsonl(paths["output"])


@torch.no_grad()
def check_scores(scored, rows, policy, reference, temperature=1.0):
    for got, row in zip(scored, rows, strict=True):
        p, q = (distributions(model, row, temperature) for model in (policy, reference))
        expected = {"entropy": -(p.exp() * p).sum(-1), "kl": (p.exp() * (p - q)).sum(-1)}
        expected.update(
            policy_logprobs=logprobs(policy, row, temperature), ref_logprobs=logprobs(reference, row, temperature)
        )
        assert {name: got[name] for name in [*row, "temperature"]} == {**row, "temperature": temperature}
        torch.testing.assert_close(
            {name: torch.tensor(got[name]).double() for name in expected}, expected, rtol=0, atol=1e-4
        )


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3}, "shard_size": "20KB"}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}, "rms_norm_eps": 0.01}),
        ("qwen2", {"tie_word_embeddings": True}),
        ("qwen3_moe", {"norm_topk_prob": False}),
    ],
    ids=["llama3-sharded", "linear-rope", "qwen2-tied", "qwen3-moe"],
)
def test_architectures_at_tp2_pp2_against_another_architecture(tiny, tmp_path, kind, changes):
    policy, reference, rows = tiny(kind, **changes), tiny("qwen3", hidden_size=16), make_rollouts(7)
    rows[3].update(response_ids=[], loss_mask=[], note={"kept": ["as it is"]})
    layout = {
        "tp": 2,
        "pp": 2,
        "sequence_parallel": kind == "qwen3_moe" or None,
        "batch_size": 5,
        "micro_batch_size": 2,
    }
    scored = score(tmp_path, 4, rows, model=policy, ref_model=reference, temperature=0.7, **layout)
    check_scores(scored, rows, load(policy), load(reference), 0.7)


def _in_turn(jobs):
    for command, options in jobs:
        execute(command, **options)


def test_mistral_with_a_window_and_wide_heads_is_scored_trained_and_exported(tiny, tmp_path):
    policy = tiny("mistral", num_hidden_layers=2, sliding_window=3, head_dim=16)
    reference = tiny("mistral", num_hidden_layers=2, sliding_window=None)
    rows = make_rollouts(4)
    common = {"model": policy, "rollouts": write_jsonl(tmp_path / "in.jsonl", rows)}
    layouts = [{"tp": 2}, {"cp": 2, "packed": True}]
    jobs = [
        ("score", {**common, **layout, "ref_model": reference, "output": tmp_path / f"{number}.jsonl"})
        for number, layout in enumerate(layouts)
    ]
    training = {"steps": 2, "batch_size": 4, "lr": 1e-3, "adam_eps": 1e-5, "kl_coef": 0.5}
    jobs.append(("train", {**common, **training, "cp": 2, "save_interval": 0, "output": tmp_path / "run"}))
    on_ranks(2, _in_turn, jobs)
    for number in range(len(layouts)):
        check_scores(read_jsonl(tmp_path / f"{number}.jsonl"), rows, load(policy), load(reference))
    oracle = Oracle(policy, rows, **training)
    assert_same_metrics(read_jsonl(tmp_path / "run" / "metrics.jsonl"), oracle.run(), estimator=oracle.estimator)
    assert_same_weights(tmp_path / "run", oracle)


@pytest.mark.parametrize("changes", [{}, {"sliding_window": None}, {"layer_types": ["full_attention"] * 2}], ids=str)
def test_a_mistral_config_means_what_it_does_to_transformers(changes):
    sizes = {
        "vocab_size": 9,
        "hidden_size": 64,
        "intermediate_size": 8,
        "num_hidden_layers": 2,
        "num_attention_heads": 16,
    }
    ours = Architecture.from_config({"model_type": "mistral", **sizes, **changes})
    theirs = transformers.MistralConfig(**sizes)
    assert (ours.kv_heads, ours.head_dim, ours.max_length) == (8, theirs.head_dim, theirs.max_position_embeddings)
    assert ours.sliding_window == (None if changes else theirs.sliding_window)


@pytest.mark.download
@pytest.mark.parametrize(("ranks", "layout"), [(3, {"tp": 3}), (2, {"pp": 2})], ids=["tp3", "pp2"])
@pytest.mark.slow
def test_smollm2(tmp_path, ranks, layout):
    files = ModelFiles(SMOL)
    ids = files.tokenizer.encode(
        "The capital of France is Paris, which lies on the Seine and has about two million people."
    )
    rows, model = [{"prompt_ids": ids[:1], "response_ids": ids[1:]}], load(files.folder)
    scored = score(tmp_path, ranks, rows, model=files.folder, ref_model=files.folder, **layout)
    check_scores(scored, rows, model, model)
    assert "".join(scored[0]["response_tokens"]).startswith(" capital of France")


def _export_in_parts(options):
    from megatron_kl.mcore.hf import export

    export._FILE_BYTES = 30_000
    execute("train", **options)


def test_an_export_in_several_files_holds_the_same_weights(tiny, tmp_path):
    options = {"model": tiny("qwen2"), "rollouts": write_jsonl(tmp_path / "in.jsonl", make_rollouts()), "batch_size": 8}
    on_ranks(
        4,
        _export_in_parts,
        {**options, "output": tmp_path / "run", "steps": 1, "lr": 0, "tp": 2, "pp": 2, "save_interval": 0},
    )
    assert len(list((tmp_path / "run" / "hf").glob("*.safetensors"))) > 3
    torch.testing.assert_close(
        load(tmp_path / "run" / "hf").state_dict(), load(tiny("qwen2")).state_dict(), rtol=0, atol=0
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gpt2"}, "'gpt2' isn't supported"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"rope_scaling": {"type": "yarn", "factor": 4}, "rope_parameters": None}, "rope_type='yarn'"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({"attention_bias": True}, "attention_bias"),
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"num_hidden_layers": 5}, "lacks the tensor model.layers.4"),
        ({"num_hidden_layers": 3}, "unexpected tensor model.layers.3"),
        ({"intermediate_size": 64}, "has shape"),
        ({"tie_word_embeddings": True}, "differs from its embedding"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(tiny, tmp_path, change, message):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    (folder / "config.json").write_text(json.dumps({**json.loads((folder / "config.json").read_text()), **change}))
    with pytest.raises(ValueError, match=message):
        ModelFiles(str(folder))


def test_damaged_and_missing_weights(tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    weights = folder / "model.safetensors"
    assert safetensors.torch.load_file(weights)
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(ValueError, match="damaged or cut short"):
        ModelFiles(str(folder))
    weights.unlink()
    assert "model.safetensors is missing" in refusal(
        2, "score", model=folder, ref_model=folder, rollouts="x", output=tmp_path / "o"
    )
