"""Read one row of a user's file, with lookups that forgive letter case and numbers written as strings."""

import ast
import contextlib
import functools
import json
import math
import re
from collections.abc import Mapping
from typing import Any

Fields = dict[str, Any]
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)


@functools.lru_cache(maxsize=4096, typed=True)
def normal_key(key: object) -> str:
    """Fold case, spaces and hyphens: "Prompt IDs", "prompt-ids" and "promptIds" all give "prompt_ids"."""
    return re.sub(r"[\s_-]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", str(key).strip())).lower()


def as_number(value: object) -> float | None:
    """Return a finite number, or None for anything else. "1,5" could be 1.5 or 15, so it is not a number."""
    if isinstance(value, str) and _NUMBER.fullmatch(value.strip()):
        value = float(value)
    if isinstance(value, int) and abs(value) > 1e308:
        return None
    return float(value) if isinstance(value, int | float) and math.isfinite(value) else None


def is_blank(value: Any) -> bool:
    """Containers spell a missing value as null, as blank text, or as the NaN of pandas."""
    return not value.strip() if isinstance(value, str) else value is None or value != value


def texts(value: Any) -> list[str]:
    """Return the pieces of text in a value, evenly spaced. Those of a chat are what is said to the assistant."""
    if isinstance(value, dict) and (speaker := value.get("role") or value.get("from")):
        return [] if speaker in ("assistant", "gpt") else texts([value.get("content"), value.get("value")])
    if isinstance(value, dict):
        return texts([item for key, item in value.items() if key != "type"])
    if isinstance(value, list | tuple):
        return [text for item in value for text in texts(item)]
    return [] if is_blank(value) else [" ".join(str(value).split())]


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

    def find(self, path: str) -> Any:
        """Return the field of that name, or else the nested one at a path such as reward_model.ground_truth."""
        outer, dot, inner = path.partition(".")
        if path in self or not dot:
            return self.get(path)
        nested = self.decoded(outer)
        return Record(self.where, nested).find(inner) if isinstance(nested, Mapping) else None

    def decoded(self, name: str) -> Any:
        """Return the value, or the list or object that it spells in JSON or, as pandas writes it, in Python."""
        value = self.get(name)
        if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
            for parse in (json.loads, ast.literal_eval):
                with contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
                    return parse(value.strip())
        return value

    def number(self, name: str) -> float:
        if (number := as_number(self.need(name))) is None:
            raise self.error(f"{name} must be a finite number such as 0.5, got {self.get(name)!r:.60}")
        return number

    def flag(self, name: str) -> bool | None:
        if (bit := as_bit(self.get(name))) is None and not is_blank(self.get(name)):
            raise self.error(f"{name} is {self.get(name)!r:.60}, where it needs 0 or 1")
        return None if bit is None else bool(bit)

    def items(self, name: str) -> list[Any]:
        """Return a list, also one that a table's cell holds as text."""
        self.need(name)
        value = self.decoded(name)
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


def per_token(record: Record, name: str, length: int, *, of: str = "the response") -> list[Any]:
    values = record.items(name)
    if len(values) != length:
        raise record.error(f"{name} has length {len(values)}, but {of} has {length} tokens")
    return values


def as_bit(value: object) -> int | None:
    """Return 0 or 1, however it is spelt, or None for anything else."""
    if isinstance(value, str):
        value = {"true": 1, "false": 0}.get(value.strip().lower(), value)
    number = as_number(value)
    return int(number) if number is not None and number in (0, 1) else None


def read_mask(record: Record, name: str, length: int, *, of: str = "the response") -> list[int]:
    """Return a 0 or 1 for each of the `length` tokens `of` something. A weight or a label is neither."""
    values = per_token(record, name, length, of=of)
    bits = list(map(as_bit, values))
    if None in bits:
        raise record.error(f"{name} holds {values[bits.index(None)]!r:.60}, where it needs 0 or 1")
    return [bit or 0 for bit in bits]


def loss_mask(record: Record, length: int) -> list[int]:
    return read_mask(record, "loss_mask", length) if "loss_mask" in record else [1] * length


def with_fields(raw: Fields, fields: Fields) -> Fields:
    """Return `raw` plus `fields`. A different value of `raw`'s under the same name moves to input_<name>."""
    kept = {}
    taken = {*map(normal_key, raw), *fields}
    for key, value in raw.items():
        if (name := normal_key(key)) not in fields:
            kept[key] = value
        elif fields[name] != value:
            while name in taken:
                name = f"input_{name}"
            kept[name] = value
    return {**kept, **fields}
