"""Make an engine's top logprobs a rollout's teacher: those of the tokens that it generated, or of its prompt."""

from typing import Any

from megatron_kl._support import warn_once
from megatron_kl.data.engines import sglang, vllm
from megatron_kl.data.records import Fields, Record
from megatron_kl.data.token_sets import Position


def choose(record: Record, wanted: str, *, among: tuple[str, ...] = ("prompt", "generated")) -> str | None:
    """Return the kind of top logprobs that becomes the teacher. `wanted` is a kind, or "auto"."""
    engine = sglang if sglang.fits(record) else vllm
    kinds = [kind for kind in among if engine.has_top(record, kind)]
    if wanted != "auto" and wanted not in kinds:
        raise record.error(f"--teacher-logprobs is {wanted}, but this row has no top logprobs of its {wanted} tokens")
    if wanted == "auto" and len(kinds) > 1:
        raise record.error("both the prompt and the response have top logprobs: choose with --teacher-logprobs")
    return next(iter(kinds), None) if wanted == "auto" else wanted


def of_generated(record: Record, *, temperature: float, vllm_mode: str | None) -> Fields:
    """`temperature` is the one that the engine sampled at. vLLM's raw logprobs are from before it."""
    if sglang.fits(record):
        return _fields(sglang.top(record, "output"), temperature=temperature)
    return _fields(vllm.generated(record), temperature=1.0 if vllm_mode == "raw" else temperature)


def of_scored(record: Record, *, prompt: list[int], response: list[int], samples_rest: bool = False) -> Fields:
    """Return the teacher of a rollout whose prompt and response together were the teacher's prompt.

    With `samples_rest`, it has each token's own logprob too, and ids that don't depend on that token.
    """
    positions, own = _scored(record, [*prompt, *response], only_top=samples_rest)
    positions = ([[] for _ in response] + positions)[len(positions) :]
    fields = _fields(positions, temperature=1.0)
    return {**fields, "ref_logprobs": ([None] * len(response) + own)[len(own) :]} if samples_rest else fields


def prompt_length(record: Record, text: list[int]) -> int:
    """Return the place in the scored `text` at which the response starts."""
    if "prompt_length" in record:
        if (length := record.number("prompt_length")) not in range(1, len(text) + 1):
            raise record.error(f"prompt_length {length:g} doesn't fit the {len(text)} tokens that the teacher scored")
        return int(length)
    warn_once(
        "A teacher's response has prompt logprobs and no prompt_length, so every prompt token that it scored is "
        "trained on, and none that it generated."
    )
    return len(text) - sum(map(bool, _scored(record, text, only_top=False)[0]))


def _scored(record: Record, text: list[int], *, only_top: bool) -> tuple[list[Position], list[Any]]:
    found = sglang.scored(record, text) if sglang.fits(record) else vllm.scored(record, text, only_top=only_top)
    if found is None:
        raise record.error(f"the teacher's prompt logprobs aren't those of these {len(text)} tokens")
    return found


def _fields(positions: list[Position], *, temperature: float) -> Fields:
    return {
        "ref_top_ids": [[token for token, _ in position] for position in positions],
        "ref_top_logprobs": [[logprob for _, logprob in position] for position in positions],
        "ref_top_temperature": temperature,
    }
