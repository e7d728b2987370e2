"""Measure where a step's time goes."""

import collections
import contextlib
import time
from collections.abc import Iterator

import torch


def _now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()  # or a phase's kernels would count towards the next
    return time.perf_counter()


class Timings:
    """Timings holds the wall time by phase on this rank, and the tokens of all ranks."""

    def __init__(self) -> None:
        self._seconds: dict[str, float] = collections.defaultdict(float)
        self._tokens: dict[str, int] = collections.defaultdict(int)

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        start = _now()
        yield
        self._seconds[name] += _now() - start

    def count(self, name: str, tokens: int) -> None:
        self._tokens[name] += tokens

    def take(self) -> dict[str, float]:
        """Return the figures since the last call."""
        figures = {f"seconds/{name}": seconds for name, seconds in self._seconds.items()}
        figures |= {f"tokens_per_second/{name}": count / self._seconds[name] for name, count in self._tokens.items()}
        self._seconds.clear()
        self._tokens.clear()
        return figures
