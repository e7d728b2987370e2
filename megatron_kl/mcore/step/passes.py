"""`run_pass`, the one function that runs Megatron's schedule over a minibatch and scores it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from megatron_kl.mcore.head.head import Head, HeadResult, Task
from megatron_kl.mcore.model.chunks import Chunks
from megatron_kl.mcore.model.intercept import Call, intercepted
from megatron_kl.mcore.step.replay import BATCH_KEYWORDS, Replay


class PassResults(NamedTuple):
    """Each list has an entry for each micro-batch on the last pipeline stage, and is empty on the others."""

    reports: list[Any]  # what Megatron's schedule returned
    scored: list[HeadResult]  # empty after a pass with a `loss`, which has been handed each result


def run_pass(
    replay: Replay,
    chunks: Chunks,
    head: Head | None,
    tasks: Sequence[Task],
    *,
    loss: Callable[..., Any] | None = None,
    forward_only: bool = True,
    shares_draws: bool = True,
) -> PassResults:
    """Run the user's forward step on each recorded micro-batch, with its task in place of the cross-entropy.

    The caller chooses the model's modes and autograd's, and sees to it that an extra pass leaves no trace.

    Args:
        tasks: One for each micro-batch, on the stage that has the `head`.
        loss: It is called as `loss(index, scores, loss_func, output)` in place of the user's `loss_func`. Without it,
            no loss is taken.
        forward_only: As Megatron's schedule takes it.
        shares_draws: Whether `chunks` have the policy's architecture, and so get the policy's random draws.
    """
    draws = replay.draws
    remaining = enumerate(tasks)
    scored: list[HeadResult] = []
    awaiting_loss: list[tuple[int, HeadResult]] = []

    def call_model(call: Call) -> Any:
        call = call.without(BATCH_KEYWORDS)._replace(within=draws.in_model if shares_draws else draws.aside)
        if head is None or not call.has_head:
            return call.run()
        index, task = next(remaining)
        torch._assert_async(
            (call.arguments()["labels"] == task.request.labels).all(),
            "the forward step gave other labels when it was replayed: it must depend on its data iterator alone",
        )
        output, result = head.run_with_loss(call, task)
        awaiting_loss.append((index, result))
        return output

    def forward_step(data_iterator: Any, chunk: Any, *args: Any) -> tuple[Any, Any]:
        with draws.in_forward_step(chunk):
            output, loss_func = replay.forward_step(data_iterator, chunk, *args)
        if not awaiting_loss:
            return output, None
        index, result = awaiting_loss.pop()
        if loss is None:
            scored.append(result)
        if loss is None or loss_func is None:
            return output, None
        return output, functools.partial(loss, index, result.scores, loss_func)

    with intercepted(chunks, call_model), replay.schedule_for(chunks) as schedule:
        reports = schedule(forward_step_func=forward_step, forward_only=forward_only)
    return PassResults(reports=reports, scored=scored)
