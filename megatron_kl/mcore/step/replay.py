"""Run the same micro-batches through the user's forward step and Megatron's schedule more than once."""

import collections
import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from megatron_kl._support import patched, suggestion
from megatron_kl.mcore import core
from megatron_kl.mcore.head.head import Head
from megatron_kl.mcore.head.request import HeadInput
from megatron_kl.mcore.model.chunks import Chunks
from megatron_kl.mcore.model.intercept import Arguments, Call, intercepted
from megatron_kl.mcore.model.streams import Streams, held_streams
from megatron_kl.mcore.step.batch_copy import copy_batch
from megatron_kl.mcore.step.draws import Draws, StepDraws
from megatron_kl.mcore.step.recording import Recording

# Per-token data that a forward step may pass to the model. It is meant for us, and the model never sees it.
EXTRA_ARGUMENTS = ("ref_logprobs", "sampler_logprobs", "ref_top_ids", "ref_top_logprobs", "keep_ids", "keep_offsets")
_SURVEYED = ("labels", "loss_mask", "packed_seq_params", *EXTRA_ARGUMENTS)
_OUR_KEYWORDS = ("forward_step_func", "data_iterator", "model", "num_microbatches", "forward_only")
LossFunc = Callable[..., Any]
T = TypeVar("T")


class NothingToScoreError(ValueError):
    """The forward step doesn't ask the model for one cross-entropy."""


