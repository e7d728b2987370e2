"""A stop, an error or a second launch costs no finished step, no line of a log and no export."""

import json
import multiprocessing
import os
import shutil
import signal
import sys
import time

import pytest
import torch.distributed as dist

from megatron_kl._support import patched
from megatron_kl.app import files
from megatron_kl.app.model.builtin import count_up
from megatron_kl.app.run_folder.names import EARLIER, NEW_EXPORT, RECORD
from tests.app.train.test_resume import BUILT_IN, KL
from tests.support.folders import SMALL, contents, refused, small_run, steps_in
from tests.support.models import read_jsonl, write_jsonl
from tests.support.ranks import ROOT, on_ranks, run

SAMPLED = {**BUILT_IN, **KL, "rollouts": None, "steps": 4, "save_rollouts": True, "reward": f"{__name__}:reward"}
RESULTS = ("metrics.jsonl", "rollouts.jsonl", "hf/model.safetensors")
FAULT = {}


def reward(prompt_ids, response_ids):
    sys.modules[__name__].FAULT.get("reward", lambda: None)()  # evaluation has its own copy of this module
    return count_up(prompt_ids, response_ids)


def _raise():
    raise OSError("the fault came")


def _signal(number=signal.SIGTERM):
    os.kill(os.getpid(), number)


def _signal_in_a_slow_reward():
    try:
        _signal()
        time.sleep(600)
    except Exception:
        time.sleep(600)


def _checkpoints(folder):
    return sorted(path.name for path in folder.glob("checkpoints/step_*"))


def _with_a_fault(output, owner, name, *, call, fault, ranks, **options):
    """Run until `fault` comes in that call of a method, counted from 0. With no rank, it comes in the reward inside."""
    method = getattr(owner, name)
    calls = iter(range(1000))

    def faulty(*args, **keywords):
        if next(calls) == call:
            if not ranks and dist.get_rank() == 1:
                FAULT["reward"] = fault
            if dist.get_rank() in ranks:
                fault()
        return method(*args, **keywords)

    try:
        with patched(owner, **{name: faulty}):
            small_run(output, **options)
    except (ValueError, OSError, SystemExit) as error:
        return str(error)
    finally:
        FAULT.clear()
    return ""


def _faults(tmp):
    from megatron_kl.app.run_folder import RunFolder
    from megatron_kl.app.train.evaluation import Evaluation
    from megatron_kl.app.train.prompt_source import PromptSource
    from megatron_kl.app.train.trainer import Trainer

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with it ignored
    options = {**SAMPLED, "steps": 9, "pp": 2, "eval_prompts": "builtin", "eval_interval": 3}
    small_run(tmp / "whole", **options, save_interval=0)
    # Each launch resumes the one before, and finishes one more step.
    cases = [
        (PromptSource, "next_batch", 1, _raise, (), "raised OSError: the fault came"),
        (PromptSource, "next_batch", 1, sys.exit, (), "raised SystemExit"),
        (Evaluation, "run", 0, _raise, (), "raised OSError: the fault came"),
        (PromptSource, "next_batch", 1, _signal_in_a_slow_reward, (), ""),
        (PromptSource, "next_batch", 1, lambda: _signal(signal.SIGUSR1), (1,), ""),
        (Evaluation, "run", 0, _signal, (0,), ""),
        (Trainer, "_update", 1, _raise, (0, 1), "the fault came"),
        (Trainer, "step", 0, lambda: _signal(signal.SIGINT), (1,), "130"),
    ]
    for steps, (owner, name, call, fault, ranks, message) in enumerate(cases, 1):
        said = _with_a_fault(tmp / "run", owner, name, call=call, fault=fault, ranks=ranks, **options, resume=True)
        assert (message in said, bool(said)) == (True, bool(message)), (steps, said)
        assert _checkpoints(tmp / "run")[-1] == f"step_{steps:07d}"
        assert steps_in(tmp / "run" / "metrics.jsonl") == list(range(steps))
    small_run(tmp / "run", **options, resume=True)
    for name in RESULTS:
        assert (tmp / "run" / name).read_bytes() == (tmp / "whole" / name).read_bytes(), name

    assert "the fault came" in _with_a_fault(tmp / "log", RunFolder, "log", call=1, fault=_raise, ranks=(0,), **SAMPLED)
    assert _checkpoints(tmp / "log") == ["step_0000002"]
    # Between a batch's optimizer steps, the weights are those of no step.
    from megatron_kl.app.model.optimizer import Optimizer

    halves = {**SAMPLED, "optimizer_steps": 2}
    assert _with_a_fault(tmp / "half", Optimizer, "zero_grad", call=3, fault=_raise, ranks=(0, 1), **halves)
    assert _checkpoints(tmp / "half") == []


