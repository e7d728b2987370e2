"""Sampling ragged prompts, against transformers in float64, and where a response ends."""

import json
import math

import pytest
import tokenizers
import torch

from megatron_kl.app import cli
from megatron_kl.app.model.folder import ModelFiles
from megatron_kl.app.model.layout import Layout
from megatron_kl.app.train.stop_criteria import StopCriteria
from tests.support.commands import trained_tokenizer
from tests.support.models import distributions, load
from tests.support.ranks import on_ranks

NEW_TOKENS = 5
TEMPERATURE = 0.7
# Two are equal, and one is the start of another. The longest has the padding's id in it.
RAGGED = [[7], [*range(90)], [5, 6, 7], [*range(20, 50)], [5, 6, 7], [5, 6]]
EVEN = [[index, 8, 9] for index in range(len(RAGGED))]
UNIFORMS = torch.rand(len(RAGGED), NEW_TOKENS, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def _sample(cases):
    """For each case, this rank's rows of RAGGED with their responses, and its passes for those and for EVEN."""
    from megatron.core import parallel_state

    from megatron_kl.app.model import build
    from megatron_kl.app.train.sampling import sample
    from megatron_kl.mcore.model.chunks import Chunks

    results = []
    for folder, flags in cases:
        layout = Layout(**flags)
        build.start_model_parallel(layout)
        chunks = Chunks(build.build_model(folder, layout))
        passes = []
        chunks.models[0].register_forward_hook(lambda *_, passes=passes: passes.append(1))
        rows = range(chunks.dp_cp.rank(), len(RAGGED), chunks.dp_cp.size())
        counts = []
        for prompts in (EVEN, RAGGED):
            passes.clear()
            settings = {"temperature": TEMPERATURE, "vocab_size": 101, "has_ended": [lambda _: False] * len(rows)}
            responses = sample(chunks, [prompts[row] for row in rows], UNIFORMS[rows], **settings)
            counts.append(len(passes))
        results.append((dict(zip(rows, responses, strict=True)), counts))
        parallel_state.destroy_model_parallel()
    return results


def test_ragged_prompts_take_one_pass_a_token_and_give_the_samples_of_transformers(tiny):
    llama3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}
    cases = [
        (tiny(), {}),
        (tiny("mistral", sliding_window=3), {}),
        (tiny(rope_scaling={"rope_type": "llama3", **llama3}), {"cp": 2}),
        (tiny(tie_word_embeddings=True), {"pp": 2, "vpp": 2}),
        (tiny("qwen2"), {"pp": 2}),
        (tiny("qwen3"), {"tp": 2, "sequence_parallel": True}),
        (tiny("qwen3_moe"), {"ep": 2}),
    ]
    for (folder, _), *ranks in zip(cases, *on_ranks(2, _sample, cases), strict=True):
        model = load(folder)
        for responses, counts in ranks:
            assert counts == [NEW_TOKENS, NEW_TOKENS]
            for row, response in responses.items():
                logprobs = distributions(
                    model, {"prompt_ids": RAGGED[row], "response_ids": response.tokens}, TEMPERATURE
                )
                assert response.tokens == (logprobs.exp().cumsum(-1) <= UNIFORMS[row, :, None]).sum(-1).tolist()
                expected = logprobs[range(NEW_TOKENS), response.tokens].tolist()
                assert response.logprobs == pytest.approx(expected, abs=1e-5)


def first_ending(model, stop, text):
    """The tokens of `text` that are trained on, as text, and what the reward sees."""
    stops = StopCriteria(model, stop)
    tokens = model.tokenizer.encode(text, add_special_tokens=False)
    has_ended = stops.watcher()
    end = next((end for end, token in enumerate(tokens, 1) if has_ended(token)), math.inf)
    return None if end == math.inf else (model.tokenizer.decode(tokens[:end]), stops.text(tokens[:end]))


def test_a_stop_string_may_span_tokens_or_end_inside_one(tiny, tmp_path):
    model = ModelFiles(str(trained_tokenizer(tiny(vocab_size=300, eos_token_id=0), tmp_path / "model")))
    assert [model.tokenizer.decode([token]) for token in model.tokenizer.encode("the answer")] == ["the", " answer"]
    cases = [
        (["e answer"], "the answer is", ("the answer", "the answer")),
        (["ans"], "the answer is", ("the answer", "the ans")),
        (["swer", "he a"], "the answer is", ("the answer", "the a")),
        (["\n\n"], "xy" * 20 + "\nz\n\nz", ("xy" * 20 + "\nz\n\n",) * 2),
        (["\N{SNOWMAN}"], "北京" * 9 + "\N{SNOWMAN}z", ("北京" * 9 + "\N{SNOWMAN}",) * 2),
        (["<turn>"], "the<turn> answer", ("the<turn>", "the")),
        (["never"], "the<end> answer", ("the<end>", "the")),
        (["never"], "the answer", None),
    ]
    assert [first_ending(model, stop, text) for stop, text, _ in cases] == [expected for *_, expected in cases]


def test_a_stop_string_is_found_in_a_long_run_of_byte_tokens(tiny, tmp_path):
    folder = trained_tokenizer(tiny(vocab_size=300, eos_token_id=299), tmp_path / "model")
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {" word": 256}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.decoder = tokenizers.decoders.ByteFallback()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))
    assert first_ending(ModelFiles(str(folder)), ["\n"], "北京" * 9 + "\n北") == ("北京" * 9 + "\n",) * 2
    # A byte that makes no character spoils the decoded text of the whole run of bytes around it.
    has_ended = StopCriteria(ModelFiles(str(folder)), ["ab"]).watcher()
    assert [has_ended(token) for token in [*b"x\xff", 256, *b"ab"]] == [False] * 4 + [True]


@pytest.mark.parametrize(
    ("written", "flags", "expected"),
    [
        ("</answer>", [], ["</answer>"]),
        ('["\\n\\n", "a, b", 42, none]', [], ["\n\n", "a, b", "42", "none"]),
        ("[x, y]", ["--stop", " z", "--stop=---"], [" z", "---"]),
    ],
)
def test_stop_strings_arrive_as_they_were_written(tmp_path, written, flags, expected):
    (tmp_path / "config.yaml").write_text(f"stop: {written}\n")
    given = ["train", "--config", str(tmp_path / "config.yaml"), *flags]
    given += ["--model", "m", "--prompts", "p", "--reward", "exact", "--output", "o"]
    assert cli.parse(given)[1].stop == expected
