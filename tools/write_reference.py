"""Write docs/reference.md from the code. A test fails while that page is out of date.

python tools/write_reference.py
"""

import argparse
import dataclasses
import importlib
import inspect
import textwrap
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import megatron_kl
from megatron_kl import flags, settings
from megatron_kl.app import cli

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
INTRODUCTION = """# Reference

This page lists every public name, setting and flag. `tools/write_reference.py` writes it from the code,
so don't edit it.

- [Settings](#settings)
- [Functions and classes](#functions-and-classes)
- [Types that they take or return](#types-that-they-take-or-return)
- [CPU mode and the hosts](#cpu-mode-and-the-hosts)
- [Commands](#commands)
"""
TYPES = (
    "mcore.step.microbatch.Current",
    "mcore.step.microbatch.MicroBatch",
    "mcore.step.inputs.Inputs",
    "mcore.step.microbatch.MiniBatch",
    "rl.sequences.Sequences",
    "rl.controllers.KLController",
    "rl.snapshots.Replicated",
    "rl.dispatch.Dispatch",
    "rl.flow.TrainPair",
    "rl.flow.Transition",
)
ENTRY_POINTS = (
    "cpu.enable",
    "cpu.enable_megatron_lm",
    "cpu.is_active",
    *(
        f"hosts.{host}.{name}"
        for host in ("megatron_lm", "megatron_rl", "verl", "slime")
        for name in ("install", "uninstall")
    ),
)


def find(path: str) -> Any:
    module, _, name = f"megatron_kl.{path}".rpartition(".")
    return getattr(importlib.import_module(module), name)


def signature(function: Any) -> str:
    """Without annotations, whose text differs between versions of Python and torch."""
    parameters = inspect.signature(function).parameters.values()
    plain = [each.replace(annotation=each.empty) for each in parameters if each.name not in ("self", "misspelt")]
    return str(inspect.Signature(plain))


def docstring(thing: Any) -> str:
    text = inspect.cleandoc(thing.__doc__ or "")
    is_automatic = inspect.isclass(thing) and text.startswith(f"{thing.__name__}(")
    return "" if is_automatic else text


def members(kind: type) -> Iterator[str]:
    for name, member in vars(kind).items():
        if name.startswith("_"):
            continue
        if isinstance(member, property):
            yield f".{name}\n{textwrap.indent(docstring(member), '    ')}"
        elif inspect.isfunction(member):
            yield f".{name}{signature(member)}\n{textwrap.indent(docstring(member), '    ')}"


def entry(title: str, thing: Any) -> str:
    call = textwrap.fill(f"{thing.__name__}{signature(thing)}", width=120, subsequent_indent="    ")
    parts = [call, docstring(thing)]
    inherited = ""
    if inspect.isclass(thing):
        parts += members(thing)
        public_bases = [base.__name__ for base in thing.__mro__[1:-1] if base.__module__.startswith("megatron_kl")]
        if bases := [f"`{name}`" for name in public_bases if not name.startswith("_")]:
            inherited = f"It also has all that {' and '.join(bases)} {'has' if len(bases) == 1 else 'have'}.\n\n"
    body = "\n\n".join(part.rstrip() for part in parts if part)
    return f"### {title}\n\n{inherited}```text\n{body}\n```\n"


def table(headings: list[str], rows: list[list[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "".join(f"| {' | '.join(cell.replace('|', '/') for cell in line)} |\n" for line in lines)


def row(field: dataclasses.Field, *, as_flag: bool) -> list[str]:
    kinds = [field.type, *typing.get_args(field.type)]
    choices = [
        choice for kind in kinds if typing.get_origin(kind) is typing.Literal for choice in typing.get_args(kind)
    ]
    meaning = field.metadata["help"]
    if choices:
        meaning += f" ({', '.join(f'`{choice}`' for choice in choices)})"
    name = flags.flag(field.name) if as_flag else field.name
    return [f"`{name}`", "" if field.default is None else f"`{field.default}`", meaning]


def settings_section() -> Iterator[str]:
    shared = dataclasses.fields(settings.KLSettings)
    yield "## Settings\n"
    yield (
        "A setting such as `kl_coef` is a keyword of `KLRegularizer`, the flag `--kl-coef` of `train` and of "
        "Megatron-LM's scripts, and a key in `MEGATRON_KL` and in slime's YAML file.\n"
    )
    sections = {
        "Everywhere": shared,
        "Only in KLRegularizer and train": dataclasses.fields(settings.RegularizerSettings),
        "In the hosts": dataclasses.fields(settings.HostSettings),
    }
    for title, fields in sections.items():
        own = [field for field in fields if fields is shared or field not in shared]
        yield f"### {title}\n"
        yield table(["Setting", "Default", "Meaning"], [row(field, as_flag=False) for field in own])


def commands_section() -> Iterator[str]:
    yield "## Commands\n"
    yield "Each switch of `train`, `score` and `bench` also has a `--no-` form.\n"
    _, parsers = cli.build_parser()
    for name, parser in parsers.items():
        yield f"### megatron-kl {name}\n\nWhat it is for: {parser.description}.\n"
        kind, _ = cli.WITH_OPTIONS.get(name, (None, None))
        fields = {field.name: field for field in dataclasses.fields(kind) if field.metadata} if kind else {}
        rows = []
        for action in parser._actions:
            if action.dest in fields:
                rows.append(row(fields[action.dest], as_flag=True))
            elif not isinstance(action, argparse._HelpAction):
                word = action.option_strings[0] if action.option_strings else action.dest.upper()
                meaning = action.help.removesuffix(" (default: %(default)s)")
                rows.append([f"`{word}`", "" if action.default is None else f"`{action.default}`", meaning])
        if rows:
            yield table(["Argument", "Default", "Meaning"], rows)


def page() -> str:
    parts = [INTRODUCTION, *settings_section()]
    parts.append("## Functions and classes\n\nImport each of these from `megatron_kl`.\n")
    parts += [entry(name, getattr(megatron_kl, name)) for name in sorted(megatron_kl.__all__, key=str.lower)]
    parts.append("## Types that they take or return\n")
    parts += [entry(f"megatron_kl.{path}", find(path)) for path in TYPES]
    parts.append("## CPU mode and the hosts\n")
    parts += [entry(f"megatron_kl.{path}", find(path)) for path in ENTRY_POINTS]
    return "\n".join([*parts, *commands_section()])


if __name__ == "__main__":
    PAGE.write_text(page())
