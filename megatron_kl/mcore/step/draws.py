"""Give every pass over a micro-batch the same random draws."""

import contextlib
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from megatron_kl.mcore.model.streams import Streams

States = dict[Hashable, Any]


class _Drawn(NamedTuple):
    """A stream's states before and after a place."""

    start: Any
    end: Any


class Draws:
    """A place is a stretch of code that each pass runs, such as the model's forward for one micro-batch.

    The first pass that draws from a stream at a place moves that stream on, as the job without us would have. A later
    pass starts from the same state there, and then puts the stream back. Streams that nothing drew from are never set.

    Attributes:
        diverged: Whether a later pass has drawn more or fewer numbers at a place than the first.
    """

    def __init__(self, streams: Streams) -> None:
        self.diverged = False
        self._streams = streams
        self._drawn: dict[Hashable, dict[Hashable, _Drawn]] = {}
        self._place: Hashable | None = None
        self._on_arrival: States = {}

    def were_made(self, place: Hashable) -> bool:
        return place in self._drawn

    def move_to(self, place: Hashable | None) -> None:
        """Leave the present place. At None, draws are nobody's, and are neither noted nor repeated."""
        if place is None and self._place is None:
            return
        states = {key: stream.get_state() for key, stream in self._streams.items()}
        if self._place is not None:
            self._leave(states)
        self._place = place
        self._on_arrival = states
        for key, drawn in self._drawn.get(place, {}).items():
            self._streams[key].set_state(drawn.start)

    def _leave(self, states: States) -> None:
        """It updates `states` for the streams that it puts back."""
        earlier = self._drawn.get(self._place, {})
        for key, on_arrival in self._on_arrival.items():
            if key in earlier:
                self.diverged |= states[key] != earlier[key].end
                self._streams[key].set_state(on_arrival)
                states[key] = on_arrival
            elif states[key] != on_arrival:
                self._drawn.setdefault(self._place, {})[key] = _Drawn(start=on_arrival, end=states[key])


class StepDraws:
    """The places of one call of a forward step. Each read of data and each call of the model ends one.

    Args:
        step: Tells this call from the others of its pass.
        is_first: Whether the forward step runs for the first time. Later, only places with draws need watching.
    """

    def __init__(self, draws: Draws, *, step: Hashable, is_first: bool) -> None:
        self._draws = draws
        self._step = step
        self._is_first = is_first
        self._stretches = 0

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self.next_stretch()
        try:
            yield
        finally:
            self._draws.move_to(None)

    def aside(self) -> contextlib.AbstractContextManager[None]:
        """For what only one pass runs, such as the loader."""
        return self._interrupted(by=None)

    def in_model(self) -> contextlib.AbstractContextManager[None]:
        return self._interrupted(by=(self._step, "model"))

    @contextlib.contextmanager
    def _interrupted(self, *, by: Hashable | None) -> Iterator[None]:
        self._draws.move_to(by)
        try:
            yield
        finally:
            self.next_stretch()

    def next_stretch(self) -> None:
        self._stretches += 1
        place = (self._step, self._stretches)
        self._draws.move_to(place if self._is_first or self._draws.were_made(place) else None)
