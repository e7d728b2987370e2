"""A copy of a batch is as the batch, and no edit of it shows there."""

import argparse
import collections
import concurrent.futures
import dataclasses
import enum
import gc
import io
import logging
import queue
import random
import threading
import types

import numpy as np
import pytest
import torch
from transformers import BatchEncoding

from megatron_kl.mcore.step.batch_copy import copy_batch


@dataclasses.dataclass
class Plain:
    x: object


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: object


class Slotted:
    __slots__ = ("__hidden", "unset")

    def __init__(self, x):
        self.__hidden = x

    x = property(lambda self: self.__hidden)


class WithALock(Plain):
    def __init__(self, x):
        self.x, self.lock = x, threading.Lock()


class Delegating:
    """Python can't rebuild it: it asks for `fields` before there are any."""

    def __init__(self, x):
        self.fields = {"x": x}

    def __getattr__(self, name):
        return self.fields[name]


class KeysAsAttributes(dict):
    __getattr__ = dict.__getitem__


class CopiedAsItself(Plain):
    def __deepcopy__(self, memo):
        return self


def _in_object_array(x):
    array = np.empty(1, dtype=object)
    array[0] = Plain(x)
    return array


def _by_attribute(batch):
    return batch.x


def _by_key(batch):
    return batch["x"]


KINDS = {
    "dataclass": (Plain, _by_attribute),
    "frozen dataclass": (Frozen, _by_attribute),
    "slots": (Slotted, _by_attribute),
    "keys as attributes": (lambda x: KeysAsAttributes(x=x), _by_attribute),
    "copied as itself": (CopiedAsItself, _by_attribute),
    "with a lock": (WithALock, _by_attribute),
    "namedtuple": (collections.namedtuple("Named", "x"), _by_attribute),
    "namespace": (lambda x: types.SimpleNamespace(x=x, lock=threading.Lock()), _by_attribute),
    "argparse": (lambda x: argparse.Namespace(x=x), _by_attribute),
    "ordered": (lambda x: collections.OrderedDict(x=x), _by_key),
    "default": (lambda x: collections.defaultdict(list, x=x), lambda batch: batch["new"] or batch["x"]),
    "user dict": (lambda x: collections.UserDict(x=x), _by_key),
    "a tokenizer's output": (lambda x: BatchEncoding({"x": x}), _by_attribute),
    "deque": (lambda x: collections.deque([x], maxlen=2), lambda batch: batch[0]),
    "nested": (lambda x: [({"a": Plain([x])},)], lambda batch: batch[0][0]["a"].x[0]),
    "object array": (_in_object_array, lambda batch: batch[0].x),
}
LEAVES = {
    "tensor": lambda: torch.arange(6.0).view(2, 3),
    "scalar": lambda: torch.tensor(3),
    "strided": lambda: torch.arange(12).view(3, 4).T[::2],
    "bf16": lambda: torch.ones(3, dtype=torch.bfloat16),
    "array": lambda: np.arange(6.0).reshape(2, 3),
    "reversed array": lambda: np.arange(4)[::-1],
    "list": lambda: [1, 2],
}


@pytest.mark.parametrize("kind", KINDS)
def test_an_edit_of_the_copy_leaves_the_batch_alone(kind):
    wrap, unwrap = KINDS[kind]
    for leaf in LEAVES.values():
        batch = wrap(leaf())
        copied = copy_batch(batch)
        value = unwrap(copied)
        assert (type(copied), type(value)) == (type(batch), type(leaf()))
        torch.testing.assert_close(value, leaf()) if torch.is_tensor(value) else np.testing.assert_equal(value, leaf())
        value *= 2
        assert str(unwrap(batch)) == str(leaf()) != str(unwrap(copied))


