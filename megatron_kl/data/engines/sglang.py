"""Read SGLang's /generate responses, and the choices of its chat responses with return_meta_info."""

import base64
import itertools
from typing import Any

import numpy as np

from megatron_kl.data.records import Fields, Record, as_number, per_token
from megatron_kl.data.token_sets import Position, split

_PROMPTS = ("prompt_ids", "prompt_token_ids", "input_ids")
_RESPONSES = ("output_ids", "response_token_ids")
_NUCLEUS = ("top_p_token", "top_p_kept_token")  # of slime's patch, whose logprobs are over the set
_MASK = "output_token_sampling_mask"
_MASKED_LOGPROBS = "output_token_sampling_logprobs"


def fits(record: Record) -> bool:
    return isinstance(record.get("meta_info"), dict)


def _meta(record: Record) -> Record:
    return Record(record.where, record.need("meta_info"))


def fields(record: Record) -> Fields:
    meta = _meta(record)
    sampled = _pairs(meta, meta.get("output_token_logprobs"))
    name = next((name for name in _RESPONSES if name in record), None)
    if name is None and "output_token_logprobs" not in meta:
        raise record.error("this response has no token ids: ask SGLang for them with return_logprob")
    name_of_prompt = next((name for name in _PROMPTS if name in record), None)
    prompt = record.token_ids(name_of_prompt) if name_of_prompt else _ids(meta, "input_token_logprobs")
    if (not name_of_prompt or "prompt_tokens" in meta) and len(prompt) != as_number(meta.get("prompt_tokens")):
        raise record.error(
            f"this response has {len(prompt)} of its prompt's ids, and prompt_tokens is {meta.get('prompt_tokens')}: "
            "ask SGLang for them with return_prompt_token_ids"
        )
    ids = record.token_ids(name) if name and not sampled else _ids(meta, "output_token_logprobs")
    # Some versions begin output_ids with the prompt's last few, which their detokenizer needs.
    surplus = len(ids) - int(meta.number("completion_tokens")) if "completion_tokens" in meta else 0
    if surplus and (surplus < 0 or sampled or ids[:surplus] != prompt[-surplus:]):
        raise record.error(
            f"this response has {len(ids)} ids, but completion_tokens is {meta.get('completion_tokens')}. "
            "If it is a piece of a stream, ask for it without stream."
        )
    rollout = {"prompt_ids": prompt, "response_ids": ids[surplus:], "logprobs": [value for _, value in sampled] or None}
    return {**rollout, **_keep_sets(meta, ids[surplus:])}


def with_sampled_tokens(sets: list[list[int]], response: list[int]) -> list[list[int]]:
    """slime finds the nucleus apart from sampling, so its sampler and its trainer both add the sampled token."""
    return [[*ids, token] if ids and token not in ids else ids for ids, token in zip(sets, response, strict=True)]


def scored(record: Record, text: list[int]) -> tuple[list[Position], list[Any]] | None:
    """Return the top logprobs and the own logprob of the prompt's last tokens, or None if those don't end `text`."""
    meta = _meta(record)
    positions = top(record, "input")
    if len(positions) > len(text) or _ids(meta, "input_token_logprobs") != text[len(text) - len(positions) :]:
        return None
    return positions, [logprob for _, logprob in _pairs(meta, meta.get("input_token_logprobs"))]


def _pairs(meta: Record, entries: Any) -> Position:
    """Return (id, logprob) from SGLang's (logprob, id, text)."""
    entries = entries or []
    if not isinstance(entries, list) or not all(isinstance(e, list | tuple) and len(e) >= 2 for e in entries):
        raise meta.error(f"SGLang's logprobs must be a list of [logprob, id, text], got {entries!r:.60}")
    return [(entry[1], entry[0]) for entry in entries]


def _ids(meta: Record, name: str) -> list[int]:
    return Record(meta.where, {name: [token for token, _ in _pairs(meta, meta.get(name))]}).token_ids(name)


def _decoded(meta: Record, name: str, dtype: str) -> list[Any]:
    try:
        return np.frombuffer(base64.b64decode(meta.get(name), validate=True), dtype).tolist()
    except (ValueError, TypeError):
        raise meta.error(f"{name} isn't an array of {dtype} in base64") from None


def _has_flat(meta: Record, name: str) -> bool:
    return name in meta or f"{name}_b64" in meta