@pytest.mark.slow(both_versions=True)
def test_a_run_that_fails_or_is_stopped_after_every_step_ends_as_an_uninterrupted_one(tmp_path):
    on_ranks(2, _faults, tmp_path)


@pytest.mark.slow
def test_a_scheduler_signals_the_real_launcher():
    run([sys.executable, ROOT / "tools" / "fault_drill.py", "preempt"], timeout=900)


def a_long_run_saves_on_a_timer_and_with_no_other_process(run):
    from megatron_kl.app.train import steps

    assert not steps.is_time_to_save(since_save=599, last_update=5, last_save=5)
    assert steps.is_time_to_save(since_save=601, last_update=5, last_save=500)
    assert steps.is_time_to_save(since_save=60, last_update=40, last_save=5)
    assert not steps.is_time_to_save(since_save=60, last_update=40, last_save=30)
    with patched(steps, SAVE_SECONDS=0), patched(multiprocessing.process.BaseProcess, start=lambda _: _raise()):
        small_run(run, steps=3, keep_checkpoints=9)
        assert len(_checkpoints(run)) == 3
        small_run(run, steps=3, keep_checkpoints=9, save_interval=2, overwrite=True)
        assert _checkpoints(run) == ["step_0000002", "step_0000003"]


def _use_a_pool():
    worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
    worker.start()
    time.sleep(0.2)
    worker.terminate()
    worker.join(20)
    assert worker.exitcode == -signal.SIGTERM
    FAULT.clear()


def a_rewards_own_processes_still_end_on_sigterm(run):
    FAULT["reward"] = _use_a_pool
    small_run(run, **SAMPLED, save_interval=0)
    assert not FAULT


def a_finished_run_without_a_checkpoint_is_not_resumed(tmp):
    small_run(tmp / "never", save_interval=0)
    small_run(tmp / "logs", save_interval=0, export=False)
    small_run(tmp / "deleted")
    shutil.rmtree(tmp / "deleted" / "checkpoints")
    record = json.loads((shutil.copytree(tmp / "never", tmp / "older") / RECORD).read_text())
    (tmp / "older" / RECORD).write_text(json.dumps({name: record[name] for name in ("launcher", "files")}))
    for name in ("never", "logs", "deleted", "older"):
        before = contents(tmp / name)
        for export in (True, False):
            assert "no checkpoint to resume from" in refused(small_run, tmp / name, resume=True, steps=2, export=export)
        assert contents(tmp / name) == before


def overwrite_deletes_each_thing_only_once_it_has_another(run):
    from megatron_kl.app.train.trainer import Trainer

    small_run(run, steps=3, save_interval=1)
    before = contents(run)
    again = {"steps": 2, "lr": 1e-3, "fault": _raise, "ranks": (0,)}
    assert _with_a_fault(run, Trainer, "step", call=0, overwrite=True, **again)
    assert contents(run) == before
    assert _with_a_fault(run, Trainer, "step", call=1, overwrite=True, save_interval=0, **again)
    assert contents(run).items() >= {(name, data) for name, data in before.items() if "/" in name}
    assert contents(run)[f"{EARLIER}/metrics.jsonl"].startswith(before["metrics.jsonl"])
    assert _with_a_fault(run, Trainer, "step", call=1, resume=True, **again)
    assert _checkpoints(run) == ["step_0000001"]
    assert contents(run)["hf/model.safetensors"] == before["hf/model.safetensors"]
    small_run(run, steps=2, lr=1e-3, resume=True)
    assert contents(run)["hf/model.safetensors"] != before["hf/model.safetensors"]
    assert steps_in(run / "metrics.jsonl") == [0, 1]
    assert not (run / EARLIER).exists()


def a_failed_export_leaves_a_whole_one(run):
    from megatron_kl.app.train import loop

    small_run(run)
    before = contents(run / "hf")
    with patched(loop, export=lambda *_, **__: _raise()):
        refused(small_run, run, resume=True, steps=2)
    assert contents(run / "hf") == before
    with patched(files, publish=lambda *_, **__: _raise()):
        refused(small_run, run, resume=True, steps=2)
    moving = contents(run / "hf" / NEW_EXPORT)
    small_run(run, resume=True, steps=2)
    assert contents(run / "hf") == moving != before


