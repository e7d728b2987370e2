"""Tokenize a file's conversations, and mask all but the assistant's tokens."""

import bisect
import dataclasses
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from megatron_kl._support import warn_once
from megatron_kl.app.conversations import rows
from megatron_kl.app.conversations.template import Passage, Template
from megatron_kl.data import chats, tables
from megatron_kl.data.records import Fields, Record


@dataclasses.dataclass(frozen=True)
class Conversation:
    """`scored` has a 0 or 1 for each of `ids`. The first token is never scored, and the last always is."""

    where: str
    ids: list[int]
    scored: list[int]

    @property
    def prompt_ids(self) -> list[int]:
        """Return the ids before the first scored token."""
        return self.ids[: self.scored.index(1)]

    @property
    def response_ids(self) -> list[int]:
        return self.ids[self.scored.index(1) :]

    @property
    def loss_mask(self) -> list[int]:
        """Return a 0 or 1 for each of `response_ids`."""
        return self.scored[self.scored.index(1) :]


class Encoder:
    """An Encoder reads rows with one tokenizer.

    Args:
        tokenizer: The model's, from transformers.
        stop_tokens: The ids at which the model's generation ends, besides the tokenizer's end token.
        template_arguments: Variables of the chat template. A row's own come first.
        prompt_column: The column of the chat or the prompt, if its name isn't a usual one. "+" joins several.
        completion_column: That of the completion.
        as_chat: Put a prompt and a completion that are both text through the chat template too.

    Attributes:
        end_tokens: The ids with which the template has ended the chats so far.
    """

    def __init__(
        self,
        tokenizer: Any,
        stop_tokens: Collection[int] = (),
        *,
        template_arguments: Fields | None = None,
        prompt_column: str | None = None,
        completion_column: str | None = None,
        as_chat: bool = False,
    ) -> None:
        if not tokenizer.is_fast:
            raise ValueError("masks need to know each token's place in the text: give the model a tokenizer.json")
        self.end_tokens: set[int] = set()
        self._tokenizer = tokenizer
        self._stops = [token for token in (tokenizer.eos_token_id, *sorted(stop_tokens)) if token is not None]
        self._swallows_spaces = {index for index, token in tokenizer.added_tokens_decoder.items() if token.rstrip}
        self._has_template_arguments = bool(template_arguments)
        self._template = Template(tokenizer, self._stops, template_arguments or {})
        self._prompt_column = prompt_column
        self._completion_column = completion_column
        self._as_chat = as_chat

    def read(self, path: Path) -> Iterator[list[Conversation]]:
        """Yield what `encode` makes of each row, without holding the file."""
        columns = self._prompt_column.split("+") if self._prompt_column else rows.COLUMNS
        for where, row in tables.open_table(path, columns).rows:
            yield self.encode(Record(where, {"messages": row} if isinstance(row, list) else row))

    def encode(self, record: Record) -> list[Conversation]:
        """Return the row's sequence, or several if its template rewrites earlier turns. No turn is scored twice."""
        row = rows.read_row(
            record, prompt_column=self._prompt_column, completion_column=self._completion_column, as_chat=self._as_chat
        )
        if isinstance(row, rows.Completion):
            return [self._completion(record, row)]
        sequences = [self._tokenize(record, passage) for passage in self._template.passages(record, row)]
        self.end_tokens.update(each.ids[-1] for each in sequences)
        return sequences

    def _completion(self, record: Record, row: rows.Completion) -> Conversation:
        arguments = chats.template_arguments(record)
        if arguments.get("tools"):
            raise record.error("the row has tools, which only a chat template writes: give it as messages")
        if self._has_template_arguments or arguments:
            warn_once("chat_template_kwargs have no effect on text without --chat.")
        text = row.prompt + row.completion
        plain = self._tokenize(record, Passage(text, [(len(row.prompt), len(text))]), with_opening=True)
        if not self._stops or plain.ids[-1] in self._stops:
            return plain
        return Conversation(record.where, [*plain.ids, self._stops[0]], [*plain.scored, 1])

    def _tokenize(self, record: Record, passage: Passage, *, with_opening: bool = False) -> Conversation:
        """A token is scored if any of its characters is. `with_opening` adds any BOS that the text lacks."""
        if re.search("[\ud800-\udfff]", passage.text):
            raise record.error("the row holds half of a surrogate pair, which no tokenizer takes")
        encoded = self._tokenizer(
            passage.text,
            add_special_tokens=with_opening,
            return_offsets_mapping=True,
            return_special_tokens_mask=True,
            verbose=False,
        )
        places = [index for index, added in enumerate(encoded["special_tokens_mask"]) if not added]
        own = [encoded["input_ids"][index] for index in places]
        opening = encoded["input_ids"][: places[0]] if places else []
        if own[: len(opening)] == opening:
            opening = []
        starts = [start for start, _ in passage.spans]
        scored = [0] * len(opening)
        for token, (start, end) in zip(own, (encoded["offset_mapping"][index] for index in places), strict=True):
            if token in self._swallows_spaces:  # as Phi's header does, which those don't make the assistant's
                end = start + len(passage.text[start:end].rstrip())
            span = bisect.bisect_left(starts, end) - 1  # the last that starts before the token ends
            # A tokenizer may trim a token of spaces to no width, at its end.
            scored.append(int(span >= 0 and min(start, end - 1) < passage.spans[span][1]))
        if not any(scored) or scored[0]:
            raise record.error("the prompt and the answer must each have a token of their own")
        length = len(scored) - scored[::-1].index(1)
        return Conversation(record.where, [*opening, *own][:length], scored[:length])
