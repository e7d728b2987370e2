"""The contract's steps that cost a few numbers a token, in plain torch. Any back end may use them."""

from typing import NamedTuple

import torch
from torch import Tensor

from megatron_kl.ops.divergences import Dense, divergence_of, is_dense
from megatron_kl.ops.estimators import estimate
from megatron_kl.ops.kernels.contract import SAVED, Merged, Targets, Upstream, by_name
from megatron_kl.ops.softmax import combine, entropy_of, weighted


def _require(good: Tensor, *, values: Tensor, live: Tensor, message: str) -> None:
    bad = live & ~good
    if not bad.is_cpu:
        torch._assert_async(~bad.any(), message)
    elif bad.any():
        raise ValueError(f"{message}: got {values[bad][0].item()}")


def check_values(targets: Targets) -> None:
    """Refuse labels outside the vocabulary and temperatures that aren't positive, with no host sync on a GPU."""
    live = targets.live()
    labels = targets.labels.long()
    message = f"a label is outside the vocabulary of {targets.vocab_size} tokens (mask it, or set it to -100)"
    _require((labels >= 0) & (labels < targets.vocab_size), values=labels, live=live, message=message)
    if (temperatures := targets.temperatures) is not None:
        good = (temperatures > 0) & temperatures.isfinite()
        _require(good, values=temperatures, live=live, message="a temperature is not finite and > 0")


def merge(targets: Targets, *, stats: Tensor) -> Merged:
    if not stats.is_cpu:
        check_values(targets)
    shards = by_name(targets.statistics(), stats)
    inverse = targets.inverse_temperature()
    policy = combine(
        maxima=shards["maximum"], totals=shards["total"], targets=shards["target"], inverse_temperature=inverse
    )
    logprobs = policy.label_exponent - policy.log_total
    kl = torch.zeros_like(logprobs)
    saved = dict.fromkeys(SAVED, kl)
    saved.update(
        maximum=policy.maximum, log_total=policy.log_total, logprob=logprobs, rest_share=policy.rest / policy.total
    )
    if targets.entropy:
        saved["entropy"] = entropy_of(policy, totals=shards["total"], moments=shards["moment"])
    if targets.estimator is not None:
        divergence = divergence_of(targets.estimator)
        if isinstance(divergence, Dense):
            kl, for_backward = divergence.formula(policy, shards, inverse)
            saved.update(for_backward)
        else:
            assert targets.ref_logprobs is not None
            old = None if targets.old_logprobs is None else targets.old_logprobs.float()
            result = estimate(
                targets.estimator, logprobs=logprobs, ref_logprobs=targets.ref_logprobs.float(), old_logprobs=old
            )
            kl = result.value
            saved["slope"] = result.slope
    live = targets.live()
    return Merged(
        logprobs=torch.where(live, logprobs, 0),
        entropy=torch.where(live, saved["entropy"], 0),
        kl=torch.where(live, kl, 0),
        live=live,
        saved=torch.where(live, torch.stack([saved[name] for name in SAVED]), 0),
    )


class Coefficients(NamedTuple):
    """With z = (x - maximum) / t, the gradient is e^z (constant + by_exponent z + by_gap (x - r)) off the label.

    Each is fp32 [T], or None for a term that is absent.
    """

    maximum: Tensor
    constant: Tensor
    by_exponent: Tensor | None
    by_gap: Tensor | None
    at_label: Tensor


def gradient_coefficients(targets: Targets, *, saved: Tensor, upstream: Upstream) -> Coefficients:
    """The contract's gradient, with all that is the same along a row multiplied out."""
    row = by_name(SAVED, saved)
    inverse = targets.inverse_temperature()
    scale = inverse * (-row["log_total"]).exp()  # p / t = scale e^z
    label_probability = row["logprob"].exp()
    dense = is_dense(targets.estimator)

    of_logprob = torch.zeros_like(scale) if upstream.logprobs is None else upstream.logprobs
    if upstream.kl is not None and not dense:
        of_logprob = of_logprob + upstream.kl * row["slope"]
    constant = -of_logprob
    at_label = of_logprob * row["rest_share"]

    by_exponent = None
    if upstream.entropy is not None:
        constant = constant + upstream.entropy * (row["log_total"] - row["entropy"])
        at_label = at_label - upstream.entropy * weighted(label_probability, row["logprob"] + row["entropy"])
        by_exponent = -upstream.entropy * scale

    by_gap = None
    if upstream.kl is not None and dense:
        constant = constant - upstream.kl * row["mean_gap"]
        at_label = at_label + upstream.kl * weighted(label_probability, row["label_gap"])
        by_gap = upstream.kl * scale * inverse

    return Coefficients(
        maximum=row["maximum"],
        constant=constant * scale,
        by_exponent=by_exponent,
        by_gap=by_gap,
        at_label=at_label * inverse,
    )
