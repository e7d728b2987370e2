import itertools

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megatron_kl import score_hidden
from tests.support.distillation import divergence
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


def compare(case, width, dtype, group=None, **settings):
    size, rank = (1, 0) if group is None else (group.size(), group.rank())
    hidden, ref_hidden = case.normal(2, *case.shape, 12).to(dtype)
    weight, ref_weight = (0.5 * case.normal(2, width, 12)).to(dtype)
    whole_hidden, whole_weight = hidden.double().requires_grad_(), weight.double().requires_grad_()
    expected, options = case.expected(whole_hidden @ whole_weight.T, ref_hidden.double() @ ref_weight.double().T)
    case.loss(expected).backward()
    hidden[~case.live] = ref_hidden[~case.live] = torch.nan

    def part(values):
        return values.chunk(size)[rank] if settings.get("sequence_parallel") else values

    mine, shard = part(hidden).clone().requires_grad_(), weight.chunk(size)[rank].clone().requires_grad_()
    if case.estimator == "full":
        options.update(ref_hidden=part(ref_hidden), ref_weight=ref_weight.chunk(size)[rank])
    scores = score_hidden(mine, shard, case.labels, tp_group=group, fp32_logits=True, **options, **settings)
    case.check_values(scores, expected, 2e-5)
    for _ in range(2):  # the first backward pass uses up the kept logits
        grads = torch.autograd.grad(case.loss(outputs(scores)), [mine, shard], retain_graph=True)
        tolerance = max(3e-5, 2 * torch.finfo(dtype).eps)
        check_grad(grads[0], part(whole_hidden.grad), tolerance)
        check_grad(grads[1], whole_weight.grad.chunk(size)[rank], tolerance)


@pytest.mark.slow_on_gpu
@pytest.mark.parametrize("backend", BACKENDS)
@given(
    shape=st.lists(st.integers(0, 4), min_size=1, max_size=2).map(tuple),
    vocab=st.sampled_from([1, 37, 2100]),
    dtype=st.sampled_from(DTYPES),
    estimator=st.sampled_from(["k3+", "k1", "full"]),
    temperature=st.sampled_from([0.7, "tensor"]),
    settings=st.fixed_dictionaries(
        {"recompute": st.booleans(), "drop_masked": st.booleans(), "chunk_size": st.sampled_from([None, 3])}
    ),
    seed=st.integers(0, 1000),
)
def test_against_float64(backend, shape, vocab, dtype, estimator, temperature, settings, seed):
    compare(Case(shape, vocab, estimator, temperature, True, seed), vocab + 3, dtype, backend=backend, **settings)


def _tensor_parallel():
    for group, backend, split, estimator in itertools.product(
        groups_of(2, 4), CPU_BACKENDS, (False, True), ("k3", "full")
    ):
        settings = {"backend": backend, "sequence_parallel": split, "recompute": split, "chunk_size": 3}
        compare(Case((4, 2), 50, estimator), 72, torch.float32, group, **settings)
    for live in (0, 1):
        hidden, weight = torch.ones(8, 2, requires_grad=True), torch.ones(3, 2, requires_grad=True)
        options = {"mask": torch.full([8], live), "tp_group": dist.group.WORLD, "chunk_size": 2, "recompute": True}
        with collectives() as made:
            score_hidden(hidden, weight, torch.arange(8), **options).logprobs.sum().backward()
        assert made == ["c10d::_allgather_base_", "c10d::allreduce_"]
        assert live or not (hidden.grad.any() or weight.grad.any())


@pytest.mark.slow_on_gpu
def test_tensor_and_sequence_parallel_with_one_gather_of_statistics():
    on_ranks(4, _tensor_parallel)


class Watch(TorchDispatchMode):
    """Counts GEMM work in units of multiply-adds, and notes the largest tensor that an operator makes."""

    work = largest = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm_):
            self.work += args[-2].numel() * args[-1].shape[1]
        self.largest = max([self.largest, *(x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor))])
        return result


