"""The report on training runs."""

import json
import random
from pathlib import Path

import pytest

from megatron_kl.app.report import panels
from megatron_kl.app.report.runs import read_run
from tests.app.report.pages import report, write_lines, write_run

RELEASED = Path(__file__).parents[2] / "fixtures" / "format_1" / "run"
SAMPLING = {"model": "my/model", "prompts": "p.jsonl", "reward": "f1"}


def test_a_folder_of_the_released_version(tmp_path):
    page = report(tmp_path, RELEASED)
    assert {"Reward", "KL", "Coefficient", "Response length", "Gradient norm"} < set(page.charts)
    assert "kl/ref_step was 0 throughout" in page.text
    assert page.has_in_order("tests/data/format_1/model", "the policy of 2 steps earlier", "towards a KL of 0.003")
    assert page.row("3")[0] == "0.708 \N{RIGHTWARDS ARROW} 0.378"
    assert page.row("--lr") == ["0.01", "Adam's learning rate, at its peak"]


def test_constants_and_rounding_noise_get_words_and_no_chart(tmp_path):
    run = write_run(
        tmp_path / "a",
        steps=3,
        reward=[0.1, None, 0.3],
        lr=[1e-8, 2e-8, 3e-8],
        truncated=1.0,
        entropy=[4.5, 4.500001, 4.499999],
        kl__mean=[0, 3e-8, -1e-8],
        mismatch__mean_abs_diff=[2e-6, 1e-6, 3e-6],
        grad_norm=[None, 2.5, None],
        loss=[1, 2, 3],
    )
    page = report(tmp_path, run)
    assert page.charts == ["Reward", "Learning rate"]
    for words in ("truncated was 100% throughout", "entropy was 4.5 throughout", "grad_norm was 2.5, measured once"):
        assert words in page.text
    assert "kl/mean was at most 3e-08, which is only rounding" in page.text
    assert "mean_abs_diff was at most 3e-06, which is only rounding" in page.text
    assert "also has loss." in page.text


@pytest.mark.parametrize(
    ("config", "drawn"), [(SAMPLING, False), ({**SAMPLING, "dtype": "fp32"}, True), ({"rollouts": "r.jsonl"}, True)]
)
def test_a_small_mismatch_is_rounding_only_for_our_own_sampler_in_half_precision(tmp_path, config, drawn):
    run = write_run(tmp_path / "a", config=config, mismatch__mean_abs_diff=[0.01, 0.02])
    assert report(tmp_path, run).charts == ["Sampler mismatch"] * drawn


def test_what_is_drawn_is_the_runs_numbers(tmp_path, monkeypatch):
    """An evaluation follows its step's update, and the initial one comes before it."""
    drawn = []
    monkeypatch.setattr(panels, "draw", lambda curves, **_: drawn.extend(curves))
    folder = write_run(
        tmp_path,
        steps=3,
        config={"kl_target": 0.3},
        reward=[5, 6, 7],
        kl__mean=[0, 0.1, 0.2],
        eval__initial__reward=[0.25, None, None],
        eval__reward=[0.5, None, 0.75],
    )
    charts, _ = panels.charts_and_constants([read_run(folder / "metrics.jsonl", "red")])
    assert {chart.panel.title: (curve.points, curve.target) for chart, curve in zip(charts, drawn, strict=True)} == {
        "Reward": ([(0, 5), (1, 6), (2, 7)], None),
        "Held-out reward": ([(0, 0.25), (1, 0.5), (3, 0.75)], None),
        "KL": ([(0, 0), (1, 0.1), (2, 0.2)], 0.3),
        "Reward against KL": ([(0, 5), (0.1, 6), (0.2, 7)], None),
    }


def test_runs_are_compared(tmp_path):
    first = write_run(tmp_path / "a", config={**SAMPLING, "lr": 0.5}, reward=[0, 1], kl__coef=0.1)
    second = write_run(tmp_path / "b", config={**SAMPLING, "lr": 0.25}, reward=0.5, kl__coef=0.2)
    page = report(tmp_path, first, second)
    assert page.charts == ["Reward"]
    assert page.has_in_order("was 0.1 throughout, in", f"{first}; 0.2 throughout, in", f"{second}.")
    assert page.row("--lr")[:2] == ["0.5", "0.25"]
    assert [attributes.get("class") for _, attributes in page.tags].count("differs") == 1


