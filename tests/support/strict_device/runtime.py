"""What `torch.cuda` says and does. Each process has one device, which it calls 0."""

import collections
import contextlib
import types

import torch

from tests.support.strict_device import graphs, memory, stream
from tests.support.strict_device.tensors import is_torch_asking

NAME = "simulated device (a CPU)"
_GPUS_ON_A_NODE = 8
_PROPERTIES = types.SimpleNamespace(
    name=NAME, major=9, minor=0, total_memory=80 << 30, multi_processor_count=132, L2_cache_size=1 << 10
)


class _Runtime:
    """Each call returns CUDA's error code."""

    def cudaHostRegister(self, address, size, flags):
        memory.registered[address] = size
        return 0

    def cudaHostUnregister(self, address):
        del memory.registered[address]
        return 0


def _reset_peak(*_):
    memory.usage.peak = memory.usage.now


def _set_sync_debug_mode(mode):
    stream.queue.syncs_raise = mode in ("error", 2)


def install():
    replacements = {
        "is_available": lambda: not is_torch_asking(1),
        "device_count": lambda: _GPUS_ON_A_NODE,
        "device": lambda _: contextlib.nullcontext(),
        "get_device_properties": lambda *_, **__: _PROPERTIES,
        "get_device_capability": lambda *_, **__: (_PROPERTIES.major, _PROPERTIES.minor),
        "get_device_name": lambda *_: NAME,
        "is_bf16_supported": lambda *_, **__: True,
        "synchronize": lambda *_, **__: stream.sync("torch.cuda.synchronize"),
        "set_sync_debug_mode": _set_sync_debug_mode,
        "Stream": stream.Stream,
        "Event": stream.Event,
        "current_stream": lambda *_, **__: stream.Stream(),
        "default_stream": lambda *_, **__: stream.Stream(),
        "_sleep": lambda cycles: None,
        "CUDAGraph": graphs.CUDAGraph,
        "graph": graphs.graph,
        "is_current_stream_capturing": lambda: stream.queue.captured is not None,
        "cudart": _Runtime,
        "check_error": lambda code: None,
        "empty_cache": lambda: None,
        "memory_allocated": lambda *_: memory.usage.now,
        "memory_reserved": lambda *_: memory.usage.now,
        "max_memory_allocated": lambda *_: memory.usage.peak,
        "max_memory_reserved": lambda *_: memory.usage.peak,
        "reset_peak_memory_stats": _reset_peak,
        "memory_stats": lambda *_: collections.defaultdict(int),
        "mem_get_info": lambda *_: (_PROPERTIES.total_memory - memory.usage.now, _PROPERTIES.total_memory),
    }
    for name, value in replacements.items():
        setattr(torch.cuda, name, value)
    torch.cuda.nccl.version = lambda: (2, 28, 9)
