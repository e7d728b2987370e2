"""Carry the references' hidden states to the training pass, for a host that packs its samples anew in each pass."""

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_kl.distributed import groups
from megatron_kl.mcore.head.deferred import DeferredHead
from megatron_kl.mcore.head.operands import Operands
from megatron_kl.mcore.head.teacher import Teacher
from megatron_kl.mcore.model.chunks import Chunks
from megatron_kl.ops.request import Request, Scores
from megatron_kl.rl.kl_term import KLTerm


def check_is_fused(obstacle: str | None, *, estimator: str | None, group: groups.Group) -> None:
    """Raise on every rank if any has an `obstacle`, which is why its model is scored from its logits."""
    with groups.failing_together(group):
        if obstacle is not None:
            raise ValueError(
                f"kl_estimator {estimator} takes the reference's hidden states from the fused head, which can't serve "
                f"this model, because {obstacle}. Use a sampled estimator, such as k3+."
            )


class HiddenRows:
    """This keeps one row for each scored token, on the host.

    Another packing puts a token on another tensor- or context-parallel rank. So those ranks split the rows' columns
    and not the tokens: each keeps its columns of every row, and no value is kept twice.

    Args:
        masks: For each sample, which of its tokens are scored.
    """

    def __init__(self, chunks: Chunks, term: KLTerm, masks: Sequence[Tensor]) -> None:
        self._chunks = chunks
        self._term = term
        self._masks = masks
        self._counts = [int(mask.sum()) for mask in masks]
        self._kept: dict[int, Operands] = {}  # by sample, with this rank's columns as `hidden`
        self._teacher: Teacher | None = None  # during a reference's pass
        self._wanted: set[int] = set()
        self._obstacle: str | None = None

    @contextlib.contextmanager
    def collecting(self, samples: Sequence[int]) -> Iterator[None]:
        """Surround one reference's pass, on every rank. It keeps the rows of `samples`, and of no others."""
        self._teacher = Teacher(borrowed=True)
        self._wanted = set(samples)
        try:
            yield
        finally:
            self._teacher = None
        # Earlier pipeline stages can't hear of an error inside the pass.
        check_is_fused(self._obstacle, estimator=self._term.estimator, group=self._chunks.world)

    def numbering(self, samples: Sequence[int]) -> list[Tensor]:
        """Number a micro-batch's scored tokens from 1, and give the others 0. The host lays these out as its labels."""
        masks = [self._masks[sample] for sample in samples]
        scored = torch.cat(masks)
        return list((scored.cumsum(0) * scored).split([len(mask) for mask in masks]))

    def score(
        self, deferred: DeferredHead, request: Request, *, samples: Sequence[int], numbers: Tensor, mask: Tensor
    ) -> Scores:
        """Score a micro-batch, in a reference's pass or in training. There `kl` is 0 where no row was kept.

        `numbers` [b, s] are those of `numbering`, and `mask` is the request's. If both are on the host, it needs no
        sync, and otherwise one.
        """
        if self._teacher is not None:
            self._keep(deferred, self._teacher, samples=samples, numbers=numbers)
            return deferred.score(request)
        # The op takes one reference's head, so each of them gets a call for its own tokens.
        by_head = self._by_head(samples)
        rows = [self._rows_among(own, samples=samples, numbers=numbers) for own in by_head]
        masks = [mask & (each > 0) for each in rows]
        left = functools.reduce(operator.xor, masks, mask)
        *counts, num_left = torch.stack([*masks, left]).flatten(1).sum(1).tolist()
        requests = [_for_part(request, mask=part, count=count) for part, count in zip(masks, counts, strict=True)]
        parts = []
        for own, own_rows, part in zip(by_head, rows, requests, strict=True):
            teacher = self._laid_out(own, rows=own_rows.to(request.labels.device, non_blocking=True))
            dense = part._replace(estimator=self._term.estimator, jsd_beta=self._term.jsd_beta)
            parts.append(deferred.score(dense, teacher=teacher))
        if num_left or not parts:
            scores = deferred.score(_for_part(request, mask=left, count=num_left))
            parts.append(dataclasses.replace(scores, kl=torch.zeros_like(scores.logprobs)))
        return functools.reduce(_joined, parts)

    def _keep(self, deferred: DeferredHead, teacher: Teacher, *, samples: Sequence[int], numbers: Tensor) -> None:
        assert deferred.head is not None and deferred.held is not None
        operands = deferred.held.head_input
        if isinstance(operands, Tensor):
            self._obstacle = deferred.head.obstacle
            return
        tp = self._chunks.tp
        cp = self._chunks.cp
        hidden = groups.all_gather(operands.hidden, tp) if operands.sequence_parallel else operands.hidden
        if padding := -hidden.shape[-1] % (groups.size(tp) * groups.size(cp)):
            hidden = F.pad(hidden, (0, padding))
        hidden = hidden.chunk(groups.size(tp), dim=-1)[groups.rank(tp)]
        counts = [self._counts[sample] for sample in samples]
        table = hidden.new_zeros(1 + sum(counts), hidden.shape[-1])
        table[numbers.T.to(hidden.device, non_blocking=True)] = hidden
        # Only one context-parallel rank has each token, so the sum is exact.
        (mine,) = groups.reduce_scatter(table.unflatten(1, (groups.size(cp), -1)).transpose(0, 1), cp)
        kept = teacher.keep(dataclasses.replace(operands, hidden=mine[1:], sequence_parallel=False))
        assert isinstance(kept, Operands)
        for sample, rows in zip(samples, kept.hidden.split(counts), strict=True):
            if sample in self._wanted:
                self._kept[sample] = dataclasses.replace(kept, hidden=rows)

    def _by_head(self, samples: Sequence[int]) -> list[list[int]]:
        """Group those of `samples` that have rows by the head that goes with them."""
        found: dict[tuple[int, float, float | None], list[int]] = {}
        for sample in samples:
            if (kept := self._kept.get(sample)) is not None:
                found.setdefault((id(kept.weight), kept.scale, kept.softcap), []).append(sample)
        return list(found.values())

    def _rows_among(self, own: Sequence[int], *, samples: Sequence[int], numbers: Tensor) -> Tensor:
        """Return the `numbers` that the tokens would have if only the samples `own` counted."""
        pieces = [torch.full((self._counts[sample],), sample in own) for sample in samples]
        is_own = F.pad(torch.cat(pieces), (1, 0))
        return (is_own.cumsum(0) * is_own).to(numbers.device, non_blocking=True)[numbers]

    def _laid_out(self, samples: Sequence[int], *, rows: Tensor) -> Operands:
        """Return the reference's operands, with hidden states [s, b, H] that have the samples' `rows` [b, s]."""
        first = self._kept[samples[0]]
        pieces = [self._kept[sample].hidden.to(rows.device, non_blocking=True) for sample in samples]
        table = _with_all_columns(F.pad(torch.cat(pieces), (0, 0, 1, 0)), self._chunks.cp)
        hidden = _with_all_columns(table[rows.T], self._chunks.tp)
        return dataclasses.replace(first, hidden=hidden[..., : first.weight.shape[1]])


def _with_all_columns(part: Tensor, group: groups.Group) -> Tensor:
    return groups.all_gather(part[None], group).movedim(0, -2).flatten(-2)


def _for_part(request: Request, *, mask: Tensor, count: int) -> Request:
    return request._replace(
        mask=mask.to(request.labels.device, non_blocking=True),
        num_scored=count,
        num_with_set=None if request.num_with_set is None else count,
    )


def _joined(first: Scores, second: Scores) -> Scores:
    """Each is 0 at the other's tokens."""
    pairs = {name: (value, getattr(second, name)) for name, value in vars(first).items() if value is not None}
    return dataclasses.replace(first, **{name: mine + theirs for name, (mine, theirs) in pairs.items()})
