"""`train --kl-rest sampled`, from our files and from the engines', against the float64 trainer."""

import pytest

from tests.support.commands import _refusal, assert_same_metrics, assert_same_weights, execute
from tests.support.models import distributions, load, logprobs, make_rollouts, read_jsonl, write_jsonl
from tests.support.oracle import Oracle
from tests.support.ranks import on_ranks

K = 30  # of 101 tokens, so that labels lie on both sides
BASE = {"steps": 3, "batch_size": 8, "lr": 1e-3, "adam_eps": 1e-5, "kl_coef": 0.5, "kl_rest": "sampled"}


@pytest.fixture(scope="module")
def given(tiny):
    """Return the student's and the teacher's folders, and rollouts of a sampler that is off by 0.3 nats."""
    model, teacher = tiny(num_hidden_layers=2), tiny(num_hidden_layers=2, drift=0.1)
    return model, teacher, make_rollouts(8, sampler=load(model))


def _scored(rows, teacher, temperature=1.0):
    result = []
    for row in rows:
        top = distributions(teacher, row, temperature).topk(K)
        fields = {"ref_top_ids": top.indices.tolist(), "ref_top_logprobs": top.values.tolist()}
        result.append({**row, **fields, "ref_logprobs": logprobs(teacher, row, temperature).tolist()})
    return result


def _answers(row, teacher):
    """Return what vLLM and SGLang answer when they score the row's whole text."""
    first, *others = row["prompt_ids"] + row["response_ids"]
    everything = distributions(teacher, {"prompt_ids": [first], "response_ids": others})
    vllm, tokens, tops = [None], [[None, first, None]], [None]
    for token, q in zip(others, everything.tolist(), strict=True):
        order = sorted(range(len(q)), key=lambda id_, q=q: -q[id_])
        vllm.append({str(id_): {"logprob": q[id_], "rank": order.index(id_) + 1} for id_ in [token, *order[:K]]})
        tokens.append([q[token], token, None])
        tops.append([[q[id_], id_, None] for id_ in order[:K]])
    sglang = {"prompt_tokens": len(tokens), "input_token_logprobs": tokens, "input_top_logprobs": tops}
    return {"prompt_logprobs": vllm}, {"meta_info": sglang}


def _without(rows, *names):
    return [{name: value for name, value in row.items() if name not in names} for row in rows]


def _in_turn(jobs):
    for command, options in jobs:
        execute(command, **options)


def _check(output, oracle):
    assert_same_metrics(read_jsonl(output / "metrics.jsonl"), oracle.run(), estimator="full")
    assert_same_weights(output, oracle)


@pytest.mark.slow
def test_every_kind_of_file_distils_as_float64_does(given, tmp_path):
    model, teacher, rows = given
    rows = _without(rows, "reward")
    answers = [_answers(row, load(teacher)) for row in rows]
    # A row's own ref_logprobs are another model's, so an engine's teacher must replace them.
    with_other = [{**row, "ref_logprobs": row["logprobs"]} for row in rows]
    for index, name in enumerate(("vllm", "sglang")):
        write_jsonl(tmp_path / f"{name}.jsonl", [a | b[index] for a, b in zip(with_other, answers, strict=True)])
    scoring = {"rollouts": write_jsonl(tmp_path / "plain.jsonl", rows), "output": tmp_path / "ours.jsonl"}
    jobs = [("score", {"model": model, "ref_model": teacher, "ref_top_k": K, **scoring})]
    for name in ("ours", "vllm", "sglang"):
        files = {"rollouts": tmp_path / f"{name}.jsonl", "output": tmp_path / name}
        jobs.append(("train", {**BASE, **files, "model": model, "save_interval": 0}))
    on_ranks(1, _in_turn, jobs)
    for name in ("ours", "vllm", "sglang"):
        _check(tmp_path / name, Oracle(model, _scored(rows, load(teacher)), **BASE, kl_estimator="full"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "first", "second"),
    [
        ({"kl_target": 0.1}, {"tp": 2, "cp": 2, "packed": True, "sequence_parallel": True}, {"pp": 2}),
        (
            {"kl_target": 0.3, "kl_horizon": 16, "recompute_old_logprobs": True, "aggregation": "seq-mean-token-mean"},
            {"kl_fused_head": False, "tp": 2},
            {"kl_backend": "torch", "cp": 2, "micro_batch_size": 3},
        ),
    ],
)
def test_beside_rewards_with_a_target_and_a_resume_in_another_layout(given, tmp_path, method, first, second):
    model, teacher, rows = given
    method = {**BASE, **method, "optimizer_steps": 2, "temperature": 0.8}
    rows = [{**row, "temperature": 0.8} for row in _scored(rows, load(teacher), 0.8)]
    options = {
        **method,
        "model": model,
        "rollouts": write_jsonl(tmp_path / "in.jsonl", rows),
        "output": tmp_path / "run",
    }
    on_ranks(4, execute, "train", **{**options, **first, "steps": 1, "export": False})
    on_ranks(2, execute, "train", **options, **second, resume=True, save_interval=0)
    _check(tmp_path / "run", Oracle(model, rows, **method, kl_estimator="full"))
    assert read_jsonl(tmp_path / "run" / "metrics.jsonl")[-1]["kl/coef"] != BASE["kl_coef"]


def _refusals(cases):
    return [_refusal("train", options) for options in cases]


def test_files_and_flags_that_would_be_biased_are_refused(given, tmp_path):
    model, teacher, rows = given
    rows = _scored(_without(rows, "reward"), load(teacher))
    shifted = [{**row, "ref_logprobs": [value - 1 for value in row["ref_logprobs"]]} for row in rows]
    cases = {
        "line 1: the sampler logprobs are missing": (_without(rows, "logprobs"), {"recompute_old_logprobs": True}),
        "line 8: --kl-rest sampled needs ref_logprobs": (rows[:7] + _without(rows[7:], "ref_logprobs"), {}),
        "ref_logprobs and ref_top_logprobs differ at response token": (shifted, {}),
        "line 1: a sampled rest can't go with keep sets": (
            [{**r, "keep_ids": [[t, 0] for t in r["response_ids"]]} for r in rows],
            {},
        ),
        "needs a teacher's top logprobs": (
            [{**r, "reward": 0} for r in _without(rows, "ref_top_ids", "ref_top_logprobs")],
            {},
        ),
        "were made at temperature 1,": (rows, {"temperature": 0.5}),
        "its estimator is full, not forward": (rows, {"kl_estimator": "forward"}),
        "needs the KL in the loss": (rows, {"kl_placement": "advantage"}),
    }
    jobs = [
        {
            **BASE,
            **options,
            "model": model,
            "rollouts": write_jsonl(tmp_path / f"{n}.jsonl", rows),
            "output": tmp_path / "out",
        }
        for n, (rows, options) in enumerate(cases.values())
    ]
    (messages,) = on_ranks(1, _refusals, jobs)
    for wanted, said in zip(cases, messages, strict=True):
        assert wanted in said
