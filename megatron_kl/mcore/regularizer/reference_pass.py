"""Where a step's reference logprobs come from, and the forward passes that fetch them."""

import contextlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

import torch
from torch import Tensor

from megatron_kl.mcore.model.chunks import Chunks, Model
from megatron_kl.mcore.model.head import Head, HeadInput
from megatron_kl.mcore.regularizer.microbatch import MicroBatch, MiniBatch
from megatron_kl.mcore.regularizer.survey import Survey
from megatron_kl.mcore.swap import ModelReference
from megatron_kl.ops import groups
from megatron_kl.rl.schedules import make_schedule
from megatron_kl.settings import RegularizerSettings

Context = Callable[[], AbstractContextManager[object]]


def forward_pass(
    chunks: Chunks, head: Head | None, minibatch: MiniBatch, visit: Callable[[Head, MicroBatch, HeadInput], None]
) -> None:
    """Run the pipeline without gradients, and show `visit` what reaches the head."""

    def on_head(index: int, given: HeadInput) -> Tensor:
        assert head is not None
        micro = minibatch.microbatches[index]
        visit(head, micro, given)
        return torch.zeros_like(micro.weights)

    minibatch.replay.run(chunks, head, on_head)


class Reference:
    """One of: the policy's own earlier weights, a checkpoint, another model, a context, or precomputed logprobs."""

    def __init__(
        self,
        chunks: Chunks,
        head: Head | None,
        settings: RegularizerSettings,
        *,
        exact: bool,
        used: bool,
        ref_checkpoint: str | Path | None,
        ref_model: Model | None,
        ref_context: Context | None,
        ref_precomputed: bool,
    ) -> None:
        self.schedule = make_schedule(settings)
        sources = {"ref_checkpoint": ref_checkpoint, "ref_model": ref_model, "ref_context": ref_context}
        others = [name for name, source in sources.items() if source is not None]
        if ref_precomputed:
            others.append("ref_precomputed")
        if len(chosen := [*self.schedule.chosen(), *others]) > 1:
            raise ValueError(f"the reference settings {' and '.join(chosen)} conflict: choose one")
        swaps = not others or ref_checkpoint is not None
        if not swaps and (settings.kl_log_initial or settings.kl_snapshot_dir):
            raise ValueError(f"kl_log_initial and kl_snapshot_dir need snapshots, and {others[0]} keeps none")
        if exact and ref_precomputed:
            raise ValueError("the exact KL needs the reference's weights, not precomputed logprobs")
        self._settings, self._exact, self.precomputed, self.external = settings, exact, ref_precomputed, bool(others)
        self._chunks, self._head = (
            (chunks, head) if ref_model is None else self._separate(Chunks(ref_model), chunks, head)
        )
        with groups.failing_together(chunks.world):
            for each in (head, self._head):
                if exact and each is not None and each.obstacle:
                    raise ValueError(f"the exact KL needs the fused head, but {each.obstacle}: use a sampled estimator")
        self.rolling = None
        if used and swaps:
            self.rolling = ModelReference(
                chunks, settings, checkpoint=ref_checkpoint, keep_initial=settings.kl_log_initial
            )
        self._context = self.rolling.swapped if self.rolling else ref_context or contextlib.nullcontext

    def _separate(self, other: Chunks, chunks: Chunks, head: Head | None) -> tuple[Chunks, Head | None]:
        with groups.failing_together(chunks.world):
            if len(other.models) != len(chunks.models) or (other.last is None) != (head is None):
                raise ValueError("ref_model must be split into the same pipeline stages as the policy")
            if head is None:
                return other, None
            if other.models[-1].vocab_size != head.model.vocab_size:
                raise ValueError(
                    f"ref_model has {other.models[-1].vocab_size} tokens, and the policy {head.model.vocab_size}"
                )
            other_head = Head(other.last, self._settings, vocab_size=head.vocab_size)
            if self._exact and other_head.scale != head.scale:
                raise ValueError("the exact KL needs ref_model to scale its logits as the policy does")
            return other, other_head

    def score(self, batch: Survey) -> None:
        """Give each micro-batch its `ref_logprobs`, or for the exact KL the reference's hidden states and head."""
        if self.precomputed:
            return
        weight: Tensor | None = None

        def logprobs(head: Head, micro: MicroBatch, given: HeadInput) -> Tensor:
            return head.score(given, micro.labels, mask=micro.mask, temperature=self._settings.temperature).logprobs

        def visit(head: Head, micro: MicroBatch, given: HeadInput) -> None:
            nonlocal weight
            if not self._exact or given.weight is None:
                micro.ref_logprobs = logprobs(head, micro, given)
                return
            weight = given.weight.detach().clone() if weight is None else weight
            # Only later work on the same stream reads this copy, so the host needn't wait for it.
            hidden = given.values.to(weight.dtype).to("cpu", non_blocking=True, copy=True)
            micro.exact_reference = HeadInput(hidden, weight)

        def visit_initial(head: Head, micro: MicroBatch, given: HeadInput) -> None:
            micro.initial_logprobs = logprobs(head, micro, given)

        with self._context():
            for minibatch in batch.minibatches:
                forward_pass(self._chunks, self._head, minibatch, visit)
            if self.rolling is None or not self._settings.kl_log_initial:
                return
            if self.rolling.source_step == 0 and not self._exact:
                for micro in batch.microbatches():
                    micro.initial_logprobs = micro.ref_logprobs
                return
            self.rolling.show_initial()
            for minibatch in batch.minibatches:
                forward_pass(self._chunks, self._head, minibatch, visit_initial)
