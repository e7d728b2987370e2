"""Write docs/reference.md from the code. A test fails while that page is out of date.

python tools/write_reference.py
"""

import argparse
import dataclasses
import inspect
import pkgutil
import textwrap
import typing
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import megatron_kl
from megatron_kl import flags, settings
from megatron_kl.app import cli
from megatron_kl.app.options.job import JobOptions

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
INTRODUCTION = """# Reference

This page lists the [settings](#settings), what you call [in Python](#python), and the [commands](#commands)' flags.
`tools/write_reference.py` writes it from the code, so don't edit it.
"""
# The page has these sections, in this order. Every name that the package exports stands in one of them.
SECTIONS = {
    "The ops": (
        "score_logits score_hidden loss_from_hidden Scores kl_estimate register_estimator vocab_parallel_cross_entropy"
    ),
    "A Megatron loop": "KLRegularizer Current MicroBatch MiniBatch Sequences cpu.enable",
    "Controllers": "FixedKLController PIKLController AdaptiveKLController KLController",
    "References": "RollingReference ReferenceSchedule reference_step",
    "Losses and batches": (
        "clipped_policy_loss token_kl_mask sequence_kl_mask aggregation_weights kl_penalized_advantages scaled_step "
        "dispatch Dispatch"
    ),
    "Flow policies": "FlowSchedule Transition flatten_trajectories TrainPair",
    "Hosts": "hosts.megatron_lm.install hosts.verl.install hosts.slime.install hosts.miles.install",
}
# Users get these types from us and never build them, so the page shows neither a constructor nor this module.
RECEIVED = {
    "Scores": "ops.request",
    "Current": "mcore.step.microbatch",
    "MicroBatch": "mcore.step.microbatch",
    "MiniBatch": "mcore.step.microbatch",
    "Sequences": "rl.sequences",
    "KLController": "rl.controllers",
    "Dispatch": "rl.dispatch",
    "Transition": "rl.flow",
    "TrainPair": "rl.flow",
}
# All fields of these are for users.
RECORDS = ("Scores", "Transition", "TrainPair")
# Only these methods and properties are for users.
MEMBERS = {
    "KLRegularizer": (
        "forward_backward prepare train step evaluate discard current controller steps_done "
        "sharded_state_dict load_state_dict"
    ),
    "Current": "logprobs entropy kl old_logprobs",
    "MicroBatch": "labels mask start_logprobs importance_weights penalize_rewards penalize_advantages aggregate",
    "Sequences": "sum to_go spread",
    "KLController": "observe step update state_dict load_state_dict",
    "RollingReference": "swapped show_initial advance equals_policy source_step snapshots state_dict load_state_dict",
    "Dispatch": "indices step_size restore",
    "FlowSchedule": "model_input transition",
    "Transition": "log_prob kl",
}


def signature(function: Any) -> str:
    """Leave out the annotations, whose text differs between versions of Python and torch."""
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters if each.name != "self"]))


def docstring(thing: Any) -> str:
    return inspect.cleandoc(thing.__doc__)


def member(kind: type, name: str) -> str:
    thing = getattr(kind, name)
    call = "" if isinstance(thing, property) else signature(thing)
    return f".{name}{call}\n{textwrap.indent(docstring(thing), '    ')}"


def entry(name: str) -> str:
    path = f"{RECEIVED[name]}.{name}" if name in RECEIVED else name
    thing = pkgutil.resolve_name(f"megatron_kl.{path}")
    parts = [docstring(thing), *(member(thing, each) for each in MEMBERS.get(name, "").split())]
    if name not in RECEIVED:
        parts.insert(0, textwrap.fill(f"{name}{signature(thing)}", width=120, subsequent_indent="    "))
    elif name in RECORDS:
        parts.insert(0, " ".join(f".{field}" for field in inspect.signature(thing).parameters))
    bases = [base.__name__ for base in getattr(thing, "__bases__", ()) if base.__name__ in RECEIVED]
    parts += [f"It also has the members of {base}." for base in bases]
    body = "\n\n".join(parts)
    return f"#### {name}\n\n```text\n{body}\n```\n"


