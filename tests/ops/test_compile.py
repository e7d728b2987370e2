"""The ops under torch.compile, and their registration."""

import pytest
import torch
import torch.distributed as dist

from megatron_kl import kl_estimate, score_hidden, score_logits
from megatron_kl.ops import shards
from megatron_kl.ops.gathered.results import for_kernels
from megatron_kl.ops.request import GatheredIds, Request
from tests.support.ranks import on_ranks
from tests.support.scoring import BACKENDS, DEVICE, Case, outputs

pytestmark = [pytest.mark.gpu, pytest.mark.slow_on_gpu]


def same_when_compiled(function, *inputs, compiler="aot_eager"):
    torch.compiler.reset()
    results = []
    for variant in (function, torch.compile(function, fullgraph=True, backend=compiler)):
        leaves = [x.clone().requires_grad_() for x in inputs]
        loss = variant(*leaves)
        results.append((loss, torch.autograd.grad(loss, leaves)))
    assert "Compiled" in type(results[1][0].grad_fn).__name__
    torch.testing.assert_close(*results)


def _both_ops(backend, estimator, compiler="aot_eager", group=None, **settings):
    case = Case((4, 2), 20, estimator, "tensor")
    hidden, weight = case.normal(4, 2, 8), case.normal(24, 8)
    _, options = case.expected(hidden @ weight.T, hidden @ weight.T)
    options.update(backend=backend, tp_group=group)
    exact = {"ref_hidden": hidden + 1, "ref_weight": weight} if estimator == "full" else {}
    exact_logits = {"ref_logits": case.normal(4, 2, 24)} if estimator == "full" else {}

    def both(hidden, weight):
        first = score_logits(hidden @ weight.T, case.labels, inplace=True, **options, **exact_logits)
        second = score_hidden(hidden, weight, case.labels, **options, **exact, **settings)
        return case.loss(outputs(first)) + second.logprobs.sum() + second.kl.sum() + kl_estimate(hidden, -hidden).mean()

    same_when_compiled(both, hidden, weight, compiler=compiler)


@pytest.mark.parametrize(
    ("backend", "estimator", "compiler", "settings"),
    [
        pytest.param("auto", "k3+", "inductor", {}, marks=pytest.mark.slow),
        ("torch", "full", "aot_eager", {}),
        ("triton", "full", "aot_eager", {"recompute": True, "chunk_size": 3}),
        ("triton", "k3", "aot_eager", {"drop_masked": False}),
    ],
)
def test_fullgraph(backend, estimator, compiler, settings):
    _both_ops(backend, estimator, compiler, **settings)


def _tensor_parallel():
    _both_ops("auto", "k3", group=dist.group.WORLD)


@pytest.mark.slow(both_versions=True)
def test_fullgraph_with_the_collectives():
    on_ranks(2, _tensor_parallel, cpu_mode=False)  # which switches compilation off


@pytest.mark.parametrize("backend", BACKENDS)
def test_opcheck(backend):
    case = Case((6,), 20)
    ops = torch.ops.megatron_kl
    per_token = case.normal(6)
    request = Request(
        labels=case.labels,
        vocab_size=20,
        mask=case.mask,
        temperature=0.7,
        ref_logprobs=per_token,
        estimator="k3",
        entropy=True,
        backend=backend,
    )
    ids = torch.arange(12, device=DEVICE).view(6, 2)
    sets = {"keep_ids": case.labels.repeat_interleave(2), "keep_offsets": torch.arange(0, 13, 2, device=DEVICE)}
    top = {"ref_top_ids": ids, "ref_top_logprobs": ids * 0.0 - 1, "ref_logprobs": None, "estimator": "full"}
    given = request._replace(ids=ids, **sets, **top)
    request = for_kernels(given)
    logits = case.normal(2, 3, 24)
    local = shards.read_shard(request, logits=logits, ref_logits=None)
    _, saved = shards.merge_shards(request, local, group=None, mixture=None)
    backward = shards.unmerge(request, saved, (per_token, None, per_token, per_token, case.normal(6, 5)))
    head = (case.normal(6, 8), case.normal(24, 8), None, None, torch.arange(6, device=DEVICE), torch.float32, 4)
    head += (True, None)
    for op, arguments in {
        ops.arrange: (given,),
        ops.logits_stats: (request, logits, None),
        ops.merge_stats: (request.for_whole_rows(), local.stats[None]),
        ops.bucket_scores: (request, saved.picked, saved.whole),
        ops.bucket_grads: (request, saved.picked, saved.whole, per_token, None, per_token, per_token),
        ops.logits_grad: (request, logits, None, backward),
        ops.head_stats: (request, head),
        ops.head_grads: (request, head, None, backward, True, False),
    }.items():
        assert set(torch.library.opcheck(op.default, tuple(_spelt_out(arguments))).values()) == {"SUCCESS"}


def _spelt_out(value):
    if isinstance(value, Request) and value.gathered is None:
        value = value._replace(gathered=(None,) * len(GatheredIds._fields))
    return [leaf for field in value for leaf in _spelt_out(field)] if isinstance(value, tuple) else [value]
