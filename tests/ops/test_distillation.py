"""Dense and top-k divergences, picked ids, the top k and keep sets, against float64."""

import math
import warnings

import pytest
import torch
import torch.distributed as dist
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from megatron_kl import _support, score_hidden, score_logits
from megatron_kl.ops.checks import check_inputs
from megatron_kl.ops.gathered.arrange import arrange_and_validate
from megatron_kl.ops.request import Request
from tests.support.distillation import FIELDS, Ask, Problem, divergence, flat_sets, top_k_divergence
from tests.support.ranks import on_ranks
from tests.support.scoring import BACKENDS, DEVICE, check_grad, collectives, groups_of

pytestmark = pytest.mark.gpu

EVERYTHING = {"entropy": True, "ids": True, "top_k": 3, "keep": True, "softcap": 4.0, "temperature": "tensor"}
ASKS = {
    "forward": Ask("dense", "forward"),
    "jsd": Ask("dense", "jsd", beta=0.2),
    "reverse and all": Ask("dense", "reverse", **EVERYTHING),
    "forward and all": Ask("dense", "forward", **EVERYTHING),
    "jsd and all": Ask("dense", "jsd", beta=0.9, **EVERYTHING),
    "tail forward": Ask("tail", "forward"),
    "tail reverse": Ask("tail", "full", entropy=True),
    "tail jsd and all": Ask("tail", "jsd", beta=0.3, **EVERYTHING),
    "renormalized jsd": Ask("renormalize", "jsd"),
    "truncated reverse": Ask("truncate", "full", top_k=11),
    "sampled rest and all": Ask("sampled rest", "full", **{**EVERYTHING, "keep": False}),
    "ids": Ask("sampled", "k2", ids=True),
    "top k": Ask(top_k=4),
    "keep sets": Ask("sampled", "k2", keep=True, softcap=4.0),
    "keep sets and all": Ask("sampled", "k2", **EVERYTHING),
}


def shard_of(tensor, dim, group):
    return tensor if group is None else tensor.chunk(group.size(), dim)[group.rank()]


def check_logits(problem, width, *, backend, dtype=torch.float32, group=None, inplace=True, spoil=None):
    """Whole halves give many ties. The op gets a transposed view, with NaN in masked rows and in the padding."""
    both = (4 * problem.normal(2, *problem.shape[::-1], width)).round().div(2).to(dtype).transpose(1, 2)
    if spoil is not None:
        spoil(*both)
    both[:, ~problem.live] = math.nan
    both[..., problem.vocab :] = math.nan
    whole = both[0].double().requires_grad_()
    expected = problem.expected(whole, both[1])
    (wanted,) = torch.autograd.grad(problem.loss(expected), whole)

    logits, ref_logits = (shard_of(each, -1, group) for each in both)
    logits = logits.detach().requires_grad_()
    dense = {"ref_logits": ref_logits} if problem.ask.reference == "dense" else {}
    shared = {"backend": backend, "tp_group": group, "inplace": inplace}
    scores = score_logits(logits.clone(), problem.labels, **problem.options, **dense, **shared)
    problem.check_values(scores, expected)
    check_grad(torch.autograd.grad(problem.loss(vars(scores)), logits)[0], shard_of(wanted, -1, group))
    return scores


def check_hidden(problem, width, *, backend, group=None, sequence_parallel=False, **modes):
    hidden, weight = problem.normal(*problem.shape, 8), problem.normal(width, 8)
    ref_hidden, ref_weight = problem.normal(*problem.shape, 12), problem.normal(width, 12)
    leaves = [hidden.double().requires_grad_(), weight.double().requires_grad_()]
    expected = problem.expected(leaves[0] @ leaves[1].T, ref_hidden.double() @ ref_weight.double().T)
    wanted_hidden, wanted_weight = torch.autograd.grad(problem.loss(expected), leaves)

    hidden[~problem.live] = math.nan
    along_sequence = group if sequence_parallel else None
    leaves = [shard_of(hidden, 0, along_sequence).requires_grad_(), shard_of(weight, 0, group).requires_grad_()]
    if problem.ask.reference == "dense":
        modes.update(ref_hidden=shard_of(ref_hidden, 0, along_sequence), ref_weight=shard_of(ref_weight, 0, group))
    shared = {"backend": backend, "tp_group": group, "sequence_parallel": sequence_parallel}
    scores = score_hidden(*leaves, problem.labels, **problem.options, **shared, **modes)
    problem.check_values(scores, expected)
    got_hidden, got_weight = torch.autograd.grad(problem.loss(vars(scores)), leaves)
    check_grad(got_hidden, shard_of(wanted_hidden, 0, along_sequence))
    check_grad(got_weight, shard_of(wanted_weight, 0, group))


