"""Noise doesn't count as divergence: the reference's pass gets the training pass's random draws."""

import contextlib
import functools
import os
import random

import numpy as np
import pytest
import torch

from megatron_kl import KLRegularizer
from tests.support.loops import Loop, lm_loss, zero_loss
from tests.support.models import VOCAB, make_rollouts
from tests.support.ranks import on_ranks

ROWS = make_rollouts(8)
DROPOUT = {"hidden_dropout": 0.1, "attention_dropout": 0.1}
GLOBAL_GENERATOR = np.random.default_rng(0)


class Noisy(torch.nn.Module):
    """Scales a layer's output by what `draw(self)` gives."""

    def __init__(self, draw, **attributes):
        super().__init__()
        self.draw = draw
        vars(self).update(attributes)

    def forward(self, hidden):
        return hidden * (1 + self.draw(self) * torch.linspace(-1, 1, hidden.shape[-1])) if self.training else hidden


def _adding(draw, **attributes):
    def edit(model):
        model.noise = Noisy(draw, **attributes)
        model.decoder.register_forward_hook(lambda _, __, output: model.noise(output))

    return {"edit": edit}


def _closed_over():
    generator = torch.Generator().manual_seed(0)
    return _adding(lambda _: torch.rand(1, generator=generator))


def _random_tokens_and_mask(batch):
    kept = torch.rand(batch["labels"].shape) < 0.7
    return {"input_ids": (batch["input_ids"] + random.randrange(9)) % VOCAB, "loss_mask": kept}


def _sources():
    """The model's settings, and what the forward step does to its batch."""
    return {
        "dropout": (DROPOUT, None),
        "recomputed dropout": ({**DROPOUT, "recompute_granularity": "selective"}, None),
        "jitter": ({"moe_input_jitter_eps": 0.3}, None),
        "sinkhorn": ({"moe_router_load_balancing_type": "sinkhorn"}, None),
        "a rate under any name": (_adding(lambda self: self.p * torch.rand(1), p=0.5), None),
        "numpy": (_adding(lambda _: np.random.rand()), None),
        "a module's generator": (_adding(lambda self: self.own[0].random(), own=[random.Random(0)]), None),
        "a global generator": (_adding(lambda _: GLOBAL_GENERATOR.random()), None),
        "a closure's generator": (_closed_over(), None),
        "the forward step": (DROPOUT, _random_tokens_and_mask),
    }


def _two_epochs(loop, kl, *, change=None):
    """Returns the metrics, and the logprobs of each training pass's first micro-batch."""
    seen = []

    def loss_func(mask, output):
        micro = kl.current
        torch.testing.assert_close(micro.old_logprobs, micro.logprobs, rtol=0, atol=1e-5)
        torch.rand(1)  # a loss's own draws don't shift the next micro-batch's
        seen.append(micro.logprobs.detach().sum().item())
        return zero_loss(mask, micro.penalize_advantages(output))

    minibatches = kl.prepare(**{**loop.arguments(loss_func, change=change), "num_microbatches": [2, 2]})
    for index in (1, 0, 0, 1):
        loop.optimizer.zero_grad()
        kl.train(minibatches[index])
        assert max(grad.abs().max() for grad in loop.grads()) < 1e-5
    return kl.step(), seen


def _assert_no_divergence(loop, name, *, change=None, **settings):
    kl = KLRegularizer(loop.model, kl_coef=1.0, kl_target=0.01, vocab_size=VOCAB, **settings)
    (first, before), (second, after) = (_two_epochs(loop, kl, change=change) for _ in range(2))
    for metrics in (first, second):
        assert abs(metrics["kl/mean"]) < 1e-7, (name, settings)
        assert abs(metrics["kl/controller_input"] or 0) < 1e-7, (name, settings)
    if loop.chunks.last is not None and name != "sinkhorn":
        assert before != after, f"{name}: the next batch got the same noise"


def _each_source(folder):
    for name, (config, change) in _sources().items():
        _assert_no_divergence(Loop(folder, ROWS, **config), name, change=change)


def test_equal_weights_give_0_for_any_source_of_noise_and_in_a_second_epoch(tiny):
    on_ranks(1, _each_source, tiny("qwen3_moe", num_hidden_layers=2))


def _each_reference(folder, layout):
    from megatron_kl.app.model.build import build_model

    loop = Loop(folder, ROWS, layout, **DROPOUT)
    without_dropout = [chunk.eval() for chunk in build_model(folder, loop.layout)]
    for settings in [
        {"ref_checkpoint": folder, "kl_estimator": "k3+"},
        {"ref_model": without_dropout},
        {"ref_context": contextlib.nullcontext, "kl_placement": "advantage"},
    ]:
        _assert_no_divergence(loop, "dropout", **settings)


