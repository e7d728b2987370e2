"""Stopping, failing and going on."""

import contextlib
import itertools
import math
import os
import resource
import shutil
import signal

import pytest
import torch
import torch.distributed as dist

from tests.support.commands import assert_identical_weights, assert_same_metrics, execute, refusal, train
from tests.support.models import make_rollouts, read_jsonl, write_jsonl
from tests.support.ranks import on_ranks

KL = {"kl_coef": 0.5, "kl_target": 0.05, "kl_penalty_step_lag": 2}
BUILT_IN = {
    "model": "builtin",
    "prompts": "builtin",
    "reward": "count-up",
    "max_new_tokens": 4,
    "batch_size": 8,
    "lr": 1e-2,
}


@pytest.fixture
def options(tiny, tmp_path):
    rollouts = write_jsonl(tmp_path / "rollouts.jsonl", make_rollouts(24))
    return {
        "model": tiny(tie_word_embeddings=True),
        "rollouts": rollouts,
        "batch_size": 8,
        "lr": 1e-3,
        "adam_eps": 1e-5,
        **KL,
    }


def _each_step_in_a_run_of_its_own(stops, **options):
    for steps in stops:
        # fp16's first steps overflow. A run that ends among them fails, but it has saved, and can go on.
        overflows = options.get("dtype") == "fp16" and steps == 1
        with pytest.raises(ValueError, match="every step was skipped") if overflows else contextlib.nullcontext():
            execute("train", steps=steps, resume=True, export=steps == stops[-1], **options)


@pytest.mark.parametrize(
    ("ranks", "layout", "other_ranks", "other_layout"),
    [
        (2, {"tp": 2}, 4, {"pp": 2, "vpp": 2}),
        (4, {"pp": 2, "distributed_optimizer": True, "overlap": True}, 2, {"tp": 2, "distributed_optimizer": True}),
    ],
    ids=["plain", "distributed-optimizer"],
)
def test_a_resume_is_exact_in_the_same_layout_and_close_in_another(
    tmp_path, options, ranks, layout, other_ranks, other_layout
):
    whole = train(ranks, tmp_path / "whole", steps=6, save_interval=3, **options, **layout)
    assert len({row["kl/coef"] for row in whole}) >= 4
    for name in ("same", "other"):
        shutil.copytree(tmp_path / "whole", tmp_path / name)
        shutil.rmtree(tmp_path / name / "checkpoints" / "step_0000006")
        shutil.rmtree(tmp_path / name / "hf")
    assert train(ranks, tmp_path / "same", steps=6, resume=True, **options, **layout) == whole
    assert_identical_weights(tmp_path / "same", tmp_path / "whole")
    assert_same_metrics(train(other_ranks, tmp_path / "other", steps=6, resume=True, **options, **other_layout), whole)


@pytest.mark.parametrize(
    "changes",
    [
        {"dtype": "fp16", "initial_loss_scale": 2**20, "kl_penalty_step_lag": None, "kl_ref_ema_decay": 0.5},
        {"dtype": "bf16", "model": "moe", "ep": 2, "kl_log_initial": True, "kl_horizon": 16},
        {**BUILT_IN, "rollouts": None, "kl_penalty_step_lag": None, "kl_ref_reset_interval": 3},
    ],
    ids=["fp16-ema", "bf16-experts", "sampled"],
)
@pytest.mark.slow(both_versions=True)
def test_other_state_is_exact_too(tiny, tmp_path, options, changes):
    options = {**options, **changes, **({"model": tiny("qwen3_moe")} if "ep" in changes else {})}
    whole = train(2, tmp_path / "whole", steps=8, **options)
    on_ranks(2, _each_step_in_a_run_of_its_own, (1, 5, 8), output=tmp_path / "parts", **options)
    assert read_jsonl(tmp_path / "parts" / "metrics.jsonl") == whole
    assert_identical_weights(tmp_path / "parts", tmp_path / "whole")
    assert sorted(os.listdir(tmp_path / "parts" / "checkpoints")) == ["step_0000005", "step_0000008"]