def intact_lines_stay_and_damage_is_named(tmp):
    small_run(tmp / "whole", steps=4)
    small_run(tmp / "run", steps=3)
    whole = (tmp / "whole" / "metrics.jsonl").read_bytes().splitlines(keepends=True)
    damage = {
        "first": ([b"#" + whole[0][1:], *whole[1:3]], 1),
        "zeros": ([bytes(9) + whole[0][9:], *whole[1:3]], 1),
        "inner": ([whole[0], whole[1][:40] + b"\xff}\n", whole[2]], 2),
        "last": ([*whole[:2], whole[2][:40] + b"\n"], 3),
        "cut": ([*whole[:2], whole[2][:40]], 3),
        "blank": ([*whole[:3], b"\n"], None),
        "unended": ([*whole[:2], whole[2].rstrip()], None),
        "windows": ([line.replace(b"\n", b"\r\n") for line in whole[:3]], None),
    }
    for name, (lines, number) in damage.items():
        run = shutil.copytree(tmp / "run", tmp / name)
        (run / "metrics.jsonl").write_bytes(b"".join(lines))
        if name == "zeros":
            (run / RECORD).unlink()
        if number and name != "cut":
            assert f"line {number} isn't a step's" in refused(small_run, run, overwrite=True)
        said = small_run(run, steps=4, resume=True)
        assert f"damaged at line {number}." in said if number else "damaged" not in said
        kept = (run / "metrics.jsonl").read_bytes().splitlines()
        intact = [line.rstrip() for index, line in enumerate(whole, 1) if index != number]
        assert [line for line in kept if line in intact] == intact, name
        assert contents(run / "hf") == contents(tmp / "whole" / "hf")


def a_run_that_can_learn_nothing_is_an_error(tmp):
    rows = read_jsonl(SMALL["rollouts"])
    flat = write_jsonl(tmp / "flat.jsonl", [{**row, "reward": 1} for row in rows])
    alone = write_jsonl(tmp / "alone.jsonl", [{**row, "group": index} for index, row in enumerate(rows)])
    masked = write_jsonl(tmp / "masked.jsonl", [{**row, "loss_mask": [0] * len(row["response_ids"])} for row in rows])
    unrewarded = write_jsonl(tmp / "unrewarded.jsonl", [{**row, "reward": None} for row in rows])
    copy = shutil.copytree(SMALL["model"], tmp / "copy")
    for options, message in [
        ({"rollouts": flat}, "no group has any signal"),
        ({"rollouts": alone, "ref_model": copy}, "no group has any signal"),
        ({"rollouts": masked}, "no token has a loss"),
        ({"rollouts": unrewarded, "ref_model": copy}, "the same weights as --model"),
        ({**BUILT_IN, "rollouts": None, "reward": None, "ref_model": "builtin"}, "the same weights as --model"),
        ({**SAMPLED, "top_k": 1}, "--top-k 1"),
    ]:
        assert message in refused(small_run, tmp / "run", **options)
        assert not (tmp / "run" / "metrics.jsonl").exists()
    (tmp / "r.py").write_text("def judge(response_ids): return 0.25")
    constant = {**SAMPLED, "reward": f"{tmp}/r.py:judge", "kl_estimator": "full"}
    assert "every gradient was 0" in refused(small_run, tmp / "run", **constant)
    assert not (tmp / "run" / "hf").exists()
    small_run(tmp / "measured", rollouts=flat, lr=0, save_interval=0)
    small_run(tmp / "entropy", rollouts=flat, entropy_coef=0.1, save_interval=0)


@pytest.mark.parametrize(
    "case",
    [
        a_long_run_saves_on_a_timer_and_with_no_other_process,
        a_rewards_own_processes_still_end_on_sigterm,
        a_finished_run_without_a_checkpoint_is_not_resumed,
        overwrite_deletes_each_thing_only_once_it_has_another,
        a_failed_export_leaves_a_whole_one,
        intact_lines_stay_and_damage_is_named,
        a_run_that_can_learn_nothing_is_an_error,
    ],
)
def test_train(case, tmp_path):
    on_ranks(1, case, tmp_path)
