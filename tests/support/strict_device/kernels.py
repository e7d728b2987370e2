"""Kernels that torch's dispatcher doesn't see: Triton's, and stand-ins for compiled ones."""

import functools
import os

from tests.support.strict_device import counts, graphs, memory
from tests.support.strict_device.memory import DEVICE, HOST


def kernel(function):
    """Make `function` one launch, which takes and returns device tensors. Its body sees plain CPU tensors."""

    @functools.wraps(function)
    def launch(*args, **kwargs):
        if not memory.thread.checked:
            return function(*args, **kwargs)
        tensors = memory.tensors_in([*args, *kwargs.values()])
        graphs.note_operands(tensors)
        for tensor in tensors:
            if memory.place_of(tensor) is HOST and tensor.numel():
                raise ValueError(f"Pointer argument cannot be accessed from a kernel (cpu tensor?): {function}")
        counts.record("launch", function.__qualname__)
        with memory.unchecked():
            result = function(*args, **kwargs)
        for tensor in memory.tensors_in([result]):
            memory.put(tensor, DEVICE)
        graphs.note_work(function, args, kwargs, result)
        return result

    return launch


def install():
    os.environ["TRITON_INTERPRET"] = "1"
    from triton.runtime.interpreter import GridExecutor

    GridExecutor.__call__ = kernel(GridExecutor.__call__)
