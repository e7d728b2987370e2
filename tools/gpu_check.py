"""Everything that only a GPU can tell, in one command that needs no network and stops within 8 minutes.

    python tools/gpu_check.py [--output gpu-results]

It runs the GPU tests, every GPU benchmark with its targets, a sweep of the kernels' tiling and a short training run,
and writes OUTPUT/results.md beside each benchmark's JSON. With --rehearse it does the same on a CPU at tiny sizes,
in Triton's interpreter: that shows that the command works, and its numbers mean nothing.
"""

import argparse
import dataclasses
import itertools
import json
import os
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
BUDGET = 465
REHEARSAL_BUDGET = 900  # it only ends a hang: a CPU's speed says nothing about a GPU's
HEAD = {"op": "hidden", "tokens": 16384, "vocab": 151936, "hidden": 4096}
DISTIL = {"tokens": 8192, "vocab": 151936, "entropy": False, "backend": "triton"}
# Options of `megatron-kl bench`, most important first.
BENCHMARKS = {
    "logits": {"tokens": 8192, "vocab": 131072, "passes": "both"},
    "shard": {"tokens": 4096, "vocab": 18992, "cuda_graph": True, "only": "^$", "rounds": 20},
    "hidden": {**HEAD, "only": "verl fused|Liger|TRL|GEMM|Cut"},
    "top-k-teacher": {**DISTIL, "estimator": "forward", "ref_top_k": 64, "rest": "truncate", "top_k": 64},
    "forward-kl": {**DISTIL, "estimator": "forward", "only": "kl_div$"},
    "jsd": {**DISTIL, "estimator": "jsd"},
    "keep-sets": {**DISTIL, "keep_size": 16},
    "hidden-keep-sets": {**DISTIL, **HEAD, "keep_size": 16, "only": "^$"},
    "hidden-masked": {**HEAD, "masked": 0.5, "only": "GEMM"},
    "logits-1024": {"tokens": 1024, "vocab": 151936, "dtypes": "bf16,fp32", "only": "Megatron CE"},
}
# What a rehearsal puts in their place. It leaves out the peers that take long to compile.
TINY = {
    "tokens": 2,
    "vocab": 128,
    "hidden": 16,
    "rounds": 1,
    "cuda_graph": False,
    "passes": "train",
    "dtypes": "fp32",
    "only": "Liger|TRL|Transformer Engine|Megatron CE|GEMM",
}
# Those that start ranks, or compile more variants of the kernels than there is time for.
SLOW_TESTS = (
    "against_float64",
    "any_combination",
    "test_from_hidden_states",
    "compile",
    "parallel",
    "tp_1",
    "drop_in",
    "rank",
)
WITH_TP = ("Megatron", "verl logprob", "Liger vocab", "Transformer Engine")


@dataclasses.dataclass(frozen=True)
class Target:
    """`value` is None if it wasn't measured. One of the two bounds is given."""

    what: str
    value: float | None
    at_least: float | None = None
    at_most: float | None = None

    def as_row(self) -> str:
        wanted = f"<= {self.at_most}" if self.at_least is None else f">= {self.at_least}"
        if self.value is None:
            return f"| {self.what} | not measured | {wanted} |  |"
        met = self.value <= self.at_most if self.at_least is None else self.value >= self.at_least
        return f"| {self.what} | {self.value:.3g} | {wanted} | {'yes' if met else 'NO'} |"


class Results:
    """A benchmark's first table, which is empty if it didn't finish."""

    def __init__(self, path: Path) -> None:
        table = json.loads(path.read_text())["tables"][0] if path.exists() else {"rows": [], "notes": []}
        self.rows = table["rows"]
        self.notes = table["notes"]

    def get(self, name: str, field: str = "median_ms") -> float | None:
        """From the first row of that name: the one with entropy, where there are two."""
        for row in self.rows:
            if row["name"] == name:
                return row[field]
        return None

    def fastest_peer(self, *, with_tp: bool) -> float | None:
        times = []
        for row in self.rows:
            is_peer = row["backend"] is None
            if is_peer and row["name"].startswith(WITH_TP) == with_tp:
                times.append(row["median_ms"])
        return min(times, default=None)

    def fastest_liger_head(self) -> float | None:
        """Beating the torch fallback of its tensor-parallel head would prove nothing, so that doesn't count."""
        times = [self.get("Liger head")]
        if not any(note.startswith("Liger TP head ran its torch fallback") for note in self.notes):
            times.append(self.get("Liger TP head"))
        return min(filter(None, times), default=None)


