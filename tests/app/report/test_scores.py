"""The report on score files, and on text that looks like markup."""

import json
import math
import statistics

import pytest

from tests.app.report.pages import report, scored, write_lines, write_run


def test_the_worst_responses_stand_beside_their_prompts_and_rewards(tmp_path):
    rows = [
        scored(["mild"], [0.1]),
        scored(["worst", "!", "hidden"], [4, 1, 9], prompt="Why?", answer=[7], reward=0.25, loss_mask=[1, 1, 0]),
        scored(["worst", "!", "hidden"], [4, 1, 9], prompt="Why?", loss_mask=[1, 1, 0]),
        scored(["middle"], [1], prompt=[{"role": "user"}], prompt_text="decoded", truncated=True),
    ]
    page = report(tmp_path, write_lines(tmp_path / "s.jsonl", rows), "--worst", 2)
    page.text = page.text.partition("The responses that drifted most")[2]
    assert page.has_in_order(
        "Mean KL 2.5", "line 2", "Why?", "[7]", "Reward 0.25", "worst!", "decoded", "middle cut off"
    )
    assert "mild" not in page.text
    assert page.shades == [0.8, 0.4, 0.4]


def test_the_worst_tokens_stand_after_their_text_beside_what_each_model_expected(tmp_path):
    favourites = {"policy_argmax": [1, 2, 3], "ref_argmax": [1, 7, 8], "argmax_texts": {"2": "<i>"}}
    first = scored(["a", "<b>", "hidden"], [2, 4, 9], prompt_text="x" * 200, loss_mask=[1, 1, 0], **favourites)
    rows = [first, scored(["c", "d"], [0.1, 3], prompt_text="Q", policy_argmax=[1, 1], ref_argmax=[1, 1]), first]
    page = report(tmp_path, write_lines(tmp_path / "s.jsonl", rows), "--worst", 2)
    worst = [cells[:5] for cells in page.rows if "s.jsonl, line" in "".join(cells)]
    assert worst == [
        ["4", f"\N{HORIZONTAL ELLIPSIS}{'x' * 99}a<b>", "-1.000", "-2.000", "<i> for the reference's token 7"],
        ["3", "Qcd", "-1.000", "-2.000", ""],
    ]
    assert page.row("Top-1 agreement")[0].startswith("0.66667 ")
    assert not {"b", "i"} & {tag for tag, _ in page.tags}


def test_the_estimators_are_compared_over_the_scored_tokens(tmp_path):
    ratios = [(1.0, -0.5), (0.25, 2.0), (-1.0, 0.5)]
    rows = [
        scored(list("abc"), [0.5, 0.1 * n, 9], policy_logprobs=[a - 3, b - 3, -50], ref_logprobs=[-3] * 3)
        | {"loss_mask": [1, 1, 0]}
        for n, (a, b) in enumerate(ratios)
    ]
    page = report(tmp_path, write_lines(tmp_path / "s.jsonl", rows))
    assert page.row("exact")[0].startswith("0.3 ")
    for name, formula in (("k1", lambda d: d), ("k2", lambda d: d * d / 2), ("k3", lambda d: math.exp(-d) - 1 + d)):
        values = [formula(d) for pair in ratios for d in pair]
        # With equal lengths, the standard error is the plain one of the sequences' means.
        error = statistics.stdev(statistics.mean(map(formula, pair)) for pair in ratios) / math.sqrt(3)
        assert page.row(name)[:4] == [
            f"{statistics.mean(values):.4g} \N{PLUS-MINUS SIGN} {error:.2g}",
            f"{statistics.mean(values) / 0.3:.3g}\N{MULTIPLICATION SIGN}",
            f"{statistics.pstdev(values):.3g}",
            "33.3%" if name == "k1" else "0%",
        ]


def test_the_summary_names_the_models_and_the_divergence(tmp_path):
    path = write_lines(tmp_path / "s.jsonl", [scored(["a"], [1])])
    summary = {"per_token": {}, "kl_estimator": "forward", "settings": {"model": "new/one", "ref_model": "old/one"}}
    (tmp_path / "s.summary.json").write_text(json.dumps(summary))
    page = report(tmp_path, path)
    assert page.has_in_order("new/one", "old/one", "the forward KL", "exact (forward)")
    assert "Over exact" not in page.text  # the sampled estimators are of another divergence


def test_a_file_of_the_released_version_with_no_tokenizer(tmp_path):
    line = {"prompt_ids": [5, 6], "response_ids": [7, 8], "policy_logprobs": [-1, -1], "ref_logprobs": [-2, -1]}
    path = write_lines(tmp_path / "s.jsonl", [{**line, "kl": [0.5, -1e-9], "reward": 1, "group": 0}])
    (tmp_path / "s.summary.json").write_text('{"rollouts": 1, "tokens": 2, "per_token": {}}')
    page = report(tmp_path, path)
    assert page.has_in_order("token ids 5 6 7 8 ", "Reward 1")
    assert page.row("KL, median") == ["0.25"]
    assert "Top-1" not in page.text
    assert page.shades == [0.8, 0]


@pytest.mark.parametrize(("mask", "words"), [(1, "The two models agree"), (0, "Every token is masked")])
def test_rounding_noise_is_neither_shaded_nor_compared(tmp_path, mask, words):
    page = report(tmp_path, write_lines(tmp_path / "s.jsonl", [scored(["a"], [2e-8], loss_mask=[mask])]))
    assert words in page.text
    assert (page.shades, page.rows) == ([], [])


def test_a_runs_samples_are_shown_once_and_shaded_where_they_were_scored(tmp_path):
    rows = [{"step": n, **scored([f"<{n}>"], [n + 1], prompt="q", response=f"<{n}>")} for n in range(9)]
    run = write_run(tmp_path / "a")
    write_lines(run / "rollouts.jsonl", rows)
    page = report(tmp_path, run, write_lines(tmp_path / "s.jsonl", rows), "--worst", 1)
    assert [page.text.count(f"<{n}>") for n in (0, 4, 8)] == [1, 0, 3]  # the last is also the worst token
    assert page.shades == [0.27, 0.8, 0.8]


def test_the_page_is_self_contained_and_text_stays_text(tmp_path):
    def marked(place):
        return f'"><script>{place}&amp; {{{{ 1 + 1 }}}} $\\frac{{$'

    run = write_run(
        tmp_path / marked("folder"),
        config={"model": marked("model"), "stop": ["<b>"]},
        **{f"reward__{marked('Entry')}": [0, 1]},
    )
    fields = {name: marked(name) for name in ("prompt", "response", "answer")}
    write_lines(run / "rollouts.jsonl", [{"step": 0, "response_ids": [1], **fields}])
    scores = write_lines(tmp_path / "s.jsonl", [scored([marked("token"), "\ud83d"], [1, 1])])
    page = report(tmp_path, run, scores)
    for place in ("folder", "model", "Entry", "prompt", "response", "answer", "token"):
        assert marked(place) in page.text
    assert page.charts == [f"Reward's {marked('Entry')}"]
    assert not {"script", "b", "link", "a"} & {tag for tag, _ in page.tags}
    assert [attributes["src"][:15] for _, attributes in page.tags if "src" in attributes] == ["data:image/png;"]
