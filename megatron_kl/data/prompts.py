"""Read a file's prompts, as text, chat messages or token ids."""

import dataclasses
import json
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from megatron_kl._support import announce
from megatron_kl.data import chats, columns, masks, tables
from megatron_kl.data.chats import Messages
from megatron_kl.data.records import Record, as_number, is_blank, normal_key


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
    reward_columns: Collection[str] = (),
    chat: bool = False,
    continue_assistant: bool = False,
) -> list[Prompt]:
    """Return every prompt in the file's order, and say how the file was read.

    `prompt_column` may join several with "+". `chat` says that text will go through a chat template.
    """
    named = prompt_column.split("+") if prompt_column else []
    table = tables.open_table(path, named or [*columns.PROMPT_COLUMNS, "custom_id"])
    records = [_record(where, row) for where, row in table.rows]
    if not records:
        raise ValueError(f"{path} holds no prompts")
    for name in (*named, *filter(None, [answer_column])):
        if all(record.find(name) is None for record in records):
            records[0].need(name)
    sources = named or columns.prompt_columns(records)
    answer = answer_column or columns.answer_column(records, needed=needs_answer)
    # If all rows have one prompt, the questions lie in a column that differs.
    varying = {name for record in records for name, value in record.fields.items() if value != records[0].get(name)}
    telling = varying if varying.isdisjoint(sources) else ()

    prompts = []
    dropped = 0
    for record in records:
        prompt = _prompt(record, sources, answer, chat=chat)
        if not named:
            templated = ["tools", "functions"] if chat or isinstance(prompt.content, list) else []
            used = [*map(normal_key, [answer, *reward_columns]), *templated]
            columns.check_whole(record, prompt.content or prompt.ids, chosen=sources, used=used, telling=telling)
        continues = continue_assistant or record.flag("continue_final_message")
        if isinstance(prompt.content, list) and prompt.ends_with_assistant and not continues:
            prompt = dataclasses.replace(prompt, content=chats.without_last_answer(record, prompt.content))
            dropped += 1
        prompts.append(prompt)

    turns = f" The assistant's last turn is dropped from {dropped}; --assistant-turn continue keeps it."
    announce(
        f"{path} is read as {table.container}, and holds {len(prompts)} prompt(s). The prompt is {'+'.join(sources)}, "
        f"and {f'the answer is {answer}' if answer else 'no answer is chosen'}.{turns if dropped else ''}"
    )
    return prompts


def _record(where: str, row: Any) -> Record:
    record = Record(where, {"prompt": row} if isinstance(row, str | list) else row)
    if "custom_id" in record and isinstance(body := record.decoded("body"), dict):  # OpenAI's batch input
        around = {name: value for name, value in record.fields.items() if name != "body"}
        return Record(where, {**around, **Record(where, body).fields})
    return record


def _prompt(record: Record, sources: Sequence[str], answer: str | None, *, chat: bool) -> Prompt:
    column = sources[0]
    others = {name: value for name, value in record.fields.items() if name != normal_key(column)}
    if answer is not None:
        others.pop("answer", None)
        given = record.find(answer)
        if isinstance(given, str) or not is_blank(given):  # verl's rewards may take an empty text
            others["answer"] = given
    is_index = as_number(others.get("answer")) is not None
    if (value := columns.joined(record, sources, numbered=is_index) if sources[1:] else record.find(column)) is None:
        record.need(column)
    cell = Record(record.where, {column: value})
    if normal_key(column).endswith("_ids") or (isinstance(value, list) and value and isinstance(value[0], int)):
        return Prompt(record.where, None, masks.unpadded_prompt(record, cell.token_ids(column)), others)
    if chats.is_serialized(value) and not isinstance(value := cell.decoded(column), list):
        raise record.error(f"{column} looks like chat messages, but is neither JSON nor a Python list")
    if not isinstance(value, str | list):
        raise record.error(f"{column} must be text or a list of messages, got {value!r:.60}")
    if not value or is_blank(value):
        raise record.error(f"{column} is empty")
    if re.search("[\ud800-\udfff]", json.dumps(value, ensure_ascii=False, default=str)):
        raise record.error(f"{column} holds half of a surrogate pair, which no tokenizer takes")
    if isinstance(value, str) and chat and any(record.get(name) for name in {*chats.SYSTEM_COLUMNS} - {*sources}):
        value = [{"role": "user", "content": value}]
    return Prompt(record.where, value if isinstance(value, str) else chats.read_messages(record, value), None, others)
