"""Everything that only a GPU can tell, in one command that needs no network and stops within 8 minutes.

    python tools/gpu_check.py [--output gpu-results]

It runs the GPU tests, every GPU benchmark with its targets, a sweep of the kernels' tiling and a short training run,
and writes OUTPUT/results.md beside each benchmark's JSON. With --rehearse it does the same on a CPU at tiny sizes,
in Triton's interpreter: that shows that the command works, and its numbers mean nothing.
"""

import argparse
import itertools
import json
import os
import signal
import statistics
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
BUDGET = 465
# Options of `megatron-kl bench`, most important first.
BENCHMARKS = {
    "logits": {"tokens": 8192, "vocab": 131072, "passes": "both"},
    "shard": {"tokens": 4096, "vocab": 18992, "cuda_graph": True, "only": "^$", "rounds": 20},
    "hidden": {"op": "hidden", "tokens": 16384, "vocab": 151936, "hidden": 4096, "only": "verl fused|GEMM|Cut"},
    "hidden-masked": {"op": "hidden", "tokens": 16384, "vocab": 151936, "hidden": 4096, "masked": 0.5, "only": "GEMM"},
    "logits-1024": {"tokens": 1024, "vocab": 151936, "dtypes": "bf16,fp32", "only": "Megatron CE"},
}
TINY = {"tokens": 4, "vocab": 64, "hidden": 16, "rounds": 1, "cuda_graph": False, "passes": "train", "dtypes": "fp32"}
WITH_TP = ("Megatron", "verl logprob", "Liger vocab", "Transformer Engine")


def targets(folder: Path) -> list[tuple[str, float | None, str, float]]:
    """(what, its value if it was measured, >= or <=, the bound)."""
    tables = {
        name: json.loads(path.read_text())["tables"][0]["rows"]
        for name in BENCHMARKS
        if (path := folder / f"{name}.json").exists()
    }

    def get(table: str, name: str, field: str = "median_ms") -> float | None:
        return next((row[field] for row in tables.get(table, []) if row["name"] == name), None)

    def ratio(top: float | None, bottom: float | None) -> float | None:
        return top / bottom if top and bottom else None

    def fastest(with_tp: bool) -> float | None:
        peers = [row for row in tables.get("logits", []) if not row["name"].startswith("megatron-kl")]
        return min((row["median_ms"] for row in peers if row["name"].startswith(WITH_TP) == with_tp), default=None)

    ours, head, verl = (
        get("logits", "megatron-kl, in place"),
        get("hidden", "megatron-kl"),
        get("hidden", "verl fused head"),
    )
    gemms = "bare GEMMs, all rows"  # the yardstick that both runs of the head share
    whole, masked = (
        ratio(head, get("hidden", gemms)),
        ratio(get("hidden-masked", "megatron-kl"), get("hidden-masked", gemms)),
    )
    return [
        ("score_logits: share of copy bandwidth", get("logits", "megatron-kl, in place", "bandwidth_share"), ">=", 0.9),
        ("Liger's vocab-parallel CE / ours", ratio(get("logits", "Liger vocab-parallel CE"), ours), ">=", 3),
        ("Megatron's fused CE / ours", ratio(get("logits", "Megatron fused CE"), ours), ">=", 7),
        ("the fastest peer with TP / ours", ratio(fastest(True), ours), ">=", 1),
        ("ours / the fastest peer without TP", ratio(ours, fastest(False)), "<=", 1.05),
        (
            "tp=8 shard as a graph: share of copy bandwidth",
            get("shard", "megatron-kl, CUDA graph", "bandwidth_share"),
            ">=",
            0.75,
        ),
        ("tp=8 shard: launches", get("shard", "megatron-kl, in place", "launches"), "<=", 4),
        ("score_hidden / three bare GEMMs", whole, "<=", 1.1),
        ("verl's fused head / score_hidden", ratio(verl, head), ">=", 1.2),
        ("half masked / none masked", ratio(masked, whole), "<=", 0.55),
        ("recompute / verl's fused head", ratio(get("hidden", "megatron-kl, recompute"), verl), "<=", 1.1),
    ]


