"""Library matrix products that accumulate in fp32, whatever their operands' dtype."""

import torch
from torch import Tensor

_TILE = 2048


def matmul_into(out: Tensor, a: Tensor, b: Tensor, *, accumulate: bool = False) -> Tensor:
    """Write a @ b to `out`, or add it. `out` is in the operands' dtype or in fp32."""
    if a.dtype == torch.float32 or (out.is_cuda and out.dtype == a.dtype):
        return out.addmm_(a, b) if accumulate else torch.mm(a, b, out=out)
    if out.is_cuda and accumulate:
        return torch.addmm(out, a, b, out_dtype=out.dtype, out=out)
    if out.is_cuda:
        return torch.mm(a, b, out_dtype=out.dtype, out=out)
    # Most CPUs multiply half precision many times slower than fp32, and none writes fp32 from it.
    for out_rows, a_rows in zip(out.split(_TILE), a.split(_TILE), strict=True):
        for tile, b_columns in zip(out_rows.split(_TILE, 1), b.split(_TILE, 1), strict=True):
            total = tile.float() if accumulate else torch.zeros_like(tile, dtype=torch.float32)
            for left, right in zip(a_rows.split(_TILE, 1), b_columns.split(_TILE), strict=True):
                total.addmm_(left.float(), right.float())
            tile.copy_(total)
    return out
