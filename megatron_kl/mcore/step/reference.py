"""The forward passes that score a rollout batch with one reference."""

import contextlib
import functools
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from megatron_kl._support import patched
from megatron_kl.distributed import groups
from megatron_kl.mcore.head.head import Head, HeadResult, Task
from megatron_kl.mcore.head.pairing import Part
from megatron_kl.mcore.head.resplit import Resplit
from megatron_kl.mcore.head.teacher import Teacher
from megatron_kl.mcore.model.chunks import Chunks, Model
from megatron_kl.mcore.model.no_trace import forward_alone, routing_freely
from megatron_kl.mcore.model.streams import Streams, global_streams, held_streams, model_streams, rewound
from megatron_kl.mcore.reference_state import ReferenceState
from megatron_kl.mcore.step.assignment import Assignment, Reader, Reading
from megatron_kl.mcore.step.checks import (
    check_dense_teacher,
    check_extra_passes,
    check_model,
    check_swap,
    check_teacher,
)
from megatron_kl.mcore.step.guards import check_equal_models_agree, kl_above_rounding
from megatron_kl.mcore.step.microbatch import MicroBatch, MiniBatch
from megatron_kl.mcore.step.passes import run_pass
from megatron_kl.mcore.step.reference_source import ReferenceSource
from megatron_kl.mcore.step.survey import Survey
from megatron_kl.mcore.step.twin import is_twin, with_noise_of
from megatron_kl.mcore.step.views import sequences_interact, why_shapes_are_fixed
from megatron_kl.mcore.swap import ModelReference
from megatron_kl.ops.divergences import is_dense
from megatron_kl.ops.request import Request
from megatron_kl.rl.schedules import make_schedule
from megatron_kl.settings import RegularizerSettings

_MakeTask = Callable[[Request], Task]
_Results = dict[MicroBatch, HeadResult]


