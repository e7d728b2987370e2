import itertools
import math

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from megatron_kl import score_logits
from tests.ops.test_estimators import NAMES, by_definition
from tests.support.ranks import on_ranks
from tests.support.scoring import (
    BACKENDS,
    CPU_BACKENDS,
    DEVICE,
    DTYPES,
    Case,
    check_grad,
    collectives,
    groups_of,
    outputs,
)

pytestmark = pytest.mark.gpu
backends = pytest.mark.parametrize("backend", BACKENDS)


def tensor(values, **options):
    return torch.tensor(values, device=DEVICE, **options)


def compare(case, width, dtype, backend, group=None, inplace=False):
    """This rank's shard, with NaN wherever the op has no business reading, against the whole in float64."""
    size, rank = (1, 0) if group is None else (group.size(), group.rank())
    logits, ref = (3 * case.normal(2, *case.shape, width * size)).to(dtype)
    whole = logits.double().requires_grad_()
    expected, options = case.expected(whole, ref)
    case.loss(expected).backward()
    for values in (logits, ref):
        values[~case.live] = values[..., case.vocab :] = torch.nan
    mine = logits.chunk(size, -1)[rank].clone().requires_grad_()
    if case.estimator == "full":
        options["ref_logits"] = ref.chunk(size, -1)[rank]
    scores = score_logits(mine, case.labels, tp_group=group, backend=backend, inplace=inplace, **options)
    case.check_values(scores, expected)
    case.loss(outputs(scores)).backward()
    check_grad(mine.grad, whole.grad.chunk(size, -1)[rank])
    assert not mine.grad[~case.live].any()
    if not inplace:
        torch.testing.assert_close(mine, logits.chunk(size, -1)[rank], rtol=0, atol=0, equal_nan=True)
    return torch.stack(outputs(scores)).detach()


@pytest.mark.slow_on_gpu
@backends
@given(
    shape=st.lists(st.integers(0, 3), max_size=3).map(tuple),
    vocab=st.sampled_from([1, 2, 7, 1000, 4096, 4097, 9001]),
    padding=st.sampled_from([0, 0, 3, 120]),
    dtype=st.sampled_from(DTYPES),
    estimator=st.sampled_from([*NAMES, "full", "full"]),
    temperature=st.sampled_from([1.0, 0.7, 2.5, "tensor"]),
    old=st.booleans(),
    inplace=st.booleans(),
    seed=st.integers(0, 1000),
)
def test_against_float64(backend, shape, vocab, padding, dtype, estimator, temperature, old, inplace, seed):
    compare(Case(shape, vocab, estimator, temperature, old, seed), vocab + padding, dtype, backend, inplace=inplace)


@backends
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("estimator", ["k3", "full"])
def test_a_real_vocabulary(backend, dtype, estimator):
    compare(Case((3,), 151669, estimator), 151936, dtype, backend)