def _flat(meta: Record, name: str, dtype: str) -> list[Any]:
    """Return an array that SGLang sends as a list, or in base64."""
    if meta.get(f"{name}_b64_dtype") not in (None, dtype):
        raise meta.error(f"{name}_b64_dtype is {meta.get(f'{name}_b64_dtype')!r:.40}, and only {dtype} can be read")
    if f"{name}_b64" in meta:
        return _decoded(meta, f"{name}_b64", dtype)
    return meta.token_ids(name) if dtype == "int32" else meta.items(name)


def _keep_sets(meta: Record, response: list[int]) -> Fields:
    """Return the keep sets with the logprobs over them, where output_token_logprobs are over the whole vocabulary."""
    if nucleus := next((name for name in _NUCLEUS if f"{name}_ids" in meta), None):
        names = (f"{nucleus}_ids", f"{nucleus}_offsets")
        arrays = {n: _decoded(meta, n, "int32") if isinstance(meta.get(n), str) else meta.get(n) for n in names}
        return {"keep_ids": with_sampled_tokens(split(Record(meta.where, arrays), *names, len(response)), response)}
    if _MASK in meta:
        sets = per_token(meta, _MASK, len(response))
        logprobs = per_token(meta, _MASKED_LOGPROBS, len(response)) if _MASKED_LOGPROBS in meta else None
    elif _has_flat(meta, f"{_MASK}_flat"):
        sets, logprobs = _flat_keep_sets(meta, len(response))
    else:
        return {}
    if logprobs is None:
        return {"keep_ids": sets, "logprobs": None, "logprobs_fault": f"it has keep sets, but no {_MASKED_LOGPROBS}"}
    return {"keep_ids": sets, "logprobs": list(map(_sampled_logprob, logprobs, sets, response))}


def _sampled_logprob(logprobs: Any, ids: Any, token: int) -> Any:
    """With sampling_logprobs_mode "support", every id of the set has its logprob."""
    if not isinstance(logprobs, list):
        return logprobs
    listed = list(map(as_number, ids)) if isinstance(ids, list) else []
    return logprobs[listed.index(token)] if token in listed and len(listed) == len(logprobs) else None


def _flat_keep_sets(meta: Record, length: int) -> tuple[list[Any], list[Any] | None]:
    name = f"{_MASK}_row_lengths"
    sizes = _flat(meta, name, "int32")
    ids = _flat(meta, f"{_MASK}_flat", "int32")
    if len(sizes) != length or min(sizes, default=0) < 0 or sum(sizes) != len(ids):
        raise meta.error(f"{name} doesn't fit: {length} response tokens need as many lengths that sum to {len(ids)}")
    spans = [slice(*ends) for ends in itertools.pairwise([0, *itertools.accumulate(sizes)])]
    sets = [ids[span] for span in spans]
    if not _has_flat(meta, f"{_MASKED_LOGPROBS}_flat"):
        return sets, None
    logprobs = _flat(meta, f"{_MASKED_LOGPROBS}_flat", "float32")
    if len(logprobs) not in (length, len(ids)):
        raise meta.error(f"{_MASKED_LOGPROBS}_flat has length {len(logprobs)}, but the response has {length} tokens")
    return sets, logprobs if len(logprobs) == length else [logprobs[span] for span in spans]


def has_top(record: Record, kind: str) -> bool:
    meta = _meta(record)
    name = "input_top_logprobs" if kind == "prompt" else "output_top_logprobs"
    if f"{name}_shape" in meta:
        return all(meta.token_ids(f"{name}_shape"))
    return name in meta and any(meta.items(name))


def top(record: Record, side: str) -> list[Position]:
    meta = _meta(record)
    name = f"{side}_top_logprobs"
    if f"{name}_shape" not in meta:
        return [_pairs(meta, entries) for entries in meta.items(name)]
    shape = meta.token_ids(f"{name}_shape")
    ids = _flat(meta, f"{name}_idx_flat", "int32")
    logprobs = _flat(meta, f"{name}_val_flat", "float32")
    if len(shape) != 2 or not len(ids) == len(logprobs) == shape[0] * shape[1]:
        raise meta.error(f"{name}_shape is {shape}, but there are {len(ids)} ids and {len(logprobs)} logprobs")
    pairs = list(zip(ids, logprobs, strict=True))
    without = min(int(meta.number(f"{name}_null_prefix")), len(_ids(meta, f"{side}_token_logprobs")))
    return [[] for _ in range(without)] + [pairs[begin : begin + shape[1]] for begin in range(0, len(pairs), shape[1])]
