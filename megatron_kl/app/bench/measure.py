"""Run every contender on one problem, in interleaved rounds."""

import contextlib
import dataclasses
import functools
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_kl.app.bench import accuracy, machine, meters
from megatron_kl.app.bench.contenders import Contender, Function, Inputs, Results
from megatron_kl.app.bench.formulas import with_kl
from megatron_kl.app.bench.problem import Problem
from megatron_kl.distributed import groups


@dataclasses.dataclass(frozen=True, kw_only=True)
class PeerSupervision:
    """PeerSupervision serves a caller that can start the process again, after a peer has crashed it or hung.

    Attributes:
        barred: The peers to leave out, each with the reason.
        announce: Gets a peer's name before that runs, and None after it.
    """

    barred: Mapping[str, str] = dataclasses.field(default_factory=dict)
    announce: Callable[[str | None], None] = lambda name: None


@dataclasses.dataclass(kw_only=True)
class _Entry:
    """An entry is a contender that runs. `measurements` are all that isn't a time."""

    contender: Contender
    function: Function
    measurements: dict[str, Any]
    samples: list[float] = dataclasses.field(default_factory=list)


def _call(problem: Problem, contender: Contender, function: Function, inputs: Inputs, upstream: Tensor) -> Results:
    """Every output gets a per-token upstream gradient, unless the contender has taken its loss itself."""
    with torch.set_grad_enabled(problem.case.backward):
        outputs = function(*inputs.arguments, **inputs.keywords)
        is_well_formed = outputs.logprobs is not None and outputs.logprobs.shape == problem.labels.shape
        if is_well_formed and problem.case.beta is None and not contender.plain:
            outputs = with_kl(outputs, problem.case.estimator, problem.ref_logprobs)
    if outputs.loss is not None and problem.case.backward:
        return Results(outputs, torch.autograd.grad(outputs.loss, inputs.leaves))
    roots = []
    root_grads = []
    for output, weights in zip(outputs.differentiable, upstream, strict=True):
        if output is not None and output.requires_grad and problem.case.backward:
            roots.append(output)
            # One of another shape is marked as wrong, and still timed.
            root_grads.append(weights.to(output.dtype) if output.shape == weights.shape else torch.ones_like(output))
    if not roots:
        return Results(outputs, (None,) * len(inputs.leaves))
    return Results(outputs, torch.autograd.grad(roots, inputs.leaves, grad_outputs=root_grads, allow_unused=True))


def prepared(problem: Problem, contender: Contender, function: Function) -> Callable[[], Results]:
    """Prepare one run on fresh copies of the inputs, which are made now and so aren't measured."""

    def on_copies() -> Callable[[], Results]:
        upstream = problem.upstream.clone()  # a backward pass may overwrite that too
        return functools.partial(_call, problem, contender, function, contender.inputs(problem), upstream)

    work = on_copies()
    if not contender.graph:
        return work
    on_copies()()  # compiles the kernels
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = work()

    def replay(_: object = work) -> Results:  # the graph reads its inputs, so they must live on
        graph.replay()
        return results

    return replay


def _first_run(problem: Problem, contender: Contender) -> _Entry:
    """Warm up, check against float64, and take all that isn't a time."""
    function = contender.build(problem)

    def run() -> Results:
        with groups.failing_together(problem.group):
            return prepared(problem, contender, function)()

    if contender.package is None:
        problem.refill(seed=1)  # not the inputs of the check, or one that keeps its first result would pass, and win
        try:
            outputs = run().outputs
        finally:
            problem.refill(seed=0)
        contender = dataclasses.replace(contender, entropy=outputs.entropy is not None)
    else:
        outputs = run().outputs
    measurements = accuracy.check(problem, contender, form=outputs, run=run)
    del outputs
    with groups.failing_together(problem.group):
        peak = meters.peak_bytes(prepared(problem, contender, function))
        counts = meters.count_operations(prepared(problem, contender, function))
    measurements["peak_bytes"] = None if contender.graph else peak  # a graph's memory is taken when it is captured
    measurements["collectives"], measurements["launches"] = counts
    return _Entry(contender=contender, function=function, measurements=measurements)


def reason(error: Exception) -> str:
    """Say in one line why a contender has failed."""
    if isinstance(error, ModuleNotFoundError) and error.name:
        return f"{error.name} is not installed"
    origin = traceback.extract_tb(error.__traceback__)[-1]  # a bare assertion says nothing else
    return f"it failed: {error!r:.200} at {Path(origin.filename).name}:{origin.lineno}"


