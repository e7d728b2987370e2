"""What version 0.1.0 released still holds: every line of tests/data/public_surface.txt.

The file is a frozen record. New names, optional parameters, flags and metrics need no line in it, and a line that
fails means that a user's program would. It was written on commit e04d65c, with megatron-core 0.21.0, by

    python -c "import tests.conftest, tests.test_released as t; t.write_record()"

Everything is reached as a user reaches it, so that the code behind the names is free to move.
"""

import argparse
import configparser
import contextlib
import dataclasses
import functools
import importlib
import inspect
import io
import json
import logging
import math
import os
import re
import sys
import tempfile
import tomllib
from pathlib import Path

import pytest
import torch

import megatron_kl
from megatron_kl import cpu, settings
from megatron_kl.app import cli
from megatron_kl.rl.sequences import Sequences
from tests.support.commands import execute, train
from tests.support.loops import Loop
from tests.support.models import read_jsonl, write_jsonl
from tests.support.ranks import OLD_MEGATRON, ROOT, on_ranks

RECORD = ROOT / "tests" / "data" / "public_surface.txt"
MODEL = ROOT / "tests" / "data" / "format_1" / "model"
ROWS = [
    {"prompt_ids": [3, 4], "response_ids": [5, 6, 7], "loss_mask": [1, 0, 1], "logprobs": [-4.0] * 3, "reward": 1},
    {"prompt_ids": [3, 4], "response_ids": [8, 9], "loss_mask": [1, 1], "logprobs": [-5.0] * 2, "reward": 0},
]
HOSTS = ("megatron_lm", "megatron_rl", "verl", "slime")
CURRENT = """labels mask weights ref_logprobs sampler_logprobs start_logprobs old_logprobs importance_weights
    logprobs entropy kl penalize_rewards penalize_advantages aggregate""".split()  # noqa: SIM905
# The shortest command lines that parse.
SHORTEST = {
    "train": ["--model m --output o --rollouts r", "--model m --output o --prompts p --reward exact"],
    "score": ["--model m --output o --rollouts r --ref-model m"],
    "bench": [""],
    "report": ["folder"],
    "run": ["script.py"],
    "doctor": [""],
}


def new_record():
    record = configparser.ConfigParser(delimiters=["="], interpolation=None)
    record.optionxform = str
    return record


def check(section, observed, holds=str.__eq__):
    """`holds(released, now)` compares one line's value with what is observed under its name."""
    record = new_record()
    record.read_string(RECORD.read_text())
    broken = []
    for name, released in record[section].items():
        if name not in observed:
            broken.append(f"{name} is gone")
        elif not holds(released, observed[name]):
            broken.append(f"{name} was {released}, and is {observed[name]}")
    assert not broken, "\n".join(broken)


# Names, their homes and their signatures


def signature(function):
    """As text that `parameters_of` can evaluate: with no annotations, and only literals as defaults."""
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        default = parameter.default
        if default is not parameter.empty and type(default) not in (type(None), bool, int, float, str, tuple):
            default = repr(default)
        parameters.append(parameter.replace(annotation=parameter.empty, default=default))
    return str(inspect.Signature(parameters))


def describe(value):
    if isinstance(value, torch.Tensor):
        return f"{value.dtype} of {value.dim()} dimensions{', with gradient' if value.requires_grad else ''}"
    if inspect.ismethod(value):
        return signature(value)
    if isinstance(value, int | float) and not isinstance(value, bool):
        return "number"
    for kind in (bool, str, dict, list):
        if isinstance(value, kind):
            return kind.__name__
    return "anything"


def parameters_of(text):
    return inspect.signature(eval(f"lambda {text[1:-1]}: None", {"inf": math.inf})).parameters


def is_compatible(released, now):
    """For signatures: whether every call that fitted `released` still fits, and means the same."""
    if released == "anything":
        return True
    if not (released.startswith("(") and now.startswith("(")):
        return released == now
    before = parameters_of(released)
    after = parameters_of(now)
    for place, old in enumerate(before.values()):
        if old.kind in (old.VAR_POSITIONAL, old.VAR_KEYWORD):
            if all(new.kind != old.kind for new in after.values()):
                return False
            continue
        new = after.get(old.name)
        if new is None or new.kind not in (old.kind, new.POSITIONAL_OR_KEYWORD):
            return False
        if old.kind != old.KEYWORD_ONLY and list(after).index(old.name) != place:
            return False
        if old.default is not old.empty and new.default != old.default:
            return False
    added = [new for name, new in after.items() if name not in before]
    return all(new.default is not new.empty or new.kind in (new.VAR_POSITIONAL, new.VAR_KEYWORD) for new in added)


