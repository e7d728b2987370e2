"""The controller counts each token once, on the starting weights."""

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
        with pytest.raises(ValueError, match=r"some ranks call step\(\) while others train minibatch 2"):
            kl.train(minibatches[2]) if dist.get_rank() else kl.step()

        expected = _divergences(load(start), reference, ROWS, estimator).mean().item()
        assert kl.step()["kl/mean"] == pytest.approx(expected, rel=1e-4)
        assert kl.controller.value == pytest.approx(0.5 * (1 + 0.2 * len(ROWS) / 100))  # the 2019 rule counts sequences
        with pytest.raises(RuntimeError, match="until step"):
            kl.train(minibatches[0])


def test_minibatches_train_in_any_order_and_any_number_of_times(tiny):
    on_ranks(2, _epochs, *(tiny(drift=drift, num_hidden_layers=2) for drift in (0.0, 0.02, 0.06)))