def counts_of(problem):
    live = problem.live.flatten().tolist()
    with_set = sum(bool(kept) for kept, is_live in zip(problem.sets, live, strict=True) if is_live)
    return {"num_scored": sum(live), "num_with_set": with_set if problem.ask.keep else None}


P = [0.1, 0.2, 0.3, 0.4]
Q = [0.5, 0.2, 0.25, 0.05]
DENSE = {"ref_logits": torch.tensor([Q]).log()}
TOP_2 = {"ref_top_ids": torch.tensor([[0, 2]]), "ref_top_logprobs": torch.tensor([[0.5, 0.25]]).log()}
KEPT = {"keep_ids": torch.tensor([1, 2]), "keep_offsets": torch.tensor([0, 2])}
PICKED = {"ids": torch.tensor([[0, 2]])}
FORWARD = {"estimator": "forward"}


def _teacher_renormalized(scores):
    q = torch.tensor([2 / 3, 1 / 3], device=DEVICE)
    return (q * (q.log() - scores.id_logprobs)).sum()


def _clamped(scores):
    q = TOP_2["ref_top_logprobs"].to(DEVICE)
    return (q.exp() * (q.clamp(min=-2) - scores.id_logprobs.clamp(min=-2))).sum()


WORKED = [
    (P, {**DENSE, **FORWARD}, "kl", 0.655166, [-0.4, 0, 0.05, 0.35]),
    (P, {**DENSE, "estimator": "jsd", "jsd_beta": 0}, "kl", 0.655166, [-0.4, 0, 0.05, 0.35]),
    (P, {**DENSE, "estimator": "reverse"}, "kl", 0.725529, [-0.233497, -0.145106, -0.162962, 0.541565]),
    (P, {**DENSE, "estimator": "jsd", "jsd_beta": 1}, "kl", 0.725529, [-0.233497, -0.145106, -0.162962, 0.541565]),
    (P, {**DENSE, "estimator": "jsd", "jsd_beta": 0.1}, "kl", 0.056791, [-0.031004, -0.001444, 0.002372, 0.030076]),
    (P, {**DENSE, "estimator": "jsd"}, "kl", 0.151385, None),
    (P, {**TOP_2, **FORWARD, "rest": "truncate"}, "kl", 0.759139, [-0.425, 0.15, -0.025, 0.3]),
    (P, PICKED, _clamped, 0.607846, None),
    (Q, {**TOP_2, **FORWARD, "rest": "truncate"}, "kl", 0, [-0.125, 0.15, -0.0625, 0.0375]),
    (P, {**TOP_2, **FORWARD, "rest": "renormalize"}, "kl", 0.383576, [-0.416667, 0, 0.416667, 0]),
    (P, {**TOP_2, "estimator": "full", "rest": "renormalize"}, "kl", 0.362990, None),
    (P, {**TOP_2, **FORWARD}, "kl", 0.540271, [-0.4, 0.116667, 0.05, 0.233333]),
    (P, {**TOP_2, "estimator": "full"}, "kl", 0.419034, None),
    (P, PICKED, _teacher_renormalized, 1.299867, [-0.566667, 0.2, -0.033333, 0.4]),
    (P, KEPT, "logprobs", -0.510826, [0, -0.4, 0.4, 0]),
    (
        [1.0, 2, 3, 4],
        {"softcap": 1, "temperature": 0.5},
        "logprobs",
        -1.115556,
        [-0.132336, -0.281198, 0.484032, -0.171145],
    ),
]


