"""`megatron-kl bench` with a user's own contenders, and its verdict on any contender."""

import json
import runpy
import shutil

import pytest

from megatron_kl.app import bench, cli, user_code
from megatron_kl.app.bench import accuracy, formulas, measure, plots, trial, users
from megatron_kl.app.bench.contenders import Contender
from megatron_kl.app.bench.problem import Problem, cases
from megatron_kl.app.options import BenchOptions
from tests.app.test_bench import ON_TWO_RANKS, ROUNDING, TINY, results  # noqa: F401
from tests.support.commands import arguments
from tests.support.ranks import ROOT, on_ranks, run, torchrun_command

pytestmark = pytest.mark.usefixtures("results")
FOLDER = ROOT / "tests" / "app" / "contenders"
KERNELS = FOLDER / "with_kernel.py"
EXAMPLE = ROOT / "examples" / "contender.py"
PLAIN = runpy.run_path(str(FOLDER / "plain.py"))
PROBLEMS = [
    {"estimator": "abs"},
    {"estimator": "full"},
    {"estimator": "jsd"},
    {"estimator": "forward", "ref_top_k": 8},
    {"keep_size": 5},
]


@pytest.fixture
def run_bench(request, monkeypatch):
    """It spares the contenders their trials, each of which has to import torch."""
    monkeypatch.setattr(trial, "failure", lambda spec, problem: None)
    return request.getfixturevalue("results")


def faults(name, **settings):
    options = BenchOptions(**{"tokens": 64, "vocab": 512, "hidden": 32, "masked": 0.25, **settings})
    problem = Problem(options, cases(options, ranks=1)[0])
    contender = users.contender(name, PLAIN[name], problem)

    def run_once():
        return measure.prepared(problem, contender, contender.build(problem))()

    return "; ".join(accuracy.check(problem, contender, form=run_once().outputs, run=run_once)["faults"])


@pytest.mark.parametrize("op", ["logits", "hidden"])
def test_honest_rounding_is_not_wrong(op):
    for problem in PROBLEMS:
        for name, dtype in [("in_own_dtype", "bf16"), ("by_own_logsumexp", "bf16"), ("in_own_dtype", "fp16")]:
            assert not faults(name, op=op, dtypes=dtype, **problem), (name, dtype, problem)
    assert not faults("in_bf16", op=op, dtypes="fp32")


def test_nor_is_it_with_a_real_vocabulary_where_bf16_rounds_logprobs_most():
    assert not faults("by_own_logsumexp", dtypes="bf16", tokens=10, vocab=151936, masked=0)


@pytest.mark.parametrize(
    ("op", "name", "fault"),
    [
        ("logits", "gradient_too_large", "logprobs by logits is 2% too large"),
        ("logits", "wrong_off_the_label", "kl by logits is 4% too small"),
        ("hidden", "wrong_off_the_label", "logprobs by hidden is 4% too small off the label"),
        ("logits", "last_column_forgotten", "logprobs by logits is off in 48 of its entries"),
        ("hidden", "one_row_forgotten", "logprobs by hidden is off in"),
        ("logits", "gradient_where_masked", "isn't 0 in rows that are masked"),
        ("logits", "nan_gradient", "logprobs by logits isn't finite"),
        ("logits", "kl_gradient_too_small", "kl by logits is 3% too small"),
        ("logits", "kl_too_large", "the values of kl are off by +0.002"),
        ("hidden", "logprobs_shifted", "the values of logprobs are off by +0.03"),
        ("logits", "nan_logprob", "the values of logprobs aren't finite"),
        ("logits", "nan_where_masked", "the values of logprobs aren't finite in rows that are masked"),
        ("logits", "one_logprob_shifted", "the values of logprobs are off by up to 0.02 in 1 of 48 rows"),
        ("logits", "one_gradient_too_large", "logprobs by logits is too large or too small in 1 of 48 rows"),
        ("logits", "last_label_missed", "the values of logprobs are off by up to"),
        ("logits", "column_of_logprobs", "the shape of logprobs is [64, 1]"),
        ("logits", "mean_kl", "the shape of kl is []"),
        ("logits", "no_kl", "it returns no kl"),
        ("logits", "detached_entropy", "there is no gradient of entropy"),
        ("hidden", "weight_gradient_too_large", "logprobs by weight is 3% too large"),
        ("hidden", "detached_weight", "logprobs by weight is missing"),
    ],
)
def test_a_fault_is_named_even_in_bf16(op, name, fault):
    assert fault in faults(name, op=op, dtypes="bf16", estimator="full")


