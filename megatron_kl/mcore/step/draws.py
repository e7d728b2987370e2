"""Give every pass over a micro-batch the same random draws."""

import collections
import contextlib
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from megatron_kl.mcore.model.streams import Streams

States = dict[Hashable, Any]


class _Drawn(NamedTuple):
    """A stream had these states before and after a section."""

    start: Any
    end: Any


class Draws:
    """A section is a stretch of code that each pass runs: the model's forward for one micro-batch, or what the forward
    step does between its reads of data and its call of the model.

    The first pass that draws from a stream in a section moves that stream on, as the job without us would have. A later
    pass starts from the same state there, and then puts the stream back. Streams that nothing drew from are never set.

    Attributes:
        streams: Those that are watched.
        diverged: Whether a later pass has drawn more or fewer numbers in a section than the first.
    """

    def __init__(self) -> None:
        self.streams: Streams = {}
        self.diverged = False
        self._drawn: dict[Hashable, dict[Hashable, _Drawn]] = {}
        self._section: Hashable | None = None
        self._on_entry: States = {}
        self._passes = 0
        self._calls: collections.Counter[int] = collections.Counter()  # of the forward step, for each chunk
        self._call: Hashable | None = None  # the one that is running
        self._stretches = 0

    def start_pass(self) -> None:
        self._passes += 1
        self._calls.clear()

    @contextlib.contextmanager
    def in_forward_step(self, chunk: Any) -> Iterator[None]:
        """Each chunk gets its micro-batches in order, whatever the schedule, so a count tells the calls apart."""
        self._calls[id(chunk)] += 1
        self._call = (list(self._calls).index(id(chunk)), self._calls[id(chunk)])
        self._stretches = 0
        self._next_stretch()
        try:
            yield
        finally:
            self._call = None
            self._move_to(None)

    def in_model(self) -> contextlib.AbstractContextManager[None]:
        return self._interrupted(by=(self._call, "model"))

    def aside(self) -> contextlib.AbstractContextManager[None]:
        """This is for what only one pass runs, such as the loader. Its draws are neither noted nor repeated."""
        return contextlib.nullcontext() if self._call is None else self._interrupted(by=None)

    @contextlib.contextmanager
    def _interrupted(self, *, by: Hashable | None) -> Iterator[None]:
        self._move_to(by)
        try:
            yield
        finally:
            self._next_stretch()

    def _next_stretch(self) -> None:
        self._stretches += 1
        section = (self._call, self._stretches)
        # The first pass has run all of the forward step's own code, so later ones watch only where it drew.
        self._move_to(section if self._passes == 1 or section in self._drawn else None)

    def _move_to(self, section: Hashable | None) -> None:
        if section is None and self._section is None:
            return
        states = {key: stream.get_state() for key, stream in self.streams.items()}
        if self._section is not None:
            self._leave(states)
        self._section = section
        self._on_entry = states
        for key, drawn in self._drawn.get(section, {}).items():
            self.streams[key].set_state(drawn.start)

    def _leave(self, states: States) -> None:
        """This updates `states` for the streams that it puts back."""
        earlier = self._drawn.get(self._section, {})
        for key, on_entry in self._on_entry.items():
            if key in earlier:
                self.diverged |= states[key] != earlier[key].end
                self.streams[key].set_state(on_entry)
                states[key] = on_entry
            elif states[key] != on_entry:
                self._drawn.setdefault(self._section, {})[key] = _Drawn(start=on_entry, end=states[key])
