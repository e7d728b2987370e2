"""A top-k reference with a sampled rest is unbiased: every label is enumerated, and held to the float64 KL.

tests/ops/test_distillation.py holds single tokens to float64 on every path, as "sampled rest and all".
"""

import math

import pytest
import torch

from megatron_kl import loss_from_hidden, score_hidden, score_logits
from tests.support.distillation import with_sampled_tail
from tests.support.scoring import BACKENDS, DEVICE

VOCAB = 13
TEMPERATURE = 0.7


def _models(*, stale):
    """Return the policy's logits, and the teacher's and the sampler's logprobs."""
    logits, teacher, drift = torch.randn(3, VOCAB, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    sampler = (logits + stale * drift) / TEMPERATURE
    return logits.float().double().requires_grad_(), (teacher / TEMPERATURE).log_softmax(0), sampler.log_softmax(0)


def _true_kl(logits, teacher):
    p = (logits / TEMPERATURE).log_softmax(0)
    kl = (p.exp() * (p - teacher)).sum()
    return kl, torch.autograd.grad(kl, logits)[0]


def _each_label(teacher, sampler, k):
    """Return the keywords for one row for each label."""
    top = teacher.topk(max(k, 1))
    tensors = {
        "labels": torch.arange(VOCAB),
        "ref_top_ids": (top.indices if k else torch.tensor([-1])).expand(VOCAB, -1),
        "ref_top_logprobs": top.values.expand(VOCAB, -1),
        "ref_logprobs": teacher,
        "old_logprobs": sampler,
    }
    options = {"estimator": "full", "rest": "sampled", "temperature": TEMPERATURE}
    return {name: values.to(DEVICE) for name, values in tensors.items()} | options


@pytest.mark.parametrize("stale", [0, 1])
@pytest.mark.parametrize("k", [0, 1, 5, VOCAB])
def test_the_formula_is_unbiased_in_float64(k, stale):
    logits, teacher, sampler = _models(stale=stale)
    p = (logits / TEMPERATURE).log_softmax(0)
    top = teacher.topk(k)
    estimates = [
        with_sampled_tail(p, top.indices, top.values, label=y, ref_logprob=teacher[y], sampler_logprob=sampler[y])
        for y in range(VOCAB)
    ]
    mean = sampler.exp() @ torch.stack(estimates)
    torch.testing.assert_close(
        (mean, *torch.autograd.grad(mean, logits)), _true_kl(logits, teacher), atol=1e-14, rtol=0
    )


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("k", "stale", "backend"),
    [(0, 1, "auto"), (1, 0, "auto"), (VOCAB, 1, "auto"), *((5, 1, backend) for backend in BACKENDS)],
)
def test_the_ops_are_unbiased(k, stale, backend):
    logits, teacher, sampler = _models(stale=stale)
    options = {**_each_label(teacher, sampler, k), "backend": backend}
    weight = logits.float().to(DEVICE)[:, None]
    hidden = torch.ones(VOCAB, 1, device=DEVICE)
    chances = sampler.exp().to(DEVICE)
    first, second = score_logits(hidden @ weight.T, **options), score_hidden(hidden, weight, **options)
    fused, _ = loss_from_hidden(
        hidden, weight, per_token=lambda s, w: w * s.kl, per_token_args=(chances,), chunk_size=5, **options
    )
    assert (first.kl >= 0).all()
    for mean in (chances @ first.kl.double(), chances @ second.kl.double(), fused):
        got = (mean.cpu(), *torch.autograd.grad(mean, logits, retain_graph=True))
        torch.testing.assert_close(got, _true_kl(logits, teacher), atol=2e-6, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", BACKENDS)
def test_no_label_gives_a_value_or_a_gradient_at_the_teacher(backend):
    logits, _, sampler = _models(stale=1)
    teacher = (logits.detach() / TEMPERATURE).log_softmax(0)
    rows = logits.float().to(DEVICE).repeat(VOCAB, 1)
    kl = score_logits(rows, **_each_label(teacher, sampler, 4), backend=backend).kl
    assert kl.abs().max() < 1e-10
    assert torch.autograd.grad(kl.sum(), rows)[0].abs().max() < 2e-5


@pytest.mark.skipif(DEVICE != "cpu", reason="a GPU asserts on the device")
def test_what_would_be_biased_is_refused():
    logits, teacher, sampler = _models(stale=0)
    options = _each_label(teacher, sampler, 4)
    is_last = teacher == teacher.min()
    no_top = {"ref_top_ids": None, "ref_top_logprobs": None}
    for change, message in [
        ({"ref_logprobs": None}, "needs ref_logprobs"),
        ({"old_logprobs": None}, "only on labels that were sampled"),
        (no_top, "needs a top-k reference"),
        ({**no_top, "ref_logits": torch.zeros(VOCAB, VOCAB)}, "needs a top-k reference"),
        ({"keep_ids": torch.arange(VOCAB), "keep_offsets": torch.arange(VOCAB + 1)}, "can't go with keep sets"),
        *(({"estimator": name}, f"reverse KL.* not {name}") for name in ("forward", "jsd", "k3")),
        *(
            ({name: options[name].masked_fill(is_last, filler)}, f"{name} is missing at a label outside")
            for name in ("ref_logprobs", "old_logprobs")
            for filler in (math.nan, -math.inf, -9999.0)
        ),
    ]:
        with pytest.raises(ValueError, match=message):
            score_logits(logits.float().expand(VOCAB, -1), **{**options, **change})
