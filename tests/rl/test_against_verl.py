"""Estimators, placements, aggregation, importance weights and trust regions against verl's own functions."""

import pytest
import torch

from megatron_kl import (
    AdaptiveKLController,
    aggregation_weights,
    clipped_policy_loss,
    kl_estimate,
    sequence_kl_mask,
    token_kl_mask,
)
from megatron_kl.rl.advantages import group_advantages
from megatron_kl.rl.aggregation import MODES, weighted_sum
from megatron_kl.rl.policy_loss import ImportanceSampling
from megatron_kl.rl.sequences import Sequences

algos = pytest.importorskip("verl.trainer.ppo.core_algos")
GENERATOR = torch.Generator().manual_seed(0)
LOGPROBS, REF, OLD = -3 * torch.rand(3, 6, 9, generator=GENERATOR)
MASK = torch.arange(9) < torch.tensor([9, 1, 4, 7, 2, 5])[:, None]
REWARDS, GROUPS = torch.rand(6, generator=GENERATOR), torch.tensor([0, 1, 0, 1, 0, 1])


@pytest.mark.parametrize("plus", ["", "+"])
@pytest.mark.parametrize(("theirs", "ours"), [("kl", "k1"), ("mse", "k2"), ("k3", "low_var_kl"), ("abs", "abs")])
def test_estimators(theirs, ours, plus):
    leaf = (3 * LOGPROBS).requires_grad_()
    values = algos.kl_penalty(leaf, REF, theirs + plus), kl_estimate(leaf, REF, ours + plus)
    torch.testing.assert_close(*values)
    torch.testing.assert_close(*(torch.autograd.grad(value.sum(), leaf) for value in values))


@pytest.mark.parametrize("mode", MODES)
def test_aggregation_of_the_loss_over_unequal_micro_batches(mode):
    norm = 16 if mode.endswith("norm") else None
    per_token = kl_estimate(LOGPROBS, REF, "k2")
    counts = {"tokens": MASK.sum().item(), "sequences": 6, "norm_length": norm}
    ours = sum(
        weighted_sum(per_token[rows], aggregation_weights(MASK[rows], mode, **counts))
        for rows in (slice(1), slice(1, 6))
    )
    torch.testing.assert_close(ours, algos.agg_loss(per_token, MASK, mode, loss_scale_factor=norm))


def test_the_reward_placements_and_the_controller():
    from verl import DataProto
    from verl.trainer.ppo.ray_trainer import apply_kl_penalty

    scores = torch.zeros(6, 9).scatter(1, MASK.sum(1, keepdim=True) - 1, REWARDS[:, None])
    tensors = {
        "old_log_probs": LOGPROBS,
        "ref_log_prob": REF,
        "response_mask": MASK.float(),
        "token_level_scores": scores,
    }
    kl, sequences = kl_estimate(LOGPROBS, REF, "k1", mask=MASK), Sequences(MASK)
    target = 1.1 * abs((kl.sum(1) / MASK.sum(1)).mean().item())
    theirs, ours = (
        algos.AdaptiveKLController(0.3, target, 20),
        AdaptiveKLController(0.3, target, 20, unit="sequence_mean"),
    )
    data, metrics = apply_kl_penalty(DataProto.from_dict(tensors), theirs)
    rewards = data.batch["token_level_rewards"]
    ours.observe(kl, MASK)
    assert (ours.step(), ours.value) == pytest.approx((metrics["actor/reward_kl_penalty"], theirs.value), rel=1e-5)

    per_sequence = group_advantages(REWARDS - 0.3 * sequences.sum(kl), GROUPS)
    expected, _ = algos.compute_grpo_outcome_advantage(rewards, MASK.float(), GROUPS.numpy())
    torch.testing.assert_close(sequences.spread(per_sequence) * MASK, expected)
    _, returns = algos.compute_gae_advantage_return(rewards, torch.zeros(6, 9), MASK.float(), 1.0, 1.0)
    torch.testing.assert_close((REWARDS[:, None] - 0.3 * sequences.to_go(kl)) * MASK, returns * MASK)


