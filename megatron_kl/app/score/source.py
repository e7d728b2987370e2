"""Read `score`'s file as rollouts, whether it holds ids, conversations or plain text."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal

from megatron_kl._support import announce
from megatron_kl.app import conversations
from megatron_kl.app.model.folder import ModelFiles
from megatron_kl.app.options import ScoreOptions
from megatron_kl.app.options.job import parse_template_arguments
from megatron_kl.data import formats, tables
from megatron_kl.data.records import Fields, Record, as_number, normal_key, with_fields
from megatron_kl.data.rollouts import COLUMNS, Rollout, read_rollouts
from megatron_kl.flags import flag

Kind = Literal["rollouts", "conversations", "text"]
_DEFAULT_WINDOW = 2048  # where neither model states a context
_OWN_OPTIONS: dict[Kind, tuple[str, ...]] = {
    "rollouts": ("retokenize", "vllm_logprobs", "reward_key"),
    "conversations": ("prompt_column", "answer_column", "chat", "chat_template_kwargs"),
    "text": ("text_column", "window"),
}


def _has_ids(record: Record) -> bool:
    """Without these two columns no dump of text fits, and a number under `tokens` is only a count."""
    kept = {k: v for k, v in record.fields.items() if k not in ("completion", "output") and as_number(v) is None}
    with contextlib.suppress(ValueError):
        formats.shape_of(Record(record.where, kept))
        return True
    return False


def _kind_of(where: str, row: Any, options: ScoreOptions) -> Kind:
    """A file's first row decides, unless a flag names a column."""
    if isinstance(row, str) or options.text_column:
        return "text"
    if isinstance(row, list):  # a chat's messages, or a batch of an engine's responses
        is_chat = bool(row) and any(name in Record(where, row[0]) for name in ("role", "from"))
        return "conversations" if is_chat else "rollouts"
    record = Record(where, row)
    if options.prompt_column or options.answer_column:
        return "conversations"
    if options.retokenize or _has_ids(record):
        return "rollouts"
    if conversations.is_conversation(record):
        return "conversations"
    if "text" in record.fields:
        return "text"
    raise record.error(
        f"found no messages, prompt and completion, text, or prompt_ids and response_ids among "
        f"{', '.join(map(str, record.raw))}. Name the columns with --text-column, or with --prompt-column and "
        "--answer-column. verl's dumps of text need --retokenize."
    )


