"""The hard cases of the ops, on every back end: tiny probabilities, infinities, hooks, and the same bits every time."""

import contextlib
import itertools
import math

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from megatron_kl import score_hidden, score_logits
from megatron_kl.app.bench import formulas
from tests.support.ranks import on_ranks
from tests.support.scoring import BACKENDS, CPU_BACKENDS, DEVICE, Case, check_grad, outputs

pytestmark = pytest.mark.gpu
backends = pytest.mark.parametrize("backend", BACKENDS)
DOUBTS = [1e-1, 1e-3, 1e-5, 1e-7, 1e-10]


def near_certain(vocab, labels, seed):
    """A row for each of DOUBTS, in which that is 1 - p of the label at temperature 0.7."""
    logits = Case((), 1, seed=seed).normal(len(DOUBTS), vocab).double()
    rest = (logits / 0.7).scatter(1, labels[:, None], -math.inf).logsumexp(1)
    doubts = torch.tensor(DOUBTS, dtype=torch.float64, device=DEVICE)
    return logits.scatter(1, labels[:, None], 0.7 * (rest + (1 / doubts - 1).log())[:, None])


def check_near_certain(backend, dtype, vocab, group=None):
    """Each result, and its gradient in each row, to 0.1% of its own size."""
    size, rank = (1, 0) if group is None else (group.size(), group.rank())
    labels = torch.linspace(0, vocab - 1, len(DOUBTS), device=DEVICE).long()
    logits, ref = (near_certain(vocab, labels, seed).to(dtype) for seed in (0, 1))
    whole = logits.double().requires_grad_()
    p, q = ((values / 0.7).log_softmax(1) for values in (whole, ref.double()))
    expected = [p.gather(1, labels[:, None])[:, 0], -(p.exp() * p).sum(1), (p.exp() * (p - q)).sum(1)]
    mine = logits.chunk(size, 1)[rank].clone().requires_grad_()
    options = {"estimator": "full", "entropy": True, "temperature": 0.7, "tp_group": group, "backend": backend}
    scores = score_logits(mine, labels, ref_logits=ref.chunk(size, 1)[rank], **options)
    for got, wanted in zip(outputs(scores), expected, strict=True):
        torch.testing.assert_close(got.double(), wanted, rtol=1e-3, atol=0)
        (grad,) = torch.autograd.grad(got.sum(), mine, retain_graph=True)
        (right,) = torch.autograd.grad(wanted.sum(), whole, retain_graph=True)
        error = (grad - right.chunk(size, 1)[rank]).abs().amax(1) / right.abs().amax(1)
        assert error.max() < max(1e-3, torch.finfo(dtype).eps)


@backends
@pytest.mark.parametrize(("dtype", "vocab"), [(torch.float32, 20), (torch.float32, 9000), (torch.bfloat16, 13000)])
def test_near_certain_tokens(backend, dtype, vocab):
    check_near_certain(backend, dtype, vocab)


@backends
def test_near_certain_tokens_from_hidden_states(backend):
    labels = torch.arange(len(DOUBTS), device=DEVICE)
    hidden = near_certain(16, labels, seed=0).float().requires_grad_()
    whole = hidden.detach().double().requires_grad_()
    (whole / 0.7).log_softmax(1).diagonal().sum().backward()
    scores = score_hidden(hidden, torch.eye(16, device=DEVICE), labels, temperature=0.7, backend=backend)
    scores.logprobs.sum().backward()
    torch.testing.assert_close(hidden.grad.double(), whole.grad, rtol=1e-3, atol=0)


@backends
@pytest.mark.parametrize("lowest", [-math.inf, torch.finfo(torch.float32).min])
def test_a_banned_token_has_no_gradient_at_all(backend, lowest):
    logits, ref = Case((), 1).normal(2, 3, 4300)
    banned = torch.arange(4300, device=DEVICE) % 3000 < 2200  # the whole first block of each back end but Triton's
    logits[:, banned] = lowest
    logits[2, 2201:] = lowest  # only the label is left
    ref[1, banned] = lowest
    logits.requires_grad_()
    labels = torch.full((3,), 2200, device=DEVICE)
    scores = score_logits(logits, labels, ref_logits=ref, estimator="full", entropy=True, backend=backend)
    sum(outputs(scores)).sum().backward()
    assert not logits.grad[:, banned].any()
    assert logits.grad[:2, ~banned].all()
    assert (scores.logprobs[2], scores.entropy[2], logits.grad[2].abs().max()) == (0, 0, 0)
    p = logits.detach()[:2, ~banned].double().log_softmax(1)
    q = ref[:2].double().log_softmax(1)[:, ~banned]
    torch.testing.assert_close(scores.kl[:2], (p.exp() * (p - q)).sum(1).float())


