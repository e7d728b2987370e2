"""Make command-line flags and YAML keys from the fields of a dataclass. This imports no torch."""

import argparse
import dataclasses
import json
import os
import types
import typing
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Literal, TypeVar

from megatron_kl._support import require, suggestion
from megatron_kl.data import text

T = TypeVar("T")
# One integer, or several with commas between.
Integers = int | tuple[int, ...]
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
# Options that can name a file or a folder. No shell expands the ~ in YAML, or in --output=~/run.
_PATHS = {
    "model", "ref_model", "rollouts", "prompts", "sft", "eval_prompts", "reward", "output", "kl_snapshot_dir",
    "kl_ref_checkpoint",
}  # fmt: skip


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _kind(annotation: Any) -> tuple[Any, bool]:
    """Return the type without its `| None`, and whether it had one."""
    if typing.get_origin(annotation) in (typing.Union, types.UnionType):
        return typing.get_args(annotation)[0], True
    return annotation, False


def _is_list(field: dataclasses.Field[Any]) -> bool:
    return _kind(field.type)[0] == list[str]


def _settable(kind: type) -> dict[str, dataclasses.Field[Any]]:
    """A field without help text is filled in by the command."""
    return {field.name: field for field in dataclasses.fields(kind) if "help" in field.metadata}


def _integers(word: str) -> Integers:
    try:
        numbers = tuple(int(part) for part in word.split(","))
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected an integer, or several with commas between, got {word!r}") from None
    return numbers[0] if len(numbers) == 1 else numbers


def _converter(field: dataclasses.Field[Any]) -> Callable[[str], Any]:
    """Return a function from one word to the field's value, or to one item of a list."""
    annotation = field.type
    if _is_list(field):
        return str
    if annotation == Integers:
        return _integers
    kind, optional = _kind(annotation)
    choices = {str(c): c for c in typing.get_args(kind)} if typing.get_origin(kind) is Literal else None
    choices = _BOOLEANS if kind is bool else choices

    def convert(word: str) -> Any:
        if field.name in _PATHS:
            word = os.path.expanduser(word)
        if optional and word.lower() in ("none", "null", "~"):
            return None
        try:
            return kind(word) if choices is None else choices[word.lower()]
        except (KeyError, ValueError):
            wanted = {int: "an integer", float: "a number"}[kind] if choices is None else f"one of {', '.join(choices)}"
            raise argparse.ArgumentTypeError(f"expected {wanted}, got {word!r}") from None

    return convert


def add_flags(parser: Any, kind: type) -> None:
    """Add a flag for each field. One that isn't given stays out of the namespace."""
    for field in _settable(kind).values():
        plain, _ = _kind(field.type)
        default = "" if field.default is None or field.default is False else f" (default: {field.default})"
        options: dict[str, Any] = {
            "default": argparse.SUPPRESS,
            "help": (field.metadata["help"] + default).replace("%", "%%"),
        }
        if plain is bool:
            options["action"] = argparse.BooleanOptionalAction
        elif _is_list(field):
            options.update(action="append", metavar="TEXT")
        elif field.type == Integers:
            options.update(type=_converter(field), metavar="N[,N...]")
        elif typing.get_origin(plain) is Literal:
            options.update(type=_converter(field), metavar="{" + ",".join(typing.get_args(plain)) + "}")
        else:
            options.update(type=_converter(field), metavar={int: "N", float: "X"}.get(plain, "TEXT"))
        parser.add_argument(flag(field.name), **options)


def _value(field: dataclasses.Field[Any], written: str | list[str] | None) -> Any:
    if _is_list(field):
        return [written] if isinstance(written, str) else written or None
    if isinstance(written, list):
        raise argparse.ArgumentTypeError("expected one value, got a list")
    return _converter(field)("null" if written is None else written)


def parse_values(kind: type, items: Iterable[tuple[str, str, str | list[str] | None]]) -> dict[str, Any]:
    """Return the fields of `kind` from (where, key, value as text). Keys may have hyphens and any letter case."""
    fields = _settable(kind)
    values = {}
    for where, key, written in items:
        name = key.strip().lstrip("-").lower().replace("-", "_")
        if name not in fields:
            raise ValueError(f"{where}: unknown key {key!r}.{suggestion(name, fields)}")
        if name in values:
            raise ValueError(f"{where}: {key} is set twice")
        try:
            values[name] = _value(fields[name], written)
        except argparse.ArgumentTypeError as error:
            raise ValueError(f"{where}: {key}: {error}") from None
    return values


def read_config(path: Path, kind: type) -> dict[str, Any]:
    """Read a flat YAML mapping. Values are read as flags are, so 1e-5 is a number and a model named "no" is text."""
    yaml = require("yaml", "train")
    try:
        root = yaml.compose("".join(line for _, line in text.lines(path)), yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{path}, line {mark.line + 1}" if mark else str(path)
        raise ValueError(
            f"{where}: invalid YAML: {getattr(error, 'problem', None) or 'it is nested too deeply'}"
        ) from None
    if root is None:
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise ValueError(f"{path} must hold lines of the form key: value")
    items: list[tuple[str, str, str | list[str] | None]] = []
    for key, value in root.value:
        where = f"{path}, line {key.start_mark.line + 1}"
        if isinstance(value, yaml.MappingNode) and str(key.value).endswith("kwargs"):  # its flag takes JSON
            items.append((where, key.value, json.dumps(yaml.safe_load(yaml.serialize(value)), default=str)))
            continue
        is_list = isinstance(value, yaml.SequenceNode)
        if not all(isinstance(node, yaml.ScalarNode) for node in [key, *(value.value if is_list else [value])]):
            raise ValueError(f"{where}: settings aren't nested. Write each as its flag is named, such as kl_coef: 0.1")
        if is_list:
            items.append((where, key.value, [node.value for node in value.value]))
        else:
            items.append((where, key.value, None if value.tag.endswith(":null") else value.value))
    return parse_values(kind, items)


def from_namespace(kind: type[T], namespace: argparse.Namespace, defaults: dict[str, Any] | None = None) -> T:
    """Return the flags that were given, over `defaults`, over the dataclass's own."""
    names = {field.name for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    return kind(**{**(defaults or {}), **{name: value for name, value in vars(namespace).items() if name in names}})
