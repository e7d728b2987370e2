"""Ranks die at the worst moments, and torchrun's own agent restarts them. It forks them, which saves their imports."""

import os
import signal
import sys

import pytest
import torch.distributed as dist
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from megatron_kl.app import cli
from tests.app.train.test_resume import BUILT_IN, KL
from tests.support.commands import arguments, train
from tests.support.models import read_jsonl
from tests.support.ranks import free_port, on_ranks

OPTIONS = {**BUILT_IN, **KL, "pp": 2, "steps": 5, "save_rollouts": True, "timeout": 600}


def _die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def _raise(*_):
    raise KeyError("on the last stage")


def _tear(log, *_):
    log._file.write(b'{"step": 2, "rew')
    _die()


def _faults():
    """For each launch: the rank, the function and its call at which the fault comes, and the fault."""
    from megatron_kl.app import checksums, files
    from megatron_kl.app.run_folder import checkpoint_files, logs
    from megatron_kl.app.train.trainer import Trainer

    return [
        (1, checksums, "_hash_block", lambda path, *_: path.suffix == ".distcp", _die),  # inside the first save
        (0, logs.Log, "append", lambda log, step, _: step == 2 and log._path.name == "metrics.jsonl", _tear),
        (1, Trainer, "_loss", lambda trainer, *_: trainer.kl.steps_done == 3, _raise),
        (0, checkpoint_files.shutil, "rmtree", lambda path: (path / "megatron_kl.json").exists(), _die),  # in pruning
        (0, files, "publish", lambda _, destination: destination.name == "hf", _die),
    ]


def _rank(output, notes):
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # the agent's handler came along with the fork
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    os.dup2(os.open(notes / f"{attempt}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    for rank, owner, name, is_due, fault in _faults()[attempt : attempt + 1]:
        if rank == int(os.environ["RANK"]):
            setattr(owner, name, _faulty(getattr(owner, name), is_due, fault))
    cli.main(arguments("train", **OPTIONS, output=output, save_interval=2, keep_checkpoints=1))


def _faulty(function, is_due, fault):
    def faulty(*args, **keywords):
        if "ignore_errors" not in keywords and is_due(*args):
            print("the fault came", file=sys.stderr, flush=True)
            fault(*args)
        return function(*args, **keywords)

    return faulty


def _agent(output, notes):
    dist.destroy_process_group()
    config = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=2,
        run_id="drill",
        rdzv_backend="static",
        rdzv_endpoint=f"127.0.0.1:{free_port()}",
        rdzv_configs={"rank": 0},
        max_restarts=len(_faults()),
        start_method="fork",
    )
    elastic_launch(config, _rank)(output, notes)


@pytest.mark.slow(both_versions=True)
def test_a_run_that_is_killed_again_and_again_ends_as_an_uninterrupted_one(tmp_path):
    # A rank that waited out its own time limit of 600 s would make the launch fail.
    on_ranks(1, _agent, tmp_path / "run", tmp_path, timeout=280)
    logs = [path.read_text() for path in sorted(tmp_path.glob("*.log"))]
    assert ["the fault came" in log for log in logs] == [True] * 5 + [False]
    assert "KeyError: 'on the last stage'" in logs[2]
    train(2, tmp_path / "whole", **OPTIONS)
    for name in ("metrics.jsonl", "rollouts.jsonl", "hf/model.safetensors"):
        assert (tmp_path / "run" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes(), name
    assert len(read_jsonl(tmp_path / "run" / "rollouts.jsonl")) == 5 * 8
    assert not list((tmp_path / "run").rglob("*partial"))
    assert os.listdir(tmp_path / "run" / "checkpoints") == ["step_0000005"]
