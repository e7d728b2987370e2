"""Long drills with real processes under torchrun, on the built-in task. Each exits non-zero if it fails.

python tools/fault_drill.py kill [COUNT]   SIGKILL a rank at random moments, every other time inside a save
python tools/fault_drill.py preempt        SIGTERM the launcher, its group or every process, before and after a save
python tools/fault_drill.py crash          an exception on one pipeline stage ends every rank within a minute
python tools/fault_drill.py nodes          two torchrun agents, with the pipeline crossing them
python tools/fault_drill.py soak [STEPS]   memory, open files and time per step stay flat
"""

import contextlib
import itertools
import os
import random
import signal
import socket
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil

from megatron_kl.app.run_folder.names import PARTIAL

TASK = """--model builtin --prompts builtin --reward count-up --max-new-tokens 4 --batch-size 8 --lr 3e-3 --pp 2
    --kl-coef 0.3 --kl-target 0.02 --kl-penalty-step-lag 4 --timeout 120""".split()  # noqa: SIM905


def free_port() -> int:
    # Below Linux's ephemeral range, where another job's socket could get the port before torchrun binds it.
    for port in random.SystemRandom().sample(range(20000, 32768), 100):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise OSError("found no free port")


@contextlib.contextmanager
def launched(output: Path, *options: object, launcher: tuple[object, ...] = ("--nproc-per-node", 2), port: int = 0):
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--master-addr",
        "127.0.0.1",
        "--master-port",
        port or free_port(),
    ]
    command += [*launcher, "-m", "megatron_kl", "train", *TASK, "--output", output, *options]
    with output.with_suffix(".log").open("a") as log:
        environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
        agent = psutil.Popen(list(map(str, command)), stdout=log, stderr=log, env=environment, start_new_session=True)
    try:
        yield agent
    except AssertionError as error:
        error.add_note(output.with_suffix(".log").read_text()[-3000:])  # the folder is about to be deleted
        raise
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in [*agent.children(recursive=True), agent]:
                process.kill()


def finish(agent: psutil.Popen) -> None:
    assert agent.wait(600) == 0, "the job failed"


def steps_logged(output: Path) -> int:
    return (output / "metrics.jsonl").read_bytes().count(b"\n") if (output / "metrics.jsonl").exists() else 0


def wait_until(condition, agent: psutil.Popen) -> None:
    deadline = time.monotonic() + 180
    while not condition():
        assert agent.poll() is None, "the job ended early"
        assert time.monotonic() < deadline, "the job is stuck"
        time.sleep(0.002)


def assert_as_uninterrupted(output: Path, *options: object) -> None:
    with launched(whole := output.with_name("whole"), *options, "--save-interval", 0) as agent:
        finish(agent)
    for name in ("metrics.jsonl", "hf/model.safetensors"):
        assert (output / name).read_bytes() == (whole / name).read_bytes(), f"{name} differs"
    print(
        f"The weights and all {steps_logged(whole)} lines of metrics are those of an uninterrupted run, byte for byte."
    )


def kill(output: Path, count: int = 20) -> None:
    rng = random.Random(0)
    steps = 8 * count + 8
    partial = output / "checkpoints" / PARTIAL
    inside = 0
    with launched(
        output, "--steps", steps, "--save-interval", 3, launcher=("--nproc-per-node", 2, "--max-restarts", count)
    ) as agent:
        for number in range(count):
            goal = 8 * number + rng.randint(3, 5)
            wait_until(lambda goal=goal: steps_logged(output) >= goal, agent)
            ranks = agent.children()
            if number % 2:
                wait_until(lambda: not partial.exists(), agent)
                wait_until(partial.exists, agent)
            time.sleep(rng.uniform(0, 0.04))
            inside += partial.exists()
            rng.choice(ranks).kill()
            print(f"Killed a rank after step {steps_logged(output)}.", flush=True)
            psutil.wait_procs(ranks, 60)
        finish(agent)
    print(f"{count} kills, {inside} of them inside a save.")
    assert inside or count < 2
    assert_as_uninterrupted(output, "--steps", steps)