class Source:
    """Each call of `rollouts` reads the file anew, and holds one row at a time."""

    def __init__(self, options: ScoreOptions, model: ModelFiles, other: ModelFiles, *, vocab_size: int) -> None:
        self._options = options
        self._path = Path(str(options.rollouts))
        self._models = model, other
        self._vocab_size = vocab_size
        named = options.text_column or options.prompt_column or options.answer_column
        self._columns = [named] if named else list(dict.fromkeys([*conversations.COLUMNS, "text", *COLUMNS]))
        table = tables.open_table(self._path, self._columns)
        self._container = table.container
        if (first := next(table.rows, None)) is None:
            raise ValueError(f"{self._path} holds no rollouts, conversations or text")
        self._kind = _kind_of(*first, options)
        for kind, names in _OWN_OPTIONS.items():
            if kind != self._kind and (given := [name for name in names if getattr(options, name)]):
                raise ValueError(f"{flag(given[0])} is for {kind}, but {self._path} holds {self._kind}")

    @functools.cached_property
    def tokenizing(self) -> ModelFiles:
        """This is the policy, unless only the reference has a tokenizer, or the template that conversations need."""
        able = [model for model in self._models if model.has_tokenizer] or [self._models[0]]
        if self._kind == "conversations":
            return next((model for model in able if model.tokenizer.chat_template), able[0])
        return able[0]

    def rollouts(self, *, quiet: bool) -> Iterator[Rollout]:
        """Unless `quiet`, say how the file is read."""
        say: Callable[[str], None] = functools.partial(announce, on_this_rank=not quiet)
        if self._kind == "conversations":
            return self._conversations(say)
        return self._texts(say) if self._kind == "text" else self._dumped(quiet=quiet)

    def _dumped(self, *, quiet: bool) -> Iterator[Rollout]:
        options = self._options
        tokenize = None
        if options.retokenize:
            tokenize = functools.partial(self.tokenizing.tokenizer.encode, add_special_tokens=False)
        reading = formats.ReadOptions(
            temperature=options.temperature,
            vllm_logprobs=options.vllm_logprobs,
            reward_key=options.reward_key,
            tokenize=tokenize,
            uses_reference=False,
        )
        return read_rollouts(self._path, vocab_size=self._vocab_size, options=reading, quiet=quiet)

    def _conversations(self, say: Callable[[str], None]) -> Iterator[Rollout]:
        options = self._options
        encoder = conversations.Encoder(
            self.tokenizing.tokenizer,
            self.tokenizing.stop_tokens(),
            template_arguments=parse_template_arguments(options.chat_template_kwargs),
            prompt_column=options.prompt_column,
            completion_column=options.answer_column,
            as_chat=options.chat,
        )
        say(
            f"{self._path} is read as {self._container}, and holds conversations. Their answers are scored, as the "
            f"tokenizer of {self.tokenizing.name} writes them."
        )
        for where, row in tables.open_table(self._path, self._columns).rows:
            record = Record(where, {"messages": row} if isinstance(row, list) else row)
            for each in encoder.encode(record):
                yield self._rollout(record, each.prompt_ids, each.response_ids, loss_mask=each.loss_mask)

    def _texts(self, say: Callable[[str], None]) -> Iterator[Rollout]:
        column = self._options.text_column or "text"
        contexts = [model.context for model in self._models if model.context]
        window = self._options.window or min(contexts, default=_DEFAULT_WINDOW)
        say(f"{self._path} is read as {self._container}, and holds text. It is scored in windows of {window} tokens.")
        too_short = 0
        for where, row in tables.open_table(self._path, self._columns).rows:
            record = Record(where, {column: row} if isinstance(row, str) else row)
            parts = list(_windows(*_text_ids(record, column, self.tokenizing.tokenizer), window=window))
            too_short += not parts
            others = {name: value for name, value in record.raw.items() if normal_key(name) != normal_key(column)}
            for number, (prompt, response) in enumerate(parts, 1):
                if len(parts) > 1:  # or every window's line would hold the whole text
                    record = Record(f"{where}, window {number}", with_fields(others, {"window": number}))
                yield self._rollout(record, prompt, response, loss_mask=[1] * len(response))
        if too_short:
            say(f"{too_short} row(s) are blank, or a single token that nothing predicts, and so get no line.")

    def _rollout(self, record: Record, prompt: list[int], response: list[int], *, loss_mask: list[int]) -> Rollout:
        record.check_vocabulary("the tokenized row", [*prompt, *response], self._vocab_size)
        ids: Fields = {"prompt_ids": prompt, "response_ids": response, "loss_mask": loss_mask}
        return Rollout(where=record.where, **ids, fields=with_fields(record.raw, ids))


def _text_ids(record: Record, column: str, tokenizer: Any) -> tuple[list[int], list[int]]:
    """Return what the tokenizer puts before any text, such as a BOS, and the text's own tokens."""
    text = record.find(column)
    if text is None and normal_key(column) in record.fields:  # a table's empty cell
        return [], []
    if not isinstance(text, str):
        raise record.error(f"{column} must be text, got {text!r:.60}. The row has: {', '.join(map(str, record.raw))}")
    if re.search("[\ud800-\udfff]", text):
        raise record.error("the row holds half of a surrogate pair, which no tokenizer takes")
    encoded = tokenizer(text if text.strip() else "", return_special_tokens_mask=True, verbose=False)
    added = encoded["special_tokens_mask"]
    own = [token for token, is_added in zip(encoded["input_ids"], added, strict=True) if not is_added]
    opening = encoded["input_ids"][: added.index(0)] if own else []
    return opening, own[len(opening) :] if own[: len(opening)] == opening else own


def _windows(opening: list[int], ids: list[int], *, window: int) -> Iterator[tuple[list[int], list[int]]]:
    """Yield prompts and responses of up to `window` tokens together, which score once each token that follows another.

    Every prompt is `opening`, and then the token before its response.
    """
    if window < len(opening) + 2:
        raise ValueError(f"a window of {window} token(s) leaves none to score: raise --window")
    begin = 0 if opening else 1
    while begin < len(ids):
        prompt = [*opening, *ids[max(begin - 1, 0) : begin]]
        end = begin + window - len(prompt)
        yield prompt, ids[begin:end]
        begin = end
