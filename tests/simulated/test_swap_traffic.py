"""How many bytes a frozen reference's swap moves between the host and the strict device."""

import torch

from megatron_kl import KLRegularizer
from tests.support.loops import Loop, lm_loss
from tests.support.models import VOCAB, make_rollouts
from tests.support.strict_device import counting, on_strict_ranks


def _traffic(folder):
    loop = Loop(folder, make_rollouts(4), {"dtype": "bf16"})
    parameters = list(loop.chunks.models[0].parameters())
    kl = KLRegularizer(loop.model, vocab_size=VOCAB, kl_estimator="k3+")
    kl.forward_backward(**loop.arguments(lm_loss))
    loop.optimizer.step()
    kl.step()
    moved = {}
    for has_gradients in (False, True):
        arguments = loop.arguments(lm_loss)
        for parameter in parameters:
            parameter.main_grad.fill_(has_gradients)
        before = [parameter.detach().clone() for parameter in parameters]
        with counting() as counts:
            (minibatch,) = kl.prepare(**arguments)
        assert all(torch.equal(now, then) for now, then in zip(parameters, before, strict=True))
        assert all((parameter.main_grad == has_gradients).all() for parameter in parameters)
        loop.optimizer.zero_grad()
        kl.train(minibatch)
        assert kl.step()["kl/mean"] > 0
        in_swap = [counts.of(kind, inside="snapshots").size for kind in ("upload", "download")]
        moved[has_gradients] = sum(in_swap) / sum(parameter.nbytes for parameter in parameters)
    return moved


def test_the_policy_waits_in_zeroed_gradient_buffers_and_otherwise_on_the_host(tiny):
    (moved,) = on_strict_ranks(1, _traffic, tiny(num_hidden_layers=2))
    assert {key: round(sizes, 2) for key, sizes in moved.items()} == {False: 1, True: 3}
