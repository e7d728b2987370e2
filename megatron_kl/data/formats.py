"""Read the shapes of rollouts: ours, and those of slime, NeMo-RL, vLLM, SGLang, verl and TRL, which gain our fields."""

import dataclasses
import hashlib
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from megatron_kl._support import warn_once
from megatron_kl.data import masks
from megatron_kl.data.engines import sglang, teacher, vllm
from megatron_kl.data.records import Fields, Record, as_number, normal_key, read_mask, texts, with_fields
from megatron_kl.data.token_sets import split

# Where named rewards lie: slime's, those of `train --save-rollouts`, and what `score` moved aside.
_NAMED_REWARDS = ("reward", "rewards", "reward_metrics", "input_reward")
# TRL's names for our fields. Its old logprobs are the sampler's only where no engine sampled.
_TRL = {"response_ids": ["completion_ids"], "logprobs": ["sampling_per_token_logps", "old_per_token_logps"]}
# With one of these, the ids alone aren't the text that was sampled. They are slime's, TRL's and transformers'.
_NOT_TEXT = ("multimodal_inputs", "multimodal_train_inputs", "pixel_values", "images", "image", "videos", "audios")
_ENDINGS = ("stop", "length", "tool_calls", "function_call", "repetition")
_STATUSES = ("completed", "truncated", "failed", "pending")  # slime trains on all of these


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    """ReadOptions say what a file doesn't say about itself."""

    temperature: float = 1.0
    vllm_logprobs: str | None = None  # the server's logprobs_mode: "raw" or "processed"
    reward_key: str | None = None  # an entry of the rewards' dictionary, or a column
    tokenize: Callable[[str], list[int]] | None = None  # allows rows that hold only text
    # Which of an engine's top logprobs are the teacher: "generated" or "prompt"; or "auto" for those that a row has,
    # if it has no reward. Beside a reward they are as likely the sampler's own.
    teacher: str | None = None
    uses_reference: bool = True  # if not, a file's own reference may be unusable
    samples_rest: bool = False  # whether the teacher also has to give its logprob of each response token


class Shape(NamedTuple):
    """`read` gives our fields for each rollout in a row that `fits`."""

    name: str
    fits: Callable[[Record], bool]
    read: Callable[[Record, ReadOptions], list[Fields]]


def shape_of(record: Record) -> Shape:
    """A file's first row decides its shape."""
    for shape in _SHAPES:
        if shape.fits(record):
            return shape
    filled = ", ".join(name for name in record.fields if name in record)
    raise record.error(f"a rollout needs prompt_ids and response_ids, but this row has {filled}")


def translate(record: Record, shape: Shape, options: ReadOptions) -> Iterator[Record]:
    """Return the row's rollouts in our format, with the rest of the row."""
    if not shape.fits(record):
        raise record.error(f"this row holds {shape_of(record).name}, but the file's first holds {shape.name}")
    if name := next((name for name in _NOT_TEXT if texts(record.decoded(name))), None):
        raise record.error(f"this rollout has {name}, and only text is read")
    for fields in shape.read(record, options):
        if options.teacher not in (None, "auto") and "ref_top_ids" not in fields:
            raise record.error("--teacher-logprobs needs an engine's top logprobs, and this row has none")
        if shape is not _OURS and fields.get("group") is None:
            prompt_hash = hashlib.sha256(repr(fields["prompt_ids"]).encode()).hexdigest()[:16]
            fields["group"] = record.get("group") if "group" in record else prompt_hash
        yield masks.applied(Record(record.where, with_fields(record.raw, fields)))


def _reward(record: Record, value: Any, options: ReadOptions) -> Any:
    """Return the row's own `value`, or what --reward-key names."""
    key = options.reward_key
    if key is None:
        if isinstance(value, dict):
            raise record.error(f"the reward has the entries {', '.join(map(str, value))}: choose one with --reward-key")
        return value
    places = [place for place in (value, *map(record.decoded, _NAMED_REWARDS)) if isinstance(place, dict)]
    for reward in (*(place.get(key) for place in places), record.find(key)):
        if reward is not None:
            return reward
    names = [name for place in (*places, record.raw) for name, entry in place.items() if entry is not None]
    raise record.error(f"--reward-key is {key}, but this row has only {', '.join(map(str, dict.fromkeys(names)))}")


def _wants_teacher(record: Record, options: ReadOptions, *, reward: Any) -> bool:
    return (reward is None and "ref_top_ids" not in record) if options.teacher == "auto" else bool(options.teacher)


def _is_ours(record: Record) -> bool:
    has_response = "response_ids" in record or "completion_ids" in record
    return has_response or ("prompt_ids" in record and not _is_engines(record))


def _ours(record: Record, options: ReadOptions) -> list[Fields]:
    """Read our format, or TRL's ids. It may hold what a teacher answered when its prompt and response were sent."""
    fields: Fields = {}
    for ours, names in _TRL.items():
        if ours not in record and (theirs := next((name for name in names if name in record), None)):
            fields[ours] = record.get(theirs)
    reward = _reward(record, record.decoded("reward"), options)
    if options.reward_key is not None:
        fields["reward"] = reward
    if _wants_teacher(record, options, reward=reward):
        unpadded = masks.applied(Record(record.where, with_fields(record.raw, fields)))
        ids = {name: unpadded.token_ids(name) for name in ("prompt_ids", "response_ids")}
        fields.update(_teachers_answer(record, ids, options))
    return [fields]


