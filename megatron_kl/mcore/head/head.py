"""Take over a Megatron model's output layer and loss, before any transpose, gather or upcast."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_kl._support import announce, patched, warn_once
from megatron_kl.distributed import groups
from megatron_kl.mcore.head import mtp, scoring
from megatron_kl.mcore.head.declared_loss import DeclaredLoss, score_with_declared_loss
from megatron_kl.mcore.head.lazy_logits import AutogradMode, LazyLogits, NeedsWholeVocabularyError, computed
from megatron_kl.mcore.head.operands import HeadInput, unrounded
from megatron_kl.mcore.head.output_layer import defined_by_megatron, projections
from megatron_kl.mcore.head.pairing import Pairing, Part, score_in_parts
from megatron_kl.mcore.head.spec import describe_head, why_applied, why_computed
from megatron_kl.mcore.head.takeover import Takeover
from megatron_kl.mcore.head.teacher import Teacher
from megatron_kl.mcore.head.trial import Trial
from megatron_kl.mcore.model.chunks import Chunks
from megatron_kl.mcore.model.intercept import Call
from megatron_kl.ops.kernels.registry import check_backend_loads
from megatron_kl.ops.request import Request, Scores
from megatron_kl.ops.score import score
from megatron_kl.settings import KLSettings

_TURNED_OFF = "kl_fused_head is off"


class Task(NamedTuple):
    """A task says what a pass wants of the head for one micro-batch."""

    request: Request
    teacher: HeadInput | None = None  # what reached the reference's head, for a dense divergence
    keep: Teacher | None = None  # in the reference's pass, where to keep what reaches this head
    loss: DeclaredLoss | None = None  # in a training pass. A head that isn't fused has no use for it.
    with_scores: bool = True
    pairing: Pairing | None = None  # in a reference's pass on other inputs: its tokens that `request` is about
    parts: Sequence[Part] | None = None  # in place of `teacher`, from the passes that had a pairing
    fp32_logits: bool = False


class HeadResult(NamedTuple):
    """Each is None unless the task asked for it."""

    scores: Scores | None
    kept: HeadInput | None


class Head:
    """A head scores the tokens of the last pipeline stage. Making one is a collective over its tensor-parallel ranks.

    Attributes:
        vocab_size: The true size, which may be less than the model's.
        obstacle: Why the head is scored from its logits, or None while it is fused.
    """

    def __init__(self, chunks: Chunks, settings: KLSettings, *, vocab_size: int | None) -> None:
        assert chunks.last is not None
        check_backend_loads("kl_backend", settings.kl_backend)
        self.model = chunks.last
        self.spec = describe_head(chunks)
        self.vocab_size = self.model.vocab_size if vocab_size is None else vocab_size
        self.obstacle: str | None = None if settings.kl_fused_head else _TURNED_OFF
        self._chunks = chunks
        self._settings = settings
        reason = self.obstacle or self.spec.opaque_because
        if reason and (settings.kl_recompute_logits or settings.kl_fp32_logits):
            raise ValueError(f"kl_recompute_logits and kl_fp32_logits need the fused head, but {reason}")
        if self.spec.opaque_because:
            self._give_up(self.spec.opaque_because)
        if getattr(self.model.config, "batch_invariant_mode", False):
            warn_once(_about_invariance(fused=not self.obstacle))

    @classmethod
    def of(cls, chunks: Chunks, settings: KLSettings, *, vocab_size: int | None) -> "Head | None":
        """Return None on the stages that have no head."""
        return None if chunks.last is None else cls(chunks, settings, vocab_size=vocab_size)

    def path(self) -> str:
        """Say which path the model gets, and why."""
        name = type(self._chunks.policies[-1]).__name__
        if self.obstacle:
            return f"{name} is scored from its logits, because {self.obstacle}"
        features = self.spec.features()
        return f"{name} gets the fused head" + (f", with {' and '.join(features)}" if features else "")

    def announce_path(self) -> None:
        """Log the path, once for the job."""
        announce(f"{self.path()}.", on_this_rank=self._chunks.counts_tokens and groups.rank(self._chunks.dp_cp) == 0)

    def check_loss(self) -> None:
        """Refuse now what `run_with_loss` would, if a trial shows it. Earlier stages can't hear of errors in a pass."""
        is_stock = defined_by_megatron(self.model, "_postprocess")
        if is_stock or groups.size(self._chunks.pp) == 1 or not projections(self.model.output_layer):
            return
        trial = Trial(self._chunks, self.model)
        with trial.running():
            for mode in trial.modes_at_loss():
                _check_keeps_gradient(mode, at_start=AutogradMode.now())

    def _give_up(self, reason: str) -> None:
        if self.obstacle is None:
            self.obstacle = reason
            warn_once(f"The fused head can't serve this model, because {reason}. It is scored from its logits.")

    @contextlib.contextmanager
    def _taking_over(self) -> Iterator[Takeover]:
        """Where the model needs the gathered logits that it asked for, this ends the block early, and stops fusing."""
        is_stock = self._chunks.policies[-1] is self.model and all(
            defined_by_megatron(owner, method)
            for owner in (type(self.model), self.model.output_layer)
            for method in ("forward", "_postprocess", "_scale_logits")
        )
        is_local = is_stock and not self.model.output_layer._forward_hooks
        takeover = Takeover(self.model, self._chunks.tp, fuses=not self.obstacle, is_local=is_local)
        try:
            with takeover.active():
                yield takeover
        except NeedsWholeVocabularyError as error:
            if self.obstacle:
                raise
            self._give_up(why_applied(*error.args))
            return
        trace = takeover.trace
        if trace is not None and trace.computed_for is None and trace.is_held:
            # Whoever reads them later would get those of the weights of that time.
            if not trace.lacks_columns:
                trace.compute_all(needed_for="a later use")
            self._give_up("it keeps its logits after its forward pass")

    def run_with_loss(self, call: Call, task: Task) -> tuple[Any, HeadResult]:
        """Make a call that has labels, with `task` in place of the main head and its cross-entropy.

        Returns the model's output, and the task's result.
        """
        passed_labels = call.arguments()["labels"]
        stock_loss = self.model.compute_language_model_loss
        results: list[HeadResult] = []

        @functools.wraps(stock_loss)  # Megatron reads its signature
        def loss(labels: Tensor, logits: Tensor, **options: Any) -> Any:
            if takeover.in_mtp and labels is not passed_labels:
                return mtp.safe_when_empty(stock_loss(labels, logits, **options))
            _check_same_labels(labels, passed_labels)
            _check_keeps_gradient(AutogradMode.now(), at_start=takeover.mode)
            head_input = self._reached(logits, takeover, batch_first=False)
            if task.pairing is not None:
                head_input = task.pairing.rows(head_input)
            kept = None if task.keep is None else task.keep.keep(head_input)
            if not task.with_scores:
                results.append(HeadResult(scores=None, kept=kept))
                return torch.zeros_like(labels, dtype=torch.float32)
            # A declared loss adds to main_grad at once, so it is left out of an attempt that may be repeated.
            may_repeat = takeover.trace is not None and takeover.trace.lacks_columns
            scores = self._score_task(head_input, task._replace(loss=None) if may_repeat else task)
            results.append(HeadResult(scores=scores, kept=kept))
            return -scores.logprobs if task.pairing is None else torch.zeros_like(labels, dtype=torch.float32)

        patches: dict[str, Any] = {"compute_language_model_loss": loss}
        if getattr(self.model, "fuse_linear_cross_entropy", False):  # that kernel would bypass the loss
            patches["fuse_linear_cross_entropy"] = False
        is_wrapped = self._chunks.policies[-1] is not self.model
        while True:  # a second time only if `_taking_over` has ended the first attempt early
            results.clear()
            with (
                self._taking_over() as takeover,
                patched(self.model, **patches),
                mtp.masking_labels(self.model, call, is_wrapped=is_wrapped) as masked_call,
            ):
                output = masked_call.run()
                break
        if len(results) != 1:
            raise ValueError(
                f"{type(self._chunks.policies[-1]).__name__} called compute_language_model_loss {len(results)} times "
                "for its labels. It must do so once, because that is where the tokens are scored."
            )
        return output, results.pop()

    def _score_task(self, head_input: HeadInput, task: Task) -> Scores:
        if task.pairing is not None:
            head_input = task.pairing.spread(head_input)
        if task.fp32_logits:
            head_input = unrounded(head_input)
        if task.parts is not None:
            return score_in_parts(functools.partial(self.score, head_input, loss=task.loss), task.request, task.parts)
        return self.score(head_input, task.request, teacher=task.teacher, loss=task.loss)

    def run_without_loss(self, call: Call) -> HeadInput:
        """Make a call that returns the logits [b, s, V/tp], and return what stands for them."""
        while True:  # as above
            with self._taking_over() as takeover:
                return self._reached(self._checked_logits(call.run()), takeover, batch_first=True)

    def _checked_logits(self, output: Any) -> Tensor:
        if not isinstance(output, Tensor) or output.dim() != 3:
            name = type(self._chunks.policies[-1]).__name__
            raise ValueError(f"{name} must return its logits [b, s, V], and no more")
        return output

    def _reached(self, logits: Tensor, takeover: Takeover, *, batch_first: bool) -> HeadInput:
        def sequence_first(values: Tensor) -> Tensor:
            return values.transpose(0, 1) if batch_first else values

        if isinstance(logits, LazyLogits) and logits.is_pending and logits.formula.batch_first == batch_first:
            compute = functools.partial(logits.origin.result, logits.number, needed_for="a loss")
            operands = logits.formula.operands(self._chunks.tp)
            return dataclasses.replace(operands, own_logits=lambda: sequence_first(compute()))
        trace = takeover.trace
        if trace is None:
            self._give_up("we found no call of its output layer that we could take for the main head's")
        elif trace.has_calls and trace.computed_for is None and not isinstance(logits, LazyLogits):
            raise ValueError("the model reads its logits behind torch's back: turn kl_fused_head off")
        else:
            self._give_up(why_computed(trace))
        return sequence_first(computed(logits, needed_for="a loss"))

    def score(
        self,
        head_input: HeadInput,
        request: Request,
        *,
        teacher: HeadInput | None = None,
        loss: DeclaredLoss | None = None,
    ) -> Scores:
        """The request's tensors are [b, s] or [b, s, K], and so are the results."""
        chunks = self._chunks
        tp_group = chunks.tp if groups.size(chunks.tp) > 1 else None
        request = request._replace(backend=self._settings.kl_backend)
        if isinstance(head_input, Tensor):
            logits = head_input.to(request.labels.device, non_blocking=True)
        elif isinstance(teacher, Tensor) or scoring.would_lose_gradient(head_input, chunks.config):
            assert head_input.own_logits is not None
            logits = head_input.own_logits()
        else:
            hidden, request = scoring.hidden_source(
                head_input, teacher, request, chunks=chunks, settings=self._settings
            )
            if loss is not None:
                return score_with_declared_loss(hidden, request, loss, vocab_size=self.vocab_size, tp_group=tp_group)
            return score(hidden, request, vocab_size=self.vocab_size, tp_group=tp_group)
        is_gathered = tp_group is not None and logits.shape[-1] >= self.model.vocab_size
        source = scoring.logits_source(logits, teacher, tp_group=tp_group, is_gathered=is_gathered)
        return score(source, request, vocab_size=self.vocab_size, tp_group=None if is_gathered else tp_group)


