"""The layout never changes the answer: every one is held against float64 on transformers, and against one rank."""

import functools
import itertools
import math

import pytest

from tests.support import commands
from tests.support.commands import assert_same_metrics, assert_same_weights, train
from tests.support.models import load, make_rollouts, write_jsonl
from tests.support.oracle import Oracle

# With the usual epsilon, Adam turns the rounding error of a gradient near 0 into a full step.
BASE = {"steps": 3, "batch_size": 8, "lr": 1e-3, "adam_eps": 1e-5, "kl_coef": 0.5, "temperature": 0.8}
ADAPTIVE = {"kl_target": 0.05, "kl_horizon": 16}


def ranks_of(layout):
    return math.prod(layout.get(name, 1) for name in ("tp", "pp", "cp", "dp"))


def run(tmp_path, model, rows, layout, **options):
    flags = {name: value for name, value in layout.items() if name != "dp"}
    rollouts = write_jsonl(tmp_path / "rollouts.jsonl", rows)
    output = tmp_path / f"run-{len(list(tmp_path.iterdir()))}"
    flags = {"micro_batch_size": None if "max_tokens" in flags else 3, **flags}
    return train(ranks_of(layout), output, model=model, rollouts=rollouts, **flags, **options), output


def check(tmp_path, model, rows, layout, **options):
    got, output = run(tmp_path, model, rows, layout, **options)
    oracle = Oracle(model, rows, **options)
    assert_same_metrics(got, oracle.run(), estimator=oracle.estimator)
    assert_same_weights(output, oracle)
    return got


@pytest.mark.slow(both_versions=True)
@pytest.mark.parametrize("unit", ["token", "sequence_mean", "sequence_sum"])
def test_tp2_pp2_dp2_equals_one_rank_with_the_controller_in_its_linear_range(tiny, tmp_path, unit):
    model, rows = tiny(), make_rollouts()
    options = {**BASE, "lr": 1e-5, "steps": 4, "ref_model": tiny(drift=0.02), "kl_unit": unit}
    target = 1.1 * Oracle(model, rows, **{**options, "steps": 1}).run()[0]["kl/mean"]
    options.update(kl_target=target, kl_horizon=16)
    one, _ = run(tmp_path, model, rows, {"micro_batch_size": 8}, **options)
    many, _ = run(tmp_path, model, rows, {"tp": 2, "pp": 2, "dp": 2}, **options)
    assert all(row["kl/mean"] >= 0.01 and 0.01 < abs(row["kl/mean"] / target - 1) < 0.2 for row in one)
    assert one[-1]["kl/coef"] < 0.95 * one[0]["kl/coef"]
    assert_same_metrics(many, one)
    assert_same_metrics(one, Oracle(model, rows, **options).run())


LAYOUTS = [
    ("llama", {}),
    ("llama", {"pp": 2, "vpp": 2}),
    ("llama", {"pp": 4, "kl_fused_head": False}),
    ("qwen3", {"tp": 2, "sequence_parallel": True, "kl_recompute_logits": True}),
    ("qwen3", {"tp": 2, "kl_backend": "triton", "micro_batch_size": 8}),
    ("llama", {"tp": 2, "pp": 2, "kl_backend": "torch"}),
    ("qwen2", {"cp": 2, "calculate_per_token_loss": True}),
    ("llama", {"packed": True, "max_tokens": 40, "recompute_activations": True}),
    ("llama", {"dp": 2, "distributed_optimizer": True, "overlap": True}),
    ("llama", {"dp": 3, "overlap": True, "calculate_per_token_loss": True}),
    ("qwen3_moe", {"dp": 4, "ep": 2, "distributed_optimizer": True}),
    ("qwen3_moe", {"tp": 2, "dp": 2, "ep": 2, "sequence_parallel": True}),
    ("tied", {"dp": 2, "distributed_optimizer": True, "overlap": True}),
    ("tied", {"pp": 2, "vpp": 2, "dp": 2, "distributed_optimizer": True, "overlap": True}),
    ("tied", {"tp": 2, "pp": 2, "cp": 2, "sequence_parallel": True, "packed": True}),
]


