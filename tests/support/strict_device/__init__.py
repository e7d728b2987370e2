"""A simulated GPU that holds real numbers, raises where CUDA or NCCL would, and counts what a GPU would wait for.

"Device" tensors are CPU tensors with a mark on their storage. So the `is_cuda` branches run, with the real Megatron,
gloo in NCCL's place and Triton's interpreter. docs/internals/gpu.md says what that catches and what it can't.
"""

import pickle

import torch.distributed as dist

from megatron_kl import cpu
from tests.support.ranks import on_ranks
from tests.support.strict_device import collectives, kernels, operators, runtime, tensors
from tests.support.strict_device.counts import counting
from tests.support.strict_device.kernels import kernel
from tests.support.strict_device.memory import unchecked

__all__ = ["counting", "enable", "kernel", "on_strict_ranks", "unchecked"]


def enable():
    """For the rest of this process. Megatron may be imported later, or earlier if that was in CPU mode."""
    import torch._dynamo  # noqa: F401  It makes a table of torch's functions, which has to hold the real ones.

    cpu.enable()  # for its random numbers, and for the collectives that gloo lacks
    cpu._active = False
    tensors.install()
    runtime.install()
    collectives.install()
    kernels.install()
    operators.install()


def _run_strictly(world_backend, payload):
    enable()
    collectives.pose_as(dist.group.WORLD, world_backend)
    function, args, kwargs = pickle.loads(payload)  # only now, so that its module finds the device as it is imported
    return function(*args, **kwargs)


def on_strict_ranks(size, function, /, *args, world_backend="nccl", timeout=150, **kwargs):
    """As `on_ranks`, with a device on each rank. "undefined" is the back end of a bare `init_process_group()`."""
    return on_ranks(size, _run_strictly, world_backend, pickle.dumps((function, args, kwargs)), timeout=timeout)
