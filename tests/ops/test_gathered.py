"""The gathered ids' kernels past one block, both keep-set heads, and parts of an arranged request, against float64."""

import pytest
import torch
import torch.distributed as dist

from megatron_kl import score_hidden, score_logits
from megatron_kl._support import patched
from megatron_kl.ops import divergences
from megatron_kl.ops import hidden as hidden_op
from megatron_kl.ops.gathered.arrange import arranged
from megatron_kl.ops.logits import Logits
from megatron_kl.ops.request import Request
from megatron_kl.ops.score import score
from tests.ops.test_distillation import ASKS, BAD_VALUES, TOP_2, check_compiled, check_hidden, check_logits, counts_of
from tests.support.distillation import FIELDS, Ask, Problem, flat_sets
from tests.support.ranks import on_ranks
from tests.support.scoring import BACKENDS, DEVICE, check_grad

pytestmark = pytest.mark.gpu


def with_sets_of(problem, size):
    """The sets are drawn with repeats, and the label is near the end. The first token has none."""
    labels = problem.labels.flatten().tolist()
    problem.sets = [[], *([*problem.integers(size).tolist(), label, 0] for label in labels[1:])]
    problem.options.update(flat_sets(problem.sets))
    return problem


def forced_head(*, gathers):
    return patched(hidden_op, gathering_is_cheaper=lambda *_, **__: gathers)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", ["keep sets", "jsd and all"])
def test_sets_of_several_blocks(name, backend):
    problem = with_sets_of(Problem(ASKS[name], (2, 2), 3000, seed=1), 2200)
    assert problem.live.flatten()[1:].any()
    check_logits(problem, 3008, backend=backend, dtype=torch.bfloat16)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_top_k_of_several_blocks(backend):
    problem = Problem(Ask("tail", "jsd", beta=0.3, entropy=True, ids=True), (1, 2), 300, seed=1)
    ids = problem.integers(1, 2, 159)  # the label and the other tokens then fall into different blocks
    logprobs = problem.normal(1, 2, 300).log_softmax(-1).gather(-1, ids)
    problem.options.update(ref_top_ids=ids, ref_top_logprobs=logprobs)
    check_logits(problem, 304, backend=backend)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("gathers", [False, True])
def test_either_head_scores_keep_sets(gathers, backend):
    problem = Problem(Ask("sampled", "k2", keep=True, softcap=4.0, temperature="tensor"), (4, 2), 21)
    with forced_head(gathers=gathers):
        check_hidden(problem, 24, backend=backend, recompute=True, chunk_size=3, **counts_of(problem))


@pytest.mark.parametrize("backend", BACKENDS)
def test_dot_products_of_several_blocks_with_any_strides(backend):
    problem = with_sets_of(Problem(Ask(keep=True), (1, 3), 40, seed=1), 12)
    hidden = problem.normal(1, 2100, 3).div(40).mT.requires_grad_()
    weight = problem.normal(2100, 40).T.requires_grad_()
    leaves = [hidden.detach().double().requires_grad_(), weight.detach().double().requires_grad_()]
    expected = problem.expected(leaves[0] @ leaves[1].T, None)
    with forced_head(gathers=True):
        scores = score_hidden(hidden, weight, problem.labels, backend=backend, **problem.options)
    problem.check_values(scores, expected)
    got = torch.autograd.grad(problem.loss(vars(scores)), [hidden, weight])
    for gradient, wanted in zip(got, torch.autograd.grad(problem.loss(expected), leaves), strict=True):
        check_grad(gradient, wanted)


@pytest.mark.parametrize("backend", BACKENDS)
def test_dot_products_sum_a_half_precision_weights_gradient_in_fp32(backend):
    """The small terms are each less than half of the first one's last place."""
    hidden = torch.tensor([1.0] + [2.0**-9] * 16, device=DEVICE)[:, None].bfloat16()
    weight = torch.zeros(3, 1, device=DEVICE, dtype=torch.bfloat16, requires_grad=True)
    labels = torch.zeros(17, device=DEVICE, dtype=torch.long)
    with forced_head(gathers=True):
        score_hidden(hidden, weight, labels, backend=backend, **flat_sets([[0, 2]] * 17)).logprobs.sum().backward()
    assert weight.grad[:, 0].tolist() == [0.5 + 2.0**-6, 0, -0.5 - 2.0**-6]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["keep sets", "keep sets and all"])
