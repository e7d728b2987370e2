"""Held-out evaluation: what it measures, and that training doesn't notice it."""

import statistics
import sys

import pytest
import torch

from tests.support.commands import assert_identical_weights, execute, refusal
from tests.support.models import distributions, load, make_rollouts, read_jsonl, write_jsonl
from tests.support.oracle import divergence
from tests.support.ranks import on_ranks

TRAINING = [{"prompt_ids": [3 + index] * (1 + index), "part": "train"} for index in range(5)]
HELD_OUT = [{"prompt_ids": [50 + index] * (1 + 2 * index), "part": "test"} for index in range(7)]
NOISY_REWARD = """
import random, numpy, torch
own = random.Random(0)
def judge(response_ids):
    return own.random() + random.random() + numpy.random.rand() + torch.rand(()).item()
"""
RECORDING_REWARD = """
import json
def judge(prompt_ids, response_ids, part):
    if part == "test":
        with open({path!r}, "a") as file:
            file.write(json.dumps(dict(prompt_ids=prompt_ids, response_ids=response_ids)) + "\\n")
    return dict(score=sum(response_ids) % 7, first=response_ids[0])
"""


@pytest.fixture
def options(tmp_path):
    return {
        "prompts": write_jsonl(tmp_path / "train.jsonl", TRAINING),
        "eval_prompts": write_jsonl(tmp_path / "test.jsonl", HELD_OUT),
        "batch_size": 4,
        "max_new_tokens": 4,
        "lr": 1e-3,
        "adam_eps": 1e-5,
        "save_interval": 0,
    }


def _train_each(runs, path=None):
    sys.path.append(str(path))
    for options in runs:
        sys.modules.pop("noisy", None)
        execute("train", **options)


def evaluated(row):
    return {name: value for name, value in row.items() if name.startswith("eval/")}


def test_training_stays_bit_for_bit_as_it_was(tiny, tmp_path, options):
    (tmp_path / "noisy.py").write_text(NOISY_REWARD)
    options.update(model=tiny(), steps=3, kl_target=0.01, max_new_tokens=2, micro_batch_size=4)
    cases = [
        {"reward": "noisy:judge", "kl_penalty_step_lag": 2, "distributed_optimizer": True, "overlap": True},
        {"reward": f"{tmp_path}/noisy.py:judge", "kl_ref_ema_decay": 0.5, "kl_log_initial": True, "pp": 2, "top_k": 9},
    ]
    runs = [
        {**options, **case, **change, "output": tmp_path / f"{name}{index}"}
        for index, case in enumerate(cases)
        for name, change in {"with": {"eval_interval": 2}, "without": {"eval_prompts": None}}.items()
    ]
    on_ranks(2, _train_each, runs, tmp_path)
    for index in range(len(cases)):
        rows = read_jsonl(tmp_path / f"with{index}" / "metrics.jsonl")
        assert ["eval/reward" in row for row in rows] == [False, True, True]
        assert rows[-1]["eval/kl"] > 0
        rest = [{name: row[name] for name in row.keys() - evaluated(row).keys()} for row in rows]
        assert rest == read_jsonl(tmp_path / f"without{index}" / "metrics.jsonl")
        assert_identical_weights(tmp_path / f"with{index}", tmp_path / f"without{index}")


