"""CUDA graphs: a capture refuses syncs and changes no tensor, and a replay repeats its work, without Python."""

import contextlib
import functools

import torch

from tests.support.strict_device import counts, memory
from tests.support.strict_device.stream import queue

_before_capture = {}  # each storage that the capture has used, with a copy of it, by address


def _repeat(function, args, kwargs, results):
    for old, new in zip(results, memory.tensors_in([function(*args, **kwargs)]), strict=True):
        old.data.copy_(new)


def note_operands(tensors):
    """Call before each piece of work. A capture really does its work here, so it has to undo that at its end."""
    if queue.captured is None:
        return
    for tensor in tensors:
        storage = memory.storage_of(tensor)
        if memory.place_of(tensor) is memory.DEVICE and storage.data_ptr() not in _before_capture:
            with memory.unchecked():
                _before_capture[storage.data_ptr()] = (storage, storage.clone())


def note_work(function, args, kwargs, result):
    if queue.captured is not None:
        queue.captured.append(functools.partial(_repeat, function, args, kwargs, memory.tensors_in([result])))


class CUDAGraph:
    def __init__(self):
        self.work = []

    def replay(self):
        counts.record("launch", "CUDAGraph.replay")
        with memory.unchecked(), torch.no_grad():
            for step in self.work:
                step()


@contextlib.contextmanager
def graph(cuda_graph, *_, **__):
    queue.captured = cuda_graph.work
    try:
        yield
    finally:
        queue.captured = None
        with memory.unchecked():
            for storage, before in _before_capture.values():
                storage.copy_(before)
        _before_capture.clear()
