"""Recognise rows of slime, NeMo-RL, vLLM, verl and TRL, and add our fields to them."""

import dataclasses
import hashlib
from collections.abc import Callable, Iterator
from typing import Any

from megatron_kl._support import warn_once
from megatron_kl.data.records import Record, as_number, normal_key

Fields = dict[str, Any]
_TRL_NAMES = {"response_ids": "completion_ids", "loss_mask": "completion_mask"}


@dataclasses.dataclass(frozen=True)
class Options:
    """What a file doesn't say about itself."""

    temperature: float = 1.0
    vllm_logprobs: str | None = None  # the server's logprobs_mode: "raw" or "processed"
    reward_key: str | None = None  # for slime's rewards that are dictionaries
    tokenize: Callable[[str], list[int]] | None = None  # allows rows that hold only text


def with_fields(raw: Fields, fields: Fields) -> Fields:
    """`raw` plus `fields`. A different value of `raw`'s under the same name moves to input_<name>."""
    kept = {}
    taken = {*map(normal_key, raw), *fields}
    for key, value in raw.items():
        if (name := normal_key(key)) not in fields:
            kept[key] = value
        elif fields[name] != value:
            while name in taken:
                name = f"input_{name}"
            kept[name] = value
    return {**kept, **fields}


def translate(record: Record, options: Options) -> Iterator[Record]:
    if "prompt_ids" in record or "response_ids" in record:
        ours = {name: record.get(trl) for name, trl in _TRL_NAMES.items() if name not in record and trl in record}
        yield Record(record.where, with_fields(record.raw, ours)) if ours else record
        return
    if "choices" in record:
        found = [_vllm(record, Record(record.where, choice), options) for choice in record.items("choices")]
        if not found:
            raise record.error("this response has no choices")
    elif "tokens" in record:
        found = [_slime(record, options)]
    elif "token_ids" in record:
        found = [_nemo_rl(record)]
    elif ("input" in record and "output" in record) or ("prompt" in record and "completion" in record):
        found = [_text(record, options)]
    else:
        raise record.error(
            f"a rollout needs prompt_ids and response_ids, but this row has {', '.join(map(str, record.raw))}"
        )
    for fields in found:
        if fields.get("group") is None:
            fields["group"] = hashlib.sha256(repr(fields["prompt_ids"]).encode()).hexdigest()[:16]
        yield Record(record.where, with_fields(record.raw, fields))


def _slime(record: Record, options: Options) -> Fields:
    """A sample of a rollout dump, or of a train dump, whose names are plural."""
    tokens = record.token_ids("tokens")
    length = int(record.number("response_lengths" if "response_lengths" in record else "response_length"))
    if not 0 <= length <= len(tokens):
        raise record.error(f"the response's length {length} doesn't fit {len(tokens)} tokens")
    reward = record.get("reward") if "reward" in record else record.get("rewards")
    if isinstance(reward, dict):
        if options.reward_key not in reward:
            raise record.error(
                f"the reward has the entries {', '.join(map(str, reward))}: choose one with --reward-key"
            )
        reward = reward[options.reward_key]
    fields = {
        "prompt_ids": tokens[: len(tokens) - length],
        "response_ids": tokens[len(tokens) - length :],
        "loss_mask": [0] * length
        if record.get("remove_sample")
        else record.get("loss_mask") or record.get("loss_masks"),
        "logprobs": record.get("rollout_log_probs"),
        "reward": reward,
        "group": record.get("group_index"),
    }
    if record.get("rollout_top_p_token_ids"):
        fields.update(
            logprobs=None, logprobs_fault="it was sampled with top-p, so its logprobs are of another distribution"
        )
    return fields


def _nemo_rl(record: Record) -> Fields:
    """Each value is a batch of one. Arrays are padded, and position t describes token t."""

    def single(value: Any, scalar: bool) -> Any:
        return (
            value[0]
            if isinstance(value, list) and len(value) == 1 and (scalar or isinstance(value[0], list))
            else value
        )

    scalars = ("rewards", "input_lengths", "sample_loss_mask")
    row = Record(record.where, {key: single(value, key in scalars) for key, value in record.fields.items()})
    tokens = row.token_ids("token_ids")
    length = int(row.number("input_lengths"))
    mask = [as_number(value) for value in row.items("token_loss_mask")]
    if not 0 < length <= len(tokens) == len(mask) or None in mask:
        raise record.error("token_ids, token_loss_mask and input_lengths don't fit each other")
    start = next((index for index in range(length) if mask[index]), length)
    counts = "sample_loss_mask" not in row or row.number("sample_loss_mask") != 0
    return {
        "prompt_ids": tokens[:start],
        "response_ids": tokens[start:length],
        "loss_mask": [int(bool(value) and counts) for value in mask[start:length]],
        "logprobs": row.items("generation_logprobs")[start:length] if "generation_logprobs" in row else None,
        "reward": row.get("rewards"),
    }


def _vllm(record: Record, choice: Record, options: Options) -> Fields:
    if "token_ids" not in choice:
        raise record.error("this response has no token ids: ask vLLM for them with return_token_ids")
    fields: Fields = {
        "prompt_ids": (choice if "prompt_token_ids" in choice else record).token_ids("prompt_token_ids"),
        "response_ids": choice.token_ids("token_ids"),
        "reward": (choice if "reward" in choice else record).get("reward"),
        "group": record.get("group"),
    }
    if "logprobs" not in choice:
        return fields
    if options.temperature != 1 and options.vllm_logprobs is None:
        raise record.error(
            "vLLM's logprobs may be from before or after the temperature: say which with --vllm-logprobs"
        )
    if options.temperature != 1 and options.vllm_logprobs == "raw":
        return {**fields, "logprobs_fault": "vLLM's raw logprobs are from before the temperature"}
    logprobs = Record(record.where, choice.get("logprobs"))
    if "content" in logprobs:
        return {**fields, "logprobs": [Record(record.where, item).get("logprob") for item in logprobs.items("content")]}
    return {**fields, "logprobs": logprobs.items("token_logprobs")}


def _text(record: Record, options: Options) -> Fields:
    """verl's input and output, or TRL's prompt and completion."""
    if options.tokenize is None:
        raise record.error(
            "this row holds text, not token ids. `score --retokenize` can take it, with ids that may differ."
        )
    names = ("input", "output") if "output" in record else ("prompt", "completion")
    if not all(isinstance(record.get(name), str) for name in names):
        raise record.error(f"{' and '.join(names)} must be text")
    warn_once("The text was tokenised again. Its ids may differ from the sampled ones, and lack special tokens.")
    prompt, response = (options.tokenize(record.get(name)) for name in names)
    reward = record.get("score" if "score" in record else "reward")
    return {"prompt_ids": prompt, "response_ids": response, "reward": reward, "group": record.get("uid")}
