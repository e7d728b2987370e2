"""For hosts that ask the model for logits and score them later: hold the head back until the labels are known."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_kl.distributed import groups
from megatron_kl.mcore.head.head import Head
from megatron_kl.mcore.head.operands import HeadInput, Operands
from megatron_kl.mcore.model.chunks import Chunks
from megatron_kl.mcore.model.intercept import Call, intercepted
from megatron_kl.ops.divergences import is_dense
from megatron_kl.ops.request import IGNORE_LABEL, Request, Scores
from megatron_kl.settings import KLSettings


class Held(NamedTuple):
    """A forward pass has left this for the head."""

    head_input: HeadInput
    shape: tuple[int, int]  # [b, s] of the logits that the model would have returned
    loss_mask: Tensor | None  # as the host passed it to the model


class DeferredHead:
    """Inside `holding_back`, the model returns a stand-in [b, s, 1] for its logits, and `score` does the real work.

    Megatron's schedules call a micro-batch's loss straight after its forward, so only the latest is held.
    """

    def __init__(self, chunks: Chunks, settings: KLSettings, *, vocab_size: int | None) -> None:
        self._chunks = chunks
        self._is_dense = is_dense(settings.kl_estimator or None)
        self._keeps_fp32_logits = settings.kl_fp32_logits
        self.config = chunks.config
        self.head = Head.of(chunks, settings, vocab_size=vocab_size)
        self.held: Held | None = None
        if self.head is not None:
            self.head.announce_path()

    @contextlib.contextmanager
    def holding_back(self, *, row_numbers: bool = False) -> Iterator[None]:
        """The stand-in holds zeros; or with `row_numbers` each token's flat index, which shows how a host sliced it."""

        def on_call(call: Call) -> Any:
            if self.head is None or not call.has_head:
                return call.run()
            head_input = self.head.run_without_loss(call)
            self.held = Held(
                head_input=head_input, shape=self._shape(head_input), loss_mask=call.arguments().get("loss_mask")
            )
            return _stand_in(self.held, row_numbers=row_numbers)

        try:
            with intercepted(self._chunks, on_call):
                yield
        finally:
            self.held = None

    def _shape(self, head_input: HeadInput) -> tuple[int, int]:
        if isinstance(head_input, Tensor):
            length, rows, _ = head_input.shape
            return rows, length
        length, rows, _ = head_input.hidden.shape
        if head_input.sequence_parallel:
            length *= groups.size(self._chunks.tp)
        return rows, length

    def score(self, request: Request, *, teacher: HeadInput | None = None) -> Scores:
        """Run `Head.score` on what was held back."""
        assert self.head is not None and self.held is not None
        head_input = self.held.head_input
        if self._is_dense and teacher is None and isinstance(head_input, Operands):
            head_input = self._as_with_a_teacher(head_input)
        scores = self.head.score(head_input, request, teacher=teacher)
        if isinstance(head_input, Tensor) and scores.logprobs.requires_grad:
            # Backward reuses the logits' memory only if nothing else holds them.
            scores.logprobs.register_hook(self._let_go)
        return scores

    def _as_with_a_teacher(self, operands: Operands) -> Operands:
        """A dense divergence neither rounds its logits nor keeps them widened, and its job's other logprobs follow."""
        widens = operands.weight.dtype != torch.float32 and not self._keeps_fp32_logits
        return dataclasses.replace(operands, fp32_logits=True, recompute=widens and torch.is_grad_enabled())

    def _let_go(self, _: Tensor) -> None:
        self.held = None

    def score_slice(self, stand_in: Tensor, request: Request, *, teacher: HeadInput | None = None) -> Scores:
        """Score a slice that the host has taken of a stand-in with row numbers. The labels and results fit that."""
        assert self.held is not None
        rows = stand_in[..., 0]
        labels = request.labels.new_full(self.held.shape, IGNORE_LABEL)
        labels.view(-1)[rows] = request.labels
        whole = self.score(request._replace(labels=labels), teacher=teacher)
        return Scores(
            logprobs=whole.logprobs.view(-1)[rows],
            entropy=None if whole.entropy is None else whole.entropy.view(-1)[rows],
            kl=None if whole.kl is None else whole.kl.view(-1)[rows],
            mask=whole.mask.flatten()[rows],
        )


def _stand_in(held: Held, *, row_numbers: bool) -> Tensor:
    rows, length = held.shape
    values = held.head_input if isinstance(held.head_input, Tensor) else held.head_input.hidden
    if row_numbers:
        return torch.arange(rows * length, device=values.device).view(rows, length, 1)
    # Tied to the graph, because hosts add 0 * logits.sum() to force a backward pass.
    return values[:0].sum().float().expand(rows, length, 1)
