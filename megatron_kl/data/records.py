"""One row of a user's file, with lookups that forgive letter case and numbers written as strings."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any

Fields = dict[str, Any]
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)


def normal_key(key: object) -> str:
    """Folds case, spaces and hyphens: "Prompt IDs", "prompt-ids" and "promptIds" all give "prompt_ids"."""
    return re.sub(r"[\s_-]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", str(key).strip())).lower()


def as_number(value: object) -> float | None:
    """A finite number, or None for anything else. "1,5" could be 1.5 or 15, so it is not a number."""
    if isinstance(value, str) and _NUMBER.fullmatch(value.strip()):
        value = float(value)
    if isinstance(value, int) and abs(value) > 1e308:
        return None
    return float(value) if isinstance(value, int | float) and math.isfinite(value) else None


class Record:
    """`raw` is the row as the file has it, and `where` names the file and line."""

    def __init__(self, where: str, raw: Any) -> None:
        self.where = where
        if not isinstance(raw, Mapping):
            raise self.error(f"expected an object with named fields, got {type(raw).__name__}")
        self.raw = dict(raw)
        self.fields = {normal_key(key): value for key, value in raw.items()}
        if len(self.fields) < len(raw):
            raise self.error(f"two of the fields {', '.join(map(str, raw))} differ only in spelling: rename one")

    def error(self, cause: str) -> ValueError:
        return ValueError(f"{self.where}: {cause}")

    def __contains__(self, name: str) -> bool:
        return self.get(name) is not None

    def get(self, name: str) -> Any:
        return self.fields.get(normal_key(name))

    def need(self, name: str) -> Any:
        if name not in self:
            raise self.error(f"the field {name} is missing or null. The row has: {', '.join(map(str, self.raw))}")
        return self.get(name)

    def number(self, name: str) -> float:
        if (number := as_number(self.need(name))) is None:
            raise self.error(f"{name} must be a finite number such as 0.5, got {self.get(name)!r:.60}")
        return number

    def items(self, name: str) -> list[Any]:
        """A list, also one that a table's cell holds as JSON text."""
        value = self.need(name)
        if isinstance(value, str) and re.fullmatch(r"\s*\[[^{}]*\]\s*", value):
            try:
                value = json.loads(value)
            except (ValueError, RecursionError):
                raise self.error(f"{name} isn't a valid JSON list") from None
        if not isinstance(value, list):
            raise self.error(f"{name} must be a list, got {value!r:.60}")
        return value

    def token_ids(self, name: str) -> list[int]:
        values = self.items(name)
        if set(map(type, values)) <= {int} and min(values, default=0) >= 0:
            return values
        numbers = [None if isinstance(value, bool) else as_number(value) for value in values]
        for value, number in zip(values, numbers, strict=True):
            if number is None or number < 0 or not number.is_integer():
                raise self.error(f"{name} holds {value!r:.60}, which is no token id")
        return [int(number or 0) for number in numbers]

    def check_vocabulary(self, name: str, ids: list[int], vocab_size: int) -> list[int]:
        if max(ids, default=0) >= vocab_size:
            raise self.error(f"{name} holds the token id {max(ids)}, outside the model's vocabulary of {vocab_size}")
        return ids


def per_token(record: Record, name: str, length: int) -> list[Any]:
    values = record.items(name)
    if len(values) != length:
        raise record.error(f"{name} has length {len(values)}, but the response has {length} tokens")
    return values


def loss_mask(record: Record, length: int) -> list[int]:
    if "loss_mask" not in record:
        return [1] * length
    values = per_token(record, "loss_mask", length)
    numbers = [as_number({"true": 1, "false": 0}.get(v.lower(), v) if isinstance(v, str) else v) for v in values]
    if None in numbers:
        raise record.error(f"loss_mask holds {values[numbers.index(None)]!r:.60}, where it needs 0 or 1")
    return [int(number != 0) for number in numbers]
