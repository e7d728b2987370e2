"""The GPU command: its rehearsal, and how it goes on after trouble, with a script in its workers' place."""

import importlib
import json
import sys

import pytest

from megatron_kl.app.bench.accuracy import ERRORS
from tests.support.ranks import ROOT, run

COMMAND = [sys.executable, ROOT / "tools" / "gpu_check.py"]
BF16_ERROR = 0.05
NEED_A_REAL_GPU = ("Liger's", "Transformer Engine's", "verl's fused head", "launches")
WORKER = """
import json, os, signal, sys, time
from pathlib import Path
sys.path.insert(0, sys.argv[1])
from gpu_run.supervisor import announce_done, announce_peer

page, barred, *names = sys.argv[2:]
for name in names:
    if name == "peers":
        for peer, trouble in {"crasher": lambda: os.kill(os.getpid(), signal.SIGKILL), "sleeper": signal.pause}.items():
            if peer not in json.loads(barred):
                announce_peer(peer)
                trouble()
        print("barred", barred)
    elif name == "broken":
        raise KeyError("the cause")
    elif name == "stuck":
        signal.pause()
    elif name == "reader":
        while "result of first" not in Path(page).read_text():
            time.sleep(0.05)
    print(f"result of {name} in process {os.getpid()}", end="")
    announce_done()
"""


@pytest.fixture
def gpu_run(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tools")
    for module in ("page", "plan", "supervisor"):
        importlib.import_module(f"gpu_run.{module}")
    return importlib.import_module("gpu_run")


def supervise(gpu_run, folder, jobs, *, seconds=120, peer_seconds=120):
    path = folder / "results.md"
    page = gpu_run.page.Page(path, [job.name for job in jobs], setting="", rehearse=False)
    worker = [sys.executable, "-u", "-c", WORKER, str(ROOT / "tools"), str(path)]
    gpu_run.supervisor.Supervisor(jobs, page, worker=worker, seconds=seconds, peer_seconds=peer_seconds).run()
    return page.states, path.read_text()


@pytest.mark.slow
def test_the_rehearsal_gives_every_result(gpu_run, tmp_path):
    run([*COMMAND, "--rehearse", "--output", tmp_path], timeout=900)
    page = (tmp_path / "results.md").read_text()
    assert all(f"| {name} | ran |" in page for name in gpu_run.plan.BY_NAME)
    assert '"seconds/step"' in page
    for name in (job.name for job in gpu_run.plan.JOBS if job.bench and job.name != "step"):
        for table in json.loads((tmp_path / f"{name}.json").read_text())["tables"]:
            for row in table["rows"]:
                assert all((row[error] or 0) < BF16_ERROR for error in ERRORS), (name, row)
    targets = gpu_run.targets.all_targets(tmp_path)
    unmeasured = [target.what for target in targets if target.value is None]
    assert all(any(part in what for part in NEED_A_REAL_GPU) for what in unmeasured), unmeasured


def test_a_crash_or_a_hang_costs_only_its_own_result(gpu_run, tmp_path):
    job = gpu_run.plan.Job
    jobs = [job("first"), job("reader"), job("peers"), job("broken"), job("stuck", seconds=0.1), job("last")]
    states, text = supervise(gpu_run, tmp_path, jobs, peer_seconds=1)
    assert list(states.values()) == ["ran", "ran", "ran", "failed", "ran out of time", "ran"]
    assert [text.count(f"result of {name}") for name in states] == [1, 1, 1, 0, 0, 1]
    assert "KeyError: 'the cause'" in text
    assert "ended by SIGKILL" in text
    barred = json.loads(text.split("barred ")[1].splitlines()[0])
    assert list(barred) == ["crasher", "sleeper"]
    assert "ran out of time in the job peers" in barred["sleeper"]


def test_only_a_job_that_needs_it_gets_its_own_process(gpu_run, tmp_path):
    job = gpu_run.plan.Job
    _, text = supervise(gpu_run, tmp_path, [job("a"), job("b"), job("c", alone=True), job("d")])
    a, b, c, d = (line.split()[-1] for line in text.splitlines() if line.startswith("result of"))
    assert a == b != c != d


def test_the_deadline_leaves_the_later_jobs_unrun(gpu_run, tmp_path):
    states, text = supervise(gpu_run, tmp_path, [gpu_run.plan.Job("stuck"), gpu_run.plan.Job("last")], seconds=0.5)
    assert states == {"stuck": "ran out of time", "last": "not run"}
    assert "| last | not run |" in text


def test_a_file_of_the_users_is_not_replaced(tmp_path):
    for name in ("results.md", "shard.json"):
        (tmp_path / name).write_text("mine")
        done = run([*COMMAND, "--rehearse", "--output", tmp_path], check=False)
        assert (done.returncode, (tmp_path / name).read_text()) == (1, "mine")
        assert f"{name} is in the way" in done.stdout
        (tmp_path / name).unlink()


@pytest.mark.parametrize(("word", "message"), [("logit", "there is no job logit"), ("--patience=0", "above 0")])
def test_bad_arguments(word, message):
    assert message in run([*COMMAND, word], check=False).stdout
