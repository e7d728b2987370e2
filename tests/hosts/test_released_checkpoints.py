"""Hosts resume from checkpoints that version 0.1.0 wrote, and go on with the metrics that it gave, under their names.

tests/fixtures/hosts_format_1 stays as it is. Each part of it is a run of six steps with PI control, saved after the
third, and the metrics of all six. The workers' reference lags by two steps. They were made with the package of commit
e04d65c:

    python -c "import tests.conftest, tests.hosts.test_released_checkpoints as t; t.make_megatron_lm()"    # 0.21.0
    python -c "import tests.conftest, tests.hosts.test_released_checkpoints as t; t.make_verl()"           # 0.16.1

Every run works inside its folder, with relative paths, because hosts write their paths into what they save.
"""

import os
import shutil

import pytest
import torch

from tests.hosts import test_megatron_lm
from tests.hosts.support import ON_A_CPU, TINY_GPT
from tests.hosts.verl import test_engine as test_verl
from tests.support.commands import LOG_RATIO_ROUNDING
from tests.support.models import read_jsonl, write_jsonl
from tests.support.ranks import ROOT, on_ranks
from tests.support.recorded_coefficients import follow_recorded_coefficients

FIXTURES = ROOT / "tests" / "fixtures" / "hosts_format_1"
MODEL = ROOT / "tests" / "fixtures" / "format_1" / "model"
STEPS = 6
SAVED = 3
# With the usual epsilon, Adam turns the rounding error of a gradient near 0 into a full step, which differs by CPU.
ADAM_EPS = 1e-4
# The targets are near the KL, so that the coefficient depends on every digit of it.
MEGATRON_LM = f"""--num-layers 1 --hidden-size 8 --ffn-hidden-size 8 --num-attention-heads 2 --adam-eps {ADAM_EPS}
    --lr 4e-2 --tensor-model-parallel-size 2 --train-iters {STEPS}
    --kl-coef 0.5 --kl-target 0.05 --kl-penalty-step-lag 2"""
VERL_WORKER = "kl_target=0.12,kl_penalty_step_lag=2"
VERL_DRIVER = "kl_target=0.5"


def assert_goes_on(resumed, folder):
    whole = read_jsonl(folder / "uninterrupted.jsonl")
    for step, (got, expected) in enumerate(zip(resumed, whole[SAVED:], strict=True), SAVED):
        for name, value in expected.items():
            # Megatron-LM prints the gradient's norm with three decimals.
            floor = 1.5e-3 if name == "grad norm" else LOG_RATIO_ROUNDING
            assert got.get(name) == pytest.approx(value, rel=1e-4, abs=floor), f"step {step}: {name}"


def _resumed(run, folder, *words, **options):
    follow_recorded_coefficients(folder / "uninterrupted.jsonl", resumed_at=SAVED)
    return run(folder, *words, **options)


def _pretrain(folder, *words):
    os.chdir(folder)
    rows = test_megatron_lm._pretrain([*ON_A_CPU, *TINY_GPT, *MEGATRON_LM.split(), *words], launcher=True)
    return [
        {name: value for name, value in row.items() if name.startswith(("kl/", "lm loss", "grad norm"))} for row in rows
    ]


def make_megatron_lm():
    folder = FIXTURES / "megatron_lm"
    folder.mkdir(parents=True)
    whole = on_ranks(2, _pretrain, folder, "--save", "saved", "--save-interval", str(SAVED))[-1]
    write_jsonl(folder / "uninterrupted.jsonl", whole)
    # Leave the folder as it was after the first save.
    saved = folder / "saved"
    shutil.rmtree(saved / f"iter_{STEPS:07d}")
    shutil.copy(saved / f"iter_{SAVED:07d}" / "train_state.pt", saved / "latest_train_state.pt")
    (saved / "latest_checkpointed_iteration.txt").write_text(str(SAVED))


@test_megatron_lm.wheel
def test_megatron_lm_resumes(tmp_path):
    folder = shutil.copytree(FIXTURES / "megatron_lm", tmp_path / "run")
    assert_goes_on(on_ranks(2, _resumed, _pretrain, folder, "--load", "saved")[-1], folder)


def _verl_worker(folder, *, resume):
    os.chdir(folder)
    worker = test_verl.Worker(MODEL, MODEL, VERL_WORKER, split=1)
    module = worker.actor.module[0]
    for group in worker.adam.param_groups:
        group.update(lr=2e-2, eps=ADAM_EPS)
    if resume:
        worker.actor.load_checkpoint("actor", del_local_after_load=False)
        # The engine's own part of a checkpoint needs Transformer Engine, so the policy is in a file beside it.
        policy = torch.load("policy.pt")
        module.load_state_dict(policy["weights"])
        worker.adam.load_state_dict(policy["adam"])
    rows = []
    for step in range(SAVED if resume else 0, STEPS):
        if step == SAVED and not resume:
            worker.actor.save_checkpoint("actor")
            torch.save({"weights": module.state_dict(), "adam": worker.adam.state_dict()}, "policy.pt")
        result, metrics = worker.step()
        rows.append({"loss": sum(result["loss"]), **{name: values[0] for name, values in metrics.items()}})
    return rows


def _verl_driver(folder, *, resume):
    from verl import DataProto
    from verl.trainer.ppo import ray_trainer

    from megatron_kl.hosts import verl as adapter

    os.chdir(folder)
    adapter.install(VERL_DRIVER)
    trainer = test_verl.make_trainer(".")
    if resume:
        trainer._load_checkpoint()
    ones = torch.ones(4, 3)
    rows = []
    for step in range(trainer.global_steps, STEPS):
        if step == SAVED and not resume:
            trainer.global_steps = step
            trainer._save_checkpoint()
        reference = -(1.6 + step / 16) * ones
        batch = {"old_log_probs": -ones, "ref_log_prob": reference, "response_mask": ones, "token_level_scores": ones}
        rows.append(ray_trainer.apply_kl_penalty(DataProto.from_dict(batch), trainer.kl_ctrl_in_reward)[1])
    return rows


VERL = {"verl_worker": _verl_worker, "verl_driver": _verl_driver}


def make_verl():
    for name, run in VERL.items():
        folder = FIXTURES / name
        folder.mkdir(parents=True)
        write_jsonl(folder / "uninterrupted.jsonl", on_ranks(1, run, folder, resume=False)[0])


@test_verl.needs_verl
@pytest.mark.parametrize("name", VERL)
def test_verl_resumes(name, tmp_path):
    folder = shutil.copytree(FIXTURES / name, tmp_path / "run")
    assert_goes_on(on_ranks(1, _resumed, VERL[name], folder, resume=True)[0], folder)
