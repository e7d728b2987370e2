"""For hosts that ask the model for logits and score them later: hold the head back until the labels are known."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_kl.distributed import groups
from megatron_kl.mcore.head.head import Head
from megatron_kl.mcore.head.request import HeadInput, Request, unrounded
from megatron_kl.mcore.model.chunks import Chunks
from megatron_kl.mcore.model.intercept import Call, intercepted
from megatron_kl.ops.divergences import is_dense
from megatron_kl.ops.kernels.contract import IGNORE_LABEL
from megatron_kl.ops.scores import Scores
from megatron_kl.settings import KLSettings


class Held(NamedTuple):
    """What a forward pass has left for the head."""

    given: HeadInput
    shape: tuple[int, int]  # [b, s] of the logits that the model would have returned
    loss_mask: Tensor | None  # as the host passed it to the model


class DeferredHead:
    """Inside `holding_back`, the model returns a stand-in [b, s, 1] for its logits, and `score` does the real work.

    Megatron's schedules call a micro-batch's loss straight after its forward, so only the latest is held.
    """

    def __init__(self, chunks: Chunks, settings: KLSettings, *, vocab_size: int | None) -> None:
        self._chunks = chunks
        self._is_dense = is_dense(settings.kl_estimator or None)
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
            given = self.head.without_loss(call)
            self.held = Held(given=given, shape=self._shape(given), loss_mask=call.arguments().get("loss_mask"))
            return _stand_in(self.held, row_numbers=row_numbers)

        try:
            with intercepted(self._chunks, on_call):
                yield
        finally:
            self.held = None

    def _shape(self, given: HeadInput) -> tuple[int, int]:
        if isinstance(given, Tensor):
            length, rows, _ = given.shape
            return rows, length
        length, rows, _ = given.hidden.shape
        if given.sequence_parallel:
            length *= groups.size(self._chunks.tp)
        return rows, length

    def score(self, request: Request) -> Scores:
        """`Head.score` on what was held back."""
        assert self.head is not None and self.held is not None
        given = self.held.given
        if self._is_dense and not torch.is_grad_enabled():
            given = unrounded(given)
        scores = self.head.score(given, request)
        if isinstance(given, Tensor) and scores.logprobs.requires_grad:
            # Backward reuses the logits' memory only if nothing else holds them.
            scores.logprobs.register_hook(self._let_go)
        return scores

    def _let_go(self, _: Tensor) -> None:
        self.held = None

    def score_slice(self, stand_in: Tensor, request: Request) -> Scores:
        """For a host that has sliced a stand-in with row numbers. The request's labels, and the results, fit that."""
        assert self.held is not None
        rows = stand_in[..., 0]
        labels = request.labels.new_full(self.held.shape, IGNORE_LABEL)
        labels.view(-1)[rows] = request.labels
        whole = self.score(dataclasses.replace(request, labels=labels))
        return Scores(
            logprobs=whole.logprobs.view(-1)[rows],
            entropy=None if whole.entropy is None else whole.entropy.view(-1)[rows],
            kl=None if whole.kl is None else whole.kl.view(-1)[rows],
            mask=whole.mask.flatten()[rows],
        )


def _stand_in(held: Held, *, row_numbers: bool) -> Tensor:
    rows, length = held.shape
    values = held.given if isinstance(held.given, Tensor) else held.given.hidden
    if row_numbers:
        return torch.arange(rows * length, device=values.device).view(rows, length, 1)
    # Tied to the graph, because hosts add 0 * logits.sum() to force a backward pass.
    return values[:0].sum().float().expand(rows, length, 1)
