"""Compute a few logits of the head as dot products. Only their rows of the weight are touched, and no GEMM runs.

Finding this shard's positions is a host sync. Without `may_sync` all positions are computed, and the others count as 0.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_kl.ops.gathered.positions import Positions

_CPU_BLOCK = 1 << 18  # numbers that are gathered at once: on a CPU they stay in the cache
_DEVICE_BLOCK = 1 << 25


class _Selection(NamedTuple):
    """These positions are computed."""

    where: Tensor  # among all positions
    owned: Tensor  # whether this shard has it
    rows: Tensor  # of the hidden states
    columns: Tensor  # of the logits, and so rows of the weight


def _select(positions: Positions, *, weight: Tensor, start: int, may_sync: bool) -> _Selection:
    assert positions.rows is not None and positions.ids is not None
    columns = positions.ids - start
    owned = (columns >= 0) & (columns < len(weight))
    where = owned.nonzero()[:, 0] if may_sync else torch.arange(len(owned), device=owned.device)
    return _Selection(
        where=where, owned=owned[where], rows=positions.rows[where], columns=columns[where].clamp_(0, len(weight) - 1)
    )


def _blocks(selected: _Selection, weight: Tensor) -> Iterator[slice]:
    size = max(1, (_CPU_BLOCK if weight.is_cpu else _DEVICE_BLOCK) // weight.shape[1])
    return (slice(begin, begin + size) for begin in range(0, len(selected.where), size))


def _gathered(matrix: Tensor, rows: Tensor) -> Tensor:
    return matrix.index_select(0, rows).float()


def read(
    positions: Positions, *, hidden: Tensor, weight: Tensor, start: int, dtype: torch.dtype, may_sync: bool
) -> Tensor:
    """Return hidden[row] . weight[id - start] for each position as fp32 [N], rounded to `dtype` as a GEMM would."""
    assert positions.ids is not None
    selected = _select(positions, weight=weight, start=start, may_sync=may_sync)
    logits = hidden.new_zeros(positions.ids.shape, dtype=torch.float32)
    for block in _blocks(selected, weight):
        products = _gathered(hidden, selected.rows[block]).mul_(_gathered(weight, selected.columns[block]))
        logits[selected.where[block]] = torch.where(selected.owned[block], products.sum(1).to(dtype).float(), 0)
    return logits


def add_gradients(
    positions: Positions,
    grad_gathered: Tensor,
    *,
    hidden: Tensor,
    weight: Tensor,
    start: int,
    grad_hidden: Tensor | None,
    grad_weight: Tensor | None,
    may_sync: bool,
) -> None:
    """Add what follows from the gradient `grad_gathered` [N] of `read`. Each row is summed in fp32."""
    selected = _select(positions, weight=weight, start=start, may_sync=may_sync)
    factors = grad_gathered[selected.where, None]
    jobs = [
        (grad_hidden, selected.rows, weight, selected.columns),
        (grad_weight, selected.columns, hidden, selected.rows),
    ]
    for out, out_rows, source, source_rows in jobs:
        if out is None:
            continue
        touched, slots = out_rows.unique(return_inverse=True) if may_sync else (None, out_rows)
        sums = out.float() if touched is None else _gathered(out, touched)
        for block in _blocks(selected, weight):
            terms = _gathered(source, source_rows[block]).mul_(factors[block])
            if not may_sync:  # not a factor of 0, because a masked row may hold NaN
                terms.masked_fill_(~selected.owned[block, None], 0)
            sums.index_add_(0, slots[block], terms)
        if touched is None:
            out.copy_(sums)
        else:
            out.index_copy_(0, touched, sums.to(out.dtype))
