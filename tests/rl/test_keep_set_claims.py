"""What docs/keep-sets.md says of keep sets, on a policy small enough to enumerate all 64 of its sequences."""

import itertools

import pytest
import torch

from megatron_kl import clipped_policy_loss, kl_estimate, score_logits
from megatron_kl.rl.sequences import Sequences

TOKENS = torch.tensor(list(itertools.product(range(4), repeat=3)))
PREFIXES = torch.stack([TOKENS[:, 0] * 0, 1 + TOKENS[:, 0], 5 + 4 * TOKENS[:, 0] + TOKENS[:, 1]], 1)


class TopP:
    """A policy that samples with top-p 0.7. Its sets are held fixed, as a replay holds them."""

    def __init__(self):
        generator = torch.Generator().manual_seed(0)
        self.logits, ref_logits = torch.randn(2, 21, 4, dtype=torch.float64, generator=generator)
        best, order = self.logits.softmax(-1).sort(descending=True)
        kept = torch.zeros(21, 4, dtype=torch.bool).scatter(1, order, best.cumsum(-1) - best < 0.7)
        assert set(kept.sum(-1).tolist()) == {1, 2, 3}
        possible = kept[PREFIXES, TOKENS].all(1)
        self.tokens, prefixes = TOKENS[possible], PREFIXES[possible]
        self.kept = kept[prefixes]
        self.p, self.q = (x.log_softmax(-1)[prefixes] for x in (self.logits.requires_grad_(), ref_logits))
        self.p_set, self.q_set = (
            x - x.masked_fill(~self.kept, -torch.inf).logsumexp(-1, True) for x in (self.p, self.q)
        )
        self.probability = self.at_tokens(self.p_set).sum(1, keepdim=True).exp()
        self.drawn = self.probability.detach()
        assert self.drawn.sum().item() == pytest.approx(1, abs=1e-12)
        self.rewards = torch.randn(len(self.tokens), 1, dtype=torch.float64, generator=generator)

    def at_tokens(self, logprobs):
        return logprobs.gather(-1, self.tokens[..., None])[..., 0]

    def kl_on_the_sets(self):
        return (self.kept * self.p_set.exp() * (self.p_set - self.q_set)).sum(-1)

    def gap(self, trained, wanted):
        """Between the gradients of two sums over all sequences."""
        return torch.autograd.grad((trained.sum() - wanted.sum()), self.logits, retain_graph=True)[0].abs().max()


@pytest.fixture
def policy():
    return TopP()


def test_the_ops_give_the_logprobs_that_these_claims_are_about(policy):
    offsets = torch.nn.functional.pad(policy.kept.sum(-1).flatten().cumsum(0), (1, 0))
    sets = {"keep_ids": policy.kept.nonzero()[:, -1], "keep_offsets": offsets}
    ref = score_logits(policy.q.float(), policy.tokens, **sets).logprobs
    kl = score_logits(policy.p.float(), policy.tokens, ref_logprobs=ref, estimator="k3+", **sets).kl
    assert policy.gap(policy.drawn * kl, policy.drawn * policy.kl_on_the_sets()) < 1e-6


def test_only_the_ratio_over_the_sets_gives_the_gradient_of_the_expected_reward(policy):
    def gap(logprobs):
        loss = clipped_policy_loss(logprobs, logprobs.detach(), policy.rewards)
        return policy.gap(policy.drawn * loss, -policy.probability * policy.rewards)

    assert gap(policy.at_tokens(policy.p_set)) < 1e-12
    assert gap(policy.at_tokens(policy.p)) > 1e-2


def test_a_sampled_kl_over_the_sets_is_unbiased_in_value_and_gradient(policy):
    logprobs, ref = policy.at_tokens(policy.p_set), policy.at_tokens(policy.q_set)
    wanted = policy.drawn * policy.kl_on_the_sets()
    in_loss = policy.drawn * kl_estimate(logprobs, ref, "k3+")
    assert (in_loss.sum() - wanted.sum()).abs() < 1e-12
    assert policy.gap(in_loss, wanted) < 1e-12
    in_reward = policy.drawn * Sequences(policy.tokens).to_go(kl_estimate(logprobs, ref, "k1").detach()) * logprobs
    assert policy.gap(in_reward, policy.probability * (logprobs - ref)) < 1e-12


def test_a_sampled_kl_over_the_whole_vocabulary_is_biased(policy):
    trained = policy.drawn * kl_estimate(policy.at_tokens(policy.p), policy.at_tokens(policy.q), "k3+")
    for kl in ((policy.p.exp() * (policy.p - policy.q)).sum(-1), policy.kl_on_the_sets()):
        assert (trained.sum() - (policy.drawn * kl).sum()).abs() > 1e-2
        assert policy.gap(trained, policy.drawn * kl) > 1e-2


def test_ref_logprobs_over_the_whole_vocabulary_keep_the_gradient_in_the_loss_but_not_the_value(policy):
    logprobs, ref = policy.at_tokens(policy.p_set), policy.at_tokens(policy.q)
    wanted = policy.drawn * policy.kl_on_the_sets()
    in_loss = policy.drawn * kl_estimate(logprobs, ref, "k3+")
    assert policy.gap(in_loss, wanted) < 1e-12
    assert in_loss.sum() > wanted.sum() + 1e-2
    in_reward = policy.drawn * Sequences(policy.tokens).to_go(kl_estimate(logprobs, ref, "k1").detach()) * logprobs
    assert policy.gap(in_reward, policy.probability * (logprobs - policy.at_tokens(policy.q_set))) > 1e-2
