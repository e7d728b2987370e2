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
from megatron_kl.data.formats import ReadOptions
from megatron_kl.data.records import Record, as_number, loss_mask, per_token
from megatron_kl.data.token_sets import ROUNDING, KeepSets, TopLogprobs, read_keep_sets, read_top_logprobs

COLUMNS = ("prompt_ids", "response_ids", "completion", "output", "tokens", "custom_id")


@dataclasses.dataclass(frozen=True)
class Rollout:
    """Per-token lists are as long as the response. `fields` is the row, with what its translation added."""

    where: str
    prompt_ids: list[int]
    response_ids: list[int]
    loss_mask: list[int]
    reward: float | None = None
    group: str | None = None
    part_of: str | None = None  # names the episode, if several rows are its parts and share its reward
    logprobs: list[float] | None = None
    logprobs_fault: str | None = None  # why the row's own sampler logprobs can't be used
    ref_logprobs: list[float] | None = None
    temperature: float | None = None
    keep_sets: KeepSets | None = None
    ref_top: TopLogprobs | None = None
    ref_top_temperature: float = 1.0
    ref_top_tokenizer: str | None = None  # its fingerprint
    ref_end_ids: tuple[int, ...] = ()  # the reference's end-of-sequence tokens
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


def _name(record: Record, field: str) -> str | None:
    value = record.get(field)
    if isinstance(value, list | dict) or (isinstance(value, float) and not math.isfinite(value)):
        raise record.error(f"{field} must be a number or a string, got {value!r:.60}")
    # 1, 1.0, "1" and "1.0" are one group.
    return None if value is None else re.sub(r"^(-?\d+)\.0+$", r"\1", str(value).strip()) or None


def _sampler_logprobs(
    record: Record, mask: list[int], keep_sets: KeepSets | None, *, temperature: float, measured: Callable[[], bool]
) -> tuple[list[float] | None, str | None]:
    """Return the values, or why they are unusable. `measured` says whether any in the whole file isn't 0."""
    logprobs, fault = _logprobs(record, "logprobs", mask)
    if logprobs is None:
        return None, fault or record.get("logprobs_fault")
    if not (any(logprobs) or record.flag("logprobs_measured")):
        sizes = [0] * len(mask) if keep_sets is None else keep_sets.sizes  # a token with no alternative has a true 0
        zeros = sum(1 for scored, size in zip(mask, sizes, strict=True) if scored and size != 1)
        if zeros and not measured():
            warn_once("The file's sampler logprobs are all 0, which is a placeholder, so they count as missing.")
            return None, None
        if zeros > 1:  # among real logprobs, one certain token is believable
            return None, "its sampler logprobs are all 0, which is a placeholder"
    # `score` moves a row's own temperature aside when it adds another.
    name = "input_temperature" if "input_temperature" in record else "temperature"
    if name in record and not math.isclose(own := record.number(name), temperature, rel_tol=1e-6):
        return None, f"its logprobs were made at temperature {own:g}, but --temperature is {temperature:g}"
    return logprobs, None


def _rollout(record: Record, vocab_size: int | None, options: ReadOptions, measured: Callable[[], bool]) -> Rollout:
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
        ref_logprobs, ref_fault = _logprobs(record, "ref_logprobs", mask)
        if ref_fault:
            raise record.error(ref_fault)
    reward, temperature = (record.number(name) if name in record else None for name in ("reward", "temperature"))
    stated = [record.number(name) for name in ("ref_top_temperature", "temperature") if name in record]
    return Rollout(
        where=record.where,
        prompt_ids=prompt,
        response_ids=response,
        loss_mask=mask,
        reward=reward,
        group=_name(record, "group"),
        part_of=_name(record, "part_of"),
        logprobs=logprobs,
        logprobs_fault=fault,
        ref_logprobs=ref_logprobs,
        temperature=temperature,
        keep_sets=keep_sets,
        ref_top=ref_top,
        ref_top_temperature=stated[0] if stated else 1.0,
        ref_top_tokenizer=record.get("ref_top_tokenizer"),
        ref_end_ids=tuple(record.token_ids("ref_end_ids")) if "ref_end_ids" in record else (),
        truncated=record.flag("truncated"),
        fields=record.raw,
    )


def _records(path: Path, options: ReadOptions, *, quiet: bool) -> Iterator[Record]:
    table = tables.open_table(path, COLUMNS)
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
    path: Path, *, vocab_size: int | None = None, options: ReadOptions | None = None, quiet: bool = False
) -> Iterator[Rollout]:
    """Yield every rollout in the file's order, and unless `quiet`, say how the file is read."""
    reading = options or ReadOptions()

    @functools.cache
    def measured() -> bool:
        records = _records(path, reading, quiet=True)
        return any(any(map(as_number, record.items("logprobs"))) for record in records if "logprobs" in record)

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
