"""Time the ops beside the installed peers and a user's own, or a whole step with and without the KL, in one run."""

import dataclasses
from collections.abc import Iterator

import torch.distributed as dist

from megatron_kl._support import require
from megatron_kl.app import job
from megatron_kl.app.bench import (
    display,
    distillation_peers,
    hidden_peers,
    logits_peers,
    machine,
    measure,
    ours,
    output,
    plots,
    trial,
    users,
    verl_modules,
)
from megatron_kl.app.bench.contenders import Contender
from megatron_kl.app.bench.problem import Case, Problem, cases
from megatron_kl.app.options import BenchOptions
from megatron_kl.distributed import groups

_PEERS = {"logits": logits_peers.PEERS, "hidden": hidden_peers.PEERS}


def _contenders(options: BenchOptions, case: Case) -> list[Contender]:
    """Return ours and the peers."""
    peers = distillation_peers.peers(case) if case.distils else _PEERS[case.op]
    wanted = [peer for peer in peers if options.entropy or not peer.entropy]
    return [*ours.contenders(options, case), *wanted]


def _table(
    problem: Problem, functions: dict[str, users.UsersFunction], supervision: measure.PeerSupervision
) -> display.Table:
    entered = {spec: users.contender(spec, function, problem) for spec, function in functions.items()}
    failures = {contender.name: why for spec, contender in entered.items() if (why := trial.failure(spec, problem))}
    supervision = dataclasses.replace(supervision, barred={**supervision.barred, **failures})
    return measure.compare(problem, [*_contenders(problem.options, problem.case), *entered.values()], supervision)


def _tables_of_ops(options: BenchOptions, supervision: measure.PeerSupervision | None) -> Iterator[display.Table]:
    with groups.failing_together(dist.group.WORLD):
        functions = users.load(options.functions)
    with verl_modules.alone():
        for case in cases(options, ranks=dist.get_world_size()):
            yield _table(Problem(options, case), functions, supervision or measure.PeerSupervision())


def _tables_of_steps(options: BenchOptions) -> Iterator[display.Table]:
    job.import_megatron()
    from megatron_kl.app.bench import step

    yield step.compare(options)


def _versions(options: BenchOptions) -> dict[str, str | None]:
    packages = {"triton", "megatron_kl"}
    if options.op == "step":
        packages |= {"megatron.core", "transformer_engine"}
    else:
        case = cases(options, ranks=dist.get_world_size())[0]  # the cases differ only in sizes, dtype and passes
        packages |= {contender.package for contender in _contenders(options, case) if contender.package}
    return {package: machine.version(package) for package in sorted(packages)}


def run(options: BenchOptions, supervision: measure.PeerSupervision | None = None) -> tuple[list[display.Table], str]:
    """Return the tables and their caption, in a job that has started. Each is printed and saved once measured."""
    device = groups.device_for(dist.group.WORLD)
    if options.cuda_graph and device.type != "cuda":
        raise ValueError("--cuda-graph needs a GPU")
    backends = {name: ours.resolve_backend(name, device) for name in options.backends}
    hardware = machine.describe(device)
    caption = display.caption(hardware, backends)

    is_step = options.op == "step"
    as_text = display.step_as_text if is_step else display.as_text
    tables = []
    for table in _tables_of_steps(options) if is_step else _tables_of_ops(options, supervision):
        tables.append(table)
        if dist.get_rank() == 0:
            print(as_text(table, caption), flush=True)
        if options.output and dist.get_rank() == 0:
            results = {
                "options": dataclasses.asdict(options),
                "machine": hardware,
                "backends": backends,
                "versions": _versions(options),
                "tables": tables,
            }
            output.write_results(options.output, results)
    return tables, caption


def main(options: BenchOptions) -> None:
    options.check()
    if options.output:
        require("matplotlib", "plot")
        output.check(options.output)
    with job.process_group(timeout=600):
        tables, caption = run(options)
        if options.output and dist.get_rank() == 0:
            output.write_plot(options.output, plots.draw(tables, caption))
