"""Soft-capped logits, on every back end, against float64 autograd."""

import math

import pytest
import torch

from megatron_kl import score_hidden, score_logits
from tests.support.ranks import on_ranks
from tests.support.scoring import BACKENDS, CPU_BACKENDS, DEVICE, DTYPES, Case, check_grad, groups_of, outputs

backends = pytest.mark.parametrize("backend", BACKENDS)


def capped(logits, cap):
    return logits.double() if cap is None else cap * (logits.double() / cap).tanh()


def compare(backend, *, estimator, cap, ref_cap=None, dtype=torch.float32, group=None, inplace=False):
    case = Case((2, 5), 2501, estimator, temperature="tensor")
    logits, ref = (4 * case.normal(2, 2, 5, 2560)).to(dtype)
    logits[0, :, ::7] = -math.inf
    whole = logits.double().requires_grad_()
    expected, options = case.expected(capped(whole, cap), capped(ref, ref_cap))
    (wanted,) = torch.autograd.grad(case.loss(expected), whole)

    def mine(tensor):
        return tensor if group is None else tensor.chunk(group.size(), -1)[group.rank()]

    if estimator == "full":
        options.update(ref_logits=mine(ref), ref_softcap=ref_cap)
    shard = mine(logits).clone().requires_grad_()
    scores = score_logits(
        shard.clone(), case.labels, softcap=cap, backend=backend, tp_group=group, inplace=inplace, **options
    )
    case.check_values(scores, expected)
    check_grad(torch.autograd.grad(case.loss(outputs(scores)), shard)[0], mine(wanted))


@pytest.mark.gpu
@backends
@pytest.mark.parametrize("dtype", DTYPES)
def test_values_and_gradients(backend, dtype):
    compare(backend, estimator="k3+", cap=30, dtype=dtype, inplace=True)
    compare(backend, estimator="full", cap=5.0, ref_cap=9.0, dtype=dtype)
    compare(backend, estimator="full", cap=1, dtype=dtype)


def _split(backend):
    compare(backend, estimator="full", cap=5.0, ref_cap=9.0, group=groups_of(2)[0])


@pytest.mark.skipif(DEVICE != "cpu", reason="the ranks run in CPU mode")
@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_on_two_shards(backend):
    on_ranks(2, _split, backend)


@backends
def test_a_wide_cap_loses_no_digits_of_small_logits(backend):
    logits = Case((), 1).normal(3, 100)
    labels = torch.arange(3, device=DEVICE)
    scores = score_logits(logits, labels, softcap=1e4, backend=backend)
    wanted = capped(logits, 1e4).log_softmax(1).diagonal()
    torch.testing.assert_close(scores.logprobs.double(), wanted, rtol=0, atol=1e-6)


@backends
def test_a_nan_stays_a_nan(backend):
    logits = torch.tensor([[0, math.nan, 1], [math.inf, 0, 1]], device=DEVICE)
    logprobs = score_logits(logits, torch.tensor([0, 0], device=DEVICE), softcap=3, backend=backend).logprobs
    assert logprobs[0].isnan()
    assert logprobs[1].item() == pytest.approx(capped(logits, 3).log_softmax(1)[1, 0].item(), abs=1e-6)


@pytest.mark.parametrize("compiled", [False, True])
def test_from_hidden_states(compiled):
    case = Case((7,), 90, "full")
    hidden, ref_hidden = case.normal(2, 7, 16)
    weight, ref_weight = case.normal(2, 96, 16)
    inputs = hidden.requires_grad_(), weight.requires_grad_()
    logits = hidden.double() @ weight.double().T
    expected, options = case.expected(capped(logits, 6), capped(ref_hidden.double() @ ref_weight.double().T, 4))
    options.update(ref_hidden=ref_hidden, ref_weight=ref_weight, softcap=6, ref_softcap=4, drop_masked=not compiled)
    score = torch.compile(score_hidden, fullgraph=True, backend="aot_eager") if compiled else score_hidden
    scores = score(hidden, weight, case.labels, **options)
    case.check_values(scores, expected)
    pairs = zip(*(torch.autograd.grad(case.loss(each), inputs) for each in (outputs(scores), expected)), strict=True)
    for got, wanted in pairs:
        check_grad(got, wanted.double())


@pytest.mark.parametrize(
    ("options", "message"),
    [({"softcap": 0}, "softcap must be"), ({"softcap": math.nan}, "softcap must be"), ({"ref_softcap": 3}, "needs")],
)
def test_a_bad_cap(options, message):
    with pytest.raises(ValueError, match=message):
        score_logits(torch.ones(1, 2), torch.tensor([0]), **options)
