"""`megatron-kl bench`, and the targets that tools/gpu_check.py reads from its results."""

import collections
import json
import runpy
import statistics
import sys
import types

import pytest
import torch

from megatron_kl._support import patched
from megatron_kl.app import bench, cli, job
from megatron_kl.app.bench import formulas, id_sets, logits_peers, machine, meters, plots
from megatron_kl.app.bench.problem import cases
from megatron_kl.app.options import BenchOptions
from tests.support.commands import arguments
from tests.support.ranks import OLD_MEGATRON, ROOT, on_ranks, run, torchrun_command

TINY = {"tokens": 12, "vocab": 64, "hidden": 8, "rounds": 1, "masked": 0.25, "dtypes": "fp32", "only": "^$"}
ROUNDING = 2e-5


@pytest.fixture
def results(tmp_path, monkeypatch):
    """results(**options) runs the command in this process, and gives its JSON."""
    # These take most of a tiny table's time.
    monkeypatch.setattr(machine, "buffer_bytes", lambda device: 1 << 16)
    monkeypatch.setattr("gc.collect", lambda: None)
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    def run_bench(**options):
        _, chosen = cli.parse(arguments("bench", **{**TINY, **options}, output=tmp_path / "out"))
        bench.main(chosen)
        return json.loads((tmp_path / "out.json").read_text())

    with job.process_group(timeout=60):
        yield run_bench


def assert_accurate(row, *, backward=True):
    assert row["correct"], row
    assert (row["entropy_error"] is not None) == row["entropy"], row
    assert (row["grad_error"] is not None) == backward, row
    assert (row["top_error"] is not None) == ("with its top" in row["name"]), row
    assert row["logprob_error"] < ROUNDING, row
    assert row["kl_error"] is None if "plain" in row["name"] else row["kl_error"] < ROUNDING, row
    assert (row["top_error"] or 0) < ROUNDING, row
    assert (row["entropy_error"] or 0) < ROUNDING, row
    assert (row["grad_error"] or 0) < ROUNDING, row


def test_a_size_is_an_integer_or_a_list_in_flags_and_yaml(tmp_path):
    _, defaults = cli.parse(["bench"])
    assert (defaults.tokens, defaults.vocab, defaults.hidden) == (1024, 151936, 4096)
    assert (defaults.estimator, defaults.backend) == ("k3", "auto")
    assert cli.parse(["bench", "--tokens", "8"])[1] == BenchOptions(tokens=8)
    (tmp_path / "bench.yaml").write_text("tokens: 16\nvocab: 64, 128\n")
    assert cli.parse(["bench", "--config", str(tmp_path / "bench.yaml")])[1] == BenchOptions(tokens=16, vocab=(64, 128))


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("--tokens=1,,2", "--tokens: expected an integer, or several with commas between, got '1,,2'"),
        ("--tokens=none", "expected an integer"),
        ("--vocab=64,0", "--vocab must be an integer >= 1, got 0"),
        ("--tokens=4,8,4", "--tokens lists 4 twice"),
        ("--hidden=8,16", "needs --op hidden"),
        ("--backend=torch,", "--backend needs a name"),
        ("--backend=torch,torch", "--backend lists torch twice"),
        ("--keep-size=0", "--keep-size must be an integer >= 1, got 0"),
        ("--top-k=151936", "--top-k must be less than --vocab 151936, got 151936"),
        ("--rest=tail", "--rest needs --ref-top-k"),
        ("--layers=2", "--layers needs --op step"),
        ("--op=step --layers=0", "--layers must be an integer >= 1"),
        ("--op=step --tokens=8,16", "no sweeps, so --tokens takes one value"),
        ("--op=step --hidden=100", "a multiple of 64, got 100"),
        ("--op=step --keep-size=4", "--keep-size has no effect with --op step"),
    ],
)
def test_bad_lists_are_refused_when_parsed(word, message):
    with pytest.raises(ValueError, match=message):
        cli.parse(["bench", *word.split()])


