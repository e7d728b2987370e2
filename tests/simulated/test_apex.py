"""Apex's real optimizer, over stand-ins for its kernels, against float64 on transformers."""

import os

import pytest

from tests.simulated.library_runs import METHOD, assert_as_in_float64, train
from tests.support.cuda_libraries import apex_ranks
from tests.support.models import make_rollouts, write_jsonl

CHECKOUT = os.environ.get("APEX_CHECKOUT")
pytestmark = pytest.mark.skipif(not CHECKOUT, reason="needs APEX_CHECKOUT, a clone of NVIDIA/apex")


@pytest.fixture(scope="module")
def on_ranks():
    with apex_ranks(CHECKOUT) as launch:
        yield launch


@pytest.mark.parametrize(
    ("kind", "layout"),
    [("qwen2", {}), ("qwen3_moe", {"dp": 2, "ep": 2, "distributed_optimizer": True, "overlap": True})],
    ids=["dense", "experts-distributed"],
)
def test_training_with_a_lagged_reference_and_a_resume(on_ranks, tiny, tmp_path, kind, layout):
    rows = make_rollouts(16)
    rollouts = write_jsonl(tmp_path / "rollouts.jsonl", rows)
    options = {**METHOD, "model": tiny(kind, num_hidden_layers=2)}
    metrics, launches = train(on_ranks, tmp_path / "run", layout, stops=(2, 3), rollouts=rollouts, **options)
    assert_as_in_float64(metrics, tmp_path / "run", rows=rows, **options)
    assert launches.keys() == {"multi_tensor_adam", "multi_tensor_l2norm", "multi_tensor_scale"}
