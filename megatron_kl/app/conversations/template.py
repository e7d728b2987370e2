"""Find the assistant's turns in what a chat template writes.

A turn is what the template adds to the prompt for it, up to its end token. That is what the model has to generate, so
neither the turn's header nor a line break after its end belongs to it.
"""

import copy
import inspect
import itertools
import json
import re
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from megatron_kl._support import warn_once
from megatron_kl.app.conversations.rows import Chat
from megatron_kl.app.conversations.tool_calls import for_template
from megatron_kl.data import chats
from megatron_kl.data.chats import Messages
from megatron_kl.data.records import Fields, Record, as_bit

# The other parameters of apply_chat_template steer the call itself, so a file or a flag may not set them.
_TEMPLATE_PARAMETERS = ("tools", "documents")
_THINKING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_MARKS = re.compile(r"\{%-?\s*generation\s*-?%\}")
_ANOTHER = "Put a template that is made for training into the model's folder, as chat_template.jinja."


class Passage(NamedTuple):
    """`spans` has the start and the end of each scored part of `text`, in characters and in order."""

    text: str
    spans: list[tuple[int, int]]


def template_arguments(row: Record, tokenizer: Any, defaults: Fields) -> Fields:
    """Return the template's variables for this row, and refuse those that it would pass over."""
    thinks = as_bit(row.get("enable_thinking"))  # verl's column
    arguments = {
        **defaults,
        **({} if thinks is None else {"enable_thinking": bool(thinks)}),
        **chats.template_arguments(row),
    }
    if not arguments:
        return arguments
    parameters = inspect.signature(tokenizer.apply_chat_template).parameters
    template = tokenizer.get_chat_template(tools=arguments.get("tools"))
    for name in arguments:
        if name in parameters and name not in _TEMPLATE_PARAMETERS:
            raise row.error(f"chat_template_kwargs sets {name}, which isn't a variable of the template: remove it")
        if re.search(rf"\b{re.escape(name)}\b", template):
            continue
        if name in _TEMPLATE_PARAMETERS and arguments[name]:
            raise row.error(
                f"the chat template would leave this prompt's {name} out. Put them into a message, or use a model "
                "whose template takes them."
            )
        warn_once(f"The chat template never mentions {name}, so that has no effect on the prompts.")
    return arguments


