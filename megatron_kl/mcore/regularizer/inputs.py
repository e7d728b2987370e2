"""What the forward step passed to the model for one micro-batch, checked."""

import dataclasses

import torch
from torch import Tensor

from megatron_kl._support import warn_once
from megatron_kl.mcore.model.intercept import Arguments
from megatron_kl.mcore.model.request import Request
from megatron_kl.ops import groups
from megatron_kl.ops.estimators import check_like
from megatron_kl.ops.kernels.contract import IGNORE_LABEL
from megatron_kl.ops.picks import check_picks
from megatron_kl.rl.sequences import Sequences

_PLACEHOLDER = -9999.0  # what OpenAI-style servers write for a logprob that they don't have
_ROUNDING = 1e-4  # of a logprob that should be 0
_PICKS = ("ref_top_ids", "ref_top_logprobs", "keep_ids", "keep_offsets")


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Inputs:
    """Tensors are [b, s], as this rank holds them.

    Attributes:
        labels: The tokens to score.
        mask: Which of them are scored.
        sequences: Reductions over whole sequences, packed or not, across context-parallel ranks.
        sampler_logprobs: The sampler's logprobs, if the forward step passed any.
        precomputed_logprobs: The reference's logprobs, if the forward step passed any.
        ref_top_ids: The ids [b, s, K] of a top-k reference, if the forward step passed one.
        ref_top_logprobs: Its logprobs [b, s, K].
        keep_ids: The flat ids of the sets that the tokens were sampled from, if the forward step passed any.
        keep_offsets: Where each token's set begins and ends: b * s + 1 offsets, row by row.
    """

    labels: Tensor
    mask: Tensor
    sequences: Sequences
    sampler_logprobs: Tensor | None
    precomputed_logprobs: Tensor | None
    ref_top_ids: Tensor | None = None
    ref_top_logprobs: Tensor | None = None
    keep_ids: Tensor | None = None
    keep_offsets: Tensor | None = None


def logprobs_request(inputs: Inputs, *, temperature: float) -> Request:
    """Every pass starts from this, so all logprobs of a token are over the same set."""
    return Request(
        labels=inputs.labels,
        mask=inputs.mask,
        temperature=temperature,
        keep_ids=inputs.keep_ids,
        keep_offsets=inputs.keep_offsets,
    )


def read_inputs(call: Arguments, *, vocab_size: int, cp_group: groups.Group) -> Inputs:
    """From the arguments of the model's call. It makes no collective, so one rank alone may raise."""
    labels = call["labels"]
    if labels.dim() != 2 or labels.is_floating_point():
        raise ValueError(f"labels must be integers [b, s], got {labels.dtype} {tuple(labels.shape)}")
    mask = _mask(labels, call.get("loss_mask"))
    outside = labels[mask & ((labels < 0) | (labels >= vocab_size))]
    if len(outside):
        raise ValueError(f"label {outside[0].item()} is outside the vocabulary of {vocab_size} tokens")
    picks = {name: call.get(name) for name in _PICKS}
    check_picks(labels=labels, live=mask, vocab_size=vocab_size, **picks)
    inputs = Inputs(
        labels=labels,
        mask=mask,
        precomputed_logprobs=_logprobs(call, "ref_logprobs", mask=mask),
        sampler_logprobs=_logprobs(call, "sampler_logprobs", mask=mask),
        sequences=Sequences.of(labels, _boundaries(call), cp_group),
        **picks,
    )
    _warn_if_without_teacher(inputs)
    _warn_if_not_over_the_sets(inputs)
    return inputs


def _mask(labels: Tensor, loss_mask: Tensor | None) -> Tensor:
    mask = labels != IGNORE_LABEL
    if loss_mask is not None:
        check_like("loss_mask", loss_mask, "labels", labels, floating=False)
        return mask & (loss_mask != 0)
    if mask.all():
        warn_once("The model got no loss_mask= and no label of -100, so the KL covers every token, padding too.")
    return mask


def _logprobs(call: Arguments, name: str, *, mask: Tensor) -> Tensor | None:
    values = call.get(name)
    if values is None:
        return None
    check_like(name, values, "labels", call["labels"])
    values = torch.where(mask, values.detach().float(), 0)
    missing = values[~values.isfinite() | (values == _PLACEHOLDER)]
    if len(missing):
        raise ValueError(f"{name} holds {missing[0].item()} at a scored token: mask the token, or recompute it")
    return values


def _warn_if_without_teacher(inputs: Inputs) -> None:
    if inputs.ref_top_ids is not None and (inputs.mask & (inputs.ref_top_ids < 0).all(-1)).any():
        warn_once("ref_top_ids holds nothing but padding at a scored token, so the KL there is 0.")


def _warn_if_not_over_the_sets(inputs: Inputs) -> None:
    """Over a set of one id, every model's logprob is 0. Nothing else tells how given logprobs were normalised."""
    if inputs.keep_offsets is None:
        return
    is_certain = inputs.mask & (inputs.keep_offsets.diff() == 1).view(inputs.mask.shape)
    given = {
        "sampler_logprobs": (inputs.sampler_logprobs, "The policy ratio is then too high"),
        "ref_logprobs": (inputs.precomputed_logprobs, "The KL is then too high"),
    }
    for name, (logprobs, harm) in given.items():
        if logprobs is not None and (logprobs[is_certain] < -_ROUNDING).any():
            warn_once(
                f"{name} isn't 0 where a keep set has one id, so it seems to be over the whole vocabulary. {harm}, "
                "because the policy's logprobs are over the keep sets. Pass logprobs that are over those sets too."
            )


def _boundaries(call: Arguments) -> Tensor | None:
    """Where the sequences of a packed row begin and end."""
    packed = call.get("packed_seq_params")
    if packed is None or packed.qkv_format != "thd":
        return None
    if getattr(packed, "local_cp_size", None) is not None:
        raise ValueError("dynamic context parallelism isn't supported: use one context-parallel size")
    return packed.cu_seqlens_q if packed.cu_seqlens_q_padded is None else packed.cu_seqlens_q_padded