def sweep(rehearse: bool) -> None:
    """Each kernel's time for each tiling."""
    import torch

    from megatron_kl.app import job
    from megatron_kl.app.bench.meters import milliseconds
    from megatron_kl.ops.kernels import triton_backend as backend
    from megatron_kl.ops.kernels.contract import Targets

    print("| Rows x columns | Warps | Bytes per thread | Forward ms | Backward ms |\n|-|-|-|-|-|")
    with job.process_group(60):
        for rows, width in [(2, 64)] if rehearse else [(8192, 131072), (4096, 18992)]:
            logits = torch.randn(1, rows, width, dtype=torch.bfloat16, device="cpu" if rehearse else "cuda")
            out, ones = torch.empty_like(logits), logits.new_ones(rows, dtype=torch.float32)
            asked = Targets(ones.long(), None, None, 1.0, 0, width, "k3", True, "triton")
            saved = backend.merge(asked, backend.shard_stats(asked, logits, None)[None], ones, None)[-1]
            kernels = [
                (backend.shard_stats, (asked, logits, None)),
                (backend.shard_grad, (asked, out, logits, None, saved, ones, ones, ones)),
            ]
            for tiling in itertools.product((4, 8, 16), (32, 64, 128)):
                backend.STATS_TILING = backend.GRAD_TILING = backend.Tiling(*tiling)
                times = [statistics.median([milliseconds(lambda: f(*a)) for _ in range(9)][1:]) for f, a in kernels]  # noqa: B023
                print(f"| {rows} x {width} | {tiling[0]} | {tiling[1]} | {times[0]:.3f} | {times[1]:.3f} |", flush=True)


def benchmarks(folder: Path, rehearse: bool) -> None:
    from megatron_kl.app import bench, job
    from megatron_kl.app.options import BenchOptions

    with job.process_group(600):
        for name, options in BENCHMARKS.items():
            tiny = {**TINY, "only": "Liger|Megatron CE|GEMM"} if rehearse else {}
            bench.main(BenchOptions(**{**options, **tiny}, output=str(folder / name)))


def stages(folder: Path, rehearse: bool) -> list[tuple[str, int, list[str]]]:
    """(title, seconds, arguments of Python)."""
    me = [__file__, "--output", str(folder), *["--rehearse"] * rehearse, "--stage"]
    tests = (
        ["tests/test_gpu.py"]
        if rehearse
        else ["-m", "gpu", "-k", "not (against_float64 or compile or parallel or tp_1 or drop_in or rank)"]
    )
    training = [
        "--config",
        "examples/quickstart.yaml",
        "--tp=1",
        "--pp=1",
        f"--steps={2 if rehearse else 100}",
        "--overwrite",
    ]
    return [
        ("Tests", 150, ["-m", "pytest", "-q", "--tb=short", *tests]),
        ("Benchmarks", 200, [*me, "benchmarks"]),
        (
            "Training",
            50,
            ["-m", "megatron_kl", "train", *training, "--kl-penalty-step-lag=20", "--output", str(folder / "run")],
        ),
        ("Tiling", 65, [*me, "sweep"]),
    ]


def run_stage(arguments: list[str], seconds: float) -> tuple[bool, str]:
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
    with subprocess.Popen([sys.executable, *arguments], cwd=ROOT, **options) as process:
        try:
            output = process.communicate(timeout=seconds)[0]
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            output = f"{process.communicate()[0]}\nStopped after {seconds:.0f} s."
    return process.returncode == 0, "\n".join(
        line for line in output.splitlines() if "step/s" not in line or "100%" in line
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, default=Path("gpu-results"))
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--stage", choices=["benchmarks", "sweep"], help=argparse.SUPPRESS)
    args = parser.parse_args()
    folder, deadline = args.output.resolve(), time.monotonic() + BUDGET
    if args.stage:
        return benchmarks(folder, args.rehearse) if args.stage == "benchmarks" else sweep(args.rehearse)
    os.environ.update(HF_HUB_OFFLINE="1", PYTHONUNBUFFERED="1")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    if args.rehearse:
        os.environ.update(CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1", MEGATRON_KL_REHEARSE="1")
    elif not run_stage(["-c", "import torch; assert torch.cuda.is_available()"], 60)[0]:
        sys.exit("torch finds no GPU. Pass --rehearse to try the command on a CPU.")
    folder.mkdir(parents=True, exist_ok=True)
    for name in BENCHMARKS:
        (folder / f"{name}.json").unlink(missing_ok=True)

    failed, plan = [], stages(folder, args.rehearse)
    with (folder / "results.md").open("w", buffering=1) as file:
        print("# A rehearsal on a CPU: no number here is a result" if args.rehearse else "# GPU results", file=file)
        for index, (title, _, arguments) in enumerate(plan):
            # A stage may use what the earlier ones left over.
            passed, output = run_stage(
                arguments, deadline - time.monotonic() - sum(later[1] for later in plan[index + 1 :])
            )
            failed += [title] * (not passed)
            print(f"\n## {title}: {'ran' if passed else 'FAILED'}\n\n```\n{output}\n```", file=file)
        print("\n## Targets\n\n| Target | Measured | Wanted | Met |\n|-|-|-|-|", file=file)
        for what, value, sign, bound in targets(folder):
            met = value is not None and (value >= bound if sign == ">=" else value <= bound)
            cells = "not measured", "" if value is None or args.rehearse else "yes" if met else "NO"
            print(f"| {what} | {f'{value:.3g}' if cells[1] else cells[0]} | {sign} {bound} | {cells[1]} |", file=file)
    print((folder / "results.md").read_text())
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
