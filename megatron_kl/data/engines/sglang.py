"""Read SGLang's /generate responses, and the choices of its chat responses with return_meta_info."""

import base64
import functools
import itertools
from typing import Any

import numpy as np

from megatron_kl.data.engines.teacher import Position, RawTopLogprobs
from megatron_kl.data.records import Fields, Record, as_number, per_token
from megatron_kl.data.token_sets import split

_PROMPTS = ("prompt_ids", "prompt_token_ids", "input_ids")
_RESPONSES = ("output_ids", "response_token_ids")
_MASK = "output_token_sampling_mask"
_MASKED_LOGPROBS = "output_token_sampling_logprobs"


def fields(record: Record) -> Fields:
    meta = Record(record.where, record.need("meta_info"))
    sampled = _pairs(meta, meta.get("output_token_logprobs"))
    name = next((name for name in _RESPONSES if name in record), None)
    if name is None and "output_token_logprobs" not in meta:
        raise record.error("this response has no token ids: ask SGLang for them with return_logprob")
    response = record.token_ids(name) if name and not sampled else _ids(meta, "output_token_logprobs")
    rollout = {
        "prompt_ids": _prompt(record, meta),
        "response_ids": response,
        "logprobs": [logprob for _, logprob in sampled] or None,
    }
    return {**rollout, **_keep_sets(meta, response)}


def with_sampled_tokens(sets: list[list[int]], response: list[int]) -> list[list[int]]:
    """slime finds the nucleus apart from sampling, so its sampler and its trainer both add the sampled token."""
    return [[*ids, token] if ids and token not in ids else ids for ids, token in zip(sets, response, strict=True)]


def top_logprobs(record: Record) -> dict[str, RawTopLogprobs]:
    """Return the top logprobs that the response has, by their kind."""
    meta = Record(record.where, record.need("meta_info"))
    by_kind = {}
    if _has_top(meta, "input"):
        by_kind["prompt"] = RawTopLogprobs(
            positions=functools.partial(_top, meta, "input"),
            tokens=functools.partial(_ids, meta, "input_token_logprobs"),
            token_logprobs=lambda: [logprob for _, logprob in _pairs(meta, meta.get("input_token_logprobs"))],
        )
    if _has_top(meta, "output"):
        positions = functools.partial(_top, meta, "output")
        by_kind["generated"] = RawTopLogprobs(positions=positions, tempered=True, truncated="top_p_token_ids" in meta)
    return by_kind


def _pairs(meta: Record, entries: Any) -> Position:
    """Return (id, logprob) from SGLang's (logprob, id, text)."""
    entries = entries or []
    if not isinstance(entries, list) or not all(isinstance(e, list | tuple) and len(e) >= 2 for e in entries):
        raise meta.error(f"SGLang's logprobs must be a list of [logprob, id, text], got {entries!r:.60}")
    return [(entry[1], entry[0]) for entry in entries]


def _ids(meta: Record, name: str) -> list[int]:
    return Record(meta.where, {name: [token for token, _ in _pairs(meta, meta.get(name))]}).token_ids(name)


def _prompt(record: Record, meta: Record) -> list[int]:
    if name := next((name for name in _PROMPTS if name in record), None):
        return record.token_ids(name)
    ids = _ids(meta, "input_token_logprobs")
    if "prompt_tokens" not in meta or len(ids) != meta.number("prompt_tokens"):
        raise record.error("this response lacks its prompt's ids: ask SGLang for them with return_prompt_token_ids")
    return ids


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
    if "top_p_token_ids" in meta:  # slime's patch of SGLang, whose output_token_logprobs are over the set
        names = ("top_p_token_ids", "top_p_token_offsets")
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


def _has_top(meta: Record, side: str) -> bool:
    name = f"{side}_top_logprobs"
    if f"{name}_shape" in meta:
        return all(meta.token_ids(f"{name}_shape"))
    return name in meta and any(meta.items(name))


def _top(meta: Record, side: str) -> list[Position]:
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