def members(name, instance, only=None):
    chosen = only or [member for member in dir(instance) if not member.startswith("_")]
    inherited = dir(tuple) if isinstance(instance, tuple) else []
    return {
        f"{name}.{member}": describe(getattr(instance, member))
        for member in chosen
        if member not in inherited and hasattr(instance, member)
    }


def instances():
    """One of each type that needs no Megatron, as the public functions give it."""
    from megatron_kl.rl.snapshots import Replicated  # what RollingReference takes

    schedule = megatron_kl.FlowSchedule([900.0, 500.0])
    latents = torch.zeros(3, 2)
    sample = {
        "latents": latents,
        "timesteps": schedule.timesteps,
        "log_probs": torch.zeros(2),
        "sde_step_indices": [0],
        "advantage": 1.0,
    }
    logits = torch.zeros(2, 3, requires_grad=True)
    weights = Replicated(torch.zeros(2), None)
    return [
        megatron_kl.FixedKLController(0.1, group=None),
        megatron_kl.AdaptiveKLController(0.1, 0.1, 10, group=None),
        megatron_kl.PIKLController(0.1, 0.1, group=None),
        megatron_kl.ReferenceSchedule(step_lag=2),
        megatron_kl.RollingReference({"weight": weights}, group=None),
        megatron_kl.score_logits(logits, torch.arange(2), ref_logprobs=-torch.ones(2), entropy=True, backend="torch"),
        megatron_kl.dispatch([1, 2], dp_size=1, micro_batch_size=1),
        megatron_kl.flatten_trajectories([sample], schedule)[0],
        schedule.transition(latents[:2], latents[:2], schedule.timesteps),
        schedule,
        weights,
    ]


def public_things():
    """Functions and classes, by the name that a user knows."""
    things = {name: getattr(megatron_kl, name) for name in megatron_kl.__all__}
    things |= {type(instance).__name__: type(instance) for instance in instances()}
    things |= {base.__name__: base for base in megatron_kl.FixedKLController.__mro__[1:-1]}
    things |= {name: getattr(settings, name) for name in ("RegularizerSettings", "HostSettings")}
    return things


def signatures():
    found = {name: signature(thing) for name, thing in public_things().items() if callable(thing)}
    # Each of these keywords has a line of its own, under [loop], so the constructor may spell them out.
    found["KLRegularizer"] = found["KLRegularizer"].replace(", **settings", "")
    for instance in instances():
        found |= members(type(instance).__name__, instance)
    found |= members("KLController", public_things()["KLController"](0.1, "token", None))
    for name in ("enable", "enable_megatron_lm", "is_active"):
        found[f"cpu.{name}"] = signature(getattr(cpu, name))
    for host in HOSTS:
        module = importlib.import_module(f"megatron_kl.hosts.{host}")
        found |= {f"hosts.{host}.{name}": signature(getattr(module, name)) for name in ("install", "uninstall")}
    return found


def test_signatures_methods_and_fields():
    check("signatures", signatures(), is_compatible)


def test_names_stay_in_the_package_and_in_their_modules():
    def is_there(module, thing):
        return getattr(importlib.import_module(module), thing.__name__, None) is thing

    check("exports", dict.fromkeys(megatron_kl.__all__, "exported"))
    check("homes", public_things(), is_there)


def test_sequences_can_be_built_from_their_fields():
    ids = torch.tensor([[0, 0, 1]])
    sequences = Sequences(ids=ids, index=torch.arange(3)[None], ends=torch.tensor([2, 3]), cp_group=None)
    assert sequences.sum(torch.tensor([[1.0, 2.0, 4.0]])).tolist() == [3, 4]


# KLRegularizer in a real loop


