"""Where a step's reference comes from, and the forward passes that score the batch with it."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import cast

from torch import Tensor

from megatron_kl._support import patched
from megatron_kl.distributed import groups
from megatron_kl.mcore.head.head import Head
from megatron_kl.mcore.head.request import HeadInput, unrounded
from megatron_kl.mcore.head.resplit import Resplit
from megatron_kl.mcore.head.teacher import Teacher
from megatron_kl.mcore.model.chunks import Chunks, Model
from megatron_kl.mcore.model.no_trace import forward_alone, routing_freely
from megatron_kl.mcore.model.streams import global_streams, rewound
from megatron_kl.mcore.state import KLState
from megatron_kl.mcore.step.checks import check_dense_teacher, check_model, check_teacher
from megatron_kl.mcore.step.guards import kl_above_rounding
from megatron_kl.mcore.step.inputs import logprobs_request
from megatron_kl.mcore.step.microbatch import MiniBatch, ReferenceScores
from megatron_kl.mcore.step.twin import is_twin, with_noise_of
from megatron_kl.ops.divergences import is_dense
from megatron_kl.rl.schedules import make_schedule
from megatron_kl.settings import RegularizerSettings

Context = Callable[[], AbstractContextManager[object]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReferenceSource:
    """`KLRegularizer`'s `ref_*` arguments. With none of them, the reference is the policy's own earlier weights."""

    checkpoint: str | Path | None
    model: Model | None
    context: Context | None
    precomputed: bool

    def chosen(self) -> list[str]:
        """The arguments that were given."""
        given = {
            "ref_checkpoint": self.checkpoint is not None,
            "ref_model": self.model is not None,
            "ref_context": self.context is not None,
            "ref_precomputed": self.precomputed,
        }
        return [name for name, is_given in given.items() if is_given]

    @property
    def swaps(self) -> bool:
        """Whether the reference's weights are swapped into the policy's tensors."""
        return not self.chosen() or self.checkpoint is not None

    def check(self, settings: RegularizerSettings) -> None:
        chosen = [*make_schedule(settings).chosen(), *self.chosen()]
        if len(chosen) > 1:
            raise ValueError(f"the reference settings {' and '.join(chosen)} conflict: choose one")
        if not self.swaps and (settings.kl_log_initial or settings.kl_snapshot_dir):
            raise ValueError(f"kl_log_initial and kl_snapshot_dir need snapshots, and {chosen[0]} keeps none")
        if settings.kl_rest != RegularizerSettings.kl_rest and not self.precomputed:
            raise ValueError(
                "kl_rest only applies to a top-k reference that comes with the data, and this reference has weights"
            )


class ReferencePass:
    """`chunks` and `head` are the policy's. `vocab_size` is the true size, or None if the user didn't give it.

    A reference with the policy's architecture gets the training pass's noise.
    """

    def __init__(
        self,
        source: ReferenceSource,
        chunks: Chunks,
        head: Head | None,
        settings: RegularizerSettings,
        *,
        vocab_size: int | None,
    ) -> None:
        source.check(settings)
        self._is_twin = False
        self._shares_draws = not source.precomputed
        self._source = source
        self._settings = settings
        self._chunks = chunks
        self._head = head
        self._policy = chunks
        if source.model is None:
            return
        with groups.failing_together(chunks.world):
            self._chunks = Chunks(source.model)
            check_model(self._chunks)
            check_teacher(self._chunks, chunks, vocab_size=vocab_size)
            if is_dense(settings.kl_estimator):
                check_dense_teacher(self._chunks, chunks)
        with groups.failing_together(chunks.world):
            self._head = Head.of(self._chunks, settings, vocab_size=vocab_size)
        self._is_twin = is_twin(self._chunks, chunks)
        self._shares_draws = self._is_twin

    def run(self, minibatches: list[MiniBatch], state: KLState, *, dense: bool, held_out: bool) -> None:
        """Give each micro-batch its `reference`, in the modes that the policy is in.

        `dense` keeps hidden states. A `held_out` batch leaves `state` as it is.
        """
        if self._source.precomputed:
            return
        if dense:
            check_dense_teacher(self._chunks, self._policy)
        resplit = Resplit.between(teacher=self._chunks, policy=self._policy)
        teacher = Teacher(borrowed=True, resplit=resplit) if dense else None
        # A loop that names no estimator doesn't know which it will get, so it has the logprobs with either.
        with_logprobs = not dense or self._settings.kl_estimator is None
        with self._running(state, held_out=held_out):
            for minibatch in minibatches:
                _record(minibatch, self._score(minibatch, dense=dense, teacher=teacher, with_logprobs=with_logprobs))
            if state.rolling is None or not self._settings.kl_log_initial:
                return
            is_initial = state.rolling.source_step == 0 and with_logprobs
            if not is_initial:
                state.rolling.show_initial()
            for minibatch in minibatches:
                found = [micro.reference for micro in minibatch.microbatches]
                initial = found if is_initial else self._score(minibatch, dense=dense, teacher=None, with_logprobs=True)
                pairs = zip(found, initial, strict=True)
                _record(minibatch, [scores._replace(initial_logprobs=first.logprobs) for scores, first in pairs])

    def check_draws(self, minibatch: MiniBatch, state: KLState) -> None:
        """After a training pass, where the reference runs other code than the policy and so may draw otherwise."""
        if not self._shares_draws or not any(
            groups.gather_objects(minibatch.replay.draws_diverged, self._policy.world)
        ):
            return
        # That does no harm if the reference makes no use of its draws, as Transformer Engine's attention may not.
        with_its_draws = self._logprobs(minibatch, state)
        self._shares_draws = False
        with_others = self._logprobs(minibatch, state)
        gaps = [first - second for first, second in zip(with_its_draws, with_others, strict=True)]
        if kl_above_rounding([gap.square() / 2 for gap in gaps], self._policy, num_tokens=minibatch.num_tokens):
            self._shares_draws = True
            raise ValueError(
                "the reference and the policy draw different amounts of random numbers, as they do with an adapter's "
                "dropout on top of the model's. Their noise would then differ, and count as divergence: switch one off."
            )

    def _logprobs(self, minibatch: MiniBatch, state: KLState) -> list[Tensor]:
        with self._running(state, held_out=True):
            found = self._score(minibatch, dense=False, teacher=None, with_logprobs=True)
        return [cast(Tensor, scores.logprobs) for scores in found]

    @contextlib.contextmanager
    def _running(self, state: KLState, *, held_out: bool) -> Iterator[None]:
        own_draws = {} if self._shares_draws else global_streams(self._policy.device)
        with (
            self._policy.leaving_no_trace(),
            rewound(own_draws),
            routing_freely(self._chunks.modules()),
            self._as_reference(state, held_out=held_out),
        ):
            yield

    def _as_reference(self, state: KLState, *, held_out: bool) -> AbstractContextManager[object]:
        if state.rolling is not None:
            return state.rolling.borrowed() if held_out else state.reference_weights()
        if self._source.context is not None:
            return self._source.context()
        return self._own_model()

    @contextlib.contextmanager
    def _own_model(self) -> Iterator[None]:
        chunks = self._chunks
        noise = with_noise_of(self._policy, twin=chunks) if self._is_twin else chunks.without_noise()
        # The teacher gets the policy's batches, so its stages have to exchange shapes if the policy's do.
        varies = self._policy.config.variable_seq_lengths or chunks.config.variable_seq_lengths
        with noise, forward_alone(chunks.modules(), chunks.config), patched(chunks.config, variable_seq_lengths=varies):
            yield

    def _score(
        self, minibatch: MiniBatch, *, dense: bool, teacher: Teacher | None, with_logprobs: bool
    ) -> list[ReferenceScores]:
        def score(index: int, given: HeadInput) -> ReferenceScores:
            assert self._head is not None
            kept = None if teacher is None else teacher.keep(given)
            if not with_logprobs:
                return ReferenceScores(teacher=kept)
            request = logprobs_request(minibatch.microbatches[index], temperature=self._settings.temperature)
            scores = self._head.score(unrounded(given) if dense else given, request)
            return ReferenceScores(logprobs=scores.logprobs, teacher=kept)

        return minibatch.replay.score(self._chunks, self._head, score, shares_draws=self._shares_draws)


def _record(minibatch: MiniBatch, results: list[ReferenceScores]) -> None:
    pairs = zip(minibatch.microbatches, results, strict=True)
    minibatch.microbatches[:] = [dataclasses.replace(micro, reference=scores) for micro, scores in pairs]
