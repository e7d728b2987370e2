"""The head with the loss inside it, against float64 autograd."""

import itertools
import math

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from megatron_kl import loss_from_hidden, score_hidden
from megatron_kl.ops.fused_loss import score_with_loss
from megatron_kl.ops.hidden import Hidden
from megatron_kl.ops.request import Request
from tests.ops.test_distillation import ASKS, counts_of, shard_of
from tests.ops.test_hidden import Watch
from tests.support.distillation import FIELDS, Ask, Problem, divergence, flat_sets
from tests.support.ranks import on_ranks
from tests.support.scoring import BACKENDS, CPU_BACKENDS, DEVICE, check_grad, collectives

pytestmark = pytest.mark.gpu

ALL_ASKS = {**ASKS, "logprobs": Ask(), "sampled": Ask("sampled", "k2", entropy=True, temperature="tensor")}


def _curved_loss(results, factors):
    """Its upstream gradients depend on the scores, and it isn't 0 where they are."""
    terms = [results[name] for name in FIELDS[:-1] if results.get(name) is not None]
    terms = [term.sum(-1) if term.dim() == factors.dim() else term for term in terms]
    return sum(factors[..., index] * (term / 4).cos() for index, term in enumerate(terms))


def check_loss(problem, width, *, dtype=torch.float32, group=None, sequence_parallel=False, **modes):
    hidden, weight, ref_hidden, ref_weight = (
        problem.normal(*shape).to(dtype)
        for shape in [(*problem.shape, 8), (width, 8), (*problem.shape, 12), (width, 12)]
    )
    factors = problem.normal(*problem.shape, 4)
    leaves = [hidden.double().requires_grad_(), weight.double().requires_grad_()]
    expected = problem.expected(leaves[0] @ leaves[1].T, ref_hidden.double() @ ref_weight.double().T)
    wanted = _curved_loss(expected, factors)[problem.live].sum()
    wanted_hidden, wanted_weight = torch.autograd.grad(wanted, leaves)

    hidden[~problem.live] = ref_hidden[~problem.live] = factors[~problem.live] = math.nan
    along_sequence = group if sequence_parallel else None
    leaves = [shard_of(hidden, 0, along_sequence).requires_grad_(), shard_of(weight, 0, group).requires_grad_()]
    if problem.ask.reference == "dense":
        modes.update(ref_hidden=shard_of(ref_hidden, 0, along_sequence), ref_weight=shard_of(ref_weight, 0, group))
    loss, scores = loss_from_hidden(
        *leaves,
        problem.labels,
        lambda scores, factors: _curved_loss(vars(scores), factors),
        (factors,),
        **{"tp_group": group, "sequence_parallel": sequence_parallel, "chunk_size": 3, **problem.options, **modes},
    )
    problem.check_values(scores, expected)
    assert not scores.logprobs.requires_grad
    assert loss.item() == pytest.approx(wanted.item(), abs=1e-4)
    tolerance = max(2e-5, torch.finfo(dtype).eps)
    for factor, is_last in [(-0.5, False), (3, True)]:
        got_hidden, got_weight = torch.autograd.grad(factor * loss, leaves, retain_graph=not is_last)
        check_grad(got_hidden, factor * shard_of(wanted_hidden, 0, along_sequence), tolerance)
        check_grad(got_weight, factor * shard_of(wanted_weight, 0, group), tolerance)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", ALL_ASKS)
def test_against_float64(name, backend):
    check_loss(Problem(ALL_ASKS[name], (3, 3), 21), 24, backend=backend)


@pytest.mark.parametrize("name", ["sampled", "jsd and all", "tail jsd and all", "keep sets"])
def test_with_masked_rows_kept_or_counted_and_in_one_chunk(name):
    problem = Problem(ALL_ASKS[name], (3, 4), 21, seed=1)
    for modes in [{"drop_masked": False}, counts_of(problem), {"chunk_size": None}]:
        check_loss(problem, 24, **modes)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_in_half_precision_a_divergence_has_unrounded_logits(dtype):
    for name in ("jsd", "tail forward"):
        check_loss(Problem(ALL_ASKS[name], (3, 3), 21), 24, dtype=dtype)
    check_loss(Problem(ALL_ASKS["sampled"], (3, 3), 21), 24, dtype=dtype, fp32_logits=True)