@pytest.mark.parametrize(("kind", "layout"), LAYOUTS, ids=lambda v: v if isinstance(v, str) else "-".join(v) or "one")
def test_layout_with_a_lagged_reference(tiny, tmp_path, kind, layout):
    model = tiny(tie_word_embeddings=True) if kind == "tied" else tiny(kind)
    got = check(tmp_path, model, make_rollouts(16), layout, **BASE, **ADAPTIVE, kl_penalty_step_lag=1)
    assert got[-1]["kl/mean"] > 1e-3


@pytest.mark.parametrize("layout", [{"dp": 2, "pp": 2}, {"cp": 2, "packed": True}, {"dp": 2, "cp": 2}], ids=str)
def test_ranks_with_no_scored_token(tiny, tmp_path, layout):
    # The only scored tokens are the first of one long sequence: one DP rank has them, and one CP rank.
    rows = make_rollouts(4)
    for row in rows:
        row.update(prompt_ids=[5], loss_mask=[0] * len(row["response_ids"]))
    rows[0].update(response_ids=list(range(16)), loss_mask=[1] * 3 + [0] * 13)
    options = {**BASE, **ADAPTIVE, "batch_size": 4, "ref_model": tiny(drift=0.02), "kl_unit": "sequence_mean"}
    check(tmp_path, tiny(), rows, layout, **options)


SPLIT = {"dp": 2, "cp": 2, "packed": True}
METHODS = [
    {"kl_ref_step": 1},
    {"kl_ref_reset_interval": 2},
    {"kl_ref_ema_decay": 0.6},
    {"kl_estimator": "full", "kl_penalty_step_lag": 1},
    {"kl_estimator": "full", "kl_ref_ema_decay": 0.6, "optimizer_steps": 2},
    {"kl_estimator": "k3", "aggregation": "seq-mean-token-mean", "optimizer_steps": 3},
    {"kl_estimator": "k2", "aggregation": "seq-mean-token-sum", "calculate_per_token_loss": True},
    {"aggregation": "seq-mean-token-sum-norm", "norm_length": 12, "calculate_per_token_loss": True},
    {"kl_placement": "reward", "optimizer_steps": 2},
    {"kl_placement": "reward", "kl_reward_level": "sequence", "kl_unit": "sequence_sum"},
    {"kl_placement": "advantage", "recompute_old_logprobs": True, "optimizer_steps": 2},
    {"kl_placement": "advantage", "kl_source": "sampler"},
    {"recompute_old_logprobs": True, "importance_sampling": "token-truncate", "importance_threshold": 1.2},
    {
        "recompute_old_logprobs": True,
        "importance_sampling": "sequence-mask",
        "importance_threshold": 3,
        "optimizer_steps": 2,
    },
]


@pytest.mark.slow(both_versions=True)
@pytest.mark.parametrize("method", METHODS, ids=lambda method: "-".join(map(str, method.values())))
def test_method_on_packed_sequences_split_over_dp_and_cp(tiny, tmp_path, method):
    rows = make_rollouts(16, sampler=load(tiny()))
    check(tmp_path, tiny(), rows, SPLIT, **{**BASE, **ADAPTIVE, "temperature": 1.0, **method})


def test_exact_kl_against_another_checkpoint_under_tp_sp_and_pp(tiny, tmp_path):
    options = {**BASE, **ADAPTIVE, "kl_estimator": "full", "ref_model": tiny(drift=0.02)}
    check(tmp_path, tiny(), make_rollouts(), {"tp": 2, "pp": 2, "sequence_parallel": True}, **options)


