"""For hosts that ask the model for logits and score them later: hold the head back until the labels are known."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from megatron_kl.mcore.model.chunks import Chunks
from megatron_kl.mcore.model.head import Head, HeadInput
from megatron_kl.mcore.model.intercept import Arguments, intercepted
from megatron_kl.ops import groups
from megatron_kl.ops.scores import Scores
from megatron_kl.settings import KLSettings


class DeferredHead:
    """Inside `holding_back`, the model returns a stand-in [b, s, 1] for its logits, and `score` does the real work.

    Megatron's schedules call a micro-batch's loss straight after its forward, so only the latest is held.
    """

    def __init__(self, chunks: Chunks, settings: KLSettings, vocab_size: int | None) -> None:
        self._chunks, overlap = chunks, chunks.ddp_option("overlap_grad_reduce")
        self.head = chunks.last and Head(chunks.last, settings, vocab_size=vocab_size, overlap_grad_reduce=overlap)
        self.given: HeadInput | None = None
        self.loss_mask: Tensor | None = None

    @contextlib.contextmanager
    def holding_back(self, *, row_numbers: bool = False) -> Iterator[None]:
        """The stand-in holds zeros; or with `row_numbers` each token's flat index, which shows how a host sliced it."""

        def hold(given: HeadInput) -> Tensor:
            self.given, (length, rows, _) = given, given.values.shape
            if given.weight is not None and self._chunks.models[-1].output_layer.sequence_parallel:
                length *= groups.size(self._chunks.tp)
            self.shape = (rows, length)
            if row_numbers:
                return torch.arange(rows * length, device=given.values.device).view(rows, length, 1)
            # Tied to the graph, because hosts add 0 * logits.sum() to force a backward pass.
            return given.values[:0].sum().float().expand(rows, length, 1)

        def call(model: Any, forward: Callable[..., Any], arguments: Arguments) -> Any:
            if self.head is None or model is not self.head.model:
                return forward(**arguments)
            self.loss_mask = arguments.get("loss_mask")
            return self.head.forward(forward, {**arguments, "labels": torch.empty(0)}, hold)

        try:
            with intercepted(self._chunks, call):
                yield
        finally:
            self.given = None

    def score(self, labels: Tensor, **options: Any) -> Scores:
        """`Head.score` on what was held back."""
        assert self.head is not None and self.given is not None
        return self.head.score(self.given, labels, **options)
