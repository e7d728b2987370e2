"""Which passes a step runs: none for metrics alone, and with kl_fraction the reference's on a share."""

import itertools
import math

import pytest
import torch

from megatron_kl import KLRegularizer
from tests.support.loops import Loop, lm_loss
from tests.support.models import VOCAB, load, make_rollouts
from tests.support.ranks import on_ranks


def _count_forwards(loop):
    """Each call of this rank's first chunk appends whether it had a gradient."""
    calls = []
    loop.chunks.models[0].decoder.register_forward_pre_hook(lambda *_: calls.append(torch.is_grad_enabled()))
    return calls


def _passes(folder, rows):
    loop = Loop(folder, rows)
    calls = _count_forwards(loop)
    extra = {}
    for name, settings in {"anchored": {}, "recomputed": {"recompute_old_logprobs": True}}.items():
        kl = KLRegularizer(loop.model, vocab_size=VOCAB, **settings)
        arguments = loop.arguments(lm_loss, ["loss_mask", "sampler_logprobs"])
        calls.clear()
        mismatch = []
        for minibatch in kl.prepare(**{**arguments, "num_microbatches": [1, 1, 2]}):
            loop.optimizer.zero_grad()
            kl.train(minibatch)
            loop.optimizer.step()
            for micro in minibatch.microbatches:
                if micro.start_logprobs is not None:
                    mismatch.append((micro.start_logprobs - micro.sampler_logprobs)[micro.mask].abs())
        assert kl.step()["mismatch/mean_abs_diff"] == pytest.approx(torch.cat(mismatch).mean().item(), rel=1e-5)
        extra[name] = (calls.count(False), len(mismatch))
    return extra


def test_with_the_samplers_anchor_only_the_reference_has_an_extra_pass(tiny):
    folder = tiny(num_hidden_layers=2)
    rows = [{**row, "sampler_logprobs": row["logprobs"]} for row in make_rollouts(8, sampler=load(folder))]
    assert on_ranks(1, _passes, folder, rows) == [{"anchored": (4, 1), "recomputed": (4 + 3, 4)}]


def _constant_loss(mask, output):
    """Outside the share, nothing of the user's then asks for a backward pass."""
    return torch.zeros(()), mask.sum().int(), {}


def _unbiased(folder, reference, layout, estimator):
    loop = Loop(folder, make_rollouts(8), layout)
    count = len(loop.examples())
    size = 2 if "vpp" in layout else 1  # an interleaved schedule takes no fewer
    calls = _count_forwards(loop)
    settings = {"kl_estimator": estimator, "kl_coef": 1.0, "ref_checkpoint": reference, "vocab_size": VOCAB}

    def gradient(kl, **shares):
        calls.clear()
        (minibatch,) = kl.prepare(**loop.arguments(_constant_loss), **shares)
        kl.train(minibatch)
        return torch.cat([grad.flatten() for grad in loop.grads()]), kl.step()["kl/loss"], minibatch.share

    whole, whole_loss, _ = gradient(KLRegularizer(loop.model, **settings))
    torch.manual_seed(torch.distributed.get_rank())  # as Megatron seeds its stages
    kl = KLRegularizer(loop.model, kl_fraction=1 / count, **settings)
    every_share = {
        indices: gradient(kl, kl_shares=[(indices, count / size)])
        for indices in itertools.combinations(range(count), size)
    }
    gradients, losses, _ = zip(*every_share.values(), strict=True)
    assert whole.norm() > 0.01
    assert (gradients[0] - whole).norm() > 0.1 * whole.norm()
    assert (torch.stack(gradients).mean(0) - whole).norm() < 1e-5 * whole.norm()
    assert sum(losses) / len(losses) == pytest.approx(whole_loss, rel=1e-5)

    drawn = []
    for _ in range(4):
        got, _, share = gradient(kl)
        assert (calls.count(False), calls.count(True)) == (size, count)
        assert torch.equal(got, every_share[tuple(share.indices)][0])
        drawn.append(tuple(share.indices))
    with pytest.raises(ValueError, match="differs between ranks"):
        gradient(kl, kl_shares=[(list(every_share)[torch.distributed.get_rank()], count / size)])
    return drawn


@pytest.mark.parametrize(
    ("layout", "estimator"),
    [({"pp": 2}, "k3+"), ({"pp": 2, "vpp": 2}, "full"), ({"cp": 2, "packed": True}, "full")],
    ids=str,
)
def test_the_mean_over_all_shares_is_the_whole_gradient(tiny, layout, estimator):
    ranks = math.prod(layout.get(name, 1) for name in ("pp", "cp"))
    first, second = on_ranks(ranks, _unbiased, tiny(), tiny(drift=0.02), layout, estimator)
    assert first == second
    assert len(set(first)) > 1


def _resumed(folder, scratch):
    from megatron.core import dist_checkpointing

    loop = Loop(folder, make_rollouts(16), hidden_dropout=0.1)

    def run(kl, steps):
        drawn = []
        for _ in range(steps):
            (minibatch,) = kl.prepare(**loop.arguments(lm_loss))
            kl.train(minibatch)
            drawn.append(minibatch.share.indices)
            assert kl.step()["kl/mean"] < 1e-9  # the share gets the training pass's dropout
        return drawn

    def regularizer(seed):
        torch.manual_seed(seed)
        return KLRegularizer(loop.model, kl_fraction=0.25, vocab_size=VOCAB)

    first = regularizer(seed=1)
    run(first, 1)
    dist_checkpointing.save({"kl": first.sharded_state_dict()}, scratch)
    second = regularizer(seed=2)
    second.load_state_dict(dist_checkpointing.load({"kl": second.sharded_state_dict()}, scratch)["kl"])
    assert run(first, 2) == run(second, 2) != run(regularizer(seed=2), 3)[1:]

    for settings, message in [
        ({"kl_fraction": 0}, "above 0 and at most 1"),
        ({"kl_fraction": 0.5, "kl_placement": "reward"}, "needs the KL in the loss"),
        ({"kl_fraction": 0.5, "kl_coef": 0}, "no effect"),
        ({"kl_fraction": 0.5, "ref_precomputed": True}, "has none"),
    ]:
        with pytest.raises(ValueError, match=message):
            KLRegularizer(loop.model, **settings)
    with pytest.raises(ValueError, match="each once"):
        first.prepare(**loop.arguments(lm_loss), kl_shares=[([1, 1], 4)])


def test_a_resume_draws_the_same_shares_and_settings_that_cannot_act_are_refused(tiny, tmp_path):
    on_ranks(1, _resumed, tiny(num_hidden_layers=2), str(tmp_path))
