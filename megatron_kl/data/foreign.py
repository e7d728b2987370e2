"""Recognise rows of slime, NeMo-RL, vLLM, SGLang, verl and TRL, and add our fields to them."""

import dataclasses
import hashlib
from collections.abc import Callable, Iterator
from typing import Any

from megatron_kl._support import warn_once
from megatron_kl.data.engines import sglang, teacher, vllm
from megatron_kl.data.records import Fields, Record, as_number, normal_key
from megatron_kl.data.token_sets import split

_TRL_NAMES = {"response_ids": "completion_ids", "loss_mask": "completion_mask"}
_SHARED_BY_CHOICES = ("prompt_token_ids", "prompt_logprobs", "prompt_length", "reward", "temperature")


@dataclasses.dataclass(frozen=True)
class Options:
    """What a file doesn't say about itself."""

    temperature: float = 1.0
    vllm_logprobs: str | None = None  # the server's logprobs_mode: "raw" or "processed"
    reward_key: str | None = None  # for slime's rewards that are dictionaries
    tokenize: Callable[[str], list[int]] | None = None  # allows rows that hold only text
    # Which of an engine's top logprobs are the teacher: "generated" or "prompt"; or "auto" for those that a row has,
    # if it has no reward. Beside a reward they are as likely the sampler's own.
    teacher: str | None = None
    uses_reference: bool = True  # if not, a file's own reference may be unusable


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
    if _is_sglangs(record) and "choices" not in record:
        found = [_engine(record, options)]
    elif "prompt_ids" in record or "response_ids" in record:
        yield _ours(record, options)
        return
    elif "choices" in record:
        found = [_engine(_within(record, choice), options) for choice in record.items("choices")]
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
        if options.teacher not in (None, "auto") and "ref_top_ids" not in fields:
            raise record.error("--teacher-logprobs needs an engine's top logprobs, and this row has none")
        if fields.get("group") is None:
            fields["group"] = hashlib.sha256(repr(fields["prompt_ids"]).encode()).hexdigest()[:16]
        yield Record(record.where, with_fields(record.raw, fields))


def _is_sglangs(record: Record) -> bool:
    """Other trainers' rows may carry a field of the name meta_info along."""
    meta = record.get("meta_info")
    has_output = "output_ids" in record or "response_token_ids" in record
    others = ("response_ids", "completion_ids", "tokens", "token_ids")
    if not isinstance(meta, dict) or any(name in record for name in others):
        return False
    return has_output or "prompt_tokens" in meta or "output_token_logprobs" in meta


def _wants_teacher(record: Record, options: Options, *, reward: Any) -> bool:
    if options.teacher == "auto":
        return reward is None and "ref_top_ids" not in record
    return options.teacher is not None


def _ours(record: Record, options: Options) -> Record:
    """Our format, or TRL's ids. It may hold what a teacher answered when its prompt and response were sent."""
    added = {name: record.get(trl) for name, trl in _TRL_NAMES.items() if name not in record and trl in record}
    if added:
        record = Record(record.where, with_fields(record.raw, added))
    if not _wants_teacher(record, options, reward=record.get("reward")):
        return record
    ids = {name: record.token_ids(name) for name in ("prompt_ids", "response_ids")}
    return Record(record.where, with_fields(record.raw, _teachers_answer(record, ids, options)))


def _teachers_answer(answer: Record, fields: Fields, options: Options) -> Fields:
    offers = sglang.offers(answer) if isinstance(answer.get("meta_info"), dict) else vllm.prompt_offer(answer)
    offers.pop("generated", None)
    if teacher.choose(answer, offers, str(options.teacher)) is None:
        return {}
    return teacher.of_scored_rollout(
        answer, offers["prompt"], prompt=fields["prompt_ids"], response=fields["response_ids"]
    )


def _within(response: Record, choice: Any) -> Record:
    """A choice, with what it leaves to the response around it."""
    own = {name: value for name, value in Record(response.where, choice).fields.items() if value is not None}
    shared = {name: response.get(name) for name in _SHARED_BY_CHOICES}
    return Record(response.where, {**shared, **own, "group": response.get("group")})


def _engine(record: Record, options: Options) -> Fields:
    """One generation of vLLM's or SGLang's."""
    is_sglangs = _is_sglangs(record)
    mode = options.vllm_logprobs
    fields = sglang.fields(record) if is_sglangs else vllm.fields(record, temperature=options.temperature, mode=mode)
    fields.update(reward=record.get("reward"), group=record.get("group"))
    if not _wants_teacher(record, options, reward=fields["reward"]):
        return fields
    offers = sglang.offers(record) if is_sglangs else vllm.offers(record, mode=mode)
    kind = teacher.choose(record, offers, str(options.teacher))
    if kind == "generated":
        temperature = record.number("temperature") if "temperature" in record else options.temperature
        fields.update(teacher.of_generated(offers[kind], temperature=temperature))
    elif kind == "prompt":
        fields.update(teacher.of_scored_prompt(record, offers[kind], prompt=fields["prompt_ids"]))
    return fields


def _slime(record: Record, options: Options) -> Fields:
    """A sample of a rollout dump, or of a train dump, whose names are plural."""
    tokens = record.token_ids("tokens")
    length = int(record.number("response_lengths" if "response_lengths" in record else "response_length"))
    if not 0 <= length <= len(tokens):
        raise record.error(f"the response's length {length} doesn't fit {len(tokens)} tokens")
    reward = record.get("reward") if "reward" in record else record.get("rewards")
    answer = Record(record.where, {})
    if isinstance(reward, dict) and "meta_info" in reward:  # slime's distillation keeps the teacher's response here
        answer = Record(record.where, reward)
        reward = reward if options.reward_key else None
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
        sets = split(record, "rollout_top_p_token_ids", "rollout_top_p_token_offsets", length)
        fields["keep_ids"] = sglang.with_sampled_tokens(sets, tokens[len(tokens) - length :])
    if _wants_teacher(record, options, reward=reward):
        fields.update(_teachers_answer(answer, fields, options))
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
