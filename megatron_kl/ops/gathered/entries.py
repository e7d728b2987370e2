"""Single logits of a shard, for the ids that a caller picks: reading them, and writing their gradient.

It is plain torch on any back end, since a token has few entries. Nothing here makes the host wait for a GPU,
unless it says so.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_kl.ops import records
from megatron_kl.ops.kernels import torch_backend
from megatron_kl.ops.kernels.contract import Targets, Upstream
from megatron_kl.ops.kernels.per_token import gradient_coefficients
from megatron_kl.ops.kernels.registry import kernels_for


class Entries(NamedTuple):
    """N places in the logits, in the order of their rows. No place comes twice. All are None if none is wanted."""

    rows: Tensor | None = None
    ids: Tensor | None = None  # global, or -1 for an entry that stands for nothing
    in_sums: Tensor | None = None  # whether the kernels' sums have it too, and so give it a gradient. None if none.


NO_ENTRIES = Entries()


class _Places(NamedTuple):
    """Entries that another shard has point at this shard's very first logit."""

    owned: Tensor
    rows: Tensor
    columns: Tensor

    @classmethod
    def of(cls, targets: Targets, entries: Entries, width: int) -> "_Places":
        assert entries.rows is not None and entries.ids is not None
        columns = entries.ids - targets.start
        owned = (columns >= 0) & (columns < targets.columns(width))
        factor = owned.long()
        return cls(owned=owned, rows=entries.rows * factor, columns=columns.mul_(factor))

    def within(self, logits: Tensor) -> tuple[Tensor | int, ...]:
        outer, inner, _ = logits.shape
        if outer == 1:
            return 0, self.rows, self.columns
        return self.rows // inner, self.rows % inner, self.columns


def read(targets: Targets, entries: Entries, *, logits: Tensor) -> Tensor:
    """The stored logits [N] in fp32, with 0 where another shard has them."""
    places = _Places.of(targets, entries, logits.shape[2])
    return torch.where(places.owned, logits[places.within(logits)].float(), 0)


def write_gradient(
    targets: Targets,
    entries: Entries,
    *,
    out: Tensor,
    logits: Tensor,
    ref_logits: Tensor | None,
    saved: Tensor,
    upstream: Upstream,
    of_entries: Tensor | None,
) -> None:
    """The back end's `shard_grad`, plus the entries' own gradient `of_entries` [N]. `out` may be `logits`.

    The two nearly cancel at a likely token, so they are added in fp32, before either is rounded.
    """
    shard_grad = kernels_for(targets).shard_grad
    if entries.ids is None or not logits.numel():
        shard_grad(targets, out=out, logits=logits, ref_logits=ref_logits, saved=saved, upstream=upstream)
        return
    places = _Places.of(targets, entries, logits.shape[2])
    values = saved.new_zeros(entries.ids.shape) if of_entries is None else of_entries
    if entries.in_sums is not None:
        dense = _dense_gradient_at(
            places, targets, logits=logits, ref_logits=ref_logits, saved=saved, upstream=upstream
        )
        values = values + torch.where(entries.in_sums, dense, 0)
    shard_grad(targets, out=out, logits=logits, ref_logits=ref_logits, saved=saved, upstream=upstream)

    # Dropping the other shards' entries would be a host sync. They write what belongs where they point.
    is_first, which = ((entries.ids == targets.start) & (places.rows == 0) & places.owned).max(0, keepdim=True)
    first = torch.where(is_first, values[which], out[0, 0, :1])
    out[places.within(out)] = torch.where(places.owned, values, first).to(out.dtype)


def _dense_gradient_at(
    places: _Places, targets: Targets, *, logits: Tensor, ref_logits: Tensor | None, saved: Tensor, upstream: Upstream
) -> Tensor:
    coefficients = records.take(gradient_coefficients(targets, saved=saved, upstream=upstream), places.rows)
    index = places.within(logits)
    is_label = places.columns == targets.label_columns(logits.shape[2])[places.rows]
    gradient = torch_backend.block_gradient(
        saved.new_empty(3, len(places.rows), 1),
        targets,
        logits=logits[index][:, None],
        ref_logits=None if ref_logits is None else ref_logits[index][:, None],
        labels=torch_backend.Labels(column=torch.zeros_like(places.rows)[:, None], owned=is_label[:, None]),
        coefficients=coefficients,
        inverse=targets.inverse_temperature()[places.rows],
    )
    return gradient[:, 0]


class Part(NamedTuple):
    """The entries of a span of rows, which they count from the span's start."""

    where: slice  # among all entries
    entries: Entries


def split(entries: Entries, spans: Sequence[slice], *, may_sync: bool) -> list[Part]:
    """A part for each span. Without a host sync, each part is as long as the whole, and blank outside its span."""
    if entries.rows is None or entries.ids is None or len(spans) <= 1:
        return [Part(slice(None), entries) for _ in spans]
    wheres = [slice(None)] * len(spans)
    if may_sync:
        starts = entries.rows.new_tensor([span.start for span in spans])
        edges = [*torch.searchsorted(entries.rows, starts).tolist(), None]
        wheres = [slice(edges[index], edges[index + 1]) for index in range(len(spans))]
    parts = []
    for span, where in zip(spans, wheres, strict=True):
        rows = entries.rows[where]
        ids = torch.where((rows >= span.start) & (rows < span.stop), entries.ids[where], -1)
        parts.append(Part(where, records.take(entries, where)._replace(rows=rows - span.start, ids=ids)))
    return parts
