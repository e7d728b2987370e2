"""What the fused head and the reference ask of the strict device: no needless sync, buffer or work on the host."""

import pytest
import torch
import torch.distributed as dist

from megatron_kl import AdaptiveKLController, KLRegularizer, ReferenceSchedule, RollingReference
from megatron_kl.rl import snapshots
from tests.support.loops import Loop, lm_loss
from tests.support.models import VOCAB, make_rollouts
from tests.support.strict_device import counting, on_strict_ranks


def _known_counts():
    # Imported here, so that they find the device.
    from tests.ops.test_distillation import ASKS, check_hidden, counts_of
    from tests.support.distillation import Problem

    for name in ("keep sets", "keep sets and all", "tail forward", "sampled rest and all"):
        problem = Problem(ASKS[name], (3, 2), 21)
        given = counts_of(problem)
        with counting() as counts:
            check_hidden(problem, 24, backend="auto", group=dist.group.WORLD, chunk_size=3, **given)
        assert counts.of("launch", by="ours")
        assert not counts.of("sync", by="ours"), name
    with counting() as counts:
        check_hidden(problem, 24, backend="auto", group=dist.group.WORLD)
    assert counts.of("sync", by="ours")


def test_the_fused_head_never_waits_if_it_knows_the_counts():
    on_strict_ranks(2, _known_counts)


def _average():
    snapshots.SPARE_BYTES = 4096
    model = torch.nn.Linear(100, 100, device="cuda", dtype=torch.bfloat16).requires_grad_()
    reference = RollingReference(model, ReferenceSchedule(ema_decay=0.75), group=dist.group.WORLD)
    for value, expected in ((1, 1), (5, 2), (10, 4)):
        for parameter in model.parameters():
            parameter.data.fill_(value)
        with counting() as counts, reference.swapped():
            shown = model.weight.clone()
        reference.advance()
        assert (shown == expected).all()
        assert (model.weight == value).all()
        assert not counts.of("host arithmetic", by="ours")
        sizes = [event.size for event in counts.of("allocation", by="ours")]
        assert 0 < max(sizes) <= snapshots.SPARE_BYTES // 2


def test_an_ema_is_folded_on_the_device_in_pieces():
    on_strict_ranks(2, _average)


def _overlapped(folder):
    loop = Loop(folder, make_rollouts(4), {"dtype": "fp32"}, overlap=True)
    kl = KLRegularizer(loop.model, vocab_size=VOCAB)
    weight = loop.chunks.models[0].output_layer.weight
    handed = []
    accumulator = torch.autograd.graph.get_gradient_edge(weight).node
    accumulator.register_prehook(handed.extend)
    kl.forward_backward(**loop.arguments(lm_loss))
    kl.step()
    assert weight.main_grad.any()
    assert handed
    assert all(grad.is_sparse and grad._nnz() == 0 for grad in handed)
    controller = AdaptiveKLController(0.1, target=1.0, horizon=10, group=dist.group.WORLD)
    controller.observe(torch.full([1, 2], 3.0 * dist.get_rank(), device="cuda"), torch.ones(1, 2, device="cuda"))
    controller.step()
    return controller.value


def test_overlapped_reduction_gets_an_empty_stand_in_in_a_job_that_names_no_back_end(tiny):
    coefficients = on_strict_ranks(2, _overlapped, tiny(num_hidden_layers=2), world_backend="undefined")
    assert coefficients == [pytest.approx(0.1 * (1 + 0.2 * 2 / 10))] * 2
