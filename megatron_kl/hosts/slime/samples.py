"""Follow the samples of slime or miles from the reference's pass into the micro-batches of training."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from megatron_kl.distributed import groups
from megatron_kl.hosts.common.run_state import RunState
from megatron_kl.hosts.slime import head
from megatron_kl.mcore.head.deferred import DeferredHead

Samples = dict[str, Any]  # the host's lists, with an entry for each sample


def micro_batches_of(iterator: Any) -> list[list[int]]:
    """Return the samples of each micro-batch. Without a schedule, miles takes them in order, a fixed number at once."""
    if iterator.micro_batch_indices is not None:
        return iterator.micro_batch_indices
    size = iterator.micro_batch_size
    return [
        list(range(start, start + size)) for start in range(0, len(iterator.rollout_data["tokens"]) + 1 - size, size)
    ]


class PlannedSamples:
    """Making this plans a rollout batch, on every rank. All of the passes share a sample's tensor of tokens."""

    def __init__(
        self, state: RunState, data_iterator: Any, num_microbatches: Sequence[int], *, column: str, source_name: str
    ) -> None:
        data = data_iterator[0].rollout_data
        micro_batches = iter(micro_batches_of(data_iterator[0]))
        self._chunks = state.chunks
        self._tokens = list(data["tokens"])  # held, so that no other tensor gets their ids
        self._numbers = {id(tokens): number for number, tokens in enumerate(self._tokens)}
        self.plan = state.plan_samples(
            masks=_masks(data),
            sources=data.get(column) or [None] * len(self._tokens),
            column=source_name,
            steps=[list(itertools.chain(*itertools.islice(micro_batches, count))) for count in num_microbatches],
        )

    def check_unchanged(self, rollout_data: Mapping[str, Any]) -> None:
        """--rollout-data-postprocess-path runs after the reference's pass. This is a collective."""
        with groups.failing_together(self._chunks.world):
            if list(map(id, rollout_data["tokens"])) != list(self._numbers):
                raise ValueError("the job must train on the samples that its reference has scored, each of them once")
            self.plan.check_masks(_masks(rollout_data))

    def dense_scoring(
        self,
        deferred: DeferredHead,
        tokens: Sequence[Tensor],
        *,
        lay_out: head.LayOut,
        scored: Tensor,
    ) -> head.DenseScoring | None:
        """Return what scores the micro-batch with these `tokens`, if the divergence is dense."""
        hidden = self.plan.hidden
        if hidden is None:
            return None
        samples = [self._numbers[id(each)] for each in tokens]
        numbers = torch.atleast_2d(lay_out(hidden.numbering(samples)))
        return head.DenseScoring(
            functools.partial(hidden.score, deferred, samples=samples, numbers=numbers, mask=scored.view_as(numbers))
        )

    def for_each_token(self, micro_batch: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
        """Return the weight and the domain of each of this rank's response tokens."""

        def spread(values: Sequence[float], dtype: torch.dtype) -> Tensor:
            pairs = zip(values, micro_batch["ref_log_probs"], strict=True)
            return torch.cat([torch.full_like(like, value, dtype=dtype) for value, like in pairs])

        samples = [self._numbers[id(tokens)] for tokens in micro_batch["unconcat_tokens"]]
        domain_ids = [self.plan.domain_ids[sample] for sample in samples]
        return spread(self.plan.weights(samples), torch.float32), spread(domain_ids, torch.int64)


def _masks(rollout_data: Mapping[str, Any]) -> list[Tensor]:
    by_tokens = head.loss_masks_on_host(rollout_data)
    return [by_tokens[id(tokens)] != 0 for tokens in rollout_data["tokens"]]
