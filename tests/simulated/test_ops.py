"""The ops on the strict device, with their CUDA branches and Triton's kernels, against float64."""

import torch
import torch.distributed as dist

from tests.support.strict_device import counting, on_strict_ranks


def _ops():
    # Imported here, so that they find the device.
    from tests.ops.test_distillation import ASKS, check_hidden, check_logits
    from tests.ops.test_hidden import compare
    from tests.support.distillation import Problem
    from tests.support.scoring import Case

    group = dist.group.WORLD
    with counting() as counts:
        for dtype in (torch.float32, torch.bfloat16):  # half precision takes CUDA's GEMM with an fp32 result
            compare(Case((2, 2), 50, "k3+", "tensor", old=True), 56, dtype, group)
        compare(
            Case((2, 2), 50, "full"), 56, torch.float16, group, sequence_parallel=True, recompute=True, chunk_size=3
        )
        for name in ("jsd and all", "tail jsd and all"):
            check_logits(Problem(ASKS[name], (2, 2), 21), 24, backend="auto", group=group)
        for name in ("forward and all", "keep sets"):
            check_hidden(Problem(ASKS[name], (2, 2), 21), 24, backend="auto", group=group)
    assert counts.of("launch", inside="triton_backend")
    check_logits(Problem(ASKS["jsd and all"], (2, 2), 21), 24, backend="torch", group=group)


def test_values_and_gradients_on_two_shards():
    on_strict_ranks(2, _ops)
