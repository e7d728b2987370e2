"""Read the shapes of rollouts: ours, and those of slime, NeMo-RL, vLLM, SGLang, verl and TRL, which gain our fields."""

import dataclasses
import hashlib
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from megatron_kl._support import warn_once
from megatron_kl.data import masks
from megatron_kl.data.engines import sglang, teacher, vllm
from megatron_kl.data.records import Fields, Record, as_bit, as_number, read_mask, with_fields
from megatron_kl.data.token_sets import split

_SHARED_BY_CHOICES = ("prompt_token_ids", "prompt_logprobs", "prompt_length", "reward", "temperature", "group")
# Where named rewards lie: slime's, those of `train --save-rollouts`, and what `score` moved aside.
_NAMED_REWARDS = ("reward", "rewards", "reward_metrics", "input_reward")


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
    raise record.error(
        f"a rollout needs prompt_ids and response_ids, but this row has {', '.join(map(str, record.raw))}"
    )


def translate(record: Record, shape: Shape, options: ReadOptions) -> Iterator[Record]:
    """Return the row's rollouts in our format, with the rest of the row."""
    if not shape.fits(record):
        raise record.error(
            f"this row holds {shape_of(record).name}, but the file's first holds {shape.name}. Give each a file."
        )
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


def _is_sglangs(record: Record) -> bool:
    """Other trainers' rows may carry a field of the name meta_info along."""
    meta = record.get("meta_info")
    has_output = "output_ids" in record or "response_token_ids" in record
    others = ("response_ids", "completion_ids", "tokens", "token_ids")
    if not isinstance(meta, dict) or any(name in record for name in others):
        return False
    return has_output or "prompt_tokens" in meta or "output_token_logprobs" in meta


def _wants_teacher(record: Record, options: ReadOptions, *, reward: Any) -> bool:
    if options.teacher == "auto":
        return reward is None and "ref_top_ids" not in record
    return options.teacher is not None


def _is_ours(record: Record) -> bool:
    if "response_ids" in record or "completion_ids" in record:
        return True
    return "prompt_ids" in record and not _is_engines(record)


def _ours(record: Record, options: ReadOptions) -> list[Fields]:
    """Read our format, or TRL's ids. It may hold what a teacher answered when its prompt and response were sent."""
    fields: Fields = {}
    if "response_ids" not in record and "completion_ids" in record:
        fields["response_ids"] = record.get("completion_ids")
    reward = _reward(record, record.decoded("reward"), options)
    if options.reward_key is not None:
        fields["reward"] = reward
    if _wants_teacher(record, options, reward=reward):
        unpadded = masks.applied(Record(record.where, with_fields(record.raw, fields)))
        ids = {name: unpadded.token_ids(name) for name in ("prompt_ids", "response_ids")}
        fields.update(_teachers_answer(record, ids, options))
    return [fields]


def _teachers_answer(answer: Record, fields: Fields, options: ReadOptions) -> Fields:
    by_kind = (
        sglang.top_logprobs(answer) if isinstance(answer.get("meta_info"), dict) else vllm.prompt_top_logprobs(answer)
    )
    by_kind.pop("generated", None)
    if teacher.choose(answer, by_kind, str(options.teacher)) is None:
        return {}
    read = teacher.fields_for_sampled_rest if options.samples_rest else teacher.fields_from_scored_rollout
    return read(answer, by_kind["prompt"], prompt=fields["prompt_ids"], response=fields["response_ids"])


def _is_engines(record: Record) -> bool:
    return "choices" in record or _is_sglangs(record)


def _engines(record: Record, options: ReadOptions) -> list[Fields]:
    if "choices" not in record:
        return [_generation(record, options)]
    if not record.items("choices"):
        raise record.error("this response has no choices")
    shared = {name: record.get(name) for name in (*_SHARED_BY_CHOICES, options.reward_key) if name}
    return [_generation(_within(record, choice, shared), options) for choice in record.items("choices")]


def _is_batch_output(record: Record) -> bool:
    return "custom_id" in record and ("error" in record or isinstance(record.decoded("response"), dict))


def _batch_output(record: Record, options: ReadOptions) -> list[Fields]:
    """Read a line of `vllm run-batch`, or of any server that writes OpenAI's batch format."""
    body = record.find("response.body")
    status = record.find("response.status_code")
    if body is None or "error" in record or (status is not None and as_number(status) != 200):
        cause = record.get("error") or f"status {status}"
        raise record.error(f"the request {record.get('custom_id')} failed ({cause!s:.200}). Remove its line.")
    response = _within(record, body, record.fields)
    response.need("choices")
    return _engines(response, options)


def _within(record: Record, part: Any, shared: Fields) -> Record:
    """Return a part of the row, with the `shared` fields that it leaves to what is around it."""
    own = {name: value for name, value in Record(record.where, part).fields.items() if value is not None}
    return Record(record.where, {**Record(record.where, shared).fields, **own})