def ratio(top: float | None, bottom: float | None) -> float | None:
    return top / bottom if top and bottom else None


def logits_targets(folder: Path) -> list[Target]:
    logits = Results(folder / "logits.json")
    shard = Results(folder / "shard.json")
    ours = logits.get("megatron-kl, in place")
    share = logits.get("megatron-kl, in place", field="bandwidth_share")
    graph_share = shard.get("megatron-kl, CUDA graph", field="bandwidth_share")
    return [
        Target("score_logits: share of copy bandwidth", share, at_least=0.9),
        Target("Liger's vocab-parallel CE / ours", ratio(logits.get("Liger vocab-parallel CE"), ours), at_least=3),
        Target("Megatron's fused CE / ours", ratio(logits.get("Megatron fused CE"), ours), at_least=7),
        Target(
            "Transformer Engine's CE / ours with entropy", ratio(logits.get("Transformer Engine"), ours), at_least=1
        ),
        Target("the fastest peer with TP / ours", ratio(logits.fastest_peer(with_tp=True), ours), at_least=1),
        Target("ours / the fastest peer without TP", ratio(ours, logits.fastest_peer(with_tp=False)), at_most=1.05),
        Target("tp=8 shard as a graph: share of copy bandwidth", graph_share, at_least=0.75),
        Target("tp=8 shard: launches", shard.get("megatron-kl, in place", field="launches"), at_most=4),
    ]


def hidden_targets(folder: Path) -> list[Target]:
    whole = Results(folder / "hidden.json")
    masked = Results(folder / "hidden-masked.json")
    ours = whole.get("megatron-kl")
    verl = whole.get("verl fused head")
    gemms = "bare GEMMs, all rows"  # the yardstick that both runs share
    whole_cost = ratio(ours, whole.get(gemms))
    masked_cost = ratio(masked.get("megatron-kl"), masked.get(gemms))
    return [
        Target("score_hidden / three bare GEMMs", whole_cost, at_most=1.1),
        Target("verl's fused head / score_hidden", ratio(verl, ours), at_least=1.2),
        Target("Liger's faster head / score_hidden", ratio(whole.fastest_liger_head(), ours), at_least=1.2),
        Target("half masked / none masked", ratio(masked_cost, whole_cost), at_most=0.55),
        Target("recompute / verl's fused head", ratio(whole.get("megatron-kl, recompute"), verl), at_most=1.1),
    ]


def targets_table(folder: Path, *, rehearse: bool) -> str:
    lines = ["| Target | Measured | Wanted | Met |", "|-|-|-|-|"]
    for target in [*logits_targets(folder), *hidden_targets(folder)]:
        if rehearse:
            target = dataclasses.replace(target, value=None)
        lines.append(target.as_row())
    return "\n".join(lines)


def sweep_shape(*, rows: int, width: int, device: str) -> None:
    import torch

    from megatron_kl.app.bench.meters import milliseconds
    from megatron_kl.ops.kernels import triton_backend as backend
    from megatron_kl.ops.kernels.contract import Targets, Upstream

    logits = torch.randn(1, rows, width, dtype=torch.bfloat16, device=device)
    out = torch.empty_like(logits)
    ones = logits.new_ones(rows, dtype=torch.float32)
    targets = Targets(labels=ones.long(), vocab_size=width, ref_logprobs=-ones, estimator="k3", entropy=True)
    upstream = Upstream(logprobs=ones, entropy=ones, kl=ones)

    def forward() -> torch.Tensor:
        return backend.shard_stats(targets, logits=logits, ref_logits=None)

    saved = backend.merge(targets, stats=forward()[None]).saved

    def backward() -> None:
        backend.shard_grad(targets, out=out, logits=logits, ref_logits=None, saved=saved, upstream=upstream)

    def median_ms(kernel: Callable[[], object]) -> float:
        kernel()  # compiles it
        return statistics.median(milliseconds(kernel) for _ in range(8))

    for warps, thread_bytes in itertools.product((4, 8, 16), (32, 64, 128)):
        backend.STATS_TILING = backend.GRAD_TILING = backend.Tiling(warps=warps, thread_bytes=thread_bytes)
        times = f"{median_ms(forward):.3f} | {median_ms(backward):.3f}"
        print(f"| {rows} x {width} | {warps} | {thread_bytes} | {times} |", flush=True)


def sweep(*, rehearse: bool) -> None:
    """Each kernel's time for each tiling."""
    from megatron_kl.app import job

    print("| Rows x columns | Warps | Bytes per thread | Forward ms | Backward ms |\n|-|-|-|-|-|")
    with job.process_group(timeout=60):
        if rehearse:
            sweep_shape(rows=2, width=64, device="cpu")
        else:
            sweep_shape(rows=8192, width=131072, device="cuda")
            sweep_shape(rows=4096, width=18992, device="cuda")


