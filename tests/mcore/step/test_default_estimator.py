"""With no estimator named, the loss, `kl/mean` and the controller all get the true KL, whoever wrote the tokens."""

import pytest
import torch

from megatron_kl import KLRegularizer
from tests.support.loops import Loop, zero_loss
from tests.support.models import VOCAB, distributions, load, logprobs, make_rollouts
from tests.support.ranks import on_ranks

ROWS = make_rollouts(4)


def _scored(per_row):
    return torch.cat([values[torch.tensor(row["loss_mask"]).bool()] for values, row in zip(per_row, ROWS, strict=True)])


def _defaults(folder, other):
    policy, reference = load(folder), load(other).requires_grad_(False)
    rows = [{**row, "sampler_logprobs": logprobs(policy, row).tolist()} for row in ROWS]
    rows = [{**row, "ref_logprobs": logprobs(reference, row).tolist()} for row in rows]
    loop = Loop(folder, rows, {"tp": 2})
    kl = KLRegularizer(loop.model, kl_coef=0.3, kl_target=0.05, ref_checkpoint=other, vocab_size=VOCAB)
    ref_logprobs = _scored([logprobs(reference, row) for row in ROWS])

    def step(*fields):
        seen = []

        def loss_func(mask, output):
            seen.append(kl.current.ref_logprobs[kl.current.mask])
            return zero_loss(mask, output)

        kl.forward_backward(**loop.arguments(loss_func, ["loss_mask", *fields]))
        torch.testing.assert_close(torch.cat(seen).double(), ref_logprobs, atol=2e-5, rtol=0)
        return kl.step(False)

    pairs = [(distributions(policy, row), distributions(reference, row)) for row in ROWS]
    exact = _scored([(p.exp() * (p - q)).sum(-1) for p, q in pairs]).mean()
    (0.3 * exact).backward()
    metrics = step()
    loop.check_grads(policy)
    spoken_of = [metrics["kl/mean"], metrics["kl/controller_input"], metrics["kl/loss"] / 0.3]
    assert [*spoken_of, kl.evaluate(**loop.arguments())["kl/mean"]] == pytest.approx([exact.item()] * 4, rel=1e-4)

    gaps = _scored([logprobs(policy, row) for row in ROWS]) - ref_logprobs
    policy.zero_grad()
    (0.3 * gaps.square().mean() / 2).backward()
    assert step("sampler_logprobs")["kl/mean"] == pytest.approx((torch.expm1(-gaps) + gaps).mean().item(), rel=1e-4)
    loop.check_grads(policy)

    # Where the reference itself has sampled, the controller's input is weighted to be the policy's KL.
    stale = loop.arguments(
        fields=["loss_mask", "ref_logprobs"],
        change=lambda b: {"sampler_logprobs": b["ref_logprobs"], "ref_logprobs": None},
    )
    kl.forward_backward(**stale)
    weighted = gaps.exp() * (torch.expm1(-gaps) + gaps)
    assert kl.step(False)["kl/controller_input"] == pytest.approx(weighted.mean().item(), rel=1e-4)

    kl = KLRegularizer(loop.model, kl_coef=0.3, ref_precomputed=True, vocab_size=VOCAB)
    with pytest.raises(ValueError, match="only on tokens that the policy sampled"):
        step("ref_logprobs")
    step("ref_logprobs", "sampler_logprobs")
    loop.check_grads(policy)


def test_it_is_exact_on_a_data_set_and_k3_on_samples_or_else_refused(tiny):
    on_ranks(2, _defaults, *(tiny(drift=drift, num_hidden_layers=2) for drift in (0.0, 0.05)))