def _generation(record: Record, options: ReadOptions) -> Fields:
    """Read one generation of vLLM's or SGLang's."""
    is_sglangs = _is_sglangs(record)
    mode = options.vllm_logprobs
    fields = sglang.fields(record) if is_sglangs else vllm.fields(record, temperature=options.temperature, mode=mode)
    fields.update(reward=_reward(record, record.get("reward"), options), group=record.get("group"))
    fields.update(masks.choice_masks(record))
    if ending := record.find("meta_info.finish_reason.type") or record.get("finish_reason"):
        fields["truncated"] = ending == "length"
    if not _wants_teacher(record, options, reward=fields["reward"]):
        return fields
    by_kind = sglang.top_logprobs(record) if is_sglangs else vllm.top_logprobs(record, mode=mode)
    kind = teacher.choose(record, by_kind, str(options.teacher))
    if kind is not None and options.samples_rest:
        raise record.error(
            "--kl-rest sampled needs the student's samples with their logprobs, and this is only the teacher's "
            "response. Let the teacher score those samples, and put its prompt_logprobs or meta_info into their rows."
        )
    if kind == "generated":
        temperature = record.number("temperature") if "temperature" in record else options.temperature
        fields.update(teacher.fields_from_generated(by_kind[kind], temperature=temperature))
    elif kind == "prompt":
        fields.update(teacher.fields_from_scored_prompt(record, by_kind[kind], prompt=fields["prompt_ids"]))
    return fields


def _slime(record: Record, options: ReadOptions) -> list[Fields]:
    """Read a sample of a rollout dump, or of a train dump, whose names are plural."""
    tokens = record.token_ids("tokens")
    length = int(record.number("response_lengths" if "response_lengths" in record else "response_length"))
    if not 0 <= length <= len(tokens):
        raise record.error(f"the response's length {length} doesn't fit {len(tokens)} tokens")
    reward = record.get("reward") if "reward" in record else record.get("rewards")
    answer = Record(record.where, {})
    if isinstance(reward, dict) and "meta_info" in reward:  # slime's distillation keeps the teacher's response here
        answer = Record(record.where, reward)
        reward = reward if options.reward_key else None
    reward = _reward(record, reward, options)
    fields = {
        "prompt_ids": tokens[: len(tokens) - length],
        "response_ids": tokens[len(tokens) - length :],
        "loss_mask": [0] * length if as_bit(record.get("remove_sample")) else record.get("loss_mask") or None,
        "logprobs": record.get("rollout_log_probs"),
        "reward": reward,
        "group": record.get("group_index"),
    }
    if record.get("rollout_top_p_token_ids"):
        sets = split(record, "rollout_top_p_token_ids", "rollout_top_p_token_offsets", length)
        fields["keep_ids"] = sglang.with_sampled_tokens(sets, tokens[len(tokens) - length :])
    if _wants_teacher(record, options, reward=reward):
        fields.update(_teachers_answer(answer, fields, options))
    return [fields]


def _nemo_rl(record: Record, options: ReadOptions) -> list[Fields]:
    """Each value is a batch of one. Arrays are padded, and position t describes token t."""

    def single(value: Any, scalar: bool) -> Any:
        return (
            value[0]
            if isinstance(value, list) and len(value) == 1 and (scalar or isinstance(value[0], list))
            else value
        )

    if "loss_mask" in record:
        raise record.error("both loss_mask and NeMo-RL's token_loss_mask could be the mask: remove one")
    scalars = ("rewards", "input_lengths", "sample_loss_mask")
    row = Record(record.where, {key: single(value, key in scalars) for key, value in record.fields.items()})
    tokens = row.token_ids("token_ids")
    length = int(row.number("input_lengths"))
    mask = read_mask(row, "token_loss_mask", len(tokens), of="token_ids")
    if not 0 < length <= len(tokens):
        raise record.error(f"input_lengths is {length}, which doesn't fit the {len(tokens)} token_ids")
    start = next((index for index in range(length) if mask[index]), length)
    counts = as_bit(row.get("sample_loss_mask")) if "sample_loss_mask" in row else 1
    if counts is None:
        raise record.error(f"sample_loss_mask is {row.get('sample_loss_mask')!r:.60}, where it needs 0 or 1")
    fields = {
        "prompt_ids": tokens[:start],
        "response_ids": tokens[start:length],
        "loss_mask": [value * counts for value in mask[start:length]],
        "logprobs": row.items("generation_logprobs")[start:length] if "generation_logprobs" in row else None,
        "reward": _reward(row, row.get("rewards"), options),
    }
    return [fields]


def _text_shape(name: str, *, prompt: str, response: str) -> Shape:
    """Return the shape of a dump that has text in those two columns, and no ids."""

    def read(record: Record, options: ReadOptions) -> list[Fields]:
        if options.tokenize is None:
            raise record.error(
                "this row holds text, not token ids. `score --retokenize` can take it, with ids that may differ."
            )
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
            # verl 0.9 writes <prompt>_<sample>_<index>.
            "group": re.sub(r"(?<=.)_\d+_\d+$", "", uid) if isinstance(uid, str) else uid,
        }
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
