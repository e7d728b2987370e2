"""Read vLLM's chat, completions and generate responses. A `choice` also has the fields of the response around it."""

import re
from typing import Any

from megatron_kl.data.records import Fields, Record, as_number
from megatron_kl.data.token_sets import Position


def fields(choice: Record, *, temperature: float, mode: str | None) -> Fields:
    """`mode` is the server's logprobs_mode, "raw" or "processed", if the user has said it."""
    if "token_ids" not in choice:
        raise choice.error("this response has no token ids: ask vLLM for them with return_token_ids")
    rollout: Fields = {"prompt_ids": choice.token_ids("prompt_token_ids")}
    rollout["response_ids"] = choice.token_ids("token_ids")
    truncated = "sampling_mask" in choice
    if truncated:
        sets = choice.get("sampling_mask")
        rollout["keep_ids"] = Record(choice.where, sets).need("token_ids") if isinstance(sets, dict) else sets
    if "logprobs" not in choice:
        return rollout
    logprobs = _entries(choice, "logprob", "token_logprobs")
    if logprobs[:1] == [None] and len(logprobs) > len(rollout["response_ids"]):
        raise choice.error("these logprobs are the prompt's too: ask vLLM for them without echo")
    # vLLM returns keep sets only beside processed logprobs.
    if temperature != 1 and mode is None and not truncated:
        raise choice.error("vLLM's logprobs may be from before or after the temperature: pass --vllm-logprobs")
    if mode == "raw" and (temperature != 1 or truncated):
        before = "top-p and top-k" if truncated else "the temperature"
        return {**rollout, "logprobs_fault": f"vLLM's raw logprobs are from before {before}"}
    return {**rollout, "logprobs": logprobs}


def _entries(choice: Record, in_chat: str, in_completions: str) -> list[Any]:
    logprobs = Record(choice.where, choice.get("logprobs") or {})
    if "content" in logprobs:
        return [Record(choice.where, item).get(in_chat) for item in logprobs.items("content")]
    return logprobs.items(in_completions) if in_completions in logprobs else []


def has_top(choice: Record, kind: str) -> bool:
    if kind == "prompt":
        return bool(choice.get("prompt_logprobs"))
    return any(_entries(choice, "top_logprobs", "top_logprobs"))


def generated(choice: Record) -> list[Position]:
    return [_position(choice, top) for top in _entries(choice, "top_logprobs", "top_logprobs")]


def scored(record: Record, text: list[int], *, only_top: bool) -> tuple[list[Position], list[Any]] | None:
    """Return each prompt token's top logprobs and its own logprob, or None if the prompt wasn't `text`.

    vLLM appends the prompt's token to a top k that lacks it, and `only_top` takes it off again.
    """
    tops = record.items("prompt_logprobs")
    positions = [{str(token): logprob for token, logprob in _position(record, top)} for top in tops]
    pairs = list(zip(positions, map(str, text), strict=False))
    if len(tops) != len(text) or any(position and token not in position for position, token in pairs):
        return None
    own = [position.get(token) for position, token in pairs]
    k = min((_most_in_top(top) for top in tops if top), default=0)
    for position, token in pairs if only_top else ():
        if len(position) > k + 1:
            raise record.error(
                "prompt_logprobs has lists of many lengths, so nothing shows which tokens vLLM appended to its top k. "
                "Keep them as it wrote them."
            )
        if len(position) > k:
            del position[token]
    return [list(position.items()) for position in positions], own


def _most_in_top(top: Any) -> int:
    """Return k or k + 1. It is k + 1 only if the prompt's token was appended, and no rank shows that."""
    entries = top.values() if isinstance(top, dict) else top
    ranks = [as_number(entry.get("rank")) or 0 for entry in entries if isinstance(entry, dict)]
    return len(top) - any(rank > len(top) for rank in ranks)


def _position(record: Record, top: Any) -> Position:
    """Read chat's list of entries, completions' {token: logprob}, or prompt_logprobs' {id: entry}."""
    if not top:
        return []
    if isinstance(top, list):
        entries = [Record(record.where, entry) for entry in top]
        return [
            (entry.get("token_id") if "token_id" in entry else _id(record, entry.get("token")), entry.get("logprob"))
            for entry in entries
        ]
    if not isinstance(top, dict):
        raise record.error(f"a token's top logprobs must be a list or an object, got {top!r:.60}")
    # A bare number is an id only as the key of an entry. Beside a logprob it is the token's text.
    return [
        (key, Record(record.where, value).get("logprob")) if isinstance(value, dict) else (_id(record, key), value)
        for key, value in top.items()
    ]


def _id(record: Record, token: object) -> int:
    if not (match := re.fullmatch(r"token_id:(\d{1,18})", str(token))):
        raise record.error(
            f"a top logprob names a token by its text, {token!r:.40}: ask vLLM for ids with return_tokens_as_token_ids"
        )
    return int(match[1])
