"""Decide which reference scores each sample of a rollout batch, and with which weight its KL enters the loss."""

import contextlib
import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_kl.distributed import groups
from megatron_kl.hosts.common.hidden_rows import HiddenRows
from megatron_kl.mcore import core
from megatron_kl.mcore.domains import NO_KL
from megatron_kl.mcore.reference_state import ReferenceState
from megatron_kl.mcore.state import KLState
from megatron_kl.rl.kl_term import KLTerm


class SamplePlan:
    """A SamplePlan serves a dense divergence, `kl_fraction` and domains. A sample is its place in this rank's batch.

    Each data-parallel rank draws its own share of each optimizer step, so that all of them save the same work.

    Args:
        masks: For each sample, which of its tokens are in the loss. They are on the host.
        domain_ids: Each sample's place among the domains, or NO_KL. In a job without domains it is 0.
        steps: The samples of each optimizer step.

    Attributes:
        domain_ids: As above, but NO_KL for every sample that no reference scores.
        hidden: The references' hidden states, for a dense divergence.
    """

    def __init__(
        self,
        state: KLState,
        term: KLTerm | None,
        *,
        masks: Sequence[Tensor],
        domain_ids: Sequence[int],
        steps: Sequence[Sequence[int]],
    ) -> None:
        self._state = state
        self._masks = masks
        self._before_draw = [domain if mask.any() else NO_KL for domain, mask in zip(domain_ids, masks, strict=True)]
        self._weights = [0.0] * len(masks)
        self.domain_ids = [NO_KL] * len(masks)
        self.hidden = HiddenRows(state.chunks, term, masks) if term is not None and term.dense else None
        replica = core("parallel_state").get_data_parallel_rank()
        for number, step in enumerate(steps):
            with_kl = [sample for sample in step if self._before_draw[sample] != NO_KL]
            share = state.draw_share(len(with_kl), minibatch=replica * len(steps) + number)
            for sample in (with_kl[place] for place in share.indices):
                self._weights[sample] = share.weight
                self.domain_ids[sample] = domain_ids[sample]

    def scored_by(self, reference: ReferenceState) -> list[int]:
        references = [domain.reference for domain in self._state.domains] or [self._state.reference]
        own = {domain for domain, its_reference in enumerate(references) if its_reference is reference}
        return [sample for sample, domain in enumerate(self.domain_ids) if domain in own]

    def collecting(self, reference: ReferenceState) -> contextlib.AbstractContextManager[None]:
        """Surround the pass of `reference`, on every rank."""
        return contextlib.nullcontext() if self.hidden is None else self.hidden.collecting(self.scored_by(reference))

    def on_every_rank(self, count: int, *, multiple: int) -> int:
        """Return the largest `count` of any rank, rounded up to a `multiple`. This is a collective.

        Experts and virtual stages need passes of that length on all ranks, which fill them up with `filler`.
        """
        world = self._state.chunks.world
        most = groups.all_reduce(torch.tensor(count, device=groups.device_for(world)), world, dist.ReduceOp.MAX)
        return math.ceil(int(most) / multiple) * multiple

    def filler(self, samples: Sequence[int]) -> int:
        """Return the shortest of `samples`, or of all samples if there are none."""
        return min(samples or range(len(self._masks)), key=lambda sample: len(self._masks[sample]))

    def weights(self, samples: Sequence[int]) -> list[float]:
        """Return the factors on their KL, in a loss whose coefficient is the largest of the domains'."""
        coefs = self._state.coefs()
        relative = {NO_KL: 0.0} | {index: coef / max(coefs) if max(coefs) else 1.0 for index, coef in enumerate(coefs)}
        return [self._weights[sample] * relative[self.domain_ids[sample]] for sample in samples]

    def check_masks(self, masks: Sequence[Tensor]) -> None:
        """Raise unless the references have seen every token that `masks` put into the loss."""
        same_samples = [len(mask) for mask in masks] == [len(mask) for mask in self._masks]
        if not same_samples or (torch.cat(list(masks)) > torch.cat(list(self._masks))).any():
            raise ValueError(
                "the loss masks have gained tokens since the reference's pass, which scored only those that they had "
                "then. Set the masks before that pass."
            )

    def count_sequences(self) -> list[int]:
        """Return each domain's number of sequences over all ranks, drawn or not. This is a collective."""
        chunks = self._state.chunks
        mine = self._before_draw if chunks.counts_sequences else []
        counts = [mine.count(domain) for domain in range(len(self._state.coefs()))]
        return groups.all_reduce(torch.tensor(counts, device=groups.device_for(chunks.world)), chunks.world).tolist()


def neutral_where_unscored(ref_logprobs: Tensor, *, logprobs: Tensor, domain_ids: Tensor) -> Tensor:
    """An unscored token has a reference's logprob of 0, whose estimate can overflow. A weight of 0 won't mend that."""
    return torch.where(domain_ids == NO_KL, logprobs.detach(), ref_logprobs)
