"""CUDA graphs: a capture refuses syncs, and a replay repeats the device's work on the same tensors, without Python."""

import contextlib
import functools

import torch

from tests.support.strict_device import counts, memory
from tests.support.strict_device.stream import queue


def _repeat(function, args, kwargs, results):
    for old, new in zip(results, memory.tensors_in([function(*args, **kwargs)]), strict=True):
        old.data.copy_(new)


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
