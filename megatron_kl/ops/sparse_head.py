"""A few logits of the head, each as one dot product. Only their rows of the weight are touched, and no GEMM runs.

Finding this shard's entries is a host sync.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_kl.ops.entries import Entries

_CPU_BLOCK = 1 << 18  # numbers that are gathered at once: on a CPU they stay in the cache
_DEVICE_BLOCK = 1 << 25


class _Owned(NamedTuple):
    where: Tensor  # among all entries
    rows: Tensor  # of the hidden states
    columns: Tensor  # of the logits, and so rows of the weight


def _owned(entries: Entries, *, weight: Tensor, start: int) -> _Owned:
    assert entries.rows is not None and entries.ids is not None
    where = ((entries.ids >= start) & (entries.ids < start + len(weight))).nonzero()[:, 0]
    return _Owned(where=where, rows=entries.rows[where], columns=entries.ids[where] - start)


def _blocks(owned: _Owned, weight: Tensor) -> Iterator[slice]:
    size = max(1, (_CPU_BLOCK if weight.is_cpu else _DEVICE_BLOCK) // weight.shape[1])
    return (slice(begin, begin + size) for begin in range(0, len(owned.where), size))


def _gathered(matrix: Tensor, rows: Tensor) -> Tensor:
    return matrix.index_select(0, rows).float()


def read(entries: Entries, *, hidden: Tensor, weight: Tensor, start: int, dtype: torch.dtype) -> Tensor:
    """hidden[row] . weight[id - start] for each entry, rounded to `dtype` as a GEMM would: fp32 [N]."""
    assert entries.ids is not None
    owned = _owned(entries, weight=weight, start=start)
    logits = hidden.new_zeros(entries.ids.shape, dtype=torch.float32)
    for block in _blocks(owned, weight):
        products = _gathered(hidden, owned.rows[block]).mul_(_gathered(weight, owned.columns[block]))
        logits[owned.where[block]] = products.sum(1).to(dtype).float()
    return logits


def add_gradients(
    entries: Entries,
    of_entries: Tensor,
    *,
    hidden: Tensor,
    weight: Tensor,
    start: int,
    to_hidden: Tensor | None,
    to_weight: Tensor | None,
) -> None:
    """Add what follows from the gradient `of_entries` [N] of `read`. Each row is summed in fp32."""
    owned = _owned(entries, weight=weight, start=start)
    factors = of_entries[owned.where, None]
    jobs = [(to_hidden, owned.rows, weight, owned.columns), (to_weight, owned.columns, hidden, owned.rows)]
    for out, out_rows, source, source_rows in jobs:
        if out is None:
            continue
        touched, positions = out_rows.unique(return_inverse=True)
        sums = _gathered(out, touched)
        for block in _blocks(owned, weight):
            sums.index_add_(0, positions[block], _gathered(source, source_rows[block]).mul_(factors[block]))
        out.index_copy_(0, touched, sums.to(out.dtype))
