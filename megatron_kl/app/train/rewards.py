"""Reward functions. Each takes, by name, what it needs of `SAMPLE_FIELDS` and of its prompt's columns."""

import collections
import contextlib
import copy
import importlib
import inspect
import math
import re
import runpy
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from megatron_kl._support import require
from megatron_kl.app.model.builtin import count_up
from megatron_kl.flags import suggestion

SAMPLE_FIELDS = ("prompt", "response", "prompt_ids", "response_ids")
_WORD = re.compile(r"-?\d+(?:[.,]\d+)*|\w+")
# Also what changes a result: a leading minus or point, and operators. Each CJK character stands alone.
_TERM = re.compile(
    r"-?(?:\d+(?:[.,]\d+)*|(?<![\w.])\.\d+)|[\u3040-\u9fff]|(?:(?<!\w)-)?[^\W\u3040-\u9fff]+|[-+/^<>=](?= ?[-(.]?\w)"
    r"|(?<=\w) ?\*(?= ?\w)"
)


def _answers(answer: object) -> list[str]:
    """A list holds several right answers. A table's column of numbers may have turned 5 into 5.0."""
    given = answer if isinstance(answer, list) else [answer]
    return [str(int(each) if isinstance(each, float) and each.is_integer() else each) for each in given]


def _terms(text: str) -> str:
    plain = re.sub(r"(?<=[^\W\d]{2})-(?=[^\W\d]{2})", " ", text.casefold().replace("\N{MINUS SIGN}", "-"))
    return " ".join(term.strip() for term in _TERM.findall(plain))


def exact(response: str, answer: object) -> float:
    """1 if the response is the answer, apart from letter case, spaces and punctuation that isn't arithmetic."""
    return float(any((_terms(response) or response.strip()) == (_terms(a) or a.strip()) for a in _answers(answer)))


def contains(response: str, answer: object) -> float:
    """1 if the answer stands in the response, whole and in a row."""
    return float(any(terms and f" {terms} " in f" {_terms(response)} " for terms in map(_terms, _answers(answer))))


def f1(response: str, answer: object) -> float:
    """The F1 score of the response's words against the answer's."""
    given, *answers = (collections.Counter(_WORD.findall(text.casefold())) for text in (response, *_answers(answer)))
    return max((2 * (given & words).total() / max((given + words).total(), 1) for words in answers), default=0.0)


def math_verify(response: str, answer: object) -> float:
    """1 if the response's final result is mathematically equal to the answer, by math-verify."""
    library = require("math_verify", "math")
    text = str(answer).rsplit("####", 1)[-1].strip()  # GSM8K puts its working before this mark
    gold = library.parse(text if "$" in text or "\\boxed" in text else f"${text}$")
    if not gold:
        raise ValueError(f"math-verify can't read the answer {answer!r}")
    return float(library.verify(gold, library.parse(response)))


_BUILT_IN: dict[str, Callable[..., float]] = {
    "exact": exact,
    "contains": contains,
    "f1": f1,
    "math": math_verify,
    "count-up": count_up,
}


def _find(spec: str) -> Callable[..., Any]:
    if spec == "math":
        require("math_verify", "math")
    if spec in _BUILT_IN:
        return _BUILT_IN[spec]
    source, _, name = spec.rpartition(":")
    if not source:
        raise ValueError(
            f"unknown reward {spec!r}. Use {', '.join(_BUILT_IN)} or module:function.{suggestion(spec, _BUILT_IN)}"
        )
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))  # as `python -m` does, and a console script doesn't
    try:
        found = runpy.run_path(source) if source.endswith(".py") else vars(importlib.import_module(source))
    except Exception as error:
        raise ValueError(f"couldn't import the reward {spec}: {type(error).__name__}: {error}") from error
    if not callable(found.get(name)):
        raise ValueError(f"{source} has no function {name!r}.{suggestion(name, found)}")
    return found[name]


class Reward:
    def __init__(self, spec: str) -> None:
        self._spec = spec
        self._function = _find(spec)
        parameters = inspect.signature(self._function).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self._takes_all = any(p.kind == p.VAR_KEYWORD for p in parameters)
        self._names = {p.name for p in named}
        self.required = {p.name for p in named if p.default is p.empty}

    def check_columns(self, where: str, columns: Mapping[str, Any]) -> None:
        if missing := sorted(self.required - {*SAMPLE_FIELDS, *columns}):
            have = ", ".join([*SAMPLE_FIELDS, *columns])
            raise ValueError(f"{where}: the reward {self._spec} needs {missing[0]!r}, but there is only {have}")
        if "answer" in self.required and (
            columns["answer"] is None or not "".join(_answers(columns["answer"])).strip()
        ):
            raise ValueError(f"{where}: the answer is blank, and the reward {self._spec} needs one")

    def __call__(self, where: str, values: Mapping[str, Any]) -> float:
        sample = f"{where}, for the response {values.get('response', values['response_ids'])!r:.200}"
        wanted = {name: value for name, value in values.items() if self._takes_all or name in self._names}
        try:
            result = self._function(**copy.deepcopy(wanted))  # or it could edit the batch and the prompts
        except Exception as error:
            raise ValueError(f"{sample}: the reward {self._spec} raised {type(error).__name__}: {error}") from error
        with contextlib.suppress(TypeError, ValueError, RuntimeError, OverflowError):
            if math.isfinite(result):
                return float(result)
        raise ValueError(f"{sample}: the reward {self._spec} returned {result!r:.60}, not a finite number")
