"""Run the same micro-batches through the user's forward step and Megatron's schedule more than once."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from megatron_kl._support import patched
from megatron_kl.mcore import core
from megatron_kl.mcore.model.chunks import Chunks
from megatron_kl.mcore.model.head import Head
from megatron_kl.mcore.model.intercept import Arguments, Call, intercepted
from megatron_kl.mcore.model.request import HeadInput

# Per-token data that a forward step may pass to the model. It is meant for us, and the model never sees it.
EXTRA_ARGUMENTS = ("ref_logprobs", "sampler_logprobs", "ref_top_ids", "ref_top_logprobs", "keep_ids", "keep_offsets")
LossFunc = Callable[..., Any]
T = TypeVar("T")


class _Recording:
    """An iterator that can start again. It hands out copies, because forward steps often edit their batch."""

    def __init__(self, source: Iterator[Any]) -> None:
        self._source: Iterator[Any] | None = source
        self._items: list[Any] = []
        self._position = 0

    def __iter__(self) -> "_Recording":
        return self

    def __next__(self) -> Any:
        if self._source is not None:
            self._items.append(next(self._source))
        if self._position == len(self._items):
            raise RuntimeError("the forward step read more batches than it did the first time")
        self._position += 1
        return tree_map_only(Tensor, torch.clone, self._items[self._position - 1])

    def rewind(self) -> None:
        self._source = None
        self._position = 0


class Replay:
    """One optimizer step's micro-batches. `schedule` holds the other arguments of Megatron's schedule."""

    def __init__(
        self, forward_step: Callable[..., Any], data_iterator: Any, *, num_microbatches: int, schedule: Arguments
    ) -> None:
        sources = data_iterator if isinstance(data_iterator, list) else [data_iterator]
        self.num_microbatches = num_microbatches
        self._recordings = [None if source is None else _Recording(source) for source in sources]
        self._forward_step = forward_step
        self._schedule = schedule
        self._labels: list[Tensor] = []
        self._policy_config: Any = None

    def survey(self, chunks: Chunks) -> list[Arguments]:
        """Read the batches, and return what the forward step passes to the last stage. The model doesn't run."""
        if len(self._recordings) != len(chunks.wrapped):
            raise ValueError(f"{len(chunks.wrapped)} model chunks need a list of as many data iterators")
        calls: list[Arguments] = []

        def note(call: Call) -> Tensor:
            if not call.has_head:
                return torch.zeros(0, device=chunks.device)
            arguments = call.arguments()
            if arguments.get("labels") is None:
                raise ValueError("the forward step must pass labels= to the model: they are the tokens to score")
            calls.append(arguments)
            return torch.zeros_like(arguments["labels"], dtype=torch.float32)

        with torch.no_grad(), intercepted(chunks, note):
            try:
                for _ in range(self.num_microbatches):
                    for recording, chunk in zip(self._recordings, chunks.wrapped, strict=True):
                        self._forward_step(recording, chunk)
            except StopIteration:
                raise ValueError(f"the data ran out before {self.num_microbatches} micro-batches") from None
        if chunks.last is not None and len(calls) != self.num_microbatches:
            raise ValueError("the forward step must call the model exactly once for each micro-batch")
        self._labels = [call["labels"].clone() for call in calls]
        self._policy_config = chunks.config
        return calls

    def score(self, chunks: Chunks, head: Head | None, visit: Callable[[int, HeadInput], T]) -> list[T]:
        """A pass without gradients. Returns `visit(index, what reached the head)` for each micro-batch."""
        results = []

        def on_head(index: int, given: HeadInput) -> Tensor:
            results.append(visit(index, given))
            return torch.zeros_like(self._labels[index], dtype=torch.float32)

        with chunks.scoring():
            self.run(chunks, head, on_head=on_head, on_loss=None)
        return results

    def run(
        self,
        chunks: Chunks,
        head: Head | None,
        *,
        on_head: Callable[[int, HeadInput], Tensor],
        on_loss: Callable[[int, LossFunc, Any], Any] | None,
    ) -> list[Any]:
        """One pass of Megatron's schedule, whose result it returns. Callbacks get the micro-batch's index first.

        Args:
            on_head: Gives the last stage's output, in place of the cross-entropy.
            on_loss: Gets the user's `loss_func` and that output, and stands in for the former. Without it there
                is no backward pass.
        """
        index = -1

        def call_model(call: Call) -> Any:
            nonlocal index
            call = call.without(EXTRA_ARGUMENTS)
            if head is None or not call.has_head:
                return call.run()
            index += 1
            torch._assert_async(
                (call.arguments()["labels"] == self._labels[index]).all(),
                "the forward step gave other labels when it was replayed: it must depend on its data iterator alone",
            )
            return head.with_loss(call, on_head=functools.partial(on_head, index))

        def forward_step(data_iterator: Any, chunk: Any, *args: Any) -> tuple[Any, LossFunc | None]:
            output, loss_func = self._forward_step(data_iterator, chunk, *args)
            if on_loss is None:
                return output, None
            return output, functools.partial(on_loss, index, loss_func)

        for recording in self._recordings:
            if recording is not None:
                recording.rewind()
        schedule = core("pipeline_parallel.schedules").get_forward_backward_func(
            chunks.config.pipeline_model_parallel_size, chunks.config.virtual_pipeline_model_parallel_size
        )
        with intercepted(chunks, call_model), chunks.safe_p2p(), self._communicating_for(chunks):
            return schedule(
                forward_step_func=forward_step,
                data_iterator=self._recordings,
                model=chunks.wrapped,
                num_microbatches=self.num_microbatches,
                forward_only=on_loss is None,
                **self._schedule,
            )

    def _communicating_for(self, chunks: Chunks) -> contextlib.AbstractContextManager[None]:
        """The loop's own communicator takes its buffers' dtype from the policy's config, and a teacher's may differ."""
        communicator = self._schedule.get("p2p_communicator")
        if communicator is None or chunks.config is self._policy_config:
            return contextlib.nullcontext()
        return patched(communicator, config=chunks.config)
