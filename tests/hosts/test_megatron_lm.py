"""Test Megatron-LM's own loop, from the megatron-core wheel, and from checkouts in MEGATRON_LM_CHECKOUTS."""

import argparse
import contextlib
import functools
import importlib.metadata
import io
import os
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import torch

from megatron_kl import cpu
from megatron_kl._support import patched
from megatron_kl.app import cli
from tests.hosts import float64_divergence, support
from tests.hosts.support import ON_A_CPU, TINY_GPT, checkouts, column, environment, logged
from tests.support.ranks import OLD_MEGATRON, ROOT, on_ranks, run, torchrun_command

SCRIPT = Path(__file__).with_name("pretrain_script.py")
KL = ["--kl-coef", "0.5", "--kl-target", "0.01", "--kl-penalty-step-lag", "2"]
TP2_PP2 = ["--tensor-model-parallel-size", "2", "--pipeline-model-parallel-size", "2"]
TP2_CP2 = ["--tensor-model-parallel-size", "2", "--context-parallel-size", "2"]
wheel = pytest.mark.skipif(OLD_MEGATRON, reason="this wheel has no megatron.training")


def _pretrain(words, launcher):
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
    with contextlib.redirect_stdout(io.StringIO()) as output:
        if launcher:
            importlib.import_module("megatron_kl.app.run").main(cli.parse(["run", str(SCRIPT), *words])[1])
        else:
            cpu.enable_megatron_lm()
            sys.argv = [str(SCRIPT), *words]
            runpy.run_path(str(SCRIPT), run_name="__main__")
    return logged(output.getvalue())


def pretrain(*words, launcher=True, ranks=4):
    return on_ranks(ranks, _pretrain, [*ON_A_CPU, *TINY_GPT, *map(str, words)], launcher)[-1]


def check_resume(launch, folder, *from_third):
    """Run six iterations, and the last three again from the checkpoint after the third."""
    whole = launch("--train-iters", 6, *KL, "--save", folder, "--save-interval", 3)
    assert column(whole, "kl/ref_step") == [0, 0, 0, 1, 2, 3]
    assert min(column(whole, "kl/mean")[1:]) > 1e-3
    assert len(set(column(whole, "kl/coef"))) >= 4
    (folder / "latest_checkpointed_iteration.txt").write_text("3")
    resumed = launch("--train-iters", 6, *KL, "--load", folder, *from_third)
    for name in ("lm loss", "grad norm", "kl/mean", "kl/coef", "kl/ref_step"):
        # Older releases print the mean of a run's first two iterations as its second.
        assert column(resumed, name)[::2] == column(whole, name)[3::2], name
    return whole


