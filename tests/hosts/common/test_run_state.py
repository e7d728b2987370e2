"""Test what the RL hosts share, on the real Megatron. CI can't import Megatron RL or slime, but it runs this."""

import argparse

import pytest
import torch

from megatron_kl.hosts.common.rollout_batch import Phase, RolloutBatch
from megatron_kl.hosts.common.settings import check_for_rl_host, host_term
from megatron_kl.ops.request import Request
from megatron_kl.settings import HostSettings
from tests.hosts import float64_divergence, support
from tests.support.loops import Loop
from tests.support.models import VOCAB, load
from tests.support.ranks import on_ranks

TOKENS = torch.tensor([[5, 9, 3, 7, 1, 8], [2, 2, 6, 4, 9, 1], [7, 3, 3, 8, 5, 6]])
ARGS = argparse.Namespace(grpo_kl_beta=0.5, rl_default_top_p=0, rl_default_top_k=-1, rl_default_temperature=1)


def _dense_kl_on_regrouped_rows(folder, other, **divergence):
    from megatron_kl.hosts.common.run_state import RunState

    loop = Loop(other, [], {"tp": 2, "sequence_parallel": True})
    settings = HostSettings(kl_penalty_step_lag=1, kl_vocab_size=VOCAB, **divergence)
    check_for_rl_host(settings, "Megatron RL")
    state = RunState(loop.model, settings, host_coef=0.5, placement="loss")
    batch = RolloutBatch()
    state.take_over_head()
    with state.reference_pass(batch):
        pass
    state.finish()
    loop.load(folder)

    def score(tokens):
        stand_in = loop.model[0](tokens, torch.arange(6).expand_as(tokens), None)[:, :-1]
        return state.score_slice(batch, stand_in, Request(labels=tokens[:, 1:], temperature=0.7), tokens=tokens)

    with state.deferred.holding_back(row_numbers=True):
        with state.reference_pass(batch), torch.no_grad():
            for tokens in TOKENS.split(2):
                score(tokens)
        tokens = TOKENS[[2, 0]]
        with batch.running(Phase.TRAINING):
            scores = score(tokens)

    p, q = ((load(each)(tokens).logits[:, :-1] / 0.7).log_softmax(-1) for each in (folder, other))
    logprobs = p.gather(2, tokens[:, 1:, None])[..., 0]
    name = settings.kl_estimator
    kl = (p.exp() * (p - q)).sum(-1) if name == "full" else float64_divergence.divergence(name, p, q)
    wanted = -logprobs + 0.5 * kl
    torch.testing.assert_close((0.5 * scores.kl - scores.logprobs).double(), wanted, rtol=0, atol=2e-5)
    assert state.finish() == {"kl/coef": 0.5, "kl/ref_step": 0}


def _dense_divergences(folder, other):
    with support.no_warning_of_ours():
        _dense_kl_on_regrouped_rows(folder, other, kl_estimator="full")
        _dense_kl_on_regrouped_rows(folder, other, kl_estimator="forward")
        _dense_kl_on_regrouped_rows(folder, other, kl_estimator="jsd", kl_jsd_beta=float64_divergence.BETA)


def test_the_dense_divergences_of_a_host_that_slices_its_logits_and_regroups_its_rows(tiny):
    on_ranks(2, _dense_divergences, tiny(), tiny(drift=0.05))


def _gradient_of_megatron_rls_loss(folder, settings):
    """Two tokens have probabilities 0.8 and 0.2, and are sampled by 0.6 and 0.4. The reference is uniform."""
    from megatron_kl.hosts.megatron_rl import MegatronRLHooks

    def without_advantages(**_):
        return torch.zeros(1, 2), None

    logits = torch.tensor([[0.8, 0.2]]).log().requires_grad_()
    sampler = torch.tensor([[0.6, 0.4]])
    loss, _ = MegatronRLHooks(ARGS, Loop(folder, []).model, settings).calculate_grpo_loss(
        without_advantages,
        current_logprobs=logits.log_softmax(1),
        old_logprobs=sampler.log(),
        ref_logprobs=torch.full((1, 2), 0.5).log(),
        inference_logprobs=None,
        seq_starts=None,
        seq_lengths=None,
    )
    return torch.autograd.grad((sampler * loss).sum(), logits)[0][0, 0].item()


def test_by_default_megatron_rls_loss_has_the_true_kls_gradient(tiny):
    logits = torch.tensor([0.8, 0.2], dtype=torch.float64).log().requires_grad_()
    (true,) = torch.autograd.grad(0.5 * (logits.softmax(0) * (2 * logits.softmax(0)).log()).sum(), logits)
    by_default = HostSettings(kl_estimator="k3+")
    assert on_ranks(1, _gradient_of_megatron_rls_loss, tiny(), by_default) == [pytest.approx(true[0].item())]
    without_ratio = HostSettings(kl_estimator="k3+", kl_off_policy_ratio=False)
    (without,) = on_ranks(1, _gradient_of_megatron_rls_loss, tiny(), without_ratio)
    assert without > 1.5 * true[0]


def test_every_host_gets_the_same_warnings_and_refusals():
    with pytest.warns(UserWarning, match="k1 in the loss has an expected gradient of 0"):
        host_term(HostSettings(kl_estimator="kl"), placement="loss")
    with pytest.warns(UserWarning, match=r"k3\+ in the reward"):
        host_term(HostSettings(kl_estimator="k3+"), placement="reward")
    assert host_term(HostSettings(), placement="loss") is None
    with pytest.raises(ValueError, match="set kl_estimator"):
        check_for_rl_host(HostSettings(kl_off_policy_ratio=True), "verl")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kl_fraction": 0.0}, "kl_fraction must be a number above 0"),
        ({"kl_estimator": "k3", "kl_jsd_beta": 0.1}, "kl_jsd_beta only applies with kl_estimator jsd"),
        ({"kl_jsd_beta": 0.1}, "kl_jsd_beta only applies with kl_estimator jsd"),
        ({"kl_rest": "truncate"}, "kl_rest applies to a top-k reference"),
    ],
)
def test_a_divergence_or_its_option_is_refused_where_it_cannot_act(settings, message):
    with pytest.raises(ValueError, match=message):
        check_for_rl_host(HostSettings(**settings), "verl")
