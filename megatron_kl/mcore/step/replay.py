"""Record one optimizer step's micro-batches, so that the user's forward step can run on them again and again."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from megatron_kl._support import patched, suggestion
from megatron_kl.mcore import core
from megatron_kl.mcore.model.chunks import Chunks
from megatron_kl.mcore.model.intercept import Arguments, Call, intercepted
from megatron_kl.mcore.model.streams import Streams, held_streams
from megatron_kl.mcore.step.batch_copy import copy_batch
from megatron_kl.mcore.step.draws import Draws
from megatron_kl.mcore.step.recording import Recording
from megatron_kl.mcore.step.views import can_select, check_ref_inputs, in_own_view
from megatron_kl.ops.request import PER_TOKEN_INPUTS

_NOT_FROM_THE_BATCH = ("labels", "mask", "temperatures", "old_logprobs", "ids")
# A forward step may pass these to the model. They are meant for us, and the model never sees them.
BATCH_KEYWORDS = (
    "sampler_logprobs",
    "ref_inputs",
    *(name for name in PER_TOKEN_INPUTS if name not in _NOT_FROM_THE_BATCH),
)
_OF_A_VIEW = ("labels", "loss_mask", "packed_seq_params")
_OUR_KEYWORDS = ("forward_step_func", "data_iterator", "model", "num_microbatches", "forward_only")


class NothingToScoreError(ValueError):
    """The forward step doesn't ask the model for one cross-entropy."""


class Replay:
    """`schedule` holds the other arguments of Megatron's schedule. Call `record` once, before any pass.

    Attributes:
        own_views: For each call of a chunk, whether it has `ref_inputs`.
        can_select: Whether a reference could run each call on some of its sequences alone.
        has_drawn: Whether a pass has run the model with the policy's random draws.
    """

    def __init__(
        self, forward_step: Callable[..., Any], data_iterator: Any, *, num_microbatches: int, schedule: Arguments
    ) -> None:
        self.forward_step = forward_step
        self.num_microbatches = num_microbatches
        self.draws = Draws()
        self.own_views: list[bool] = []
        self.can_select = True
        self.has_drawn = False
        sources = data_iterator if isinstance(data_iterator, list) else [data_iterator]
        self._recordings = [Recording(source, reading=self.draws.aside) for source in sources]
        # With first_val_step=False, FP8 layers would keep the weights that they quantised in the pass before.
        self._schedule = {name: value for name, value in schedule.items() if name != "first_val_step"}
        self._policy_config: Any = None

    def record(self, chunks: Chunks, *, streams: Streams) -> list[Arguments]:
        """Read the batches, and return what the forward step passes to the last stage. The model doesn't run.

        From here on, every pass gets the same draws from the model's `streams` and from the forward step's own.
        """
        _check_keywords(_schedule_of(chunks), self._schedule)
        if len(self._recordings) != len(chunks.wrapped):
            raise ValueError(f"{len(chunks.wrapped)} model chunks need a list of as many data iterators")
        self.draws.streams = streams | held_streams([self.forward_step])
        self._policy_config = chunks.config
        calls: list[Arguments] = []

        def in_place_of_model(call: Call) -> Tensor:
            with self.draws.aside():  # the model's call ends a section, as it does in the other passes
                self.own_views.append(call.kwargs.get("ref_inputs") is not None)
                if self.own_views[-1]:
                    check_ref_inputs(call, ours=BATCH_KEYWORDS)
                self.can_select &= can_select(in_own_view(call).without(BATCH_KEYWORDS).arguments())
                if call.has_head:
                    calls.append(_recorded(call.arguments()))
                return placeholder_output(call, chunks)

        with torch.no_grad(), intercepted(chunks, in_place_of_model):
            self._read(chunks)
        if chunks.last is not None and len(calls) != self.num_microbatches:
            raise NothingToScoreError("the forward step must call the model exactly once for each micro-batch")
        return calls

    def _read(self, chunks: Chunks) -> None:
        """A refusal waits for the last micro-batch, because other stages may join this one's broadcasts of data."""
        iterators = self.rewind(may_read_on=True)
        refusal = None
        for _ in range(self.num_microbatches):
            for iterator, chunk in zip(iterators, chunks.wrapped, strict=True):
                try:
                    with self.draws.in_forward_step(chunk):
                        self.forward_step(iterator, chunk)
                except NothingToScoreError as error:
                    refusal = error
                except StopIteration as error:
                    raise ValueError(f"the data ran out before {self.num_microbatches} micro-batches") from error
        if refusal is not None:
            raise refusal

    def rewind(self, *, may_read_on: bool = False) -> list[Any]:
        """Start a pass, and return what the forward step gets for each chunk."""
        self.draws.start_pass()
        return [recording.from_the_start(may_read_on=may_read_on) for recording in self._recordings]

    @contextlib.contextmanager
    def schedule_for(self, chunks: Chunks) -> Iterator[Callable[..., list[Any]]]:
        """Yield Megatron's schedule for one pass, with the model and the loop's own keywords filled in."""
        schedule = functools.partial(_schedule_of(chunks), model=chunks.wrapped, **self._schedule)
        with chunks.safe_p2p(), contextlib.ExitStack() as stack:
            # The loop's own communicator takes its buffers' dtype from the policy's config, and a teacher's may differ.
            communicator = self._schedule.get("p2p_communicator")
            if communicator is not None and chunks.config is not self._policy_config:
                stack.enter_context(patched(communicator, config=chunks.config))
            yield schedule


def placeholder_output(call: Call, chunks: Chunks) -> Tensor:
    """Return what the forward step gets where the model doesn't run."""
    if not call.has_head:
        return torch.zeros(0, device=chunks.device)
    return torch.zeros_like(call.arguments()["labels"], dtype=torch.float32)


def _recorded(arguments: Arguments) -> Arguments:
    if arguments.get("labels") is None:
        raise NothingToScoreError("the forward step must pass labels= to the model: they are what is scored")
    if arguments.get("output_processor") is not None:
        raise NothingToScoreError("the forward step passes an output_processor, which would replace scoring")
    recorded = {name: arguments.get(name) for name in (*_OF_A_VIEW, *BATCH_KEYWORDS)}
    if (ref_inputs := recorded["ref_inputs"]) is not None:
        recorded["ref_inputs"] = {name: ref_inputs.get(name) for name in _OF_A_VIEW}
    # The forward step may go on to edit these, or fill the same buffers with the next micro-batch.
    return copy_batch(recorded)


def _schedule_of(chunks: Chunks) -> Callable[..., list[Any]]:
    return core("pipeline_parallel.schedules").get_forward_backward_func(
        chunks.config.pipeline_model_parallel_size, chunks.config.virtual_pipeline_model_parallel_size
    )


def _check_keywords(schedule: Callable[..., Any], keywords: Arguments) -> None:
    """This comes before any data is read, which an error would lose."""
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