def test_a_phases_rate_is_its_tokens_over_its_time(tmp_path):
    rows = [
        {"step": 0, "seconds/eval": 9, "seconds/step": 2},
        {"step": 0, "seconds/sample": 1, "tokens_per_second/sample": 100, "seconds/reward": 0.5},
        {"step": 1, "seconds/sample": 3, "tokens_per_second/sample": 20},
    ]
    write_lines(write_run(tmp_path / "a") / "timings.jsonl", rows)
    page = report(tmp_path, tmp_path / "a")
    assert (page.row("sample")[:2], page.row("reward")[:2]) == (["4", "40"], ["0.5", "-"])
    assert page.has_in_order("reward", "whole step", "evaluation, between steps")


def test_the_summary_and_the_samples_leave_nothing_unexplained(tmp_path):
    run = write_run(tmp_path / "a", config={**SAMPLING, "stop": ["\n", "."], "kl_estimator": "full"})
    write_lines(run / "rollouts.jsonl", [{**saved(0, "q"), "response": " \n"}])
    assert report(tmp_path, run).has_in_order(r'"\n" or "."', "the exact KL in the loss", "(only white space)")


def saved(step, prompt, index=0):
    return {"step": step, "prompt": prompt, "response": f"<{step} {prompt} {index}>", "response_ids": [1], "reward": 1}


@pytest.mark.parametrize("shuffled", [False, True])
def test_samples_come_from_both_ends_and_a_prompt_that_returns_goes_first(tmp_path, shuffled):
    prompts = {2: "again", 50: "again", 97: "again"}
    rows = [saved(step, prompts.get(step, f"q{step}"), index) for step in range(100) for index in range(6)]
    if shuffled:
        random.Random(0).shuffle(rows)
    write_lines(write_run(tmp_path / "a") / "rollouts.jsonl", rows)
    page = report(tmp_path, tmp_path / "a")
    assert page.has_in_order("<2 again", "<97 again", "<0 q0", "<99 q99", "<1 q1", "<98 q98")
    assert (page.text.count("Reward 1"), page.text.count("the first 4 of 6 responses")) == (24, 6)


def test_a_run_that_is_still_writing(tmp_path, capsys):
    run = write_run(tmp_path / "a", config={**SAMPLING, "steps": 9})
    write_lines(run / "rollouts.jsonl", [saved(0, "q")])
    for name in ("metrics.jsonl", "rollouts.jsonl"):
        with (run / name).open("a") as file:
            file.write('{"step": 2, "reward_metrics": {"a": 1}')
    page = report(tmp_path, run)
    assert capsys.readouterr().err.count("still writing") == 2
    assert page.has_in_order("2 of 9", "<0 q 0>")


def test_the_users_own_rollouts_in_the_folder_are_not_the_runs_samples(tmp_path):
    write_lines(write_run(tmp_path / "a") / "rollouts.jsonl", [{"prompt": "theirs", "completion": "x"}])
    assert "No samples were saved" in report(tmp_path, tmp_path / "a").text


def test_what_is_no_input_is_refused_and_no_file_is_lost(tmp_path, capsys):
    def refusal(path):
        with pytest.raises(SystemExit):
            report(tmp_path, path)
        return capsys.readouterr().err

    assert "these are rollouts" in refusal(write_lines(tmp_path / "r.jsonl", [saved(0, "q")]))
    assert "neither" in refusal(write_lines(tmp_path / "t.jsonl", [{"step": 0, "seconds/step": 1}]))
    run = write_run(tmp_path / "a")
    report(tmp_path, run)
    report(tmp_path, run)
    (tmp_path / "report.html").write_text("<p>mine</p>")
    assert "is in the way" in refusal(run)
    (tmp_path / "report.html").unlink()
    (tmp_path / "report.html").symlink_to(run / "metrics.jsonl")
    assert "would replace the input" in refusal(run)
    assert json.loads((run / "metrics.jsonl").read_text().splitlines()[1]) == {"step": 1}