@wheel
def test_train_save_and_resume_at_tp2_pp2(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    launch = functools.partial(pretrain, *TP2_PP2, "--tensorboard-dir", tmp_path / "board")
    whole = check_resume(launch, tmp_path / "saved", "--ckpt-step", 3)
    events = EventAccumulator(str(tmp_path / "board")).Reload().Scalars("kl/mean")
    assert [event.value for event in events[:6]] == pytest.approx(column(whole, "kl/mean"), rel=1e-5)


def _with_a_fraction(words):
    """Return the logged rows, and for each pass through the layers whether it had a gradient."""
    cpu.enable_megatron_lm()
    from megatron.core.transformer.transformer_block import TransformerBlock

    passes = []

    def note(module, _inputs, _output):
        if isinstance(module, TransformerBlock):
            passes.append(torch.is_grad_enabled())

    torch.nn.modules.module.register_module_forward_hook(note)
    return _pretrain([*ON_A_CPU, *TINY_GPT, "--kl-fraction", "0.25", *map(str, words)], launcher=True), passes


@wheel
def test_with_a_fraction_the_reference_runs_on_its_share_alone_and_a_resume_is_exact(tmp_path):
    def launch(*words):
        ((rows, passes),) = on_ranks(1, _with_a_fraction, words)
        assert passes == [False, True, True, True, True] * len(rows), passes
        return rows

    check_resume(launch, tmp_path, "--ckpt-step", 3)


@wheel
def test_the_curve_is_the_stock_one_at_tp2_cp2_until_the_kl_acts():
    words = ["--train-iters", 3, *TP2_CP2]
    stock, off = pretrain(*words, launcher=False), pretrain(*words, "--kl-coef", 0)
    # With the reference always equal to the policy, all of the adapter runs, and the KL's gradient is 0.
    idle, anchored = pretrain(*words, "--kl-coef", 1, "--kl-ref-reset-interval", 1), pretrain(*words, "--kl-coef", 30)
    assert len(stock) == 3
    for name in ("lm loss", "grad norm"):
        assert column(off, name) == column(stock, name)
        assert column(idle, name) == pytest.approx(column(stock, name), rel=1e-4, abs=1e-3 * (name == "grad norm"))
    assert anchored[1]["grad norm"] > 2 * stock[1]["grad norm"]


def divergence_flags(name):
    beta = ["--kl-jsd-beta", float64_divergence.BETA] if name == "jsd" else []
    return ["--kl-coef", float64_divergence.COEF, "--kl-estimator", name, *beta]


def check_against_float64(ours, oracle):
    penalties = [float64_divergence.COEF * mean for mean in column(ours, "kl/mean")]
    assert len(ours) == 3
    assert min(penalties[1:]) > 0.1
    totals = [loss + penalty for loss, penalty in zip(column(ours, "lm loss"), penalties, strict=True)]
    # Older releases print the mean of a run's first two iterations as its second, of both terms alike.
    assert totals == pytest.approx(column(oracle, "lm loss"), rel=1e-4)
    assert column(ours, "grad norm") == pytest.approx(column(oracle, "grad norm"), rel=1e-4, abs=1e-3)


def _with_a_divergence(words, name, by_the_plugin):
    words = [*ON_A_CPU, *TINY_GPT, *words, *(divergence_flags(name) if by_the_plugin else [])]
    if not by_the_plugin:
        float64_divergence.add_to_the_loss(name)
    with support.no_warning_of_ours():
        return _pretrain(list(map(str, words)), launcher=by_the_plugin)


@wheel
@pytest.mark.parametrize(("name", "tp"), [("forward", 1), ("jsd", 2)])
def test_the_other_dense_divergences_train_as_in_float64(name, tp):
    words = ["--train-iters", 3, "--tensor-model-parallel-size", tp]
    ours, oracle = (on_ranks(tp, _with_a_divergence, words, name, by_the_plugin)[-1] for by_the_plugin in (True, False))
    check_against_float64(ours, oracle)


@wheel
def test_a_beta_without_jsd_is_refused():
    with pytest.raises(AssertionError, match="ValueError: kl_jsd_beta only applies with kl_estimator jsd"):
        pretrain("--train-iters", 1, "--kl-jsd-beta", 0.1, ranks=1)


def _from_the_variable(words, settings):
    """Return the logged rows, and each iteration's count of tokens."""
    cpu.enable_megatron_lm()
    from megatron.training import training

    consume = training.consume_seqlen_stats_in_iteration
    counts = []
    training.consume_seqlen_stats_in_iteration = lambda: counts.append(consume()) or counts[-1]
    os.environ["MEGATRON_KL"] = settings
    return _pretrain([*ON_A_CPU, *TINY_GPT, *map(str, words)], launcher=True), [tokens for tokens, _ in counts]


@wheel
def test_settings_from_the_variable_a_reference_from_the_folder_of_load_and_stocks_token_counts(tmp_path):
    pretrain("--train-iters", 2, "--save", tmp_path, "--save-interval", 1, ranks=1)

    def first_row(*words):
        words = ["--train-iters", 1, "--kl-coef", 0.25, "--load", tmp_path, "--finetune", *words]
        ((rows, counts),) = on_ranks(1, _from_the_variable, words, f"kl_coef=3,kl_ref_checkpoint={tmp_path}")
        assert counts == [4 * 32]
        assert rows[0]["kl/coef"] == 0.25
        return rows[0]

    assert first_row().get("kl/mean", 0) == 0  # the latest iteration, as --load takes it
    assert first_row("--kl-ref-checkpoint", tmp_path / "iter_0000001")["kl/mean"] > 1e-3


def _refusals(folder):
    cpu.enable_megatron_lm()
    import megatron.training

    from megatron_kl.hosts import megatron_lm
    from megatron_kl.settings import HostSettings
    from tests.support.loops import Loop

    model = Loop(folder, []).model
    hooks = megatron_lm._Hooks(HostSettings())

    def train(**given):
        megatron.training.get_args = lambda: argparse.Namespace(**{"kl_coef": 0.1, "ckpt_format": "torch_dist"} | given)
        hooks.train(lambda: None, model=model)

    for given, message in [
        ({"moe_expert_rank_capacity_factor": 1.5}, "reruns a step that dropped tokens"),
        ({"non_persistent_ckpt_type": "local"}, "local with --ckpt-format torch_dist can't hold the KL state"),
        ({"non_persistent_ckpt_type": "global", "ckpt_format": "torch"}, "can't hold the KL state"),
    ]:
        with pytest.raises(ValueError, match=message):
            train(**given)
    with patched(model[0].ddp_config, fp8_param_gather=True), pytest.raises(ValueError, match="fp8_param_gather off"):
        train()
    train(non_persistent_ckpt_type="global")
    with pytest.raises(ValueError, match="can't honour this job's Rerunner"):
        hooks.train_step(None, forward_step_func=None, forward_backward_func=type("Rerunner", (), {})())


@wheel
def test_what_would_lose_our_state_or_the_jobs_own_schedule_is_refused(tiny):
    on_ranks(1, _refusals, tiny())


def _console():
    from megatron_kl.hosts import megatron_lm, megatron_rl
    from megatron_kl.settings import HostSettings

    hooks = megatron_lm._Hooks(HostSettings())
    hooks._rl = object.__new__(megatron_rl.MegatronRLHooks)
    sums = {}

    def add_up(loss_dict):
        for name, value in {**loss_dict, "advanced iterations": 1}.items():
            sums[name] = sums.get(name, 0) + value

    def shown_after(*means):
        sums.update(dict.fromkeys(sums, 0))
        for mean in means:
            losses = {} if mean is None else {"kl/mean": torch.tensor(mean)}
            hooks.training_log(
                functools.partial(add_up, losses), loss_dict=losses, total_loss_dict=sums, skipped_iter=0
            )
        return float(sums["kl/mean"] / len(means)) if "kl/mean" in sums else None

    return [shown_after(None, 3.0), shown_after(None), shown_after(1.0, None, 2.0, None)]


def test_the_console_shows_the_mean_over_rollout_batches_and_not_over_their_steps():
    assert on_ranks(1, _console) == [[3.0, None, 1.5]]


def _install_and_uninstall():
    cpu.enable_megatron_lm()
    from megatron.training import training

    from megatron_kl.hosts import megatron_lm

    before = dict(vars(training))
    megatron_lm.install()
    wrapped = training.train_step
    megatron_lm.install()
    assert before["train_step"] is not training.train_step is wrapped
    assert training.load_checkpoint is not before["load_checkpoint"]  # imported by name
    megatron_lm.uninstall()
    assert vars(training) == before
    training.train_step = lambda step: step
    with pytest.raises(ValueError, match=r"train_step takes no forward_backward_func.*tested with 0\.16\.1"):
        megatron_lm.install()
    assert training.train is before["train"]


@wheel
def test_the_adapter_is_idempotent_reversible_and_refuses_a_patch_point_that_moved():
    on_ranks(1, _install_and_uninstall)


@pytest.mark.parametrize("tree", checkouts("MEGATRON_LM_CHECKOUTS"))
def test_an_unmodified_pretrain_gpt(tree, tmp_path):
    def launch(*words):
        words = [tree / "pretrain_gpt.py", *ON_A_CPU, *TINY_GPT, *TP2_PP2, "--mock-data", *words]
        return logged(
            run(torchrun_command(4, "-m", "megatron_kl", "run", *words), env=environment(tree), timeout=400).stdout
        )

    check_resume(launch, tmp_path)


@pytest.mark.parametrize("name", ["forward", "jsd"])
@pytest.mark.parametrize("tree", checkouts("MEGATRON_LM_CHECKOUTS"))
def test_an_unmodified_pretrain_gpt_with_the_other_dense_divergences(tree, name):
    words = [tree / "pretrain_gpt.py", *ON_A_CPU, *TINY_GPT, "--mock-data", "--train-iters", 3]
    words += ["--tensor-model-parallel-size", 2]
    commands = [
        ["-m", "megatron_kl", "run", *words, *divergence_flags(name)],
        [float64_divergence.__file__, name, *words],
    ]
    ours, oracle = (logged(run(torchrun_command(2, *each), env=environment(tree)).stdout) for each in commands)
    check_against_float64(ours, oracle)


def patch_tool(action, tree, **options):
    return run([sys.executable, ROOT / "tools" / "patch_megatron.py", action, tree], **options)


def check_patch(source, tree):
    shutil.copytree(source / "megatron" / "training", tree / "megatron" / "training")
    target = tree / "megatron" / "training" / "__init__.py"
    before = target.read_bytes()
    assert "fits" in patch_tool("check", tree).stdout
    for _ in range(2):
        patch_tool("apply", tree)
    assert target.read_bytes().startswith(before)
    assert target.read_text().count("install()") == 1
    code = "import megatron_kl.cpu as c; c.enable(); import megatron.training.arguments as a; print(a.parse_args())"
    assert (
        "kl_target=0.25" in run([sys.executable, "-c", code, "--kl-target=0.25"], env=environment(tree, source)).stdout
    )
    patch_tool("revert", tree)
    assert target.read_bytes() == before
    with (tree / "megatron" / "training" / "training.py").open("a") as file:
        file.write("\n")
    refused = patch_tool("apply", tree, check=False)
    assert (refused.returncode, target.read_bytes()) == (1, before)
    assert "training.py" in refused.stdout


@wheel
def test_the_patch_for_the_wheel(tmp_path):
    check_patch(Path(importlib.metadata.distribution("megatron-core").locate_file("")), tmp_path)


@pytest.mark.parametrize("tree", checkouts("MEGATRON_LM_CHECKOUTS"))
def test_the_patch_for_a_checkout(tree, tmp_path):
    check_patch(tree, tmp_path)


def _measure(words):
    cpu.enable_megatron_lm()
    from megatron.training import training

    from megatron_kl.hosts import megatron_lm

    megatron_lm.install()
    adapted = training.train_step

    def measuring(*args, **kwargs):
        variants = {
            "stock, with no KL": adapted.__wrapped__,
            "adapter, with the exact KL and its reference pass": adapted,
        }
        support.measure(
            "Megatron-LM", {name: functools.partial(step, *args, **kwargs) for name, step in variants.items()}
        )
        return adapted(*args, **kwargs)

    training.train_step = measuring
    return _pretrain(words, launcher=False)


@wheel
@support.measuring
def test_measure():
    assert on_ranks(4, _measure, [*ON_A_CPU, *TINY_GPT, *TP2_CP2, "--train-iters", "1", "--kl-coef", "1"])[-1]


def _restart(folder):
    """Return the command that a script's new process would get."""
    script = folder / "scripts" / "recipe.py"
    script.parent.mkdir()
    script.write_text(
        "import os, sys\n"
        "os.chdir('scripts')\n"
        "os.execvpe(sys.executable, [sys.executable, '-u', os.path.abspath(__file__), *sys.argv[1:]], os.environ)\n"
    )
    os.chdir(folder)
    with patched(os, execve=lambda path, argv, variables: sys.exit(argv)), pytest.raises(SystemExit) as replaced:
        cli.main(["run", "scripts/recipe.py", "--recipe", "x"])
    return replaced.value.code


@wheel
def test_a_script_that_replaces_its_process_keeps_the_adapter(tmp_path):
    command = [sys.executable, "-u", "-m", "megatron_kl", "run", f"{tmp_path}/scripts/recipe.py", "--recipe", "x"]
    assert on_ranks(1, _restart, tmp_path) == [command]
