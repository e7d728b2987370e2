"""`megatron-kl bench` keeps what it has measured when a peer or a later case fails."""

import gc
import importlib
import importlib.util
import json
import sys

import pytest
import torch

from megatron_kl.app import bench
from megatron_kl.app.bench import formulas, machine, measure, verl_modules
from megatron_kl.app.bench.contenders import Contender
from megatron_kl.app.options import BenchOptions
from tests.app.test_bench import ROUNDING, TINY
from tests.support.ranks import on_ranks
from tests.support.strict_device import on_strict_ranks


def _tables(watch=None, **options):
    """On a rank of its own, which keeps these changes."""
    machine.buffer_bytes = lambda device: 1 << 16
    gc.collect = lambda: None
    tables, _ = bench.run(BenchOptions(**{**TINY, "backend": "torch", **options}), watch)
    return tables


def peer(name, fail_at=None, failure=None):
    calls = []

    def build(problem):
        def function(logits):
            calls.append(name)
            if len(calls) == fail_at:
                failure()
            return formulas.by_definition(logits, problem.labels, ref_logits=None, entropy=False)

        return function

    return Contender(name=name, build=build, package="torch", entropy=False)


def _run_out_of_memory():
    raise torch.OutOfMemoryError("no room")


def _fault():
    def synchronize():
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    torch.cuda.synchronize = synchronize


def _peers_fail(stem):
    turns = []
    watch = measure.PeerSupervision(barred={"barred": "it crashed"}, announce=turns.append)
    # The first five calls are for the errors, the memory and the counts.
    bench._PEERS["logits"] = [peer("late", 7, _run_out_of_memory), peer("barred"), peer("sound")]
    (table,) = _tables(watch, only=None, entropy=False, rounds=3)
    assert table["skipped"]["barred"] == "it crashed"
    assert table["skipped"]["late"].startswith("it failed: OutOfMemoryError('no room') at test_bench_failures.py:")
    assert [len(row["samples_ms"]) for row in table["rows"]] == [3, 3, 3]
    assert table["rows"][-1]["name"] == "sound"
    assert turns == ["late", None, "sound", None] * 3 + ["sound", None]

    bench._PEERS["logits"] = [peer("faulty", 7, _fault), peer("sound")]
    with pytest.raises(RuntimeError, match="faulty left the GPU unusable"):
        _tables(watch, only=None, entropy=False, tokens=(4, 8), output=str(stem))
    assert turns[-1] == "faulty"


def test_a_failing_peer_costs_no_finished_result(tmp_path):
    on_strict_ranks(1, _peers_fail, tmp_path / "out")
    assert [table["tokens"] for table in json.loads((tmp_path / "out.json").read_text())["tables"]] == [4]


def _without_ray():
    heavy = ("ray", "tensordict", "omegaconf")
    for name in [name for name in sys.modules if name.partition(".")[0] in ("verl", *heavy)]:
        del sys.modules[name]
    sys.modules.update(dict.fromkeys(heavy))
    top_k = {"estimator": "forward", "ref_top_k": 6, "rest": "truncate"}
    for options in ({"only": "verl"}, {"only": "verl", **top_k}, {"only": "verl chunked", "op": "hidden"}):
        (table,) = _tables(**options)
        assert table["skipped"] == {}
        (row,) = [row for row in table["rows"] if row["package"] == "verl"]
        assert row["grad_error"] < ROUNDING
    with verl_modules.alone():
        assert importlib.import_module("verl.utils.kernel.kernels").HAVE_TRITON
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("verl")


@pytest.mark.skipif(not importlib.util.find_spec("verl"), reason="needs verl")
def test_verls_rows_need_no_ray():
    on_ranks(1, _without_ray)
