"""KLRegularizer in a user's loop on the strict device, against the float64 trainer."""

import pytest
import torch

from megatron_kl import KLRegularizer, clipped_policy_loss
from megatron_kl.rl.advantages import group_advantages
from tests.support.loops import Loop
from tests.support.models import VOCAB, make_rollouts
from tests.support.oracle import Oracle
from tests.support.strict_device import on_strict_ranks

ROWS = make_rollouts(4)
STEPS = 3
# With the usual epsilon, Adam turns the rounding error of a gradient near 0 into a full step.
ADAM = {"adam_eps": 1e-4, "weight_decay": 0}
BASE = {"kl_coef": 0.5, "kl_target": 0.05, "kl_horizon": 8, "vocab_size": VOCAB}
# Each has two ranks: (layout, the optimizer's options, settings).
CASES = {
    "a lagged reference, split over DP": ({}, {"overlap": True}, {"kl_penalty_step_lag": 1}),
    "an EMA, split over DP": ({}, {}, {"kl_ref_ema_decay": 0.6, "kl_placement": "reward", "kl_backend": "torch"}),
    "the exact KL over PP": (
        {"pp": 2},
        {},
        {"kl_estimator": "full", "kl_ref_reset_interval": 2, "kl_backend": "torch"},
    ),
}


def _step(loop, kl):
    rewards = torch.tensor([row["reward"] for row in ROWS], device="cuda")
    everyones = group_advantages(rewards, torch.zeros_like(rewards, dtype=torch.long))
    advantages = iter(everyones[[ROWS.index(row) for row in loop.rows]].split(2))

    def loss_func(*_):
        micro = kl.current
        gains = micro.penalize_advantages(micro.sequences.spread(next(advantages)))
        return *micro.aggregate(clipped_policy_loss(micro.logprobs, micro.old_logprobs, gains)), {}

    kl.forward_backward(**loop.arguments(loss_func))
    norm = loop.optimizer.step()
    return {**kl.step(), "grad_norm": norm}


def _run(folder, expected):
    from megatron.core import parallel_state

    for name, (layout, options, settings) in CASES.items():
        loop = Loop(folder, ROWS, {**layout, "dtype": "fp32"}, adam=ADAM, **options)
        kl = KLRegularizer(loop.model, **BASE, **settings)
        for wanted in expected[name]:
            got = _step(loop, kl)
            assert {key: got[key] for key in wanted} == pytest.approx(wanted, rel=2e-4, abs=1e-6), name
        parallel_state.destroy_model_parallel()


def test_rolling_references_in_a_job_whose_back_end_has_no_name(tiny):
    folder = tiny(num_hidden_layers=2)
    expected = {}
    for name, (_, _, settings) in CASES.items():
        steps = Oracle(folder, ROWS, steps=STEPS, batch_size=len(ROWS), lr=1e-3, **ADAM, **BASE, **settings).run()
        expected[name] = [{key: step[key] for key in ("kl/mean", "kl/coef", "grad_norm")} for step in steps]
        assert max(abs(step["kl/mean"]) for step in steps) > 1e-3
    on_strict_ranks(2, _run, folder, expected, world_backend="undefined")
