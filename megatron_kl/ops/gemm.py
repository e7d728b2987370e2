"""Library matrix products that accumulate in fp32, whatever their operands' dtype."""

import torch
from torch import Tensor

_TILE = 2048
# On a GPU, torch has written fp32 from half precision since 2.8, and added to it since 2.10.
_WRITES_FP32 = torch.__version__ >= "2.8"
_ADDS_TO_FP32 = torch.__version__ >= "2.10"


def matmul_into(out: Tensor, a: Tensor, b: Tensor, *, accumulate: bool = False) -> Tensor:
    """Write a @ b to `out`, or add it. `out` is in the operands' dtype or in fp32."""
    if a.dtype == torch.float32 or (out.is_cuda and out.dtype == a.dtype):
        return out.addmm_(a, b) if accumulate else torch.mm(a, b, out=out)
    if not (out.is_cuda and _WRITES_FP32):
        return _in_fp32_tiles(out, a, b, accumulate=accumulate)
    if not accumulate:
        return torch.mm(a, b, out_dtype=out.dtype, out=out)
    if _ADDS_TO_FP32:
        return torch.addmm(out, a, b, out_dtype=out.dtype, out=out)
    for out_rows, a_rows in zip(out.split(8 * _TILE), a.split(8 * _TILE), strict=True):
        out_rows.add_(torch.mm(a_rows, b, out_dtype=out.dtype))
    return out


def _in_fp32_tiles(out: Tensor, a: Tensor, b: Tensor, *, accumulate: bool) -> Tensor:
    """Most CPUs multiply half precision many times slower than fp32, and none writes fp32 from it."""
    for out_rows, a_rows in zip(out.split(_TILE), a.split(_TILE), strict=True):
        for tile, b_columns in zip(out_rows.split(_TILE, 1), b.split(_TILE, 1), strict=True):
            is_fp32 = tile.dtype == torch.float32
            total = tile.float() if accumulate or is_fp32 else torch.empty_like(tile, dtype=torch.float32)
            for index, (left, right) in enumerate(zip(a_rows.split(_TILE, 1), b_columns.split(_TILE), strict=True)):
                total.addmm_(left.float(), right.float(), beta=1 if accumulate or index else 0)
            if not is_fp32:
                tile.copy_(total)
    return out