def _worked_examples(backend, group=None):
    for p, options, result, value, gradient in WORKED:
        logits = shard_of(torch.tensor([p], device=DEVICE).log(), 1, group).requires_grad_()
        options = {name: x.to(DEVICE) if isinstance(x, torch.Tensor) else x for name, x in options.items()}
        if "ref_logits" in options:
            options["ref_logits"] = shard_of(options["ref_logits"], 1, group)
        scores = score_logits(logits, torch.tensor([2], device=DEVICE), backend=backend, tp_group=group, **options)
        got = result(scores) if callable(result) else getattr(scores, result).sum()
        assert got.item() == pytest.approx(value, abs=1e-6)
        if gradient is not None:
            wanted = shard_of(torch.tensor([gradient], device=DEVICE), 1, group)
            torch.testing.assert_close(torch.autograd.grad(got, logits)[0], wanted, atol=1e-6, rtol=0)


@pytest.mark.parametrize("backend", BACKENDS)
def test_worked_examples(backend):
    _worked_examples(backend)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", ASKS)
def test_from_logits(name, backend):
    """A row has several blocks of every back end, and a part of one."""
    check_logits(Problem(ASKS[name], (2, 3), 8300), 8320, backend=backend, dtype=torch.bfloat16)


@pytest.mark.slow_on_gpu
@pytest.mark.parametrize("name", ASKS)
@pytest.mark.parametrize(
    "modes", [{}, {"recompute": True, "chunk_size": 3}, {"drop_masked": False, "recompute": True, "chunk_size": 5}]
)
def test_from_hidden_states(name, modes):
    check_hidden(Problem(ASKS[name], (4, 3), 21), 24, backend="auto", **modes)


@pytest.mark.parametrize("name", ["jsd", "keep sets", "keep sets and all"])
def test_counts_that_the_host_knows(name):
    problem = Problem(ASKS[name], (4, 3), 21)
    counts = counts_of(problem)
    check_hidden(problem, 24, backend="auto", **counts)
    if DEVICE == "cpu":  # a GPU asserts, and can't go on
        for error in (-1, 1):
            with pytest.raises(ValueError, match="doesn't fit the tokens"):
                check_hidden(problem, 24, backend="auto", **{**counts, "num_scored": counts["num_scored"] + error})


@pytest.mark.parametrize("backend", BACKENDS)
def test_chunks_on_every_back_end(backend):
    for name in ("jsd and all", "tail jsd and all"):
        check_hidden(Problem(ASKS[name], (2, 3), 21), 24, backend=backend, recompute=True, chunk_size=2)


def _tensor_parallel():
    """At TP=4 the last shard is all padding, and the one before it has fewer tokens than the top k."""
    pair, world = groups_of(2, 4)
    _worked_examples("auto", pair)
    for group in (pair, world):
        for name, ask in ASKS.items():
            scores = check_logits(Problem(ask, (4, 2), 18), 32, backend="native", group=group)
            mine = [x.detach() for x in vars(scores).values() if x is not None]
            first = [mine]
            dist.broadcast_object_list(first, group=group, group_src=0)
            assert all(map(torch.equal, mine, first[0])), name
            check_hidden(Problem(ask, (4, 2), 18), 32, backend="torch", group=group, sequence_parallel=group is pair)
    for name in ("forward and all", "jsd and all", "tail jsd and all"):
        check_logits(Problem(ASKS[name], (2, 2), 18), 32, backend="triton", group=world)

    for name, rounds in {
        "forward and all": 1,
        "jsd and all": 2,
        "tail jsd and all": 1,
        "keep sets": 1,
        "sampled rest and all": 1,
    }.items():
        problem = Problem(ASKS[name], (4, 2), 18)
        hidden, weight = problem.normal(4, 2, 8), problem.normal(8, 8).requires_grad_()
        dense = problem.ask.reference == "dense"
        options = {"tp_group": world, **problem.options}
        of_logits = {"ref_logits": hidden} if dense else {}
        of_hidden = {"ref_hidden": hidden, "ref_weight": hidden.view(8, 8)} if dense else {}
        with collectives() as forward:
            first = score_logits(hidden @ weight.T, problem.labels, **options, **of_logits)
            second = score_hidden(hidden, weight, problem.labels, recompute=True, chunk_size=2, **options, **of_hidden)
        with collectives() as backward:
            (problem.loss(vars(first)) + problem.loss(vars(second))).backward()
        assert forward == ["c10d::_allgather_base_"] * 2 * rounds
        assert backward == []

    for options, message in BAD_VALUES:
        with pytest.raises(ValueError, match=message):
            score_logits(torch.zeros(2, 2), torch.tensor([1, 2]), vocab_size=5, tp_group=world, **options)
    with pytest.raises(ValueError, match="shards must line up"):
        score_logits(torch.zeros(1, 2), torch.tensor([1]), ref_logits=torch.zeros(1, 3), tp_group=world, **FORWARD)


