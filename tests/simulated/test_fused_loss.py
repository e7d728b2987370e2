"""The head with the loss inside it on the strict device: its values, and what the host asks of the device."""

import torch
import torch.distributed as dist

from tests.support.strict_device import counting, on_strict_ranks

MOST_LAUNCHES_A_CHUNK = 10


def _values():
    # Imported here, so that they find the device.
    from tests.ops.test_fused_loss import ALL_ASKS, check_loss
    from tests.support.distillation import Problem

    group = dist.group.WORLD
    check_loss(Problem(ALL_ASKS["jsd"], (2, 2), 21), 24, dtype=torch.float16, group=group, sequence_parallel=True)
    check_loss(Problem(ALL_ASKS["tail forward"], (2, 2), 21), 24, dtype=torch.bfloat16, group=group)


def test_values_and_gradients_on_two_shards():
    on_strict_ranks(2, _values)


def _counts():
    from megatron_kl import loss_from_hidden
    from megatron_kl.ops.fused_loss import score_with_loss
    from megatron_kl.ops.hidden import Hidden
    from megatron_kl.ops.request import Request
    from tests.ops.test_distillation import counts_of
    from tests.ops.test_fused_loss import ALL_ASKS
    from tests.support.distillation import Problem

    def operands(problem, dtype):
        return [problem.normal(*shape, 8).to(dtype).requires_grad_() for shape in (problem.shape, (64,))]

    for name in ("sampled", "tail forward", "keep sets", "keep sets and all"):
        problem = Problem(ALL_ASKS[name], (2, 3), 21)
        options = {**problem.options, **counts_of(problem), "chunk_size": 2}
        with counting() as counts:
            loss, _ = loss_from_hidden(*operands(problem, torch.float16), problem.labels, lambda s: s.kl, **options)
            loss.backward()
        assert not counts.of("sync", by="ours"), name

    launches = []
    request = Request(labels=problem.labels.clamp(min=0), num_scored=6)
    for chunk_size in (3, 2):
        hidden, weight = operands(problem, torch.bfloat16)
        weight_grad = torch.zeros(64, 8, device="cuda")
        source = Hidden(hidden=hidden, weight=weight, weight_grad=weight_grad, chunk_size=chunk_size)
        options = {"vocab_size": None, "tp_group": None, "grad_scale": torch.ones((), device="cuda")}
        with counting() as counts:
            score_with_loss(source, request, lambda scores: -scores.logprobs, (), **options)[0].backward()
        assert not counts.of("sync", by="ours")
        assert max(event.size for event in counts.of("allocation")) < 2 * weight.numel()
        launches.append(len(counts.of("launch")) + len(counts.of("backward launch")))
    assert 0 < launches[1] - launches[0] <= MOST_LAUNCHES_A_CHUNK, launches


def test_no_sync_no_copy_of_the_weight_and_few_launches_a_chunk():
    on_strict_ranks(1, _counts)
