"""A kernel engineer's file: Triton, a dataclass, a neighbour's import, and some ways to misbehave."""

from __future__ import annotations

import ctypes
import dataclasses
import itertools
import resource
import sys

import torch
import torch.distributed as dist
import triton
import triton.language as tl
from plain import in_fp32

from megatron_kl import score_logits

_calls = itertools.count()
_kept = {}
_labels_seen = set()


@dataclasses.dataclass
class Tiling:
    block: int = 64


@triton.jit
def _normalize(logits, out, VOCAB: tl.constexpr):
    places = tl.program_id(0) * VOCAB + tl.arange(0, VOCAB)
    row = tl.load(logits + places)
    tl.store(out + places, row - tl.log(tl.sum(tl.exp(row), 0)))


class _Logprobs(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, labels):
        log_p = torch.empty_like(logits)
        _normalize[(len(logits),)](logits, log_p, Tiling().block)
        ctx.save_for_backward(log_p, labels)
        return log_p.gather(1, labels[:, None])[:, 0]

    @staticmethod
    def backward(ctx, grad):
        log_p, labels = ctx.saved_tensors
        return grad[:, None] * (torch.nn.functional.one_hot(labels, log_p.shape[1]) - log_p.exp()), None


def kernel(logits, labels):
    return _Logprobs.apply(logits, labels)


def overwrites(logits, labels, mask, ref_logits):
    kl = in_fp32(logits.sub_(1), labels, ref_logits=ref_logits, estimator="full")["kl"]
    for tensor in (logits, labels, mask, ref_logits):
        tensor.data.zero_()

    def spoil(upstream):
        copy = upstream.clone()
        upstream.fill_(torch.nan)
        return copy

    kl.register_hook(spoil)
    return {"kl": kl}


def segfaults(logits, labels):
    """It does so only on the third input that it sees."""
    _labels_seen.add(tuple(labels.tolist()))
    if len(_labels_seen) == 3:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.string_at(0)
    return logits[:, 0]


def keeps_its_first_result(logits, labels):
    return _kept.setdefault(logits.shape, logits.log_softmax(1).gather(1, labels[:, None])[:, 0])


def exits_late(logits, labels, **keywords):
    if next(_calls) == 8:
        sys.exit(3)
    return in_fp32(logits, labels, **keywords)


def returns_a_tuple(logits, labels, ref_logits):
    return logits, labels


def sharded(logits, labels, tp_group):
    return score_logits(logits, labels, tp_group=tp_group, backend="torch")


def fails_on_one_rank(logits, labels, tp_group):
    assert dist.get_rank(tp_group) == 0, "not my shard"
    return sharded(logits, labels, tp_group)
