"""Describe the hardware and software that a benchmark ran on, and what its memory can do."""

import contextlib
import importlib.metadata
import os
import platform
import re
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from megatron_kl.app.bench import meters
from megatron_kl.app.bench.contenders import interpreted

_CPUS = Path("/sys/devices/system/cpu")
_GPU_BUFFER = 1 << 30
_SMALLEST_CPU_BUFFER = 256 << 20
_REPEATS = 7


def describe(device: torch.device) -> dict[str, Any]:
    return {
        "device": torch.cuda.get_device_name() if device.type == "cuda" else f"CPU ({platform.machine()})",
        "cpu": _cpu_model(),
        "cpu_capability": torch.backends.cpu.get_cpu_capability(),
        "ranks": dist.get_world_size(),
        "threads": torch.get_num_threads(),
        "huge_pages": os.environ.get("THP_MEM_ALLOC_ENABLE") == "1",
        "triton_interpreter": interpreted(),
        "torch": str(torch.__version__),
    }


def version(package: str) -> str | None:
    """Return the imported module's version, which a source checkout has too, or else the distribution's."""
    if stated := getattr(sys.modules.get(package), "__version__", None):
        return str(stated)
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _cpu_model() -> str:
    with contextlib.suppress(OSError):
        if match := re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), flags=re.MULTILINE):
            return match[1]
    return platform.processor() or platform.machine()


def _cache_bytes() -> int:
    """Return the size of all the CPUs' caches, each counted once, or 0 where the system doesn't tell."""
    sizes = {}
    for folder in _CPUS.glob("cpu*/cache/index*"):
        with contextlib.suppress(OSError, ValueError):
            sharers = (folder / "shared_cpu_list").read_text()
            kibibytes = int((folder / "size").read_text().strip().removesuffix("K"))
            sizes[folder.name, sharers] = 1024 * kibibytes
    return sum(sizes.values())


def buffer_bytes(device: torch.device) -> int:
    """Return a size at which the caches are of no help, given that every rank copies one buffer to another."""
    if device.type == "cuda":
        return _GPU_BUFFER
    return max(_SMALLEST_CPU_BUFFER, 2 * _cache_bytes() // dist.get_world_size())


def bandwidths(device: torch.device) -> dict[str, float]:
    """Return the bytes that a rank reads and writes per second, on torch's threads, while the other ranks do the same.

    A CPU reads a line before it overwrites it, so a copy moves more than it is credited with. An update in place
    doesn't, and is the ceiling of a kernel that works in place.
    """
    source = torch.ones(buffer_bytes(device) // 4, dtype=torch.float32, device=device)
    target = source.clone()  # this touches its pages

    def rate(work: Callable[[], object]) -> float:
        seconds = statistics.median(meters.milliseconds(work) for _ in range(_REPEATS)) / 1000
        return 2 * source.nbytes / seconds

    return {"copy_bandwidth": rate(lambda: target.copy_(source)), "inplace_bandwidth": rate(target.neg_)}