def test_keep_sets_compile_for_any_length(name):
    with forced_head(gathers=True):
        check_compiled(name, "aot_eager", lengths=(4, 5))


def _dot_products_on_shards():
    for backend in BACKENDS:
        with forced_head(gathers=True):
            check_hidden(Problem(ASKS["keep sets"], (2, 2), 18), 32, backend=backend, group=dist.group.WORLD)


@pytest.mark.skipif(DEVICE != "cpu", reason="the ranks share the CPU")
def test_dot_products_on_shards():
    on_ranks(2, _dot_products_on_shards)


@pytest.mark.parametrize(("size", "takes_gemm"), [(1, False), (1000, True)])
def test_the_head_gathers_small_sets_and_multiplies_large_ones(size, takes_gemm):
    problem = with_sets_of(Problem(Ask(keep=True), (32,), 4000), size)
    problem.options["mask"][0] = False
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        score_hidden(problem.normal(32, 8), problem.normal(4000, 8), problem.labels, **problem.options)
    assert any(event.name == "aten::mm" for event in profile.events()) == takes_gemm


@pytest.mark.skipif(DEVICE != "cpu", reason="a GPU asserts, and can't go on")
@pytest.mark.parametrize("backend", BACKENDS)
def test_every_back_end_names_the_bad_value(backend):
    for options, message in BAD_VALUES:
        with pytest.raises(ValueError, match=message):
            score_logits(torch.zeros(2, 8), torch.tensor([1, 2]), vocab_size=5, backend=backend, **options)


def test_triton_arranges_many_tokens_in_several_launches(monkeypatch):
    monkeypatch.setattr("megatron_kl.ops.kernels.triton_gathered._MOST_SEEN_WORDS", 4)
    check_logits(with_sets_of(Problem(ASKS["keep sets"], (5, 1), 40), 30), 40, backend="triton")


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_part_of_a_request_has_its_tokens_scores(backend):
    problem = Problem(Ask("tail", "forward", ids=True, keep=True), (7,), 21)
    logits = problem.normal(7, 21)
    expected = problem.expected(logits, None)
    options = {name: value for name, value in problem.options.items() if name in Request._fields}
    request = arranged(Request(labels=problem.labels, backend=backend, **options))
    tokens = torch.tensor([6, 0, 4, 2], device=DEVICE)
    part = request.take(tokens).take(slice(1, None))
    scores = score(Logits(logits[tokens[1:]]), part, vocab_size=21, tp_group=None)
    for name in expected.keys() & FIELDS:
        torch.testing.assert_close(getattr(scores, name), expected[name][tokens[1:]].float())


def test_a_top_k_references_tensors_may_be_reused_before_backward():
    gradients = []
    for reuses in (False, True):
        top = {name: tensor.to(DEVICE, copy=True) for name, tensor in TOP_2.items()}
        logits = torch.arange(4.0, device=DEVICE)[None].requires_grad_()
        kl = score_logits(logits, torch.tensor([1], device=DEVICE), estimator="forward", **top).kl
        for tensor in top.values() if reuses else ():
            tensor.zero_()
        gradients += torch.autograd.grad(kl.sum(), logits)
    assert torch.equal(*gradients)


def test_an_estimator_that_overflows_on_the_whole_row_does_no_harm_to_a_set(monkeypatch):
    monkeypatch.setattr(divergences, "DIVERGENCES", list(divergences.DIVERGENCES))
    divergences.register_estimator("ratio", value=lambda d: (-d).exp(), slope=lambda d: -(-d).exp())
    logits = torch.tensor([[0.0, 0.0, 200.0]], device=DEVICE, requires_grad=True)
    options = {"ref_logprobs": torch.zeros(1, device=DEVICE), "estimator": "ratio", **flat_sets([[0, 1]])}
    score_logits(logits, torch.tensor([0], device=DEVICE), entropy=True, **options).kl.sum().backward()
    assert logits.grad[0].tolist() == pytest.approx([-1, 1, 0])
