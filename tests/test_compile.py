"""The ops under torch.compile, and their registration."""

import pytest
import torch
import torch.distributed as dist

from megatron_kl import kl_estimate, score_hidden, score_logits
from megatron_kl.ops.kernels.contract import Targets
from tests.support.ranks import on_ranks
from tests.support.scoring import BACKENDS, DEVICE, Case, outputs

pytestmark = pytest.mark.gpu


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
        ("torch", "k3+", "inductor", {}),
        ("triton", "full", "aot_eager", {"recompute": True, "chunk_size": 3}),
        ("triton", "k3", "aot_eager", {"drop_masked": False}),
    ],
)
def test_fullgraph(backend, estimator, compiler, settings):
    _both_ops(backend, estimator, compiler, **settings)


def _tensor_parallel():
    _both_ops("torch", "k3", group=dist.group.WORLD)


def test_fullgraph_with_the_collectives():
    on_ranks(2, _tensor_parallel, cpu_mode=False)  # which switches compilation off


@pytest.mark.parametrize("backend", BACKENDS)
def test_opcheck(backend):
    case, ops = Case((6,), 20), torch.ops.megatron_kl
    targets = Targets(case.labels, case.mask, None, 0.7, 0, 20, "k3", True, backend)
    logits, ref, hidden, weight = case.normal(2, 3, 24), case.normal(6), case.normal(6, 8), case.normal(24, 8)
    stats = ops.shard_stats(*targets, logits, None)
    upstream = (ops.merge_stats(*targets, stats[None], ref, None)[-1], ref, None, ref)
    head = (hidden, weight, None, None, torch.arange(6, device=DEVICE), torch.float32, 4)
    for op, arguments in {
        ops.shard_stats: (logits, None),
        ops.merge_stats: (stats[None], ref, None),
        ops.shard_grad: (logits, None, *upstream),
        ops.head_stats: (True, *head),
        ops.head_grads: (True, False, None, *upstream, *head),
    }.items():
        assert set(torch.library.opcheck(op.default, (*targets, *arguments)).values()) == {"SUCCESS"}