def test_a_change_on_resume_is_applied_or_refused(tiny, tmp_path, options):
    options = {**options, "model": tiny(), "ref_model": tiny(drift=0.02), "kl_penalty_step_lag": None, "steps": 3}
    whole = train(1, tmp_path / "whole", **options)
    train(1, tmp_path / "run", **{**options, "steps": 1, "save_interval": 1})
    options.update(output=tmp_path / "run", resume=True)
    assert "--ref-model's weights" in refusal(1, "train", **{**options, "ref_model": tiny(drift=0.03)})
    tied = dict.fromkeys(["model", "ref_model"], tiny(tie_word_embeddings=True))
    assert "tied was False, is True" in refusal(1, "train", **{**options, **tied})
    assert train(1, **{**options, "ref_model": shutil.copytree(tiny(drift=0.02), tmp_path / "moved")}) == whole
    blunted = train(1, **{**options, "adam_eps": 10})
    assert (blunted[1] == whole[1], blunted[2] == whole[2]) == (True, False)
    path = tmp_path / "run" / "checkpoints" / "step_0000001" / "metadata.json"
    path.write_bytes(bytes(path.stat().st_size))
    assert "is damaged" in refusal(1, "train", **options)


def _signalled(options):
    from megatron_kl.app.train.trainer import Trainer

    step = Trainer.step

    def signalling(self, rollouts):
        if self.kl.steps_done == 2 and dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        return step(self, rollouts)

    Trainer.step = signalling
    execute("train", **options)


def _with_a_file_size_limit(options):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, resource.RLIM_INFINITY))
    with pytest.raises(OSError, match=r"couldn't save step 4.*earlier checkpoints are untouched"):
        execute("train", **options)


def test_sigterm_a_failed_save_and_bad_checkpoints_leave_the_run_usable(tmp_path, options):
    whole, output = train(2, tmp_path / "whole", steps=5, pp=2, **options), tmp_path / "run"
    options = {**options, "output": output, "steps": 5, "pp": 2}
    on_ranks(2, _signalled, options)
    assert (os.listdir(output / "checkpoints"), read_jsonl(output / "metrics.jsonl")) == (["step_0000003"], whole[:3])
    assert "Pass --resume to go on" in refusal(2, "train", **options)

    options["resume"] = True
    on_ranks(2, _with_a_file_size_limit, {**options, "save_interval": 1})
    assert os.listdir(output / "checkpoints") == ["step_0000003"]
    assert "--kl-penalty-step-lag was 2, is 3" in refusal(2, "train", **{**options, "kl_penalty_step_lag": 3})

    newer = shutil.copytree(output / "checkpoints" / "step_0000003", output / "checkpoints" / "step_0000004")
    os.truncate(max(newer.glob("*.distcp"), key=os.path.getsize), 100)
    assert "truncated. Move it away to go on from step_0000003" in refusal(2, "train", **options)
    shutil.rmtree(newer)

    changed = shutil.copytree(output, tmp_path / "changed")
    warnings = on_ranks(2, execute, "train", **{**options, "output": changed, "kl_target": 0.2, "save_interval": 0})[0]
    assert any("--kl-target was 0.05, is 0.2" in warning for warning in warnings)
    assert train(2, **options) == whole
    assert train(2, **{**options, "resume": None, "overwrite": True, "steps": 1}) == whole[:1]
    assert not (output / "checkpoints").exists()


def _poisoned(options):
    from megatron_kl.app.model.optimizer import Optimizer

    step, weights = Optimizer.step, []

    def poisoning(self):
        parameter = next(self.chunks.models[0].parameters())
        weights.append(parameter.detach().clone())
        if len(weights) == 3 and dist.get_rank() == 1:
            parameter.main_grad.view(-1)[0] = math.nan
        return step(self)

    Optimizer.step = poisoning
    warnings = execute("train", **options)
    assert [torch.equal(before, after) for before, after in itertools.pairwise(weights)] == [False, False, True]
    return [warning for warning in warnings if "wasn't finite" in warning]


def test_a_nan_gradient_on_one_stage_skips_the_step_on_all(tmp_path, options):
    options = {**options, "kl_horizon": 16}  # this rule moves the coefficient at every update
    said = on_ranks(2, _poisoned, {**options, "output": tmp_path / "run", "steps": 4, "pp": 2, "save_interval": 0})
    assert said == [["step 2: the gradient wasn't finite, so all ranks skipped 1 update(s)."]] * 2
    rows = read_jsonl(tmp_path / "run" / "metrics.jsonl")
    assert [row["skipped"] for row in rows] == [0, 0, 1, 0]
    assert rows[1]["kl/coef"] != rows[2]["kl/coef"] == rows[3]["kl/coef"]
