"""Read single logits of a shard, for the gathered ids, and write their gradient.

It is plain torch on any back end, since a token has few positions. Nothing here makes the host wait for a GPU,
unless it says so.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_kl.ops import records
from megatron_kl.ops.kernels import torch_backend
from megatron_kl.ops.kernels.contract import Upstream
from megatron_kl.ops.kernels.per_token import gradient_coefficients
from megatron_kl.ops.kernels.registry import kernels_for
from megatron_kl.ops.request import Request


class Positions(NamedTuple):
    """These N positions in the logits are in the order of their rows, and none comes twice. All may be None."""

    rows: Tensor | None = None
    ids: Tensor | None = None  # global, or -1 for a position that stands for nothing
    in_sums: Tensor | None = None  # whether the kernels' sums have it too, and so give it a gradient. None if none.


NO_POSITIONS = Positions()


class _Indices(NamedTuple):
    """Positions that another shard has point at this shard's very first logit."""

    owned: Tensor
    rows: Tensor
    columns: Tensor

    @classmethod
    def of(cls, request: Request, positions: Positions, width: int) -> "_Indices":
        assert positions.rows is not None and positions.ids is not None
        columns = positions.ids - request.start
        owned = (columns >= 0) & (columns < request.columns(width))
        factor = owned.long()
        return cls(owned=owned, rows=positions.rows * factor, columns=columns.mul_(factor))

    def within(self, logits: Tensor) -> tuple[Tensor | int, ...]:
        outer, inner, _ = logits.shape
        if outer == 1:
            return 0, self.rows, self.columns
        return self.rows // inner, self.rows % inner, self.columns


def read(request: Request, positions: Positions, *, logits: Tensor) -> Tensor:
    """Return the stored logits [N] in fp32, with 0 where another shard has them."""
    indices = _Indices.of(request, positions, logits.shape[2])
    return torch.where(indices.owned, logits[indices.within(logits)].float(), 0)


def write_gradient(
    request: Request,
    positions: Positions,
    *,
    out: Tensor,
    logits: Tensor,
    ref_logits: Tensor | None,
    saved: Tensor,
    upstream: Upstream,
    grad_gathered: Tensor | None,
) -> None:
    """Write the back end's `shard_grad` plus the gathered logits' gradient [N] to `out`, which may be `logits`.

    The two nearly cancel at a likely token, so they are added in fp32, before either is rounded.
    """
    shard_grad = kernels_for(request).shard_grad
    if positions.ids is None or not logits.numel():
        shard_grad(request, out=out, logits=logits, ref_logits=ref_logits, saved=saved, upstream=upstream)
        return
    indices = _Indices.of(request, positions, logits.shape[2])
    values = saved.new_zeros(positions.ids.shape) if grad_gathered is None else grad_gathered
    if positions.in_sums is not None:
        dense = _dense_gradient_at(
            indices, request, logits=logits, ref_logits=ref_logits, saved=saved, upstream=upstream
        )
        values = values + torch.where(positions.in_sums, dense, 0)
    shard_grad(request, out=out, logits=logits, ref_logits=ref_logits, saved=saved, upstream=upstream)

    # Dropping the other shards' positions would be a host sync. They write what belongs where they point.
    is_first, which = ((positions.ids == request.start) & (indices.rows == 0) & indices.owned).max(0, keepdim=True)
    first = torch.where(is_first, values[which], out[0, 0, :1])
    out[indices.within(out)] = torch.where(indices.owned, values, first).to(out.dtype)


def _dense_gradient_at(
    indices: _Indices, request: Request, *, logits: Tensor, ref_logits: Tensor | None, saved: Tensor, upstream: Upstream
) -> Tensor:
    coefficients = records.take(gradient_coefficients(request, saved=saved, upstream=upstream), indices.rows)
    index = indices.within(logits)
    is_label = indices.columns == request.label_columns(logits.shape[2])[indices.rows]
    gradient = torch_backend.block_gradient(
        saved.new_empty(3, len(indices.rows), 1),
        request,
        logits=logits[index][:, None],
        ref_logits=None if ref_logits is None else ref_logits[index][:, None],
        labels=torch_backend.Labels(column=torch.zeros_like(indices.rows)[:, None], owned=is_label[:, None]),
        coefficients=coefficients,
        inverse=request.inverse_temperature()[indices.rows],
    )
    return gradient[:, 0]


class Part(NamedTuple):
    """A part has the positions of a span of rows, and counts rows from the span's start."""

    where: slice  # among all positions
    positions: Positions


def split(positions: Positions, spans: Sequence[slice], *, may_sync: bool) -> list[Part]:
    """Return a part for each span. Without a host sync, each is as long as the whole, and blank outside its span."""
    if positions.rows is None or positions.ids is None or len(spans) <= 1:
        return [Part(slice(None), positions) for _ in spans]
    wheres = [slice(None)] * len(spans)
    if may_sync:
        starts = positions.rows.new_tensor([span.start for span in spans])
        edges = [*torch.searchsorted(positions.rows, starts).tolist(), None]
        wheres = [slice(edges[index], edges[index + 1]) for index in range(len(spans))]
    parts = []
    for span, where in zip(spans, wheres, strict=True):
        rows = positions.rows[where]
        ids = torch.where((rows >= span.start) & (rows < span.stop), positions.ids[where], -1)
        parts.append(Part(where, records.take(positions, where)._replace(rows=rows - span.start, ids=ids)))
    return parts
