"""With `kl_fraction`, say which micro-batches the reference scores for a host that cycles through them in order."""

import torch
from torch import Tensor

from megatron_kl.distributed import groups
from megatron_kl.mcore.state import KLState


class CyclingShares:
    """A rollout batch has `total` micro-batches, and each of its `num_steps` optimizer steps takes the next `per_step`.

    Steps that take the same micro-batches have the same share, so a later epoch costs the reference nothing more
    where `per_step` divides `total`.

    Attributes:
        scored: The reference scores the micro-batches with these indices.
    """

    def __init__(self, state: KLState, *, total: int, per_step: int, num_steps: int) -> None:
        self._chunks = state.chunks
        self._per_step = per_step
        starts = [step * per_step % total for step in range(num_steps)]
        self._shares = [state.draw_share(per_step, minibatch=start) for start in starts]
        pairs = zip(starts, self._shares, strict=True)
        self.scored = sorted({(start + place) % total for start, share in pairs for place in share.indices})
        self._sequences = torch.zeros((), device=state.chunks.device)

    def weight(self, *, step: int, micro_batch: int) -> float:
        """Return the weight of the KL in one of a step's micro-batches. A step that is run again may count on."""
        share = self._shares[step]
        return share.weight if micro_batch % self._per_step in share.indices else 0.0

    def count_sequences(self, lengths: Tensor) -> None:
        """Count the sequences of a micro-batch, in the share or not, given their numbers of tokens in the loss."""
        if self._chunks.counts_sequences:
            self._sequences += (lengths > 0).sum()

    def num_sequences(self) -> int:
        """Return the count over all ranks. This is a collective."""
        world = self._chunks.world
        return int(groups.all_reduce(self._sequences.to(groups.device_for(world), copy=True), world))
