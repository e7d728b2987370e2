"""Take rollout batches from a file, in order and wrapping around."""

import collections
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

from megatron_kl._support import announce, first_that_applies, warn_once
from megatron_kl.app.model.batches import Example, check_max_tokens
from megatron_kl.app.model.folder import ModelFiles
from megatron_kl.app.options import TrainOptions
from megatron_kl.app.train.file_reference import other_reference, reference_fields, with_own_tokens_as_top
from megatron_kl.data.formats import ReadOptions
from megatron_kl.data.rollouts import Rollout, read_rollouts
from megatron_kl.ops.divergences import is_dense


def episode_starts(rollouts: Sequence[Rollout]) -> list[int]:
    """Return for each rollout the index of its episode's first part, which is its own unless it has siblings."""
    firsts: dict[tuple[str | None, str | int], int] = {}
    return [firsts.setdefault((each.group, each.part_of or index), index) for index, each in enumerate(rollouts)]


class FileSource:
    """`fields` names the per-token data that every rollout has, as the model's keywords.

    A file in which no rollout has a reward `distils`.
    """

    def __init__(self, options: TrainOptions, model: ModelFiles, vocab_size: int) -> None:
        self._options = options
        self.position = 0
        needs_teacher = options.precomputed_reference and other_reference(options) is None
        reading = ReadOptions(
            temperature=options.temperature,
            vllm_logprobs=options.vllm_logprobs,
            reward_key=options.reward_key,
            teacher=options.teacher_logprobs or ("auto" if needs_teacher else None),
            uses_reference=needs_teacher and options.uses_kl,
            samples_rest=options.samples_rest,
        )
        rollouts = read_rollouts(Path(str(options.rollouts)), vocab_size=vocab_size, options=reading)
        self._rollouts = [dataclasses.replace(rollout, fields={}) for rollout in rollouts]
        self.distils = all(rollout.reward is None for rollout in self._rollouts)
        if self.distils:
            self._check_teacher()
        else:
            self._check_rewards()
        self._check_lengths(model)
        reference = reference_fields(self._rollouts, options, model)
        if "ref_top_ids" in reference and self._rollouts[0].ref_top is None:
            announce(
                f"{options.rollouts} has the teacher's logprob of each token and no more, so the student matches just "
                "that probability. `score --ref-top-k` stores more of the teacher."
            )
            self._rollouts = list(map(with_own_tokens_as_top, self._rollouts))
        if reference and options.kl_coef != 0:
            ends = {token for rollout in self._rollouts for token in rollout.ref_end_ids}
            model.learn_stop_tokens(ends, vocab_size=vocab_size)
        self.fields = ["loss_mask"]
        if self._has_logprobs():
            self.fields.append("sampler_logprobs")
        if any(rollout.keep_sets is not None for rollout in self._rollouts):
            self.fields.append("keep_ids")
        self.fields += reference

    def resolved_options(self) -> TrainOptions:
        """Return the options with the defaults that follow from the file."""
        options = self._options
        exact = "ref_top_ids" in self.fields or "sampler_logprobs" not in self.fields
        if self.distils and not exact and "ref_logprobs" in self.fields and options.kl_placement == "loss":
            options = dataclasses.replace(options, kl_estimator=options.kl_estimator or "k3+")
        return options.resolved(distils=self.distils, exact=exact)

    def _check_lengths(self, model: ModelFiles) -> None:
        longest = max(self._rollouts, key=lambda rollout: len(rollout.prompt_ids) + len(rollout.response_ids))
        example = Example(longest.prompt_ids, longest.response_ids, {})
        check_max_tokens(longest.where, example, self._options, max_tokens=self._options.max_tokens)
        length = len(longest.prompt_ids) + len(longest.response_ids)
        context = model.architecture.max_length
        if length > context:
            warn_once(f"{longest.where}: the rollout has {length} tokens, more than the model's context of {context}.")

    def _check_teacher(self) -> None:
        has_own = any(rollout.ref_top is not None or rollout.ref_logprobs is not None for rollout in self._rollouts)
        if self._options.ref_model is None and not (has_own and self._options.precomputed_reference):
            raise ValueError(
                f"{self._rollouts[0].where}: the field reward is missing. Training needs rewards, or a teacher to "
                "distil from: --ref-model, or its logprobs in the file."
            )

    def _check_rewards(self) -> None:
        for rollout, name in itertools.product(self._rollouts, ("reward", "group")):
            if getattr(rollout, name) is None:
                raise ValueError(f"{rollout.where}: the field {name} is missing, and training on rewards needs it")
        self._check_episodes()
        starts = set(episode_starts(self._rollouts))
        sizes = collections.Counter(self._rollouts[index].group for index in starts)
        if alone := sum(size == 1 for size in sizes.values()):
            warn_once(f"{alone} rollout(s) are alone in their group. They have no baseline, so their advantage is 0.")

    def _check_episodes(self) -> None:
        by_sequence = self._options.aggregation != "token-mean" or self._options.kl_reward_level == "sequence"
        firsts: dict[str, Rollout] = {}
        for rollout in self._rollouts:
            if rollout.part_of is None or (first := firsts.setdefault(rollout.part_of, rollout)) is rollout:
                continue
            causes = {
                "in another group. Give them one, as slime's rollout dumps do": first.group != rollout.group,
                "with another reward. Give each part the episode's": first.reward != rollout.reward,
                "which --aggregation or --kl-reward-level would count as a sequence of its own": by_sequence,
            }
            if cause := first_that_applies(causes):
                raise ValueError(f"{rollout.where} is a part of the same episode as {first.where}, {cause}.")

    def _has_logprobs(self) -> bool:
        options = self._options.resolved(distils=self.distils)
        lacking = [rollout for rollout in self._rollouts if rollout.logprobs is None]
        none_given = len(lacking) == len(self._rollouts) and not any(rollout.logprobs_fault for rollout in lacking)
        needed = options.importance_sampling is not None or options.kl_source == "sampler"
        has_ratio = not (self.distils and options.kl_placement == "loss" and is_dense(options.kl_estimator))
        if lacking and (needed or (has_ratio and not (none_given or options.recompute_old_logprobs))):
            first = next((rollout for rollout in lacking if rollout.logprobs_fault), lacking[0])
            mend = (
                "--importance-sampling and --kl-source sampler need them" if needed else "Pass --recompute-old-logprobs"
            )
            raise ValueError(f"{first.where}: {first.logprobs_fault or 'the sampler logprobs are missing'}. {mend}.")
        return not lacking

    def check_steps(self, steps: int) -> None:
        """Refuse a batch size that splits a group within the next `steps` batches."""
        if self.distils:
            return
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

    def texts(self) -> Iterator[tuple[str, list[int]]]:
        """Yield each rollout's place in the file, and its ids."""
        return ((rollout.where, [*rollout.prompt_ids, *rollout.response_ids]) for rollout in self._rollouts)

    def first_rollouts(self, steps: int) -> list[Rollout]:
        return self._rollouts[: steps * self._options.batch_size]

    def next_batch(self, step: int) -> list[Rollout]:
        batch = []
        for place in range(self.position, self.position + self._options.batch_size):
            lap, index = divmod(place, len(self._rollouts))
            batch.append(dataclasses.replace(self._rollouts[index], group=f"{lap}:{self._rollouts[index].group}"))
        self.position += len(batch)
        return batch