def test_the_figures_are_those_of_transformers_in_any_layout(tiny, tmp_path, options):
    # A fifth of the tokens end a response, so the lengths differ.
    model, reference = tiny(eos_token_id=list(range(20))), tiny(drift=0.05)
    options.update(model=model, ref_model=reference, steps=1, kl_estimator="full", temperature=0.8)
    layouts = {
        "dp": {"sample_batch_size": 3},
        "tp": {"tp": 2},
        "cp": {"cp": 2, "packed": True, "kl_unit": "sequence_mean"},
    }
    runs = []
    for name, layout in layouts.items():
        (tmp_path / f"{name}.py").write_text(RECORDING_REWARD.format(path=str(tmp_path / f"{name}.jsonl")))
        runs.append({**options, **layout, "reward": f"{tmp_path}/{name}.py:judge", "output": tmp_path / name})
    on_ranks(2, _train_each, runs)

    seen = read_jsonl(tmp_path / "dp.jsonl")
    teacher = load(reference)
    expected = {}
    by_sequence = {}
    for prefix, weights, rows in [("eval/initial/", model, seen[:7]), ("eval/", tmp_path / "dp" / "hf", seen[7:])]:
        assert sorted(row["prompt_ids"] for row in rows) == [row["prompt_ids"] for row in HELD_OUT]
        policy = load(weights)
        kls = [divergence(distributions(policy, row, 0.8), distributions(teacher, row, 0.8), "full") for row in rows]
        responses = [row["response_ids"] for row in rows]
        expected[prefix + "kl"] = torch.cat(kls).mean().item()
        by_sequence[prefix + "kl"] = statistics.fmean(kl.mean().item() for kl in kls)
        expected[prefix + "reward"] = statistics.fmean(sum(ids) % 7 for ids in responses)
        expected[prefix + "reward/first"] = statistics.fmean(ids[0] for ids in responses)
        expected[prefix + "response_length"] = statistics.fmean(map(len, responses))
        expected[prefix + "truncated"] = statistics.fmean(ids[-1] >= 20 for ids in responses)
    assert 0 < expected["eval/truncated"] < 1
    assert by_sequence["eval/kl"] != pytest.approx(expected["eval/kl"], rel=1e-3)
    for name, layout in layouts.items():
        (row,) = read_jsonl(tmp_path / name / "metrics.jsonl")
        wanted = expected | by_sequence if "kl_unit" in layout else expected
        assert evaluated(row) == pytest.approx(wanted, rel=1e-4), name


def test_distilling_from_a_file_has_a_held_out_kl_and_no_reward(tiny, tmp_path, options):
    rows = [{**row, "reward": None} for row in make_rollouts()]
    options.update(prompts=None, rollouts=write_jsonl(tmp_path / "in.jsonl", rows), steps=1, output=tmp_path / "run")
    on_ranks(1, execute, "train", **options, model=tiny(), ref_model=tiny("qwen3"))
    (row,) = read_jsonl(tmp_path / "run" / "metrics.jsonl")
    assert row["eval/reward"] is None
    assert row["eval/kl"] > 0.1


def test_a_run_with_no_reference_and_no_signal_says_so_once(tiny, tmp_path, options):
    (tmp_path / "r.py").write_text("def judge(response_ids): return 0.25")
    write_jsonl(options["eval_prompts"], [*HELD_OUT, TRAINING[3]])
    options.update(reward=f"{tmp_path}/r.py:judge", kl_coef=0, lr=0, steps=2, output=tmp_path / "run")
    (said,) = on_ranks(1, execute, "train", **options, model=tiny(eos_token_id=None))
    for words in ("100% of the responses were cut off", "no group has any signal", "test.jsonl, line 8"):
        assert sum(words in message for message in said) == 1, said
    last = read_jsonl(tmp_path / "run" / "metrics.jsonl")[-1]
    assert (last["eval/reward"], last["eval/kl"]) == (0.25, None)


def test_an_evaluation_with_nothing_to_measure_is_refused(tiny, tmp_path, options):
    options.update(prompts=None, rollouts=write_jsonl(tmp_path / "in.jsonl", make_rollouts()), kl_coef=0)
    assert "nothing to measure" in refusal(1, "train", **options, model=tiny(), output=tmp_path / "run")


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"prompt_ids": [101], "part": "test"}, "token id 101"),
        ({"prompt_ids": [1] * 40, "part": "test"}, "raise --max-tokens"),
        ({"prompt_ids": [1]}, "needs 'part'"),
    ],
)
def test_held_out_prompts_are_checked_before_the_first_step(tiny, tmp_path, options, bad, message):
    write_jsonl(options["eval_prompts"], [*HELD_OUT, bad])
    (tmp_path / "r.py").write_text(RECORDING_REWARD.format(path=str(tmp_path / "seen.jsonl")))
    options.update(model=tiny(), reward=f"{tmp_path}/r.py:judge", packed=True, max_tokens=30, output=tmp_path / "run")
    said = refusal(1, "train", **options)
    assert "test.jsonl, line 8" in said
    assert message in said
    assert not (tmp_path / "run" / "metrics.jsonl").exists()
