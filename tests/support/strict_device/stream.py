"""The device's one queue of work: the host's waits for it, and the copies that are still on their way.

Every copy is really made at once. It is only remembered as unfinished, so that a race with it raises.
"""

import dataclasses
import time
from typing import NamedTuple

import torch

from tests.support.strict_device import counts, memory


class _Copy(NamedTuple):
    number: int
    to_host: bool
    start: int
    end: int
    storage: torch.UntypedStorage  # so that no other tensor gets these addresses meanwhile


@dataclasses.dataclass
class _Queue:
    issued: int = 0
    unfinished: list = dataclasses.field(default_factory=list)
    syncs_raise: bool = False
    captured: list | None = None  # the work of the graph that is being captured


queue = _Queue()


def sync(what, *, up_to=None):
    """The host waits for all work, or for that up to an event."""
    if queue.captured is not None:
        raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing ({what})")
    if queue.syncs_raise:
        raise RuntimeError(f"called a synchronizing CUDA operation ({what})")
    counts.record("sync", what)
    queue.unfinished = [copy for copy in queue.unfinished if up_to is not None and copy.number > up_to]


def _addresses(tensor):
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


def check_host_access(tensor, what, *, writes=False):
    if not queue.unfinished or memory.storage_of(tensor) is None or tensor.numel() == 0:
        return
    start, end = _addresses(tensor)
    for copy in queue.unfinished:
        if (writes or copy.to_host) and start < copy.end and copy.start < end:
            direction = "from" if copy.to_host else "to"
            raise RuntimeError(f"{what} races with a non_blocking copy {direction} the device: synchronise first")


def transfer(host, *, to_host, non_blocking):
    """A copy between the tensor `host` and the device."""
    if host.numel() == 0:
        return
    counts.record("download" if to_host else "upload", "copy", size=host.numel() * host.element_size())
    if non_blocking and memory.is_pinned(host):
        queue.issued += 1
        queue.unfinished.append(_Copy(queue.issued, to_host, *_addresses(host), memory.storage_of(host)))
    elif to_host or not non_blocking:  # CUDA can stage an upload from pageable memory, but not a download to it
        sync("a blocking copy")


class Event:
    def __init__(self, *_, **__):
        self.after = 0
        self.time = None

    def record(self, stream=None):
        self.after = queue.issued
        self.time = time.perf_counter()

    def synchronize(self):
        sync("Event.synchronize", up_to=self.after)

    def wait(self, stream=None):
        pass

    def query(self):
        queue.unfinished = [copy for copy in queue.unfinished if copy.number > self.after]
        return True

    def elapsed_time(self, end):
        return 1000 * (end.time - self.time)


class Stream:
    """All streams are the one queue, so they never wait for each other."""

    cuda_stream = 0

    def __init__(self, *_, **__):
        pass

    def synchronize(self):
        sync("Stream.synchronize")

    def record_event(self, event=None):
        event = event or Event()
        event.record()
        return event

    def wait_event(self, event):
        pass

    def wait_stream(self, stream):
        pass