def test_every_vocabulary_of_a_sweep_must_split_over_the_ranks():
    with pytest.raises(ValueError, match="--vocab 65 isn't divisible by the 2 ranks"):
        cases(BenchOptions(vocab=(64, 65)), ranks=2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"estimator": "k9"}, "unknown KL estimator 'k9'"),
        ({"backend": "torch,fast"}, "--backend fast: .*one of .*torch"),
        ({"backend": "triton"}, "--backend triton: .*needs CUDA tensors"),
        ({"jsd_beta": 0.5}, "--jsd-beta needs --estimator jsd"),
        ({"estimator": "jsd", "jsd_beta": 2}, "jsd_beta"),
        ({"ref_top_k": 4}, "--ref-top-k needs --estimator full, forward or jsd"),
        ({"estimator": "jsd", "ref_top_k": 4, "rest": "truncate"}, "truncate"),
        ({"estimator": "forward", "keep_size": 4}, "--keep-size needs a sampled estimator"),
    ],
)
def test_what_cannot_run_is_one_line_before_any_table(results, monkeypatch, capsys, options, message):
    monkeypatch.setattr("megatron_kl.ops.kernels.triton_backend.INTERPRETED", False)
    with pytest.raises(ValueError, match=message) as caught:
        results(**options)
    assert cli._is_users(caught.value)
    assert "\n" not in str(caught.value)
    assert capsys.readouterr().out == ""


def test_a_sweep_records_each_case_and_draws_a_line_for_each_contender(results):
    found = results(tokens="16,4,8", vocab="32,64", rounds=3, estimator="MSE", only="quack")
    tables = found["tables"]
    assert [table["tokens"] for table in tables] == [16, 4, 8, 16, 4, 8]
    assert [table["vocab"] for table in tables] == [32, 32, 32, 64, 64, 64]
    settings = {"op": "logits", "hidden": None, "dtype": "fp32", "backward": True, "masked": 0.25}
    assert tables[0].items() >= {**settings, "estimator": "k2", "backend": "auto", "ranks": 1}.items()
    assert tables[0]["skipped"] == {"quack": "it needs a GPU"}
    row = tables[0]["rows"][0]
    assert len(row["samples_ms"]) == 3
    assert row["median_ms"] == statistics.median(row["samples_ms"])
    assert found["versions"]["torch"] == torch.__version__
    assert {"trl", "liger_kernel", "transformer_engine", "megatron.core"} < found["versions"].keys()
    assert found["machine"]["cpu_capability"] == torch.backends.cpu.get_cpu_capability()

    figure = plots.draw(tables, caption="")
    assert [axes.get_ylabel() for axes in figure.axes] == ["median ms", "% of copy bandwidth", "extra MiB"] * 2
    lines = figure.axes[3].lines
    assert len(lines) == len(tables[0]["rows"])
    assert list(lines[0].get_xdata()) == [4, 8, 16]
    assert list(lines[0].get_ydata()) == [tables[index]["rows"][0]["median_ms"] for index in (4, 5, 3)]


@pytest.mark.parametrize("estimator", ["k1", "k2", "k3", "low_var_kl", "abs", "k1+", "k3+", "full"])
def test_the_ops_agree_with_the_plain_formula_of_each_estimator(results, estimator):
    (table,) = results(estimator=estimator)["tables"]
    for row in table["rows"]:
        assert_accurate(row)


@pytest.mark.parametrize(
    ("options", "title"),
    [
        ({"estimator": "forward", "top_k": 5}, "fp32, forward, 25%"),
        ({"estimator": "jsd", "jsd_beta": 0.1}, "jsd(0.1)"),
        ({"estimator": "jsd", "op": "hidden", "ref_top_k": 6}, "jsd(0.5), top-6 reference (tail)"),
        ({"estimator": "reverse", "ref_top_k": 6, "rest": "renormalize"}, "full, top-6 reference (renormalize)"),
        ({"keep_size": 5}, "k3, keep sets of 5"),
    ],
)
def test_distillation_has_rows_of_ours_beside_the_plain_logprob(results, options, title):
    (table,) = results(**options)["tables"]
    assert title in table["title"]
    assert table["rows"][-1]["name"].endswith("plain logprob")
    assert table["rows"][-1]["bandwidth_share"] is None
    assert sum(row["top_error"] is not None for row in table["rows"]) == ("top_k" in options)
    for row in table["rows"]:
        assert_accurate(row)


