"""Try a user's contender in a process of its own, since a segfault or a bad address on a GPU ends a whole process."""

import faulthandler
import itertools
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

import torch

import megatron_kl
from megatron_kl.app import job
from megatron_kl.app.bench import measure, users
from megatron_kl.app.bench.problem import Problem
from megatron_kl.distributed import groups

_SECONDS = 300  # for the start, and then for each run
_numbers = itertools.count()


def failure(spec: str, problem: Problem) -> str | None:
    """Return why the contender can't run the problem, if it can't. This is a collective."""
    torch.cuda.empty_cache()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "task").write_bytes(pickle.dumps((spec, problem.options, problem.case)))
        reasons = groups.gather_objects(_run_process(folder), problem.group)
    if len(set(reasons)) == 1:
        return reasons[0]
    return "; ".join(f"on rank {rank} {reason}" for rank, reason in enumerate(reasons) if reason)


def _environment() -> dict[str, str]:
    """The ranks' trials make a job of their own, under other keys in this job's store."""
    attempt = f"{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}-trial-{next(_numbers)}"
    paths = [os.environ.get("PYTHONPATH"), str(Path(megatron_kl.__file__).parents[1])]
    return {
        **os.environ,
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "TORCHELASTIC_RESTART_COUNT": attempt,
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
    }


def _run_process(folder: Path) -> str | None:
    command = [sys.executable, "-P", "-c", f"from {__name__} import main; main()", str(folder)]
    status = subprocess.run(command, env=_environment()).returncode
    if status == -signal.SIGALRM:
        return f"a run didn't finish within {_SECONDS} s"
    if (folder / "outcome").exists():
        return (folder / "outcome").read_text() or None
    return f"it ended its process: {signal.strsignal(-status) if status < 0 else f'exit status {status}'}"


def main() -> None:
    """Be the trial's process. Its outcome is empty if all went well."""
    faulthandler.enable()
    signal.alarm(_SECONDS)
    folder = Path(sys.argv[1])
    spec, options, case = pickle.loads((folder / "task").read_bytes())
    outcome = ""
    try:
        with job.process_group(timeout=_SECONDS):
            problem = Problem(options, case)
            contender = users.contender(spec, users.load([spec])[spec], problem)
            for seed in range(options.rounds + 1):  # all the inputs that it will be checked and timed on
                signal.alarm(_SECONDS)
                problem.refill(seed=seed)
                measure.prepared(problem, contender, contender.build(problem))()
                if problem.device.type == "cuda":
                    torch.cuda.synchronize()
    except Exception as error:
        traceback.print_exc()
        outcome = measure.reason(error)
    (folder / "outcome").write_text(outcome, errors="backslashreplace")
    sys.stdout.flush()
    os._exit(0)  # an orderly exit could wait for ever on a collective
