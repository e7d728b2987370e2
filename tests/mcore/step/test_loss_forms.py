"""Under calculate_per_token_loss: auxiliary losses with `(loss, report)`, and masks that hold weights."""

import warnings

import pytest
import torch

from megatron_kl import KLRegularizer
from tests.support.loops import Loop, lm_loss, zero_loss
from tests.support.models import VOCAB, make_rollouts
from tests.support.ranks import on_ranks

ROWS = make_rollouts()
TOKENS = sum(sum(row["loss_mask"]) for row in ROWS)


def _auxiliary_loss(folder):
    balanced = {"moe_router_load_balancing_type": "aux_loss", "moe_aux_loss_coeff": 0.1}
    loop = Loop(folder, ROWS, calculate_per_token_loss=True, **balanced)
    loop.stock(**loop.arguments(lm_loss))
    expected = loop.grads()

    def same_loss(mask, output):
        return (output * mask).sum() * len(loop.examples()) / TOKENS, {}  # the schedule divides by the micro-batches

    for coef in (0, 0.1):  # the reference is the policy, so the KL has no gradient
        KLRegularizer(loop.model, kl_coef=coef).forward_backward(**loop.arguments(same_loss))
        torch.testing.assert_close(loop.grads(), expected, rtol=1e-4, atol=2e-6)
    loop.chunks.config.finalize_model_grads_func = None
    with pytest.raises(ValueError, match="auxiliary loss has to be divided"):
        KLRegularizer(loop.model).forward_backward(**loop.arguments(same_loss))


def _weighted_mask(folder, other):
    def gradients(rows, loss_func):
        loop = Loop(folder, rows, calculate_per_token_loss=True)
        KLRegularizer(loop.model, vocab_size=VOCAB, ref_checkpoint=other).forward_backward(**loop.arguments(loss_func))
        return loop.grads()

    weighted = [
        {**row, "loss_mask": [flag * (2 if i % 2 else 0.25) for i, flag in enumerate(row["loss_mask"])]} for row in ROWS
    ]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        expected = gradients(ROWS, zero_loss)
        assert not [each for each in caught if "loss_mask" in str(each.message)]
        with pytest.raises(ValueError, match=r"holds weights.*return \(loss_mask != 0\)\.sum\(\)"):
            gradients(weighted, zero_loss)
        torch.testing.assert_close(gradients(weighted, lambda mask, output: zero_loss(mask != 0, output)), expected)
    assert len([each for each in caught if "loss_mask holds weights" in str(each.message)]) == 1


def _both(folder, other):
    _auxiliary_loss(folder)
    _weighted_mask(folder, other)


def test_an_auxiliary_loss_keeps_its_size_and_a_weighted_mask_gets_a_notice_and_advice(tiny):
    on_ranks(2, _both, *(tiny("qwen3_moe", drift=drift, num_hidden_layers=2) for drift in (0.0, 0.02)))
