"""Damage to a checkpoint, and changes in what a run reads, come to light on a resume."""

import hashlib
import json
import os
import random
import shutil
import sys

import torch.distributed as dist

from megatron_kl.app import checksums
from megatron_kl.app.model import builtin
from megatron_kl.app.model.folder import ModelFiles
from tests.app.train.test_resume import BUILT_IN
from tests.support.folders import contents, flip_a_bit, refused, small_run, with_last_value_changed
from tests.support.models import write_jsonl
from tests.support.ranks import on_ranks


def _once(function, *args):
    """On one rank, while the others wait."""
    dist.barrier()
    if dist.get_rank() == 0:
        function(*args)
    dist.barrier()


def _damage(run):
    from megatron_kl.app.train import checkpoints

    checksums._BLOCK_BYTES = 10_000
    small_run(run, steps=2, save_interval=1)
    newest = run / "checkpoints" / "step_0000002"
    before = contents(run)
    damaged = [path for path in sorted(newest.iterdir()) if path.stat().st_size]
    assert len(damaged) >= 4
    for path, place in [(path, -2) for path in damaged] + [(max(damaged, key=os.path.getsize), 15_000)]:
        _once(flip_a_bit, path, place)
        said = refused(small_run, run, steps=3, resume=True)
        assert path.name in said
        assert "Move it away to go on from step_0000001" in said
        _once(flip_a_bit, path, place)
    assert contents(run) == before
    dist.barrier()
    manifest = newest / "megatron_kl.json"
    if dist.get_rank() == 0:
        text = manifest.read_text()
        for place in random.Random(0).sample(range(len(text)), 200):
            flip_a_bit(manifest, place)
            assert "go on from step_0000001" in refused(checkpoints.read_manifest, newest), text[place - 20 : place + 1]
            flip_a_bit(manifest, place)
        for wrong in ("", "[]", '{"format_version": 1}', text.replace('"format_version": 2', '"format_version": 1')):
            manifest.write_text(wrong)
            assert "go on from step_0000001" in refused(checkpoints.read_manifest, newest)
        checkpoints.manifest.write(newest, {"format_version": 3})
        assert "format version 3, but this release reads up to 2" in refused(checkpoints.read_manifest, newest)


def test_a_flipped_bit_in_any_file_is_refused_on_every_rank(tmp_path):
    on_ranks(2, _damage, tmp_path)


def _shares(paths, models):
    checksums._BLOCK_BYTES = 1000
    hash_block = checksums._hash_block
    read = []
    checksums._hash_block = lambda path, start: read.append(start) or hash_block(path, start=start)
    found = checksums.hash_files(paths, dist.group.WORLD)
    weights = [checksums.hash_weights(ModelFiles(str(model)), dist.group.WORLD) for model in models]
    return found, len(read), weights, checksums.hash_weights(ModelFiles(str(models[0])), None)


def test_ranks_read_equal_shares_and_the_result_is_that_of_one(tiny, tmp_path):
    data = random.Random(0).randbytes(8500)
    (tmp_path / "data").write_bytes(data)
    (tmp_path / "empty").touch()
    blocks = "".join(hashlib.sha256(data[start : start + 1000]).hexdigest() for start in range(0, 8500, 1000))
    changed = [with_last_value_changed(tiny(), tmp_path / n, n) for n in ("lm_head.weight", "model.norm.weight")]
    models = [tiny(), tiny(shard_size="20KB"), *changed]
    for found, reads, weights, alone in on_ranks(3, _shares, [tmp_path / "empty", tmp_path / "data"], models):
        assert found == [hashlib.sha256(text.encode()).hexdigest() for text in ("", blocks)]
        assert reads == 3
        assert alone == weights[0] == weights[1]
        assert len(set(weights)) == 3


def _changes(tmp):
    (model := tmp / "model").mkdir()
    builtin.write_model(model, seed=0)
    reference = shutil.copytree(model, tmp / "reference")
    rows = [{"prompt": digit} for digit in "0123"]
    prompts = write_jsonl(tmp / "prompts.jsonl", rows)
    held_out = write_jsonl(tmp / "held_out.jsonl", rows)
    (tmp / "my_reward.py").write_text("def judge(response):\n    return len(set(response))\n")
    sys.path.append(str(tmp))
    options = {**BUILT_IN, "rollouts": None, "model": model, "ref_model": reference, "prompts": prompts}
    options |= {"reward": "my_reward:judge", "eval_prompts": held_out, "resume": True, "export": False, "lr": 0}
    small_run(tmp / "run", **options)
    assert "changed" not in small_run(tmp / "run", **options, eval_interval=3, save_rollouts=True)

    write_jsonl(prompts, rows[::-1])
    assert "changed data, in the file of --prompts." in small_run(tmp / "run", **options)
    write_jsonl(held_out, rows[:3])
    (tmp / "my_reward.py").write_text("def judge(response):\n    return 1\n")
    (model / "chat_template.jinja").write_text("new")
    said = small_run(tmp / "run", **options)
    assert all(name in said for name in ("--eval-prompts", "--reward", "--model's chat_template.jinja"))

    with_last_value_changed(model, reference, "lm_head.weight")
    assert "--ref-model's weights" in refused(small_run, tmp / "run", **options)
    shutil.copy(model / "model.safetensors", reference)
    (reference / "config.json").write_text(json.dumps({**builtin.CONFIG, "rms_norm_eps": 0.1}))
    assert "--ref-model's" in refused(small_run, tmp / "run", **options)


def test_a_resume_names_a_change_in_the_data_or_the_reference(tmp_path):
    on_ranks(1, _changes, tmp_path)