def test_a_normalizer_that_leaves_out_the_last_block_is_wrong_even_in_bf16():
    fault = faults("last_block_not_summed", vocab=32768, dtypes="bf16", passes="forward", masked=0)
    assert "the values of logprobs are off by +0.00" in fault


def test_a_sampled_kls_steep_rows_are_not_wrong():
    assert not faults("in_fp32", op="hidden", tokens=4096, vocab=256, dtypes="bf16", passes="forward")


def test_a_contender_that_keeps_its_first_result_is_wrong(run_bench):
    (table,) = run_bench(only=f"{KERNELS}:keeps_its_first_result", passes="forward", entropy=False)["tables"]
    assert [row["correct"] for row in table["rows"]] == [True, True, False]


def test_every_row_of_a_users_contender_is_checked(monkeypatch):
    monkeypatch.setattr(accuracy, "_SAMPLED_LOGITS", 1)
    assert "is off in" in faults("one_row_forgotten", op="hidden")
    assert not faults("in_fp32", op="hidden", dtypes="fp32")


def test_the_wrong_ones_are_marked_in_the_table_the_plots_and_the_json(run_bench, monkeypatch, tmp_path, capsys):
    def build(problem):
        return lambda logits: formulas.by_definition(1.01 * logits, problem.labels, None, entropy=False)

    def with_wrong_top(*operands, **keywords):
        scores = score_logits(*operands, **keywords)
        if scores.top_ids is not None:
            scores.top_ids.copy_(scores.top_ids.flip(1))
        return scores

    score_logits = bench.ours.score_logits
    monkeypatch.setattr(bench.ours, "score_logits", with_wrong_top)
    monkeypatch.setitem(bench._PEERS, "logits", [Contender(name="peer", build=build, package="torch", entropy=False)])
    monkeypatch.chdir(tmp_path)
    odd = "_$\\no|such$.py"  # matplotlib would drop it from a legend, or fail to read it as maths
    shutil.copy(EXAMPLE, odd)
    only = [f"{odd}:logprobs", f"{odd}:logprobs_with_a_bug", f"{FOLDER}/plain.py:nan_logprob", "peer"]
    tables = run_bench(only=only, tokens="12,16", top_k=3)["tables"]
    assert "NaN" not in (tmp_path / "out.json").read_text()
    wrong = [only[2], "megatron-kl, in place, with its top 3", "peer", only[1]]
    for table in tables:
        assert [row["name"] for row in table["rows"] if not row["correct"]] == wrong
        assert all(bool(row["faults"]) != row["correct"] and row["median_ms"] > 0 for row in table["rows"])
    printed = capsys.readouterr().out
    assert printed.count("| WRONG ") == 2 * len(wrong)
    assert f"WRONG {only[1]}: the gradient of logprobs by logits is" in printed
    assert "| _$\\no\\|such$.py:logprobs " in printed

    bars, sweep = plots.draw(tables[:1], caption=""), plots.draw(tables, caption="")
    for figure, texts in [(bars, bars.axes[0].get_yticklabels()), (sweep, sweep.axes[-1].get_legend().get_texts())]:
        figure.draw_without_rendering()
        labels = {text.get_text() for text in texts}
        assert {only[0], f"WRONG: {only[1]}", "WRONG: peer"} <= labels
        assert sum(label.startswith("WRONG") for label in labels) == len(wrong)


def test_a_contender_that_misbehaves_spoils_no_other(run_bench):
    names = [f"{KERNELS}:{name}" for name in ("overwrites", "exits_late", "returns_a_tuple")]
    (table,) = run_bench(only=[*names, f"{FOLDER}/plain.py:in_fp32"], estimator="full", rounds=3)["tables"]
    assert [row["correct"] for row in table["rows"]] == [True] * 5
    assert [len(row["samples_ms"]) for row in table["rows"]] == [3] * 5
    assert "exit(3)" in table["skipped"][names[1]]
    assert "return the logprobs, or a dict" in table["skipped"][names[2]]
    # Each is held against our row that has the entropy if it does.
    with_entropy, _, honest, without, overwriting = table["rows"]
    assert honest["time_ratio"] == honest["median_ms"] / with_entropy["median_ms"]
    assert overwriting["time_ratio"] == overwriting["median_ms"] / without["median_ms"]


