"""What version 0.2.0 stored opens whole.

That version's own `train` wrote the fixture, with the options of tests/fixtures/format_1/with_reference and so on two
pipeline stages. `run` stopped after 3 steps, and `uninterrupted` is from the same run to step 6.
"""

import shutil

import safetensors.torch
import torch

from tests.app.train.test_format_1 import AS_STORED
from tests.support.commands import assert_same_metrics, exported
from tests.support.folders import FORMAT_1, small_run
from tests.support.models import read_jsonl
from tests.support.ranks import on_ranks
from tests.support.recorded_coefficients import follow_recorded_coefficients

FORMAT_2 = FORMAT_1.with_name("format_2")


def _resumed(run):
    follow_recorded_coefficients(FORMAT_2 / "uninterrupted.jsonl", resumed_at=3)
    reference = FORMAT_1 / "with_reference" / "reference"
    options = {"config": FORMAT_2 / "run" / "config.yaml", "ref_model": reference, "export": True}
    said = small_run(run, **options, **AS_STORED, pp=1, steps=6, resume=True)
    assert "changed data" not in said
    assert "step 0" not in said


def test_a_run_goes_on_in_another_layout(tmp_path):
    run = shutil.copytree(FORMAT_2 / "run", tmp_path / "run")
    on_ranks(1, _resumed, run)
    keys = ("loss", "grad_norm", "entropy", "kl/mean", "kl/coef", "kl/initial")
    assert_same_metrics(read_jsonl(run / "metrics.jsonl"), read_jsonl(FORMAT_2 / "uninterrupted.jsonl"), keys=keys)
    assert (run / "metrics.jsonl").read_text().startswith((FORMAT_2 / "run" / "metrics.jsonl").read_text())
    torch.testing.assert_close(exported(run), safetensors.torch.load_file(FORMAT_2 / "uninterrupted.safetensors"))
