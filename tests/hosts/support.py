"""The hosts' tests share these. Checkouts are named by environment variables, and never belong to this repository."""

import contextlib
import importlib.abc
import importlib.machinery
import json
import os
import re
import statistics
import sys
import types
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from megatron_kl import _support

# (vocabulary, hidden size, what lengths are multiplied by). tools/bench_hosts.py asks for the large one.
MEASURING = bool(os.environ.get("MEGATRON_KL_MEASURE"))
VOCAB, HIDDEN, STRETCH = (49152, 64, 16) if MEASURING else (128, 32, 1)
measuring = pytest.mark.skipif(not MEASURING, reason="run by tools/bench_hosts.py")
ON_A_CPU = """--distributed-backend gloo --transformer-impl local --no-rope-fusion --no-persist-layer-norm
    --num-workers 0 --no-gradient-accumulation-fusion --no-masked-softmax-fusion --no-one-logger""".split()  # noqa: SIM905
TINY_GPT = f"""--num-layers 2 --hidden-size {HIDDEN} --num-attention-heads 4 --seq-length {32 * STRETCH}
    --max-position-embeddings {32 * STRETCH} --position-embedding-type rope --hidden-dropout 0 --attention-dropout 0
    --tokenizer-type NullTokenizer --vocab-size {VOCAB - 1} --make-vocab-size-divisible-by 32 --lr 1e-2
    --lr-decay-style constant --log-interval 1 --eval-iters 0 --eval-interval 1000 --init-method-std 0.1
    --micro-batch-size 1 --global-batch-size 4""".split()


def checkouts(variable):
    """Return a parameter for each folder in `variable`, or one that is skipped by name."""
    found = [
        pytest.param(Path(name), id=Path(name).name) for name in os.environ.get(variable, "").split(os.pathsep) if name
    ]
    return found or [pytest.param(None, marks=pytest.mark.skip(reason=f"{variable} names no checkout"))]


def environment(*trees):
    """Return the variables for importing from `trees`. Megatron builds its dataset helper with the path's python3."""
    return {
        # Ours first, because a checkout has a package `tests` too.
        "PYTHONPATH": os.pathsep.join([os.environ["PYTHONPATH"], *map(str, trees)]),
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), f"{sys.base_prefix}/bin", os.environ["PATH"]]),
        "CUDA_DEVICE_MAX_CONNECTIONS": "1",
    }


def pretend_installed(*packages):
    """Let a host import these, where they are missing. Every name in them is a mock."""

    class Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
        def find_spec(self, name, *_):
            return (
                importlib.machinery.ModuleSpec(name, self, is_package=True) if name.split(".")[0] in packages else None
            )

        def exec_module(self, module):
            module.__getattr__ = lambda name: getattr(types, name) if name.startswith("__") else mock.MagicMock()

    sys.meta_path.append(Finder())


def act_as_a_gpu_worker():
    """Answer what the actors of slime and miles ask about a GPU's memory, on a rank that has joined its job already."""
    for name in ("memory_allocated", "memory_reserved", "empty_cache"):
        setattr(torch.cuda, name, lambda *_, **__: 0)
    torch.cuda.mem_get_info = lambda *_: (2**40, 2**40)
    torch._C._host_emptyCache = lambda: None
    dist.init_process_group = lambda *_, **__: None
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"


@contextlib.contextmanager
def no_warning_of_ours():
    """Fail on a warning of ours, such as that the host's head runs. A missing compiler is no fault."""
    _support._warned.clear()
    yield
    unexpected = [message for message in _support._warned if "slower back end" not in message]
    assert not unexpected, unexpected


def logged(output):
    """Return Megatron's iteration lines, as dictionaries of numbers."""
    lines = [line for line in output.splitlines() if re.search(r"iteration +\d+/", line)]
    return [
        {name.strip(): float(value) for name, value in re.findall(r"\|([^:|]+): *([-+.\dE]+) (?=\|)", line)}
        for line in lines
    ]


def column(rows, name):
    return [row.get(name, 0.0) for row in rows]  # Megatron leaves out what isn't above 0


def with_and_without(adapter, work):
    """Return the variants of `work` for `measure`. An adapter without hooks only passes each call on."""

    def stock():
        with _support.patched(adapter, hooks=None):
            work()

    return {"stock": stock, "adapter": work}


def measure(host, variants):
    """Print the time and peak memory of each of `variants`, which are functions that every rank calls."""
    from megatron_kl.app.bench import meters

    peaks = {name: (work(), meters.peak_bytes(work))[1] for name, work in variants.items()}
    rounds = [{name: meters.milliseconds(work) for name, work in variants.items()} for _ in range(3)]
    for name in variants:
        row = {
            "host": host,
            "variant": name,
            "ms": statistics.median(times[name] for times in rounds),
            "bytes": peaks[name],
        }
        if dist.get_rank() == 0:
            with open(os.environ["MEGATRON_KL_MEASURE"], "a") as file:
                print(json.dumps(row), file=file)