@pytest.mark.parametrize(
    ("options", "error"), [({"keep_size": 5}, "logprob_error"), ({"estimator": "jsd", "jsd_beta": 0.2}, "kl_error")]
)
def test_trl_is_given_the_same_problem(results, options, error):
    (table,) = results(op="hidden", entropy=False, only="TRL", **options)["tables"]
    *ours, trls = table["rows"]
    assert trls["package"] == "trl", table["skipped"]
    assert trls[error] < ROUNDING
    assert trls["grad_error"] < ROUNDING
    kinds = ["", ", recompute", ", loss inside", ", plain logprob"]
    assert [row["name"] for row in ours] == [f"megatron-kl{kind}" for kind in kinds]
    for row in ours:
        assert not row["entropy"]
        assert_accurate(row)


def test_keep_sets_are_skewed_and_hold_their_label_and_no_id_twice():
    torch.manual_seed(0)
    labels = torch.randint(49152, (2048,))
    sets = id_sets.keep_sets(labels, mean_size=16, vocab=49152)
    sizes = sets.offsets.diff()
    assert sizes.sum() == 16 * 2048
    assert sizes.median() == 2
    assert 0.3 < (sizes == 1).float().mean() < 0.45
    assert 400 < sizes.max() < 800
    for label, ids in zip(labels, sets.lists(), strict=True):
        assert label in ids
        assert len(ids.unique()) == len(ids)


def test_the_formulas_of_distillation_give_known_values():
    log_p = torch.tensor([[0.1, 0.2, 0.3, 0.4]]).log()
    log_q = torch.tensor([[0.5, 0.2, 0.25, 0.05]]).log()
    dense = [formulas.divergence(log_p, log_q, beta=beta).item() for beta in (0, 0.1, 0.5, 1)]
    assert dense == pytest.approx([0.655166, 0.056791, 0.151385, 0.725529], abs=2e-6)
    ids = torch.tensor([[0, 2]])
    for rest, value in {"truncate": 0.759139, "renormalize": 0.383576, "tail": 0.540271}.items():
        found = formulas.top_k_divergence(log_p, ids, log_q.gather(1, ids), beta=0, rest=rest)
        assert found.item() == pytest.approx(value, abs=2e-6)
    kept = formulas.keep_set_logprobs(log_p, torch.tensor([2]), [torch.tensor([1, 2])])
    assert kept.item() == pytest.approx(-0.510826, abs=2e-6)


def test_the_formulas_give_known_values():
    logits = torch.tensor([[0.1, 0.2, 0.3, 0.4]]).log() + 3
    ref_logits = torch.tensor([[0.5, 0.2, 0.25, 0.05]]).log() - 1
    for formula in (formulas.by_definition, formulas.by_sums):
        outputs = formula(logits, torch.tensor([2]), ref_logits, entropy=True)
        assert torch.cat(outputs.differentiable).tolist() == pytest.approx([-1.203973, 1.279854, 0.725529], abs=2e-6)
    assert formulas.sampled_kl("low_var_kl", torch.tensor(-9.0), torch.tensor(-1.0)) == 10


@pytest.mark.parametrize(
    ("estimator", "passes", "masked", "traffic"),
    [
        ("k3", "train", 0, 3),
        ("full", "train", 0, 5),
        ("full", "forward", 0, 2),
        ("full", "train", 0.5, 3),
        ("jsd", "train", 0, 7),
    ],
)
def test_the_share_of_bandwidth_counts_the_passes(results, estimator, passes, masked, traffic):
    (table,) = results(estimator=estimator, passes=passes, masked=masked)["tables"]
    row = table["rows"][0]
    moved = row["bandwidth_share"] * table["copy_bandwidth"] * row["median_ms"] / 1000
    assert moved == pytest.approx(traffic * table["logits_bytes"])


def test_each_back_end_gets_its_rows_and_the_first_is_the_baseline(results, monkeypatch):
    from megatron_kl.ops.kernels import triton_backend

    if not triton_backend.INTERPRETED:
        pytest.skip("needs Triton's interpreter")
    calls = []
    score_logits = bench.ours.score_logits

    def spy(*args, backend, **kwargs):
        calls.append(backend)
        return score_logits(*args, backend=backend, **kwargs)

    monkeypatch.setattr(bench.ours, "score_logits", spy)
    found = results(backend="torch,triton", tokens=2, passes="forward")
    assert found["backends"] == {"torch": "torch", "triton": "triton"}
    first, second, *_ = found["tables"][0]["rows"]
    assert (first["name"], second["name"]) == ("megatron-kl, in place [torch]", "megatron-kl, in place [triton]")
    assert second["time_ratio"] == second["median_ms"] / first["median_ms"]
    assert calls.count("torch") == calls.count("triton") > 1