@pytest.mark.parametrize(
    ("settings", "needs", "gemms", "rows_held"),
    [
        ({}, (True, True), 3, 50),
        ({"recompute": True}, (True, True), 4, 10),
        ({}, (True, False), 2, 50),
        ({}, (False, False), 1, 10),
        ({"drop_masked": False}, (True, True), 6, 100),
    ],
)
def test_masked_rows_cost_nothing_and_chunks_bound_the_memory(settings, needs, gemms, rows_held):
    hidden, weight = torch.randn(100, 4, requires_grad=needs[0]), torch.randn(500, 4, requires_grad=needs[1])
    with Watch() as watch:
        scores = score_hidden(hidden, weight, torch.arange(100), mask=torch.arange(100) % 2, chunk_size=10, **settings)
        if any(needs):
            scores.logprobs.sum().backward()
    assert watch.work == gemms * 50 * 500 * 4
    assert watch.largest <= max(rows_held, 40 if rows_held > 10 else 20) * 500 * 2
    assert (watch.largest >= 50 * 500) == (rows_held >= 50)


@pytest.mark.parametrize("into_buffer", [False, True])
def test_the_weight_gradient_is_summed_in_fp32(into_buffer):
    # 600 chunks each add 0.5. A bf16 sum would stall at 128.
    hidden = torch.ones(600, 8, dtype=torch.bfloat16, device=DEVICE)
    weight, buffer = hidden.new_zeros(2, 8).requires_grad_(), torch.ones(2, 8, device=DEVICE) if into_buffer else None
    labels = torch.zeros(600, dtype=torch.long, device=DEVICE)
    score_hidden(hidden, weight, labels, recompute=True, chunk_size=1, weight_grad=buffer).logprobs.sum().backward()
    assert (weight.grad is None) == into_buffer
    assert (buffer - 1 if into_buffer else weight.grad)[:, 0].tolist() == [300, -300]


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_logits_are_rounded_like_the_heads_own_by_default(dtype):
    case = Case((6,), 30)
    hidden, weight = case.normal(6, 16).to(dtype), case.normal(30, 16).to(dtype)
    logits = (hidden.double() @ weight.double().T).to(dtype)
    expected, options = case.expected(logits, logits)
    case.check_values(score_hidden(hidden, weight, case.labels, **options), expected)


@pytest.mark.parametrize("top_k", [False, True])
@pytest.mark.parametrize("estimator", ["full", "forward", "jsd"])
def test_a_small_divergence_of_bf16_operands_is_not_lost_in_rounding(estimator, top_k):
    """The logits are near 20, where bf16 has steps of 1/8, and the two models' differ by about 0.02."""
    generator = torch.Generator().manual_seed(0)
    hidden, weight, change = (torch.randn(rows, 16, generator=generator) for rows in (12, 40, 12))
    hidden[:, 0], weight[:, 0], change[:, 0] = 8, 10, 0
    weight, ref_hidden, hidden = (x.bfloat16().to(DEVICE) for x in (weight / 4, hidden + change / 50, hidden))
    exact = [x.double().requires_grad_() for x in (hidden, weight)]
    p = (exact[0] @ exact[1].T).log_softmax(1)
    q = (ref_hidden.double() @ weight.double().T).log_softmax(1)
    wanted = divergence(p, q, estimator).sum()
    reference = {"ref_hidden": ref_hidden, "ref_weight": weight.clone()}
    if top_k:
        reference = {"ref_top_ids": torch.arange(40, device=DEVICE).expand(12, 40), "ref_top_logprobs": q.float()}
    operands = [hidden.requires_grad_(), weight.requires_grad_()]
    got = score_hidden(*operands, torch.arange(12, device=DEVICE), estimator=estimator, **reference).kl.sum()
    assert got.item() == pytest.approx(wanted.item(), rel=0.01)
    for grad, expected in zip(torch.autograd.grad(got, operands), torch.autograd.grad(wanted, exact), strict=True):
        assert (grad - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight": torch.zeros(4, 2)}, r"must be \[V/tp, 3\]"),
        ({"weight": torch.zeros(4, 3).half()}, "hidden has dtype"),
        ({"labels": torch.tensor([0])}, "labels has shape"),
        ({"labels": torch.tensor([0, 4])}, "outside the vocabulary"),
        ({"ref_hidden": torch.zeros(2, 3)}, "go together"),
        ({"estimator": "full"}, "goes with ref_hidden and ref_weight"),
        ({"ref_hidden": torch.zeros(2, 3), "ref_weight": torch.zeros(5, 3)}, "5 vocabulary rows"),
        ({"weight_grad": torch.zeros(4, 3).half()}, "float32"),
        ({"chunk_size": 0}, "chunk_size"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises(ValueError, match=message):
        score_hidden(**{"hidden": torch.zeros(2, 3), "weight": torch.zeros(4, 3), "labels": torch.arange(2), **change})
