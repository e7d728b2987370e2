"""The contract's steps that cost a few numbers a token, in plain torch. Any back end may use them."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_kl._support import LEAST_TEMPERATURE, MOST_TEMPERATURE
from megatron_kl.ops import dense
from megatron_kl.ops.divergences import Dense, divergence_of
from megatron_kl.ops.estimators import estimate
from megatron_kl.ops.kernels.contract import LOWEST, MIXTURE, Merged, Upstream, by_name, saved_names
from megatron_kl.ops.request import Request
from megatron_kl.ops.softmax import combine, entropy_of, weighted


def require(good: Tensor, *, values: Tensor, message: str) -> None:
    """Raise on a CPU, with the first of `values` that isn't `good`. Assert on a GPU, with no host sync."""
    if not good.is_cpu:
        torch._assert_async(good.all() if good.dim() else good, message)  # all() of one value is a launch too
    elif not good.all():
        raise ValueError(f"{message}: got {values[~good][0].item()}")


def check_values(request: Request) -> None:
    """Refuse labels outside the vocabulary and temperatures that aren't positive."""
    masked = ~request.live()
    labels = request.labels.long()
    message = f"a label is outside the vocabulary of {request.vocab_size} tokens (mask it, or set it to -100)"
    require(masked | ((labels >= 0) & (labels < request.vocab_size)), values=labels, message=message)
    if (temperatures := request.temperatures) is not None:
        good = (temperatures.float() >= LEAST_TEMPERATURE) & (temperatures.float() <= MOST_TEMPERATURE)
        require(masked | good, values=temperatures, message="a temperature is not finite and > 0, from 1e-18 to 1e18")


def merge(request: Request, *, stats: Tensor) -> Merged:
    if not stats.is_cpu:
        check_values(request)
    shards = by_name(request.statistics(), stats)
    inverse = request.inverse_temperature()
    policy = combine(
        maxima=shards["maximum"], totals=shards["total"], label_logits=shards["target"], inverse_temperature=inverse
    )
    logprobs = policy.label_exponent - policy.log_total
    kl = torch.zeros_like(logprobs)
    saved = dict.fromkeys(saved_names(request), kl)
    saved.update(
        maximum=policy.maximum,
        log_total=policy.log_total,
        logprob=logprobs,
        off_label_share=policy.off_label / policy.total,
    )
    if request.entropy:
        saved["entropy"] = entropy_of(policy, totals=shards["total"], moments=shards["moment"])
    if request.estimator is not None:
        divergence = divergence_of(request.estimator)
        if isinstance(divergence, Dense):
            kl, for_backward = divergence.formula(policy, shards, inverse)
            saved.update(for_backward)
        else:
            assert request.ref_logprobs is not None
            old = None if request.old_logprobs is None else request.old_logprobs.float()
            result = estimate(
                request.estimator, logprobs=logprobs, ref_logprobs=request.ref_logprobs.float(), old_logprobs=old
            )
            kl = result.value
            saved["slope"] = result.slope
    live = request.live()
    return Merged(
        logprobs=torch.where(live, logprobs, 0),
        entropy=torch.where(live, saved["entropy"], 0),
        kl=torch.where(live, kl, 0),
        live=live,
        saved=torch.where(live, torch.stack(list(saved.values())), 0),
    )


def merge_mixture(request: Request, *, first: Merged, sums: Tensor) -> Merged:
    """Take the JSD's second round, from every shard's `shard_mixture`, [tp, MIXTURE, T]."""
    saved = by_name(saved_names(request), first.saved)
    kl, for_backward = dense.jsd(saved, by_name(MIXTURE, sums), beta=request.jsd_beta)
    saved.update(for_backward)
    return Merged(
        logprobs=first.logprobs.clone(),  # an operator may not return its arguments
        entropy=first.entropy.clone(),
        kl=torch.where(first.live, kl, 0),
        live=first.live.clone(),
        saved=torch.where(first.live, torch.stack(list(saved.values())), 0),
    )


def normalizer(request: Request, merged: Merged) -> Tensor:
    """log sum e^(x / t) in float64, which keeps the digits of both of its terms. It is 0 where masked."""
    row = by_name(saved_names(request), merged.saved)
    value = row["maximum"].double() * request.inverse_temperature() + row["log_total"]
    return torch.where(merged.live, value.masked_fill(row["maximum"] == LOWEST, -math.inf), 0)


class Coefficients(NamedTuple):
    """With z = (x - maximum) / t and z' = (r - ref_maximum) / t, the gradient off the label is

        e^z (constant + by_exponent z + by_gap t (z - z') + by_mixture log(p / M)) + by_reference e^z'

    where log(p / q) = z - z' + log_ratio. Each is fp32 [T], or None for a term that is absent.
    """

    maximum: Tensor
    constant: Tensor
    at_label: Tensor
    by_exponent: Tensor | None = None
    by_gap: Tensor | None = None
    by_reference: Tensor | None = None
    by_mixture: Tensor | None = None
    ref_maximum: Tensor | None = None
    log_ratio: Tensor | None = None


def gradient_coefficients(request: Request, *, saved: Tensor, upstream: Upstream) -> Coefficients:
    """Return the contract's gradient, with all that is the same along a row multiplied out."""
    row = by_name(saved_names(request), saved)
    inverse = request.inverse_temperature()
    scale = inverse * (-row["log_total"]).exp()  # p / t = scale e^z
    label_probability = row["logprob"].exp()
    term = request.term()
    optional = {}

    grad_logprob = torch.zeros_like(scale) if upstream.logprobs is None else upstream.logprobs
    if upstream.kl is not None and term is None:
        grad_logprob = grad_logprob + upstream.kl * row["slope"]
    constant = -grad_logprob
    at_label = grad_logprob * row["off_label_share"]

    if upstream.normalizer is not None:
        constant = constant + upstream.normalizer
        at_label = at_label + upstream.normalizer * label_probability

    if upstream.entropy is not None:
        constant = constant + upstream.entropy * (row["log_total"] - row["entropy"])
        at_label = at_label - upstream.entropy * weighted(label_probability, row["logprob"] + row["entropy"])
        optional["by_exponent"] = -upstream.entropy * scale

    if upstream.kl is not None and term is not None:
        optional["ref_maximum"] = row["ref_maximum"]
    if upstream.kl is not None and term == "reference":
        constant = constant + upstream.kl
        at_label = at_label + upstream.kl * (row["ref_off_label_share"] - row["off_label_share"])
        optional["by_reference"] = -upstream.kl * inverse * (-row["ref_log_total"]).exp()
    elif upstream.kl is not None and term is not None:
        grad_gap = upstream.kl if term == "gap" else upstream.kl * (1 - request.jsd_beta)
        constant = constant - grad_gap * row["mean_gap"]
        at_label = at_label + grad_gap * weighted(label_probability, row["label_gap"])
        if term == "gap":
            optional["by_gap"] = grad_gap * scale * inverse
        else:
            optional["by_mixture"] = grad_gap * scale
            optional["log_ratio"] = row["ref_log_total"] - row["log_total"]

    return Coefficients(maximum=row["maximum"], constant=constant * scale, at_label=at_label * inverse, **optional)
