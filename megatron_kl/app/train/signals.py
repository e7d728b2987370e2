"""Listen for a signal that asks the run to stop. It is noted at once, and acted on where that is safe."""

import contextlib
import os
import signal
from collections.abc import Iterator
from typing import Any

_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


class _Listener:
    """A process has one set of handlers, and so one of these."""

    def __init__(self) -> None:
        self.earlier_handlers: dict[int, Any] = {}
        self.received = 0
        self.interrupts = False
        self.launcher: int | None = None

    def note(self, number: int, _: object) -> None:
        self.received = self.received or number
        if self.interrupts:
            self.interrupts = False
            raise KeyboardInterrupt  # a reward's `except Exception` lets this through, and so does asyncio

    def reset(self) -> None:
        while self.earlier_handlers:
            signal.signal(*self.earlier_handlers.popitem())
        self.received = 0
        self.launcher = None


_listener = _Listener()
# A reward's pool of processes ends its workers with SIGTERM, so they must not inherit our handler.
os.register_at_fork(after_in_child=_listener.reset)


@contextlib.contextmanager
def listening() -> Iterator[None]:
    """Inside, the signals only leave a note. One that is ignored, as SIGHUP is under nohup, stays so."""
    for number in _SIGNALS:
        if signal.getsignal(number) is not signal.SIG_IGN:
            _listener.earlier_handlers[number] = signal.signal(number, _listener.note)
    _listener.launcher = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None
    try:
        yield
    finally:
        _listener.reset()


def requested() -> int:
    """Return the signal that this rank has had, or 0. A torchrun that died without passing one on counts as SIGHUP."""
    is_orphan = _listener.launcher not in (None, os.getppid())
    return _listener.received or (signal.SIGHUP if is_orphan else 0)


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Let a request interrupt this rank's own work, which may outlast a scheduler's grace, with InterruptedError."""
    _raise_if_requested()
    try:
        _listener.interrupts = True
        yield
    except KeyboardInterrupt:
        if not requested():
            raise
    finally:
        _listener.interrupts = False
    # Also if the block ended well: the signal may have killed a reward's workers, and left it with wrong results.
    _raise_if_requested()


def _raise_if_requested() -> None:
    if requested():
        raise InterruptedError("the run was asked to stop")
