"""Copy a batch, so that no edit of the copy shows in the original."""

import copy
import dataclasses
import gc
import io
import types
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from megatron_kl.mcore.step.array_copy import Array, copy_arrays

T = TypeVar("T")


class Shared:
    """No copy is made of an instance that a batch holds."""


_ATOMS = frozenset({type(None), bool, int, float, str, bytes})
_SHARED = (Shared, types.ModuleType, torch.nn.Parameter, Dataset, DataLoader, torch.distributed.ProcessGroup)
_MODULES_OF_LOCKS = ("_thread", "threading", "multiprocessing.synchronize")


def copy_batch(batch: T) -> T:
    """Return `copy.deepcopy(batch)`, except that it shares what a batch only refers to, such as a model or a file.

    Tensors are copied apart, because `deepcopy` would copy a whole data set for one slice of it.
    """
    memo: dict[int, Any] = {}
    arrays: list[Array] = []
    seen = set()
    pending: list[Any] = [batch]
    while pending:
        value = pending.pop()
        if type(value) in _ATOMS or id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, types.GeneratorType):
            raise ValueError(
                "a batch holds a generator, which can be read only once, and the forward step runs several times on "
                "each batch. Put its items in a list."
            )
        if value is not batch and _is_referred_to(value):
            memo[id(value)] = value
        elif isinstance(value, np.ndarray) and value.dtype == object:
            pending.extend(value.flat)
        elif isinstance(value, torch.Tensor | np.ndarray):
            arrays.append(value)
        else:
            pending.extend(gc.get_referents(value))
    memo.update(copy_arrays(arrays))
    try:
        return copy.deepcopy(batch, memo)
    except Exception as error:  # each class refuses in its own way
        raise ValueError(
            f"each pass needs its own copy of a batch, but copy.deepcopy fails on this {type(batch).__name__} with "
            f"{error!r}. Pass a dictionary or a dataclass, or give the class that fails a __deepcopy__."
        ) from error


def _is_referred_to(value: object) -> bool:
    kind = type(value)
    is_code = callable(value) and not (dataclasses.is_dataclass(kind) or isinstance(value, Mapping))
    # A copy's finalizer would close what the original still uses.
    owns_resource = hasattr(kind, "__del__") and kind not in (io.BytesIO, io.StringIO)
    return is_code or owns_resource or isinstance(value, _SHARED) or kind.__module__ in _MODULES_OF_LOCKS
