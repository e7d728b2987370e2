"""Test Megatron Bridge's real `pretrain` and `finetune`, from the folder that MEGATRON_BRIDGE_PATH names."""

import dataclasses
import functools
import os
import re

import numpy as np
import pytest

from tests.hosts import bridge_job, float64_divergence, support
from tests.hosts.support import column

TP2 = {"model.tensor_model_parallel_size": 2, "model.sequence_parallel": True}
FP32 = {"mixed_precision": None} | {f"{owner}.bf16": False for owner in ("model", "optimizer")}
ROLLING = "kl_coef=0.5,kl_target=0.01,kl_penalty_step_lag=2"
RECIPES = ["pretrain", "sft", "peft:lora"]


@pytest.fixture(scope="module", params=support.checkouts("MEGATRON_BRIDGE_PATH"))
def on_ranks(request):
    with bridge_job.bridge_ranks(request.param) as on_ranks:
        yield on_ranks


@pytest.fixture
def job(on_ranks, tiny, tmp_path):
    """job(ranks, recipe, settings, changes) gives the last rank's rows and weights."""

    def run(ranks, *arguments, kind="qwen3", **options):
        if not (tmp_path / "data").exists():
            sizes = {"vocab_size": support.VOCAB, "hidden_size": support.HIDDEN, "max_position_embeddings": 4096}
            bridge_job.write_inputs(tmp_path, tiny(kind, **sizes))
        return on_ranks(ranks, bridge_job.run, tmp_path, *arguments, **options)[-1]

    return run


def assert_same_training(ours, theirs, *, with_kl=False):
    (rows, weights), (their_rows, their_weights) = ours, theirs
    losses = [row["lm loss"] + (row["kl/loss"] if with_kl else 0) for row in rows]
    assert len(rows) == 3
    assert losses == pytest.approx(column(their_rows, "lm loss"), rel=1e-4)
    assert column(rows, "grad norm") == pytest.approx(column(their_rows, "grad norm"), rel=1e-4)
    assert column(rows, "counted tokens") == column(their_rows, "counted tokens")
    assert weights.keys() == their_weights.keys() != set()
    for name, expected in their_weights.items():  # each has moved by up to 3e-2
        assert np.abs(weights[name] - expected).mean() < 1e-5, name


@pytest.mark.parametrize("recipe", RECIPES)
def test_with_no_setting_the_fused_head_trains_as_stock_at_tp2(job, recipe):
    ours, stock = (job(2, recipe, settings, TP2 | FP32) for settings in ("1", None))
    assert_same_training(ours, stock)
    assert ours[0][0].keys() == stock[0][0].keys()


@pytest.mark.parametrize(
    ("recipe", "name", "more"),
    [("pretrain", "full", ""), ("sft", "jsd", ",kl_jsd_beta=0.1"), ("peft:lora", "forward", ",kl_plain_loss=true")],
)
def test_the_kl_trains_as_in_float64_at_tp2(job, recipe, name, more):
    # The oracle adds its KL to each token's loss, which must then be averaged as ours is: over the whole batch.
    changes = TP2 | FP32 | {"model.calculate_per_token_loss": True, "ddp.average_in_collective": False}
    ours = job(2, recipe, f"kl_coef={float64_divergence.COEF},kl_estimator={name}{more}", changes)
    assert_same_training(ours, job(2, recipe, None, changes, float64=name), with_kl=True)
    assert min(column(ours[0], "kl/loss")[1:]) > 0.01


@pytest.mark.parametrize(
    ("recipe", "kind", "changes"),
    [
        ("pretrain", "qwen3", TP2 | {"checkpoint.ckpt_assume_constant_structure": True}),
        ("sft", "qwen3", TP2),
        ("peft:lora", "qwen3", TP2 | {"peft.dropout": 0.1}),
        ("peft:dora", "qwen3", {"model.pipeline_model_parallel_size": 2}),
        ("peft:lora", "qwen3_moe", {"model.expert_model_parallel_size": 2}),
    ],
)
def test_a_resume_is_exact_in_the_recipes_own_precision(job, recipe, kind, changes):
    changes = changes | {"train.train_iters": 5, "checkpoint.save_interval": 1}
    rows, weights = job(2, recipe, ROLLING, changes | {"checkpoint.save": "saved"}, kind=kind)
    assert column(rows, "kl/ref_step") == [0, 0, 0, 1, 2]
    assert len(set(column(rows, "kl/coef"))) >= 4
    resumed, resumed_weights = job(
        2, recipe, ROLLING, changes | {"checkpoint.load": "saved", "checkpoint.ckpt_step": 3}
    )
    assert resumed == rows[3:]
    np.testing.assert_equal(resumed_weights, weights)


