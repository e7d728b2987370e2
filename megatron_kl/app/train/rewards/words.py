"""This module has the rewards that compare a response's words and numbers with the answer's."""

import collections
import re

from megatron_kl.app.train.rewards.answers import alternatives, final_result, plain_number, without_typesetting
from megatron_kl.app.train.rewards.thinking import after_thinking

_NUMBER = r"-?(?:\d+(?:[.,]\d+)*|(?<![\w.])\.\d+)"
_WORD = re.compile(rf"{_NUMBER}|\w+")
# Also what changes a result: a leading minus, and operators. Each CJK character stands alone.
_TERM = re.compile(
    rf"{_NUMBER}|[\u3040-\u9fff]|(?:(?<!\w)-)?[^\W\u3040-\u9fff]+|[-+/^<>=](?= ?[-(.\\]?\w)|(?<=\w) ?\*(?= ?\w)"
)
_WRAPPER = re.compile(r"\\(?:boxed|text|textbf|mathrm|left|right)\b")
_HYPHEN = re.compile(r"(?<=[^\W\d]{2})-(?=[^\W\d]{2})")


def _split(pattern: re.Pattern[str], text: str) -> list[str]:
    """Text that is all punctuation stays in one piece."""
    plain = _HYPHEN.sub(" ", _WRAPPER.sub(" ", without_typesetting(text)).casefold())
    return [plain_number(piece) or piece.strip() for piece in pattern.findall(plain)] or [text]


def exact(response: str, answer: object) -> float:
    """Return 1 if the response is the answer, apart from letter case, spaces and punctuation that isn't arithmetic."""
    predicted = _split(_TERM, final_result(response))
    return float(any(predicted == _split(_TERM, gold) for gold in alternatives(answer)))


def contains(response: str, answer: object) -> float:
    """Return 1 if the answer stands in the response, whole and in a row."""
    predicted, *golds = (" ".join(_split(_TERM, text)) for text in (after_thinking(response), *alternatives(answer)))
    return float(any(f" {gold} " in f" {predicted} " for gold in golds))


def f1(response: str, answer: object) -> float:
    """Return the F1 score of the response's words against the answer's."""
    texts = (final_result(response), *alternatives(answer))
    predicted, *golds = (collections.Counter(_split(_WORD, text)) for text in texts)
    return max((2 * (predicted & gold).total() / (predicted + gold).total() for gold in golds), default=0.0)
