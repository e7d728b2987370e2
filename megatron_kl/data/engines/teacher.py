"""Make an engine's top logprobs a rollout's teacher: those of the tokens that it generated, or of its prompt."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from megatron_kl._support import warn_once
from megatron_kl.data.records import Fields, Record

Position = list[tuple[Any, Any]]  # (id, logprob) of one token's likeliest alternatives, unchecked


@dataclasses.dataclass(frozen=True, kw_only=True)
class RawTopLogprobs:
    """RawTopLogprobs are the top logprobs that a row holds. They are parsed only if they become the teacher.

    Attributes:
        positions: An entry for each token, up to the last one.
        tokens: The tokens that those belong to, if the engine says.
        token_logprobs: Their own logprobs, if the engine gives those apart.
        top_k: The k that was asked for, if the engine appends a token that isn't among its top k.
        tempered: Whether they are from after the sampling temperature. A prompt's never are.
        truncated: Whether they are from after top-p and top-k.
    """

    positions: Callable[[], list[Position]]
    tokens: Callable[[], list[int]] | None = None
    token_logprobs: Callable[[], list[Any]] | None = None
    top_k: Callable[[], int] | None = None
    tempered: bool = False
    truncated: bool = False


def choose(record: Record, by_kind: Mapping[str, RawTopLogprobs], wanted: str) -> str | None:
    """Return the kind of top logprobs that becomes the teacher. `wanted` is a kind, or "auto"."""
    if wanted != "auto" and wanted not in by_kind:
        raise record.error(f"--teacher-logprobs is {wanted}, but this row has no top logprobs of its {wanted} tokens")
    if wanted == "auto" and len(by_kind) > 1:
        raise record.error(
            "this row has top logprobs of both its prompt and its generated tokens: choose with --teacher-logprobs"
        )
    return next(iter(by_kind), None) if wanted == "auto" else wanted


def fields_from_generated(top: RawTopLogprobs, *, temperature: float) -> Fields:
    """`temperature` is the one that the engine sampled at."""
    if top.truncated:
        warn_once("The teacher's logprobs are from after top-p or top-k, so the student learns that cut distribution.")
    return _fields(top.positions(), temperature=temperature if top.tempered else 1.0)


def fields_from_scored_rollout(
    record: Record, top: RawTopLogprobs, *, prompt: list[int], response: list[int]
) -> Fields:
    """Return the teacher's fields for a rollout whose prompt and response together were the teacher's prompt."""
    return _fields(_aligned(record, top, [*prompt, *response], response_length=len(response)), temperature=1.0)


def fields_for_sampled_rest(record: Record, top: RawTopLogprobs, *, prompt: list[int], response: list[int]) -> Fields:
    """Return `fields_from_scored_rollout` with each token's own logprob, and ids that don't depend on that token."""
    positions = _aligned(record, top, [*prompt, *response], response_length=len(response))
    if top.token_logprobs is not None:
        given = top.token_logprobs()
        own = ([None] * len(response) + given)[len(given) :]
    else:
        by_id = [{str(token): logprob for token, logprob in position} for position in positions]
        own = [logprobs.get(str(token)) for logprobs, token in zip(by_id, response, strict=True)]
    if top.top_k is not None:
        k = top.top_k()
        if any(len(position) > k + 1 for position in positions):
            raise record.error(
                "prompt_logprobs has lists of many lengths, so nothing shows which tokens vLLM appended to its top k. "
                "Keep them as it wrote them."
            )
        positions = [
            [entry for entry in position if len(position) <= k or str(entry[0]) != str(token)]
            for position, token in zip(positions, response, strict=True)
        ]
    return {**_fields(positions, temperature=1.0), "ref_logprobs": own}


def fields_from_scored_prompt(record: Record, top: RawTopLogprobs, *, prompt: list[int]) -> Fields:
    """Return the fields for an engine's response alone. The rollout is its prompt, split at the row's prompt_length."""
    if "prompt_length" in record:
        start = record.number("prompt_length")
        if not (start.is_integer() and 1 <= start <= len(prompt)):
            raise record.error(f"prompt_length {start:g} doesn't fit the {len(prompt)} tokens that the teacher scored")
    else:
        start = len(prompt) - sum(map(bool, _aligned(record, top, prompt, response_length=None)))
        warn_once(
            "A teacher's response has prompt logprobs and no prompt_length, so every prompt token that it scored is "
            "trained on, and none that it generated."
        )
    ids = {"prompt_ids": prompt[: int(start)], "response_ids": prompt[int(start) :]}
    no_sampler_fields = dict.fromkeys(["logprobs", "logprobs_fault", "keep_ids"])
    teacher = fields_from_scored_rollout(record, top, prompt=ids["prompt_ids"], response=ids["response_ids"])
    return {**ids, **no_sampler_fields, **teacher}


def _aligned(record: Record, top: RawTopLogprobs, text: list[int], *, response_length: int | None) -> list[Position]:
    """Return the entries of the last `response_length` tokens of `text`, or all, once they are known to be about it."""
    positions = top.positions()
    if top.tokens is None:  # vLLM has an entry for every token, with that token in it
        listed = ({str(token) for token, _ in position} for position in positions)
        fits = len(positions) == len(text) and all(
            not ids or str(t) in ids for ids, t in zip(listed, text, strict=True)
        )
    else:
        tokens = top.tokens()
        fits = len(tokens) == len(positions) and tokens == text[len(text) - len(tokens) :]
    if not fits:
        raise record.error(f"the teacher's {len(positions)} prompt logprobs aren't those of these {len(text)} tokens")
    if response_length is None:
        return positions
    return ([[] for _ in range(response_length)] + positions)[len(positions) :]


def _fields(positions: list[Position], *, temperature: float) -> Fields:
    return {
        "ref_top_ids": [[token for token, _ in position] for position in positions],
        "ref_top_logprobs": [[logprob for _, logprob in position] for position in positions],
        "ref_top_temperature": temperature,
    }
