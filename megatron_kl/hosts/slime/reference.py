"""Run each reference on its own samples of a rollout batch of slime or miles."""

import copy
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from megatron_kl.hosts.common.sample_plan import SamplePlan
from megatron_kl.hosts.slime.samples import Samples, micro_batches_of
from megatron_kl.mcore.model.chunks import Chunks
from megatron_kl.mcore.reference_state import ReferenceState

Columns = dict[str, list[Tensor]]


class ReferencePasses:
    """This runs the host's `forward_only` for each reference of a rollout batch, and joins the results."""

    def __init__(
        self, forward_only: Callable[..., Columns], data_iterator: Any, *, plan: SamplePlan | None, chunks: Chunks
    ) -> None:
        self._forward_only = forward_only
        self._data_iterator = data_iterator
        self._data = data_iterator[0].rollout_data
        self._plan = plan
        self._chunks = chunks
        self._results: dict[str, dict[int, Tensor]] = {}
        if plan is not None and chunks.last is not None:  # the loss needs these even if no sample is scored
            self._results["ref_log_probs"] = {}

    def add_pass(self, reference: ReferenceState) -> None:
        """Score the samples of `reference`, whose weights the model holds. Call this on every rank."""
        samples: Sequence[int] = range(len(self._data["tokens"]))
        if self._plan is None:
            results = self._forward_only()
        else:
            samples = self._plan.scored_by(reference)
            with self._plan.collecting(reference):
                results = self._score_some(samples, plan=self._plan)
        for name, values in results.items():
            self._results.setdefault(name, {}).update(zip(samples, values, strict=False))

    def _score_some(self, samples: Sequence[int], *, plan: SamplePlan) -> Columns:
        """The results may go on with those of fillers."""
        first = self._data_iterator[0]
        micro_batches = _packed(samples, lengths=self._data["total_lengths"], like=micro_batches_of(first))
        count = plan.on_every_rank(len(micro_batches), multiple=self._chunks.microbatch_multiple)
        if count == 0:
            return {}
        micro_batches += [[plan.filler(samples)]] * (count - len(micro_batches))
        # The host needs micro-batches that take each sample of their data once.
        order = list(itertools.chain(*micro_batches))
        places = itertools.count()
        some = copy.copy(first)
        some.micro_batch_indices = [[next(places) for _ in micro_batch] for micro_batch in micro_batches]
        some.rollout_data = {
            name: [values[sample] for sample in order]
            for name, values in self._data.items()
            if isinstance(values, list) and len(values) == len(self._data["tokens"])
        }
        iterators = [copy.copy(some) for _ in self._data_iterator]
        return self._forward_only(data_iterator=iterators, num_microbatches=[count])

    def columns(self, *, this_ranks_part: Callable[[Tensor, Samples, int], Tensor]) -> Columns:
        """Return what the host's one pass would, with 0 for the samples that no reference has scored."""

        def zeros(sample: int) -> Tensor:
            whole = torch.zeros(self._data["response_lengths"][sample], device=self._chunks.device)
            return this_ranks_part(whole, self._data, sample)

        samples = range(len(self._data["tokens"]))
        return {
            name: [found[sample] if sample in found else zeros(sample) for sample in samples]
            for name, found in self._results.items()
        }


def _packed(samples: Sequence[int], *, lengths: Sequence[int], like: Sequence[Sequence[int]]) -> list[list[int]]:
    """Fill micro-batches in order, with no more tokens and samples than the largest of the host's own have."""
    most_tokens = max(sum(lengths[sample] for sample in micro_batch) for micro_batch in like)
    most_samples = max(map(len, like))
    micro_batches: list[list[int]] = []
    tokens = 0
    for sample in samples:
        if not micro_batches or tokens + lengths[sample] > most_tokens or len(micro_batches[-1]) == most_samples:
            micro_batches.append([])
            tokens = 0
        micro_batches[-1].append(sample)
        tokens += lengths[sample]
    return micro_batches
