"""What the device was asked to do, and by whom."""

import collections
import contextlib
import functools
import sys
from typing import NamedTuple

import torch
from torch.autograd.function import BackwardCFunction

KINDS = (
    "sync",  # the host waits for the device
    "launch",  # an operator or a Triton kernel that Python called
    "backward launch",  # one that a built-in backward formula called; it counts for the caller of its forward
    "collective",  # also sends and receives; the size is the largest tensor's bytes
    "upload",  # the size of these three is in bytes
    "download",
    "allocation",
    "host arithmetic",  # an operator on host tensors that is no view or copy; the size is in elements
)
# The innermost frame in one of these is the caller. torch and every other library only pass calls on.
_OWNERS = {
    "megatron_kl": "ours",
    "megatron": "megatron",
    "transformer_engine": "transformer_engine",
    "apex": "apex",
    "verl": "verl",
    "tests": "test",
}
_open = []
_forward_callers = {}  # by the number of the autograd node


class Caller(NamedTuple):
    owner: str
    line: str
    stack: tuple  # "module:function" of each frame that has an owner


class Event(NamedTuple):
    kind: str
    size: int
    what: str
    caller: Caller


class Events(list):
    """Its length is the count. A failed assertion shows the lines that it came from."""

    @property
    def size(self):
        return sum(event.size for event in self)

    def __repr__(self):
        lines = collections.Counter(event.caller.line for event in self)
        return "\n".join([f"{len(self)} in all", *(f"{count:5} {line}" for line, count in lines.most_common())])


class Counts:
    def __init__(self):
        self.events = []

    def of(self, kind, *, by=None, inside=None):
        """`by` is "ours", "megatron" and so on. `inside` is a part of some "module:function" on the stack."""
        assert kind in KINDS, kind
        assert by is None or by in _OWNERS.values(), by
        found = Events()
        for event in self.events:
            is_wanted = event.kind == kind and by in (None, event.caller.owner)
            if is_wanted and (inside is None or any(inside in frame for frame in event.caller.stack)):
                found.append(event)
        return found


@contextlib.contextmanager
def counting():
    counts = Counts()
    _open.append(counts)
    try:
        yield counts
    finally:
        _open.remove(counts)


@functools.cache
def _has_owner(module):
    return module.partition(".")[0] in _OWNERS and not module.startswith(__package__)


def _caller():
    frames = []
    frame = sys._getframe(1)
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if _has_owner(module):
            frames.append((module, frame))
        frame = frame.f_back
    if not frames:
        return Caller(owner="test", line="?", stack=())
    # A line of distributed/groups.py would say nothing about who wanted the collective.
    module, frame = next(
        entry for entry in frames if entry[0] != "megatron_kl.distributed.groups" or entry is frames[-1]
    )
    return Caller(
        owner=_OWNERS[frames[0][0].partition(".")[0]],
        line=f"{module}:{frame.f_lineno}",
        stack=tuple(f"{module}:{frame.f_code.co_qualname}" for module, frame in frames),
    )


def note_autograd_node():
    """Call at every operator: its node, if it has one, is the newest."""
    if _open and torch.is_grad_enabled():
        newest = torch._C._autograd._get_sequence_nr() - 1
        if newest not in _forward_callers:
            _forward_callers[newest] = _caller()


def record(kind, what, size=0):
    if not _open:
        return
    caller = _caller()
    node = torch._C._current_autograd_node()
    if node is not None and not isinstance(node, BackwardCFunction) and node._sequence_nr() in _forward_callers:
        forward = _forward_callers[node._sequence_nr()]
        caller = forward._replace(stack=caller.stack)
        kind = "backward launch" if kind == "launch" else kind
    for counts in _open:
        counts.events.append(Event(kind=kind, size=size, what=str(what), caller=caller))