def _in_a_loop():
    loop = Loop(MODEL, [{**row, "sampler_logprobs": row["logprobs"]} for row in ROWS])
    defaults = dataclasses.asdict(megatron_kl.KLRegularizer(loop.model).settings)
    found = {f"keyword {name}": repr(value) for name, value in defaults.items()}
    # These give every attribute a tensor, and every metric a value.
    everything = {"kl_log_initial": True, "recompute_old_logprobs": True, "importance_sampling": "token-truncate"}
    kl = megatron_kl.KLRegularizer(loop.model, entropy=True, **{**defaults, **everything})

    def loss_func(_mask, _output):
        found.update(members("current", kl.current, CURRENT))
        found.update(members("current.sequences", kl.current.sequences, ["sum", "to_go", "spread", "unsplit"]))
        found["len(current.sequences)"] = str(len(kl.current.sequences))
        found["Sequences in megatron_kl.rl.sequences"] = is_from("megatron_kl.rl.sequences", kl.current.sequences)
        return *kl.current.aggregate(kl.current.logprobs), {}

    (minibatch,) = kl.prepare(**loop.arguments(loss_func, fields=("loss_mask", "sampler_logprobs")))
    found["MiniBatch in megatron_kl.mcore.microbatch"] = is_from("megatron_kl.mcore.microbatch", minibatch)
    found["MiniBatch.num_tokens"] = str(minibatch.num_tokens)
    found["MiniBatch.num_sequences"] = str(minibatch.num_sequences)
    found["len(MiniBatch.microbatches)"] = str(len(minibatch.microbatches))
    # Between prepare and train, a loop takes the penalty in its rewards from these.
    before_training = ["labels", "mask", "weights", "ref_logprobs", "sampler_logprobs", "sequences", "penalize_rewards"]
    found |= members("MiniBatch.microbatches[0]", minibatch.microbatches[0], before_training)
    kl.train(minibatch)
    found |= {f"metric {name}": describe(value) for name, value in kl.step().items()}
    names = [name for name in dir(kl) if not name.startswith("_") and name != "current"]
    return found | members("KLRegularizer", kl, names)


def is_from(module, instance):
    return str(getattr(importlib.import_module(module), type(instance).__name__, None) is type(instance))


def in_a_loop():
    return on_ranks(1, _in_a_loop)[0]


def test_the_regularizer_its_keywords_current_and_metrics():
    check("loop", in_a_loop(), is_compatible)


# The commands


def parse(command, words):
    return cli.parse([command, *words.split()])[1]


def usage(command):
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        cli.parse([command, "--help"])
    return text.getvalue().split("\n\n")[0]


def as_typed(value):
    """A size and a list of that one size are typed alike, and so are 600 and 600.0."""
    if isinstance(value, list | tuple):
        return ",".join(map(as_typed, value))
    return str(value).removesuffix(".0")


def flags():
    """Each flag's default."""
    found = {}
    for command, lines in SHORTEST.items():
        parsed = {line: parse(command, line) for line in lines}
        found[command] = "a command"
        for flag in re.findall(r"--[\w-]+", usage(command)):
            without = [options for line, options in parsed.items() if flag not in line.split()]
            name = flag.removeprefix("--no-").removeprefix("--").replace("-", "_")
            if flag == "--config" or not without:
                found[f"{command} {flag}"] = "anything"
            else:
                found[f"{command} {flag}"] = as_typed(getattr(without[0], name, "not among the options"))
    found["report RUN RUN"] = as_typed(parse("report", "first second").runs)
    found["run SCRIPT"] = parse("run", "script.py").script
    found["run SCRIPT ARGUMENTS"] = as_typed(parse("run", "script.py --lr 1 --kl-coef 2").arguments)
    return found


def test_flags_and_their_defaults():
    check("flags", flags(), is_compatible)


def choices():
    return {
        f"{command} {flag}": words
        for command in SHORTEST
        for flag, words in re.findall(r"(--[\w-]+)\s+\{(.*?)\}", usage(command))
    }


def test_the_flags_choices():
    def takes_each(words, command_and_flag):
        command, flag = command_and_flag.split()
        name = flag.removeprefix("--").replace("-", "_")
        parsed = [parse(command, f"{SHORTEST[command][-1]} {flag} {word}") for word in words.split(",")]
        return as_typed([getattr(options, name) for options in parsed]) == words

    check("choices", {name: name for name in flags()}, takes_each)


def fields(prefix, record):
    found = {}
    for name, value in record.items():
        found[f"{prefix} {name}"] = describe(value)
        if isinstance(value, dict):
            found |= fields(f"{prefix} {name}", value)
    return found


