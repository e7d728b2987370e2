"""Which sequence each token belongs to, in padded or packed batches that context parallelism may have split."""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor

from megatron_kl.distributed import groups


def zigzag_positions(boundaries: Tensor, length: int, cp_size: int, cp_rank: int) -> tuple[Tensor, Tensor]:
    """For each of a rank's `length` tokens, its sequence and its index in the unsplit pack.

    `boundaries` [n + 1] are the sequences' offsets in that pack. Each sequence is cut into 2 * cp_size pieces,
    and rank r holds piece r and the r-th from the end, which balances causal attention.
    """
    boundaries = boundaries.long()
    local = torch.arange(length, device=boundaries.device)
    # Padding behind the last boundary counts towards the last sequence.
    if cp_size == 1:
        return torch.bucketize(local, boundaries[1:-1], right=True), local
    ids = torch.bucketize(local, boundaries[1:-1] // cp_size, right=True)
    begin = boundaries[ids]
    end = boundaries[ids + 1]
    offset = local - begin // cp_size
    piece = (end - begin) // (2 * cp_size)
    index = torch.where(offset < piece, begin + cp_rank * piece + offset, end - (cp_rank + 2) * piece + offset)
    return ids, torch.where(offset < 2 * piece, index, local * cp_size + cp_rank)


class _SumOverRanks(torch.autograd.Function):
    """Every rank's loss depends on the sum, so the backward pass is an all-reduce too."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, sequences: "Sequences") -> Tensor:
        ctx.sequences = sequences
        return groups.all_reduce(values.clone(), sequences.cp_group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        group = ctx.sequences.cp_group
        total = groups.all_reduce(grad.clone(memory_format=torch.contiguous_format), group)
        return (total / groups.size(group) if ctx.sequences.ranks_share_the_loss else total), None


@dataclasses.dataclass
class Sequences:
    """Per-sequence reductions of per-token values [b, s], with gradient.

    Each is one all-reduce over `cp_group`, and one more in the backward pass. The gradient is that of the sum of those
    ranks' losses; or with `ranks_share_the_loss`, of their mean.
    """

    ids: Tensor  # [b, s]: each token's sequence
    index: Tensor  # [b, s]: its place in the flattened, unsplit batch
    ends: Tensor  # [n]: where each sequence ends there
    cp_group: groups.Group
    ranks_share_the_loss: bool = False

    @classmethod
    def of(cls, like: Tensor, boundaries: Tensor | None = None, cp_group: groups.Group = None) -> "Sequences":
        """For a batch shaped `like`: one sequence a row, or a pack with these `boundaries` (cu_seqlens)."""
        if boundaries is None:
            return _Rows(like.shape, like.device, cp_group)
        boundaries = boundaries.to(like.device, torch.long, non_blocking=not like.is_cpu)
        ids, index = zigzag_positions(boundaries, like.numel(), groups.size(cp_group), groups.rank(cp_group))
        return cls(ids.view(like.shape), index.view(like.shape), boundaries[1:], cp_group)

    def __len__(self) -> int:
        return len(self.ends)

    def count_here(self, mask: Tensor) -> Tensor:
        """How many tokens of each sequence this rank's boolean `mask` has, as fp32 [n]. It makes no collective."""
        counts = torch.zeros(len(self), dtype=torch.float32, device=mask.device)
        return counts.index_add_(0, self.ids.flatten(), mask.flatten().float())

    def unsplit(self, values: Tensor) -> Tensor:
        """All context-parallel ranks' values, flattened, in their order before the split."""
        whole = values.new_zeros(values.numel() * groups.size(self.cp_group))
        whole[self.index] = values
        return self._sum_over_ranks(whole)

    def _sum_over_ranks(self, values: Tensor) -> Tensor:
        return values if groups.size(self.cp_group) == 1 else _SumOverRanks.apply(values, self)

    def _suffix_sums(self, values: Tensor) -> Tensor:
        """fp64 sums from each place of the unsplit batch to its end, and a last 0."""
        return torch.nn.functional.pad(self.unsplit(values.double()), (0, 1)).flip(0).cumsum(0).flip(0)

    def sum(self, values: Tensor) -> Tensor:
        """Each whole sequence's sum, [n]."""
        suffix = self._suffix_sums(values)
        after = suffix[self.ends]
        return (torch.cat([suffix[:1], after[:-1]]) - after).to(torch.promote_types(values.dtype, torch.float32))

    def to_go(self, values: Tensor) -> Tensor:
        """At each token, the sum from there to the end of its sequence."""
        suffix = self._suffix_sums(values)
        return (suffix[self.index] - self.spread(suffix[self.ends])).to(values.dtype)

    def spread(self, per_sequence: Tensor) -> Tensor:
        """Give each token its sequence's value."""
        return per_sequence[self.ids]


class _Rows(Sequences):
    """One sequence a row. Most reductions then run along the rows, so the positions are made at their first use."""

    def __init__(self, shape: torch.Size, device: torch.device, cp_group: groups.Group) -> None:
        self._shape = shape
        self._device = device
        self.cp_group = cp_group

    @functools.cached_property
    def _as_pack(self) -> Sequences:
        rows, length = self._shape
        boundaries = torch.arange(rows + 1, device=self._device) * (length * groups.size(self.cp_group))
        return Sequences.of(boundaries[0].expand(self._shape), boundaries, self.cp_group)

    ids = property(lambda self: self._as_pack.ids)
    index = property(lambda self: self._as_pack.index)
    ends = property(lambda self: self._as_pack.ends)

    def __len__(self) -> int:
        return self._shape[0]

    def count_here(self, mask: Tensor) -> Tensor:
        return mask.sum(-1, dtype=torch.float32)

    def sum(self, values: Tensor) -> Tensor:
        sums = values.expand(self._shape).sum(-1, dtype=torch.float64)
        return self._sum_over_ranks(sums).to(torch.promote_types(values.dtype, torch.float32))

    def to_go(self, values: Tensor) -> Tensor:
        if groups.size(self.cp_group) > 1:
            return super().to_go(values)
        return values.expand(self._shape).flip(-1).cumsum(-1, dtype=torch.float64).flip(-1).to(values.dtype)

    def spread(self, per_sequence: Tensor) -> Tensor:
        if per_sequence.shape != (len(self),):
            return super().spread(per_sequence)
        return per_sequence[:, None].expand(self._shape).clone(memory_format=torch.contiguous_format)