@pytest.mark.parametrize("layout", [{"tp": 2, "sequence_parallel": True}, {"pp": 2, "vpp": 2}], ids=str)
def test_so_do_the_other_references_in_parallel_layouts(tiny, layout):
    on_ranks(2, _each_reference, tiny(), layout)


def _gradient_under_dropout(folder, other):
    """Against Megatron's own logits, from two runs with one seed."""
    from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed

    loop, ref_logits = Loop(folder, ROWS, **DROPOUT), []
    tokens = sum(sum(row["loss_mask"]) for row in ROWS)

    def keep(_, logits):
        ref_logits.append(logits.detach())
        return logits.sum(), {}

    def divergence(mask, logits):
        p, q = (each[..., :VOCAB].double().log_softmax(-1) for each in (logits, ref_logits.pop(0)))
        share = ((p.exp() * (p - q)).sum(-1) * mask).sum() / tokens
        return 4 * share, {"kl": share.item()}

    for weights, loss_func in [(other, keep), (folder, divergence)]:
        loop.load(weights)
        model_parallel_cuda_manual_seed(1)
        reports = loop.stock(**loop.arguments(loss_func, change=lambda _: {"labels": None}))
    expected = loop.grads()

    kl = KLRegularizer(loop.model, kl_coef=1.0, ref_checkpoint=other, vocab_size=VOCAB)
    for _ in range(2):  # the first time, nothing tells `prepare` that the model will train with dropout
        model_parallel_cuda_manual_seed(1)
        loop.model[0].eval()  # as after sampling
        (minibatch,) = kl.prepare(**loop.arguments())
        loop.model[0].train()
        kl.train(minibatch)
        torch.testing.assert_close(loop.grads(), expected, rtol=1e-3, atol=1e-6)
        loop.model[0].eval()
        with pytest.raises(ValueError, match="Keep one mode"):
            kl.train(minibatch)
        assert kl.step()["kl/mean"] == pytest.approx(sum(report["kl"] for report in reports), rel=1e-4)


def test_the_gradient_under_dropout_is_that_of_the_kl_with_shared_masks(tiny):
    on_ranks(1, _gradient_under_dropout, *(tiny(drift=drift, num_hidden_layers=2) for drift in (0.0, 0.05)))


@contextlib.contextmanager
def _adapter_off(loop):
    loop.chunks.models[0].noise.eval()
    yield
    loop.chunks.models[0].noise.train()


def _noise_that_cannot_be_shared(folder):
    loop = Loop(folder, ROWS, {"pp": 2}, **_adding(lambda _: os.urandom(1)[0] / 256))
    for settings in ({}, {"kl_estimator": "full"}, {"kl_placement": "advantage"}):
        with pytest.raises(ValueError, match="noise that can't be repeated"):
            _first_pass(loop, **settings)

    adapter = _adding(lambda _: torch.rand(1))
    loop = Loop(folder, ROWS, {"pp": 2}, **adapter)
    means = [_first_pass(loop, ref_context=functools.partial(_adapter_off, loop)) for _ in range(2)]
    assert means[0] != means[1]  # noise that only the policy has is drawn afresh
    _draws_that_the_reference_ignores(loop)
    loop = Loop(folder, ROWS, {"pp": 2}, **adapter, **DROPOUT)
    with pytest.raises(ValueError, match="different amounts of random numbers"):
        _first_pass(loop, ref_context=functools.partial(_adapter_off, loop))


def _draws_that_the_reference_ignores(loop):
    """Transformer Engine's attention moves the generator on without any dropout. That is no noise."""

    def draw(*_):
        torch.rand(1)

    loop.chunks.models[0].decoder.register_forward_pre_hook(draw)
    kl = KLRegularizer(loop.model, kl_coef=1e-12, ref_context=functools.partial(_adapter_off, loop))
    kl.forward_backward(**loop.arguments())
    kl.step()
    results = []
    for schedule in (kl.forward_backward, loop.stock):
        torch.manual_seed(0)
        results.append((schedule(**loop.arguments(lm_loss)), torch.rand(1)))
    torch.testing.assert_close(*results)


def _first_pass(loop, **settings):
    kl = KLRegularizer(loop.model, **settings)
    kl.forward_backward(**loop.arguments(lambda mask, output: zero_loss(mask, kl.current.penalize_advantages(output))))
    return kl.step()["kl/mean"]


def test_noise_that_cannot_be_shared_is_refused_on_every_rank(tiny):
    on_ranks(2, _noise_that_cannot_be_shared, tiny(num_hidden_layers=2))
