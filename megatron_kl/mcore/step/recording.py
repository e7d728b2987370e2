"""Let a forward step read its `data_iterator` again and again, while the loop's own object is read once."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Sized
from typing import Any, cast

from torch.utils._pytree import tree_leaves, tree_map

from megatron_kl.mcore.step.batch_copy import BatchSnapshot, Shared

Context = Callable[[], contextlib.AbstractContextManager[object]]


class Recording:
    """A recording replays one chunk's `data_iterator`, which may also be None, a batch, or several iterators.

    Each call of an iterator's methods, real or replayed, is made inside `reading()`.
    """

    def __init__(self, source: Any, *, reading: Context) -> None:
        self._reading = reading
        self._iterators: list[_RecordedIterator] = []
        if any(map(_is_iterator, tree_leaves(source))):
            source = tree_map(self._recorded, source)
        self._source = source
        self._untouched: BatchSnapshot | None = None

    def _recorded(self, leaf: Any) -> Any:
        if not _is_iterator(leaf):
            return leaf
        self._iterators.append(_RecordedIterator(leaf, reading=self._reading))
        return self._iterators[-1]

    def from_the_start(self, *, may_read_on: bool) -> Any:
        """Return what one pass gives the forward step. The first gets the loop's object, which moves on as usual."""
        for iterator in self._iterators:
            iterator._rewind(may_read_on=may_read_on)
        if self._untouched is not None:
            return self._untouched.copy()[0]
        self._untouched = BatchSnapshot([self._source])
        return self._source


def _is_iterator(value: object) -> bool:
    return hasattr(type(value), "__next__")


class _RecordedIterator(Shared):
    """It gives the same items, attributes and results after each `_rewind`. Its public names are the source's.

    It keeps snapshots, as loaders reuse their buffers, and hands out copies, as forward steps edit their batch.
    """

    def __init__(self, source: Iterator[Any], *, reading: Context) -> None:
        self._reading = reading
        self._source = source
        self._may_read_on = True
        self._results: dict[str, list[BatchSnapshot]] = collections.defaultdict(list)
        self._positions: collections.Counter[str] = collections.Counter()

    def __iter__(self) -> "_RecordedIterator":
        return self

    def __next__(self) -> Any:
        return self._call("__next__")

    def __len__(self) -> int:
        return self._replayed("__len__", lambda: len(cast(Sized, self._source)))

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        value = getattr(self._source, name)
        if callable(getattr(type(self._source), name, None)):
            return functools.partial(self._call, name)
        return self._replayed(name, lambda: value)

    def _call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_new(name) and not self._may_read_on:
            raise RuntimeError("the forward step read more from its data iterator than it did the first time")
        with self._reading():
            return self._replayed(name, lambda: getattr(self._source, name)(*args, **kwargs))

    def _is_new(self, name: str) -> bool:
        return self._positions[name] == len(self._results[name])

    def _replayed(self, name: str, read: Callable[[], Any]) -> Any:
        # An item is a batch whatever its kind. Anything else may be what a batch only refers to, such as a data set.
        is_batch = name == "__next__"
        if self._is_new(name):
            self._results[name].append(BatchSnapshot(read() if is_batch else [read()]))
        copied = self._results[name][self._positions[name]].copy()
        self._positions[name] += 1
        return copied if is_batch else copied[0]

    def _rewind(self, *, may_read_on: bool) -> None:
        self._positions.clear()
        self._may_read_on = may_read_on
