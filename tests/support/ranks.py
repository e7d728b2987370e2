"""Run a function on several real ranks, joined by gloo over the loopback interface."""

import contextlib
import datetime
import importlib.metadata
import multiprocessing
import multiprocessing.connection
import os
import pickle
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

import torch.distributed as dist

OLD_MEGATRON = importlib.metadata.version("megatron-core").startswith("0.16")
ROOT = Path(__file__).parents[2]
_PATHS = [str(ROOT), str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, _PATHS))
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.support.preload"])


def _rank_main(folder, rank, size, timeout, payload):
    os.setsid()
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    try:
        limit = datetime.timedelta(seconds=timeout)
        dist.init_process_group("gloo", f"file://{folder}/store", limit, size, rank)
        function, args, kwargs = pickle.loads(payload)
        (folder / f"{rank}.result").write_bytes(pickle.dumps(function(*args, **kwargs)))
        if dist.is_initialized():
            dist.barrier()
    except BaseException:
        (folder / f"{rank}.error").write_text(traceback.format_exc())
        os._exit(1)
    sys.stdout.flush()
    os._exit(0)


def _end(pid):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)


def on_ranks(size, function, /, *args, timeout=150, cpu_mode=True, **kwargs):
    """Each rank's result. Fails with the first rank's traceback, or when the time is up."""
    context = _CONTEXT if cpu_mode else multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as name:
        folder, payload = Path(name), pickle.dumps((function, args, kwargs))
        ranks = [context.Process(target=_rank_main, args=(folder, r, size, timeout, payload)) for r in range(size)]
        for process in ranks:
            process.start()
        deadline = time.monotonic() + timeout
        try:
            while (alive := [p.sentinel for p in ranks if p.exitcode is None]) and not any(p.exitcode for p in ranks):
                assert multiprocessing.connection.wait(alive, deadline - time.monotonic()), f"hung for {timeout} s"
        finally:
            for process in ranks:
                _end(process.pid)
                process.join()
        errors = sorted(folder.glob("*.error"), key=lambda path: path.stat().st_mtime_ns)
        assert not errors, f"rank {errors[0].stem}:\n{errors[0].read_text()[-2500:]}"
        assert not any(codes := [process.exitcode for process in ranks]), f"the ranks ended with {codes}"
        return [pickle.loads((folder / f"{rank}.result").read_bytes()) for rank in range(size)]


def free_port():
    # Below Linux's ephemeral range, where another job's socket could get the port before torchrun binds it.
    for port in random.SystemRandom().sample(range(20000, 32768), 100):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise OSError("found no free port")


def torchrun_command(size, *arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", size]
    return list(map(str, [*launcher, "--master-addr", "127.0.0.1", "--master-port", free_port(), *arguments]))


def run(command, *, timeout=240, check=True, env=None, cwd=ROOT):
    """A finished process, with its standard error in its `stdout`."""
    environment = {name: value for name, value in {**os.environ, **(env or {})}.items() if value is not None}
    # A file and not a pipe, which an orphan of a killed rank could hold open.
    with tempfile.TemporaryFile("w+") as log:
        options = {"stdout": log, "stderr": log, "env": environment, "cwd": cwd, "start_new_session": True}
        process = subprocess.Popen(list(map(str, command)), **options)
        try:
            process.wait(timeout)
        finally:
            process.terminate()  # torchrun passes this on to its ranks, which have sessions of their own
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(40)
            _end(process.pid)
        log.seek(0)
        output = log.read()
    assert not check or process.returncode == 0, output[-20000:]
    return subprocess.CompletedProcess(command, process.returncode, output)