@pytest.mark.parametrize("locked", [False, True])
def test_a_tensordict(locked):
    tensordict = pytest.importorskip("tensordict")
    batch = tensordict.TensorDict({"x": torch.ones(2), "inner": {"y": torch.ones(2)}, "name": "a"}, [2], lock=locked)
    batch.flatten_keys()  # a locked one caches this
    copied = copy_batch(batch)
    copied["inner", "y"].mul_(2)
    assert copied.is_locked == locked
    assert copied.flatten_keys()["inner.y"].tolist() == [2, 2]
    assert copied.unlock_().pop("x").tolist() == [1, 1]
    assert (copied["name"], batch["inner", "y"].tolist(), "x" in batch) == ("a", [1, 1], True)
    text = torch.arange(3)
    copied = copy_batch(tensordict.TensorDict({"tokens": text[:-1], "labels": text[1:]}, [2], lock=locked))
    copied["labels"][0] = 7
    assert (copied["tokens"].tolist(), text.tolist()) == ([0, 7], [0, 1, 2])


def test_fields_that_share_memory_or_identity_still_do():
    data = torch.arange(4000).view(-1, 4)
    text = data[5:7]
    batch = {"tokens": text[:, :-1], "labels": text[:, 1:], "array": text.numpy(), "wide": text[:1].expand(3, 4)}
    batch.update(same=batch["tokens"], itself=batch, far=data[900], empty=text[:0], low=text.view(torch.int32))
    copied = copy_batch(batch)
    assert copied["same"] is copied["tokens"]
    assert copied["itself"] is copied
    copied["labels"][0, 0] = 7
    assert copied["tokens"][0, 1] == copied["array"][0, 1] == copied["wide"][2, 1] == copied["low"][0, 2] == 7
    assert copied["tokens"].tolist() == [[20, 7, 22], [24, 25, 26]]
    assert torch.equal(data.flatten(), torch.arange(4000))
    assert max(copied[name].untyped_storage().nbytes() for name in ("tokens", "far")) < 100  # not the data set


def test_files_of_every_kind_stay_readable(tmp_path):
    (tmp_path / "data").write_bytes(b"ab")
    with (tmp_path / "data").open("rb") as buffered, (tmp_path / "data").open("rb", buffering=0) as raw:
        in_memory = io.BytesIO(b"ab")
        assert [file.read() for file in copy_batch([buffered, raw, in_memory])] == [b"ab"] * 3
        assert in_memory.tell() == 0


def test_what_a_batch_only_refers_to_is_shared(tmp_path):
    with (tmp_path / "log").open("w") as file:
        others = [threading.Lock(), threading.Event(), logging.getLogger(), enum.Enum("Split", "train").train, len]
        others += [queue.Queue(), concurrent.futures.Future(), object()]
        batch = [file, torch.nn.Linear(1, 1), torch.utils.data.TensorDataset(torch.ones(1)), *others]
        assert all(a is b for a, b in zip(batch, copy_batch(batch), strict=True))


@pytest.mark.parametrize(
    "wrap", [iter, enumerate, lambda rows: map(str, rows), lambda rows: zip(rows, "ab", strict=True)]
)
def test_what_can_be_read_only_once_is_refused(wrap):
    with pytest.raises(ValueError, match="can be read only once"):
        copy_batch({"rows": [wrap(row for row in range(2))]})


def test_random_streams_iterators_and_unusual_tensors():
    weight = torch.ones(2, requires_grad=True)
    batch = [random.Random(0), torch.Generator(), iter([1, 2]), 3 * weight, torch.eye(2).to_sparse(), np.array(["a"])]
    draws = []
    for _ in range(2):
        with torch.no_grad():
            rng, generator, rows, scaled, sparse, words = copy_batch(batch)
        draws.append(
            (rng.random(), torch.rand(1, generator=generator).item(), list(rows), sparse.mul_(2).sum(), *words)
        )
    assert draws[0] == draws[1]
    scaled.sum().backward()
    assert weight.grad.tolist() == [3, 3]


def test_what_would_close_a_resource_is_shared():
    closed = []

    class Owner:
        def __del__(self):
            closed.append(True)

    batch = {"owner": Owner()}
    assert copy_batch(batch)["owner"] is batch["owner"]
    gc.collect()
    assert not closed


@pytest.mark.parametrize("wrap", [Delegating, lambda x: types.MappingProxyType({"x": x})])
def test_what_python_cannot_copy_is_refused(wrap):
    with pytest.raises(ValueError, match="Python can't copy this"):
        copy_batch(wrap(torch.ones(1)))
