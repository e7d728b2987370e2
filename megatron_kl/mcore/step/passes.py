"""`run_pass`, the one function that runs Megatron's schedule over recorded micro-batches and scores them."""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from megatron_kl.mcore.head.head import Head, HeadResult, Task
from megatron_kl.mcore.model.chunks import Chunks
from megatron_kl.mcore.model.intercept import Call, intercepted
from megatron_kl.mcore.step.replay import BATCH_KEYWORDS, Replay, placeholder_output

Edit = Callable[[Call], Call]


class PassResults(NamedTuple):
    """Each list has an entry for each micro-batch on the last pipeline stage, and is empty on the others."""

    reports: list[Any]  # what Megatron's schedule returned
    scored: list[HeadResult]  # empty after a pass with a `loss`, which has been handed each result


class _Turn(NamedTuple):
    """A turn is one call of the user's forward step, for one chunk."""

    replay: Replay
    data_iterator: Any
    runs_model: bool  # otherwise it only moves the data on
    edit: Edit | None


def run_pass(
    replays: Sequence[Replay],
    chunks: Chunks,
    head: Head | None,
    tasks: Sequence[Task],
    *,
    only: Sequence[Collection[int]] | None = None,
    edits: Sequence[Mapping[int, Edit]] | None = None,
    loss: Callable[..., Any] | None = None,
    forward_only: bool = True,
    shares_draws: bool = True,
) -> PassResults:
    """Run the user's forward step on recorded micro-batches, each with its task in place of the cross-entropy.

    The caller chooses the model's modes and autograd's, and sees to it that an extra pass leaves no trace.

    Args:
        replays: Their micro-batches go through the pipeline back to back, so that it fills only once.
        tasks: One for each micro-batch that runs, on the stage that has the `head`.
        only: For each replay, the micro-batches to run. By default all do.
        edits: In place of `only`, what becomes of the model's call in each micro-batch that runs. The forward step
            then gets zeros from the last stage.
        loss: It is called as `loss(index, result, loss_func, output)` in place of the user's `loss_func`. Without it,
            no loss is taken.
        forward_only: As Megatron's schedule takes it.
        shares_draws: Whether `chunks` have the policy's architecture, and so get the policy's random draws.
    """
    if edits is not None:
        only = edits
    elif only is None:
        only = [range(replay.num_microbatches) for replay in replays]
    remaining = enumerate(tasks)
    scored: list[HeadResult] = []
    awaiting_loss: list[tuple[int, HeadResult]] = []
    turn: _Turn

    def call_model(call: Call) -> Any:
        draws = turn.replay.draws
        if not turn.runs_model:
            with draws.aside():
                return placeholder_output(call, chunks)
        to_run = call if turn.edit is None else turn.edit(call)
        to_run = to_run.without(BATCH_KEYWORDS)._replace(within=draws.in_model if shares_draws else draws.aside)
        if head is None or not call.has_head:
            return to_run.run()
        index, task = next(remaining)
        torch._assert_async(
            (call.arguments()["labels"] == task.request.labels).all(),
            "the forward step gave other labels when it was replayed: it must depend on its data iterator alone",
        )
        output, result = head.run_with_loss(to_run, task)
        awaiting_loss.append((index, result))
        return output if turn.edit is None else placeholder_output(call, chunks)

    def forward_step(turns: Iterator[_Turn], chunk: Any, *args: Any) -> tuple[Any, Any]:
        nonlocal turn
        for turn in turns:
            with turn.replay.draws.in_forward_step(chunk):
                output, loss_func = turn.replay.forward_step(turn.data_iterator, chunk, *args)
            if turn.runs_model:
                break
        if not awaiting_loss:
            return output, None
        index, result = awaiting_loss.pop()
        if loss is None:
            scored.append(result)
        if loss is None or loss_func is None:
            return output, None
        return output, functools.partial(loss, index, result, loss_func)

    with intercepted(chunks, call_model), replays[0].schedule_for(chunks) as schedule:
        reports = schedule(
            forward_step_func=forward_step,
            data_iterator=_turns(replays, only, edits, num_chunks=len(chunks.wrapped)),
            num_microbatches=sum(map(len, only)),
            forward_only=forward_only,
        )
    for replay in replays:
        replay.has_drawn |= shares_draws
    return PassResults(reports=reports, scored=scored)


def _turns(
    replays: Sequence[Replay],
    only: Sequence[Collection[int]],
    edits: Sequence[Mapping[int, Edit]] | None,
    *,
    num_chunks: int,
) -> list[Iterator[_Turn]]:
    """Rewind the replays, and return each chunk's turns."""
    by_chunk: list[list[_Turn]] = [[] for _ in range(num_chunks)]
    for replay, indices, its_edits in zip(replays, only, edits or [{}] * len(replays), strict=True):
        for turns, data_iterator in zip(by_chunk, replay.rewind(), strict=True):
            turns += [
                _Turn(replay, data_iterator, runs_model=i in indices, edit=its_edits.get(i))
                for i in range(replay.num_microbatches)
            ]
    return [iter(turns) for turns in by_chunk]
