"""Tell a response's thinking from what follows it, which is all that the built-in rewards judge."""

import dataclasses
import itertools
import re
from collections.abc import Callable
from typing import Any

from megatron_kl.app.train.rewards.signatures import Sample

_TAG = "(?:think|thinking|thought|reasoning|seed:think)"
_OPENING = re.compile(rf"<{_TAG}>|\[THINK\]|◁think▷|<\|begin_of_thought\|>", re.IGNORECASE)
_CLOSING = re.compile(rf"</{_TAG}>|\[/THINK\]|◁/think▷|<\|end_of_thought\|>", re.IGNORECASE)
_ANSWER = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.IGNORECASE | re.DOTALL)


def after_thinking(text: str) -> str:
    """Return what follows the last thought, or what its one <answer> tag holds. Unended thinking holds no answer."""
    rest = _OPENING.split(_CLOSING.split(text)[-1])[0]
    answers = _ANSWER.findall(rest)
    return answers[0] if len(answers) == 1 else rest


def marked(sample: Sample) -> Sample:
    """Return the sample with all the marks of thinking in its response. A template may put the first in the prompt."""
    if sample.response is None:
        return sample
    last_line = (sample.prompt_text or "").rstrip().rpartition("\n")[2]
    is_open = any(last_line.endswith(mark) for mark in _OPENING.findall(last_line))
    return dataclasses.replace(sample, response="<think>" * is_open + (sample.marked_response or sample.response))


def decode_with_marks(tokenizer: Any, ids: list[int], decode: Callable[[list[int]], str]) -> str:
    """Return `decode(ids)`, which drops special tokens, with those of them that mark thinking."""
    names = tokenizer.convert_ids_to_tokens(ids)
    marks = {
        token
        for token, name in zip(ids, names, strict=True)
        if _OPENING.match(name or "") or _CLOSING.match(name or "")
    }
    runs = itertools.groupby(ids, key=marks.__contains__)
    return "".join(tokenizer.decode(list(run)) if is_mark else decode(list(run)) for is_mark, run in runs)