class Template:
    """`stop_tokens` has the ids at which the model's generation ends, and `defaults` the template's variables."""

    def __init__(self, tokenizer: Any, stop_tokens: Collection[int], defaults: Fields) -> None:
        self._tokenizer = tokenizer
        self._defaults = defaults
        added = tokenizer.added_tokens_decoder
        self._stops = [added[token].content for token in stop_tokens if token in added]
        self._specials = tuple(token.content for token in added.values() if token.special)
        self._complete: set[tuple[str, ...]] = set()  # the shapes of chats of which nothing is left out

    def passages(self, row: Record, chat: Chat) -> list[Passage]:
        """Return texts in which each scored turn comes once, after exactly the prompt that would ask for it.

        That is one text, unless the template rewrites a turn when others follow, as Qwen3's drops the thinking.
        """
        if not self._tokenizer.chat_template:
            raise row.error(f"chat messages need a chat template, and the model has none. {_ANOTHER}")
        if chat.scored[0]:
            raise row.error("the chat starts with the assistant's turn, which nothing asks for: give that weight 0")
        arguments = template_arguments(row, self._tokenizer, self._defaults)
        spelled = for_template(chat.messages, self._tokenizer, arguments)
        passages: list[Passage] = []
        seen = 0
        for index in (index for index, scored in enumerate(chat.scored) if scored):
            messages = spelled[: index + 1]
            prompt = self._render(row, messages[:-1], arguments, asks=True)
            text = self._render(row, messages, arguments)
            self._check_is_complete(row, messages, arguments, start=seen)
            if not text.startswith(prompt):
                raise row.error(
                    f"the chat template doesn't write message {index + 1} as a continuation of its prompt, which ends "
                    f"with {prompt[-40:]!r}, so the assistant's tokens can't be told apart. {_ANOTHER}"
                )
            end = len(prompt) + self._turn_length(row, prompt, text[len(prompt) :], messages[-1])
            earlier = passages.pop().spans if passages and prompt.startswith(passages[-1].text) else []
            start = self._first_marked(messages, arguments, start=len(prompt), end=end)
            passages.append(Passage(text[:end], [*earlier, (start, end)]))
            seen = index + 1
        return passages

    def _render(self, row: Record, messages: Messages, arguments: Fields, *, asks: bool = False) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=asks, **arguments
            )
        except Exception as error:  # a template is a program, and raises what it likes
            raise row.error(f"the chat template refused these messages: {error!s:.300}") from None

    def _first_marked(self, messages: Messages, arguments: Fields, *, start: int, end: int) -> int:
        """Return where the template's own marks begin the turn, which may be after a header that its prompt lacks."""
        if not _MARKS.search(self._tokenizer.get_chat_template(tools=arguments.get("tools"))):
            return start
        encoded = self._tokenizer.apply_chat_template(
            messages,
            return_dict=True,
            return_assistant_tokens_mask=True,
            tokenizer_kwargs={"return_offsets_mapping": True, "verbose": False},
            **arguments,
        )
        marked = itertools.compress(encoded["offset_mapping"], encoded["assistant_masks"])
        # A token of spaces may be trimmed to no width, at its end.
        return next((max(start, min(first, last - 1)) for first, last in marked if start < last <= end), start)

    def _turn_length(self, row: Record, prompt: str, turn: str, message: Fields) -> int:
        """Return the characters up to the end of the first stop token that isn't the message's own text."""
        own = json.dumps(message, ensure_ascii=False, default=str)
        ends = [
            match.end() for stop in self._stops for match in list(re.finditer(re.escape(stop), turn))[own.count(stop) :]
        ]
        if ends:
            return min(ends)
        # A base model's stop tokens often lack its template's. But one that ends the prompt too is a header's.
        if any(turn.rstrip().endswith(token) and not prompt.rstrip().endswith(token) for token in self._specials):
            return len(turn.rstrip())
        raise row.error(
            f"the chat template puts no end token after the assistant's turn, {turn[-40:]!r}, so the model wouldn't "
            f"learn to stop. {_ANOTHER}"
        )

    def _check_is_complete(self, row: Record, messages: Messages, arguments: Fields, *, start: int) -> None:
        """Templates pass over roles and fields that they don't know. So mark those from `start` on, and look."""
        fresh = copy.deepcopy(messages[start:])
        marks = [mark for index, message in enumerate(fresh, start) for mark in _mark(message, index)]
        marks += _mark_thinking(fresh[-1], len(messages) - 1)  # a template may drop that of earlier turns
        shape = (repr({**arguments, "tools": bool(arguments.get("tools"))}), *itertools.chain(*marks))
        if shape in self._complete:
            return
        text = self._render(row, [*messages[:start], *fresh], arguments)
        for mark, name in marks:
            if mark not in text:
                raise row.error(f"the chat template leaves out {name}. Remove that, or use a template that writes it.")
        self._complete.add(shape)


def _mark(message: Fields, index: int) -> Iterator[tuple[str, str]]:
    """Add a mark to the text and the calls of `message`, and yield each with that part's name."""
    whose = f"of message {index + 1}, whose role is {message['role']!r:.40}"
    if message["content"].strip():
        message["content"] += f"mark_{index}_content_end"
        yield f"mark_{index}_content_end", f"the content {whose}"
    for number, call in enumerate(message.get("tool_calls") or []):
        call["function"]["name"] = f"mark_{index}_call_{number}_end"
        yield f"mark_{index}_call_{number}_end", f"tool call {number + 1} {whose}"


def _mark_thinking(message: Fields, index: int) -> Iterator[tuple[str, str]]:
    """The fields share a mark, since engines give the same thinking under several names."""
    for name in _THINKING_FIELDS:
        if isinstance(message.get(name), str) and message[name].strip():
            message[name] += "mark_field_end"
            yield "mark_field_end", f"the {name} of message {index + 1}"
    if re.search(r"(?<!<think>)(?<=\S)\s*</think>", message["content"]):
        message["content"] = message["content"].replace("</think>", "mark_think_end</think>", 1)
        yield "mark_think_end", f"the thinking of message {index + 1}"