def preempt(output: Path) -> None:
    """Each kind of signal comes once to a launch that has saved, and once to one that hasn't."""
    signals = {
        "the launcher": lambda agent, _: agent.terminate(),
        "its process group": lambda agent, _: os.killpg(agent.pid, signal.SIGTERM),
        "every process": lambda agent, others: [process.terminate() for process in [*others, agent]],
    }
    for (target, send), has_saved in itertools.product(signals.items(), (False, True)):
        goal = steps_logged(output) + 5
        interval = ("--save-interval", 3) if has_saved else ()
        with launched(output, "--resume", "--steps", 10**6, *interval) as agent:
            wait_until(lambda goal=goal: steps_logged(output) >= goal, agent)
            others = agent.children(recursive=True)
            start = time.monotonic()
            send(agent, others)
            agent.wait(60)
            assert not psutil.wait_procs(others, 1)[1], "a process was left behind"
            newest = max((output / "checkpoints").glob("step_*")).name
            assert newest == f"step_{steps_logged(output):07d}", "a finished step was lost"
        when = "after a save" if has_saved else "before any save"
        print(f"SIGTERM to {target}, {when}: saved {newest} and ended in {time.monotonic() - start:.1f} s.", flush=True)
    steps = steps_logged(output) + 1
    with launched(output, "--resume", "--steps", steps) as agent:
        finish(agent)
    assert_as_uninterrupted(output, "--steps", steps)


def crash(output: Path) -> None:
    (reward := output.with_name("sabotage.py")).write_text(
        "from megatron_kl.app.model.builtin import count_up\n"
        "from megatron_kl.app.train.trainer import Trainer\n"
        "def fail(*_):\n"
        f"    open({str(output.with_name('failed'))!r}, 'w')\n"
        "    raise KeyError('on the last stage')\n"
        "Trainer._loss = fail\n"
    )
    with launched(output, "--reward", f"{reward}:count_up") as agent:
        wait_until(output.with_name("failed").exists, agent)
        start = time.monotonic()
        ranks = agent.children()
        assert agent.wait(60) != 0
        assert not psutil.wait_procs(ranks, 1)[1]
    assert "on the last stage" in output.with_suffix(".log").read_text()
    print(f"All ranks ended {time.monotonic() - start:.1f} s after the exception.")


def nodes(output: Path) -> None:
    port = free_port()
    options = ("--steps", 10, "--save-interval", 5)
    with contextlib.ExitStack() as stack:
        launchers = [("--nnodes", 2, "--node-rank", rank, "--nproc-per-node", 1) for rank in range(2)]
        for agent in [stack.enter_context(launched(output, *options, launcher=each, port=port)) for each in launchers]:
            finish(agent)
    assert_as_uninterrupted(output, "--steps", 10)


def soak(output: Path, steps: int = 2000) -> None:
    samples = []
    stride = steps // 20
    with launched(output, "--steps", steps + 5, "--save-interval", stride) as agent:
        for mark in range(stride, steps + 1, stride):
            while steps_logged(output) < mark + 2:  # just past a save
                assert agent.poll() is None
                time.sleep(0.02)
            ranks = agent.children()
            samples.append(
                (time.monotonic(), sum(p.memory_info().rss for p in ranks) / 2**20, sum(p.num_fds() for p in ranks))
            )
        finish(agent)
    rows = [(1000 * (b[0] - a[0]) / stride, *b[1:]) for a, b in itertools.pairwise(samples)]
    for name, values, slack in zip(
        ("ms a step", "MiB", "open files"), zip(*rows, strict=True), (1.2, 1.02, 1.0), strict=True
    ):
        early = statistics.median(values[:5])
        late = statistics.median(values[-5:])
        print(f"{name}: {early:.1f} early, {late:.1f} late")
        assert late <= slack * early, f"{name} grew"


if __name__ == "__main__":
    drills = {"kill": kill, "preempt": preempt, "crash": crash, "nodes": nodes, "soak": soak}
    if len(sys.argv) < 2 or sys.argv[1] not in drills:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        drills[sys.argv[1]](Path(folder) / "run", *map(int, sys.argv[2:]))