def _check_same_labels(reached: Tensor, passed: Tensor) -> None:
    message = "the model changes the labels that it is given, so loss_mask and the logprobs wouldn't line up with them"
    if reached.shape != passed.shape:
        raise ValueError(f"{message}: {tuple(passed.shape)} became {tuple(reached.shape)}")
    if reached is not passed:
        torch._assert_async((reached == passed).all(), message)


def _check_keeps_gradient(at_loss: AutogradMode, *, at_start: AutogradMode) -> None:
    if at_start.in_function or (at_start.with_grad and at_loss != at_start):
        raise ValueError(
            "the model takes its loss inside a checkpoint, an autograd function, no_grad or saved-tensor hooks of its "
            "own, where the KL would get no gradient. Take the loss outside. To save the logits' memory, set "
            "kl_recompute_logits."
        )


def _about_invariance(*, fused: bool) -> str:
    """Say what Megatron's batch_invariant_mode promises, and scoring doesn't keep."""
    batch = "megatron-kl's logprobs don't depend on the batch."
    if fused:
        batch = (
            "megatron-kl's fused head uses library GEMMs, whose last bits depend on the batch. "
            "Turn kl_fused_head off for logprobs that don't."
        )
    return (
        f"batch_invariant_mode is on. {batch} They match an inference engine's, or those of another "
        "tensor-parallel size, only to rounding and not bit for bit."
    )
