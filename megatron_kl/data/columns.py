"""Choose, once for a file, the columns that hold its prompts and its answers."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from megatron_kl.data.records import Record, as_number, normal_key

# The first rank that a file has a column of decides. The columns of one rank must agree.
_PROMPT_RANKS = (
    ("prompt",),
    ("prompt_ids",),
    ("messages", "input", "question", "problem"),
    ("instruction", "conversations", "conversation"),
)
_ANSWER_RANKS = (
    ("reward_model.ground_truth",),
    ("answer", "final_answer", "expected_answer", "ground_truth", "label"),
    ("solution",),  # beside one of the others, this is the worked solution
)
PROMPT_COLUMNS = tuple(itertools.chain(*_PROMPT_RANKS))


def prompt_columns(records: Sequence[Record]) -> tuple[str, ...]:
    """Return one column, or an instruction and the one that it is about: Alpaca's input, or Dolly's context."""
    names = _first_rank(records, _PROMPT_RANKS)
    if not names:
        first = records[0]
        if blank := [name for name in PROMPT_COLUMNS if name in first.fields]:
            return (blank[0],)  # reading it names what is wrong
        raise first.error(
            f"found no prompt among {', '.join(map(str, first.raw))}. Name its column with --prompt-column."
        )
    if names == ["input"] and _has(records, "instruction"):
        return "instruction", "input"
    _check_agreement(records, names, what="prompt")
    if names[0] == "instruction" and _has(records, "context"):
        return "instruction", "context"
    return (names[0],)


def answer_column(records: Sequence[Record], *, needed: bool) -> str | None:
    """Unless the answer is `needed`, columns that differ aren't worth a question, and the first is taken."""
    names = _first_rank(records, _ANSWER_RANKS)
    if needed:
        _check_agreement(records, names, what="answer")
    return names[0] if names else None


def other_columns(records: Sequence[Record], chosen: Sequence[str]) -> list[str]:
    names = dict.fromkeys(name for record in records for name in record.fields)
    taken = {normal_key(name).partition(".")[0] for name in chosen}
    return [name for name in names if name not in taken]


def is_blank(value: Any) -> bool:
    """Containers spell a missing value as null, as blank text, or as the NaN of pandas."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value))


def _has(records: Sequence[Record], name: str) -> bool:
    return any(_comparable(record.find(name)) is not None for record in records)


def _first_rank(records: Sequence[Record], ranks: Sequence[Sequence[str]]) -> list[str]:
    for rank in ranks:
        if names := [name for name in rank if _has(records, name)]:
            return names
    return []


def _comparable(value: Any) -> Any:
    """7, "7" and ["7"] are one value, and a blank is none, since containers differ in just that."""
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if is_blank(value):
        return None
    if isinstance(value, str):
        value = value.strip()
    number = as_number(value)
    return value if number is None else number


def _check_agreement(records: Sequence[Record], names: Sequence[str], *, what: str) -> None:
    for record, other in itertools.product(records, names[1:]):
        first, second = record.find(names[0]), record.find(other)
        if _comparable(first) != _comparable(second):
            raise record.error(
                f"both {names[0]} and {other} could be the {what}, and they differ: {first!r:.40} and {second!r:.40}. "
                f"Choose with --{what}-column."
            )
