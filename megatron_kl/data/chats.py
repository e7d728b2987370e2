"""Read conversations as data sets write them, in the form that a chat template takes."""

import re
from typing import Any

from megatron_kl.data.parquet import without_filled_keys
from megatron_kl.data.records import Fields, Record

Messages = list[dict[str, Any]]
_SHAREGPT_ROLES = {
    **dict.fromkeys(["human", "user"], "user"),
    **dict.fromkeys(["gpt", "chatgpt", "bing", "bard", "model", "assistant"], "assistant"),
    **dict.fromkeys(["observation", "tool"], "tool"),
    "system": "system",
}
_TEXT_PARTS = (None, "text", "input_text", "output_text")
_SERIALIZED = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']""", re.IGNORECASE)


def is_serialized(value: object) -> bool:
    """Return whether `value` is text that holds a list of messages, as a table's cell does."""
    return isinstance(value, str) and bool(_SERIALIZED.match(value))


def read_messages(record: Record, items: list[Any]) -> Messages:
    """Read OpenAI's messages or ShareGPT's turns. ShareGPT keeps its system prompt in a column."""
    turns = [Record(record.where, item) for item in without_filled_keys(items)]
    messages = list(map(_message, turns))
    if "from" in turns[0] and isinstance(system := record.get("system"), str) and system.strip():
        return messages if messages[0]["role"] == "system" else [{"role": "system", "content": system}, *messages]
    return messages


def _message(turn: Record) -> Fields:
    if "role" not in turn and "from" in turn:
        speaker = str(turn.get("from")).strip().lower()
        if speaker not in _SHAREGPT_ROLES:
            raise turn.error(f"a turn is from {speaker!r:.40}, which isn't one of {', '.join(_SHAREGPT_ROLES)}")
        return {"role": _SHAREGPT_ROLES[speaker], "content": _text(turn, "value")}
    if not isinstance(role := turn.need("role"), str):
        raise turn.error(f"a message's role must be text, got {role!r:.60}")
    message = {name: value for name, value in turn.fields.items() if value is not None}
    message["role"] = role.strip().lower()
    if "content" in turn or "tool_calls" not in turn:
        message["content"] = _text(turn, "content")
    return message


def _text(turn: Record, name: str) -> str:
    """Parts are joined, since a template that expects text would print their list."""
    content = turn.need(name)
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise turn.error(f"a message's {name} must be text, got {content!r:.60}")
    parts = [Record(turn.where, {"text": part} if isinstance(part, str) else part) for part in content]
    for part in parts:
        if part.get("type") not in _TEXT_PARTS or not isinstance(part.get("text"), str):
            raise turn.error(f"a message has a part that isn't text, and only text is read: {part.raw!r:.60}")
    return "".join(part.get("text") for part in parts)


def without_last_answer(record: Record, messages: Messages) -> Messages:
    """Return the messages without the assistant's turns at the end."""
    kept = list(messages)
    while kept and kept[-1]["role"] == "assistant":
        kept.pop()
    if all(message["role"] == "system" for message in kept):
        raise record.error("nothing is asked before the assistant's turn: pass --assistant-turn continue")
    return kept


def template_arguments(record: Record) -> Fields:
    """Return what the row gives a template besides its messages: its chat_template_kwargs, and its tools."""
    arguments = _structure(record, "chat_template_kwargs") or {}
    if not isinstance(arguments, dict):
        raise record.error(f"chat_template_kwargs must be an object, got {arguments!r:.60}")
    if not (tools := _structure(record, "tools")):
        return arguments
    if isinstance(tools, list):
        tools = [Record(record.where, {"tool": tool}).decoded("tool") for tool in tools]
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise record.error(f"tools must be a list of objects, or that list as JSON, got {tools!r:.60}")
    return {**arguments, "tools": tools}


def _structure(record: Record, name: str) -> Any:
    value = record.decoded(name)
    return None if isinstance(value, str) and value.strip() in ("", "null") else without_filled_keys(value)
