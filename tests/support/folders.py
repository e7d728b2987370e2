"""Small runs in this rank's own process, and what they leave in their folders."""

import contextlib
import io
import os
import resource
import shutil
import signal

import pytest
import safetensors.torch
import torch
import torch.distributed as dist

from megatron_kl.app import cli
from tests.support.commands import execute
from tests.support.models import read_jsonl
from tests.support.ranks import ROOT

FORMAT_1 = ROOT / "tests" / "fixtures" / "format_1"
SMALL = {"model": FORMAT_1 / "model", "rollouts": FORMAT_1 / "rollouts.jsonl", "batch_size": 4, "lr": 1e-2, "steps": 1}


def small_run(output, **changes):
    """Its warnings, as one text."""
    return "\n".join(execute("train", output=output, **{**SMALL, **changes}))


def refused(function, *args, **keywords):
    with pytest.raises((ValueError, OSError)) as caught:
        function(*args, **keywords)
    assert cli._is_users(caught.value), "this would show a traceback"
    return str(caught.value)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def steps_in(path):
    return [row["step"] for row in read_jsonl(path)]


def flip_a_bit(path, place):
    data = bytearray(path.read_bytes())
    data[place] ^= 1
    path.write_bytes(data)


def with_last_value_changed(source, destination, name):
    weights = safetensors.torch.load_file(source / "model.safetensors")
    last = weights[name].view(-1)[-1:]
    last.copy_(torch.nextafter(last, last + 1))
    shutil.copytree(source, destination, dirs_exist_ok=True)
    safetensors.torch.save_file(weights, destination / "model.safetensors")
    return destination


@contextlib.contextmanager
def room_for(size):
    """A write that takes a file past `size` bytes fails, as on a full disk. For a job of one rank."""
    # The launch's store and the captured output are files too, so the job gets both in memory.
    dist.destroy_process_group()
    del os.environ["RANK"]
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
