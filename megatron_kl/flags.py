"""Command-line flags and YAML keys from the fields of a dataclass. This imports no torch."""

import argparse
import dataclasses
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


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _kind(annotation: Any) -> tuple[Any, bool]:
    """The type without its `| None`, and whether it had one."""
    if typing.get_origin(annotation) in (typing.Union, types.UnionType):
        return typing.get_args(annotation)[0], True
    return annotation, False


def _integers(word: str) -> Integers:
    try:
        numbers = tuple(int(part) for part in word.split(","))
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected an integer, or several with commas between, got {word!r}") from None
    return numbers[0] if len(numbers) == 1 else numbers


def converter(annotation: Any) -> Callable[[str], Any]:
    if annotation == Integers:
        return _integers
    kind, optional = _kind(annotation)
    choices = {str(c): c for c in typing.get_args(kind)} if typing.get_origin(kind) is Literal else None
    choices = _BOOLEANS if kind is bool else choices

    def convert(word: str) -> Any:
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
    for field in dataclasses.fields(kind):
        plain, _ = _kind(field.type)
        default = "" if field.default is None or field.default is False else f" (default: {field.default})"
        options: dict[str, Any] = {
            "default": argparse.SUPPRESS,
            "help": (field.metadata["help"] + default).replace("%", "%%"),
        }
        if plain is bool:
            options["action"] = argparse.BooleanOptionalAction
        elif field.type == Integers:
            options.update(type=converter(field.type), metavar="N[,N...]")
        elif typing.get_origin(plain) is Literal:
            options.update(type=converter(field.type), metavar="{" + ",".join(typing.get_args(plain)) + "}")
        else:
            options.update(type=converter(field.type), metavar={int: "N", float: "X"}.get(plain, "TEXT"))
        parser.add_argument(flag(field.name), **options)


def parse_values(kind: type, items: Iterable[tuple[str, str, str]]) -> dict[str, Any]:
    """Fields of `kind` from (where, key, value as text). Keys may have hyphens and any letter case."""
    annotations = {field.name: field.type for field in dataclasses.fields(kind)}
    values = {}
    for where, key, word in items:
        name = key.strip().lstrip("-").lower().replace("-", "_")
        if name not in annotations:
            raise ValueError(f"{where}: unknown key {key!r}.{suggestion(name, annotations)}")
        if name in values:
            raise ValueError(f"{where}: {key} is set twice")
        try:
            values[name] = converter(annotations[name])(word)
        except argparse.ArgumentTypeError as error:
            raise ValueError(f"{where}: {key}: {error}") from None
    return values


def read_config(path: Path, kind: type) -> dict[str, Any]:
    """A flat YAML mapping. Values are read as flags are, so 1e-5 is a number and a model named "no" is text."""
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
    items = []
    for key, value in root.value:
        where = f"{path}, line {key.start_mark.line + 1}"
        if not isinstance(key, yaml.ScalarNode) or not isinstance(value, yaml.ScalarNode):
            raise ValueError(f"{where}: settings aren't nested. Write each as its flag is named, such as kl_coef: 0.1")
        items.append((where, key.value, "null" if value.tag.endswith(":null") else value.value))
    return parse_values(kind, items)


def from_namespace(kind: type[T], namespace: argparse.Namespace, defaults: dict[str, Any] | None = None) -> T:
    """The flags that were given, over `defaults`, over the dataclass's own."""
    names = {field.name for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    return kind(**{**(defaults or {}), **{name: value for name, value in vars(namespace).items() if name in names}})