def _teachers_answer(answer: Record, fields: Fields, options: ReadOptions) -> Fields:
    if teacher.choose(answer, str(options.teacher), among=("prompt",)) is None:
        return {}
    prompt, response = fields["prompt_ids"], fields["response_ids"]
    return teacher.of_scored(answer, prompt=prompt, response=response, samples_rest=options.samples_rest)


def _is_engines(record: Record) -> bool:
    """Other trainers' rows may carry SGLang's meta_info along."""
    return "choices" in record or (sglang.fits(record) and not record.fields.keys() & {"tokens", "token_ids", "output"})


def _engines(record: Record, options: ReadOptions) -> list[Fields]:
    if "choices" not in record:
        return [_generation(record, options)]
    if not record.items("choices"):
        raise record.error("this response has no choices. If it ends a stream, ask for it without stream.")
    return [_generation(_within(record, choice), options) for choice in record.items("choices")]


def _is_batch_output(record: Record) -> bool:
    return "custom_id" in record and ("error" in record or isinstance(record.decoded("response"), dict))


def _batch_output(record: Record, options: ReadOptions) -> list[Fields]:
    """Read a line of `vllm run-batch`, or of any server that writes OpenAI's batch format."""
    body = record.find("response.body")
    status = record.find("response.status_code")
    if body is None or "error" in record or (status is not None and as_number(status) != 200):
        cause = record.get("error") or f"status {status}"
        raise record.error(f"the request {record.get('custom_id')} failed ({cause!s:.200}). Remove its line.")
    response = _within(record, body)
    response.need("choices")
    return _engines(response, options)


def _within(record: Record, part: Any) -> Record:
    """Return a part of the row, with the fields that it leaves to what is around it."""
    own = Record(record.where, part)
    return Record(record.where, own.fields | {name: value for name, value in record.fields.items() if name not in own})


def _is_truncated(generation: Record) -> bool | None:
    """Return whether the generation hit its length limit, if it says. Raise unless it was finished."""
    holder = Record(generation.where, generation.get("meta_info")) if sglang.fits(generation) else generation
    ending = holder.find("finish_reason.type") or holder.get("finish_reason") or generation.get("finish_reason")
    if "delta" in generation or (ending is None and "finish_reason" in holder.fields):
        raise generation.error("this is a piece of a streamed response: ask for whole ones, without stream")
    if ending is not None and normal_key(str(ending)) not in _ENDINGS:
        raise generation.error(f"finish_reason is {ending!s:.60}, not one of {', '.join(_ENDINGS)}. Remove this row.")
    return None if ending is None else normal_key(str(ending)) == "length"


def _generation(record: Record, options: ReadOptions) -> Fields:
    """Read one generation of vLLM's or SGLang's."""
    truncated = _is_truncated(record)
    mode = options.vllm_logprobs
    read = sglang.fields if sglang.fits(record) else partial(vllm.fields, temperature=options.temperature, mode=mode)
    fields = read(record)
    fields.update(reward=_reward(record, record.get("reward"), options), group=record.get("group"))
    fields.update(masks.choice_masks(record), **({} if truncated is None else {"truncated": truncated}))
    wants_teacher = _wants_teacher(record, options, reward=fields["reward"])
    kind = teacher.choose(record, str(options.teacher)) if wants_teacher else None
    if kind is not None and options.samples_rest:
        raise record.error(
            "--kl-rest sampled needs the student's samples with their logprobs, and this is only the teacher's "
            "response. Let the teacher score those samples, and put its prompt_logprobs or meta_info into their rows."
        )
    text = fields["prompt_ids"]
    if kind == "generated":
        temperature = record.number("temperature") if "temperature" in record else options.temperature
        return {**fields, **teacher.of_generated(record, temperature=temperature, vllm_mode=mode)}
    is_split = as_number(record.get("prompt_length")) not in (None, len(text))
    if kind is None and not (is_split and teacher.choose(record, "auto", among=("prompt",))):
        return fields
    # The request only had its prompt scored, so what it went on to generate, and how that ended, don't count.
    start = teacher.prompt_length(record, text)
    prompt, response = text[:start], text[start:]
    fields.update(prompt_ids=prompt, response_ids=response, truncated=False)
    fields.update(logprobs=None, logprobs_fault=None, keep_ids=None)
    return {**fields, **teacher.of_scored(record, prompt=prompt, response=response)} if kind else fields


