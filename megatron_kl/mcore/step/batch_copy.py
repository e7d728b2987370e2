"""Copy a batch, so that no edit of the copy shows in the original.

It goes through `pickle`, in memory. `copy.deepcopy` builds on the same protocol, but it obeys hooks such as
TensorDict's, which part the fields that share memory, and it makes several Python calls for each id in a list.
"""

import contextlib
import dataclasses
import io
import pickle
import types
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from megatron_kl.mcore.step.array_copy import copy_arrays

T = TypeVar("T")


class Shared:
    """No copy is made of an instance that a batch holds."""


_SHARED = (Shared, types.ModuleType, torch.nn.Parameter, Dataset, DataLoader, torch.distributed.ProcessGroup)
# Locks, queues and futures come from these.
_SHARED_PACKAGES = ("_thread", "asyncio", "concurrent", "multiprocessing", "queue", "threading")


class BatchSnapshot:
    """A snapshot reads a batch's Python objects once. Types, cycles and memory that fields share carry over to copies.

    What a batch only refers to, such as a model or a file, isn't copied.
    """

    def __init__(self, batch: object) -> None:
        structure = io.BytesIO()
        pickler = _Pickler(structure, batch=batch)
        self._kind = type(batch)
        with self._refusing():
            pickler.dump(batch)
        self._structure = structure.getvalue()
        self._set_aside = _with_copied_arrays(pickler.set_aside)

    def copy(self, *, is_last: bool = False) -> Any:
        """Return the batch as it was. The last copy may take the snapshot's own arrays."""
        set_aside = self._set_aside if is_last else _with_copied_arrays(self._set_aside)
        with self._refusing():
            return _Unpickler(io.BytesIO(self._structure), set_aside=set_aside).load()

    @contextlib.contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except (TypeError, AttributeError, LookupError, RecursionError, pickle.PickleError) as error:
            raise ValueError(
                "the forward step runs several times, each on its own copy of the batch, but Python can't copy this "
                f"{self._kind.__name__}: {error!r}. Put the items of what can be read only once in a list, and give a "
                "class of your own __getstate__ and __setstate__."
            ) from error


def copy_batch(batch: T) -> T:
    return BatchSnapshot(batch).copy(is_last=True)


def _with_copied_arrays(values: list[Any]) -> list[Any]:
    copies = copy_arrays(filter(_is_array, values))
    return [copies.get(id(value), value) for value in values]


def _is_array(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype != object
    return isinstance(value, torch.Tensor) and not isinstance(value, torch.nn.Parameter)


def _is_referred_to(value: object) -> bool:
    kind = type(value)
    is_code = callable(value) and not (dataclasses.is_dataclass(kind) or isinstance(value, Mapping))
    # A copy's finalizer would close what the original still uses.
    owns_resource = hasattr(kind, "__del__") and kind not in (io.BytesIO, io.StringIO, types.GeneratorType)
    coordinates_threads = str(kind.__module__).partition(".")[0] in _SHARED_PACKAGES
    is_sentinel = kind is object
    return is_code or owns_resource or coordinates_threads or is_sentinel or isinstance(value, _SHARED)


class _Pickler(pickle.Pickler):
    """It sets the arrays and the shared objects aside, and writes their indices in their place."""

    def __init__(self, file: io.BytesIO, *, batch: object) -> None:
        super().__init__(file)
        self.set_aside: list[Any] = []
        self._batch = batch

    def reducer_override(self, value: object) -> Any:
        if value is _by_index or not (_is_array(value) or (value is not self._batch and _is_referred_to(value))):
            return NotImplemented
        self.set_aside.append(value)
        return _by_index, (len(self.set_aside) - 1,)


def _by_index(index: int) -> Any:
    """The pickle names this function, and `_Unpickler` looks the index up in its place."""


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, *, set_aside: list[Any]) -> None:
        super().__init__(file)
        self._set_aside = set_aside

    def find_class(self, module: str, name: str) -> Any:
        return self._set_aside.__getitem__ if name == _by_index.__name__ else super().find_class(module, name)
