"""Copy a batch of any kind, so that no edit of the copy shows in the original.

`copy.deepcopy` won't do. It refuses a batch that holds a lock or a process group, obeys hooks that drop or share
fields, copies a whole data set for one slice of it, and parts an array from a tensor over the same memory.
"""

import collections
import contextlib
import copy
import dataclasses
import enum
import functools
import io
import types
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from megatron_kl.mcore.step.array_copy import Array, copy_arrays

T = TypeVar("T")

_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, object, range, frozenset})
# What a batch only refers to, besides code, such as a model or a tokenizer.
_SHARED = (enum.Enum, types.ModuleType, torch.nn.Parameter, torch.utils.data.Dataset, torch.utils.data.DataLoader)
_SHARED_PACKAGES = frozenset({"asyncio", "concurrent", "logging", "multiprocessing", "queue", "tempfile", "threading"})
_MAPPINGS = (collections.OrderedDict, collections.defaultdict, dict)
_SEQUENCES = (list, collections.deque)
_BASES: tuple[Any, ...] = (*_MAPPINGS, *_SEQUENCES, set, types.SimpleNamespace, object)


class Shared:
    """No copy is made of an instance that a batch holds."""


def copy_batch(batch: T) -> T:
    """Types, attributes, cycles and memory that is shared between fields all carry over.

    An object with native state that can't be copied, such as a lock, a file or a process group, is shared.
    """
    arrays: dict[int, Array] = {}
    _Rebuilder(batch, lambda array: arrays.setdefault(id(array), array)).rebuilt(batch)
    copies = copy_arrays(arrays.values())
    return _Rebuilder(batch, lambda array: copies[id(array)]).rebuilt(batch)


class _Rebuilder:
    """Builds a batch's objects again, field by field and past their classes' hooks, with `replace(array)` for each."""

    def __init__(self, batch: object, replace: Callable[[Array], Array]) -> None:
        self._batch = batch
        self._replace = replace
        self._done: dict[int, Any] = {}

    def rebuilt(self, value: Any) -> Any:
        if type(value) is weakref.ref and id(value()) in self._done:  # to its parent, as in a locked TensorDict
            return weakref.ref(self._done[id(value())])
        if type(value) in _ATOMS or self._is_shared(value):
            return value
        if id(value) not in self._done:
            self._done[id(value)] = self._new(value)
        return self._done[id(value)]

    def _is_shared(self, value: object) -> bool:
        if value is self._batch:
            return False
        package = str(type(value).__module__).partition(".")[0]
        holds_data = dataclasses.is_dataclass(type(value)) or isinstance(value, Mapping)
        is_code = isinstance(value, torch.nn.Module) or (callable(value) and not holds_data)
        return is_code or isinstance(value, (Shared, *_SHARED)) or package in _SHARED_PACKAGES

    def _new(self, value: Any) -> Any:
        if isinstance(value, np.ndarray) and value.dtype == object:
            new = self._done[id(value)] = value.copy()
            for place, item in np.ndenumerate(value):
                new[place] = self.rebuilt(item)
            return new
        if isinstance(value, Tensor | np.ndarray):
            return self._replace(value)
        if isinstance(value, types.MappingProxyType):
            return types.MappingProxyType({key: self.rebuilt(item) for key, item in value.items()})
        base = tuple if isinstance(value, tuple) else next(base for base in _BASES if isinstance(value, base))
        contents = [[self.rebuilt(item) for item in tuple.__iter__(value)]] if base is tuple else []
        kind: type = type(value)
        if _has_native_init(kind, base):
            return _deep_copy_or_share(value)
        try:
            new = base.__new__(_without_finalizer(kind), *contents)
        except TypeError:  # the class has native state
            return _deep_copy_or_share(value)
        self._done[id(value)] = new
        self._fill(new, value, base)
        self._set_attributes(new, value)
        return new

    def _fill(self, new: Any, value: Any, base: Any) -> None:
        if base is collections.defaultdict:
            base.__init__(new, value.default_factory)
        if base is collections.deque:
            base.__init__(new, maxlen=value.maxlen)
        if base in _MAPPINGS:
            for key, item in base.items(value):
                base.__setitem__(new, key, self.rebuilt(item))
        elif base in _SEQUENCES:
            base.extend(new, map(self.rebuilt, base.__iter__(value)))
        elif base is set:
            set.update(new, value)

    def _set_attributes(self, new: object, value: object) -> None:
        for kind in type(value).__mro__:
            slots = vars(kind).values() if "__slots__" in vars(kind) else ()
            for slot in slots:
                if isinstance(slot, types.MemberDescriptorType):
                    with contextlib.suppress(AttributeError):  # it isn't set
                        slot.__set__(new, self.rebuilt(slot.__get__(value)))
        if not type(value).__dictoffset__:
            return
        attributes = object.__getattribute__(value, "__dict__")
        if attributes is value:  # a dictionary whose keys are its attributes
            object.__setattr__(new, "__dict__", new)
        else:
            object.__getattribute__(new, "__dict__").update({k: self.rebuilt(v) for k, v in attributes.items()})
        if hasattr(type(value), "__del__"):
            # The original has to outlive its copies, or it would close what they share. A function isn't copied.
            object.__getattribute__(new, "__dict__").setdefault("_copied_from", lambda: value)


@functools.cache
def _has_native_init(kind: type, base: type) -> bool:
    """`base.__new__` may accept such a class, as it does files from Python 3.12 on, and leave its state unset."""
    added = [parent for parent in kind.__mro__ if parent not in base.__mro__]
    return any(isinstance(vars(parent).get("__init__"), types.WrapperDescriptorType) for parent in added)


@functools.cache
def _without_finalizer(kind: type) -> type:
    """A copy must not close what it shares with the original."""
    if getattr(kind, "__del__", _do_nothing) is _do_nothing:
        return kind
    return type(kind.__name__, (kind,), {"__del__": _do_nothing, "__module__": kind.__module__})


def _do_nothing(_: object) -> None:
    pass


def _deep_copy_or_share(value: T) -> T:
    try:
        return copy.deepcopy(value)
    except Exception:  # each class refuses in its own way
        if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            raise ValueError(
                f"a batch holds a {type(value).__name__}, which can be read only once, and the forward step runs "
                "several times on each batch. Put its items in a list."
            ) from None
        return value
