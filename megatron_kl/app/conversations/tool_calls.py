"""Give a template the arguments of tool calls in the form that it writes correctly.

Most want an object, and would escape text twice. DeepSeek's want JSON text.
"""

import contextlib
import copy
import functools
import json
from typing import Any

from megatron_kl.data.chats import Messages
from megatron_kl.data.records import Fields

_CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "f", "arguments": {"trial": "value"}}}
_TRIAL: Messages = [
    {"role": "user", "content": "?"},
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": "!", "name": "f", "tool_call_id": _CALL["id"]},
]


def for_template(messages: Messages, tokenizer: Any, variables: Fields) -> Messages:
    """The tools among the template's `variables` may choose one of several templates."""
    if not any("tool_calls" in message for message in messages):
        return messages
    template = tokenizer.get_chat_template(tools=variables.get("tools"))
    return _with_text_arguments(messages) if _wants_text(tokenizer, template) else messages


def _with_text_arguments(messages: Messages) -> Messages:
    messages = copy.deepcopy(messages)
    for message in messages:
        for call in message.get("tool_calls", []):
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False, default=str)
    return messages


@functools.lru_cache(maxsize=8)
def _wants_text(tokenizer: Any, template: str) -> bool:
    """Such a template writes text as it is, and either fails on an object or prints it as Python does."""

    def written(messages: Messages) -> str:
        with contextlib.suppress(Exception):  # a template is a program, and raises what it likes
            return tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False)
        return ""

    of_object = written(_TRIAL)
    is_wrong = not of_object or "{'trial': 'value'}" in of_object
    return is_wrong and '{"trial": "value"}' in written(_with_text_arguments(_TRIAL))