@pytest.mark.skipif(DEVICE != "cpu", reason="the ranks share the CPU")
@pytest.mark.slow
def test_tensor_parallel():
    on_ranks(4, _tensor_parallel)


def _asks():
    extras = {
        "entropy": st.booleans(),
        "ids": st.booleans(),
        "keep": st.booleans(),
        "top_k": st.none() | st.integers(1, 2),
        "softcap": st.none() | st.just(3.0),
        "temperature": st.sampled_from([1.0, 0.4, "tensor"]),
    }
    divergences = st.sampled_from(["full", "forward"])
    return st.one_of(
        st.builds(Ask, st.sampled_from([None, "sampled"]), st.just("k2"), **extras),
        st.builds(Ask, st.sampled_from(["dense", "tail", "renormalize", "truncate"]), divergences, **extras),
        st.builds(
            Ask, st.sampled_from(["dense", "tail", "renormalize"]), st.just("jsd"), st.floats(0.01, 0.99), **extras
        ),
    )


@pytest.mark.slow_on_gpu
@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    ask=_asks(),
    shape=st.tuples(st.integers(1, 3), st.integers(1, 3)),
    vocab=st.integers(2, 70),
    padding=st.integers(0, 9),
    backend=st.sampled_from(BACKENDS),
    dtype=st.sampled_from([torch.float32, torch.float16]),
    inplace=st.booleans(),
    seed=st.integers(0, 999),
)
def test_any_combination(ask, shape, vocab, padding, backend, dtype, inplace, seed):
    problem = Problem(ask, shape, vocab, seed)
    assume(problem.live.any())
    check_logits(problem, vocab + padding, backend=backend, dtype=dtype, inplace=inplace)


def value_and_gradient(logits, label, backend, **options):
    logits = logits.float().to(DEVICE).requires_grad_()
    options = {name: x[None].to(DEVICE) if isinstance(x, torch.Tensor) else x for name, x in options.items()}
    kl = score_logits(logits[None], torch.tensor([label], device=DEVICE), backend=backend, **options).kl[0]
    return kl.double().cpu(), torch.autograd.grad(kl, logits)[0].double().cpu()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("estimator", ["full", "forward", "jsd"])
