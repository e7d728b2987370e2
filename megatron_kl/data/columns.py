"""Choose, once for a file, the columns that hold its prompts and its answers. Where that would be a guess, ask."""

import math
import re
from collections.abc import Collection, Sequence
from typing import Any

from megatron_kl.data.records import Record, as_number, texts

PROMPT_COLUMNS = (
    "prompt", "prompt_ids", "messages", "conversations", "conversation", "instruction", "input", "question", "problem",
)  # fmt: skip
_ANSWER_COLUMNS = (
    "reward_model.ground_truth", "answer", "final_answer", "expected_answer", "ground_truth", "label", "solution",
)  # fmt: skip
# These belong to the prompt however short they are. A column of any other name does if it holds prose.
_PARTS = re.compile(
    r"((?!n_|num_|has_|is_).+_)?(body|context|passage|article|story|paragraph|document|table|choice|option|ending|hint"
    r"|history|system|prompt|query|instruction|sentence|premise|hypothesis|tool|image|video|audio)s?(_?[\da-e])?"
    r"|(answer_)?[a-e]|text|starter_code"
)
_PROSE = re.compile(r"(\S+\s+){4}\S|[\u3040-\u9fff]{8}")
_ABOUT_THE_ANSWER = re.compile(
    r"answer|solution|truth|label|target|gold|reference|output|response|completion|generation|chosen|rejected"
    r"|rationale|explanation|reasoning|rubric|(^|_)test"
)


def is_blank(value: Any) -> bool:
    """Containers spell a missing value as null, as blank text, or as the NaN of pandas."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value))


def _present(records: Sequence[Record], names: Sequence[str]) -> list[str]:
    return [name for name in names if not all(is_blank(record.find(name)) for record in records)]


def prompt_columns(records: Sequence[Record]) -> list[str]:
    """Return one column, or an instruction and the one that it is about: Alpaca's input, or Dolly's context."""
    first = records[0]
    names = _present(records, PROMPT_COLUMNS) or [name for name in PROMPT_COLUMNS if name in first.fields]
    if not names:
        raise first.error(f"found no prompt among {', '.join(map(str, first.raw))}. Name it with --prompt-column.")
    return [names[0], *_present(records, ("input", "context") if names[0] == "instruction" else ())]


def check_whole(record: Record, prompt: Any, *, chosen: Sequence[str], used: Collection[str]) -> None:
    """Raise if a column that isn't `used` otherwise has a part of the prompt which the `chosen` ones lack."""
    whole = " ".join(texts(prompt))
    for name in (name for name in record.fields if name not in chosen and name not in used):
        is_named = name in PROMPT_COLUMNS or _PARTS.fullmatch(name)
        if not is_named and (_ABOUT_THE_ANSWER.search(name) or isinstance(record.decoded(name), dict)):
            continue
        parts = texts(record.decoded(name))
        if name == "text" and all(piece in " ".join(parts) for piece in texts(list(map(record.get, chosen)))):
            continue  # Alpaca also has the prompt and its answer in one text
        if (is_named or any(map(_PROSE.search, parts))) and any(part not in whole for part in parts):
            ours = "+".join(chosen)
            raise record.error(
                f"both {ours} and {name} could be the prompt, or a part of it: {record.get(name)!r:.60} would be left "
                f"out. Pass --prompt-column {ours} or {name}, or join texts with --prompt-column {name}+{ours}."
            )


def answer_column(records: Sequence[Record], *, needed: bool) -> str | None:
    """Unless the answer is `needed`, columns that differ aren't worth a question, and none is chosen."""
    names = _present(records, _ANSWER_COLUMNS)
    if names[:1] == ["label"]:  # which is as often a class
        names += _present(records, ("answers", "correct_answer", "target", "gold", "reference", "output"))
    for record in records:
        if other := next((other for other in names[1:] if not _agree(record, names[0], other)), None):
            if not needed:
                return None
            raise record.error(
                f"both {names[0]} and {other} could be the answer, and they differ: {record.find(names[0])!r:.40} and "
                f"{record.find(other)!r:.40}. Choose with --answer-column."
            )
    return names[0] if names else None


def _agree(record: Record, chosen: str, other: str) -> bool:
    """7, "7" and ["7"] are one answer, since containers differ in just that. So is the working that leads to it."""
    answer, rival = (" ".join(texts(record.find(name))) for name in (chosen, other))
    if as_number(rival) is not None:
        return as_number(rival) == as_number(answer)
    return rival == answer or rival.endswith(f"#### {answer}") or (other == "solution" and chosen != "label")