def _slime(record: Record, options: ReadOptions) -> list[Fields]:
    """Read a sample of a rollout dump, or of a train dump, whose names are plural."""
    tokens = record.token_ids("tokens")
    length = int(record.number("response_lengths" if "response_lengths" in record else "response_length"))
    if not 0 <= length <= len(tokens):
        raise record.error(f"the response's length {length} doesn't fit {len(tokens)} tokens")
    is_removed = record.flag("remove_sample")
    status = normal_key(str(record.get("status"))).removeprefix("status.")
    if "status" in record and status not in _STATUSES and not is_removed:
        raise record.error(f"its status is {status:.60}, not one of {', '.join(_STATUSES)}. Set its remove_sample.")
    reward = record.decoded("reward" if "reward" in record else "rewards")
    is_answer = isinstance(reward, dict) and "meta_info" in reward  # slime's distillation keeps the teacher's here
    answer = Record(record.where, reward if is_answer else {})
    reward = _reward(record, None if is_answer and not options.reward_key else reward, options)
    fields = {
        "prompt_ids": tokens[: len(tokens) - length],
        "response_ids": tokens[len(tokens) - length :],
        "loss_mask": [0] * length if is_removed else record.get("loss_mask") or None,
        "logprobs": record.get("rollout_log_probs"),
        "reward": reward,
        "group": record.get("group_index"),
        "part_of": record.get("rollout_id" if "rollout_id" in record else "rollout_ids"),
    }
    if "status" in record:
        fields["truncated"] = status == "truncated"
    if "teacher_log_probs" in record:
        fields["ref_logprobs"] = record.get("teacher_log_probs")
    if record.get("rollout_top_p_token_ids"):
        sets = split(record, "rollout_top_p_token_ids", "rollout_top_p_token_offsets", length)
        fields["keep_ids"] = sglang.with_sampled_tokens(sets, tokens[len(tokens) - length :])
    if _wants_teacher(record, options, reward=reward):
        fields.update(_teachers_answer(answer, fields, options))
    return [fields]


def _nemo_rl(record: Record, options: ReadOptions) -> list[Fields]:
    """Each value is a batch of one. Arrays are padded, and position t describes token t."""

    def single(value: Any, scalar: bool) -> Any:
        is_batch = isinstance(value, list) and len(value) == 1 and (scalar or isinstance(value[0], list))
        return value[0] if is_batch else value

    if "loss_mask" in record:
        raise record.error("both loss_mask and NeMo-RL's token_loss_mask could be the mask: remove one")
    scalars = ("rewards", "filtered_rewards", "input_lengths", "sample_loss_mask")
    row = Record(record.where, {key: single(value, key in scalars) for key, value in record.fields.items()})
    tokens = row.token_ids("token_ids")
    length = int(row.number("input_lengths"))
    mask = read_mask(row, "token_loss_mask", len(tokens), of="token_ids")
    if not 0 < length <= len(tokens):
        raise record.error(f"input_lengths is {length}, which doesn't fit the {len(tokens)} token_ids")
    start = next((index for index in range(length) if mask[index]), length)
    counts = row.flag("sample_loss_mask") is not False
    fields = {
        "prompt_ids": tokens[:start],
        "response_ids": tokens[start:length],
        "loss_mask": [value * counts for value in mask[start:length]],
        "logprobs": row.items("generation_logprobs")[start:length] if "generation_logprobs" in row else None,
        # With dynamic sampling, rewards are those of the batch before it was filtered.
        "reward": _reward(row, row.get("filtered_rewards" if "filtered_rewards" in row else "rewards"), options),
    }
    return [fields]


def _text_shape(name: str, *, prompt: str, response: str) -> Shape:
    """Return the shape of a dump that has text in those two columns, and no ids."""

    def read(record: Record, options: ReadOptions) -> list[Fields]:
        if options.tokenize is None:
            raise record.error("this row holds text, not token ids. Only `score --retokenize` can take it.")
        uid = record.get("uid")
        if re.fullmatch(r"pad[0-9a-f]{32}_\d+_0", str(uid)):
            warn_once("The rows with which verl filled up its batch are left out. Their uid starts with pad.")
            return []
        if not isinstance(record.get(prompt), str) or not isinstance(record.get(response), str):
            raise record.error(f"{prompt} and {response} must be text")
        warn_once("The text was tokenised again. Its ids may differ from the sampled ones, and lack special tokens.")
        fields = {
            "prompt_ids": options.tokenize(record.get(prompt)),
            "response_ids": options.tokenize(record.get(response)),
            "reward": _reward(record, record.get("score" if "score" in record else "reward"), options),
            "group": uid,
        }
        if parts := re.fullmatch(r"((.+)_\d+)_\d+", str(uid)):  # verl 0.9 writes <prompt>_<rollout>_<output>
            fields.update(part_of=parts[1], group=parts[2])
        return [fields]

    return Shape(name, lambda record: prompt in record and response in record, read)


_OURS = Shape("prompt and response ids", _is_ours, _ours)
_SHAPES = (
    _OURS,
    Shape("vLLM's or SGLang's responses", _is_engines, _engines),
    Shape("a batch job's output", _is_batch_output, _batch_output),
    Shape("slime's samples", lambda record: "tokens" in record, _slime),
    Shape("NeMo-RL's log", lambda record: "token_ids" in record, _nemo_rl),
    _text_shape("verl's text", prompt="input", response="output"),
    _text_shape("TRL's text", prompt="prompt", response="completion"),
)
