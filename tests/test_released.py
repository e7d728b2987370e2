"""The programs of the released manual still run.

tests/fixtures/released_manual has them word for word, so don't edit it. If one fails, a user's program would too.
Where a break is deliberate, give its upgrade step in CHANGELOG.md, and apply that step in the test.
"""

import argparse
import contextlib
import importlib
import io
import json
import os
import pkgutil
import re
import runpy
import sys
import tomllib

import pytest
import torch
import torch.distributed as dist
import yaml

from megatron_kl import KLRegularizer, cpu, flags, settings
from megatron_kl.app import cli
from tests.support.commands import execute
from tests.support.loops import Loop
from tests.support.manual import code_blocks, command_lines, run_snippets
from tests.support.models import load, make_rollouts, read_jsonl, write_jsonl
from tests.support.ranks import OLD_MEGATRON, ROOT, free_port, on_ranks

MANUAL = ROOT / "tests" / "fixtures" / "released_manual"
PROGRAMS = (MANUAL / "programs.md").read_text()
REFERENCE = (MANUAL / "reference.md").read_text()
# These are the shortest command lines that parse.
SHORTEST = {
    "train": "--model m --output o --prompts p --reward exact",
    "score": "--model m --output o --rollouts r --ref-model m",
    "bench": "",
    "report": "folder",
}
STEP_METRICS = {"kl/mean", "kl/controller_input", "kl/coef", "kl/loss", "kl/ref_step", "kl/initial"}
MISMATCH_METRICS = {f"mismatch/{name}" for name in ("mean_abs_diff", "max_abs_diff", "kl", "clipped", "ess")}


def table(heading):
    """Return each name in a table of the reference, with its default as text and its choices."""
    section = REFERENCE.split(f"### {heading}\n")[1].split("\n#")[0]
    rows = re.findall(r"^\| `([a-z_-][\w-]*)` \| `?(.*?)`? \| .*?(?:\((`.*`)\))? \|$", section, re.M)
    assert len(rows) == len(re.findall(r"^\| `[^A-Z]", section, re.M)) > 0
    return {name: (default or "None", re.findall(r"`(.*?)`", choices)) for name, default, choices in rows}


def host_defaults():
    return {name: default for name, (default, _) in (table("Everywhere") | table("In the hosts")).items()}


def spellings(flag, default, choices):
    """Return the ways to type a flag."""
    if default in ("True", "False"):
        return [[flag], [f"--no-{flag[2:]}"]]
    return [[flag, word] for word in choices or ["1" if default == "None" else default]]


# Python


def test_the_snippets_run(tiny):
    snippets = code_blocks(PROGRAMS, "python")
    assert len(snippets) == 16
    on_ranks(1, run_snippets, snippets, tiny())


def _minimal_loop():
    dist.destroy_process_group()  # the script starts its own, as it would under torchrun
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        runpy.run_path(str(MANUAL / "examples" / "minimal_loop.py"), run_name="__main__")
    return printed.getvalue()


@pytest.mark.slow
def test_the_example_loop_holds_its_target():
    (printed,) = on_ranks(1, _minimal_loop)
    assert float(re.findall(r"step 149: .* KL (\S+),", printed)[0]) == pytest.approx(0.05, rel=0.25)


def _keywords_current_and_metrics(folder):
    rows = [{**row, "sampler_logprobs": row["logprobs"]} for row in make_rollouts(2, sampler=load(folder))]
    loop = Loop(folder, rows)
    defaults = KLRegularizer(loop.model).settings
    keywords = {}
    for name, (default, _) in (table("Everywhere") | table("Only in KLRegularizer and train")).items():
        keywords[name] = getattr(defaults, name)
        assert str(keywords[name]) == default, name
    # These give every attribute a tensor, and every metric a value.
    keywords.update(kl_target=0.1, kl_log_initial=True, recompute_old_logprobs=True, importance_sampling="token-mask")
    kl = KLRegularizer(loop.model, entropy=True, **keywords)

    def loss_func(mask, _):
        current = kl.current
        for name in ("logprobs", "entropy", "kl"):
            assert (getattr(current, name).shape, getattr(current, name).requires_grad) == (mask.shape, True), name
        for name in ("ref_logprobs", "old_logprobs", "importance_weights", "mask"):
            assert (getattr(current, name).shape, getattr(current, name).requires_grad) == (mask.shape, False), name
        counts = current.sequences.sum(mask)
        assert counts.tolist() == mask.sum(1).tolist() == current.sequences.to_go(mask)[:, 0].tolist()
        advantages = current.penalize_advantages(current.sequences.spread(current.penalize_rewards(counts)))
        assert torch.equal(advantages * mask, counts[:, None] * mask)
        return *current.aggregate(advantages * current.logprobs), {}

    arguments = {"loss_func": loss_func, "fields": ("loss_mask", "sampler_logprobs")}
    for _ in range(2):
        kl.forward_backward(**loop.arguments(**arguments))
        loop.optimizer.step()
        metrics = kl.step()
    assert (kl.steps_done, kl.controller.value > 0) == (2, True)
    assert measured(metrics) >= STEP_METRICS | MISMATCH_METRICS
    held_out = kl.evaluate(**loop.arguments(**arguments))
    assert measured(held_out) >= {
        "kl/mean",
        "kl/ref_step",
        "kl/tokens",
        "kl/sequences",
    }


def measured(metrics):
    return {name for name, value in metrics.items() if value is not None}


def test_the_regularizers_keywords_current_and_metrics(tiny):
    on_ranks(1, _keywords_current_and_metrics, tiny(num_hidden_layers=2))


# The commands