class Reference:
    """It scores batches with the reference's weights. One of the policy's architecture gets the training pass's noise.

    Args:
        policy: The policy's chunks.
        head: The policy's head.
        vocab_size: The true size, or None if the user didn't give it.
        is_kept: Whether it will be used at all.
        others: The regularizer's references that were made before it.

    Attributes:
        rolling: The snapshots, if the reference is swapped into the policy's own tensors.
    """

    def __init__(
        self,
        source: ReferenceSource,
        settings: RegularizerSettings,
        *,
        policy: Chunks,
        head: Head | None,
        vocab_size: int | None,
        is_kept: bool,
        others: Sequence["Reference"] = (),
    ) -> None:
        source.check(settings)
        self.source = source
        self.is_kept = is_kept
        self.rolling: ModelReference | None = None
        self._settings = settings
        self._policy = policy
        self._chunks = policy
        self._head = head
        self._is_twin = False
        self._shares_draws = not source.precomputed
        self._is_noisy: dict[int, bool] = {}  # by a digest of all ranks' modes, where a pass has drawn numbers
        if source.model is not None:
            self._use_own_model(source.model, vocab_size=vocab_size)
        elif self.is_kept and not source.precomputed:
            check_extra_passes(policy)
        if self.is_kept and source.swaps:
            check_swap(policy)
            self.rolling = ModelReference(
                policy,
                settings,
                checkpoint=source.checkpoint,
                keep_initial=settings.kl_log_initial,
                vocab_size=vocab_size,
                others=[other.rolling for other in others if other.rolling is not None],
            )
        self.state = ReferenceState(self.rolling, schedule=None if source.chosen() else make_schedule(settings))

    def _use_own_model(self, model: Model, *, vocab_size: int | None) -> None:
        policy = self._policy
        with groups.failing_together(policy.world):
            self._chunks = Chunks(model)
            check_model(self._chunks)
            check_teacher(self._chunks, policy, vocab_size=vocab_size)
            if is_dense(self._settings.kl_estimator):
                check_dense_teacher(self._chunks, policy)
        with groups.failing_together(policy.world):
            self._head = Head.of(self._chunks, self._settings, vocab_size=vocab_size)
        self._is_twin = is_twin(self._chunks, policy)
        self._shares_draws = self._is_twin

    def is_policy(self) -> bool:
        """Say whether its latest pass gave what a pass of the policy would. Only the policy replays routes."""
        if self.rolling is None or self._policy.config.moe_enable_routing_replay:
            return False
        return self.rolling.source_step == self.rolling.step

    def gives_logprobs(self, *, dense: bool) -> bool:
        """A loop that names no estimator doesn't know which it will get, so it has the logprobs with either."""
        return not dense or self._settings.kl_estimator is None

    def score(self, minibatches: list[MiniBatch], *, dense: bool, held_out: bool) -> None:
        """Give each micro-batch in its minibatch's share the reference's results, in the modes that the policy is in.

        `dense` keeps hidden states. A `held_out` batch leaves `state` as it is.
        """
        task = self._task(dense=dense)
        with self._running(held_out=held_out):
            results = self._run(minibatches, task)
            for micro, (scores, kept) in results.items():
                micro.ref_logprobs = None if scores is None else scores.logprobs
                micro.teacher = kept
            is_initial = self.rolling is not None and self.rolling.source_step == 0 and self.gives_logprobs(dense=dense)
            self._score_initial(minibatches, dense=dense, known=results if is_initial else None)

    def reader(self, domains: list[int], *, surveyed: Survey) -> Reader:
        """Describe this reference for `assign`."""
        config = self._chunks.config
        fixed_by = why_shapes_are_fixed(config)
        if fixed_by and surveyed.has_own_view:
            raise ValueError(f"ref_inputs have other shapes than the policy's inputs, which {fixed_by} doesn't allow")
        can_select = surveyed.can_select and not fixed_by and not sequences_interact(config)
        return Reader(domains=domains, chunks=self._chunks, can_select=can_select)

    def score_assigned(
        self, surveyed: Survey, assignment: Assignment, *, dense: bool, held_out: bool
    ) -> dict[MicroBatch, Part]:
        """Act as `score` for what is assigned: add to the micro-batches' `ref_logprobs`, and return their parts."""
        minibatches = surveyed.minibatches
        with self._running(held_out=held_out, has_own_view=surveyed.has_own_view):
            if surveyed.has_own_view:  # whose shapes can't take the policy's draws
                with self._chunks.without_noise(), rewound(self._streams()):
                    results = self._run(minibatches, self._task(dense=dense), assignment, shares_draws=False)
            else:
                results = self._run_selected(minibatches, self._task(dense=dense), assignment)
            self._score_initial(minibatches, dense=dense, known=None)
        parts = {}
        for micro, reading in _by_micro(minibatches, assignment).items():
            scores, kept = results[micro]
            if scores is not None and micro.ref_logprobs is not None:
                micro.ref_logprobs += scores.logprobs
            if kept is not None and reading.pairing is not None:
                parts[micro] = Part(reading.pairing, kept)
        return parts

    def _task(self, *, dense: bool) -> _MakeTask:
        teacher = None
        if dense:
            check_dense_teacher(self._chunks, self._policy)
            teacher = Teacher(borrowed=True, resplit=Resplit.between(teacher=self._chunks, policy=self._policy))
        return functools.partial(Task, keep=teacher, with_scores=self.gives_logprobs(dense=dense), fp32_logits=dense)

    def _score_initial(self, minibatches: list[MiniBatch], *, dense: bool, known: _Results | None) -> None:
        if self.rolling is None or not self._settings.kl_log_initial:
            return
        if known is None:
            self.rolling.show_initial()
            known = self._run(minibatches, functools.partial(Task, fp32_logits=dense))
        for micro, logprobs in zip(known, _logprobs(known), strict=True):
            micro.initial_logprobs = logprobs

    def _run_selected(self, minibatches: list[MiniBatch], task: _MakeTask, assignment: Assignment) -> _Results:
        """Noise is only the policy's in the policy's shapes, so a reference that has any reads whole micro-batches."""
        if not self._shares_draws:
            return self._run(minibatches, task, assignment)
        modes = self._sum_over_ranks(zlib.crc32(bytes(self._policy.modes().values())))
        if not self._is_noisy.get(modes):
            streams = self._streams()
            with rewound(streams):
                before = [stream.get_state() for stream in streams.values()]
                results = self._run(minibatches, task, assignment, shares_draws=False)
                has_drawn = before != [stream.get_state() for stream in streams.values()]
                if modes not in self._is_noisy and self._sum_over_ranks(has_drawn):
                    self._is_noisy[modes] = self._uses_its_draws(minibatches, assignment)
            if not self._is_noisy.get(modes):
                return results
        return self._run(minibatches, task, list(map(_whole, minibatches, assignment)))

    def _uses_its_draws(self, minibatches: list[MiniBatch], assignment: Assignment) -> bool:
        """Transformer Engine's attention may draw numbers, and make no use of them."""
        first, second = (_logprobs(self._run(minibatches, Task, assignment, shares_draws=False)) for _ in range(2))
        return self._sum_over_ranks(not all(map(torch.equal, first, second))) > 0

    def _streams(self) -> Streams:
        return model_streams(self._chunks.modules(), self._policy.device) | held_streams(self._policy.modules())

    def _sum_over_ranks(self, value: int) -> int:
        local = torch.full((), int(value), dtype=torch.long, device=self._policy.device)
        return int(groups.all_reduce(local, self._policy.world))

    def _run(
        self,
        minibatches: list[MiniBatch],
        task: _MakeTask,
        assignment: Assignment | None = None,
        *,
        shares_draws: bool = True,
    ) -> _Results:
        """Return the results of what is assigned, or else of the minibatches' shares."""
        # An interleaved schedule takes only some counts of micro-batches, so there each minibatch has its own pass.
        size = 1 if len(self._chunks.models) > 1 else len(minibatches)
        results: _Results = {}
        for first in range(0, len(minibatches), size):
            together = minibatches[first : first + size]
            run = functools.partial(
                run_pass,
                [minibatch.replay for minibatch in together],
                self._chunks,
                self._head,
                shares_draws=shares_draws and self._shares_draws,
            )
            if assignment is None:
                tasks = {micro: task(micro.request) for minibatch in together for micro in minibatch.in_share()}
                scored = run(list(tasks.values()), only=[minibatch.share.indices for minibatch in together]).scored
            elif any(parts := assignment[first : first + size]):
                tasks = {micro: _paired(task, micro, each) for micro, each in _by_micro(together, parts).items()}
                edits = [{index: reading.call for index, reading in part.items()} for part in parts]
                with patched(self._chunks.config, variable_seq_lengths=True):
                    scored = run(list(tasks.values()), edits=edits).scored
            else:
                continue
            results.update(zip(tasks, scored, strict=True))
        return results

    def check_noise_is_shared(self, minibatch: MiniBatch, *, domains: list[int]) -> None:
        """Call this after the first training pass, which is before any update. It has scored these `domains`."""
        if self.rolling is not None:
            if self.rolling.equals_policy and not self._policy.config.moe_enable_routing_replay:
                check_equal_models_agree(minibatch, self._policy, domains=domains)
        elif self._shares_draws:
            self._check_draws(minibatch)

    def _check_draws(self, minibatch: MiniBatch) -> None:
        """A reference that runs other code than the policy may draw other amounts of random numbers."""
        if not self._sum_over_ranks(minibatch.replay.draws.diverged):
            return
        # That does no harm if the reference makes no use of its draws, as Transformer Engine's attention may not.
        with self._running(held_out=True):
            with_shared_draws = _logprobs(self._run([minibatch], Task))
        self._shares_draws = False
        with self._running(held_out=True):
            with_own_draws = _logprobs(self._run([minibatch], Task))
        pairs = zip(with_shared_draws, with_own_draws, strict=True)
        per_token = [(first - second).square() / 2 * minibatch.share.weight for first, second in pairs]
        if kl_above_rounding(per_token, self._policy, num_tokens=minibatch.num_tokens):
            self._shares_draws = True
            raise ValueError(
                "the reference and the policy draw different amounts of random numbers, as they do with an adapter's "
                "dropout on top of the model's. Their noise would then differ, and count as divergence: switch one off."
            )

    @contextlib.contextmanager
    def _running(self, *, held_out: bool, has_own_view: bool = False) -> Iterator[None]:
        own_draws = {} if self._shares_draws else global_streams(self._policy.device)
        with (
            self._policy.leaving_no_trace(),
            rewound(own_draws),
            routing_freely(self._chunks.modules()),
            self._as_reference(held_out=held_out, has_own_view=has_own_view),
        ):
            yield

    def _as_reference(self, *, held_out: bool, has_own_view: bool) -> AbstractContextManager[object]:
        if self.rolling is not None:
            return self.rolling.borrowed() if held_out else self.state.weights(has_own_view=has_own_view)
        if self.source.context is not None:
            return self.source.context()
        return self._own_model()

    @contextlib.contextmanager
    def _own_model(self) -> Iterator[None]:
        chunks = self._chunks
        noise = with_noise_of(self._policy, twin=chunks) if self._is_twin else chunks.without_noise()
        # The teacher gets the policy's batches, so its stages have to exchange shapes if the policy's do.
        varies = self._policy.config.variable_seq_lengths or chunks.config.variable_seq_lengths
        with noise, forward_alone(chunks.modules(), chunks.config), patched(chunks.config, variable_seq_lengths=varies):
            yield


def _whole(minibatch: MiniBatch, readings: dict[int, Reading]) -> dict[int, Reading]:
    """The first pass with noise reads every micro-batch, so that each gets the draws that it would without us."""
    indices = readings if minibatch.replay.has_drawn else minibatch.share.indices
    return {index: readings.get(index, Reading(None))._replace(selection=None) for index in indices}


def _by_micro(minibatches: list[MiniBatch], assignment: Assignment) -> dict[MicroBatch, Reading]:
    pairs = zip(minibatches, assignment, strict=True)
    return {mini.microbatches[index]: each for mini, part in pairs if mini.microbatches for index, each in part.items()}


def _paired(task: _MakeTask, micro: MicroBatch, reading: Reading) -> Task:
    if reading.pairing is None:
        return Task(micro.request, with_scores=False)
    pairing = reading.paired()
    return task(pairing.request(micro.request))._replace(pairing=pairing)


def _logprobs(results: _Results) -> list[Tensor]:
    return [scores.logprobs for scores, _ in results.values() if scores is not None]