@backends
def test_a_banned_label_and_a_nan_label(backend):
    logits = torch.tensor([[-math.inf, 0, 0], [math.nan, 0, 0]], device=DEVICE, requires_grad=True)
    scores = score_logits(logits, torch.tensor([0, 0], device=DEVICE), entropy=True, backend=backend)
    torch.autograd.backward([scores.logprobs, scores.entropy], [torch.ones(2, device=DEVICE)] * 2)
    assert (scores.logprobs[0].item(), scores.entropy[0].item()) == (-math.inf, pytest.approx(math.log(2)))
    assert logits.grad[0].tolist() == pytest.approx([1, -0.5, -0.5])
    assert torch.cat([scores.logprobs[1:], scores.entropy[1:], logits.grad[1]]).isnan().all()


def check_offset(backend, estimator, offset, ref_offset, group=None):
    """Adding a number to either model's logits changes nothing, so it may cost no more than in a plain log_softmax."""
    size, rank = (1, 0) if group is None else (group.size(), group.rank())
    logits, drift = Case((), 1).normal(2, 6, 9000)
    ref = 3 * logits + 0.3 * drift + ref_offset
    logits = 3 * logits + offset
    labels = torch.cat([logits[:3].argmax(1), logits[3:].argmin(1)])

    def with_gradient(function, values):
        values = values.clone().requires_grad_()
        kl = function(values)
        return kl, torch.autograd.grad(kl.sum(), values)[0]

    def plain(values):
        beta = {"forward": 0, "jsd": 0.5, "full": 1}[estimator]
        return formulas.divergence(values.log_softmax(1), ref.to(values.dtype).log_softmax(1), beta=beta)

    def ours(values):
        options = {"estimator": estimator, "tp_group": group, "backend": backend}
        return score_logits(values, labels, ref_logits=ref.chunk(size, 1)[rank], **options).kl

    right, right_grad = with_gradient(plain, logits.double())
    rough, rough_grad = with_gradient(plain, logits)
    kl, grad = with_gradient(ours, logits.chunk(size, 1)[rank])
    luck = torch.finfo(torch.float32).eps  # the plain error may be below one rounding of a probability
    assert (kl - right).abs().max() <= max((rough - right).abs().max(), luck)
    assert (grad - right_grad.chunk(size, 1)[rank]).abs().max() <= max((rough_grad - right_grad).abs().max(), luck)


@backends
@pytest.mark.parametrize("estimator", ["full", "forward", "jsd"])
def test_an_offset_between_the_two_models_logits_costs_no_digits(backend, estimator):
    check_offset(backend, estimator, offset=0, ref_offset=100)
    check_offset(backend, estimator, offset=-1000, ref_offset=0)


def _two_shards():
    group = dist.group.WORLD
    for backend in CPU_BACKENDS:
        check_offset(backend, "full", offset=0, ref_offset=100, group=group)
        check_offset(backend, "forward", offset=100, ref_offset=0, group=group)
        check_near_certain(backend, torch.float32, 40, group)
    dtypes = (torch.float32, torch.bfloat16, torch.float16)
    for backend, dtype, ref_too in itertools.product(CPU_BACKENDS, dtypes, (False, True)):
        logits, ref = Case((), 1).normal(2, 1, 16).to(dtype)
        logits[:, 8:] = torch.finfo(dtype).min
        if ref_too:
            ref[:, 8:] = torch.finfo(dtype).min
        whole = logits[:, :8].double().requires_grad_()
        p = whole.log_softmax(1)
        expected = (p.exp() * (p - ref.double().log_softmax(1)[:, :8])).sum(1)
        expected.backward()
        mine = logits.chunk(2, 1)[group.rank()].clone().requires_grad_()
        options = {"ref_logits": ref.chunk(2, 1)[group.rank()], "estimator": "full", "tp_group": group}
        kl = score_logits(mine, torch.tensor([3]), backend=backend, **options).kl
        kl.backward()
        torch.testing.assert_close(kl, expected.float())
        check_grad(mine.grad, whole.grad if group.rank() == 0 else torch.zeros_like(whole))


@pytest.mark.skipif(DEVICE != "cpu", reason="its ranks run on the CPU")
def test_near_certain_tokens_and_a_wholly_banned_shard_under_tensor_parallelism():
    on_ranks(2, _two_shards)