def test_a_run_that_starts_from_anothers_checkpoint_takes_none_of_its_state_and_may_have_a_teacher(job):
    job(1, "sft", ROLLING, {"checkpoint.save": "saved", "checkpoint.save_interval": 1})
    changes = {"checkpoint.pretrained_checkpoint": "saved", "train.train_iters": 1}

    def first_row(settings):
        return job(1, "sft", settings, changes)[0][0]

    assert (first_row(ROLLING)["kl/coef"], first_row("kl_ref_checkpoint=saved")["kl/mean"]) == (0.5, 0)
    for teacher in ("saved/iter_0000001", bridge_job.MODEL):
        assert first_row(f"kl_ref_checkpoint={teacher}")["kl/mean"] > 0.01


@pytest.mark.parametrize(
    "layout",
    [
        {"model.pipeline_model_parallel_size": 2, "model.virtual_pipeline_model_parallel_size": 2},
        {"dist.use_decentralized_pg": True, "dist.use_gloo_process_groups": False},
        {"validation.eval_iters": 1, "validation.eval_interval": 1, "dataset.split": "1,1,0"},
    ],
    ids=["virtual stages", "its own groups", "DP2 with validation"],
)
def test_the_layout_changes_nothing(job, layout):
    changes = FP32 | {"dataset.split": "1,1,0", "dataset.data_sharding": False}
    (alone, _), (split, _) = job(1, "pretrain", ROLLING, changes), job(2, "pretrain", ROLLING, changes | layout)
    for name in ("lm loss", "grad norm", "kl/mean", "kl/coef"):
        assert column(split, name) == pytest.approx(column(alone, name), rel=2e-4), name


def test_a_checkpoint_that_would_lose_our_state_is_refused(job):
    message = "with checkpoint.dist_ckpt_strictness raise_all, a resume couldn't restore"
    with pytest.raises(AssertionError, match=re.escape(message)):
        job(1, "pretrain", ROLLING, {"checkpoint.dist_ckpt_strictness": "raise_all", "checkpoint.save": "saved"})


def _doctor():
    from megatron_kl.app import doctor

    return doctor._host("megatron_bridge")


def test_doctor_checks_every_patch_point(on_ranks):
    assert on_ranks(1, _doctor) == ["found, and its patch points fit (tested with 0.8.0)"]


def _measure_each_step():
    from megatron.bridge.training import train

    from megatron_kl.ops.kernels import registry

    # The C kernels stand in for Triton's, which this device could only interpret.
    native = next(backend for backend in registry.BACKENDS if backend.name == "native")
    registry.BACKENDS.insert(0, dataclasses.replace(native, device="cuda"))
    os.environ["MEGATRON_KL"] = os.environ["MEGATRON_KL"].removeprefix("kl_backend=torch,")
    adapted = train.train_step
    name = "adapter, with the exact KL" if "kl_coef" in os.environ["MEGATRON_KL"] else "adapter, the head alone"

    def measuring(forward_step, data, *args):
        batches = [next(data) for _ in range(2)]
        steps = {"stock, with no KL": adapted.__wrapped__, name: adapted}
        work = {name: functools.partial(_step, step, forward_step, batches, args) for name, step in steps.items()}
        support.measure("Megatron Bridge", work)
        return _step(adapted, forward_step, batches, args)

    train.train_step = measuring


def _step(train_step, forward_step, batches, args):
    return train_step(forward_step, iter(batches), *args)


@support.measuring
@pytest.mark.parametrize("settings", ["1", "kl_coef=1"])
def test_measure(job, settings):
    assert job(2, "pretrain", settings, TP2 | FP32 | {"train.train_iters": 1}, on_start=_measure_each_step)[0]
