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
    """

    def __init__(
        self, rollouts: Sequence[Rollout], fields: Sequence[str], options: TrainOptions, chunks: Chunks, *, steps: int
    ) -> None:
        examples = [_example(rollout) for rollout in rollouts]
        plan = job.plan([padded_length(example, options) for example in examples], options, steps)
        shares = [step[parallel_state.get_data_parallel_rank()] for step in plan.steps]
        micros = [micro for share in shares for micro in share]
        self.counts = [len(share) for share in shares]
        self.rows = [upload(torch.tensor(micro or [len(examples)]), chunks.device) for micro in micros]
        self.batches: list[dict[str, Any]] = [
            collate([examples[index] for index in micro], fields, options, chunks) for micro in micros
        ]
