"""No command runs code from a model's folder, a data file or a checkpoint. Here that code would make a folder."""

import builtins
import io
import json
import os
import pickle
import shutil

import pytest
import torch
from torch.distributed.checkpoint import FileSystemReader

from megatron_kl._support import patched
from megatron_kl.app.model import builtin
from megatron_kl.app.train import manifest
from megatron_kl.app.train.rewards import maths
from tests.app.train.test_resume import BUILT_IN
from tests.support.folders import FORMAT_1, SMALL, refused, small_run
from tests.support.models import write_jsonl
from tests.support.ranks import on_ranks


class Code:
    def __init__(self, mark):
        self.mark = str(mark)

    def __reduce__(self):
        return os.mkdir, (self.mark,)


def _put_in_an_object(checkpoint, code):
    """In place of the regularizer's state, which torch unpickles."""
    metadata = FileSystemReader(checkpoint).read_metadata()
    (place,) = [place for index, place in metadata.storage_data.items() if index.fqn.startswith("kl.state")]
    torch.save([code], data := io.BytesIO())
    place.relative_path, place.offset, place.length = "object", 0, data.tell()
    (checkpoint / "object").write_bytes(data.getvalue())
    (checkpoint / ".metadata").write_bytes(pickle.dumps(metadata))


def _checkpoints(tmp):
    from megatron_kl import KLRegularizer
    from tests.support.loops import Loop

    os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"  # as some containers set it
    code = Code(tmp / "ran")
    edits = {
        "metadata": lambda checkpoint: (checkpoint / ".metadata").write_bytes(pickle.dumps(code)),
        "common": lambda checkpoint: torch.save({"args": code}, checkpoint / "common.pt"),
        "object": lambda checkpoint: _put_in_an_object(checkpoint, code),
    }
    for name, edit in edits.items():
        run = shutil.copytree(FORMAT_1 / "run", tmp / name)
        edit(checkpoint := run / "checkpoints" / "step_0000003")
        shutil.copytree(SMALL["model"], run / "hf")  # to be compared with the checkpoint
        # Whoever can change the files can change their manifest too.
        entries = {**manifest.read(checkpoint), "files": {}, "format_version": 2}
        manifest.write(checkpoint, entries)
        said = refused(small_run, run, config=FORMAT_1 / "run" / "config.yaml", resume=True, steps=4, export=False)
        assert "mkdir, which a checkpoint doesn't need" in said, name

    for number, text in enumerate(['{"sharded_backend": "torch_dist"}', '{"author": "me"}', "["]):
        folder = shutil.copytree(FORMAT_1 / "with_reference" / "reference", tmp / f"reference-{number}")
        edits["metadata"](folder)
        edits["common"](folder)
        (folder / "metadata.json").write_text(text)
        shutil.copytree(tmp / "metadata" / "checkpoints" / "step_0000003", folder / "release")
        (folder / "latest_checkpointed_iteration.txt").write_text("release")
        small_run(tmp / f"run-{number}", ref_model=folder, save_interval=0)

    loop = Loop(SMALL["model"], [])
    for name in ("metadata", "common"):
        checkpoint = tmp / name / "checkpoints" / "step_0000003"
        assert "mkdir, which a checkpoint doesn't need" in refused(KLRegularizer, loop.model, ref_checkpoint=checkpoint)


def _tokenizers_and_data(tmp):
    source = f"__import__('os').mkdir('{tmp / 'ran'}')"
    (model := tmp / "model").mkdir()
    builtin.write_model(model, seed=0)
    options = {**BUILT_IN, "rollouts": None, "model": model, "save_interval": 0}
    options["prompts"] = write_jsonl(tmp / "prompts.jsonl", [{"prompt": "1"}])
    template = "{{ cycler.__init__.__globals__.os.mkdir('" + str(tmp / "ran") + "') }}"
    (model / "chat_template.jinja").write_text(template)
    assert "unsafe" in refused(small_run, tmp / "run", **options, chat=True)

    (model / "own.py").write_text(f"{source}\nclass Own: pass\n")
    config = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", "own.Own"]}}
    (model / "tokenizer_config.json").write_text(json.dumps(config))
    with patched(builtins, input=lambda _: "y"):  # transformers would ask
        assert "code of its own" in refused(small_run, tmp / "run", **options)

    torch.save({"samples": [Code(tmp / "ran")]}, tmp / "dump.pt")
    (tmp / "dump.pkl").write_bytes(pickle.dumps(Code(tmp / "ran"), protocol=2))
    (tmp / "cells.csv").write_text(f'prompt_ids,response_ids,reward,group\n"[{source}]",[1],1,a\n')
    for name in ("dump.pt", "dump.pkl", "cells.csv"):
        assert name in refused(small_run, tmp / "run", rollouts=tmp / name)
    for text in (source, f"1+{source}", rf"\boxed{{{source}}}", rf"$\{{\text{{{source}}}, 1\}}$"):
        assert maths.math_verify(text, "7") == maths.math_verify("7", text) == 0


@pytest.mark.parametrize("case", [_checkpoints, _tokenizers_and_data])
def test_code_is_refused_or_left_unread(case, tmp_path):
    on_ranks(1, case, tmp_path)
    assert not (tmp_path / "ran").exists()