def test_transformer_engine_overwrites_its_input_where_it_can(monkeypatch):
    seen = []

    def old(inp, target, dist_process_group):
        seen.append(None)
        return inp

    def new(inp, target, dist_process_group, *, overwrite_input=False):
        seen.append(overwrite_input)
        return inp

    (peer,) = [peer for peer in logits_peers.PEERS if peer.name == "Transformer Engine"]
    problem = types.SimpleNamespace(masked_labels=torch.zeros(1), group=None)
    for function in (old, new):
        module = types.SimpleNamespace(parallel_cross_entropy=function)
        monkeypatch.setitem(sys.modules, "transformer_engine.pytorch.cross_entropy", module)
        peer.build(problem)(torch.zeros(1, 2))
    assert seen == [None, True]


def test_the_copy_outgrows_the_caches(tmp_path, monkeypatch):
    for cpu, sharers in enumerate(["0-1", "0-1", "2-3", "2-3"]):
        folder = tmp_path / f"cpu{cpu}" / "cache" / "index3"
        folder.mkdir(parents=True)
        (folder / "size").write_text("98304K\n")
        (folder / "shared_cpu_list").write_text(sharers)
    monkeypatch.setattr(machine.dist, "get_world_size", lambda: 1)
    monkeypatch.setattr(machine, "_CPUS", tmp_path)
    assert machine.buffer_bytes(torch.device("cpu")) == 384 << 20
    monkeypatch.setattr(machine, "_CPUS", tmp_path / "unknown")
    assert machine.buffer_bytes(torch.device("cpu")) == 256 << 20


# Under torchrun, and so outside CPU mode, which Megatron RL's gather has to do without.
ON_TWO_RANKS = """
import gc, json, sys
from megatron_kl.app import cli, job
from megatron_kl.app.bench import machine

machine.buffer_bytes = lambda device: 1 << 16
gc.collect = lambda: None
with job.process_group(timeout=60):
    for words in json.loads(sys.argv[1]):
        cli.main(words)
"""


@pytest.mark.slow(both_versions=True)
@pytest.mark.slow
def test_with_tensor_parallelism(tmp_path):
    commands = []
    for op in ("logits", "hidden"):
        for estimator in ("k3", "full"):
            options = {**TINY, "op": op, "estimator": estimator, "only": "Megatron (?!fused)|quack|GEMM"}
            commands.append(arguments("bench", **options, passes="both", output=tmp_path / f"{op}-{estimator}"))
    distilling = {**TINY, "estimator": "forward", "entropy": False, "only": "verl|eager"}
    if OLD_MEGATRON:  # verl's loss imports only with this one, and Megatron's own is only in the newer
        distilling.update(ref_top_k=6, rest="truncate")
    commands.append(arguments("bench", **distilling, output=tmp_path / "distilling"))
    (tmp_path / "script.py").write_text(ON_TWO_RANKS)
    environment = {"CUDA_VISIBLE_DEVICES": "", "TORCH_COMPILE_DISABLE": "1"}  # verl's loss would compile a maximum
    output = run(torchrun_command(2, tmp_path / "script.py", json.dumps(commands)), env=environment)
    assert output.stdout.count("| Megatron RL") == 4
    for name, collectives in {"hidden-k3": 2, "hidden-full": 2, "logits-k3": 1, "logits-full": 1}.items():
        training, forward = json.loads((tmp_path / f"{name}.json").read_text())["tables"]
        assert training["rows"][0]["collectives"] == collectives
        assert forward["rows"][0]["collectives"] == 1
        for table in (training, forward):
            assert sum(row["name"].startswith("Megatron") for row in table["rows"]) >= 2
            for row in table["rows"]:
                if "GEMM" not in row["name"]:
                    assert_accurate(row, backward=table["backward"])
        assert (tmp_path / f"{name}.png").stat().st_size > 5000
    assert training["skipped"] == {"quack": "it has no tensor parallelism"}

    (table,) = json.loads((tmp_path / "distilling.json").read_text())["tables"]
    ours, *_, peer = table["rows"]
    assert_accurate(ours)
    assert ours["collectives"] == 1
    assert table["skipped"] == {}
    assert (peer["package"], peer["collectives"]) == (("verl", 7) if OLD_MEGATRON else ("megatron.core", 5))
    assert peer["kl_error"] < ROUNDING
    assert peer["grad_error"] < ROUNDING


