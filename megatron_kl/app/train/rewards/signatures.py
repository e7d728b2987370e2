"""Decide what a reward function is called with. The names of its parameters say whose signature it has."""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from megatron_kl.data.prompts import Prompt
from megatron_kl.data.records import normal_key

_TEXT_NAMES = {"prompt", "response", "solution_str", "solution_strs", "prompts", "completions"}
ANSWER_NAMES = {"answer", "ground_truth", "ground_truths"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sample:
    """The texts are None for a model with no tokenizer. `prompt_text` stands in for a prompt that is given as ids.

    `marked_response` is the response with the marks around its thinking, also where those are special tokens.
    """

    prompt: Prompt
    prompt_ids: list[int]
    response_ids: list[int]
    group: str = ""
    prompt_text: str | None = None
    response: str | None = None
    marked_response: str | None = None


def _ours(sample: Sample) -> dict[str, Any]:
    values: dict[str, Any] = {"prompt_ids": sample.prompt_ids, "response_ids": sample.response_ids}
    if sample.response is not None:
        values.update(prompt=sample.prompt.content or sample.prompt_text, response=sample.response)
    return values


def _verl(sample: Sample) -> dict[str, Any]:
    columns = sample.prompt.columns
    values = {
        "solution_str": sample.response,
        "data_source": columns.get("data_source") or "unknown",
        "extra_info": columns.get("extra_info") or {},
    }
    if "answer" in columns:
        values["ground_truth"] = columns["answer"]
    return values


def _trl(sample: Sample, *, chat: bool) -> dict[str, Any]:
    prompt = sample.prompt.content or sample.prompt_text
    if chat and isinstance(sample.prompt.content, str):
        prompt = [{"role": "user", "content": prompt}]
    completion = [{"role": "assistant", "content": sample.response}] if isinstance(prompt, list) else sample.response
    return {"prompts": prompt, "completions": completion, "completion_ids": sample.response_ids}


class Signature:
    """`batched` says that the function takes a list under each name, and returns a list."""

    def __init__(self, function: Callable[..., Any], *, chat: bool) -> None:
        parameters = inspect.signature(function).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self._chat = chat
        self._takes_all = any(p.kind == p.VAR_KEYWORD for p in parameters)
        self.names = {p.name for p in named}
        self.required = {p.name for p in named if p.default is p.empty}
        # A function that names our own fields means any of the other names as a column.
        other_names = set() if self.names & {"response", "response_ids"} else self.names
        self.is_trl = bool(other_names & {"prompts", "completions", "completion_ids"})
        self.is_verl = bool(other_names & {"solution_str", "solution_strs"})
        self.batched = self.is_trl or "solution_strs" in other_names
        self.needs_text = bool(self.required & _TEXT_NAMES)
        answer_names = ANSWER_NAMES if self.is_verl else {"answer"}
        self.needs_answer = bool(self.required & answer_names)
        self.takes_answer = bool(self.names & answer_names)

    def values(self, sample: Sample) -> dict[str, Any]:
        """Return all that the function could ask for of one sample."""
        values = {**sample.prompt.columns, **_ours(sample)}
        if self.is_trl:
            values.update(_trl(sample, chat=self._chat))
        if self.is_verl:
            values.update({f"{name}s" if self.batched else name: value for name, value in _verl(sample).items()})
        # Columns come in lower case, and a function written for another trainer spells them as its file does.
        spelled = {name: values[normal_key(name)] for name in self.names if normal_key(name) in values}
        return {**spelled, **values}

    def wanted(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in values.items() if self._takes_all or name in self.names}

    def arguments(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return copies of the values that it asks for, or it could edit the batch and the prompts."""
        return copy.deepcopy(self.wanted(values))