@pytest.mark.parametrize(("dtype", "tolerance"), [("bf16", 0.05), ("fp16", 0.01)])
def test_half_precision_is_close_to_one_rank_and_to_float64(tiny, tmp_path, dtype, tolerance):
    model, rows = tiny(), make_rollouts()
    options = {**BASE, **ADAPTIVE, "ref_model": tiny(drift=0.05)}
    half = {"dtype": dtype, "initial_loss_scale": 256}
    one, _ = run(tmp_path, model, rows, half, **options)
    many, output = run(
        tmp_path, model, rows, {**half, "tp": 2, "pp": 2, "dp": 2, "distributed_optimizer": True}, **options
    )
    assert_same_metrics(many, one, tolerance)
    # Only the first step: from then on, half-precision weights are rounded and the oracle's aren't.
    assert_same_metrics(one[:1], Oracle(model, rows, **options).run()[:1], tolerance)
    assert one[-1]["kl/mean"] < 0.9 * one[0]["kl/mean"]
    assert {tensor.element_size() for tensor in commands.exported(output).values()} == {2}


def test_an_fp16_overflow_advances_the_reference_but_not_the_coefficient(tiny, tmp_path):
    options = {**BASE, **ADAPTIVE, "steps": 12, "kl_penalty_step_lag": 2, "dtype": "fp16", "initial_loss_scale": 2**22}
    got, _ = run(tmp_path, tiny(), make_rollouts(), {"pp": 2, "dp": 2}, **options)
    skipped = [row for row in got if row["skipped"]]
    assert 2 < len(skipped) < 9
    assert [row["kl/ref_step"] for row in got] == [0, 0, *range(10)]
    for row, after in itertools.pairwise(got):
        assert (row["grad_norm"] is None) == bool(row["skipped"])
        assert (after["kl/coef"] == row["kl/coef"]) == (bool(row["skipped"]) or row["kl/mean"] == 0)
    assert got[-1]["loss_scale"] == 2 ** (22 - len(skipped))


@pytest.fixture(scope="module")
def sampled_on_one_rank(tiny, tmp_path_factory):
    """The options of a sampling run for a kind of model, and its metrics on one rank, which the layouts share."""

    @functools.cache
    def options_and_metrics(kind):
        tmp = tmp_path_factory.mktemp("sampled")
        (tmp / "reward.py").write_text("def score(response_ids):\n    return sum(response_ids) / 100\n")
        prompts = write_jsonl(tmp / "prompts.jsonl", [{"prompt_ids": list(range(3, 4 + 2 * n))} for n in range(4)])
        model = tiny(kind, eos_token_id=list(range(8)))
        options = {**BASE, "steps": 2, "model": model, "prompts": prompts, "reward": f"{tmp}/reward.py:score"}
        options.update(max_new_tokens=10, group_size=2, sample_batch_size=3, export=False)
        return options, train(1, tmp / "one", **options)

    return options_and_metrics


@pytest.mark.parametrize(
    "layout",
    [
        {"tp": 2, "pp": 2, "dp": 2},
        {"pp": 2, "vpp": 2},
        {"tp": 2, "cp": 2, "sequence_parallel": True},
        {"dp": 2, "ep": 2},
    ],
    ids=str,
)
def test_sampling_is_the_same_in_every_layout_and_is_what_gets_scored(sampled_on_one_rank, tmp_path, layout):
    options, one = sampled_on_one_rank("qwen3_moe" if "ep" in layout else "llama")
    many = train(ranks_of(layout), tmp_path / "many", **options, **{k: v for k, v in layout.items() if k != "dp"})
    assert_same_metrics(many, one, keys=("reward", "response_length", "grad_norm", "kl/mean"))
    assert all(1 < row["response_length"] < 10 and row["mismatch/max_abs_diff"] < 1e-4 for row in many)


def test_decoding_and_training_at_one_length_under_cp(tmp_path):
    options = {"model": "builtin", "prompts": "builtin", "reward": "count-up", "max_new_tokens": 7, "batch_size": 4}
    one, two = (train(cp, tmp_path / str(cp), **options, steps=2, cp=cp) for cp in (1, 2))
    assert_same_metrics(two, one, keys=("reward", "grad_norm"))