def benchmarks(folder: Path, *, rehearse: bool) -> None:
    from megatron_kl.app import bench, job
    from megatron_kl.app.options import BenchOptions

    if rehearse:
        bench.machine.buffer_bytes = lambda device: 1 << 16  # or the copies take most of the time
    with job.process_group(timeout=600):
        for name, options in BENCHMARKS.items():
            if rehearse:
                options = {**options, **TINY}
            bench.main(BenchOptions(**options, output=str(folder / name)))


class Stage(NamedTuple):
    title: str
    seconds: int
    python_arguments: list[str]


def stages(folder: Path, *, rehearse: bool) -> list[Stage]:
    myself = [__file__, "--output", str(folder)]
    tests = ["-m", "pytest", "-q", "--tb=short"]
    training = ["-m", "megatron_kl", "train", "--config", "examples/quickstart.yaml", "--tp=1", "--pp=1"]
    training += ["--kl-penalty-step-lag=20", "--overwrite", "--output", str(folder / "run")]
    if rehearse:
        myself.append("--rehearse")
        tests.append("tests/test_gpu.py")
        training.append("--steps=2")
    else:
        tests += ["-m", "gpu", "-k", f"not ({' or '.join(SLOW_TESTS)})"]
        training.append("--steps=100")
    return [
        Stage("Tests", seconds=150, python_arguments=tests),
        Stage("Benchmarks", seconds=200, python_arguments=[*myself, "--stage", "benchmarks"]),
        Stage("Training", seconds=50, python_arguments=training),
        Stage("Tiling", seconds=65, python_arguments=[*myself, "--stage", "sweep"]),
    ]


def without_progress_bars(output: str) -> str:
    kept = []
    for line in output.splitlines():
        unfinished_bar = "step/s" in line and "100%" not in line
        if not unfinished_bar:
            kept.append(line)
    return "\n".join(kept)


def run_python(arguments: list[str], seconds: float) -> tuple[bool, str]:
    """Whether it succeeded in time, and its output."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
    with subprocess.Popen([sys.executable, *arguments], cwd=ROOT, **options) as process:
        try:
            output = process.communicate(timeout=seconds)[0]
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            output = f"{process.communicate()[0]}\nStopped after {seconds:.0f} s."
    return process.returncode == 0, without_progress_bars(output)


def check(folder: Path, *, rehearse: bool) -> None:
    deadline = time.monotonic() + (REHEARSAL_BUDGET if rehearse else BUDGET)
    os.environ.update(HF_HUB_OFFLINE="1", PYTHONUNBUFFERED="1")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    if rehearse:
        os.environ.update(CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1", MEGATRON_KL_REHEARSE="1")
    else:
        has_gpu, _ = run_python(["-c", "import torch; assert torch.cuda.is_available()"], seconds=60)
        if not has_gpu:
            sys.exit("torch finds no GPU. Pass --rehearse to try the command on a CPU.")
    folder.mkdir(parents=True, exist_ok=True)
    for name in BENCHMARKS:
        (folder / f"{name}.json").unlink(missing_ok=True)

    failed = []
    plan = stages(folder, rehearse=rehearse)
    with (folder / "results.md").open("w", buffering=1) as file:
        print("# A rehearsal on a CPU: no number here is a result" if rehearse else "# GPU results", file=file)
        for index, stage in enumerate(plan):
            # A stage may use what the earlier ones left over.
            reserved = sum(later.seconds for later in plan[index + 1 :])
            passed, output = run_python(stage.python_arguments, seconds=deadline - time.monotonic() - reserved)
            if not passed:
                failed.append(stage.title)
            print(f"\n## {stage.title}: {'ran' if passed else 'FAILED'}\n\n```\n{output}\n```", file=file)
        print(f"\n## Targets\n\n{targets_table(folder, rehearse=rehearse)}", file=file)
    print((folder / "results.md").read_text())
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, default=Path("gpu-results"))
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--stage", choices=["benchmarks", "sweep"], help=argparse.SUPPRESS)
    args = parser.parse_args()
    folder = args.output.resolve()
    if args.stage == "benchmarks":
        benchmarks(folder, rehearse=args.rehearse)
    elif args.stage == "sweep":
        sweep(rehearse=args.rehearse)
    else:
        check(folder, rehearse=args.rehearse)


if __name__ == "__main__":
    main()
