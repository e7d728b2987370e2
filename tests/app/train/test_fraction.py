"""With --kl-fraction, train scores the same sequences in every layout, and gives the float64 trainer's result."""

import pytest

from megatron_kl.rl.fraction import draw_share
from tests.support.commands import assert_same_metrics, assert_same_weights, execute
from tests.support.models import load, make_rollouts, read_jsonl, write_jsonl
from tests.support.oracle import Oracle
from tests.support.ranks import on_ranks

METHOD = {"steps": 3, "batch_size": 16, "optimizer_steps": 2, "lr": 1e-3, "adam_eps": 1e-5, "kl_coef": 0.5}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "legs"),
    [
        ({"kl_horizon": 16}, [(2, {"micro_batch_size": 3}), (2, {"pp": 2, "vpp": 2, "micro_batch_size": 2})]),
        ({"kl_estimator": "full"}, [(1, {"micro_batch_size": 8}), (2, {"tp": 2, "packed": True, "max_tokens": 48})]),
    ],
    ids=["dp, then virtual pp", "one rank, then tp and packed"],
)
def test_against_float64_across_a_resume_in_another_layout(tiny, tmp_path, method, legs):
    model = tiny()
    rows = make_rollouts(16, sampler=load(model))
    method = {**METHOD, **method, "kl_target": 0.01, "ref_model": tiny(drift=0.02)}
    options = {**method, "model": model, "rollouts": write_jsonl(tmp_path / "rollouts.jsonl", rows), "seed": 5}
    for (ranks, layout), steps in zip(legs, (1, 3), strict=True):
        leg = {**options, **layout, "steps": steps, "resume": steps > 1}
        on_ranks(ranks, execute, "train", output=tmp_path / "run", kl_fraction=0.25, **leg)

    def draw(count, **where):
        return draw_share(count, 0.25, seed=5, **where).indices

    oracle = Oracle(model, rows, **method, draw=draw)
    assert_same_metrics(read_jsonl(tmp_path / "run" / "metrics.jsonl"), oracle.run(), estimator=oracle.estimator)
    assert_same_weights(tmp_path / "run", oracle)