def _operands(tokens=10, vocab=30, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    hidden, weight = (torch.randn(rows, 4, generator=generator).to(DEVICE, dtype) for rows in (tokens, vocab))
    labels = torch.randint(vocab, (tokens,), generator=generator).to(DEVICE)
    return hidden.requires_grad_(), weight.requires_grad_(), labels


def _logprobs(hidden, weight, labels):
    return (hidden.double() @ weight.double().T).log_softmax(-1).gather(-1, labels[..., None])[..., 0]


def _nll(scores):
    return -scores.logprobs


def _check_grads(got, wanted, leaves, tolerance=2e-5):
    for ours, exact in zip(torch.autograd.grad(got, leaves), torch.autograd.grad(wanted, leaves), strict=True):
        check_grad(ours, exact.double(), tolerance)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_under_autocast_the_logits_are_rounded_as_score_hidden_rounds_them(dtype):
    hidden, weight, labels = _operands()
    with torch.autocast(DEVICE, dtype):
        loss, scores = loss_from_hidden(hidden, weight, labels, _nll, chunk_size=4)
        torch.testing.assert_close(scores.logprobs, score_hidden(hidden, weight, labels).logprobs)
    _check_grads(loss, -_logprobs(hidden, weight, labels).sum(), [hidden, weight], 4 * torch.finfo(dtype).eps)


@pytest.mark.parametrize(("inside", "outside"), [(2.0**-30, 2.0**30), (2.0**30, 2.0**-30)])
def test_an_fp16_gradient_survives_until_the_loss_scale_is_known(inside, outside):
    hidden, weight, labels = _operands(dtype=torch.float16)
    factors = torch.tensor([1, 1, 1, 1, 0, 0, 0, 0, 8, 8], device=DEVICE)  # so each chunk has another scale
    loss, _ = loss_from_hidden(
        hidden, weight, labels, lambda scores, factors: inside * factors * scores.logprobs, [factors], chunk_size=4
    )
    _check_grads(loss * outside, (factors * _logprobs(hidden, weight, labels)).sum(), [hidden, weight], 4e-3)


@pytest.mark.parametrize("is_head_frozen", [False, True])
def test_whatever_else_the_loss_depends_on_gets_its_gradient(is_head_frozen):
    hidden, weight, labels = _operands()
    mask = torch.arange(10, device=DEVICE) % 3 > 0
    coef = torch.tensor(0.3, device=DEVICE, requires_grad=True)
    leaves = [hidden, coef] if is_head_frozen else [hidden, coef, weight]

    def total(logprobs, values):
        return (logprobs * values).square() * coef.exp()

    operands = (hidden.detach(), weight.detach()) if is_head_frozen else (hidden, weight)
    loss, _ = loss_from_hidden(
        *operands,
        labels,
        lambda scores, values: total(scores.logprobs, values),
        [hidden.mean(1)],
        mask=mask,
        chunk_size=4,
    )
    _check_grads(2 * loss, 2 * total(_logprobs(*operands, labels), hidden.mean(1))[mask].sum(), leaves)


def test_a_loss_that_ignores_the_scores_gives_the_head_a_gradient_of_0():
    hidden, weight, labels = _operands()
    loss, _ = loss_from_hidden(hidden, weight, labels, lambda scores, value: scores.mask * value, [0.5], chunk_size=4)
    loss.backward()
    assert (loss.item(), hidden.grad.any(), weight.grad.any()) == (5, False, False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_without_a_scored_token_every_gradient_is_0(dtype):
    hidden, weight, labels = _operands(dtype=dtype)
    coef = torch.ones((), device=DEVICE, requires_grad=True)
    loss, scores = loss_from_hidden(
        hidden, weight, torch.full_like(labels, -100), lambda scores: coef * scores.entropy + 1, entropy=True, top_k=2
    )
    assert (loss.item(), scores.entropy.shape, scores.top_ids.shape, scores.kl) == (0, (10,), (10, 2), None)
    assert not any(grad.any() for grad in torch.autograd.grad(loss, [hidden, weight, coef]))


def test_weight_grad_gets_the_scaled_gradient_in_each_backward_pass():
    hidden, weight, labels = _operands()
    buffer = torch.ones_like(weight)
    loss, _ = loss_from_hidden(hidden, weight, labels, _nll, chunk_size=4, weight_grad=buffer)
    assert (buffer == 1).all()
    (2 * loss).backward(retain_graph=True)
    loss.backward()
    assert weight.grad is None
    check_grad(buffer, 1 - 3 * torch.autograd.grad(_logprobs(hidden, weight, labels).sum(), weight)[0].double())


def _with_known_scale(hidden, weight, labels, buffer):
    """The hidden states are [s, b, H] and the labels [b, s], as in Megatron."""
    source = Hidden(hidden=hidden.view(5, 2, 4), weight=weight, weight_grad=buffer, chunk_size=4, transposed=True)
    request = Request(labels=labels.view(5, 2).T)
    scale = torch.tensor(0.25, device=DEVICE)
    return score_with_loss(source, request, _nll, (), vocab_size=None, tp_group=None, grad_scale=scale)


@pytest.mark.parametrize("into_buffer", [False, True])
def test_a_known_scale_lets_the_forward_pass_add_to_weight_grad(into_buffer):
    hidden, weight, labels = _operands()
    logprobs = _logprobs(hidden, weight, labels)
    wanted_hidden, wanted_weight = torch.autograd.grad(-logprobs.sum() / 4, [hidden, weight])
    buffer = torch.ones_like(weight) if into_buffer else None
    loss, scores = _with_known_scale(hidden, weight, labels, buffer)
    torch.testing.assert_close(scores.logprobs, logprobs.view(5, 2).T.float())
    after_forward = buffer - 1 if into_buffer else None
    (loss / 4).backward()
    check_grad(hidden.grad, wanted_hidden.double())
    check_grad(after_forward if into_buffer else weight.grad, wanted_weight.double())
    assert not into_buffer or (weight.grad is None and torch.equal(buffer - 1, after_forward))


@pytest.mark.skipif(DEVICE != "cpu", reason="a failed assertion on a GPU ends the process")
def test_a_known_scale_is_checked_and_allows_one_backward_pass():
    hidden, weight, labels = _operands()
    with pytest.raises(ValueError, match="made for another scale"):
        (_with_known_scale(hidden, weight, labels, torch.zeros_like(weight))[0] / 4.01).backward()
    loss = _with_known_scale(hidden, weight, labels, torch.zeros_like(weight))[0] / 4
    loss.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="only one backward pass"):
        loss.backward()


@pytest.mark.parametrize(
    ("estimator", "needs", "grad_mode", "gemms"),
    [
        ("k3", (True, True), True, 3),
        *[(estimator, (True, True), True, 4) for estimator in ("full", "forward", "jsd")],
        ("k3", (True, False), True, 2),
        ("jsd", (False, True), True, 3),
        ("k3", (True, True), False, 1),
        ("jsd", (True, True), False, 2),
    ],
)
def test_the_gemms_are_counted_and_one_chunk_is_held(estimator, needs, grad_mode, gemms):
    hidden, weight = torch.randn(100, 4, requires_grad=needs[0]), torch.randn(500, 4, requires_grad=needs[1])
    options = {"mask": torch.arange(100) % 2, "chunk_size": 10, "estimator": estimator}
    if estimator != "k3":
        options.update(ref_hidden=torch.randn(100, 4), ref_weight=torch.randn(500, 4))
    with Watch() as watch, torch.set_grad_enabled(grad_mode):
        loss, _ = loss_from_hidden(
            hidden,
            weight,
            torch.arange(100),
            lambda scores: scores.logprobs if scores.kl is None else scores.kl,
            **options,
        )
        assert loss.requires_grad == grad_mode
        if grad_mode:
            loss.backward()
    assert watch.work == gemms * 50 * 500 * 4
    assert watch.largest == 10 * 500


@pytest.mark.parametrize(
    ("with_set", "set_size", "rows_in_gemms"), [(40, 1, 4 * 10), (10, 1, 3 * 50), (40, 400, 3 * 50)]
)
def test_small_keep_sets_of_most_tokens_spare_their_gemms(with_set, set_size, rows_in_gemms):
    hidden, weight, labels = (value.cpu() for value in _operands(tokens=60, vocab=500))
    sets = [[(label + shift) % 500 for shift in range(set_size + 1)] for label in labels[:with_set].tolist()]
    keep = {name: values.cpu() for name, values in flat_sets([*sets, *[[]] * (60 - with_set)]).items()}
    mask = torch.arange(60) < 50
    factors = torch.linspace(-1, 2, 60)
    with Watch() as watch:
        loss, scores = loss_from_hidden(
            hidden, weight, labels, lambda scores, factors: factors * scores.logprobs, [factors], mask=mask, **keep
        )
        got = torch.autograd.grad(loss, [hidden, weight])
    assert watch.work == rows_in_gemms * 500 * 4

    logits = hidden.double() @ weight.double().T
    totals = [row[sets[index] if index < with_set else slice(None)].logsumexp(0) for index, row in enumerate(logits)]
    logprobs = mask * (logits.gather(1, labels[:, None])[:, 0] - torch.stack(totals))
    assert not scores.logprobs.requires_grad
    check_grad(scores.logprobs, logprobs)
    for ours, wanted in zip(got, torch.autograd.grad((factors * logprobs).sum(), [hidden, weight]), strict=True):
        check_grad(ours, wanted.double())


@pytest.mark.parametrize("knows_scale", [False, True])
def test_with_small_keep_sets_another_tensor_gets_its_gradient_unless_the_scale_is_known(knows_scale):
    hidden, weight, labels = (value.cpu() for value in _operands(vocab=500))
    sets = torch.stack([labels, (labels + 1) % 500], dim=1)
    request = Request(labels=labels, keep_ids=sets.flatten(), keep_offsets=torch.arange(0, 21, 2))
    coef = torch.tensor(0.3, requires_grad=True)
    source = Hidden(hidden=hidden, weight=weight, weight_grad=torch.zeros_like(weight))
    options = {"vocab_size": None, "tp_group": None, "grad_scale": torch.tensor(2.0) if knows_scale else None}
    with Watch() as watch:
        loss, _ = score_with_loss(source, request, lambda scores: coef * scores.logprobs, (), **options)
        (2 * loss).backward()
    wanted = 2 * coef * (hidden.double() @ weight.double().T).gather(1, sets).log_softmax(1)[:, 0].sum()
    wanted_weight, wanted_coef = torch.autograd.grad(wanted, [weight, coef])
    assert (watch.work, 2 * loss.item()) == (0, pytest.approx(wanted.item()))
    check_grad(source.weight_grad, wanted_weight.double())
    assert coef.grad is None if knows_scale else coef.grad.item() == pytest.approx(wanted_coef.item())


def test_the_gradient_overwrites_the_logits():
    hidden, weight, labels = (value.cpu() for value in _operands(tokens=40, vocab=500))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        loss_from_hidden(hidden, weight, labels, _nll, chunk_size=10)[0].backward()
    assert sum(event.self_cpu_memory_usage >= 10 * 500 * 4 for event in profile.events()) == 1


def test_inside_a_checkpoint_it_runs_twice_and_no_more():
    hidden, weight, labels = _operands()
    calls = []

    def head(hidden):
        calls.append(1)
        return loss_from_hidden(hidden.tanh(), weight, labels, lambda scores: scores.logprobs.square(), chunk_size=4)[0]

    loss = checkpoint(head, hidden, use_reentrant=False)
    _check_grads(loss, _logprobs(hidden.tanh(), weight, labels).square().sum(), [hidden, weight])
    assert len(calls) == 2


def test_under_torch_compile_it_runs_between_two_graphs():
    hidden, weight, labels = _operands()
    ref_hidden = hidden.detach().flip(0)

    def step(hidden, weight):
        reference = {"ref_hidden": ref_hidden, "ref_weight": weight.detach(), "estimator": "jsd"}
        loss, scores = loss_from_hidden(hidden.tanh(), weight, labels, lambda s: s.kl, chunk_size=4, **reference)
        return loss / scores.mask.sum()

    p, q = ((each.double() @ weight.double().T).log_softmax(1) for each in (hidden.tanh(), ref_hidden))
    torch.compiler.reset()
    loss = torch.compile(step, backend="aot_eager")(hidden, weight)
    assert "Compiled" in type(loss.grad_fn).__name__
    _check_grads(loss, divergence(p, q.detach(), "jsd") / 10, [hidden, weight])
    torch.compiler.reset()
    with pytest.raises(RuntimeError, match="loss_from_hidden runs backward passes"):
        torch.compile(step, backend="aot_eager", fullgraph=True)(hidden, weight)


def _tensor_parallel():
    group = dist.group.WORLD
    names = ("sampled", "jsd and all", "tail jsd and all", "keep sets")
    for backend, split, name in itertools.product(CPU_BACKENDS, (False, True), names):
        if backend != "triton" or (split and name == "jsd and all"):
            check_loss(Problem(ALL_ASKS[name], (4, 2), 21), 24, backend=backend, group=group, sequence_parallel=split)
    check_loss(Problem(ASKS["keep sets"], (4, 2), 997), 1000, group=group, sequence_parallel=True)  # without GEMMs
    check_loss(Problem(ASKS["forward"], (4, 2), 21), 24, dtype=torch.float16, group=group, sequence_parallel=True)
    for live, chunks in [(0, 1), (1, 4)]:
        hidden, weight = torch.ones(8, 2, requires_grad=True), torch.ones(3, 2, requires_grad=True)
        options = {"mask": torch.full([8], live), "tp_group": group, "chunk_size": 2}
        with collectives() as made:
            loss_from_hidden(hidden, weight, torch.arange(8) % 6, _nll, **options)[0].backward()
        assert made == ["c10d::_allgather_base_"] * chunks + ["c10d::allreduce_"]
    with pytest.raises(ValueError, match="loss_from_hidden was called without tp_group"):
        loss_from_hidden(hidden, weight, torch.arange(8) % 3, _nll)


@pytest.mark.slow_on_gpu
def test_tensor_and_sequence_parallel_with_one_gather_a_chunk():
    on_ranks(2, _tensor_parallel)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"per_token": lambda scores: scores.logprobs.sum()}, ValueError, r"of 2 tokens it returned shape \(\)"),
        ({"per_token": lambda scores: scores.logprobs[:, None]}, ValueError, r"returned shape \(2, 1\)"),
        ({"per_token": lambda scores: scores.kl}, ValueError, "one loss for each token, got NoneType"),
        ({"per_token": lambda scores: scores.mask}, ValueError, "got torch.bool"),
        ({"per_token": torch.zeros(2)}, ValueError, "per_token must be a function"),
        ({"per_token_args": torch.zeros(2)}, ValueError, "must be a tuple"),
        ({"per_token_args": [None, torch.zeros(3)]}, ValueError, r"per_token_args\[1\] has shape \(3,\)"),
        ({"per_token_args": [[1.0, 2.0]]}, ValueError, "a tensor, a number or None, got list"),
        ({"transposed": True}, TypeError, "transposed"),
        ({"chunk_size": 0}, ValueError, "chunk_size"),
        ({"num_with_set": 1}, ValueError, "num_with_set needs num_scored"),
        ({"num_scored": 1}, ValueError, "num_scored"),
        ({"labels": torch.tensor([0, 4])}, ValueError, "outside the vocabulary"),
        ({"estimator": "full"}, ValueError, "goes with ref_hidden and ref_weight"),
    ],
)
def test_bad_input(change, error, message):
    good = {"hidden": torch.zeros(2, 3), "weight": torch.zeros(4, 3), "labels": torch.arange(2), "per_token": _nll}
    with pytest.raises(error, match=message):
        loss_from_hidden(**{**good, **change})
