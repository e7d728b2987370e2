"""Random combinations of `train`'s features, each held against the float64 trainer. A seed names one for good."""

import dataclasses
import itertools
import math
import random

from tests.support.commands import assert_same_metrics, assert_same_weights, execute
from tests.support.models import load, logprobs, make_rollouts, read_jsonl, with_keep_sets, with_top_k, write_jsonl
from tests.support.oracle import DENSE, Oracle
from tests.support.ranks import on_ranks

STEPS = 4
# With the usual epsilon, Adam turns the rounding error of a gradient near 0 into a full step.
BASE = {"steps": STEPS, "batch_size": 8, "lr": 1e-3, "adam_eps": 1e-5, "kl_coef": 0.5}
# Bare abs is left out of the loss, where its gradient at a log ratio of 0 is the sign of a rounding error.
ESTIMATORS = {
    "loss": ["k1", "k2", "k3", "low_var_kl", "k1+", "k3+", "abs+", "full", "forward", "jsd"],
    "reward": ["k1", "k2", "k3", "low_var_kl", "abs", "full"],
    "advantage": ["k1", "k2", "k3", "low_var_kl", "abs", "full"],
}
SCHEDULES = {
    "frozen": {},
    "lag": {"kl_penalty_step_lag": 2},
    "step": {"kl_ref_step": 1},
    "reset": {"kl_ref_reset_interval": 2},
    "ema": {"kl_ref_ema_decay": 0.6},
}


@dataclasses.dataclass
class Combination:
    seed: int
    kind: str  # of model
    tied: bool
    reference: str  # a name in SCHEDULES, "checkpoint", "teacher" of another architecture, or "file"
    data: str  # "plain", or what the rollouts also have: "sampler" logprobs or "keep sets"
    method: dict  # the options that decide the result
    legs: list  # (ranks, the step to stop at, the options that mustn't change the result); each resumes the last


def draw(seed, *, most_ranks=4):
    rng = random.Random(seed)
    kind = rng.choice(["llama", "qwen2", "qwen3", "qwen3_moe"])
    reference = rng.choice([*SCHEDULES, "checkpoint", "teacher", "file"])
    data = rng.choice(["plain", "sampler", "sampler", "plain" if reference == "file" else "keep sets"])
    method = {**_term(rng, reference, data), **_controller(rng), **_loss(rng, data), **SCHEDULES.get(reference, {})}
    # A resume can't change these two.
    lasting = {"distributed_optimizer": rng.random() < 0.4, "ep": rng.choice([1, 2]) if kind == "qwen3_moe" else 1}
    stops = [rng.randrange(1, STEPS), STEPS] if rng.random() < 0.6 else [STEPS]
    legs = []
    for stop in stops:
        ranks, layout = _layout(rng, kind, lasting["ep"], most_ranks)
        legs.append((ranks, stop, {**layout, **lasting}))
    return Combination(seed, kind, rng.random() < 0.3, reference, data, method, legs)


def _term(rng, reference, data):
    placement = rng.choice(["loss", "loss", "reward", "advantage"])
    estimator = rng.choice(ESTIMATORS[placement])
    options = {"kl_placement": placement, "kl_estimator": estimator}
    if estimator == "jsd":
        options["kl_jsd_beta"] = rng.choice([0.1, 0.5, 0.8])
    if estimator in DENSE and reference == "file":
        options["kl_rest"] = rng.choice(["tail", "renormalize"])
    if placement == "loss":
        options["kl_off_policy_ratio"] = rng.random() < 0.7
    elif data == "sampler" and estimator not in DENSE:
        options["kl_source"] = rng.choice(["learner", "sampler"])
    if placement == "reward":
        options["kl_reward_level"] = rng.choice(["token", "sequence"])
    return options


