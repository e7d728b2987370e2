"""The controller counts each token once, on the starting weights and without dropout."""

import pytest
import torch
import torch.distributed as dist

from megatron_kl import KLRegularizer
from tests.support.loops import Loop, zero_loss
from tests.support.models import VOCAB, distributions, load, make_rollouts
from tests.support.ranks import on_ranks

ROWS = make_rollouts(12)


def _divergences(policy, reference, rows, estimator):
    """At each scored token. k2 has the gradient of k3+."""
    values = []
    for row in rows:
        p, q = distributions(policy, row), distributions(reference, row).detach()
        sampled = (p - q).gather(1, torch.tensor(row["response_ids"])[:, None])[:, 0]
        value = (p.exp() * (p - q)).sum(-1) if estimator == "full" else sampled.square() / 2
        values.append(value[torch.tensor(row["loss_mask"]).bool()])
    return torch.cat(values)


def _epochs(start, moved, other):
    loop, reference = Loop(start, ROWS), load(other)
    for estimator, fused, order in [("k2", True, [2, 0, 1, 1, 2]), ("full", True, [0, 1, 0]), ("full", False, [1, 1])]:
        settings = {"kl_estimator": estimator, "kl_fused_head": fused, "kl_off_policy_ratio": False}
        rule = {"kl_coef": 0.5, "kl_target": 1e-6, "kl_horizon": 100}
        loop.load(start)
        kl = KLRegularizer(loop.model, vocab_size=VOCAB, ref_checkpoint=other, **settings, **rule)
        anchors = {}

        def loss_func(mask, output, kl=kl, anchors=anchors):
            anchor = anchors.setdefault(str(kl.current.labels), kl.current.old_logprobs)
            assert torch.equal(anchor, kl.current.old_logprobs)
            return zero_loss(mask, output)

        minibatches = kl.prepare(**{**loop.arguments(loss_func), "num_microbatches": [1, 1, 1]})
        for index in order:
            loop.optimizer.zero_grad()
            kl.train(minibatches[index])
            loop.load(moved)  # as an optimizer would
        policy = load(moved)
        (0.5 * _divergences(policy, reference, ROWS[4 * index : 4 * index + 4], estimator).mean()).backward()
        loop.check_grads(policy)
        with pytest.raises(ValueError, match="some ranks train minibatch 0 and some 1"):
            kl.train(minibatches[dist.get_rank()])

        expected = _divergences(load(start), reference, ROWS, estimator).mean().item()
        assert kl.step()["kl/mean"] == pytest.approx(expected, rel=1e-4)
        assert kl.controller.value == pytest.approx(0.5 * (1 + 0.2 * len(ROWS) / 100))  # the 2019 rule counts sequences
        with pytest.raises(RuntimeError, match="until step"):
            kl.train(minibatches[0])


def test_minibatches_train_in_any_order_and_any_number_of_times(tiny):
    on_ranks(2, _epochs, *(tiny(drift=drift, num_hidden_layers=2) for drift in (0.0, 0.02, 0.06)))


def _drop_on_the_first_stage(model):
    if model.pre_process:
        model.embedding.embedding_dropout.p = 0.3


def _means(loop, other):
    means = []
    for settings in [
        {},
        {"ref_checkpoint": other, "kl_estimator": "k2"},
        {"ref_checkpoint": other, "kl_estimator": "full"},
        {"ref_checkpoint": other, "kl_placement": "reward"},
    ]:
        kl = KLRegularizer(loop.model, vocab_size=VOCAB, kl_target=0.01, **settings)

        def loss_func(mask, output, kl=kl):
            assert kl.settings.kl_placement != "loss" or torch.equal(kl.current.old_logprobs, kl.current.logprobs)
            return zero_loss(mask, kl.current.penalize_advantages(output))

        loop.model[0].eval()  # as after sampling
        (minibatch,) = kl.prepare(**loop.arguments(loss_func))
        loop.model[0].train()
        kl.train(minibatch)
        means += [kl.step()["kl/mean"], kl.controller.value]
    return means


def _noise(folder, other):
    layout, rows = {"pp": 2}, ROWS[:2]
    calm = _means(Loop(folder, rows, layout), other)
    assert calm[0] == 0
    for noise in ({"hidden_dropout": 0.1}, {"edit": _drop_on_the_first_stage}, {"moe_input_jitter_eps": 0.3}):
        assert _means(Loop(folder, rows, layout, **noise), other) == pytest.approx(calm, rel=1e-5), noise


def test_dropout_and_router_jitter_do_not_reach_the_controller(tiny):
    on_ranks(2, _noise, *(tiny("qwen3_moe", drift=drift, num_hidden_layers=2) for drift in (0.0, 0.02)))
