"""Everything that only a GPU can tell, in one command that needs no installation and no network, within 8 minutes.

    python tools/gpu_check.py [--output gpu-results] [JOB ...]

It runs the benchmarks with their targets, the GPU tests, a short training run and a sweep of the kernels' tiling, and
keeps OUTPUT/results.md current beside each benchmark's JSON. With --rehearse it does the same on a simulated device at
tiny sizes: that shows that the command works, and its numbers mean nothing. See docs/internals/gpu.md.
"""

import argparse
import importlib.metadata
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

TOOLS = Path(__file__).resolve().parent
SOURCES = [str(TOOLS.parent), str(TOOLS)]
sys.path[:0] = SOURCES

from gpu_run import plan, rehearsal
from gpu_run.page import RAN, Page, is_page
from gpu_run.supervisor import Supervisor
from megatron_kl.app import files

# What a shell may still hold from a job of several ranks, or from a run on the CPU.
STALE = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "TRITON_INTERPRET")


def prepare_environment(*, rehearse: bool) -> None:
    os.chdir(TOOLS.parent)
    for name in STALE:
        os.environ.pop(name, None)
    os.environ.update(HF_HUB_OFFLINE="1", PYTHONUNBUFFERED="1", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*SOURCES, os.environ.get("PYTHONPATH")]))
    if rehearse:
        os.environ.update(rehearsal.ENVIRONMENT)


def gpu_name() -> str:
    """Asked in another process, so that this one holds no memory on the GPU."""
    code = "import torch; print(torch.cuda.get_device_name())"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2]
        raise ValueError(f"torch finds no GPU ({cause}). Pass --rehearse to try the command on a CPU.")
    return done.stdout.strip()


def versions() -> str:
    found = []
    for name in (*plan.NEEDED, *plan.PEERS):
        installed = next(iter(importlib.metadata.distributions(name=name)), None)
        found.append(f"{name} {installed.version if installed else 'is not installed'}")
    return ", ".join(found)


def clear(folder: Path) -> None:
    """An earlier run's results would pass for this one's."""
    files.check_output(folder / "results.md", is_ours=is_page)
    paths = [folder / f"{job.name}.json" for job in plan.JOBS if job.bench]
    for path in paths:
        files.check_output(path, is_ours=lambda path: files.has_keys(path, "options", "machine", "tables"))
    for path in paths:
        path.unlink(missing_ok=True)


def check(names: list[str], folder: Path, *, patience: float, rehearse: bool) -> dict[str, str]:
    """What became of each job."""
    prepare_environment(rehearse=rehearse)
    device = "A simulated device" if rehearse else gpu_name()
    clear(folder)
    page = Page(folder / "results.md", names, setting=f"{device}, with {versions()}.", rehearse=rehearse)
    with tempfile.TemporaryDirectory() as scratch:
        python = str(rehearsal.bare_python(Path(scratch))) if rehearse else sys.executable
        worker = [python, "-m", "gpu_run.worker", *(["--rehearse"] if rehearse else []), str(folder)]
        supervisor = Supervisor(
            [job._replace(seconds=patience * job.seconds) for job in plan.JOBS if job.name in names],
            page,
            worker=worker,
            seconds=patience * plan.SECONDS,
            peer_seconds=patience * plan.PEER_SECONDS,
        )
        supervisor.run()
    print(f"\n{page.summary()}")
    return page.states


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"only these of {', '.join(plan.BY_NAME)}")
    parser.add_argument("--output", type=Path, default=Path("gpu-results"), help="the folder of the results")
    parser.add_argument("--patience", type=float, help="multiply every time limit by this")
    parser.add_argument("--rehearse", action="store_true", help="run on a CPU, which simulates the device")
    args = parser.parse_args()
    if unknown := [name for name in args.jobs if name not in plan.BY_NAME]:
        parser.error(f"there is no job {unknown[0]}. The jobs are {', '.join(plan.BY_NAME)}.")
    if args.patience is None:
        args.patience = rehearsal.PATIENCE if args.rehearse else 1
    if not args.patience > 0:
        parser.error(f"--patience must be above 0, got {args.patience}")
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)  # so that the worker is ended too

    names = [name for name in plan.BY_NAME if name in args.jobs or not args.jobs]
    try:
        states = check(names, args.output.expanduser().resolve(), patience=args.patience, rehearse=args.rehearse)
    except (ValueError, OSError) as error:
        sys.exit(f"gpu_check: error: {error}")
    except KeyboardInterrupt:
        sys.exit(f"gpu_check: stopped. The results so far are in {args.output}.")
    if missed := [f"{name} ({state})" for name, state in states.items() if state != RAN]:
        sys.exit(f"Without a whole result: {', '.join(missed)}")


if __name__ == "__main__":
    main()
