"""Find the k largest logits of each row, over all shards, with ties going to the lower id.

A logit and its id make one int64 key that orders them, so no layout and no algorithm can change the result.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_kl.ops.request import Request

_LAST_ID = 2**31 - 1
_ABSENT = -(2**63)  # the key of a candidate that a narrow shard doesn't have
_CPU_KEYS = 1 << 18  # that are held at once
_DEVICE_KEYS = 1 << 24


class Best(NamedTuple):
    """Both are [T, k], best first."""

    ids: Tensor
    logits: Tensor  # as stored: before the cap and the temperature, which keep their order


def _flipped(bits: Tensor) -> Tensor:
    """Convert between a float's bits and an int32 that is ordered as the floats are, either way."""
    return bits ^ ((bits >> 31) & _LAST_ID)


def _keys(logits: Tensor, ids: Tensor) -> Tensor:
    bits = (logits.float() + 0.0).view(torch.int32)  # -0.0 ties with 0.0
    return (_flipped(bits).long() << 32) | (_LAST_ID - ids)


def _ids(keys: Tensor) -> Tensor:
    return _LAST_ID - (keys & _LAST_ID)


def empty_candidates(request: Request) -> Tensor:
    return request.labels.new_empty(request.labels.shape[0], 2 * (request.top_k or 0), dtype=torch.int32)


def shard_candidates(request: Request, *, logits: Tensor) -> Tensor:
    """Return the keys of the shard's best k, as int32 pairs [T, 2 k], from one read of `logits` [A, B, V].

    That read finds the maximum of each run of columns. The best k logits lie in the k runs with the best maxima.
    """
    assert request.top_k is not None
    count = len(request.labels)
    columns = request.columns(logits.shape[2])
    best = torch.full((count, request.top_k), _ABSENT, device=logits.device)
    if columns == 0 or count == 0:
        return best.view(torch.int32)
    run = 32 * math.ceil(math.sqrt(columns / request.top_k) / 32)  # about as many runs as columns in k of them
    whole = columns // run * run
    maxima = logits[..., :whole].unflatten(2, (whole // run, run)).amax(3)
    if whole < columns:
        maxima = torch.cat([maxima, logits[..., whole:columns].amax(2, keepdim=True)], dim=2)
    maxima = maxima.flatten(0, 1)

    starts = torch.arange(0, columns, run, device=logits.device)
    within_run = torch.arange(run, device=logits.device)
    runs = min(request.top_k, len(starts))
    step = max(1, (_CPU_KEYS if logits.is_cpu else _DEVICE_KEYS) // max(len(starts), runs * run))
    for begin in range(0, count, step):
        span = slice(begin, min(begin + step, count))
        rows = torch.arange(span.start, span.stop, device=logits.device)[:, None]
        chosen = _ids(_keys(maxima[span], starts).topk(runs, sorted=False).values)
        candidates = (chosen[:, :, None] + within_run).flatten(1)
        values = logits[rows // logits.shape[1], rows % logits.shape[1], candidates.clamp(max=columns - 1)]
        keys = _keys(values, candidates + request.start).masked_fill_(candidates >= columns, _ABSENT)
        taken = min(request.top_k, keys.shape[1])
        best[span, :taken] = keys.topk(taken, sorted=False).values
    return best.view(torch.int32)


def merge_candidates(candidates: Tensor) -> Best:
    """Return the best k of every shard's candidates [tp, T, 2 k]."""
    shards, count, width = candidates.shape
    keys = candidates.new_empty(count, shards * width)
    keys.view(count, shards, width).copy_(candidates.transpose(0, 1))
    keys = keys.view(torch.int64).topk(width // 2).values
    return Best(ids=_ids(keys), logits=_flipped((keys >> 32).int()).view(torch.float32))
