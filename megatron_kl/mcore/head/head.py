"""Take over a Megatron model's output layer and loss, before any transpose, gather or upcast."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from megatron_kl._support import announce, patched, warn_once
from megatron_kl.distributed import groups
from megatron_kl.mcore.head import mtp
from megatron_kl.mcore.head.lazy_logits import AutogradMode, LazyLogits, NeedsWholeVocabularyError, computed
from megatron_kl.mcore.head.output_layer import defined_by_megatron, projections
from megatron_kl.mcore.head.request import HeadInput, Request
from megatron_kl.mcore.head.scoring import Scorer
from megatron_kl.mcore.head.spec import describe_head, why_applied, why_computed
from megatron_kl.mcore.head.takeover import Takeover
from megatron_kl.mcore.head.trial import Trial
from megatron_kl.mcore.model.chunks import Chunks
from megatron_kl.mcore.model.intercept import Call
from megatron_kl.ops.kernels.registry import check_backend_loads
from megatron_kl.ops.scores import Scores
from megatron_kl.settings import KLSettings

T = TypeVar("T")
_TURNED_OFF = "kl_fused_head is off"


class Head:
    """Scores the tokens of the last pipeline stage. Making one is a collective over its tensor-parallel ranks.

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
        self._scorer = Scorer(chunks, settings, vocab_size=self.vocab_size)
        reason = self.obstacle or self.spec.opaque_because
        if reason and (settings.kl_recompute_logits or settings.kl_fp32_logits):
            raise ValueError(f"kl_recompute_logits and kl_fp32_logits need the fused head, but {reason}")
        if self.spec.opaque_because:
            self._give_up(self.spec.opaque_because)
        if getattr(self.model.config, "batch_invariant_mode", False):
            warn_once(_about_invariance(fused=not self.obstacle))

    @classmethod
    def of(cls, chunks: Chunks, settings: KLSettings, *, vocab_size: int | None) -> "Head | None":
        """None on the stages that have no head."""
        return None if chunks.last is None else cls(chunks, settings, vocab_size=vocab_size)

    def path(self) -> str:
        """Which path the model gets, and why."""
        name = type(self._chunks.policies[-1]).__name__
        if self.obstacle:
            return f"{name} is scored from its logits, because {self.obstacle}"
        features = self.spec.features()
        return f"{name} gets the fused head" + (f", with {' and '.join(features)}" if features else "")

    def announce_path(self) -> None:
        """Once for the job."""
        announce(f"{self.path()}.", on_this_rank=self._chunks.counts_tokens and groups.rank(self._chunks.dp_cp) == 0)

    def check_loss(self) -> None:
        """Refuse now what `with_loss` would, if a trial shows it. Earlier stages can't hear of an error in a pass."""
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

    def _takeover(self) -> Takeover:
        is_stock = self._chunks.policies[-1] is self.model and all(
            defined_by_megatron(owner, method)
            for owner in (type(self.model), self.model.output_layer)
            for method in ("forward", "_postprocess", "_scale_logits")
        )
        is_local = is_stock and not self.model.output_layer._forward_hooks
        return Takeover(self.model, self._chunks.tp, fuses=not self.obstacle, is_local=is_local)

    def _attempt(self, run: Callable[[Takeover], T]) -> T:
        """A model that turns out to need the gathered logits which it asked for is run again, and then gets them."""
        try:
            return self._run(run)
        except NeedsWholeVocabularyError as error:
            self._give_up(why_applied(*error.args))
        return self._run(run)

    def _run(self, run: Callable[[Takeover], T]) -> T:
        takeover = self._takeover()
        result = run(takeover)
        trace = takeover.trace
        if trace is not None and trace.computed_for is None and trace.is_held:
            # Whoever reads them later would get those of the weights of that time.
            if not trace.lacks_columns:
                trace.compute_all(needed_for="a later use")
            self._give_up("it keeps its logits after its forward pass")
        return result

    def with_loss(self, call: Call, on_head: Callable[[HeadInput], Tensor]) -> Any:
        """Make a call that has labels, with `on_head` in place of the main head and its cross-entropy."""
        return self._attempt(functools.partial(self._with_loss, call, on_head))

    def _with_loss(self, call: Call, on_head: Callable[[HeadInput], Tensor], takeover: Takeover) -> Any:
        arguments = call.arguments()
        if arguments.get("output_processor") is not None:
            raise ValueError("the forward step passes an output_processor of its own, which would replace the scoring")
        stock_loss = self.model.compute_language_model_loss
        scored = 0

        @functools.wraps(stock_loss)  # Megatron reads its signature
        def loss(labels: Tensor, logits: Tensor, **options: Any) -> Any:
            nonlocal scored
            if takeover.in_mtp and labels is not arguments["labels"]:
                return mtp.safe_when_empty(stock_loss(labels, logits, **options))
            _check_same_labels(labels, arguments["labels"])
            _check_keeps_gradient(AutogradMode.now(), at_start=takeover.mode)
            scored += 1
            return on_head(self._reached(logits, takeover, batch_first=False))

        with takeover.active(), contextlib.ExitStack() as stack:
            stack.enter_context(patched(self.model, compute_language_model_loss=loss))
            if getattr(self.model, "fuse_linear_cross_entropy", False):  # that kernel would bypass the loss
                stack.enter_context(patched(self.model, fuse_linear_cross_entropy=False))
            is_wrapped = self._chunks.policies[-1] is not self.model
            output = stack.enter_context(mtp.masking_labels(self.model, call, is_wrapped=is_wrapped)).run()
        if scored != 1:
            raise ValueError(
                f"{type(self._chunks.policies[-1]).__name__} called compute_language_model_loss {scored} times for "
                "its labels. It must do so once, because that is where the tokens are scored."
            )
        return output

    def without_loss(self, call: Call) -> HeadInput:
        """Make a call that returns the logits [b, s, V/tp], and return what stands for them."""
        return self._attempt(functools.partial(self._without_loss, call))

    def _without_loss(self, call: Call, takeover: Takeover) -> HeadInput:
        with takeover.active():
            logits = call.run()
        if not isinstance(logits, Tensor) or logits.dim() != 3:
            raise ValueError(
                f"{type(self._chunks.policies[-1]).__name__} must return its logits [b, s, V], and no more"
            )
        return self._reached(logits, takeover, batch_first=True)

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

    def score(self, given: HeadInput, request: Request) -> Scores:
        """The results are [b, s] or [b, s, K], as the request's tensors are."""
        return self._scorer.score(given, request)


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
    """What Megatron's batch_invariant_mode promises, and scoring doesn't keep."""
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