def _controller(rng):
    target = {"kl_target": rng.choice([0.003, 0.03, 0.3])}
    rule = rng.choice([{}, target, target, {**target, "kl_horizon": 16}])
    return {**rule, "kl_unit": rng.choice(["token", "sequence_mean", "sequence_sum"])}


def _loss(rng, data):
    mode = rng.choice(["token-mean", "seq-mean-token-mean", "seq-mean-token-sum", "seq-mean-token-sum-norm"])
    options = {"aggregation": mode, "optimizer_steps": rng.choice([1, 1, 2]), "temperature": rng.choice([1.0, 0.8])}
    if mode.endswith("norm"):
        options["norm_length"] = 12
    if data == "sampler" and rng.random() < 0.5:
        options["recompute_old_logprobs"] = True
        if correction := rng.choice([None, "token-truncate", "token-mask", "sequence-truncate", "sequence-mask"]):
            options.update(importance_sampling=correction, importance_threshold=3.0)
    return options


def _layout(rng, kind, ep, most_ranks):
    splits = itertools.product([1, 2], [1, 2], [1, 2], [1, 2, 3])
    fitting = [sizes for sizes in splits if math.prod(sizes) <= most_ranks and sizes[2] * sizes[3] % ep == 0]
    tp, pp, cp, dp = rng.choice(fitting)
    layout = {"tp": tp, "pp": pp, "cp": cp, "vpp": rng.choice([1, pp])}
    layout["sequence_parallel"] = tp > 1 and (kind == "qwen3_moe" or rng.random() < 0.5)
    for name in ("packed", "overlap", "calculate_per_token_loss", "recompute_activations"):
        layout[name] = rng.random() < 0.4
    by_tokens = layout["packed"] and rng.random() < 0.5
    layout |= {"max_tokens": 48} if by_tokens else {"micro_batch_size": rng.choice([2, 3, 8])}
    layout |= rng.choice([{}, {}, {"kl_fused_head": False}, {"kl_recompute_logits": True}, {"kl_backend": "torch"}])
    return tp * pp * cp * dp, layout


def _inputs(case, tiny):
    """The model, the rollouts, and the options that name the reference: for `train`, and for the float64 trainer."""
    shape = {"tie_word_embeddings": case.tied}
    model = tiny(case.kind, **shape)
    rows = make_rollouts(16, seed=case.seed, sampler=load(model) if case.data == "sampler" else None)
    if case.data == "keep sets":
        rows = with_keep_sets(rows, case.seed)
    if case.reference in SCHEDULES:
        return model, rows, {}, {}
    other = tiny("qwen3", hidden_size=48) if case.reference == "teacher" else tiny(case.kind, drift=0.02, **shape)
    if case.reference != "file":
        return model, rows, {"ref_model": other}, {"ref_model": other}
    teacher, temperature = load(other), case.method["temperature"]
    rows = [{**row, "temperature": temperature} for row in rows]
    if case.method["kl_estimator"] in DENSE:
        return model, with_top_k(rows, teacher, 6, temperature), {}, {}
    rows = [{**row, "ref_logprobs": logprobs(teacher, row, temperature).tolist()} for row in rows]
    return model, rows, {}, {"ref_model": other}


def check(case, tiny, folder):
    """Every step's metrics, and the weights at the end."""
    model, rows, ours, theirs = _inputs(case, tiny)
    output = folder / "run"
    given = {**BASE, **case.method, **ours, "model": model, "rollouts": write_jsonl(folder / "rollouts.jsonl", rows)}
    for index, (ranks, stop, layout) in enumerate(case.legs):
        ending = {"save_interval": 0} if stop == STEPS else {"steps": stop, "export": False}
        on_ranks(ranks, execute, "train", output=output, resume=index > 0, **{**given, **layout, **ending})
    oracle = Oracle(model, rows, **BASE, **case.method, **theirs)
    assert_same_metrics(read_jsonl(output / "metrics.jsonl"), oracle.run(), estimator=oracle.estimator)
    assert_same_weights(output, oracle)
