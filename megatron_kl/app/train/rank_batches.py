"""Deal a rollout batch out to optimizer steps, data-parallel ranks and micro-batches."""

from collections.abc import Sequence
from typing import Any

import torch
from megatron.core import parallel_state

from megatron_kl.app import job
from megatron_kl.app.model.batches import Example, collate, padded_length, upload
from megatron_kl.app.options import TrainOptions
from megatron_kl.data.rollouts import Rollout
from megatron_kl.mcore.model.chunks import Chunks
from megatron_kl.rl.fraction import Share, draw_share


def _example(rollout: Rollout) -> Example:
    per_token = {"sampler_logprobs": rollout.logprobs, "ref_logprobs": rollout.ref_logprobs}
    present = {name: values for name, values in per_token.items() if values is not None}
    return Example(
        prompt=rollout.prompt_ids,
        response=rollout.response_ids,
        per_token={"loss_mask": rollout.loss_mask, **present},
        keep_sets=rollout.keep_sets,
        ref_top=rollout.ref_top,
    )


class RankBatches:
    """RankBatches holds this rank's share of `rollouts`, with the per-token data that `fields` names.

    Attributes:
        counts: The micro-batches of each optimizer step.
        rows: For each micro-batch, its rollouts' indices. Filler has the index just past the end.
        batches: For each micro-batch, the model's keywords.
        kl_shares: With `kl_fraction`, the micro-batches that hold the sequences which the reference scores. Those are
            drawn from all of an optimizer step's, so that the layout doesn't change them.
    """

    def __init__(
        self,
        rollouts: Sequence[Rollout],
        fields: Sequence[str],
        options: TrainOptions,
        chunks: Chunks,
        *,
        step: int | None,
    ) -> None:
        """`step` is the training step, or None for a held-out batch, which is scored whole and in one go."""
        examples = [_example(rollout) for rollout in rollouts]
        lengths = [padded_length(example, options) for example in examples]
        plan = job.plan(lengths, options, 1 if step is None else options.optimizer_steps)
        rank = parallel_state.get_data_parallel_rank()
        minibatches = [by_rank[rank] for by_rank in plan.steps]
        self.kl_shares: list[Share] | None = None
        if step is not None and options.kl_fraction != 1:
            self.kl_shares = []
            for index, by_rank in enumerate(plan.steps):
                items = sorted(item for micros in by_rank for micro in micros for item in micro)
                share = draw_share(len(items), options.kl_fraction, seed=options.seed, step=step, minibatch=index)
                drawn = [items[place] for place in share.indices]
                with_kl = _micro_batches(drawn, lengths, options)
                minibatches[index] = with_kl + _micro_batches(sorted(set(items) - set(drawn)), lengths, options)
                self.kl_shares.append(Share(indices=range(len(with_kl)), weight=share.weight))
        micros = [micro for minibatch in minibatches for micro in minibatch]
        self.counts = [len(minibatch) for minibatch in minibatches]
        self.rows = [upload(torch.tensor(micro or [len(examples)]), chunks.device) for micro in micros]
        self.batches: list[dict[str, Any]] = [
            collate([examples[index] for index in micro], fields, options, chunks) for micro in micros
        ]


def _micro_batches(items: list[int], lengths: list[int], options: TrainOptions) -> list[list[int]]:
    """Deal `items` out to the data-parallel ranks, and return this rank's micro-batches."""
    if not items:
        return []
    (by_rank,) = job.plan([lengths[item] for item in items], options, 1).steps
    return [[items[place] for place in micro] for micro in by_rank[parallel_state.get_data_parallel_rank()]]
