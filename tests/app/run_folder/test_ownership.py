"""A run deletes or replaces only what it wrote."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest
import safetensors.torch
import transformers
import yaml

from megatron_kl.app.model import builtin
from megatron_kl.app.run_folder import config_file
from megatron_kl.app.run_folder.names import EARLIER, PARTIAL, RECORD
from tests.app.train.test_resume import BUILT_IN
from tests.support.folders import (
    FORMAT_1,
    SMALL,
    contents,
    refused,
    room_for,
    small_run,
    steps_in,
    with_last_value_changed,
)
from tests.support.ranks import on_ranks

SAMPLED = {**BUILT_IN, "rollouts": None, "save_rollouts": True, "max_new_tokens": 2, "entropy_coef": 0.1}


def _put(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"my own {name}\n")


def inputs_and_other_files_stay_wherever_they_lie(run):
    model = shutil.copytree(SMALL["model"], run / "checkpoints" / "sft")
    reference = shutil.copytree(SMALL["model"], run / "checkpoints" / "step_0000001" / "hf")
    rollouts = shutil.copy(SMALL["rollouts"], run / "rollouts.jsonl")
    (run / "config.yaml").write_text("# by hand\nkl_coef: 0.25\n")
    _put(run, "hf/README.md", "hf.partial/a", "checkpoints/partial/a", "tensorboard/events.out.tfevents.1", ".lock")
    mine = contents(run)
    options = {"model": model, "ref_model": reference, "rollouts": rollouts, "config": run / "config.yaml"}
    for launch in ({"overwrite": True}, {"resume": True, "steps": 2}, {"overwrite": True, "save_interval": 0}):
        small_run(run, **options, **launch, keep_checkpoints=1)
        assert contents(run).items() >= mine.items()
        assert len(list(run.glob("checkpoints/*/megatron_kl.json"))) == ("save_interval" not in launch)
    assert steps_in(run / "metrics.jsonl") == [0]
    assert yaml.safe_load(config_file(run).read_text()).items() >= {"kl_coef": 0.25, "steps": 1}.items()


def a_file_in_the_way_is_refused_before_anything_changes(tmp):
    names = ["metrics.jsonl", "rollouts.jsonl", "checkpoints", "hf/config.json", "hf/model-00001-of-00002.safetensors"]
    for number, name in enumerate([*names, "checkpoints/step_0000007/common.pt"]):
        _put(run := tmp / str(number), name, ".lock")
        before = contents(run)
        assert "in the way" in refused(small_run, run, **SAMPLED, overwrite=True), name
        assert contents(run) == before


def our_own_output_is_safe_once_it_is_an_input(tmp):
    small_run(run := tmp / "run", **SAMPLED, save_interval=0)
    (tmp / "link").symlink_to(run / "hf")
    shutil.copytree(run / "hf", tmp / "cache", copy_function=os.symlink)
    shutil.copytree(run / "hf", run / PARTIAL)
    before = contents(run)
    again = {**SAMPLED, "overwrite": True, "save_interval": 0}
    for change in ({"model": tmp / "link"}, {"ref_model": tmp / "cache"}, {"prompts": run / "rollouts.jsonl"}):
        assert "input" in refused(small_run, run, **{**again, **change})
    assert "would delete" in refused(small_run, run, **{**again, "model": run / PARTIAL})
    assert contents(run) == before
    said = small_run(run, **{**again, "model": run / "hf", "export": False}, config=run / "config.yaml", seed=1)
    assert "aren't those of this run's last step" in said
    assert all((run / name).read_bytes() == before[name] for name in before if name.startswith(("hf/", "config")))


def an_export_that_was_edited_is_the_users(run):
    small_run(run, save_interval=0)
    (run / "hf" / "generation_config.json").write_text("{}")
    assert "has been changed" in refused(small_run, run, overwrite=True)
    small_run(run, overwrite=True, export=False, save_interval=0)
    assert contents(run / "hf") == {"generation_config.json": b"{}"}


def every_part_may_be_a_link_to_another_disk(tmp):
    with tempfile.TemporaryDirectory(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else tmp) as name:
        disk = Path(name)
        (tmp / "real").mkdir()
        (run := tmp / "run").symlink_to(tmp / "real")
        parts = ["checkpoints", "hf", "tensorboard", "metrics.jsonl", "rollouts.jsonl", "config.yaml"]
        for part in parts:
            (run / part).symlink_to(disk / part)
        _put(disk, "checkpoints/notes")
        for launch in ({}, {"resume": True, "steps": 2}, {"overwrite": True}):
            small_run(run, **SAMPLED, **launch, tensorboard=True)
        assert all((run / part).is_symlink() and (disk / part).exists() for part in parts)
        assert sorted(os.listdir(disk / "checkpoints")) == ["notes", "step_0000001"]
        assert len(os.listdir(disk / "tensorboard")) == 1
        assert steps_in(disk / "rollouts.jsonl") == [0] * 8
        assert (disk / "hf" / "model.safetensors").is_file()
    # With the disk gone, the run must not start again from step 0.
    (run / "metrics.jsonl").unlink()
    shutil.copy(FORMAT_1 / "run" / "metrics.jsonl", run)
    assert "which doesn't exist" in refused(small_run, run, **SAMPLED, resume=True)


def a_resume_keeps_the_export_until_it_has_another_and_logs_no_sample_twice(run):
    small_run(run, **SAMPLED, steps=2, save_interval=1)
    whole = contents(run)
    small_run(run, **SAMPLED, steps=2, resume=True, export=False)
    assert contents(run)["hf/model.safetensors"] == whole["hf/model.safetensors"]
    (run / RECORD).unlink()  # as `cp -r run/* elsewhere` does
    small_run(run, **SAMPLED, steps=2, resume=True)
    shutil.rmtree(run / "checkpoints" / "step_0000002")
    small_run(run, **SAMPLED, steps=2, resume=True, save_interval=0)
    assert contents(run)["rollouts.jsonl"] == whole["rollouts.jsonl"]
    assert not (run / EARLIER).exists()
    assert "with earlier weights" in refused(small_run, run, **SAMPLED, steps=1, resume=True)
    small_run(run, **{**SAMPLED, "save_rollouts": False}, steps=1, resume=True, export=False)
    assert steps_in(run / "rollouts.jsonl") == [0] * 8
    assert (run / EARLIER / "metrics.jsonl").read_text().startswith('{"step": 1')
    assert "aren't those of this run's last step" in small_run(run, **SAMPLED, steps=3, resume=True, export=False)
    assert contents(run)["hf/model.safetensors"] == whole["hf/model.safetensors"]
    assert "past --steps 2" in refused(small_run, run, **SAMPLED, steps=2, resume=True)


def an_export_without_a_record_is_ours_only_if_a_checkpoint_holds_its_weights(tmp):
    small_run(run := tmp / "run")
    (run / RECORD).unlink()
    for name in ("model.norm.weight", "model.layers.0.self_attn.v_proj.weight"):
        edited = shutil.copytree(run, tmp / name)
        with_last_value_changed(run / "hf", edited / "hf", name)
        before = contents(edited)
        for launch in ({"resume": True, "steps": 2}, {"overwrite": True}):
            assert "can't be shown to be this run's" in refused(small_run, edited, **launch)
        assert contents(edited) == before
    with (run / "hf" / "config.json").open("a") as config:
        config.write("\n")
    small_run(run, resume=True, steps=2)


def a_full_disk_in_the_export_gives_a_message_and_leaves_nothing(run):
    small_run(run, export=False)
    with room_for(8000):
        assert "couldn't write the export" in refused(small_run, run, resume=True)
    assert not {"hf", PARTIAL} & set(os.listdir(run))
    small_run(run, resume=True)
    assert (run / "hf" / "model.safetensors").stat().st_size > 8000
    assert len({path.stat().st_mode for path in (run / "hf").iterdir()}) == 1


def a_run_that_skipped_every_step_fails(tmp):
    model = shutil.copytree(SMALL["model"], tmp / "model")
    weights = safetensors.torch.load_file(model / "model.safetensors")
    weights["model.norm.weight"][0] = float("nan")
    safetensors.torch.save_file(weights, model / "model.safetensors")
    for launch in ({}, {"resume": True}):
        assert "every step was skipped" in refused(small_run, tmp / "run", model=model, **launch)
    assert not (tmp / "run" / "hf").exists()


def the_export_keeps_every_chat_template(tmp):
    builtin.write_model(tmp, seed=0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp)
    tokenizer.chat_template = templates = {"default": "a", "tool_use": "b", "rag": "c"}
    tokenizer.save_pretrained(tmp)
    for _ in range(2):
        small_run(tmp / "run", **{**SAMPLED, "model": tmp}, overwrite=True, save_interval=0)
        assert transformers.AutoTokenizer.from_pretrained(tmp / "run" / "hf").chat_template == templates


@pytest.mark.parametrize(
    "case",
    [
        inputs_and_other_files_stay_wherever_they_lie,
        a_file_in_the_way_is_refused_before_anything_changes,
        our_own_output_is_safe_once_it_is_an_input,
        an_export_that_was_edited_is_the_users,
        every_part_may_be_a_link_to_another_disk,
        a_resume_keeps_the_export_until_it_has_another_and_logs_no_sample_twice,
        an_export_without_a_record_is_ours_only_if_a_checkpoint_holds_its_weights,
        a_full_disk_in_the_export_gives_a_message_and_leaves_nothing,
        a_run_that_skipped_every_step_fails,
        the_export_keeps_every_chat_template,
    ],
)
def test_train(case, tmp_path):
    on_ranks(1, case, tmp_path)
