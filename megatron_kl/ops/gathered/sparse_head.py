"""A few logits of the head, each as one dot product. Only their rows of the weight are touched, and no GEMM runs.

Finding this shard's entries is a host sync. Without `may_sync` all entries are computed, and the others count as 0.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_kl.ops.gathered.entries import Entries

_CPU_BLOCK = 1 << 18  # numbers that are gathered at once: on a CPU they stay in the cache
_DEVICE_BLOCK = 1 << 25


class _Worked(NamedTuple):
    """The entries that are computed."""

    where: Tensor  # among all entries
    owned: Tensor  # whether this shard has it
    rows: Tensor  # of the hidden states
    columns: Tensor  # of the logits, and so rows of the weight


def _worked(entries: Entries, *, weight: Tensor, start: int, may_sync: bool) -> _Worked:
    assert entries.rows is not None and entries.ids is not None
    columns = entries.ids - start
    owned = (columns >= 0) & (columns < len(weight))
    where = owned.nonzero()[:, 0] if may_sync else torch.arange(len(owned), device=owned.device)
    return _Worked(
        where=where, owned=owned[where], rows=entries.rows[where], columns=columns[where].clamp_(0, len(weight) - 1)
    )


def _blocks(worked: _Worked, weight: Tensor) -> Iterator[slice]:
    size = max(1, (_CPU_BLOCK if weight.is_cpu else _DEVICE_BLOCK) // weight.shape[1])
    return (slice(begin, begin + size) for begin in range(0, len(worked.where), size))


def _gathered(matrix: Tensor, rows: Tensor) -> Tensor:
    return matrix.index_select(0, rows).float()


def read(entries: Entries, *, hidden: Tensor, weight: Tensor, start: int, dtype: torch.dtype, may_sync: bool) -> Tensor:
    """hidden[row] . weight[id - start] for each entry, rounded to `dtype` as a GEMM would: fp32 [N]."""
    assert entries.ids is not None
    worked = _worked(entries, weight=weight, start=start, may_sync=may_sync)
    logits = hidden.new_zeros(entries.ids.shape, dtype=torch.float32)
    for block in _blocks(worked, weight):
        products = _gathered(hidden, worked.rows[block]).mul_(_gathered(weight, worked.columns[block]))
        logits[worked.where[block]] = torch.where(worked.owned[block], products.sum(1).to(dtype).float(), 0)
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
    may_sync: bool,
) -> None:
    """Add what follows from the gradient `of_entries` [N] of `read`. Each row is summed in fp32."""
    worked = _worked(entries, weight=weight, start=start, may_sync=may_sync)
    factors = of_entries[worked.where, None]
    jobs = [(to_hidden, worked.rows, weight, worked.columns), (to_weight, worked.columns, hidden, worked.rows)]
    for out, out_rows, source, source_rows in jobs:
        if out is None:
            continue
        touched, positions = out_rows.unique(return_inverse=True) if may_sync else (None, out_rows)
        sums = out.float() if touched is None else _gathered(out, touched)
        for block in _blocks(worked, weight):
            terms = _gathered(source, source_rows[block]).mul_(factors[block])
            if not may_sync:  # not a factor of 0, because a masked row may hold NaN
                terms.masked_fill_(~worked.owned[block, None], 0)
            sums.index_add_(0, positions[block], terms)
        if touched is None:
            out.copy_(sums)
        else:
            out.index_copy_(0, touched, sums.to(out.dtype))