def outputs(folder):
    """The fields of the files that `train` and `score` write, with the options that add some."""
    rollouts = write_jsonl(folder / "rollouts.jsonl", [{**row, "group": 0} for row in ROWS])
    given = {"model": "builtin", "rollouts": rollouts, "batch_size": 2}
    (metrics,) = train(1, folder / "run", **given, steps=1, kl_log_initial=True, dtype="fp16", initial_loss_scale=1)
    on_ranks(1, execute, "score", **given, ref_model="builtin", output=folder / "scores.jsonl")
    found = fields("train's metrics.jsonl:", metrics)
    found |= fields("score's lines:", read_jsonl(folder / "scores.jsonl")[0])
    found |= fields("score's summary:", json.loads((folder / "scores.summary.json").read_text()))
    return found


def test_the_fields_that_train_and_score_write(tmp_path):
    check("outputs", outputs(tmp_path))


# The hosts. Their metrics are compared by name in tests/hosts/test_released_checkpoints.py.


def _plugin_starts(module, value):
    """Whether verl's import of the entry point switches the plugin on."""
    os.environ["MEGATRON_KL"] = value
    log = io.StringIO()
    logging.getLogger("megatron_kl").handlers = [logging.StreamHandler(log)]
    sys.modules.pop(module, None)
    try:
        importlib.import_module(module)
    except SystemExit:
        return "refused"
    importlib.import_module("megatron_kl.hosts.verl").uninstall()
    return "active" if "is active" in log.getvalue() else "inert"


def _entry_points():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    found = {f"script {name}": target for name, target in project["scripts"].items()}
    found |= {f"verl.plugins {name}": target for name, target in project["entry-points"]["verl.plugins"].items()}
    starts = functools.partial(_plugin_starts, found["verl.plugins megatron_kl"])
    for value in ("", "0", "1"):
        found[f"MEGATRON_KL of {value!r}"] = starts(value)
    defaults = dataclasses.asdict(settings.HostSettings())
    with_all = starts(",".join(f"{name}={value}" for name, value in defaults.items()))
    found |= {f"MEGATRON_KL with {name}": with_all for name in defaults}
    found["MEGATRON_KL with a wrong key"] = starts("kl_traget=1")
    return found


def entry_points():
    return on_ranks(1, _entry_points)[0]


def test_entry_points_and_the_variable_for_verl():
    check("entry points", entry_points())


def test_slime_reads_its_settings_under_the_key_megatron_kl():
    from megatron_kl.hosts import slime

    with pytest.raises(ValueError, match="Did you mean kl_target"):
        slime.install(argparse.Namespace(megatron_kl={"kl_traget": 1}))


def _megatron_lm_flags():
    cpu.enable_megatron_lm()
    from megatron.training import arguments

    importlib.import_module("megatron_kl.hosts.megatron_lm").install()
    parser = arguments.add_megatron_arguments(argparse.ArgumentParser())
    # A flag that is absent stays out of Megatron's arguments, and its setting keeps the default.
    values = {**dataclasses.asdict(settings.HostSettings()), **vars(parser.parse_args([]))}
    return {
        flag: as_typed(values[action.dest])
        for flag, action in parser._option_string_actions.items()
        if flag.startswith(("--kl-", "--no-kl-"))
    }


def megatron_lm_flags():
    return on_ranks(1, _megatron_lm_flags)[0]


@pytest.mark.skipif(OLD_MEGATRON, reason="this wheel has no megatron.training")
def test_the_flags_in_megatron_lms_parser():
    check("Megatron-LM's flags", megatron_lm_flags())


def write_record():
    record = new_record()
    record["exports"] = dict.fromkeys(megatron_kl.__all__, "exported")
    record["homes"] = {name: thing.__module__ for name, thing in public_things().items()}
    record["signatures"] = signatures()
    record["loop"] = in_a_loop()
    record["flags"] = flags()
    record["choices"] = choices()
    with tempfile.TemporaryDirectory() as folder:
        record["outputs"] = outputs(Path(folder))
    record["entry points"] = entry_points()
    record["Megatron-LM's flags"] = megatron_lm_flags()
    with RECORD.open("w") as file:
        file.write("# What 0.1.0 released. Don't edit this: see tests/test_released.py.\n\n")
        record.write(file)