@backends
def test_the_exact_kl_of_nearly_equal_models_is_never_negative_and_keeps_its_gradient(backend):
    case = Case((), 1)
    logits = (3 * case.normal(40, 300)).requires_grad_()
    ref = logits.detach() + 1e-4 * case.normal(40, 300)
    whole = logits.detach().double().requires_grad_()
    p = whole.log_softmax(1)
    expected = (p.exp() * (p - ref.double().log_softmax(1))).sum(1)
    expected.sum().backward()
    kl = score_logits(logits, torch.arange(40, device=DEVICE), ref_logits=ref, estimator="full", backend=backend).kl
    kl.sum().backward()
    assert (kl >= 0).all()
    torch.testing.assert_close(kl.double(), expected, rtol=0, atol=1e-6)
    torch.testing.assert_close(logits.grad.double(), whole.grad, rtol=0, atol=1e-3 * whole.grad.abs().max().item())


@backends
@pytest.mark.parametrize("how", ["save_on_cpu", "checkpoint"])
def test_inplace_under_saved_tensor_hooks_is_right_twice(backend, how):
    leaf = Case((), 1).normal(3, 9).requires_grad_()
    labels = torch.arange(3, device=DEVICE)
    (expected,) = torch.autograd.grad(leaf.tanh().log_softmax(1).diagonal().sum(), leaf)

    def loss():  # tanh keeps its output, so it is a second reader of the logits
        return score_logits(leaf.tanh(), labels, inplace=True, backend=backend).logprobs.sum()

    if how == "checkpoint":
        total = checkpoint(loss, use_reentrant=False)
    else:
        with torch.autograd.graph.save_on_cpu():
            total = loss()
    for _ in range(2):
        torch.testing.assert_close(torch.autograd.grad(total, leaf, retain_graph=True)[0], expected)


@backends
def test_a_second_backward_pass_over_overwritten_logits_raises(backend):
    leaf = Case((), 1).normal(3, 9).requires_grad_()
    total = score_logits(leaf * 1, torch.arange(3, device=DEVICE), inplace=True, backend=backend).logprobs.sum()
    total.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        total.backward()


def test_the_references_logprobs_may_be_reused_before_backward():
    logits = torch.zeros(1, 2, device=DEVICE, requires_grad=True)
    buffer = torch.full((1,), -1.0, device=DEVICE)
    kl = score_logits(logits, torch.tensor([0], device=DEVICE), ref_logprobs=buffer, estimator="k2").kl
    buffer.zero_()
    kl.backward()
    assert logits.grad[0, 0].item() == pytest.approx((1 - math.log(2)) / 2)


@backends
@pytest.mark.parametrize("hidden_dtype", [torch.bfloat16, torch.float32])
def test_autocast_casts_the_head_as_it_does_a_linear_layer(backend, hidden_dtype):
    case = Case((6,), 30, "full")
    hidden, ref_hidden = case.normal(2, 6, 16).to(hidden_dtype)
    weight, ref_weight = case.normal(2, 30, 16)
    inputs = [hidden.clone().requires_grad_(), weight.clone().requires_grad_()]
    logits = torch.nn.functional.linear(*(x.bfloat16().double() for x in inputs))
    ref_logits = torch.nn.functional.linear(ref_hidden.bfloat16().double(), ref_weight.bfloat16().double())
    expected, options = case.expected(logits, ref_logits)
    with torch.autocast(DEVICE, torch.bfloat16):
        scores = score_hidden(
            *inputs, case.labels, ref_hidden=ref_hidden, ref_weight=ref_weight, backend=backend, **options
        )
    case.check_values(scores, expected)
    grads = torch.autograd.grad(case.loss(outputs(scores)), inputs)
    for got, wanted in zip(grads, torch.autograd.grad(case.loss(expected), inputs), strict=True):
        assert got.dtype == wanted.dtype
        check_grad(got, wanted.double(), 2 * torch.finfo(torch.bfloat16).eps)


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@pytest.mark.slow
@backends
@pytest.mark.parametrize("estimator", ["k3", "full"])
def test_a_rows_bits_depend_neither_on_its_batch_nor_on_the_threads(backend, estimator):
    # torch splits an operation among threads from 32768 elements on. Triton's interpreter has no threads, and is slow.
    rows, vocab = (3, 4104) if backend == "triton" else (37, 70008)
    case = Case((rows,), vocab - 5, estimator, "tensor", old=True)
    logits, ref = 3 * case.normal(2, rows, vocab)
    _, options = case.expected(logits, ref)
    options["ref_logits"] = ref if estimator == "full" else None

    def results(part):
        given = {name: value[part] if torch.is_tensor(value) else value for name, value in options.items()}
        mine = logits[part].clone().requires_grad_()
        found = torch.stack(outputs(score_logits(mine, case.labels[part], backend=backend, **given)))
        found.backward(case.upstream[:, part])
        return torch.cat([found.detach().T, mine.grad], 1)

    together = results(slice(None))
    for count in (1,) if backend == "triton" else (2, 3):
        with threads(count):
            assert torch.equal(results(slice(None)), together)
            assert torch.equal(torch.cat([results(slice(row, row + 1)) for row in range(rows)]), together)
