"""Read conversations as data sets write them, in the form that a chat template takes."""

import re
from typing import Any

from megatron_kl.data.parquet import without_filled_keys
from megatron_kl.data.records import Fields, Record

Messages = list[dict[str, Any]]
SYSTEM_COLUMNS = ("system", "system_prompt")
# LLaMA-Factory's names, ms-swift's, and OpenAI's former one.
_CALLS = ("function_call", "tool_call")
_RESULTS = ("observation", "tool_response", "function")
_SPEAKERS = {"human": "user", **dict.fromkeys(["gpt", "chatgpt", "bing", "bard", "model"], "assistant")}
_TEXT_PARTS = (None, "text", "input_text", "output_text")
_SERIALIZED = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']""", re.IGNORECASE)


def is_serialized(value: object) -> bool:
    """Return whether `value` is text that holds a list of messages, as a table's cell does."""
    return isinstance(value, str) and bool(_SERIALIZED.match(value))


def read_messages(record: Record, items: list[Any]) -> Messages:
    """Return OpenAI's messages or ShareGPT's turns as the former, under the row's system prompt if a user speaks.

    Each has a `role`, and text as its `content`. `tool_calls` are {"type": "function", "function": {"name",
    "arguments"}}, with an object as the arguments. Any other key that isn't null stays, such as `weight`.
    """
    messages: Messages = []
    for item in without_filled_keys(items):
        message = _message(Record(record.where, item))
        if message["role"] in _CALLS:  # it belongs to the assistant's turn, which may have begun with text or a call
            before = messages.pop() if messages and messages[-1]["role"] == "assistant" else {}
            calls = [*before.get("tool_calls", []), *_calls(Record(record.where, message), "content")]
            message = {**message, "role": "assistant", "content": "", **before, "tool_calls": calls}
        messages.append(message)
    for name in SYSTEM_COLUMNS:
        system = record.get(name)
        if isinstance(system, str) and system.strip() and any(message["role"] == "user" for message in messages):
            if messages[0]["role"] != "system":
                messages.insert(0, {"role": "system", "content": system})
            elif messages[0]["content"].strip() != system.strip():
                raise record.error(f"the column {name} and the chat's own system prompt differ: remove one")
    return messages


def _message(turn: Record) -> Fields:
    if "role" not in turn and "from" in turn:
        role = str(turn.get("from")).strip().lower()
        if role not in (known := ("system", "user", "assistant", "tool", *_SPEAKERS, *_CALLS, *_RESULTS)):
            raise turn.error(f"a turn is from {role!r:.40}, which isn't one of {', '.join(known)}")
        role = _SPEAKERS.get(role, role)
    else:
        role = str(turn.need("role")).strip().lower()
    replaced = ("from", "value", "tool_calls", "function_call")
    message = {name: value for name, value in turn.fields.items() if value is not None and name not in replaced}
    message["role"] = "tool" if role in _RESULTS else role
    if calls := [*_calls(turn, "tool_calls"), *_calls(turn, "function_call")]:
        message["tool_calls"] = calls
    name = "value" if "value" in turn and "content" not in turn else "content"
    message["content"] = "" if calls and name not in turn else _text(turn, name)
    return message


def _text(turn: Record, name: str) -> str:
    """Parts are joined, since a template that expects text would print their list."""
    content = turn.need(name)
    texts = []
    for item in content if isinstance(content, list) else [content]:
        part = Record(turn.where, item if isinstance(item, dict) else {"text": item})
        if part.get("type") not in _TEXT_PARTS:
            raise turn.error(f"a message has a part of the type {part.get('type')!r:.40}, and only text is read")
        texts.append(part.get("text") if "text" in part else part.get("value"))
        if not isinstance(texts[-1], str):
            raise turn.error(f"a message's {name} must be text, got {item!r:.60}")
    return "".join(texts)


def _calls(turn: Record, name: str) -> list[Fields]:
    """Read one tool call or a list of them. The whole, or only the arguments, may be JSON text."""
    given = turn.decoded(name) or []
    calls = []
    for call in given if isinstance(given, list) else [given]:
        if not isinstance(call, dict):
            raise turn.error(f"a tool call must be a JSON object with a name and arguments, got {call!r:.60}")
        call = call if "function" in call else {"function": call}
        function = Record(turn.where, call["function"])
        arguments = function.decoded("arguments" if "arguments" in function else "parameters") or {}
        if not isinstance(arguments, dict):
            raise turn.error(f"a tool call's arguments must be a JSON object, got {arguments!r:.60}")
        called = {"type": "function", "function": {"name": function.need("name"), "arguments": arguments}}
        calls.append(({"id": function.get("id")} if "id" in function else {}) | call | called)
    return calls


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
    if not (tools := _structure(record, "tools") or _structure(record, "functions")):
        return arguments
    if isinstance(tools, list):
        tools = [Record(record.where, {"tool": tool}).decoded("tool") for tool in tools]
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise record.error(f"tools must be a list of objects, or that list as JSON, got {tools!r:.60}")
    # ShareGPT's tools lack the wrapper that a served model sees.
    wrapped = [tool if {"type", "function"} & set(tool) else {"type": "function", "function": tool} for tool in tools]
    return {**arguments, "tools": wrapped}


def _structure(record: Record, name: str) -> Any:
    value = record.decoded(name)
    return None if isinstance(value, str) and value.strip() in ("", "null") else without_filled_keys(value)
