"""Take exact quantiles over any number of tokens in fixed memory, with standard errors over sequences."""

import math
import tempfile
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

_IN_MEMORY = 1 << 20  # bytes; more go to a temporary file
_BLOCK = 1 << 18  # bytes that are read at a time
_HALF = 16  # bits of a key


class Figure(NamedTuple):
    """The standard error is None where there is too little data to give one."""

    value: float
    standard_error: float | None


def _flipped(bits: np.ndarray) -> np.ndarray:
    """Convert between a float's bits and an int32 that is ordered as the floats are, either way."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


class TokenQuantiles:
    """It writes 4 bytes a token to a temporary file, and reads that a few times for `at`, which comes last."""

    def __init__(self) -> None:
        self._values = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115
        self._lengths = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115
        self._tokens = 0
        self._sequences = 0

    def add(self, values: np.ndarray) -> None:
        """Add one sequence's values, as fp32."""
        self._values.write(np.asarray(values, np.float32).tobytes())
        self._lengths.write(np.int32(len(values)).tobytes())
        self._tokens += len(values)
        self._sequences += 1

    def close(self) -> None:
        self._values.close()
        self._lengths.close()

    def at(self, shares: Sequence[float]) -> list[Figure]:
        """Return the quantiles, interpolated as numpy's are.

        The errors are Woodruff's: the share of tokens up to a quantile is a mean over tokens, with a standard error e,
        and the quantiles at p - e and p + e lie two standard errors apart.
        """
        centres = np.asarray(shares, float)
        values = self._quantiles(centres)
        reach = self._errors_of_shares(values)
        is_known = (reach > 0) & (reach <= centres) & (centres + reach <= 1)
        low, high = self._quantiles(np.concatenate([centres - reach, centres + reach]).clip(0, 1)).reshape(2, -1)
        errors = (high - low) / 2
        return [
            Figure(float(value), float(error) if known else None)
            for value, error, known in zip(values, errors, is_known, strict=True)
        ]

    def _quantiles(self, shares: np.ndarray) -> np.ndarray:
        places = shares * (self._tokens - 1)
        below, above = self._ranked(np.concatenate([np.floor(places), np.ceil(places)]).astype(int)).reshape(2, -1)
        return below + (above - below) * (places % 1)

    def _ranked(self, ranks: np.ndarray) -> np.ndarray:
        """Return the values that sorting would put at `ranks`: one pass counts keys' high halves, and one the low."""
        size = 1 << _HALF
        counts = sum((np.bincount(keys >> _HALF, minlength=size) for keys in self._keys()), np.zeros(size, int))
        ends = counts.cumsum()
        highs = np.searchsorted(ends, ranks, side="right")
        within = {high: np.zeros(size, int) for high in highs}
        for keys in self._keys():
            for high, low_counts in within.items():
                np.add.at(low_counts, keys[keys >> _HALF == high] % size, 1)
        lows = [
            np.searchsorted(within[high].cumsum(), rank - (ends[high] - counts[high]), side="right")
            for high, rank in zip(highs, ranks, strict=True)
        ]
        return _flipped((highs * size + lows - 2**31).astype(np.int32)).view(np.float32).astype(float)

    def _keys(self) -> Iterator[np.ndarray]:
        """Yield blocks of integers from 0 to 2^32, which are ordered as the values are."""
        self._values.seek(0)
        while block := self._values.read(_BLOCK):
            yield _flipped(np.frombuffer(block, np.int32)).astype(np.int64) + 2**31

    def _errors_of_shares(self, limits: np.ndarray) -> np.ndarray:
        """Return TokenMean's standard error for the share of tokens up to each limit, or 0 with one sequence."""
        if self._sequences < 2:
            return np.zeros_like(limits)
        shares = sum(below for below, _ in self._counts_up_to(limits)) / self._tokens
        spread = sum((below - shares * length) ** 2 for below, length in self._counts_up_to(limits))
        return np.sqrt(spread) * math.sqrt(self._sequences / (self._sequences - 1)) / self._tokens

    def _counts_up_to(self, limits: np.ndarray) -> Iterator[tuple[np.ndarray, int]]:
        """Yield how many of each sequence's values are at most each limit, and its length."""
        self._values.seek(0)
        self._lengths.seek(0)
        while block := self._lengths.read(_BLOCK):
            for length in np.frombuffer(block, np.int32):
                values = np.frombuffer(self._values.read(4 * int(length)), np.float32)
                yield (values <= limits[:, None]).sum(1), int(length)