@pytest.mark.parametrize(("tail", "ref_tail"), [(1e-7, 1e-2), (1e-7, 3e-7), (1e-2, 1e-7), (1e-60, 1e-2)])
def test_a_small_tail_keeps_its_digits(backend, estimator, tail, ref_tail):
    """Every entry of the gradient is right by its own size, and so is a value as small as the tails."""
    noise = torch.randn(500, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    logits = torch.cat([noise.new_tensor([0.0]), noise.log_softmax(0) + math.log(tail)]).add(12).float()
    given_top = {"ref_top_ids": torch.tensor([0]), "ref_top_logprobs": torch.tensor([math.log1p(-ref_tail)])}
    whole = logits.double().requires_grad_()
    wanted = top_k_divergence(whole.log_softmax(0), *given_top.values(), estimator)
    for label in (0, 7):
        value, gradient = value_and_gradient(logits, label, backend, estimator=estimator, **given_top)
        torch.testing.assert_close(value, wanted, rtol=1e-5, atol=0)
        torch.testing.assert_close(
            gradient, torch.autograd.grad(wanted, whole, retain_graph=True)[0], rtol=3e-5, atol=1e-15
        )


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("estimator", ["full", "forward", "jsd"])
@pytest.mark.parametrize(("ours", "theirs"), [([1, 4], [1, 4]), ([1, 4], [1]), ([1], [1, 4]), ([0, 1], [0, 5])])
def test_minus_infinity_on_either_side(backend, estimator, ours, theirs):
    """The label is 0, which the last case rules out on both sides. An infinite reverse KL has no gradient.

    A top-k reference's entries of -inf are dropped.
    """
    logits, ref_logits = torch.randn(2, 7, generator=torch.Generator().manual_seed(0)).unbind()
    logits[ours] = -math.inf
    ref_logits[theirs] = -math.inf
    q = ref_logits.double().log_softmax(0)
    ids = torch.tensor([1, 2, 4, 5])
    kept = ids[q[ids].isfinite()]
    for reference in ({"ref_logits": ref_logits}, {"ref_top_ids": ids, "ref_top_logprobs": q[ids]}):
        whole = logits.double().requires_grad_()
        p = whole.log_softmax(0)
        wanted = (
            divergence(p, q, estimator) if "ref_logits" in reference else top_k_divergence(p, kept, q[kept], estimator)
        )
        value, gradient = value_and_gradient(logits, 0, backend, estimator=estimator, **reference)
        torch.testing.assert_close(value, wanted, rtol=0, atol=1e-6)
        if wanted.isfinite() or estimator == "forward":
            torch.testing.assert_close(gradient, torch.autograd.grad(wanted, whole)[0], rtol=0, atol=1e-6)


@pytest.mark.parametrize("rest", ["tail", "renormalize", "truncate"])
@pytest.mark.parametrize("nothing", [-math.inf, -9999.0, torch.finfo(torch.float32).min])
def test_a_top_k_entry_without_probability_is_padding(rest, nothing):
    """The last entry pads with an id that is there already."""
    logits = torch.randn(7, generator=torch.Generator().manual_seed(0))
    logprobs = torch.tensor([-1.0, nothing, -2.0, nothing])
    got, wanted = (
        value_and_gradient(logits, 3, "auto", estimator="full", rest=rest, ref_top_ids=ids, ref_top_logprobs=logprobs)
        for ids in torch.tensor([[1, 3, 4, 1], [1, -1, 4, -1]])
    )
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("estimator", ["full", "forward", "jsd"])
def test_a_top_k_that_leaves_no_tail_gives_the_dense_result(backend, estimator):
    """It has the whole vocabulary, or all that either model allows. Rounding leaves a little above or below 1."""
    for seed, ruled_out in enumerate([0, 0, 2, 2]):
        logits, ref_logits = torch.randn(2, 9, generator=torch.Generator().manual_seed(seed)).unbind()
        logits[:ruled_out] = ref_logits[:ruled_out] = -math.inf
        top = {"ref_top_ids": torch.arange(ruled_out, 9), "ref_top_logprobs": ref_logits.log_softmax(0)[ruled_out:]}
        wanted = value_and_gradient(logits, 3, backend, estimator=estimator, ref_logits=ref_logits)
        got = value_and_gradient(logits, 3, backend, estimator=estimator, entropy=True, **top)
        torch.testing.assert_close(got, wanted, rtol=0, atol=2e-6)


def test_a_tail_that_rounding_took_away_is_finite():
    top = {"ref_top_ids": torch.tensor([0]), "ref_top_logprobs": torch.tensor([0.0])}
    value, gradient = value_and_gradient(torch.zeros(2), 0, "auto", estimator="full", **top)
    assert value.item() == pytest.approx(0.5 * math.log(0.5) + 0.5 * math.log(0.5 / 1e-8))
    assert gradient.isfinite().all()


def test_the_top_k_breaks_ties_by_id():
    logits = torch.tensor([[-0.0, -math.inf, 0.0, -math.inf, -0.0, 9.0]], device=DEVICE)
    scores = score_logits(logits, torch.tensor([0], device=DEVICE), top_k=5, vocab_size=5)
    assert scores.top_ids.tolist() == [[0, 2, 4, 1, 3]]
    assert scores.top_logprobs[0].tolist() == pytest.approx([-math.log(3)] * 3 + [-math.inf] * 2)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("ref_width", [21, 40])
def test_a_reference_padded_to_another_width(backend, ref_width):
    for estimator in ("full", "forward", "jsd"):
        problem = Problem(Ask("dense", estimator), (2, 2), 21)
        hidden, weight, ref_weight = problem.normal(2, 2, 8), problem.normal(24, 8), problem.normal(ref_width, 8)
        hidden.requires_grad_()
        ref_logits = hidden.detach() @ ref_weight.T
        expected = problem.expected(hidden.double() @ weight.double().T, ref_logits)
        (wanted,) = torch.autograd.grad(problem.loss(expected), hidden)
        options = {"backend": backend, **problem.options}
        for scores in (
            score_logits(hidden @ weight.T, problem.labels, ref_logits=ref_logits, **options),
            score_hidden(hidden, weight, problem.labels, ref_hidden=hidden.detach(), ref_weight=ref_weight, **options),
        ):
            problem.check_values(scores, expected)
            check_grad(torch.autograd.grad(problem.loss(vars(scores)), hidden)[0], wanted.double())


def test_keep_sets_alone_touch_only_their_rows_and_run_no_gemm():
    sets = [[3, 5], [7], [5, 3, 9]]
    labels = torch.tensor([3, 7, 9], device=DEVICE)
    hidden, weight = torch.randn(2, 12, 8, device=DEVICE).bfloat16()
    hidden = hidden[:3].requires_grad_()
    weight[[0, 1, 2, 4, 6, 8, 10, 11]] = math.nan
    main_grad = torch.ones(12, 8, device=DEVICE)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        scores = score_hidden(
            hidden, weight.requires_grad_(), labels, fp32_logits=True, weight_grad=main_grad, **flat_sets(sets)
        )
        scores.logprobs.sum().backward()
    assert not [event.name for event in profile.events() if "mm" in event.name]

    leaves = [x.detach().double().nan_to_num().requires_grad_() for x in (hidden, weight)]
    logits = leaves[0] @ leaves[1].T
    wanted = torch.stack([logits[row, labels[row]] - logits[row, ids].logsumexp(0) for row, ids in enumerate(sets)])
    wanted.sum().backward()
    torch.testing.assert_close(scores.logprobs, wanted.float())
    check_grad(hidden.grad, leaves[0].grad)
    check_grad(main_grad, leaves[1].grad + 1)


@pytest.mark.parametrize("name", ASKS)
@pytest.mark.parametrize("shape", [(0, 2), (2, 2)])
def test_nothing_to_score(name, shape):
    problem = Problem(ASKS[name], shape, 21)
    problem.options["mask"] = torch.zeros(shape, device=DEVICE)
    hidden, weight = problem.normal(*shape, 8).requires_grad_(), problem.normal(24, 8).requires_grad_()
    dense = problem.ask.reference == "dense"
    of_logits = {"ref_logits": problem.normal(*shape, 24)} if dense else {}
    of_hidden = {"ref_hidden": hidden.detach(), "ref_weight": weight.detach()} if dense else {}
    for scores in (
        score_logits(hidden @ weight.T, problem.labels, **problem.options, **of_logits),
        score_hidden(hidden, weight, problem.labels, **problem.options, **of_hidden),
    ):
        results = [x for x in vars(scores).values() if x is not None]
        assert all(x.shape[:2] == shape for x in results)
        assert not any(x.any() for x in [*results, *torch.autograd.grad(problem.loss(vars(scores)), [hidden, weight])])


def _top(ids, probabilities):
    return {"ref_top_ids": torch.tensor(ids), "ref_top_logprobs": torch.tensor(probabilities).log(), **FORWARD}


def _keep(ids, offsets):
    return {"keep_ids": torch.tensor(ids), "keep_offsets": torch.tensor(offsets)}


# For the labels [1, 2] in a vocabulary of 5.
BAD_VALUES = [
    ({"ids": torch.tensor([[0], [5]])}, "an id in ids is outside the vocabulary of 5 tokens .*: got 5"),
    ({"ids": torch.tensor([[0], [-100]])}, "pad with -1.*got -100"),
    (_top([[0], [7]], [[0.5], [0.5]]), "an id in ref_top_ids is outside"),
    (_top([[0, 1], [0, 1]], [[0.5, 0.5], [0.5, 0.55]]), "must sum to at most 1 .* got 1.0[45]"),
    (_top([[0], [0]], [[0.5], [math.nan]]), "must sum to at most 1 .* got nan"),
    (_top([[0, 1], [3, 3]], [[0.5, 0.1], [0.5, 0.1]]), "repeats an id with another logprob .* got 3"),
    (_keep([1, 2, 5], [0, 1, 3]), "an id in keep_ids is outside"),
    (_keep([1, 2, 1], [0, 2, 3]), "a label is outside its keep set: got 2"),
    (_keep([1, 1, 2], [1, 2, 3]), "must start at 0"),
    (_keep([1, 2, 3], [0, 1, 2]), "must end at the 3 keep_ids: got 2"),
    (_keep([1, 2], [0, 3, 2]), "must never decrease"),
]
BAD_SHAPES = [
    (_keep([1, 2], [0, 2]), "2 labels need 3 offsets"),
    (_keep([[1], [2]], [0, 1, 2]), "keep_ids must be flat"),
    ({"keep_ids": torch.tensor([1, 2])}, "go together"),
    ({"ref_top_ids": torch.tensor([[1], [2]])}, "go together"),
    ({"ids": torch.tensor([1, 2])}, r"must be labels' \(2,\) and K"),
    ({"ids": torch.ones(2, 1)}, "must have dtype int64 or int32"),
]
BAD_OPTIONS = [
    ({**_top([[0], [0]], [[0.5], [0.5]]), "estimator": "k3"}, "'k3' is sampled.* goes with .* ref_top_ids"),
    ({**_top([[0], [0]], [[0.5], [0.5]]), "estimator": "jsd", "rest": "truncate"}, "JSD can't truncate"),
    ({**_top([[0], [0]], [[0.5], [0.5]]), "ref_logits": torch.zeros(2, 8)}, "one reference"),
    ({"estimator": "jsd"}, "estimator='jsd' goes with ref_logits"),
    ({"jsd_beta": 1.5}, "from 0 to 1"),
    ({"jsd_beta": math.nan}, "from 0 to 1"),
    ({"rest": "drop"}, "rest must be one of"),
    ({"top_k": 6}, "only 5 tokens"),
    ({"top_k": 0}, "top_k must be an integer"),
    ({"ref_logits": torch.zeros(2, 4), **FORWARD}, "same tokenizer"),
    ({"ref_logits": torch.zeros(2, 9), "vocab_size": None, **FORWARD}, "pass the true vocab_size"),
]


@pytest.mark.parametrize(("options", "message"), BAD_VALUES + BAD_SHAPES + BAD_OPTIONS)
def test_bad_input_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        score_logits(torch.zeros(2, 8), torch.tensor([1, 2]), **{"vocab_size": 5, **options})


def test_bad_values_can_be_found_ahead_of_the_ops_on_any_device():
    labels = torch.tensor([1, 2], device=DEVICE)

    def request(options):
        inputs = {name: x.to(DEVICE) for name, x in options.items() if name != "estimator"}
        return Request(labels=labels, vocab_size=5, **inputs)

    for options, message in BAD_SHAPES:
        with pytest.raises(ValueError, match=message):
            check_inputs(request(options))
    for options, _ in BAD_VALUES:
        _, is_valid = arrange_and_validate(request(options))
        assert not is_valid
    problem = Problem(ASKS["tail jsd and all"], (4, 3), 21)
    names = ("ids", "ref_top_ids", "ref_top_logprobs", "keep_ids", "keep_offsets")
    inputs = {name: problem.options[name] for name in names}
    _, is_valid = arrange_and_validate(
        Request(labels=problem.labels, mask=problem.live, vocab_size=21, **inputs).flattened()
    )
    assert is_valid


@pytest.mark.slow_on_gpu
@pytest.mark.parametrize("compiled", [False, True])
def test_a_reference_that_requires_a_gradient_gets_one_warning_or_is_refused(compiled, monkeypatch):
    monkeypatch.setattr(_support, "_warned", set())

    def kl(logits, ref_logits):
        return score_logits(logits, torch.tensor([0]), ref_logits=ref_logits, estimator="full").kl

    kl = torch.compile(kl, fullgraph=True, backend="eager") if compiled else kl
    teacher, student = torch.zeros(1, 3), torch.zeros(1, 3, requires_grad=True)
    for arguments, count in [((student, teacher), 0), ((student, student), 1), ((student, student), 0)]:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            kl(*arguments)
        assert sum("estimator='forward'" in str(warning.message) for warning in caught) == count
    # Alone in requiring one, it has been swapped with the policy. Dynamo raises an error of its own, which quotes ours.
    with pytest.raises(RuntimeError if compiled else ValueError, match="don't swap the arguments"):
        kl(teacher, student)


@pytest.mark.parametrize("options", [{"jsd_beta": 0.1}, {"rest": "truncate"}])
def test_an_option_without_effect_gets_a_warning(options, monkeypatch):
    monkeypatch.setattr(_support, "_warned", set())
    with pytest.warns(UserWarning, match="has no effect"):
        score_logits(torch.zeros(1, 4), torch.tensor([0]), **DENSE, **FORWARD, **options)


def test_swapped_models_are_refused():
    with pytest.raises(ValueError, match="don't swap the arguments"):
        score_logits(
            torch.zeros(1, 4), torch.tensor([0]), ref_logits=torch.ones(1, 4, requires_grad=True), estimator="full"
        )


def test_a_tail_from_half_precision_is_refused_for_the_reverse_kl_and_otherwise_gets_a_warning(monkeypatch):
    monkeypatch.setattr(_support, "_warned", set())
    top = {**TOP_2, "ref_top_logprobs": TOP_2["ref_top_logprobs"].bfloat16()}
    with pytest.warns(UserWarning, match="half precision"):
        score_logits(torch.zeros(1, 4), torch.tensor([0]), **top, **FORWARD)
    with pytest.raises(ValueError, match="half precision"):
        score_logits(torch.zeros(1, 4), torch.tensor([0]), **top, estimator="reverse")


def check_compiled(name, compiler, lengths=(4,), group=None):
    def both(hidden, weight, labels, options, of_logits, of_hidden):
        first = score_logits(hidden @ weight.T, labels, tp_group=group, **options, **of_logits)
        second = score_hidden(hidden, weight, labels, tp_group=group, **options, **of_hidden)
        return [{name: getattr(scores, name) for name in (*FIELDS, "top_ids")} for scores in (first, second)]

    torch.compiler.reset()
    compiled = torch.compile(both, fullgraph=True, backend=compiler)
    for length in lengths:
        problem = Problem(ASKS[name], (length, 2), 21)
        hidden, weight = problem.normal(length, 2, 8).requires_grad_(), problem.normal(24, 8).requires_grad_()
        dense = problem.ask.reference == "dense"
        of_logits = {"ref_logits": problem.normal(length, 2, 24)} if dense else {}
        of_hidden = {"ref_hidden": problem.normal(length, 2, 8), "ref_weight": problem.normal(24, 8)} if dense else {}
        results = []
        for variant in (both, compiled):
            scores = variant(hidden, weight, problem.labels, problem.options, of_logits, of_hidden)
            results.append((scores, torch.autograd.grad(sum(map(problem.loss, scores)), [hidden, weight])))
        torch.testing.assert_close(*results)


@pytest.mark.slow_on_gpu
@pytest.mark.parametrize(
    "name", ["jsd", "keep sets", "tail jsd and all", pytest.param("sampled rest and all", marks=pytest.mark.slow)]
)
def test_compiled(name):
    check_compiled(name, "aot_eager")
