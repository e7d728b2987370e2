"""Rollouts in this package's format, which `foreign` turns other trainers' dumps into."""

import dataclasses
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from megatron_kl.data import foreign, tables
from megatron_kl.data.records import Record, as_number, loss_mask, per_token
from megatron_kl.data.token_sets import PLACEHOLDER, ROUNDING, KeepSets, TopLogprobs, read_keep_sets, read_top_logprobs

_COLUMNS = ("prompt_ids", "response_ids", "completion")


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
    """The values, or why they are unusable. A token that isn't scored needs none."""
    if name not in record:
        return None, None
    values = per_token(record, name, len(mask))
    numbers = [as_number(value) if scored else 0.0 for value, scored in zip(values, mask, strict=True)]
    for index, number in enumerate(numbers):
        if number is None or not PLACEHOLDER < number <= ROUNDING:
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


def _rollout(record: Record, vocab_size: int | None, options: foreign.Options) -> Rollout:
    prompt = record.token_ids("prompt_ids")
    response = record.token_ids("response_ids")
    if not prompt:
        raise record.error("prompt_ids is empty, so nothing predicts the first response token")
    if vocab_size is not None:
        record.check_vocabulary("prompt_ids", prompt, vocab_size)
        record.check_vocabulary("response_ids", response, vocab_size)
    mask = loss_mask(record, len(response))
    logprobs, fault = _logprobs(record, "logprobs", mask)
    if logprobs is not None and (fault := _temperature_fault(record, options.temperature)):
        logprobs = None
    ref_logprobs, ref_fault = _logprobs(record, "ref_logprobs", mask)
    if ref_fault:
        raise record.error(ref_fault)
    reward, temperature = (record.number(name) if name in record else None for name in ("reward", "temperature"))
    fault = fault or record.get("logprobs_fault")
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
        keep_sets=read_keep_sets(record, response, mask, vocab_size),
        ref_top=read_top_logprobs(record, mask, vocab_size),
        ref_top_temperature=stated[0] if stated else 1.0,
        ref_top_tokenizer=record.get("ref_top_tokenizer"),
        truncated=truncated if isinstance(truncated := record.get("truncated"), bool) else None,
        fields=record.raw,
    )


def read_rollouts(
    path: Path, *, vocab_size: int | None = None, options: foreign.Options | None = None
) -> Iterator[Rollout]:
    """Yield every rollout in the file's order. JSON Lines, CSV and Parquet stream."""
    empty = True
    options = options or foreign.Options()
    for where, row in tables.rows(path, _COLUMNS):
        for record in foreign.translate(Record(where, row), options):
            empty = False
            yield _rollout(record, vocab_size, options)
    if empty:
        raise ValueError(f"{path} holds no rollouts")
