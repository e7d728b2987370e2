"""Where a step's reference comes from, and the forward passes that score the batch with it."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path

from torch import Tensor

from megatron_kl._support import patched
from megatron_kl.distributed import groups
from megatron_kl.mcore.head.head import Head, HeadResult, Task
from megatron_kl.mcore.head.resplit import Resplit
from megatron_kl.mcore.head.teacher import Teacher
from megatron_kl.mcore.model.chunks import Chunks, Model
from megatron_kl.mcore.model.no_trace import forward_alone, routing_freely
from megatron_kl.mcore.model.streams import global_streams, rewound
from megatron_kl.mcore.state import KLState
from megatron_kl.mcore.step.checks import (
    check_dense_teacher,
    check_extra_passes,
    check_model,
    check_swap,
    check_teacher,
)
from megatron_kl.mcore.step.guards import check_equal_models_agree, kl_above_rounding
from megatron_kl.mcore.step.microbatch import MiniBatch
from megatron_kl.mcore.step.passes import run_pass
from megatron_kl.mcore.step.twin import is_twin, with_noise_of
from megatron_kl.mcore.swap import ModelReference
from megatron_kl.ops.divergences import is_dense
from megatron_kl.rl.schedules import make_schedule
from megatron_kl.settings import RegularizerSettings

Context = Callable[[], AbstractContextManager[object]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReferenceSource:
    """These are `KLRegularizer`'s `ref_*` arguments. With none, the reference is the policy's own earlier weights."""

    checkpoint: str | Path | None
    model: Model | None
    context: Context | None
    precomputed: bool

    def chosen(self) -> list[str]:
        """Return the names of the arguments that were given."""
        arguments = {
            "ref_checkpoint": self.checkpoint is not None,
            "ref_model": self.model is not None,
            "ref_context": self.context is not None,
            "ref_precomputed": self.precomputed,
        }
        return [name for name, is_given in arguments.items() if is_given]

    @property
    def swaps(self) -> bool:
        """Say whether the reference's weights are swapped into the policy's tensors."""
        return not self.chosen() or self.checkpoint is not None

    def check(self, settings: RegularizerSettings) -> None:
        chosen = [*make_schedule(settings).chosen(), *self.chosen()]
        if len(chosen) > 1:
            raise ValueError(f"the reference settings {' and '.join(chosen)} conflict: choose one")
        if settings.kl_fraction != 1 and self.precomputed:
            raise ValueError(
                "kl_fraction saves the reference's pass, and a reference that comes with the data has none"
            )
        if not self.swaps and (settings.kl_log_initial or settings.kl_snapshot_dir):
            raise ValueError(f"kl_log_initial and kl_snapshot_dir need snapshots, and {chosen[0]} keeps none")
        if settings.kl_rest != RegularizerSettings.kl_rest and not self.precomputed:
            raise ValueError(
                "kl_rest only applies to a top-k reference that comes with the data, and this reference has weights"
            )


class Reference:
    """It scores batches with the reference's weights. One of the policy's architecture gets the training pass's noise.

    Args:
        policy: The policy's chunks.
        head: The policy's head.
        vocab_size: The true size, or None if the user didn't give it.

    Attributes:
        is_kept: Whether the settings use a KL at all.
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
    ) -> None:
        source.check(settings)
        self.source = source
        self.is_kept = settings.uses_kl
        self.rolling: ModelReference | None = None
        self._settings = settings
        self._policy = policy
        self._chunks = policy
        self._head = head
        self._is_twin = False
        self._shares_draws = not source.precomputed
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
            )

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

    def is_policy(self, state: KLState) -> bool:
        """Say whether its latest pass gave what a pass of the policy would. Only the policy replays routes."""
        if self.rolling is None or self._policy.config.moe_enable_routing_replay:
            return False
        return self.rolling.source_step == state.steps_done

    def score(self, minibatches: list[MiniBatch], state: KLState, *, dense: bool, held_out: bool) -> None:
        """Give each micro-batch in its minibatch's share the reference's results, in the modes that the policy is in.

        `dense` keeps hidden states. A `held_out` batch leaves `state` as it is.
        """
        if self.source.precomputed:
            return
        teacher = None
        if dense:
            check_dense_teacher(self._chunks, self._policy)
            teacher = Teacher(borrowed=True, resplit=Resplit.between(teacher=self._chunks, policy=self._policy))
        # A loop that names no estimator doesn't know which it will get, so it has the logprobs with either.
        with_logprobs = not dense or self._settings.kl_estimator is None
        microbatches = [micro for minibatch in minibatches for micro in minibatch.in_share()]
        with self._running(state, held_out=held_out):
            results = self._run(minibatches, keep=teacher, with_scores=with_logprobs, fp32_logits=dense)
            for micro, (scores, kept) in zip(microbatches, results, strict=True):
                micro.ref_logprobs = None if scores is None else scores.logprobs
                micro.teacher = kept
            if self.rolling is None or not self._settings.kl_log_initial:
                return
            if self.rolling.source_step != 0 or not with_logprobs:
                self.rolling.show_initial()
                results = self._run(minibatches, fp32_logits=dense)
            for micro, logprobs in zip(microbatches, _logprobs(results), strict=True):
                micro.initial_logprobs = logprobs

    def _run(
        self,
        minibatches: list[MiniBatch],
        *,
        keep: Teacher | None = None,
        with_scores: bool = True,
        fp32_logits: bool = False,
    ) -> list[HeadResult]:
        # An interleaved schedule takes only some counts of micro-batches, so there each minibatch has its own pass.
        is_interleaved = len(self._chunks.models) > 1
        results = []
        for together in [[minibatch] for minibatch in minibatches] if is_interleaved else [minibatches]:
            tasks = [
                Task(micro.request, keep=keep, with_scores=with_scores, fp32_logits=fp32_logits)
                for minibatch in together
                for micro in minibatch.in_share()
            ]
            results += run_pass(
                [minibatch.replay for minibatch in together],
                self._chunks,
                self._head,
                tasks,
                only=[minibatch.share.indices for minibatch in together],
                shares_draws=self._shares_draws,
            ).scored
        return results

    def check_noise_is_shared(self, minibatch: MiniBatch, state: KLState) -> None:
        """Call this after the first training pass, which is before any update."""
        if self.rolling is not None:
            if self.rolling.equals_policy and not self._policy.config.moe_enable_routing_replay:
                check_equal_models_agree(minibatch, self._policy)
        elif self.is_kept and self._shares_draws:
            self._check_draws(minibatch, state)

    def _check_draws(self, minibatch: MiniBatch, state: KLState) -> None:
        """A reference that runs other code than the policy may draw other amounts of random numbers."""
        if not any(groups.gather_objects(minibatch.replay.draws.diverged, self._policy.world)):
            return
        # That does no harm if the reference makes no use of its draws, as Transformer Engine's attention may not.
        with self._running(state, held_out=True):
            with_shared_draws = _logprobs(self._run([minibatch]))
        self._shares_draws = False
        with self._running(state, held_out=True):
            with_own_draws = _logprobs(self._run([minibatch]))
        pairs = zip(with_shared_draws, with_own_draws, strict=True)
        per_token = [(first - second).square() / 2 * minibatch.share.weight for first, second in pairs]
        if kl_above_rounding(per_token, self._policy, num_tokens=minibatch.num_tokens):
            self._shares_draws = True
            raise ValueError(
                "the reference and the policy draw different amounts of random numbers, as they do with an adapter's "
                "dropout on top of the model's. Their noise would then differ, and count as divergence: switch one off."
            )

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
        if self.rolling is not None:
            return self.rolling.borrowed() if held_out else state.reference_weights()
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


def _logprobs(results: list[HeadResult]) -> list[Tensor]:
    return [scores.logprobs for scores, _ in results if scores is not None]
