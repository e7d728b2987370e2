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


def _older_gemms():
    from megatron_kl._support import patched
    from megatron_kl.ops import gemm

    def refuses(*_, **__):
        raise RuntimeError("this torch has no such out_dtype")

    a, b = torch.randn(2, 5, 5, generator=torch.Generator().manual_seed(0)).bfloat16()
    wanted = (a.double() @ b.double()).float()
    for writes_fp32, lacking in [(True, {"addmm": refuses}), (False, {"addmm": refuses, "mm": refuses})]:
        with patched(gemm, _WRITES_FP32=writes_fp32, _ADDS_TO_FP32=False), patched(torch, **lacking):
            out = gemm.matmul_into(torch.full((5, 5), torch.nan, device="cuda"), a.cuda(), b.cuda())
            torch.testing.assert_close(out.cpu(), wanted)
            torch.testing.assert_close(gemm.matmul_into(out, a.cuda(), b.cuda(), accumulate=True).cpu(), 2 * wanted)


def test_products_in_fp32_before_torch_2_10():
    on_strict_ranks(1, _older_gemms)
