"""A mask of None, and temperatures that fp32 can't divide by."""

import pytest
import torch

from megatron_kl import KLRegularizer, kl_penalized_advantages, score_hidden, score_logits


def test_advantages_without_a_mask_score_every_token():
    kl = torch.tensor([[1.0, 2.0, 6.0]])
    assert kl_penalized_advantages(torch.ones(1, 1), kl, None, 0.5).tolist() == [[2.0, 1.5, -0.5]]
    with pytest.raises(ValueError, match="kl must be a tensor"):
        kl_penalized_advantages(kl, None, None, 0.5)


@pytest.mark.parametrize("temperature", [1e-50, 1e50, float("nan"), "0.7", torch.tensor([1e-30, 1.0])], ids=str)
def test_a_temperature_out_of_range_is_refused_by_name(temperature):
    values, labels = torch.ones(2, 2), torch.zeros(2).long()
    for call in (
        lambda: score_logits(values, labels, temperature=temperature),
        lambda: score_hidden(values, values, labels, temperature=temperature),
        lambda: KLRegularizer(None, temperature=temperature),
    ):
        with pytest.raises(ValueError, match=r"temperature.*from 1e-18 to 1e18"):
            call()


@pytest.mark.parametrize(("temperature", "expected"), [(1e-18, 0.0), (1e18, -0.693147)])
def test_the_extreme_temperatures_give_the_limits(temperature, expected):
    logits = torch.tensor([[1.0, -30.0]], requires_grad=True)
    scores = score_logits(logits, torch.tensor([0]), temperature=temperature, entropy=True)
    (scores.logprobs + scores.entropy).sum().backward()
    assert (scores.logprobs.item(), -scores.entropy.item()) == pytest.approx((expected, expected), abs=1e-6)
    assert logits.grad.isfinite().all()
