"""A loss that is declared is taken inside the head, gives the same gradients, and is held to its declaration."""

import math

import pytest
import torch

from megatron_kl import KLRegularizer
from megatron_kl._support import patched
from tests.support.loops import Loop, lm_loss, zero_loss
from tests.support.models import VOCAB, make_rollouts
from tests.support.ranks import on_ranks


def _step(loop, loss_func, **settings):
    """Return the gradients, the metrics, and how often the head took the loss."""
    from megatron_kl.mcore.head import declared_loss

    calls = []
    original = declared_loss.score_with_loss
    kl = KLRegularizer(loop.model, **{"kl_coef": 0.7, "vocab_size": VOCAB, **settings})
    with patched(declared_loss, score_with_loss=lambda *args, **kwargs: calls.append(1) or original(*args, **kwargs)):
        kl.forward_backward(**loop.arguments(loss_func))
    return torch.cat([grad.flatten() for grad in loop.grads()]), kl.step(), len(calls)


def _same(folder, reference, layout, options):
    loop = Loop(folder, make_rollouts(8), layout, **options)
    loop.chunks.config.grad_scale_func = lambda loss: loss * torch.tensor([64.0])
    cases = [
        ("cross-entropy", lm_loss, {"kl_estimator": "full"}),
        ("cross-entropy", lm_loss, {"kl_estimator": "k3+", "kl_fraction": 0.5, "entropy": True}),
        ("zero", lambda mask, output: lm_loss(mask, 0 * output), {"kl_estimator": "jsd"}),
    ]
    for plain_loss, loss_func, settings in cases:
        expected, metrics, calls = _step(loop, loss_func, ref_checkpoint=reference, **settings)
        assert calls == 0
        got, got_metrics, calls = _step(loop, loss_func, ref_checkpoint=reference, plain_loss=plain_loss, **settings)
        assert calls == (0 if loop.chunks.last is None else len(loop.examples()))
        assert (got - expected).norm() < 1e-5 * expected.norm()
        for name in ("kl/mean", "kl/loss"):
            assert got_metrics[name] == pytest.approx(metrics[name], rel=1e-5)


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ({"tp": 2, "sequence_parallel": True}, {}),
        ({"cp": 2, "packed": True}, {"calculate_per_token_loss": True}),
        ({"dp": 2}, {"overlap": True}),
        ({"pp": 2}, {}),
    ],
    ids=str,
)
def test_a_plain_loss_gives_the_gradients_of_an_undeclared_one(tiny, layout, options):
    ranks = math.prod(layout.get(name, 1) for name in ("tp", "pp", "cp", "dp"))
    folder, reference = (tiny(tie_word_embeddings=True, drift=drift) for drift in (0, 0.02))
    on_ranks(ranks, _same, folder, reference, {name: size for name, size in layout.items() if name != "dp"}, options)


def _other_losses(folder):
    loop = Loop(folder, make_rollouts(2))
    wrong = [
        ("cross-entropy", lambda mask, output: lm_loss(mask, 1.01 * output)),
        ("cross-entropy", lambda mask, output: lm_loss(mask, output.square())),
        ("cross-entropy", zero_loss),
        ("zero", lm_loss),
        ("cross-entropy", lambda mask, output: lm_loss(mask, output * torch.where(mask.cumsum(1) == 1, torch.nan, 1))),
        ("cross-entropy", lambda mask, output: (torch.zeros(()), {})),
    ]
    for plain_loss, loss_func in wrong:
        with pytest.raises(RuntimeError, match="isn't that of the loss which was declared"):
            _step(loop, loss_func, plain_loss=plain_loss, kl_coef=0)
    with pytest.raises(ValueError, match="needs kl_fused_head"):
        KLRegularizer(loop.model, plain_loss="zero", kl_fused_head=False)


def test_any_other_loss_is_an_error(tiny):
    on_ranks(1, _other_losses, tiny(num_hidden_layers=2))


def _learned_coefficient(folder):
    loop = Loop(folder, make_rollouts(4))
    kl = KLRegularizer(loop.model, entropy=True)
    gradients = []
    for declares in (False, True):
        alpha = torch.tensor(0.3, requires_grad=True)

        def per_token(scores, *_, alpha=alpha):
            return -scores.logprobs - alpha * scores.entropy

        def loss_func(mask, output, per_token=per_token):
            return *kl.current.aggregate(per_token(kl.current)), {}

        (minibatch,) = kl.prepare(**loop.arguments(loss_func))
        for micro in minibatch.microbatches if declares else []:
            micro.declare_loss(per_token)
        kl.train(minibatch)
        kl.step()
        gradients.append([alpha.grad, *loop.grads()])
    torch.testing.assert_close(*gradients)


def test_another_tensor_in_a_declared_loss_gets_its_gradient_once(tiny):
    on_ranks(1, _learned_coefficient, tiny(num_hidden_layers=2))
