"""Rollout batches from a file, in order and wrapping around."""

import collections
import dataclasses
import itertools
import math
from pathlib import Path

from megatron_kl._support import warn_once
from megatron_kl.app.model.batches import Example, padded_length
from megatron_kl.app.model.folder import ModelFiles
from megatron_kl.app.options import TrainOptions
from megatron_kl.data.foreign import Options
from megatron_kl.data.rollouts import Rollout, read_rollouts
from megatron_kl.flags import flag
from megatron_kl.settings import SCHEDULE_SETTINGS


class FileSource:
    """`fields` names the per-token data that every rollout has, as the model's keywords."""

    def __init__(self, options: TrainOptions, model: ModelFiles) -> None:
        self._options = options
        self.position = 0
        reading = Options(options.temperature, options.vllm_logprobs, options.reward_key)
        rollouts = read_rollouts(Path(str(options.rollouts)), vocab_size=model.architecture.vocab_size, options=reading)
        self._rollouts = [dataclasses.replace(rollout, fields={}) for rollout in rollouts]
        for rollout, name in itertools.product(self._rollouts, ("reward", "group")):
            if getattr(rollout, name) is None:
                raise ValueError(f"{rollout.where}: the field {name} is missing, and training needs it")
        if options.max_tokens:
            for rollout in self._rollouts:
                length = padded_length(Example(rollout.prompt_ids, rollout.response_ids, {}), options)
                if length > options.max_tokens:
                    raise ValueError(f"{rollout.where}: the rollout takes {length} tokens: raise --max-tokens")
        sizes = collections.Counter(rollout.group for rollout in self._rollouts)
        if alone := sum(size == 1 for size in sizes.values()):
            warn_once(f"{alone} rollout(s) are alone in their group. They have no baseline, so their advantage is 0.")
        self.fields = ["loss_mask"]
        if self._has_logprobs():
            self.fields.append("sampler_logprobs")
        if self._has_reference():
            self.fields.append("ref_logprobs")

    def _has_logprobs(self) -> bool:
        lacking = [rollout for rollout in self._rollouts if rollout.logprobs is None]
        none_given = len(lacking) == len(self._rollouts) and not any(rollout.logprobs_fault for rollout in lacking)
        needed = self._options.importance_sampling is not None or self._options.kl_source == "sampler"
        if lacking and (needed or not (none_given or self._options.recompute_old_logprobs)):
            first = next((rollout for rollout in lacking if rollout.logprobs_fault), lacking[0])
            mend = (
                "--importance-sampling and --kl-source sampler need them" if needed else "Pass --recompute-old-logprobs"
            )
            raise ValueError(f"{first.where}: {first.logprobs_fault or 'the sampler logprobs are missing'}. {mend}.")
        return not lacking

    def _has_reference(self) -> bool:
        if not self._options.precomputed_reference or all(rollout.ref_logprobs is None for rollout in self._rollouts):
            return False
        for name in ("ref_model", *SCHEDULE_SETTINGS):
            if getattr(self._options, name) is not None:
                raise ValueError(
                    f"{flag(name)} conflicts with the ref_logprobs in {self._options.rollouts}: leave it out, or pass "
                    "--no-precomputed-reference"
                )
        mend = "Score the file again, or pass --no-precomputed-reference."
        for rollout in self._rollouts:
            if rollout.ref_logprobs is None or rollout.temperature is None:
                raise ValueError(
                    f"{rollout.where}: a precomputed reference needs ref_logprobs and their temperature. {mend}"
                )
            if not math.isclose(rollout.temperature, self._options.temperature):
                raise ValueError(
                    f"{rollout.where}: ref_logprobs were made at temperature {rollout.temperature:g}, but this run's "
                    f"temperature is {self._options.temperature:g}. {mend}"
                )
        return True

    def check_steps(self, steps: int) -> None:
        """Refuse a batch size that splits a group within the next `steps` batches."""
        count = len(self._rollouts)
        size = self._options.batch_size
        last = {rollout.group: index for index, rollout in enumerate(self._rollouts)}
        reach = list(itertools.accumulate((last[rollout.group] for rollout in self._rollouts), max))
        for step in range(1, min(steps, count) + 1):
            boundary = (self.position + step * size) % count
            if boundary and reach[boundary - 1] >= boundary:
                split = self._rollouts[reach[boundary - 1]]
                raise ValueError(
                    f"--batch-size {size} splits the group {split.group!r} ({split.where}). Use a multiple of the "
                    "group size, keep each group's rollouts together, and give each group a name of its own."
                )

    def next_batch(self, step: int) -> list[Rollout]:
        batch = []
        for place in range(self.position, self.position + self._options.batch_size):
            lap, index = divmod(place, len(self._rollouts))
            batch.append(dataclasses.replace(self._rollouts[index], group=f"{lap}:{self._rollouts[index].group}"))
        self.position += len(batch)
        return batch
