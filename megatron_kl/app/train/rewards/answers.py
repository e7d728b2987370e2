"""Read answers as data sets write them."""

import math
import re
from collections.abc import Mapping
from decimal import Decimal

from megatron_kl.app.train.rewards.thinking import after_thinking

# SQuAD's key, TriviaQA's two, and that of verl's search data.
_ANSWER_KEYS = ("text", "value", "aliases", "target")
_GROUPED = r"[1-9]\d{0,2}(?:,\d{3})+"
_NUMBER = re.compile(rf"-?(?:(?:{_GROUPED}|\d+)(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d{{1,2}})?", re.ASCII)
_TYPESETTING = re.compile(r"\\?[$€£¥]|\\! *")


def final_result(text: str) -> str:
    """Return what follows "####" on the last line, which is where GSM8K puts its result. Otherwise, the text."""
    text = after_thinking(text)
    result = text.rpartition("####")[2].strip()
    return result if result and "\n" not in result else text.strip()


def alternatives(answer: object) -> list[str]:
    """Return each right answer, as text. Blank ones are left out."""
    if isinstance(answer, Mapping):
        if not answer.keys() & _ANSWER_KEYS:
            raise ValueError(f"a dictionary of answers needs one of the keys {', '.join(_ANSWER_KEYS)}")
        return alternatives([answer.get(key) for key in _ANSWER_KEYS])
    if isinstance(answer, list | tuple):
        return [text for each in answer for text in alternatives(each)]
    if answer is None or (isinstance(answer, float) and math.isnan(answer)):
        return []
    if isinstance(answer, float):
        return [plain_number(f"{Decimal(repr(answer)):f}") or str(answer)]
    return [result] if (result := final_result(str(answer))) else []


def without_typesetting(text: str) -> str:
    """Return the text without currency signs, and with the plain comma and minus in place of typeset ones."""
    return _TYPESETTING.sub("", text).replace("{,}", ",").replace("\N{MINUS SIGN}", "-")


def plain_number(text: str) -> str | None:
    """Spell each number one way: "025", "1,000" and "18.90" give "25", "1000" and "18.9". Other text gives None."""
    if not _NUMBER.fullmatch(text):
        return None
    digits = f"{Decimal(text.replace(',', '')):f}"
    digits = digits.rstrip("0").removesuffix(".") if "." in digits else digits
    return "0" if digits == "-0" else digits
