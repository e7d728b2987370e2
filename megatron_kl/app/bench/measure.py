"""Run every contender on one problem, in interleaved rounds."""

import functools
import os
import re
import statistics
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from megatron_kl.app.bench import meters
from megatron_kl.app.bench.contenders import OURS, Contender, Function, contenders
from megatron_kl.app.bench.problem import Problem

Work = Callable[[], tuple[Tensor, Tensor | None]]


def _call(problem: Problem, function: Function, inputs: list[Tensor]) -> tuple[Tensor, Tensor | None]:
    """The logprobs, and the first input's gradient. Every output gets a per-token upstream gradient."""
    with torch.set_grad_enabled(problem.backward):
        logprobs, entropy, kl = function(*inputs)
        outputs = (logprobs, entropy, problem.k3(logprobs) if kl is None else kl)
    pairs = [
        (y, g.to(y.dtype)) for y, g in zip(outputs, problem.upstream, strict=True) if y is not None and y.requires_grad
    ]
    grads = torch.autograd.grad([y for y, _ in pairs], inputs, [g for _, g in pairs]) if pairs else [None]
    return logprobs.detach(), grads[0]


def _work(problem: Problem, contender: Contender, function: Function) -> Work:
    inputs = problem.inputs()
    if not contender.graph:
        return functools.partial(_call, problem, function, inputs)
    _call(problem, function, problem.inputs())  # compiles the kernels
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = _call(problem, function, inputs)

    def replay(_: object = inputs) -> tuple[Tensor, Tensor | None]:  # the graph reads `inputs`, so they must live on
        graph.replay()
        return results

    return replay


def _obstacle(problem: Problem, contender: Contender) -> str | None:
    if problem.ranks > 1 and not contender.tensor_parallel:
        return "it has no tensor parallelism"
    # Liger's kernels run in Triton's interpreter, which is good for a rehearsal and for nothing else.
    rehearsed = contender.name.startswith("Liger") and os.environ.get("TRITON_INTERPRET") == "1"
    return "it needs a GPU" if contender.gpu_only and problem.device.type != "cuda" and not rehearsed else None


def _first_run(problem: Problem, contender: Contender) -> tuple[Function, dict[str, Any]]:
    """Warm up, check against float64, and take all that isn't a time."""
    function = contender.build(problem)
    logprobs, grad = _work(problem, contender, function)()
    row: dict[str, Any] = {"logprob_error": None, "grad_error": None}
    if contender.checked:
        right_logprobs, right_grad = problem.exact(contender.entropy)
        row["logprob_error"] = (logprobs[: len(right_logprobs)] - right_logprobs).abs().max().item()
        if grad is not None:
            row["grad_error"] = ((grad[: len(right_grad)] - right_grad).abs().max() / right_grad.abs().max()).item()
    del logprobs, grad
    peak = meters.peak_bytes(_work(problem, contender, function))
    row["peak_bytes"] = None if contender.graph else peak  # a graph's memory is taken when it is captured
    row["collectives"], row["launches"] = meters.count_operations(_work(problem, contender, function))
    return function, row


def _copy_bandwidth(problem: Problem) -> float:
    """Bytes read and written per second, by a copy that is too large for the caches."""
    source = torch.ones(1 << (30 if problem.device.type == "cuda" else 26), dtype=torch.uint8, device=problem.device)
    target = source.clone()
    return 2000 * source.nbytes / statistics.median(meters.milliseconds(lambda: target.copy_(source)) for _ in range(7))


def compare(problem: Problem) -> dict[str, Any]:
    options, skipped = problem.options, {}
    running: list[tuple[Contender, Function, dict[str, Any], list[float]]] = []
    for contender in contenders(options.op, options.cuda_graph):
        ours = contender.name.startswith(OURS)
        if not ours and not re.search(options.only or "", contender.name):
            continue
        if obstacle := _obstacle(problem, contender):
            skipped[contender.name] = obstacle
            continue
        try:
            with warnings.catch_warnings(action="ignore"):
                running.append((contender, *_first_run(problem, contender), []))
        except Exception as error:  # a peer that is absent or fails mustn't cost the others' results
            if ours:
                raise
            absent = error.name if isinstance(error, ModuleNotFoundError) else None
            skipped[contender.name] = f"{absent} is not installed" if absent else f"it failed: {error!r:.200}"

    for number in range(options.rounds):
        problem.refill(number + 1)
        for contender, function, _, times in running:
            if problem.device.type == "cpu":
                # A virtual machine hands idle memory back to its host, and the first to need it again would pay.
                _work(problem, contender, function)()
            times.append(meters.milliseconds(_work(problem, contender, function)))
    bandwidth, rows, baselines = _copy_bandwidth(problem), [], dict[bool, float]()
    # Live rows are read in each pass, and backward writes every row.
    traffic = (
        (problem.live_rows + problem.backward * (problem.live_rows + options.tokens))
        * problem.width
        * problem.dtype.itemsize
    )
    for contender, _, row, times in running:
        low, median, high = torch.tensor(times).quantile(torch.tensor([0.1, 0.5, 0.9])).tolist()
        timing = {"median_ms": median, "p10_ms": low, "p90_ms": high}
        share = 1000 * traffic / median / bandwidth if options.op == "logits" else None
        relative = {"time_ratio": median / baselines.setdefault(contender.entropy, median), "bandwidth_share": share}
        rows.append({"name": contender.name, "entropy": contender.entropy, **timing, **relative, **row})
    size = options.tokens * problem.width * problem.dtype.itemsize
    return {"title": problem.title, "logits_bytes": size, "copy_bandwidth": bandwidth, "rows": rows, "skipped": skipped}
