"""What KLRegularizer shows PI control."""

import pytest
import torch

from megatron_kl import KLRegularizer, PIKLController
from tests.support.loops import Loop
from tests.support.models import VOCAB, load, logprobs, make_rollouts
from tests.support.ranks import on_ranks

ROWS = make_rollouts(4)


class _OwnController(PIKLController):
    def observe(self, kl, mask, **keywords):
        super().observe(kl, mask, **keywords)


def _inputs(folder, other):
    loop, inputs = Loop(folder, ROWS), []
    kl = KLRegularizer(loop.model, kl_estimator="k2", kl_target=0.01, ref_checkpoint=other, vocab_size=VOCAB)
    for controller in (kl.controller, _OwnController(0.1, 0.01, group=None)):
        kl.controller = controller
        kl.forward_backward(**loop.arguments())
        inputs.append(kl.step()["kl/controller_input"])
    return inputs


def test_pi_control_gets_the_log_ratios_also_through_a_subclass(tiny):
    folder, other = tiny(), tiny(drift=0.02)
    policy, reference = load(folder), load(other)
    gaps = torch.cat(
        [(logprobs(policy, row) - logprobs(reference, row))[torch.tensor(row["loss_mask"]).bool()] for row in ROWS]
    )
    k3, k2 = (torch.expm1(-gaps) + gaps).mean().item(), gaps.square().mean().item() / 2
    assert k3 != pytest.approx(k2, rel=1e-3)
    assert on_ranks(1, _inputs, folder, other) == [pytest.approx([k3, k3], rel=1e-4)]