def _steps(output):
    from megatron.core.transformer.transformer_block import TransformerBlock

    passes = collections.Counter()

    def count(module, args, output):
        passes[torch.is_grad_enabled()] += isinstance(module, TransformerBlock)

    def milliseconds(work):
        """This clock counts the model's passes, and takes a pass with gradient for 3."""
        passes.clear()
        work()
        return 3 * passes[True] + passes[False]

    torch.nn.modules.module.register_module_forward_hook(count)
    sizes = {"tokens": 4, "vocab": 64, "hidden": 64, "layers": 1, "masked": 0.25, "rounds": 1}
    with patched(meters, milliseconds=milliseconds, peak_bytes=lambda work: work() or 0):
        bench.main(cli.parse(arguments("bench", op="step", **sizes, output=output))[1])


@pytest.mark.slow
def test_a_step_is_timed_without_the_kl_with_it_and_with_an_eighth_of_it(tmp_path):
    on_ranks(2, _steps, tmp_path / "step")
    (table,) = json.loads((tmp_path / "step.json").read_text())["tables"]
    rows = {row["name"]: row for row in table["rows"]}
    assert list(rows) == ["without a KL", "with the KL", "kl_fraction=0.125"]
    assert [row["median_ms"] for row in rows.values()] == [96, 96 + 32, 96 + 4]
    assert [row["time_ratio"] for row in rows.values()] == pytest.approx([1, 4 / 3, 25 / 24])
    assert rows["without a KL"]["kl_mean"] is None
    assert rows["with the KL"]["kl_mean"] > 0
    assert (tmp_path / "step.png").stat().st_size > 5000


def test_a_peer_that_lacks_the_estimator_is_skipped_with_the_reason(results):
    (exact,) = results(estimator="full", only="verl")["tables"]
    assert exact["skipped"] == {"verl logprob + entropy": "it has no exact KL"}
    (sampled,) = results(estimator="k1", only="GRPO")["tables"]
    assert sampled["skipped"] == {"Liger GRPO loss": "it has k3 built in"}


def _write_results(path, times, notes=()):
    rows = []
    for name, time in times.items():
        backend = "auto" if name.startswith("megatron-kl") else None
        rows.append({"name": name, "backend": backend, "median_ms": time, "bandwidth_share": 0.5, "entropy": False})
    path.write_text(json.dumps({"tables": [{"rows": rows, "notes": list(notes)}]}))


def test_the_gpu_targets_against_transformer_engine_and_liger(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tools")
    targets_table = runpy.run_path(str(ROOT / "tools" / "gpu_run" / "targets.py"))["targets_table"]
    heads = {"megatron-kl": 40, "Liger TP head": 50, "Liger head": 60}
    heads.update({bench.ours.LOSS_INSIDE: 40, "Liger fused CE, mean loss, no KL": 36})
    _write_results(tmp_path / "logits.json", {"megatron-kl, in place": 2.0, "Transformer Engine": 1.9})
    _write_results(tmp_path / "hidden.json", heads)
    table = targets_table(tmp_path, rehearse=False)
    assert "| Transformer Engine's CE / ours with entropy | 0.95 | >= 1 | NO |" in table
    assert "| Liger's faster head / score_hidden | 1.25 | >= 1.2 | yes |" in table
    assert "| Liger's fused CE / loss_from_hidden | 0.9 | >= 1 | NO |" in table
    assert "yes" not in targets_table(tmp_path, rehearse=True)

    rows = [{"backend": "triton", "correct": True}, {"backend": "triton", "correct": False}]
    rows.append({"backend": None, "correct": False})
    (tmp_path / "forward-kl.json").write_text(json.dumps({"tables": [{"rows": rows}]}))
    assert "| rows of ours that are wrong | 1 | <= 0 | NO |" in targets_table(tmp_path, rehearse=False)

    fallback = {"megatron-kl": 40, "Liger TP head": 160}
    _write_results(tmp_path / "hidden.json", fallback, notes=[bench.hidden_peers.LIGER_FALLBACK])
    assert "| Liger's faster head / score_hidden | not measured |" in targets_table(tmp_path, rehearse=False)
