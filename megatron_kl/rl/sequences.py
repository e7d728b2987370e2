"""Which sequence each token belongs to, in padded or packed batches that context parallelism may have split."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_kl.distributed import groups


def zigzag_positions(boundaries: Tensor, length: int, cp_size: int, cp_rank: int) -> tuple[Tensor, Tensor]:
    """Return, for each of a rank's `length` tokens, its sequence and its index in the unsplit pack.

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


class TokenPlaces(NamedTuple):
    ids: Tensor  # [b, s]: each token's sequence
    unsplit: Tensor  # [b, s]: its place in the flattened, unsplit batch
    ends: Tensor  # [n]: where each sequence ends there


class Sequences:
    """This reduces per-token values [b, s] over whole sequences, with gradient.

    Each reduction is one all-reduce over `cp_group`, and one more in the backward pass. The gradient is that of the sum
    of those ranks' losses; or with `ranks_share_the_loss`, of their mean.
    """

    def __init__(self, like: Tensor, boundaries: Tensor | None = None, cp_group: groups.Group = None) -> None:
        """The batch is shaped `like`. It has one sequence a row, or is a pack with these `boundaries` (cu_seqlens)."""
        self.cp_group = cp_group
        self.ranks_share_the_loss = False
        self._shape = like.shape
        self._device = like.device
        self._packed = None
        if boundaries is not None:
            self._packed = boundaries.to(like.device, torch.long, non_blocking=not like.is_cpu, copy=True)

    @functools.cached_property
    def places(self) -> TokenPlaces:
        """These are made at their first use, because most reductions of an unpacked batch run along its rows."""
        cp_size = groups.size(self.cp_group)
        boundaries = self._packed
        if boundaries is None:
            rows, length = self._shape
            boundaries = torch.arange(rows + 1, device=self._device) * (length * cp_size)
        ids, index = zigzag_positions(boundaries, self._shape.numel(), cp_size, groups.rank(self.cp_group))
        return TokenPlaces(ids=ids.view(self._shape), unsplit=index.view(self._shape), ends=boundaries[1:])

    @property
    def is_packed(self) -> bool:
        """Say whether the batch is a pack, and not one sequence a row."""
        return self._packed is not None

    def __len__(self) -> int:
        return self._shape[0] if self._packed is None else len(self._packed) - 1

    def count_here(self, mask: Tensor) -> Tensor:
        """Count each sequence's tokens in this rank's boolean `mask`, as fp32 [n]. This makes no collective."""
        if self._packed is None:
            return mask.sum(-1, dtype=torch.float32)
        counts = torch.zeros(len(self), dtype=torch.float32, device=mask.device)
        return counts.index_add_(0, self.places.ids.flatten(), mask.flatten().float())

    def unsplit(self, values: Tensor) -> Tensor:
        """Return all context-parallel ranks' values, flattened, in their order before the split."""
        whole = values.new_zeros(values.numel() * groups.size(self.cp_group))
        whole[self.places.unsplit] = values
        return self._sum_over_ranks(whole)

    def sum(self, values: Tensor) -> Tensor:
        """Return each whole sequence's sum, [n]."""
        dtype = torch.promote_types(values.dtype, torch.float32)
        if self._packed is None:
            return self._sum_over_ranks(values.expand(self._shape).sum(-1, dtype=torch.float64)).to(dtype)
        suffix = self._suffix_sums(values)
        after = suffix[self.places.ends]
        return (torch.cat([suffix[:1], after[:-1]]) - after).to(dtype)

    def to_go(self, values: Tensor) -> Tensor:
        """Return, at each token, the sum from there to the end of its sequence."""
        if self._packed is None and groups.size(self.cp_group) == 1:
            return values.expand(self._shape).flip(-1).cumsum(-1, dtype=torch.float64).flip(-1).to(values.dtype)
        suffix = self._suffix_sums(values)
        return (suffix[self.places.unsplit] - self.spread(suffix[self.places.ends])).to(values.dtype)

    def spread(self, per_sequence: Tensor) -> Tensor:
        """Give each token its sequence's value."""
        if self._packed is None and per_sequence.shape == (len(self),):
            return per_sequence[:, None].expand(self._shape).clone(memory_format=torch.contiguous_format)
        return per_sequence[self.places.ids]

    def _sum_over_ranks(self, values: Tensor) -> Tensor:
        return values if groups.size(self.cp_group) == 1 else _SumOverRanks.apply(values, self)

    def _suffix_sums(self, values: Tensor) -> Tensor:
        """Return fp64 sums from each place of the unsplit batch to its end, and a last 0."""
        return torch.nn.functional.pad(self.unsplit(values.double()), (0, 1)).flip(0).cumsum(0).flip(0)
