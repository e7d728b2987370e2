"""Test the adapter's own logic, in a stand-in for Megatron Bridge."""

import contextlib
import os
import sys
from unittest import TestCase, mock

import pytest

from megatron_kl._support import patched
from tests.hosts import bridge_stand_in, support
from tests.hosts.support import column
from tests.support.loops import Loop
from tests.support.models import make_rollouts
from tests.support.ranks import on_ranks

ROLLING = "kl_coef=0.5,kl_target=0.01,kl_penalty_step_lag=2"


def _start(model, folder):
    """Return a function that runs a job, and the rows of one without the adapter."""
    from megatron_kl.hosts import megatron_bridge

    def job(settings, *, edit=None, **changes):
        os.environ["MEGATRON_KL"] = settings
        return bridge_stand_in.pretrain(bridge_stand_in.config(**changes), model, rows, edit=edit)

    rows = make_rollouts(4)
    sys.argv = ["recipe.py"]
    bridge_stand_in.register(folder / "bridge")
    megatron_bridge.install()
    assert "megatron.bridge.training.train" not in sys.modules  # a job of Megatron-LM never loads Bridge
    with patched(megatron_bridge.ADAPTER, hooks=None):
        return job, job(ROLLING)


def _train_and_resume(model, folder):
    from megatron.core import dist_checkpointing

    job, stock = _start(model, folder)
    saved, unanchored = (str(folder / name) for name in ("saved", "unanchored"))
    for name in (saved, unanchored):
        os.mkdir(name)
    with support.no_warning_of_ours():
        for settings in ("1", "kl_coef=0", "kl_plain_loss=true"):
            assert job(settings) == [pytest.approx(row, rel=1e-5) for row in stock], settings
        logged = job("kl_coef=0,kl_estimator=forward")
        whole = job(ROLLING, checkpoint__save=saved)
        with TestCase().assertLogs("megatron_kl") as said:
            assert job(ROLLING, checkpoint__load=saved) == whole[2:]
        assert "restored step 2" in said.output[-1]
        restarted = job(ROLLING, checkpoint__load=saved, checkpoint__finetune=True)
    # The script may go on to save another model.
    assert bridge_stand_in.generate_state_dict(None, Loop(model, []).model, 0).keys() == {"model", "iteration"}
    assert column(logged, "lm loss") == pytest.approx(column(stock, "lm loss"), rel=1e-5)
    assert logged[-1]["kl/mean"] > 1e-3
    assert whole[-1]["lm loss"] > 1.001 * stock[-1]["lm loss"]
    assert column(whole, "calls") == column(stock, "calls")
    assert (restarted[0]["kl/coef"], restarted[0]["kl/mean"]) == (0.5, 0)

    job("1", checkpoint__save=unanchored)
    assert not any(name.startswith("megatron_kl") for name in dist_checkpointing.load_common_state_dict(unanchored))
    with pytest.warns(UserWarning, match="holds no KL state"):
        job(ROLLING, checkpoint__load=unanchored)


def test_the_head_alone_is_stock_and_a_kl_acts_and_resumes(tiny, tmp_path):
    on_ranks(1, _train_and_resume, tiny(num_hidden_layers=1), tmp_path)


def _with_other_labels(model, folder):
    from megatron_kl.hosts import megatron_bridge
    from megatron_kl.mcore.head.head import Head
    from tests.support.model_kinds import Multimodal

    class ChangesLabels(Multimodal):
        def forward(self, *args, labels, **options):
            return super().forward(*args, labels=labels.clamp(min=0) // 2, **options)

    class ReadsLogits(Multimodal):
        def forward(self, *args, labels, **options):
            return super().forward(*args, **options).square().mean(-1)

    job, _ = _start(model, folder)
    for edit, scores, outcome in [
        (ChangesLabels, 8, support.no_warning_of_ours()),
        (ReadsLogits, 0, pytest.warns(UserWarning, match="gets no labels")),
    ]:
        with patched(megatron_bridge.ADAPTER, hooks=None):
            stock = job("1", edit=edit)
        with outcome, mock.patch.object(Head, "score", autospec=True, side_effect=Head.score) as score:
            assert job("1", edit=edit) == [pytest.approx(row, rel=1e-5) for row in stock]
        assert score.call_count == scores


def test_the_head_alone_is_stock_where_a_model_changes_its_labels_or_reads_its_logits(tiny, tmp_path):
    on_ranks(1, _with_other_labels, tiny(num_hidden_layers=1), tmp_path)


def _refusals(model, folder):
    job, stock = _start(model, folder)
    saves = {"checkpoint__save": "x"}
    assert job("kl_coef=1", checkpoint__ckpt_format="fsdp_dtensor")[-1]["kl/mean"] > 0  # which saves nothing
    for settings, changes, message in [
        ("kl_domains=x.yaml", {}, "gives its samples none"),
        ("kl_off_policy_ratio=false", {}, "applies to RL"),
        ("kl_ref_checkpoint=x", {"peft": object()}, "PEFT's adapters"),
        ("kl_coef=1", {"dpo": object()}, "a job with DPO"),
        ("kl_coef=1", {"model__teacher": object()}, "ModelOpt's distillation"),
        ("kl_coef=1", {"model__moe_expert_rank_capacity_factor": 1.5}, "moe_expert_rank_capacity_factor"),
        ("kl_coef=1", {"validation__skip_train": True}, "can't act"),
        ("kl_coef=1", {"checkpoint__ckpt_format": "fsdp_dtensor"} | saves, "fsdp_dtensor, a resume couldn't"),
        ("kl_coef=1", {"checkpoint__non_persistent_ckpt_type": "local"} | saves, "local, a resume couldn't"),
        ("kl_coef=1", {"checkpoint__custom_manager_class": "my.Manager", "checkpoint__load": "x"}, "class, a resume"),
        ("kl_plain_loss=true", {"ddp__use_megatron_fsdp": True}, "kl_plain_loss needs megatron-kl's head, but FSDP"),
    ]:
        with pytest.raises(ValueError, match=message):
            job(settings, **changes)
    with patched(sys, argv=["recipe.py", "--kl-coef", "1"]), pytest.raises(ValueError, match="in MEGATRON_KL"):
        job("1")
    with pytest.warns(UserWarning, match="can't honour ModelOpt's distillation"):
        assert job("1", model__teacher=object()) == stock

    from megatron.bridge.training.pretrain_megatron_mimo import pretrain_megatron_mimo

    for settings, outcome in [("1", contextlib.nullcontext()), (ROLLING, pytest.raises(ValueError, match="own"))]:
        os.environ["MEGATRON_KL"] = settings
        with outcome:
            assert pretrain_megatron_mimo() == "trained"


def test_what_cant_work_is_refused_or_gets_bridges_own_head(tiny, tmp_path):
    on_ranks(1, _refusals, tiny(num_hidden_layers=1), tmp_path)
