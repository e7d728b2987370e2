"""`train` and `score` on the strict device, against float64 on transformers."""

import pytest

from tests.mcore.hf.test_weights import check_scores
from tests.support.commands import assert_identical_weights, assert_same_metrics, execute, trained_tokenizer
from tests.support.models import distributions, load, make_rollouts, read_jsonl, write_jsonl
from tests.support.oracle import Oracle
from tests.support.strict_device import on_strict_ranks

# With the usual epsilon, Adam turns the rounding error of a gradient near 0 into a full step.
BASE = {"steps": 2, "batch_size": 4, "lr": 1e-3, "adam_eps": 1e-5, "kl_coef": 0.5, "temperature": 0.8, "dtype": "fp32"}
SMALL = {"num_hidden_layers": 2}


def _in_turn(jobs):
    for command, options in jobs:
        execute(command, **options)


def check_run(output, model, rows, options):
    oracle = Oracle(model, rows, **options)
    assert_same_metrics(read_jsonl(output / "metrics.jsonl"), oracle.run(), estimator=oracle.estimator)
    trained = dict(load(output / "hf").named_parameters())
    for name, value in oracle.policy.named_parameters():
        assert (trained[name] - value).abs().mean() < 3e-5, name


def test_a_saved_run_resumes_exactly(tiny, tmp_path):
    model = tiny(**SMALL, tie_word_embeddings=True)
    rows = make_rollouts(8)
    options = {**BASE, "steps": 3, "kl_target": 0.05, "kl_horizon": 16, "kl_penalty_step_lag": 1}
    layout = {"distributed_optimizer": True, "overlap": True, "kl_backend": "torch"}
    run = {**options, **layout, "model": model, "rollouts": write_jsonl(tmp_path / "in.jsonl", rows), "resume": True}
    jobs = [
        ("train", {**run, "output": tmp_path / "whole", "save_interval": 0}),
        ("train", {**run, "output": tmp_path / "parts", "steps": 2, "export": False}),
        ("train", {**run, "output": tmp_path / "parts"}),
    ]
    on_strict_ranks(2, _in_turn, jobs)
    check_run(tmp_path / "whole", model, rows, options)
    assert read_jsonl(tmp_path / "parts" / "metrics.jsonl") == read_jsonl(tmp_path / "whole" / "metrics.jsonl")
    assert_identical_weights(tmp_path / "parts", tmp_path / "whole")


def test_score_and_distillation_from_a_teacher_and_from_its_top_k(tiny, tmp_path):
    model = tiny(**SMALL)
    teacher = tiny("qwen3", **SMALL, hidden_size=48)
    rows = [{name: row[name] for name in ("prompt_ids", "response_ids", "loss_mask")} for row in make_rollouts(4)]
    rollouts = write_jsonl(tmp_path / "in.jsonl", rows)
    scored = tmp_path / "scored.jsonl"
    live = {**BASE, "ref_model": teacher, "kl_estimator": "jsd"}
    stored = {**BASE, "kl_estimator": "forward"}
    scoring = {"ref_model": teacher, "ref_top_k": 5, "temperature": 0.8, "dtype": "fp32"}
    run = {"model": model, "save_interval": 0, "kl_backend": "torch"}
    jobs = [
        ("score", {**scoring, "model": model, "rollouts": rollouts, "output": scored, "tp": 2}),
        (
            "train",
            {**live, **run, "rollouts": rollouts, "output": tmp_path / "live", "tp": 2, "sequence_parallel": True},
        ),
        ("train", {**stored, **run, "rollouts": scored, "output": tmp_path / "stored", "cp": 2, "packed": True}),
    ]
    on_strict_ranks(2, _in_turn, jobs)
    check_scores(read_jsonl(scored), rows, load(model), load(teacher), 0.8)
    check_run(tmp_path / "live", model, rows, live)
    check_run(tmp_path / "stored", model, read_jsonl(scored), stored)


def test_sampling_from_ragged_prompts_over_a_pipeline(tiny, tmp_path):
    model = trained_tokenizer(tiny(**SMALL, vocab_size=300, eos_token_id=0), tmp_path / "model")
    prompts = write_jsonl(tmp_path / "in.jsonl", [{"prompt": "the"}, {"prompt": "what comes after seven"}])
    (tmp_path / "reward.py").write_text("def judge(response, **_):\n    return sum(map(ord, response)) % 101 / 101\n")
    sampling = {"prompts": prompts, "reward": f"{tmp_path}/reward.py:judge", "group_size": 2, "max_new_tokens": 3}
    run = {**BASE, **sampling, "top_k": 20, "model": model, "pp": 2, "save_interval": 0, "kl_backend": "torch"}
    on_strict_ranks(2, execute, "train", **run, save_rollouts=True, output=tmp_path / "run")
    rows = read_jsonl(tmp_path / "run" / "rollouts.jsonl")
    for row in rows[: BASE["batch_size"]]:
        everything = distributions(load(model), row, BASE["temperature"])
        assert [sorted(kept) for kept in row["keep_ids"]] == everything.topk(20).indices.sort().values.tolist()
        tokens = zip(everything, row["response_ids"], row["keep_ids"], strict=True)
        expected = [(logprobs[token] - logprobs[kept].logsumexp(0)).item() for logprobs, token, kept in tokens]
        assert row["logprobs"] == pytest.approx(expected, abs=1e-5)
    check_run(tmp_path / "run", model, rows, BASE)
