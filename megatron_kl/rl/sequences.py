"""Which sequence each token belongs to, in padded or packed batches that context parallelism may have split."""

import dataclasses

import torch
from torch import Tensor

from megatron_kl.ops import groups


def zigzag_positions(boundaries: Tensor, length: int, cp_size: int, cp_rank: int) -> tuple[Tensor, Tensor]:
    """For each of a rank's `length` tokens, its sequence and its index in the unsplit pack.

    `boundaries` [n + 1] are the sequences' offsets in that pack. Each sequence is cut into 2 * cp_size pieces,
    and rank r holds piece r and the r-th from the end, which balances causal attention.
    """
    boundaries = boundaries.long()
    local = torch.arange(length, device=boundaries.device)
    # Padding behind the last boundary counts towards the last sequence.
    ids = torch.bucketize(local, boundaries[1:-1] // cp_size, right=True)
    if cp_size == 1:
        return ids, local
    begin = boundaries[ids]
    end = boundaries[ids + 1]
    offset = local - begin // cp_size
    piece = (end - begin) // (2 * cp_size)
    index = torch.where(offset < piece, begin + cp_rank * piece + offset, end - (cp_rank + 2) * piece + offset)
    return ids, torch.where(offset < 2 * piece, index, local * cp_size + cp_rank)


@dataclasses.dataclass(frozen=True)
class Sequences:
    """Per-sequence reductions of per-token values [b, s], without gradient. Each is one all-reduce over `cp_group`."""

    ids: Tensor  # [b, s]: each token's sequence
    index: Tensor  # [b, s]: its place in the flattened, unsplit batch
    ends: Tensor  # [n]: where each sequence ends there
    cp_group: groups.Group

    @classmethod
    def of(cls, like: Tensor, boundaries: Tensor | None = None, cp_group: groups.Group = None) -> "Sequences":
        """For a batch shaped `like`: one sequence a row, or a pack with these `boundaries` (cu_seqlens)."""
        cp_size = groups.size(cp_group)
        (rows, length) = like.shape
        if boundaries is None:
            boundaries = torch.arange(rows + 1, device=like.device) * (length * cp_size)
        boundaries = boundaries.to(like.device, torch.long)
        ids, index = zigzag_positions(boundaries, like.numel(), cp_size, groups.rank(cp_group))
        return cls(ids.view(like.shape), index.view(like.shape), boundaries[1:], cp_group)

    def __len__(self) -> int:
        return len(self.ends)

    def unsplit(self, values: Tensor) -> Tensor:
        """All context-parallel ranks' values, flattened, in their order before the split."""
        whole = values.new_zeros(values.numel() * groups.size(self.cp_group))
        whole[self.index] = values.detach()
        return groups.all_reduce(whole, self.cp_group)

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