def python_section() -> Iterator[str]:
    listed = " ".join(SECTIONS.values()).split()
    if missing := set(megatron_kl.__all__) - set(listed):
        raise ValueError(f"add {', '.join(sorted(missing))} to SECTIONS")
    yield "## Python\n"
    yield "Import these from `megatron_kl`. You receive the types that have no signature here, and never build them.\n"
    for title, names in SECTIONS.items():
        yield f"### {title}\n"
        yield from map(entry, names.split())


def table(heading: str, rows: Iterable[list[str]]) -> str:
    lines = [f"| {' | '.join(cell.replace('|', '/') for cell in row)} |\n" for row in rows]
    return f"| {heading} | Default | Meaning |\n|---|---|---|\n{''.join(lines)}"


def default(value: Any) -> str:
    return "" if value is None else f"`{value}`"


def row(name: str, field: dataclasses.Field) -> list[str]:
    kinds = [field.type, *typing.get_args(field.type)]
    choices = [
        choice for kind in kinds if typing.get_origin(kind) is typing.Literal for choice in typing.get_args(kind)
    ]
    meaning = field.metadata["help"]
    if choices:
        meaning += f" ({', '.join(f'`{choice}`' for choice in choices)})"
    return [f"`{name}`", default(field.default), meaning]


def own_fields(kind: type, *, without: Iterable[type] = ()) -> list[dataclasses.Field]:
    """Return the fields that a user may set, less those that `kind` inherits unchanged from a class in `without`."""
    inherited = [field for base in without for field in dataclasses.fields(base)]
    return [field for field in dataclasses.fields(kind) if field.metadata and field not in inherited]


def settings_section() -> Iterator[str]:
    yield "## Settings\n"
    yield (
        "A setting such as `kl_coef` is a keyword of `KLRegularizer`, the flag `--kl-coef` of `train` and of "
        "Megatron-LM's scripts, and a key in `MEGATRON_KL` and in slime's YAML file.\n"
    )
    sections = {
        "Everywhere": own_fields(settings.KLSettings),
        "Only in KLRegularizer and train": own_fields(settings.RegularizerSettings, without=[settings.KLSettings]),
        "In the hosts": own_fields(settings.HostSettings, without=[settings.KLSettings]),
    }
    for title, fields in sections.items():
        yield f"### {title}\n"
        yield table("Setting", [row(field.name, field) for field in fields])


def flag_rows(fields: Iterable[dataclasses.Field]) -> list[list[str]]:
    return [row(flags.flag(field.name), field) for field in fields]


def argument_rows(parser: argparse.ArgumentParser) -> Iterator[list[str]]:
    for action in parser._actions:
        if not isinstance(action, argparse._HelpAction):
            word = action.option_strings[0] if action.option_strings else action.dest.upper()
            yield [f"`{word}`", default(action.default), action.help.removesuffix(" (default: %(default)s)")]


def commands_section() -> Iterator[str]:
    yield "## Commands\n"
    yield (
        "`train`, `score` and `bench` also read their options from a YAML file, `--config FILE`, which flags override. "
        "Each of their switches has a `--no-` form.\n"
    )
    yield "### Flags of both train and score\n"
    yield table("Argument", flag_rows(own_fields(JobOptions)))
    _, parsers = cli.build_parser()
    for name, parser in parsers.items():
        yield f"### megatron-kl {name}\n\nWhat it is for: {parser.description}.\n"
        if name == "train":
            yield "It also takes the [settings](#settings) as flags.\n"
        if name in cli.WITH_OPTIONS:
            kind, _ = cli.WITH_OPTIONS[name]
            rows = flag_rows(own_fields(kind, without=[JobOptions, settings.RegularizerSettings]))
        else:
            rows = list(argument_rows(parser))
        if rows:
            yield table("Argument", rows)


def page() -> str:
    return "\n".join([INTRODUCTION, *settings_section(), *python_section(), *commands_section()])


if __name__ == "__main__":
    PAGE.write_text(page())
