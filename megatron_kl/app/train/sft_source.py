"""Take batches for supervised fine-tuning from a file of chats, or of prompts and completions."""

import array
import functools
import random
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from megatron_kl._support import announce
from megatron_kl.app.conversations import Conversation, Encoder
from megatron_kl.app.model.batches import Example, check_max_tokens
from megatron_kl.app.model.folder import ModelFiles
from megatron_kl.app.options import TrainOptions
from megatron_kl.data.records import Record
from megatron_kl.data.rollouts import Rollout

FIELDS = ["loss_mask"]


class Stored(NamedTuple):
    """This is a `Conversation` in five bytes a token, since every rank holds the whole file."""

    where: str
    ids: "array.array[int]"
    scored: bytes

    def rollout(self) -> Rollout:
        whole = Conversation(self.where, self.ids.tolist(), list(self.scored))
        return Rollout(self.where, whole.prompt_ids, whole.response_ids, whole.loss_mask)


def _within_limit(whole: Conversation, limit: int, options: TrainOptions) -> Conversation | None:
    """Return what --long-prompts leaves of it, or None if that has nothing to score."""
    if len(whole.ids) <= limit:
        return whole
    if options.long_prompts == "error":
        raise ValueError(
            f"{whole.where}: the row has {len(whole.ids)} tokens, over the limit of {limit}. Raise "
            "--max-prompt-tokens, or set --long-prompts to skip, keep-start or keep-end."
        )
    part = slice(-limit, None) if options.long_prompts == "keep-end" else slice(limit)
    scored = [0, *whole.scored[part][1:]]
    if options.long_prompts == "skip" or not any(scored):
        return None
    length = len(scored) - scored[::-1].index(1)
    return Conversation(whole.where, whole.ids[part][:length], scored[:length])


def read_rows(path: str, options: TrainOptions, model: ModelFiles, vocab_size: int) -> list[list[Stored]]:
    """Return each row's sequences, all checked, and say what the file holds.

    A base model may not stop at the token that ends its template's turns. It will learn to, so `model` is told of it.
    """
    encoder = Encoder(
        model.tokenizer,
        model.stop_tokens(),
        template_arguments=options.template_arguments(),
        prompt_column=options.prompt_column,
        completion_column=options.answer_column,
        as_chat=options.chat,
    )
    limit = options.max_prompt_tokens or model.architecture.max_length
    rows = []
    skipped = 0
    cut = 0
    for sequences in encoder.read(Path(path)):
        kept = [part for whole in sequences if (part := _within_limit(whole, limit, options))]
        if not kept or (options.long_prompts == "skip" and kept != sequences):
            skipped += 1
            continue
        cut += kept != sequences
        for each in kept:
            Record(each.where, {}).check_vocabulary("the row", each.ids, vocab_size)
            check_max_tokens(each.where, Example(each.ids, [], {}), options, max_tokens=options.max_tokens)
        rows.append([Stored(each.where, array.array("i", each.ids), bytes(each.scored)) for each in kept])
    if skipped or cut:
        fate = f"over the limit of {limit} tokens: {skipped} skipped, and {cut} cut short"
        warnings.warn(f"{skipped + cut} row(s) of {path} are {fate}.", stacklevel=1)
    if not rows:
        raise ValueError(f"{path} holds no rows" + (f" within the limit of {limit} tokens" if skipped else ""))
    if not encoder.end_tokens <= model.stop_tokens():
        model.learnt_stop_tokens = model.stop_tokens() | encoder.end_tokens
    announce(_summary(path, rows))
    return rows


def _summary(path: str, rows: list[list[Stored]]) -> str:
    sequences = [each for row in rows for each in row]
    tokens = sum(len(each.ids) for each in sequences)
    scored = sum(each.scored.count(1) for each in sequences)
    summary = f"{path} holds {len(rows)} row(s) with {tokens} tokens, of which {scored} are scored."
    if len(sequences) == len(rows):
        return summary
    return f"{summary} The chat template rewrites earlier turns, so they take {len(sequences)} sequences."


def rollouts_of(rows: Sequence[list[Stored]]) -> list[Rollout]:
    return [each.rollout() for row in rows for each in row]


class SftSource:
    """A batch is `batch_size` rows. Each lap over them has its own order."""

    distils = False
    fields = FIELDS

    def __init__(self, options: TrainOptions, model: ModelFiles, vocab_size: int) -> None:
        self._options = options
        self.position = 0
        self._rows = read_rows(str(options.sft), options, model, vocab_size)
        self._order = functools.lru_cache(maxsize=1)(self._shuffled)
        epochs = options.steps * options.batch_size / len(self._rows)
        announce(f"{options.steps} step(s) of {options.batch_size} row(s) make {epochs:.3g} epoch(s).")

    def texts(self) -> Iterator[tuple[str, Sequence[int]]]:
        """Yield each sequence's place in the file, and its ids."""
        return ((each.where, each.ids) for row in self._rows for each in row)

    def _shuffled(self, lap: int) -> list[list[Stored]]:
        return random.Random(f"rows {self._options.seed} {lap}").sample(self._rows, len(self._rows))

    def next_batch(self, step: int) -> list[Rollout]:
        start = self.position
        self.position += self._options.batch_size
        places = (divmod(place, len(self._rows)) for place in range(start, self.position))
        return rollouts_of([self._order(lap)[index] for lap, index in places])
