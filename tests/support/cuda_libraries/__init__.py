"""Ranks on the strict device, where Megatron finds Transformer Engine or Apex.

This is a simulation: see docs/internals/gpu.md.

Megatron looks for them once, as it is imported. So these ranks are forked from a server of their own.
"""

import atexit
import concurrent.futures
import contextlib
import gc
import multiprocessing
import os
import sys
from pathlib import Path

import torch.distributed as dist

from tests.support import checkpoint_queue, ranks, strict_device
from tests.support.cuda_libraries import extensions

# tools/setup.sh puts the wheel here, where no other test can import it.
TRANSFORMER_ENGINE = Path(sys.prefix) / "transformer-engine"


def _start_server(import_library, folder):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    from transformers import AutoTokenizer  # noqa: F401

    from megatron_kl.app import job
    from tests.support import interpreter

    strict_device.enable()
    interpreter.speed_up()
    import_library(folder)
    job.import_megatron()
    checkpoint_queue.fork_instead()
    import megatron_kl.app.train.loop  # noqa: F401
    import tests.support.commands  # noqa: F401

    ranks._CONTEXT = multiprocessing.get_context("fork")
    gc.freeze()
    atexit.register(os._exit, 0)  # Triton would list its frozen objects as leaks


def _on_nccl(function, /, *args, **kwargs):
    strict_device.collectives.pose_as(dist.group.WORLD, "nccl")
    try:
        return function(*args, **kwargs)
    finally:
        for child in multiprocessing.active_children():  # the checkpoint queue's would hide that this rank has ended
            child.kill()


@contextlib.contextmanager
def _server(import_library, folder):
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as server:
        server.submit(_start_server, import_library, folder).result()

        def on_ranks(size, function, /, *args, **kwargs):
            return server.submit(ranks.on_ranks, size, _on_nccl, function, *args, **kwargs).result()

        yield on_ranks


def transformer_engine_ranks():
    """A context that gives a function like `ranks.on_ranks`."""
    assert TRANSFORMER_ENGINE.is_dir(), f"{TRANSFORMER_ENGINE} is missing: run tools/setup.sh test"
    return _server(extensions.import_transformer_engine, TRANSFORMER_ENGINE)


def apex_ranks(checkout):
    """A context that gives a function like `ranks.on_ranks`."""
    return _server(extensions.import_apex, checkout)
