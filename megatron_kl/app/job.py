"""Set up this process's place in a distributed job."""

import contextlib
import datetime
import os
import sys
import warnings
from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist

from megatron_kl import cpu
from megatron_kl.app.options import JobOptions
from megatron_kl.mcore import core
from megatron_kl.rl.dispatch import Dispatch, dispatch

_MICRO_BATCH_SIZE = 8


@contextlib.contextmanager
def process_group(timeout: float) -> Iterator[None]:
    """Join torchrun's job, or be a job of one: on NCCL with a GPU, and on gloo without."""
    if dist.is_initialized():
        yield
        return
    if sys.platform == "linux" and os.environ.get("LOCAL_WORLD_SIZE") == os.environ.get("WORLD_SIZE"):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # one node needs no outside address
    if torch.cuda.is_available():
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")  # Megatron's overlap relies on one launch queue
        local_rank = int(os.environ.get("LOCAL_RANK", 0))
        if int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > torch.cuda.device_count():
            raise ValueError(
                f"this node has {torch.cuda.device_count()} GPU(s), too few for its ranks. Start fewer, or set "
                "CUDA_VISIBLE_DEVICES= to run them on the CPU."
            )
        torch.cuda.set_device(local_rank)
    limit = datetime.timedelta(seconds=timeout)
    store = dist.HashStore()
    rank = 0
    size = 1
    if "RANK" in os.environ:
        store, rank, size = next(dist.rendezvous("env://", timeout=limit))
    # torchrun's store outlives a restart, and still holds the addresses of the ranks that died.
    attempt = dist.PrefixStore(f"attempt-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    dist.init_process_group(
        "nccl" if torch.cuda.is_available() else "gloo", store=attempt, rank=rank, world_size=size, timeout=limit
    )
    yield
    dist.barrier()
    dist.destroy_process_group()


def import_megatron() -> None:
    """Import Megatron, in CPU mode if there is no GPU, and without its warnings about optional packages."""
    cpu.enable()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for module in ("models.gpt", "optimizer", "inference.contexts"):
            core(module)
    warnings.filterwarnings("ignore", module=r"(megatron|torch)\.")


@contextlib.contextmanager
def megatron_job(options: JobOptions) -> Iterator[None]:
    """Inside, Megatron is imported, and so the modules that need it can be."""
    with process_group(options.timeout):
        options.data_parallel_size(dist.get_world_size())
        import_megatron()
        yield


def plan(costs: Sequence[int], options: JobOptions, optimizer_steps: int = 1) -> Dispatch:
    return dispatch(
        costs,
        dp_size=options.data_parallel_size(dist.get_world_size()),
        num_steps=optimizer_steps,
        micro_batch_size=None if options.max_tokens else options.micro_batch_size or _MICRO_BATCH_SIZE,
        max_tokens=options.max_tokens,
        multiple=options.pp if options.vpp > 1 else 1,
    )