def _loaded_name(spec):
    return user_code.load_function(spec, kind="contender").__name__


def test_a_process_gets_its_own_file_after_its_parent_has_loaded_others():
    user_code.load_function(f"{EXAMPLE}:logprobs", kind="contender")
    assert on_ranks(1, _loaded_name, f"{FOLDER}/plain.py:detached_weight") == ["detached_weight"]


def test_the_example_from_hidden_states_is_right(run_bench):
    tables = run_bench(only=f"{EXAMPLE}:reverse_kl", op="hidden", estimator="full", passes="both")["tables"]
    assert [table["rows"][-1]["kl_error"] < ROUNDING and table["rows"][-1]["correct"] for table in tables] == [True] * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"only": "absent.py:f"}, "couldn't import the contender absent.py:f: FileNotFoundError"),
        ({"only": f"{EXAMPLE}:logprob"}, "has no function 'logprob'.*logprobs"),
        ({"only": str(EXAMPLE)}, "names no function"),
        ({"only": "script.py:f"}, "SystemExit: 2"),
        ({"only": [f"{EXAMPLE}:logprobs"] * 2}, "twice"),
        ({"only": f"{EXAMPLE}:logprobs", "estimator": "full"}, r"takes \(logits, labels, ref_logits\)"),
        ({"only": f"{EXAMPLE}:logprobs", "op": "hidden"}, r"takes \(hidden, weight, labels\)"),
        ({"only": ["old/kernel.py:f", "new/kernel.py:f"]}, "old/bench_helper.py hides .*new/bench_helper.py"),
    ],
)
def test_a_bad_contender_is_an_error_before_anything_is_timed(run_bench, monkeypatch, tmp_path, options, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(measure, "compare", None)
    (tmp_path / "script.py").write_text("raise SystemExit(2)")
    for version in (tmp_path / "old", tmp_path / "new"):
        version.mkdir()
        (version / "kernel.py").write_text("from bench_helper import f")
        (version / "bench_helper.py").write_text("f = print")
    with pytest.raises(ValueError, match=message) as caught:
        run_bench(**options)
    assert cli._is_users(caught.value)


@pytest.mark.slow
def test_a_triton_kernel_is_timed_and_a_segfault_costs_only_its_own_row(request, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    tried = trial.failure
    monkeypatch.setattr(trial, "failure", lambda spec, problem: tried(spec, problem) if "segfaults" in spec else None)
    only = [f"{KERNELS}:segfaults", f"{KERNELS}:kernel"]
    (table,) = request.getfixturevalue("results")(only=only, rounds=2)["tables"]
    assert table["skipped"] == {f"{KERNELS}:segfaults": "it ended its process: Segmentation fault"}
    assert [row["correct"] for row in table["rows"]] == [True] * 4
    assert table["rows"][-1]["name"] == f"{KERNELS}:kernel"


@pytest.mark.slow
def test_on_shards_a_contender_may_fail_on_one_rank_while_the_other_waits(tmp_path):
    only = [f"{KERNELS}:fails_on_one_rank", f"{KERNELS}:sharded"]
    command = arguments("bench", **{**TINY, "only": only}, output=tmp_path / "out")
    (tmp_path / "script.py").write_text(ON_TWO_RANKS)
    run(torchrun_command(2, tmp_path / "script.py", json.dumps([command])), env={"CUDA_VISIBLE_DEVICES": ""})
    (table,) = json.loads((tmp_path / "out.json").read_text())["tables"]
    assert "on rank 1 it failed: AssertionError('not my shard')" in table["skipped"][only[0]]
    assert [row["correct"] for row in table["rows"]] == [True] * 4
    assert (table["rows"][-1]["name"], table["rows"][-1]["collectives"]) == (only[1], 1)