class Replay:
    """One optimizer step's micro-batches. `schedule` holds the other arguments of Megatron's schedule."""

    def __init__(
        self, forward_step: Callable[..., Any], data_iterator: Any, *, num_microbatches: int, schedule: Arguments
    ) -> None:
        sources = data_iterator if isinstance(data_iterator, list) else [data_iterator]
        self.num_microbatches = num_microbatches
        self._recordings = [Recording(source, reading=self._reading) for source in sources]
        self._forward_step = forward_step
        # With first_val_step=False, FP8 layers would keep the weights that they quantised in the pass before.
        self._schedule = {name: value for name, value in schedule.items() if name != "first_val_step"}
        self._labels: list[Tensor] = []
        self._policy_config: Any = None
        self._draws = Draws({})
        self._step: StepDraws | None = None  # while the forward step runs

    @property
    def draws_diverged(self) -> bool:
        """Whether two passes have drawn different amounts of random numbers for one micro-batch."""
        return self._draws.diverged

    def survey(self, chunks: Chunks, *, streams: Streams) -> list[Arguments]:
        """Read the batches, and return what the forward step passes to the last stage. The model doesn't run.

        From here on, every pass gets the same draws from the model's `streams` and from the forward step's own.
        """
        _check_keywords(_schedule_of(chunks), self._schedule)
        if len(self._recordings) != len(chunks.wrapped):
            raise ValueError(f"{len(chunks.wrapped)} model chunks need a list of as many data iterators")
        self._draws = Draws(streams | held_streams([self._forward_step]))
        calls: list[Arguments] = []

        def note(call: Call) -> Tensor:
            assert self._step is not None
            self._step.next_stretch()  # as the model's call does in the other passes
            if not call.has_head:
                return torch.zeros(0, device=chunks.device)
            arguments = call.arguments()
            if arguments.get("labels") is None:
                raise NothingToScoreError("the forward step must pass labels= to the model: they are what is scored")
            if arguments.get("output_processor") is not None:
                raise NothingToScoreError("the forward step passes an output_processor, which would replace scoring")
            # The forward step may go on to edit these, or fill the same buffers with the next micro-batch.
            calls.append(copy_batch({name: arguments.get(name) for name in _SURVEYED}))
            return torch.zeros_like(arguments["labels"], dtype=torch.float32)

        with torch.no_grad(), intercepted(chunks, note):
            self._read(chunks)
        if chunks.last is not None and len(calls) != self.num_microbatches:
            raise NothingToScoreError("the forward step must call the model exactly once for each micro-batch")
        self._labels = [call["labels"] for call in calls]
        self._policy_config = chunks.config
        return calls

    def _read(self, chunks: Chunks) -> None:
        """A refusal waits for the last micro-batch, because other stages may join this one's broadcasts of data."""
        iterators = self._from_the_start(may_read_on=True)
        forward_step = self._with_same_draws(is_first=True)
        refusal = None
        for _ in range(self.num_microbatches):
            for iterator, chunk in zip(iterators, chunks.wrapped, strict=True):
                try:
                    forward_step(iterator, chunk)
                except NothingToScoreError as error:
                    refusal = error
                except StopIteration as error:
                    raise ValueError(f"the data ran out before {self.num_microbatches} micro-batches") from error
        if refusal is not None:
            raise refusal

    def _with_same_draws(self, *, is_first: bool = False) -> Callable[..., Any]:
        """The forward step, for one pass. Each chunk gets its micro-batches in order, whatever the schedule."""
        places: dict[int, int] = {}
        calls: collections.Counter[int] = collections.Counter()

        def forward_step(data_iterator: Any, chunk: Any, *args: Any) -> Any:
            place = places.setdefault(id(chunk), len(places))
            calls[place] += 1
            self._step = StepDraws(self._draws, step=(place, calls[place]), is_first=is_first)
            try:
                with self._step.running():
                    return self._forward_step(data_iterator, chunk, *args)
            finally:
                self._step = None

        return forward_step

    def _reading(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self._step is None else self._step.aside()

    def score(
        self, chunks: Chunks, head: Head | None, visit: Callable[[int, HeadInput], T], *, shares_draws: bool = True
    ) -> list[T]:
        """A pass without gradients. Returns `visit(index, what reached the head)` for each micro-batch.

        The caller chooses the model's modes, and sees to it that the pass leaves no trace.
        """
        results = []

        def on_head(index: int, given: HeadInput) -> Tensor:
            results.append(visit(index, given))
            return torch.zeros_like(self._labels[index], dtype=torch.float32)

        with torch.no_grad():
            self.run(chunks, head, on_head=on_head, on_loss=None, forward_only=True, shares_draws=shares_draws)
        return results

    def run_unscored(self, chunks: Chunks) -> list[Any]:
        """Megatron's own forward-only pass, for a forward step that has nothing to score."""
        iterators = self._from_the_start(may_read_on=True)
        return self._call_schedule(chunks, self._forward_step, iterators, forward_only=True)

    def run(
        self,
        chunks: Chunks,
        head: Head | None,
        *,
        on_head: Callable[[int, HeadInput], Tensor],
        on_loss: Callable[..., Any] | None,
        forward_only: bool,
        shares_draws: bool = True,
    ) -> list[Any]:
        """One pass of Megatron's schedule, whose result it returns. Callbacks get the micro-batch's index first.

        Args:
            on_head: Gives the last stage's output, in place of the cross-entropy.
            on_loss: Gets the user's `loss_func` and its arguments, and stands in for it. Without it none is called.
            forward_only: As the schedule takes it.
            shares_draws: Whether the model has the policy's architecture, and so gets the policy's random draws.
        """
        index = -1
        users_step = self._with_same_draws()

        def with_draws(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            assert self._step is not None
            with self._step.in_model() if shares_draws else self._step.aside():
                return forward(*args, **kwargs)

        def call_model(call: Call) -> Any:
            nonlocal index
            forward = functools.partial(with_draws, call.forward)
            call = dataclasses.replace(call.without(EXTRA_ARGUMENTS), forward=forward)
            if head is None or not call.has_head:
                return call.run()
            index += 1
            torch._assert_async(
                (call.arguments()["labels"] == self._labels[index]).all(),
                "the forward step gave other labels when it was replayed: it must depend on its data iterator alone",
            )
            return head.with_loss(call, on_head=functools.partial(on_head, index))

        def forward_step(data_iterator: Any, chunk: Any, *args: Any) -> tuple[Any, LossFunc | None]:
            output, loss_func = users_step(data_iterator, chunk, *args)
            if on_loss is None or loss_func is None:
                return output, None
            return output, functools.partial(on_loss, index, loss_func)

        iterators = self._from_the_start(may_read_on=False)
        with intercepted(chunks, call_model), self._communicating_for(chunks):
            return self._call_schedule(chunks, forward_step, iterators, forward_only=forward_only)

    def _from_the_start(self, *, may_read_on: bool) -> list[Any]:
        """What the forward step gets for each chunk."""
        return [recording.from_the_start(may_read_on=may_read_on) for recording in self._recordings]

    def _call_schedule(
        self, chunks: Chunks, forward_step: Callable[..., Any], iterators: list[Any], *, forward_only: bool
    ) -> list[Any]:
        with chunks.safe_p2p():
            return _schedule_of(chunks)(
                forward_step_func=forward_step,
                data_iterator=iterators,
                model=chunks.wrapped,
                num_microbatches=self.num_microbatches,
                forward_only=forward_only,
                **self._schedule,
            )

    def _communicating_for(self, chunks: Chunks) -> contextlib.AbstractContextManager[None]:
        """The loop's own communicator takes its buffers' dtype from the policy's config, and a teacher's may differ."""
        communicator = self._schedule.get("p2p_communicator")
        if communicator is None or chunks.config is self._policy_config:
            return contextlib.nullcontext()
        return patched(communicator, config=chunks.config)


def _schedule_of(chunks: Chunks) -> Callable[..., list[Any]]:
    return core("pipeline_parallel.schedules").get_forward_backward_func(
        chunks.config.pipeline_model_parallel_size, chunks.config.virtual_pipeline_model_parallel_size
    )


def _check_keywords(schedule: Callable[..., Any], keywords: Arguments) -> None:
    """Before any data is read, and so lost."""
    parameters = inspect.signature(schedule).parameters
    if any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values()):
        return
    for name in keywords:
        if name == "forward_only":
            raise TypeError("only forward_backward() takes forward_only")
        if name not in parameters:
            raise TypeError(f"Megatron's schedule has no keyword {name}.{suggestion(name, parameters)}")
    for name, parameter in parameters.items():
        if parameter.default is parameter.empty and name not in (*keywords, *_OUR_KEYWORDS):
            raise TypeError(f"Megatron's schedule needs the keyword {name}")
