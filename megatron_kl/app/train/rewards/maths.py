"""Reward a mathematically equal result. math-verify compares, and this module decides what it gets to read."""

import functools
import re
from decimal import Decimal
from typing import Any

from megatron_kl._support import require, warn_once
from megatron_kl.app.train.rewards.answers import alternatives, final_result, plain_number, without_typesetting
from megatron_kl.app.train.rewards.thinking import after_thinking

_DELIMITED = re.compile(r"\\boxed|(?<!\\)\$.+(?<!\\)\$|(?<!\\)\\[(\[]", re.DOTALL)
_COMMAND = re.compile(r"\\(?:text\w*|mbox|mathrm|begin|end)\s*\{[^{}]*\}|\\[A-Za-z]+")
_PROSE = re.compile(r"[^\W\d_]{2}|\n")
_SPACED_NUMBER = re.compile(r"-?\d{1,3}(?:(?:\s|\\,)\d{3})+")
_WORDS = re.compile(r"(?:\\text\{)?\s*([^\W\d_]{2}(?:[^\W\d_]| )*)\}?\.?")
_PERCENTAGE = re.compile(r"(?<![\d.])((?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?|\.\d+) ?\\?%(?! ?\d)")
_DECIMALS = 6  # math-verify's own


def _number(text: str) -> str | None:
    bare = without_typesetting(text).strip().removesuffix(".")
    return plain_number(re.sub(r"\s|\\,", "", bare) if _SPACED_NUMBER.fullmatch(bare) else bare)


def _without_percent(text: str, *, exponent: int) -> str:
    """Write each percentage as its number times 10^exponent. Some versions of math-verify's parser stop at %."""
    return _PERCENTAGE.sub(lambda match: f"{Decimal(match[1].replace(',', '')).scaleb(exponent):f}", text)


def _is_same_text(response: str, gold: str) -> bool:
    """Compare words, such as "Yes." and \\text{yes}. math-verify finds no result in a bare word."""
    predicted, wanted = (
        match[1].casefold() if (match := _WORDS.fullmatch(text)) else text for text in (response, gold)
    )
    return predicted == wanted


def _as_latex(text: str) -> str:
    """math-verify takes a formula for one only inside delimiters, and of a bare 2\\sqrt{3} it would read the 2."""
    if number := _number(text):
        return rf"\boxed{{{number}}}"
    is_unpaired = len(re.findall(r"(?<!\\)\$", text)) % 2 == 1
    if r"\boxed" in text or (_DELIMITED.search(text) and not is_unpaired):
        return text
    return rf"\boxed{{{without_typesetting(text).removesuffix('.')}}}"


@functools.lru_cache(maxsize=4096)
def _formula(text: str) -> list[Any]:
    """Return the expression, if sympy can make one, and then its text. It never settles for a part of the formula."""
    library = require("math_verify", "math")
    return library.parse(_as_latex(text), [library.LatexExtractionConfig()], extraction_mode="first_match")


def _read_response(response: str) -> list[Any]:
    text = response.strip() if r"\boxed" in response else final_result(response)
    if _number(text) or not (_DELIMITED.search(text) or _PROSE.search(_COMMAND.sub(" ", text))):
        formula = _formula(text)
        if not all(isinstance(each, str) for each in formula):
            return formula
    # In prose, math-verify finds an amount after $, but not after \$.
    return require("math_verify", "math").parse(text if _DELIMITED.search(text) else without_typesetting(text))


def _gold_answers(answer: object, is_multiple_answer: object) -> list[str]:
    """OlympiadBench's column says that a list holds the parts of one answer."""
    texts = alternatives(answer)
    if len(texts) > 1 and str(is_multiple_answer).lower() in ("true", "1"):
        return [", ".join(text.replace("$", "") for text in texts)]
    return texts


def check_answer(answer: object, is_multiple_answer: object = False) -> None:
    """Raise unless math-verify can read the answer."""
    golds = _gold_answers(answer, is_multiple_answer)
    if len(golds) > 1:
        warn_once(
            "The reward math takes a list of answers as alternatives, so any one of them scores 1. If all are needed, "
            'write them as one answer, such as "2, 3".'
        )
    for gold in golds:
        if _number(gold):
            continue
        braces = re.sub(r"\\.", "", gold)
        if braces.count("{") != braces.count("}") or not _formula(gold):
            raise ValueError(f"math-verify finds no formula in {gold!r:.200}")


def _is_equal(predicted: list[Any], gold: str) -> bool:
    # At a fixed number of decimals, 0 would pass for 1e-7.
    leading_zeros = max(0, -Decimal(_number(gold) or 1).adjusted() - 1)
    return require("math_verify", "math").verify(_formula(gold), predicted, float_rounding=_DECIMALS + leading_zeros)


def math_verify(response: str, answer: object, is_multiple_answer: object = False) -> float:
    """Return 1 if the response's final result is mathematically equal to the answer, by math-verify."""
    response = after_thinking(response)
    golds = _gold_answers(answer, is_multiple_answer)
    if any(_is_same_text(final_result(response), gold) for gold in golds):
        return 1.0
    # Either side may leave the sign out: 10% is 0.1, and also the 10 that a question about percentages asks for.
    pairs = dict.fromkeys(
        (_without_percent(response, exponent=exponent), _without_percent(gold, exponent=exponent))
        for gold in golds
        for exponent in (0, -2)
    )
    return float(any(_is_equal(_read_response(predicted), gold) for predicted, gold in pairs))
