"""Choose, once for a file, the columns that hold its prompts and its answers. Where that would be a guess, ask."""

import itertools
import re
import string
from collections.abc import Collection, Sequence
from typing import Any

from megatron_kl.data.chats import is_serialized
from megatron_kl.data.records import Record, as_number, is_blank, texts

PROMPT_COLUMNS = (
    "prompt", "prompt_ids", "messages", "question", "problem", "instruction", "input", "conversations", "conversation",
)  # fmt: skip
_ANSWER_COLUMNS = (
    "reward_model.ground_truth", "answer", "final_answer", "expected_answer", "ground_truth", "label", "solution",
    "answers", "correct_answer", "gold_answer", "answer_key", "target", "gold",
)  # fmt: skip
# These belong to the prompt however short they are. A column of any other name does if it holds a chat or prose.
_PARTS = re.compile(
    r"((?!n_|num_).+_)?(body|context|ctx|background|fact|passage|article|story|paragraph|document|table|choice|option"
    r"|ending|distractor|hint|history|system|prompt|query|question|problem|instruction|input|sentence|premise"
    r"|hypothesis|tool|image|video|audio)s?(_?[\da-e]|_text|_statement|_content)?"
    r"|(answer_?|op)?[a-e]|answer_?\d|(answer|output)_format|text|(starter_)?code"
)
# Five words, or a sentence's end. "Algebra -> Rings" is a path of topics.
_PROSE = re.compile(r"(?!\w+ -> ).*?(( \S+){4}| \S+[.!]$|\?$|[\u3040-\u9fff]{8})")
_BESIDE_THE_PROMPT = re.compile(
    r"answer|solution|truth|label|target|gold|reference|output|response|completion|generation|chosen|rejected|summary"
    r"|rationale|explanation|reasoning|thinking|rubric|reward|meta|kwargs|(^|_)(test|(info|params|u*id|idx|index)$)"
)


def _present(records: Sequence[Record], names: Sequence[str]) -> list[str]:
    return [name for name in names if not all(is_blank(record.find(name)) for record in records)]


def prompt_columns(records: Sequence[Record]) -> list[str]:
    """Return one column, or an instruction and the one that it is about: Alpaca's input, or Dolly's context."""
    first = records[0]
    names = _present(records, PROMPT_COLUMNS) or [name for name in PROMPT_COLUMNS if name in first.fields]
    if not names:
        raise first.error(f"found no prompt among {', '.join(map(str, first.raw))}. Name it with --prompt-column.")
    return [names[0], *_present(records, ("input", "context") if names[0] == "instruction" else ())]


def _as_text(record: Record, name: str, *, numbered: bool = False) -> str | None:
    """Return None for what can't be joined. Choices get their own labels, or else numbers from 0 or letters."""
    if is_blank(value := record.find(name)):
        return ""
    if name.lower().endswith(("choices", "options", "endings")):
        value = Record(record.where, {name: value}).decoded(name)
        labels = itertools.count() if numbered else itertools.cycle(string.ascii_uppercase)
        if isinstance(value, dict):  # ARC's, or {"A": ...}
            labels, value = value.get("label", value), value.get("text", list(value.values()))
        if isinstance(value, list) and all(isinstance(item, str | float | int) for item in value):
            return "\n".join(map("{}. {}".format, labels, value))
    if letter := re.fullmatch(r"(?:option|choice|answer|op)?[ _]?([a-e])", name, re.IGNORECASE):
        return f"{letter[1].upper()}. {value}"
    return None if isinstance(value, list | dict) or is_serialized(value) else str(value)


def joined(record: Record, names: Sequence[str], *, numbered: bool = False) -> str:
    parts = [_as_text(record, name, numbered=numbered) for name in names]
    if None in parts:
        raise record.error(f"{names[parts.index(None)]} isn't text or a list of choices, so it can't be joined")
    return "\n\n".join(filter(None, parts))


def check_whole(
    record: Record, prompt: Any, *, chosen: Sequence[str], used: Collection[str], telling: Collection[str] = ()
) -> None:
    """Raise if the `chosen` columns lack a part of the prompt. Others are `used` already, or `telling` rows apart."""
    whole = " ".join(texts(prompt))
    lacking = []
    for name, value in record.fields.items():
        is_named = name in PROMPT_COLUMNS or _PARTS.fullmatch(name)
        if name in (*chosen, *used) or (not is_named and _BESIDE_THE_PROMPT.search(name)):
            continue
        parts = [part for part in texts(record.decoded(name)) if part not in whole and part not in ("True", "False")]
        if name == "text" and all(piece in " ".join(parts) for piece in texts(list(map(record.get, chosen)))):
            continue  # Alpaca also has the prompt and its answer in one text
        if parts and (is_named or name in telling or is_serialized(str(value)) or any(map(_PROSE.match, parts))):
            lacking.append(name)
    if lacking:
        ours = "+".join(chosen)
        likeliest = list(filter(_PARTS.fullmatch, lacking)) or lacking  # SVAMP's Equation gives the answer away
        every = [name for name in record.fields if name in (*chosen, *likeliest)]
        example = "" if None in (_as_text(record, name) for name in every) else f" {'+'.join(every)}"
        raise record.error(
            f"both {ours} and {', '.join(lacking)} could be the prompt, or a part of it. Name the whole prompt with "
            f"--prompt-column{example}, or leave out {record.get(lacking[0])!r:.60} with --prompt-column {ours}."
        )


def answer_column(records: Sequence[Record], *, needed: bool) -> str | None:
    """Unless the answer is `needed`, columns that differ aren't worth a question, and none is chosen."""
    chosen, *rivals = _present(records, _ANSWER_COLUMNS) or [""]
    if chosen == "label":  # which is as often a class
        rivals += _present(records, ("result", "reference", "output", "response", "completion"))
    elif any(re.search(r"[ =]|\\boxed|\D\.$", text) for record in records for text in texts(record.get("solution"))):
        rivals = [name for name in rivals if name != "solution"]  # it is the working
    for record in records:
        if other := next((other for other in rivals if not _results(record, other) <= _results(record, chosen)), None):
            if not needed:
                return None
            raise record.error(
                f"both {chosen} and {other} could be the answer, and they differ: {record.find(chosen)!r:.40} and "
                f"{record.find(other)!r:.40}. Choose with --answer-column."
            )
    return chosen or None


def _results(record: Record, name: str) -> set[float | str]:
    """7, "7" and ["7"] are one answer, since containers differ in just that. So is GSM8K's working, "... #### 7"."""
    ends = (re.sub(r"(?<=\d),(?=\d{3})", "", text.rpartition("#### ")[2]) for text in texts(record.find(name)))
    return {end if (number := as_number(end)) is None else number for end in ends}
