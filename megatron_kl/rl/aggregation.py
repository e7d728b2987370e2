"""Reduce per-token losses to one number, over global counts, so that no split of the batch changes it."""

from typing import get_args

import torch
from torch import Tensor

from megatron_kl._support import check_choice, check_number
from megatron_kl.settings import Aggregation

MODES = get_args(Aggregation)


def check_aggregation(mode: str, norm_length: float | None) -> None:
    check_choice("aggregation", mode, MODES)
    if (mode == "seq-mean-token-sum-norm") != (norm_length is not None):
        raise ValueError("seq-mean-token-sum-norm needs a constant norm_length, and no other aggregation takes one")
    if norm_length is not None:
        check_number("norm_length", norm_length)


def aggregation_weights(
    mask: Tensor,
    mode: str = "token-mean",
    *,
    tokens: float,
    sequences: float | None = None,
    seq_tokens: Tensor | None = None,
    norm_length: float | None = None,
) -> Tensor:
    """Return fp32 weights w, shaped like `mask`, such that sum(w * loss) over all micro-batches and ranks is the loss.

        token-mean                  1 / tokens
        seq-mean-token-mean         1 / (sequences * seq_tokens)
        seq-mean-token-sum          1 / sequences
        seq-mean-token-sum-norm     1 / (sequences * norm_length)

    `tokens` and `sequences` count, over the whole optimizer step, the scored tokens and the sequences that have
    one. `seq_tokens` is each token's sequence's count; by default each row of `mask` is a whole sequence.
    """
    check_aggregation(mode, norm_length)
    live = mask != 0
    if mode == "token-mean":
        return live.float() / max(tokens, 1)
    if sequences is None:
        raise ValueError(f"{mode} needs the global number of sequences")
    weights = live.float() / (max(sequences, 1) * (norm_length or 1))
    if mode == "seq-mean-token-mean":
        weights /= (live.sum(-1, keepdim=True) if seq_tokens is None else seq_tokens).clamp(min=1)
    return weights


def weighted_sum(values: Tensor, weights: Tensor) -> Tensor:
    """Return sum(weights * values), where a weight of 0 hides even a NaN. Gradient flows to `values`."""
    return (torch.where(weights != 0, values, 0) * weights).sum()