def test_the_command_lines_and_the_configs_parse(monkeypatch):
    monkeypatch.chdir(MANUAL)
    lines = command_lines(PROGRAMS)
    assert len(lines) == 28
    lines += [["train", "--config", f"examples/{name}.yaml"] for name in ("quickstart", "distill/config")]
    for words in lines:
        assert cli.parse(words)[0] == words[0]


@pytest.mark.parametrize("command", SHORTEST)
def test_every_flag_parses_and_keeps_its_default(command):
    parser, _ = cli.build_parser()
    shortest = [command, *SHORTEST[command].split()]
    _, options = cli.parse(shortest)
    if command == "train":
        options = options.resolved(distils=False)  # some defaults depend on the data
    for flag, (default, choices) in table(f"megatron-kl {command}").items():
        for words in spellings(flag, default, choices):
            parser.parse_args([*shortest, *words])
        if flag not in [*shortest, "--config"]:
            assert str(getattr(options, flag[2:].replace("-", "_"))) == default, flag


def _train_and_score(folder):
    (row,) = map(json.loads, code_blocks(PROGRAMS, "json"))
    rollouts = write_jsonl(folder / "in.jsonl", [row, {**row, "response_ids": [4, 3], "reward": 0.0}])
    common = {"model": "builtin", "batch_size": 32}
    execute("score", **common, ref_model="builtin", rollouts=rollouts, ref_top_k=2, output=folder / "scores.jsonl")
    sampling = {"prompts": "builtin", "eval_prompts": "builtin", "reward": "count-up", "max_new_tokens": 2}
    more_metrics = {"kl_target": 0.1, "kl_log_initial": True, "dtype": "fp16", "initial_loss_scale": 1}
    execute("train", **common, **sampling, **more_metrics, steps=1, save_interval=0, output=folder / "run")


def test_the_fields_that_train_and_score_write(tmp_path):
    on_ranks(1, _train_and_score, tmp_path)
    (metrics,) = read_jsonl(tmp_path / "run" / "metrics.jsonl")
    held_out = {"reward", "kl", "truncated", "response_length"}
    assert set(metrics) >= {
        *("step", "reward", "reward_std", "no_signal", "response_length", "truncated", "loss", "grad_norm"),
        *("clipped", "entropy", "lr", "skipped", "loss_scale", *STEP_METRICS, *MISMATCH_METRICS),
        *(f"{prefix}/{name}" for prefix in ("eval", "eval/initial") for name in held_out),
    }
    (timings,) = read_jsonl(tmp_path / "run" / "timings.jsonl")
    assert set(timings) >= {f"seconds/{phase}" for phase in ("sample", "reward", "reference", "train", "step", "eval")}
    assert set(timings) >= {f"tokens_per_second/{phase}" for phase in ("sample", "reference", "train", "eval")}

    assert set(read_jsonl(tmp_path / "scores.jsonl")[0]) >= {
        *("prompt_ids", "response_ids", "reward", "group", "logprobs", "loss_mask", "temperature"),
        *("policy_logprobs", "ref_logprobs", "entropy", "kl", "response_tokens"),
        *("ref_top_ids", "ref_top_logprobs", "ref_top_tokenizer", "ref_top_kl"),
    }
    summary = json.loads((tmp_path / "scores.summary.json").read_text())
    assert set(summary) >= {"rollouts", "tokens", "rollouts_with_sampler_logprobs", "mismatch_max_abs_diff"}
    for name in ("k1", "k2", "k3", "exact", "entropy", "top_k", "top_k_mass", "mismatch_abs_diff", "mismatch_kl"):
        assert set(summary["per_token"][name]) >= {"mean", "standard_error"}


# The hosts. tests/hosts/test_released_checkpoints.py compares their metrics by name.


def test_the_hosts_settings_keep_their_defaults():
    defaults = settings.HostSettings()
    assert {name: str(getattr(defaults, name)) for name in host_defaults()} == host_defaults()


def _start_verls_plugin(module, value):
    os.environ["MEGATRON_KL"] = value
    sys.modules.pop(module, None)  # verl has imported it already
    importlib.import_module(module)
    from verl.trainer.ppo.core_algos import kl_penalty

    return hasattr(kl_penalty, "__wrapped__")


@pytest.mark.parametrize("value", ["", "0", "1", *re.findall(r"MEGATRON_KL=(\S+)", PROGRAMS)])
def test_megatron_kl_switches_verls_plugin_on(value):
    entry_points = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    (is_active,) = on_ranks(1, _start_verls_plugin, entry_points["verl.plugins"]["megatron_kl"], value)
    assert is_active == (value not in ("", "0"))


def test_slime_finds_its_function_and_reads_its_key():
    (path,) = re.findall(r"--custom-megatron-init-path (\S+)", PROGRAMS)
    config = yaml.safe_load((MANUAL / "examples" / "hosts" / "slime.yaml").read_text())
    config["megatron_kl"]["kl_traget"] = 1  # it comes last, so the error shows that the other keys were taken
    with pytest.raises(ValueError, match="Did you mean kl_target"):
        pkgutil.resolve_name(path)(argparse.Namespace(**config))


def _megatron_lms_flags():
    cpu.enable_megatron_lm()
    from megatron.training import arguments

    from megatron_kl.hosts import megatron_lm

    megatron_lm.install()
    parser = arguments.add_megatron_arguments(argparse.ArgumentParser(allow_abbrev=False))
    rows = table("Everywhere") | table("In the hosts")
    rows["kl_off_policy_ratio"] = ("True", [])  # it is a switch, though the table gives it no default
    for name, (default, choices) in rows.items():
        for words in spellings(flags.flag(name), default, choices):
            assert name in vars(parser.parse_args(words))


@pytest.mark.skipif(OLD_MEGATRON, reason="this wheel has no megatron.training")
def test_the_settings_are_flags_of_megatron_lm():
    on_ranks(1, _megatron_lms_flags)