def _tensor_parallel():
    results = []
    for group, backend in itertools.product(groups_of(1, 2, 4), CPU_BACKENDS):
        # With 50 tokens in 4 x 37 columns, two shards are nothing but padding.
        for dtype, vocab, estimator in zip(DTYPES * 2, (50, 131, 148) * 2, ["k3"] * 3 + ["full"] * 3, strict=True):
            case = Case((2, 3), vocab, estimator, "tensor", old=True)
            results.append(compare(case, 148 // group.size(), dtype, backend, group))
        logits, case = torch.zeros(1, 8 // group.size(), requires_grad=True), {"tp_group": group, "backend": backend}
        with collectives() as forward:
            scores = score_logits(logits, torch.tensor([0]), ref_logits=logits, estimator="full", entropy=True, **case)
        with collectives() as backward:
            scores.logprobs.backward()
        assert (forward, backward) == (["c10d::_allgather_base_"] * (group.size() > 1), [])
        assert logits.grad[0, 0].item() == pytest.approx((group.rank() == 0) - 1 / 8)
    with pytest.raises(ValueError, match="outside the vocabulary of 12 tokens"):
        score_logits(torch.zeros(1, 3), torch.tensor([12]), tp_group=dist.group.WORLD)
    with pytest.raises(ValueError, match="without tp_group="):
        score_logits(torch.zeros(1, 3), torch.tensor([0]))
    return torch.stack(results)


@pytest.mark.slow_on_gpu
def test_tp_1_2_and_4_with_one_collective_and_equal_results_on_all_ranks():
    first, *others = on_ranks(4, _tensor_parallel)
    assert all(torch.equal(first, other) for other in others)


def _against_megatron():
    from megatron.core import parallel_state, tensor_parallel

    from megatron_kl import vocab_parallel_cross_entropy

    parallel_state.initialize_model_parallel(2)
    labels = torch.randint(64, (5, 2), generator=torch.Generator().manual_seed(0))
    logits, results = torch.randn(5, 2, 32, generator=torch.Generator().manual_seed(dist.get_rank())), []
    for function in (vocab_parallel_cross_entropy, tensor_parallel.vocab_parallel_cross_entropy):
        leaf = logits.clone().requires_grad_()
        loss = function(leaf * 1, labels)
        loss.backward(labels.float())
        results.append((loss, leaf.grad))
    torch.testing.assert_close(*results)
    with pytest.raises(ValueError, match="label_smoothing"):
        vocab_parallel_cross_entropy(logits, labels, 0.1)


@pytest.mark.slow_on_gpu
def test_the_drop_in_equals_megatrons_cross_entropy():
    on_ranks(2, _against_megatron)


@backends
@pytest.mark.parametrize("name", NAMES)
def test_fused_estimators_at_every_scale(backend, name):
    d = tensor([sign * size for size in (0, 1e-6, 1e-3, 0.09, 0.49, 0.51, 2, 3, 12, 30, 1e9) for sign in (1, -1)])
    logits = torch.zeros(len(d), 1, device=DEVICE)  # one token, so the logprob is exactly 0
    scores = score_logits(logits, d.long() * 0, ref_logprobs=-d, estimator=name, backend=backend)
    assert scores.kl.tolist() == pytest.approx([by_definition(x, name)[0] for x in d.tolist()], rel=1e-5, abs=0)


@backends
@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize(
    "view", [lambda x: x[:, :-1], lambda x: x.transpose(0, 1), lambda x: x[..., ::2], lambda x: x[:1].expand(3, -1, -1)]
)
def test_views_are_scored_without_a_copy(backend, view, inplace):
    leaf = Case((), 1).normal(3, 4, 10).requires_grad_()
    logits, whole = view(leaf * 1), leaf.detach().double().requires_grad_()
    case = Case(logits.shape[:-1], logits.shape[-1])
    expected, options = case.expected(view(whole), view(whole))
    case.loss(expected).backward()
    scores = score_logits(logits, case.labels, backend=backend, inplace=inplace, **options)
    node = scores.logprobs.grad_fn.next_functions[0][0]
    assert node.saved_tensors[0].data_ptr() == logits.data_ptr()
    case.check_values(scores, expected)
    case.loss(outputs(scores)).backward()
    check_grad(leaf.grad, whole.grad)


@backends
def test_inplace_reuses_the_memory_and_autograd_knows(backend):
    leaf, labels = torch.randn(2, 9, device=DEVICE, requires_grad=True), tensor([1, 2])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        score_logits(leaf.tanh(), labels, inplace=True, backend=backend).logprobs.sum().backward()
    score_logits(leaf, labels, inplace=True, backend=backend).logprobs.sum().backward()
    assert leaf.grad.data_ptr() == leaf.data_ptr()


@pytest.mark.parametrize("holder", [None, "a view", "a detached copy", "autograd", "a second backward pass"])
def test_by_default_the_memory_is_reused_only_if_nothing_else_holds_it(holder):
    leaf, labels = torch.randn(2, 9, device=DEVICE, requires_grad=True), tensor([1, 2])
    logits, reused = leaf * 1, []
    address = logits.data_ptr()
    logits.register_hook(lambda grad: reused.append(grad.data_ptr() == address))
    holders = {"a view": lambda x: x[0], "a detached copy": torch.Tensor.detach, "autograd": torch.square}
    held = holders[holder](logits) if holder in holders else None
    total = score_logits(logits, labels).logprobs.sum()
    del logits
    total.backward(retain_graph=holder == "a second backward pass")
    assert reused == [holder is None]
    torch.testing.assert_close(leaf.grad, torch.nn.functional.one_hot(labels, 9) - leaf.softmax(1))
    del held


@backends
def test_infinite_huge_and_nan_logits(backend):
    logits = tensor([[-math.inf, 0, 1, 2], [1e4, 1e4 + 1, 1e4 + 2, -3e38], [0, math.nan, 0, 0]], requires_grad=True)
    options = {"ref_logits": logits.detach(), "estimator": "full", "entropy": True, "backend": backend}
    scores = score_logits(logits, tensor([1, 0, 0]), **options)
    sum(outputs(scores)).sum().backward()
    for got, wanted in zip(outputs(scores), (-2.407606, 0.832396, 0), strict=True):
        assert got[:2].tolist() == pytest.approx([wanted] * 2, abs=1e-6)
        assert got[2].isnan()
    torch.testing.assert_close(logits.grad[0], logits.grad[1].roll(1))
    assert logits.grad[2].isnan().all()


@backends
def test_offsets_past_32_bits(backend):
    storage = torch.empty(2**31 + 2**20, dtype=torch.bfloat16, device=DEVICE)  # on a CPU, untouched pages cost nothing
    logits = storage.as_strided((3, 64), (2**30 + 16, 1)).copy_(torch.randn(3, 64))
    whole = logits.double().requires_grad_()
    whole.log_softmax(-1)[:, 5].sum().backward()
    logits.requires_grad_()
    scores = score_logits(logits, tensor([5, 5, 5]), inplace=True, backend=backend)
    torch.testing.assert_close(scores.logprobs, whole.log_softmax(-1)[:, 5].float())
    check_grad(torch.autograd.grad(scores.logprobs.sum(), logits)[0], whole.grad)


@backends
def test_only_what_was_asked_for(backend):
    scores = score_logits(
        tensor([[2.0, 0, 9]]), tensor([0], dtype=torch.int32), temperature=0.5, vocab_size=2, backend=backend
    )
    assert (scores.logprobs.item(), scores.entropy, scores.kl) == (pytest.approx(-0.01815, abs=1e-5), None, None)


@pytest.mark.parametrize("backend", CPU_BACKENDS if DEVICE == "cpu" else ["torch"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels": torch.tensor([0, 4])}, "outside the vocabulary of 4 tokens.*got 4"),
        ({"labels": torch.tensor([0, -1])}, "outside the vocabulary"),
        ({"vocab_size": 1}, "outside the vocabulary of 1"),
        ({"vocab_size": 5}, "Is tp_group missing"),
        ({"labels": torch.tensor([0, 1, 2])}, r"labels has shape \(3,\)"),
        ({"labels": torch.zeros(2)}, "labels must have dtype"),
        ({"logits": torch.zeros(2, 4).double()}, "logits must have dtype"),
        ({"mask": torch.ones(2, 1)}, "mask has shape"),
        ({"temperature": 0}, "temperature must be"),
        ({"temperature": math.nan}, "temperature must be"),
        ({"temperature": torch.tensor([1.0, -1.0])}, "temperature is not finite and > 0"),
        ({"temperature": torch.ones(2, requires_grad=True)}, "no gradient flows"),
        ({"estimator": "full"}, "goes with ref_logits"),
        ({"ref_logits": torch.zeros(2, 4)}, "goes with ref_logits"),
        ({"ref_logits": torch.zeros(2, 3), "estimator": "full"}, "ref_logits has shape"),
        ({"old_logprobs": torch.zeros(2)}, "needs ref_logprobs"),
        ({"backend": "cuda"}, "backend must be one of"),
    ],
)
def test_bad_input_on_a_cpu(backend, change, message):
    with pytest.raises(ValueError, match=message):
        score_logits(**{"logits": torch.zeros(2, 4), "labels": torch.tensor([0, 1]), "backend": backend, **change})


def test_three_triton_launches(monkeypatch):
    from megatron_kl.ops.kernels import triton_backend

    launch, launched = triton_backend._launch, []
    monkeypatch.setattr(triton_backend, "_launch", lambda *a, **k: launched.append(a[0].fn.__name__) or launch(*a, **k))
    compare(Case((4,), 30, temperature="tensor", old=True), 32, torch.float32, "triton")
    assert launched == ["stats_kernel", "merge_kernel", "grad_kernel"]
