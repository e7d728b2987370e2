"""The streams of random numbers that a forward pass may draw from."""

import contextlib
import functools
import pickle
import random
import types
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import Module

from megatron_kl.mcore import core

GENERATORS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)
_DEPTH = 3  # as from a module to its hooks, to one hook, and to what that closes over
_LONGEST = 100  # a longer container holds data
_LEAVES = (int, float, str, bytes, type, types.NoneType, types.ModuleType, torch.Tensor, Module)


class Stream(NamedTuple):
    """Its states compare with ==."""

    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]


Streams = dict[Hashable, Stream]


def global_streams(device: torch.device) -> Streams:
    """Return Python's, NumPy's, torch's, and those of Megatron's tracker."""
    streams: Streams = {
        "python": Stream(random.getstate, random.setstate),
        "numpy": _pickled(np.random.get_state, np.random.set_state),
        "cpu": _as_bytes(torch.get_rng_state, torch.set_rng_state),
    }
    if device.type == "cuda":
        streams["cuda"] = _as_bytes(
            functools.partial(torch.cuda.get_rng_state, device=device),
            functools.partial(torch.cuda.set_rng_state, device=device),
        )
    tracker = core("tensor_parallel").get_cuda_rng_tracker()
    for name, state in tracker.get_states().items():
        is_graph_safe = isinstance(state, torch.Generator)
        streams[name] = _stream_of(state) if is_graph_safe else _tracked(tracker, name)
    return streams


def held_streams(holders: Iterable[object]) -> Streams:
    """Return the streams of generators that modules or functions hold: as attributes, in closures, or as globals."""
    streams: Streams = {}
    seen: dict[int, object] = {}
    level = list(holders)
    for _ in range(_DEPTH):
        members = {id(member): member for holder in level for member in _members(holder)}
        level = [member for key, member in members.items() if key not in seen and not isinstance(member, _LEAVES)]
        seen.update(members)
        streams.update({id(each): _stream_of(each) for each in level if _has_state(each)})
    return streams


def model_streams(modules: Sequence[Module], device: torch.device) -> Streams:
    forwards = {type(module).forward for module in modules}
    return global_streams(device) | held_streams([*modules, *forwards])


@contextlib.contextmanager
def rewound(streams: Streams) -> Iterator[None]:
    """Afterwards the streams are where they were."""
    states = [(stream, stream.get_state()) for stream in streams.values()]
    try:
        yield
    finally:
        for stream, state in states:
            stream.set_state(state)


def _members(holder: object) -> Iterable[object]:
    match holder:
        case dict() | list() | tuple() if len(holder) > _LONGEST:
            return ()
        case dict():
            return holder.values()
        case list() | tuple():
            return holder
        case functools.partial():
            return (holder.func, *holder.args, *holder.keywords.values())
        case types.MethodType():
            return (holder.__func__, holder.__self__)
        case types.FunctionType():
            return _variables(holder)
    attributes = vars(holder).values() if type(holder).__dictoffset__ else ()
    # A module has a dozen empty tables of hooks.
    return [value for value in attributes if not isinstance(value, dict) or value]


def _variables(function: types.FunctionType) -> Iterator[object]:
    yield from function.__defaults__ or ()
    yield from map(function.__globals__.get, function.__code__.co_names)
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # it isn't assigned yet
            yield cell.cell_contents


def _has_state(value: object) -> bool:
    return isinstance(value, GENERATORS) and not isinstance(value, random.SystemRandom)


def _stream_of(generator: Any) -> Stream:
    if isinstance(generator, torch.Generator):
        return _as_bytes(generator.get_state, generator.set_state)
    if isinstance(generator, random.Random):
        return Stream(generator.getstate, generator.setstate)
    if isinstance(generator, np.random.RandomState):
        return _pickled(functools.partial(generator.get_state, legacy=False), generator.set_state)
    bits = generator.bit_generator
    return _pickled(lambda: bits.state, functools.partial(setattr, bits, "state"))


def _tracked(tracker: Any, name: str) -> Stream:
    return _as_bytes(
        lambda: tracker.get_states()[name], lambda state: tracker.set_states({**tracker.get_states(), name: state})
    )


def _as_bytes(get_state: Callable[[], torch.Tensor], set_state: Callable[[torch.Tensor], object]) -> Stream:
    return Stream(
        lambda: get_state().numpy().tobytes(),
        lambda state: set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8)),
    )


def _pickled(get_state: Callable[[], Any], set_state: Callable[[Any], object]) -> Stream:
    return Stream(lambda: pickle.dumps(get_state()), lambda state: set_state(pickle.loads(state)))