def test_the_clipped_policy_loss():
    advantages = torch.randn(6, 1, generator=GENERATOR).expand(6, 9)
    expected, *_ = algos.compute_policy_loss(OLD, LOGPROBS, advantages, MASK, 0.2, 0.2, 0.28, clip_ratio_c=1e9)
    torch.testing.assert_close(clipped_policy_loss(LOGPROBS, OLD, advantages, 0.2, 0.28)[MASK].mean(), expected)


@pytest.mark.parametrize("level", ["token", "sequence"])
@pytest.mark.parametrize(("kind", "threshold"), [("truncate", 2.0), ("mask", "0.5_2.0")])
def test_importance_weights(level, kind, threshold):
    from verl.trainer.ppo.rollout_corr_helper import compute_rollout_correction_weights

    log_ratio = 0.4 * (LOGPROBS - OLD)
    expected, _ = compute_rollout_correction_weights(log_ratio, MASK.float(), level, threshold)
    weights, clipped = ImportanceSampling(f"{level}-{kind}", 2.0).weights(log_ratio, MASK, Sequences(MASK))
    torch.testing.assert_close(weights, expected)
    assert 0 < clipped.sum() < MASK.sum()


def _moved():
    """Return enough tokens that every mask keeps some and drops some: logprobs, old logprobs, advantages and a mask."""
    generator = torch.Generator().manual_seed(1)
    old = -3 * torch.rand(64, 16, generator=generator)
    steps = torch.linspace(0.05, 1.2, 64)[:, None] * torch.randn(64, 16, generator=generator)
    mask = torch.arange(16) < torch.randint(1, 17, (64, 1), generator=generator)
    return (old + steps).clamp(max=-0.01).requires_grad_(), old, torch.randn(64, 16, generator=generator), mask


@pytest.mark.parametrize("cap", [1.1, 3.0])
def test_the_dual_clip(cap):
    new, old, advantages, mask = _moved()
    expected, _, _, capped = algos.compute_policy_loss(old, new, advantages, mask, 0.2, 0.2, 0.28, clip_ratio_c=cap)
    ours = clipped_policy_loss(new, old, advantages, 0.2, 0.28, dual_clip=cap)[mask].mean()
    assert capped > 0
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(*(torch.autograd.grad(loss, new) for loss in (ours, expected)))


@pytest.mark.parametrize("estimator", ["k2", "k3"])
@pytest.mark.parametrize("level", ["token", "seq_mean", "seq_sum", "seq_max"])
def test_masks_by_kl(level, estimator):
    from verl.trainer.ppo.rollout_corr_helper import compute_rollout_rejection_mask

    new, old, _, mask = _moved()
    expected, _ = compute_rollout_rejection_mask(new.detach() - old, mask.float(), f"{level}_{estimator}", 0.2)
    if level == "token":
        keep = token_kl_mask(new, old, 0.2, estimator=estimator) & mask
    else:
        keep = sequence_kl_mask(new, old, 0.2, mask=mask, sequences=None, estimator=estimator, reduction=level[4:])
    assert torch.equal(keep, expected.bool())
    assert 0 < keep.sum() < mask.sum()


def test_the_mask_of_dppo():
    from omegaconf import OmegaConf

    new, old, advantages, mask = _moved()
    config = {"clip_ratio": 0.05, "clip_ratio_low": None, "clip_ratio_high": None, "global_batch_info": {}}
    loss, _ = algos.get_policy_loss_fn("dppo_kl")(old, new, advantages, mask, config=OmegaConf.create(config))
    (gradient,) = torch.autograd.grad(loss, new)
    keep = token_kl_mask(new, old, 0.05, estimator="binary", advantages=advantages) & mask
    assert torch.equal(keep, gradient != 0)
    assert 0 < keep.sum() < mask.sum()
