"""What version 0.1.0 stored opens whole.

That version's own commands wrote the fixtures. Each `run` stopped after 3 steps, and `uninterrupted` is from the same
run to step 6. The one in `with_reference` had two pipeline stages, and `scores` is from its two models. Its
`uninterrupted` ends after 4 steps, because the next coefficient is the first that today's PI control chooses.
"""

import os
import shutil

import safetensors.torch
import torch

from megatron_kl.app import cli
from megatron_kl.app.run_folder import config_file
from tests.support.commands import assert_same_metrics, execute, exported
from tests.support.folders import FORMAT_1, SMALL, contents, refused, small_run, steps_in, with_last_value_changed
from tests.support.models import read_jsonl
from tests.support.ranks import on_ranks
from tests.support.recorded_coefficients import follow_recorded_coefficients

WITH_REFERENCE = FORMAT_1 / "with_reference"
REFERENCE = WITH_REFERENCE / "reference"
INPUTS = {"model": SMALL["model"], "rollouts": SMALL["rollouts"]}
AS_STORED = {"kl_estimator": "k3+"}  # the default of those versions, also for rollouts without logprobs


def _lagged(run):
    follow_recorded_coefficients(FORMAT_1 / "uninterrupted.jsonl", resumed_at=3)
    options = {"config": FORMAT_1 / "run" / "config.yaml", "steps": 6, "resume": True, "save_interval": 0}
    execute("train", output=run, **options, **INPUTS, **AS_STORED)


def test_a_lagged_run_goes_on_in_another_layout(tmp_path):
    run = shutil.copytree(FORMAT_1 / "run", tmp_path / "run")
    on_ranks(2, _lagged, run)
    assert_same_metrics(read_jsonl(run / "metrics.jsonl"), read_jsonl(FORMAT_1 / "uninterrupted.jsonl"))


def _resumed(tmp):
    run = shutil.copytree(WITH_REFERENCE / "run", tmp / "run")
    (run / "hf" / "README.md").write_text("mine")
    rollouts = shutil.copy(SMALL["rollouts"], tmp / "rollouts.jsonl")
    options = {"config": WITH_REFERENCE / "run" / "config.yaml", "rollouts": rollouts, "pp": 1, "steps": 4}
    options |= {"resume": True, "keep_checkpoints": 1, **AS_STORED}
    changed = with_last_value_changed(REFERENCE, tmp / "changed", "model.embed_tokens.weight")
    before = contents(run)
    assert "--ref-model's weights differ" in refused(small_run, run, **options, ref_model=changed)
    assert contents(run).items() ^ before.items() <= {(".lock", b"")}

    options["ref_model"] = REFERENCE
    assert "format 1, which has no checksums" in small_run(run, **options)
    keys = ("loss", "grad_norm", "entropy", "kl/mean", "kl/coef", "kl/initial")
    wanted = read_jsonl(WITH_REFERENCE / "uninterrupted.jsonl")
    assert_same_metrics(read_jsonl(run / "metrics.jsonl"), wanted, keys=keys)
    torch.testing.assert_close(exported(run), safetensors.torch.load_file(WITH_REFERENCE / "uninterrupted.safetensors"))
    assert os.listdir(run / "checkpoints") == ["step_0000004"]
    assert config_file(run) == run / "config.yaml"
    assert (run / "hf" / "README.md").read_text() == "mine"

    rollouts.write_text(rollouts.read_text().replace("0.", "1.", 1))
    said = small_run(run, **options)
    assert "format 1" not in said
    assert "changed data, in the file of --rollouts." in said


def test_a_run_with_a_reference_ends_with_the_same_weights_and_in_format_2(tmp_path):
    on_ranks(1, _resumed, tmp_path)


def _replaced(tmp):
    run = shutil.copytree(FORMAT_1 / "run", tmp / "run")
    said = small_run(run, config=FORMAT_1 / "run" / "config.yaml", resume=True, steps=3, entropy_coef=0.5)
    assert "--entropy-coef was 0.0, is 0.5" in said
    assert "--kl-estimator was None, is full" in said
    shutil.copytree(SMALL["model"], run / "hf")
    (run / ".megatron-kl.json").unlink()
    assert "in the way of the export" in refused(small_run, run, overwrite=True)

    folder = shutil.copytree(WITH_REFERENCE, tmp / "with_reference")
    assert "already holds a run" in refused(small_run, folder / "run")
    small_run(folder / "run", overwrite=True, save_interval=0, export=False)
    assert steps_in(folder / "run" / "metrics.jsonl") == [0]
    assert not {"hf", "checkpoints"} & set(os.listdir(folder / "run"))

    execute("score", **INPUTS, ref_model=REFERENCE, output=folder / "scores.jsonl")
    for old, new in zip(read_jsonl(WITH_REFERENCE / "scores.jsonl"), read_jsonl(folder / "scores.jsonl"), strict=True):
        torch.testing.assert_close(new["kl"], old["kl"], rtol=1e-3, atol=2e-6)
    assert "settings" in (folder / "scores.summary.json").read_text()


def test_its_outputs_are_known_by_their_contents(tmp_path):
    on_ranks(1, _replaced, tmp_path)


def test_the_report_reads_its_runs_and_scores(tmp_path):
    page = tmp_path / "report.html"
    cli.main(["report", str(WITH_REFERENCE / "scores.jsonl"), str(WITH_REFERENCE / "run"), "--output", str(page)])
    assert all(words in page.read_text() for words in ("scores.jsonl", "--kl-target"))
