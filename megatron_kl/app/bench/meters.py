"""Measure the time and peak memory of a piece of work, on a GPU or a CPU."""

import contextlib
import ctypes
import gc
import os
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from megatron_kl.distributed import groups


def milliseconds(work: Callable[[], object]) -> float:
    """Return the slowest rank's time."""
    device = groups.device_for(dist.group.WORLD)
    groups.all_reduce(torch.zeros((), device=device), dist.group.WORLD)  # the ranks start together
    with groups.failing_together(dist.group.WORLD):
        elapsed = _on_gpu(work) if device.type == "cuda" else _on_cpu(work)
    slowest = groups.all_reduce(torch.tensor(elapsed, device=device), dist.group.WORLD, op=dist.ReduceOp.MAX)
    return slowest.item()


def _on_gpu(work: Callable[[], object]) -> float:
    begin = torch.cuda.Event(enable_timing=True)
    end = torch.cuda.Event(enable_timing=True)
    torch.cuda.synchronize()
    torch.cuda._sleep(2_000_000)  # as in training, the host queues work while the device is still busy
    begin.record()
    work()
    end.record()
    end.synchronize()
    return begin.elapsed_time(end)


def _on_cpu(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return 1000 * (time.perf_counter() - start)


def summary(samples: list[float]) -> dict[str, Any]:
    """Return a row's fields for these times."""
    p10, median, p90 = (torch.tensor(samples, dtype=torch.float64).quantile(q).item() for q in (0.1, 0.5, 0.9))
    return {"median_ms": median, "p10_ms": p10, "p90_ms": p90, "samples_ms": samples}


def _resident(field: str) -> int:
    status = Path("/proc/self/status").read_text()
    kibibytes = re.findall(rf"{field}:\s*(\d+)", status)[0]
    return 1024 * int(kibibytes)


def peak_bytes(work: Callable[[], object]) -> int | None:
    """Return how far memory rises above its level at the start: the allocator's on a GPU, the resident set on Linux."""
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
        allocated = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - allocated
    before = None
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL(None).malloc_trim(0)  # or the work would reuse freed pages, and seem to need none
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = _resident("VmRSS")
    work()
    return None if before is None else _resident("VmHWM") - before


def count_operations(work: Callable[[], object]) -> tuple[int, int | None]:
    """Count the collectives, and the kernel launches on a GPU."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces each start and stop
    with torch.profiler.profile() as profile:
        work()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
    events = profile.events() or []
    collectives = sum(event.name.startswith("c10d::") for event in events)
    if not torch.cuda.is_available():
        return collectives, None
    launches = 0
    for event in events:
        if event.device_type == torch.autograd.DeviceType.CUDA and "nccl" not in event.name:
            launches += 1
    return collectives, launches or None  # without CUPTI the profiler sees no kernel
