"""Read a file's prompts, as text, chat messages or token ids."""

import dataclasses
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from megatron_kl._support import announce
from megatron_kl.data import chats, columns, masks, tables
from megatron_kl.data.chats import Messages
from megatron_kl.data.records import Record, as_bit, normal_key


@dataclasses.dataclass(frozen=True)
class Prompt:
    """`content` is text, messages, or None beside `ids`. `columns` is the rest of the row, with any `answer`.

    Messages end with the assistant's turn only if the model is to continue it.
    """

    where: str
    content: str | Messages | None
    ids: list[int] | None
    columns: dict[str, Any]

    @property
    def ends_with_assistant(self) -> bool:
        return isinstance(self.content, list) and self.content[-1]["role"] == "assistant"


def read_prompts(
    path: Path,
    *,
    prompt_column: str | None = None,
    answer_column: str | None = None,
    needs_answer: bool = True,
    continue_assistant: bool = False,
) -> list[Prompt]:
    """Return every prompt in the file's order, and say how the file was read."""
    table = tables.open_table(path, [prompt_column] if prompt_column else [*columns.PROMPT_COLUMNS, "custom_id"])
    records = [_record(where, row) for where, row in table.rows]
    if not records:
        raise ValueError(f"{path} holds no prompts")
    sources = (prompt_column,) if prompt_column else columns.prompt_columns(records)
    answer = answer_column or columns.answer_column(records, needed=needs_answer)

    prompts = []
    dropped = 0
    for record in records:
        if answer_column and record.find(answer_column) is None:
            record.need(answer_column)
        prompt = _prompt(record, sources, answer)
        continues = continue_assistant or as_bit(record.get("continue_final_message"))
        if isinstance(prompt.content, list) and prompt.ends_with_assistant and not continues:
            prompt = dataclasses.replace(prompt, content=chats.without_last_answer(record, prompt.content))
            dropped += 1
        prompts.append(prompt)

    others = columns.other_columns(records, [*sources, answer or ""])
    sentences = [
        f"{path} is read as {table.container}, and holds {len(prompts)} prompt(s) as {_forms(prompts)}.",
        f"The prompt is {' + '.join(sources)}, and {f'the answer is {answer}' if answer else 'there is no answer'}.",
    ]
    if answer and all(_spells_a_list(prompt) for prompt in prompts):
        sentences.append("Each answer is text that spells a list, and stays text. JSON and Parquet can hold lists.")
    if others:
        sentences.append(f"The other columns are {', '.join(others)}.")
    if dropped:
        sentences.append(f"The assistant's last turn is dropped from {dropped}; --assistant-turn continue keeps it.")
    if continued := sum(prompt.ends_with_assistant for prompt in prompts):
        sentences.append(f"The model continues the assistant's last turn in {continued}.")
    announce(" ".join(sentences))
    return prompts


def _forms(prompts: Sequence[Prompt]) -> str:
    names = {str: "text", list: "messages", type(None): "token ids"}
    return " and ".join(dict.fromkeys(names[type(prompt.content)] for prompt in prompts))


def _spells_a_list(prompt: Prompt) -> bool:
    answer = prompt.columns.get("answer")
    return isinstance(answer, str) and isinstance(Record(prompt.where, {"answer": answer}).decoded("answer"), list)


def _record(where: str, row: Any) -> Record:
    record = Record(where, {"prompt": row} if isinstance(row, str | list) else row)
    if "custom_id" in record and isinstance(body := record.decoded("body"), dict):  # OpenAI's batch input
        around = {name: value for name, value in record.fields.items() if name != "body"}
        return Record(where, {**around, **Record(where, body).fields})
    return record


def _prompt(record: Record, sources: Sequence[str], answer: str | None) -> Prompt:
    column, *details = sources
    other_columns = {name: value for name, value in record.fields.items() if name != normal_key(column)}
    if answer is not None:
        other_columns.pop("answer", None)
        cell_answer = record.find(answer)
        if isinstance(cell_answer, str) or not columns.is_blank(cell_answer):  # verl's rewards may take an empty text
            other_columns["answer"] = cell_answer
    value = record.find(column)
    if value is None:
        record.need(column)
    cell = Record(record.where, {column: value})
    if normal_key(column).endswith("_ids") or (isinstance(value, list) and value and isinstance(value[0], int)):
        return Prompt(record.where, None, masks.unpadded_prompt(record, cell.token_ids(column)), other_columns)
    if chats.is_serialized(value) and not isinstance(value := cell.decoded(column), list):
        raise record.error(f"{column} looks like chat messages, but is neither JSON nor a Python list")
    for name in details:
        value = _with_detail(record, value, name)
    return Prompt(record.where, _content(record, column, value), None, other_columns)


def _with_detail(record: Record, instruction: Any, name: str) -> Any:
    detail = record.get(name)
    if columns.is_blank(detail):
        return instruction
    if not isinstance(instruction, str) or isinstance(detail, list | dict):
        raise record.error(f"instruction and {name} must both be text, or choose one with --prompt-column")
    return f"{instruction}\n\n{detail}"


def _content(record: Record, column: str, value: Any) -> str | Messages:
    if not isinstance(value, str | list):
        raise record.error(f"{column} must be text or a list of messages, got {value!r:.60}")
    if not (value.strip() if isinstance(value, str) else value):
        raise record.error(f"{column} is empty")
    if re.search("[\ud800-\udfff]", json.dumps(value, ensure_ascii=False, default=str)):
        raise record.error(f"{column} holds half of a surrogate pair, which no tokenizer takes")
    return value if isinstance(value, str) else chats.read_messages(record, value)
