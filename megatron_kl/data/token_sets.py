"""Read a rollout's lists for each token: a teacher's top logprobs, and the sampler's keep set."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from megatron_kl._limits import MAX_PROBABILITY_SUM, MISSING_LOGPROB
from megatron_kl.data.records import Record, as_number, per_token

ROUNDING = 1e-3  # a certain token's logprob may come out a little above 0
_ID_LIMIT = 2**31
_MOST_PADDING = 1024  # rows that a teacher's head may have beyond the student's vocabulary
Position = list[tuple[Any, Any]]  # (id, logprob) of one token's likeliest alternatives, unchecked


class TopLogprobs(NamedTuple):
    """Both arrays are [response tokens, K]. An id of -1 is padding."""

    ids: np.ndarray
    logprobs: np.ndarray


class KeepSets(NamedTuple):
    """KeepSets hold the sets' ids one after the other, and each set's size. An empty set is the whole vocabulary."""

    ids: np.ndarray
    sizes: np.ndarray

    @classmethod
    def of(cls, sets: Sequence[np.ndarray]) -> "KeepSets":
        sizes = np.array([len(ids) for ids in sets], dtype=np.int64)
        return cls(np.concatenate([np.zeros(0, np.int32), *sets]).astype(np.int32), sizes)


def split(record: Record, ids_name: str, offsets_name: str, length: int) -> list[list[int]]:
    """Return a list for each of `length` tokens, from flat ids and their offsets."""
    ids = record.items(ids_name)
    offsets = _numbers(record.items(offsets_name))
    rising = len(offsets) == length + 1 and (np.diff(offsets) >= 0).all() and (offsets == offsets.round()).all()
    if not rising or offsets[0] != 0 or offsets[-1] != len(ids):
        raise record.error(
            f"{offsets_name} doesn't fit: {length} response tokens need {length + 1} offsets that rise from 0 to "
            f"{len(ids)}, the length of {ids_name}"
        )
    return [ids[int(begin) : int(end)] for begin, end in itertools.pairwise(offsets)]


def _numbers(values: list[Any]) -> np.ndarray:
    """NaN stands for what is no number. A logprob of -inf is one."""
    kinds = set(map(type, values))
    if kinds <= {float} or (kinds == {int} and max(map(abs, values)) < _ID_LIMIT):
        return np.array(values, dtype=np.float64)
    numbers = [
        None if isinstance(value, bool) else value if value == -math.inf else as_number(value) for value in values
    ]
    return np.array(numbers, dtype=np.float64)


class _Ragged:
    """This is a field with a list for each response token. Those of tokens that aren't scored count as empty."""

    def __init__(self, record: Record, name: str, rows: list[Any], mask: list[int]) -> None:
        self._record = record
        self._name = name
        kept: list[Any] = [row if scored and row is not None else [] for row, scored in zip(rows, mask, strict=True)]
        for index, row in enumerate(kept):
            if not isinstance(row, list):
                raise record.error(f"{name} needs a list at response token {index}, got {row!r:.60}")
        self._flat = list(itertools.chain.from_iterable(kept))
        self.sizes = np.array([len(row) for row in kept], dtype=np.int64)
        self.tokens = np.repeat(np.arange(len(kept)), self.sizes)  # the response token that each value belongs to
        self.values = _numbers(self._flat)

    def refuse(self, wrong: np.ndarray, cause: str) -> None:
        if wrong.any():
            first = wrong.argmax()
            shown = "null" if self._flat[first] is None else f"{self._flat[first]!r:.60}"
            raise self._record.error(f"{self._name} holds {shown} at response token {self.tokens[first]}, {cause}")

    def ids(self, vocab_size: int | None, *, padding: int = 0) -> np.ndarray:
        """The first `padding` ids beyond the vocabulary become -1, beside an id that is within it."""
        self.refuse(~(self.values >= -1) | (self.values != self.values.round()), "which is no token id")
        limit = vocab_size or _ID_LIMIT
        beyond = self.values >= limit
        is_padding = (self.values < limit + padding) & np.isin(self.tokens, self.tokens[~beyond])
        self.refuse(beyond & ~is_padding, f"outside the model's vocabulary of {limit}")
        return np.where(beyond, -1, self.values).astype(np.int32)


def read_top_logprobs(record: Record, mask: list[int], vocab_size: int | None) -> TopLogprobs | None:
    """Read ref_top_ids and ref_top_logprobs. Tokens of probability 0, repeats and a head's padding join the tail."""
    names = ("ref_top_ids", "ref_top_logprobs")
    if not any(name in record for name in names):
        return None
    listed, values = (_Ragged(record, name, per_token(record, name, len(mask)), mask) for name in names)
    if (unequal := listed.sizes != values.sizes).any():
        raise record.error(f"{' and '.join(names)} differ in length at response token {unequal.argmax()}")
    ids = listed.ids(vocab_size, padding=_MOST_PADDING)
    values.refuse((ids >= 0) & ~(values.values <= ROUNDING), "which is no logprob")

    _, first, copy_of = np.unique(listed.tokens * (_ID_LIMIT + 1) + ids, return_index=True, return_inverse=True)
    listed.refuse((ids >= 0) & (values.values != values.values[first[copy_of]]), "twice, with different logprobs")
    used = (ids >= 0) & (first[copy_of] == np.arange(len(ids))) & (values.values > MISSING_LOGPROB)

    filled = np.arange(listed.sizes.max(initial=1)) < listed.sizes[:, None]
    top = TopLogprobs(np.full(filled.shape, -1, np.int32), np.zeros(filled.shape, np.float32))
    top.ids[filled] = np.where(used, ids, -1)
    top.logprobs[filled] = np.where(used, values.values, 0)
    mass = (np.exp(top.logprobs) * (top.ids >= 0)).sum(1)
    if (heavy := mass > MAX_PROBABILITY_SUM).any():
        raise record.error(
            f"the teacher's probabilities at response token {heavy.argmax()} sum to {mass[heavy][0]:.3g}, which is "
            "more than 1: ref_top_logprobs must be logprobs over its whole vocabulary"
        )
    if (empty := np.array(mask, dtype=bool) & (top.ids < 0).all(1)).any():
        raise record.error(f"the teacher has no top logprobs at response token {empty.argmax()}: mask that token")
    return top


def read_keep_sets(record: Record, response: list[int], mask: list[int], vocab_size: int | None) -> KeepSets | None:
    """Read the keep sets from keep_ids: a list for each token, or flat beside keep_offsets."""
    if "keep_offsets" in record:
        rows = split(record, "keep_ids", "keep_offsets", len(response))
    elif "keep_ids" in record:
        rows = per_token(record, "keep_ids", len(response))
    else:
        return None
    listed = _Ragged(record, "keep_ids", rows, [1] * len(response))
    ids = listed.ids(vocab_size)
    has_token = np.zeros(len(response), dtype=bool)
    has_token[listed.tokens[ids == np.array(response)[listed.tokens]]] = True
    if len(outside := listed.tokens[(ids >= 0) & (np.array(mask, dtype=bool) & ~has_token)[listed.tokens]]):
        raise record.error(f"response token {outside[0]}, the id {response[outside[0]]}, is outside its keep set")
    # A masked token, such as a tool's, may have a set that it wasn't sampled from.
    used = (ids >= 0) & has_token[listed.tokens]
    return KeepSets(ids[used], np.bincount(listed.tokens[used], minlength=len(response)))