def _check_device(device: torch.device, peer: Contender) -> None:
    """A kernel's fault shows only at the next wait, and from then on in every call, whoever makes it."""
    if device.type == "cuda":
        try:
            torch.cuda.synchronize()
        except RuntimeError as error:
            raise RuntimeError(f"{peer.name} left the GPU unusable. Leave it out with --only.") from error


@contextlib.contextmanager
def _guarded(
    problem: Problem, contender: Contender, *, supervision: PeerSupervision, skipped: dict[str, str]
) -> Iterator[None]:
    """A peer that is absent or fails goes into `skipped`, so that it doesn't cost the others' results."""
    if contender.ours:
        yield
        return
    supervision.announce(contender.name)
    try:
        yield
    except Exception as error:
        skipped[contender.name] = reason(error)
    _check_device(problem.device, contender)
    supervision.announce(None)


def _warm_up(
    problem: Problem, contenders: list[Contender], supervision: PeerSupervision
) -> tuple[list[_Entry], dict[str, str]]:
    """Return the contenders that run, and why each of the others doesn't."""
    entries = []
    skipped = {}
    for contender in contenders:
        if contender.package is not None and not (contender.ours or problem.options.wants_peer(contender.name)):
            continue
        if reason_to_skip := supervision.barred.get(contender.name) or contender.reason_to_skip(problem):
            skipped[contender.name] = reason_to_skip
            continue
        with (
            _guarded(problem, contender, supervision=supervision, skipped=skipped),
            warnings.catch_warnings(action="ignore"),
        ):
            entries.append(_first_run(problem, contender))
    return entries, skipped


def _take_samples(
    problem: Problem, entries: list[_Entry], *, supervision: PeerSupervision, skipped: dict[str, str]
) -> list[_Entry]:
    """Time the entries, and return those that got through every round."""
    for number in range(problem.options.rounds):
        problem.refill(seed=number + 1)
        for entry in entries:
            with _guarded(problem, entry.contender, supervision=supervision, skipped=skipped):
                if problem.device.type == "cpu":
                    # A virtual machine hands idle memory back to its host, and the first to need it again would pay.
                    with groups.failing_together(problem.group):
                        prepared(problem, entry.contender, entry.function)()
                entry.samples.append(meters.milliseconds(prepared(problem, entry.contender, entry.function)))
        entries = [entry for entry in entries if len(entry.samples) > number]
    return entries


def _rows(problem: Problem, entries: list[_Entry], copy_bandwidth: float) -> list[dict[str, Any]]:
    rows = []
    ours = [entry for entry in entries if entry.contender.ours]
    for entry in sorted(entries, key=lambda entry: not entry.contender.entropy):
        contender = entry.contender
        times = meters.summary(entry.samples)
        median = times["median_ms"]
        baseline = next((other for other in ours if other.contender.entropy == contender.entropy), ours[0])
        share = None
        # The yardstick and keep sets move less than the passes that are counted.
        if problem.case.op == "logits" and not contender.plain and problem.keep is None:
            share = problem.least_traffic / (median / 1000) / copy_bandwidth
        row = {
            "name": contender.name,
            "entropy": contender.entropy,
            "backend": contender.backend,
            "package": contender.package,
            "version": contender.package and machine.version(contender.package),
            **times,
            "time_ratio": median / meters.summary(baseline.samples)["median_ms"],
            "bandwidth_share": share,
            **entry.measurements,
        }
        rows.append(row)
    return rows


def compare(problem: Problem, contenders: list[Contender], supervision: PeerSupervision) -> dict[str, Any]:
    """Return the problem's table, as it goes into the JSON."""
    # A function that was compiled for another case would turn to dynamic shapes, and after a few to eager mode.
    torch.compiler.reset()
    entries, skipped = _warm_up(problem, contenders, supervision)
    entries = _take_samples(problem, entries, supervision=supervision, skipped=skipped)
    bandwidths = machine.bandwidths(problem.device)
    return {
        "title": problem.case.title(),
        **dataclasses.asdict(problem.case),
        "logits_bytes": problem.logits_bytes,
        **bandwidths,
        "rows": _rows(problem, entries, bandwidths["copy_bandwidth"]),
        "skipped": skipped,
        "notes": problem.notes,
    }
