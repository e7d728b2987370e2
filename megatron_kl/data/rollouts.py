"""Read and write rollouts in this package's format, which `formats` turns other trainers' dumps into."""

import contextlib
import dataclasses
import functools
import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from megatron_kl._limits import MISSING_LOGPROB
from megatron_kl._support import announce, warn_once
from megatron_kl.data import formats, tables
from megatron_kl.data.records import Record, as_bit, as_number, loss_mask, per_token
from megatron_kl.data.token_sets import ROUNDING, KeepSets, TopLogprobs, read_keep_sets, read_top_logprobs

_COLUMNS = ("prompt_ids", "response_ids", "completion", "output", "tokens", "custom_id")
# Says whether a field, by its name, has any value other than 0 in the whole file.
_Measured = Callable[[str], bool]


@dataclasses.dataclass(frozen=True)
class Rollout:
    """Per-token lists are as long as the response. `fields` is the row, with what its translation added."""

    where: str
    prompt_ids: list[int]
    response_ids: list[int]
    loss_mask: list[int]
    reward: float | None = None
    group: str | None = None
    logprobs: list[float] | None = None
    logprobs_fault: str | None = None  # why the row's own sampler logprobs can't be used
    ref_logprobs: list[float] | None = None
    temperature: float | None = None
    keep_sets: KeepSets | None = None
    ref_top: TopLogprobs | None = None
    ref_top_temperature: float = 1.0
    ref_top_tokenizer: str | None = None  # its fingerprint
    truncated: bool | None = None  # whether the response hit the length limit, if the file says
    fields: dict[str, Any] = dataclasses.field(default_factory=dict, compare=False)


def _logprobs(record: Record, name: str, mask: list[int]) -> tuple[list[float] | None, str | None]:
    """Return the values, or why they are unusable. A token that isn't scored needs none."""
    if name not in record:
        return None, None
    values = per_token(record, name, len(mask))
    numbers = [as_number(value) if scored else 0.0 for value, scored in zip(values, mask, strict=True)]
    for index, number in enumerate(numbers):
        if number is None or not MISSING_LOGPROB < number <= ROUNDING:
            shown = "null" if values[index] is None else f"{values[index]!r:.60}"
            return None, f"{name} holds {shown} at response token {index}, which is no logprob"
    return [number or 0.0 for number in numbers], None


def _group(record: Record) -> str | None:
    value = record.get("group")
    if isinstance(value, list | dict) or (isinstance(value, float) and not math.isfinite(value)):
        raise record.error(f"group must be a number or a string, got {value!r:.60}")
    # 1, 1.0, "1" and "1.0" are one group.
    return None if value is None else re.sub(r"^(-?\d+)\.0+$", r"\1", str(value).strip()) or None


def _temperature_fault(record: Record, temperature: float) -> str | None:
    # `score` moves a row's own temperature aside when it adds another.
    name = "input_temperature" if "input_temperature" in record else "temperature"
    if name not in record or math.isclose(record.number(name), temperature, rel_tol=1e-6):
        return None
    return f"its logprobs were made at temperature {record.number(name):g}, but --temperature is {temperature:g}"


def _zeros(record: Record, logprobs: list[float] | None, mask: list[int], keep_sets: KeepSets | None) -> int:
    """If all `logprobs` are 0, count those that could be placeholders. A token with no alternative has a true 0."""
    if logprobs is None or any(logprobs) or as_bit(record.get("logprobs_measured")):
        return 0
    sizes = [0] * len(mask) if keep_sets is None else keep_sets.sizes
    return sum(1 for scored, size in zip(mask, sizes, strict=True) if scored and size != 1)


def _sampler_logprobs(
    record: Record, mask: list[int], keep_sets: KeepSets | None, *, temperature: float, measured: _Measured
) -> tuple[list[float] | None, str | None]:
    """Return the values, or why they are unusable."""
    logprobs, fault = _logprobs(record, "logprobs", mask)
    if logprobs is None:
        return None, fault or record.get("logprobs_fault")
    zeros = _zeros(record, logprobs, mask, keep_sets)
    if zeros and not measured("logprobs"):
        warn_once("The file's sampler logprobs are all 0, which is a placeholder, so they count as missing.")
        return None, None
    if zeros > 1:  # among real logprobs, one certain token is believable
        return None, "its sampler logprobs are all 0, which is a placeholder"
    if fault := _temperature_fault(record, temperature):
        return None, fault
    return logprobs, None


