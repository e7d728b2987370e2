"""Read vLLM's chat, completions and generate responses. A `choice` also has the fields of the response around it."""

import re
from typing import Any

from megatron_kl.data.engines.teacher import Position, RawTopLogprobs
from megatron_kl.data.records import Fields, Record, as_number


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
    # vLLM returns keep sets only beside processed logprobs.
    if temperature != 1 and mode is None and not truncated:
        raise choice.error(
            "vLLM's logprobs may be from before or after the temperature: say which with --vllm-logprobs"
        )
    if mode == "raw" and (temperature != 1 or truncated):
        before = "top-p and top-k" if truncated else "the temperature"
        return {**rollout, "logprobs_fault": f"vLLM's raw logprobs are from before {before}"}
    logprobs = Record(choice.where, choice.get("logprobs"))
    if "content" in logprobs:
        return {
            **rollout,
            "logprobs": [Record(choice.where, item).get("logprob") for item in logprobs.items("content")],
        }
    return {**rollout, "logprobs": logprobs.items("token_logprobs")}


def top_logprobs(choice: Record, *, mode: str | None) -> dict[str, RawTopLogprobs]:
    """Return the top logprobs that the response has, by their kind."""
    by_kind = prompt_top_logprobs(choice)
    if "logprobs" not in choice:
        return by_kind
    logprobs = Record(choice.where, choice.get("logprobs"))
    if "content" in logprobs:
        tops = [Record(choice.where, item).get("top_logprobs") for item in logprobs.items("content")]
    else:
        tops = logprobs.items("top_logprobs") if "top_logprobs" in logprobs else []
    if any(tops):
        by_kind["generated"] = RawTopLogprobs(
            positions=lambda: [_position(choice, top) for top in tops],
            tempered=mode != "raw",
            truncated=mode != "raw" and "sampling_mask" in choice,
        )
    return by_kind


def prompt_top_logprobs(record: Record) -> dict[str, RawTopLogprobs]:
    if not record.get("prompt_logprobs"):
        return {}
    scored = RawTopLogprobs(
        positions=lambda: [_position(record, top) for top in record.items("prompt_logprobs")],
        top_k=lambda: min((_most_in_top(top) for top in record.items("prompt_logprobs") if top), default=0),
    )
    return {"prompt": scored}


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
            f"the top logprobs name a token by its text, {token!r:.40}: ask vLLM for ids with "
            "return_tokens_as_token_ids"
        )
    return int(match[1])
