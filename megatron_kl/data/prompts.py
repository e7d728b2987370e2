"""Prompts as strings, chat messages or token ids, in the columns of verl, slime and TRL."""

import ast
import dataclasses
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from megatron_kl.data import tables, text
from megatron_kl.data.records import Record, normal_key

_PROMPT_COLUMNS = ("prompt", "prompt_ids", "messages", "input", "question", "problem")
_ANSWER_COLUMNS = ("answer", "ground_truth", "label", "solution")
Messages = list[dict[str, Any]]


@dataclasses.dataclass(frozen=True)
class Prompt:
    """`content` is text, messages, or None beside `ids`. `columns` is the rest of the row, with any `answer`."""

    where: str
    content: str | Messages | None
    ids: list[int] | None
    columns: dict[str, Any]


def _prompt_column(record: Record) -> str:
    named = [name for name in _PROMPT_COLUMNS if name in record.fields]
    present = [name for name in named if name in record] or named[:1]  # a null one is then reported by its name
    if not present:
        raise record.error(
            f"found no prompt among {', '.join(map(str, record.raw))}. Name its column with --prompt-column."
        )
    if len(present) > 1 and not present[0].startswith("prompt"):
        raise record.error(f"both {present[0]} and {present[1]} could be the prompt. Choose with --prompt-column.")
    return present[0]


def _messages(record: Record, items: list[Any]) -> Messages:
    messages = [Record(record.where, item) for item in items]
    for message in messages:
        if not isinstance(message.need("role"), str) or not isinstance(message.get("content") or "", str):
            raise record.error("a message's role and content must be text")
        if "tool_calls" not in message:
            message.need("content")
    # Parquet gives every message every key that any of them has.
    present = [{key: value for key, value in message.fields.items() if value is not None} for message in messages]
    return [{**message, "role": message["role"].strip().lower()} for message in present]


def _content(record: Record, column: str, path: Path) -> str | Messages:
    value = record.need(column)
    if isinstance(value, str) and re.match(r'\s*\[\s*\{\s*"(role|content)"', value, re.IGNORECASE):
        try:
            value = text.parse_json(value, path, 1)
        except ValueError:
            raise record.error(f"{column} looks like chat messages, but isn't valid JSON") from None
    elif isinstance(value, str) and re.match(r"\s*\[\s*\{\s*'(role|content)'", value, re.IGNORECASE):
        try:
            value = ast.literal_eval(value.strip())  # as pandas writes a list to CSV
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            raise record.error(f"{column} looks like chat messages, but is neither JSON nor a Python list") from None
    if re.search("[\ud800-\udfff]", json.dumps(value, ensure_ascii=False, default=str)):
        raise record.error(f"{column} holds half of a surrogate pair, which no tokenizer takes")
    if not isinstance(value, str | list):
        raise record.error(f"{column} must be text or a list of messages, got {value!r:.60}")
    if not (value.strip() if isinstance(value, str) else value):
        raise record.error(f"{column} is empty")
    return value if isinstance(value, str) else _messages(record, value)


def _answer(record: Record) -> Any:
    if isinstance(nested := record.get("reward_model"), dict) and "ground_truth" in Record(record.where, nested):
        return Record(record.where, nested).get("ground_truth")
    return next((record.get(name) for name in _ANSWER_COLUMNS if name in record), None)


def read_prompts(path: Path, *, prompt_column: str | None = None, answer_column: str | None = None) -> Iterator[Prompt]:
    empty = True
    for where, row in tables.rows(path, [prompt_column] if prompt_column else _PROMPT_COLUMNS):
        empty = False
        record = Record(where, {"prompt": row} if isinstance(row, str | list) else row)
        column = normal_key(prompt_column or _prompt_column(record))
        columns = {name: value for name, value in record.fields.items() if name != column}
        if (answer := record.need(answer_column) if answer_column else _answer(record)) is not None:
            columns["answer"] = answer
        if column == "prompt_ids":
            yield Prompt(where, None, record.token_ids(column), columns)
        else:
            yield Prompt(where, _content(record, column, path), None, columns)
    if empty:
        raise ValueError(f"{path} holds no prompts")