def _ref_logprobs(
    record: Record, mask: list[int], keep_sets: KeepSets | None, *, measured: _Measured
) -> list[float] | None:
    logprobs, fault = _logprobs(record, "ref_logprobs", mask)
    if fault:
        raise record.error(fault)
    if _zeros(record, logprobs, mask, keep_sets) and not measured("ref_logprobs"):
        raise record.error("the file's ref_logprobs are all 0, which is a placeholder: pass --no-precomputed-reference")
    return logprobs


def _rollout(record: Record, vocab_size: int | None, options: formats.ReadOptions, measured: _Measured) -> Rollout:
    prompt = record.token_ids("prompt_ids")
    response = record.token_ids("response_ids")
    if not prompt:
        raise record.error("prompt_ids is empty, so nothing predicts the first response token")
    if vocab_size is not None:
        record.check_vocabulary("prompt_ids", prompt, vocab_size)
        record.check_vocabulary("response_ids", response, vocab_size)
    mask = loss_mask(record, len(response))
    keep_sets = read_keep_sets(record, response, mask, vocab_size)
    logprobs, fault = _sampler_logprobs(record, mask, keep_sets, temperature=options.temperature, measured=measured)
    # A reference that the run may not use is left out if it can't be read.
    ref_top = None
    with contextlib.nullcontext() if options.uses_reference else contextlib.suppress(ValueError):
        ref_top = read_top_logprobs(record, mask, vocab_size)
    ref_logprobs = None
    uses_logprobs = options.uses_reference and (ref_top is None or options.samples_rest)
    with contextlib.nullcontext() if uses_logprobs else contextlib.suppress(ValueError):
        ref_logprobs = _ref_logprobs(record, mask, keep_sets, measured=measured)
    reward, temperature = (record.number(name) if name in record else None for name in ("reward", "temperature"))
    truncated = as_bit(record.get("truncated"))
    stated = [record.number(name) for name in ("ref_top_temperature", "temperature") if name in record]
    return Rollout(
        where=record.where,
        prompt_ids=prompt,
        response_ids=response,
        loss_mask=mask,
        reward=reward,
        group=_group(record),
        logprobs=logprobs,
        logprobs_fault=fault,
        ref_logprobs=ref_logprobs,
        temperature=temperature,
        keep_sets=keep_sets,
        ref_top=ref_top,
        ref_top_temperature=stated[0] if stated else 1.0,
        ref_top_tokenizer=record.get("ref_top_tokenizer"),
        truncated=None if truncated is None else bool(truncated),
        fields=record.raw,
    )


def _records(path: Path, options: formats.ReadOptions, *, quiet: bool) -> Iterator[Record]:
    table = tables.open_table(path, _COLUMNS)
    shape = None
    for where, row in table.rows:
        for item in row if isinstance(row, list) and row else [row]:  # SGLang answers a batch with a list
            record = Record(where, item)
            if shape is None:
                shape = formats.shape_of(record)
                reward = f" The reward is {options.reward_key}." if options.reward_key else ""
                if not quiet:
                    announce(f"{path} is read as {table.container}, and holds {shape.name}.{reward}")
            yield from formats.translate(record, shape, options)
    if shape is None:
        raise ValueError(f"{path} holds no rollouts")


def read_rollouts(
    path: Path, *, vocab_size: int | None = None, options: formats.ReadOptions | None = None, quiet: bool = False
) -> Iterator[Rollout]:
    """Yield every rollout in the file's order, and unless `quiet`, say how the file is read."""
    reading = options or formats.ReadOptions()

    @functools.cache
    def measured(name: str) -> bool:
        records = _records(path, reading, quiet=True)
        return any(any(map(as_number, record.items(name))) for record in records if name in record)

    for record in _records(path, reading, quiet=quiet):
        yield _rollout(record, vocab_size, reading, measured)


def saved_row(rollout: Rollout) -> dict[str, Any]:
    """Return the row for --save-rollouts, without what the rollout lacks. The log adds the step."""
    row = {
        "group": rollout.group,
        **rollout.fields,
        "reward": rollout.reward,
        "truncated": rollout.truncated,
        "temperature": rollout.temperature,
        "prompt_ids": rollout.prompt_ids,
        "response_ids": rollout.response_ids,
        "loss_mask": rollout.loss_mask,
        "logprobs": rollout.logprobs,
    }
    if rollout.logprobs and not any(rollout.logprobs):
        row["logprobs_measured"] = True  # the reader would take them for a placeholder
    if (sets := rollout.keep_sets) is not None:
        row["keep_ids"] = [ids.tolist() for ids in np.split(sets.ids, sets.sizes.cumsum()[:-1])]
    return {name: value for name, value in row.items() if value is not None}
