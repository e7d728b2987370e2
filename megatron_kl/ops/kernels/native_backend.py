"""The contract on CPUs: its passes over the logits run in native_kernels.c, on torch's threads."""

import ctypes
from typing import Any

import torch
from torch import Tensor

from megatron_kl.ops.kernels import native_build
from megatron_kl.ops.kernels.contract import MIXTURE, Upstream, by_name, empty_mixture, empty_stats, saved_names
from megatron_kl.ops.kernels.per_token import gradient_coefficients
from megatron_kl.ops.kernels.per_token import merge as merge
from megatron_kl.ops.request import Request

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)  # in the order of the C enum


class _Struct(ctypes.Structure):
    """This mirrors a struct in the C file. A tensor becomes its address, and lives as long as the struct does."""

    def __init__(self, **values: Tensor | float | None) -> None:
        super().__init__()
        self._tensors = list(values.values())
        for name, value in values.items():
            setattr(self, name, value.data_ptr() if isinstance(value, Tensor) else value)


def _fields(kind: Any, *names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names]


class _Matrix(_Struct):
    _fields_ = (
        *_fields(ctypes.c_void_p, "data"),
        *_fields(ctypes.c_int64, "dtype", "outer_stride", "inner_stride", "column_stride"),
        *_fields(ctypes.c_float, "softcap"),
    )


class _Shard(_Struct):
    _fields_ = (
        *_fields(ctypes.c_int64, "rows", "inner", "width", "columns", "threads", "omitted_width"),
        *_fields(ctypes.c_void_p, "live", "label_column", "inverse_temperature", "omitted"),
        *_fields(ctypes.c_float, "ref_share", "policy_share"),
    )


class _Statistics(_Struct):
    _fields_ = (
        *_fields(ctypes.c_void_p, "maximum", "total", "target", "moment"),
        *_fields(ctypes.c_void_p, "ref_maximum", "ref_total", "ref_target", "gap", "ref_gap"),
    )


class _Mixture(_Struct):
    _fields_ = _fields(ctypes.c_void_p, "maximum", "log_total", "ref_maximum", "ref_log_total", *MIXTURE)


class _Coefficients(_Struct):
    _fields_ = (
        *_fields(ctypes.c_void_p, "maximum", "constant", "at_label", "by_exponent", "by_gap"),
        *_fields(ctypes.c_void_p, "by_reference", "by_mixture", "ref_maximum", "log_ratio"),
    )


def _matrix(tensor: Tensor | None, *, softcap: float | None = None) -> Any:
    if tensor is None:
        return None
    outer, inner, column = (stride * tensor.element_size() for stride in tensor.stride())
    matrix = _Matrix(
        data=tensor,
        dtype=_DTYPES.index(tensor.dtype),
        outer_stride=outer,
        inner_stride=inner,
        column_stride=column,
        softcap=softcap or 0,
    )
    return ctypes.byref(matrix)


def _operands(request: Request, logits: Tensor, ref_logits: Tensor | None) -> tuple[Any, Any]:
    return _matrix(logits, softcap=request.softcap), _matrix(ref_logits, softcap=request.ref_softcap)


def _shard(request: Request, logits: Tensor) -> Any:
    _, inner, width = logits.shape
    shard = _Shard(
        rows=len(request.labels),
        inner=inner,
        width=width,
        columns=request.columns(width),
        threads=torch.get_num_threads(),
        live=request.live(),
        label_column=request.label_columns(width),
        inverse_temperature=request.inverse_temperature(),
        omitted=request.omitted,
        omitted_width=0 if request.omitted is None else request.omitted.shape[1],
        ref_share=request.jsd_beta,
        policy_share=1 - request.jsd_beta,
    )
    return ctypes.byref(shard)


def shard_stats(request: Request, *, logits: Tensor, ref_logits: Tensor | None) -> Tensor:
    stats = empty_stats(request)
    results = _Statistics(**by_name(request.statistics(), stats))
    library = native_build.library()
    library.shard_stats(_shard(request, logits), *_operands(request, logits, ref_logits), ctypes.byref(results))
    return stats


def shard_mixture(request: Request, *, logits: Tensor, ref_logits: Tensor, saved: Tensor) -> Tensor:
    sums = empty_mixture(request)
    row = by_name(saved_names(request), saved)
    mixture = _Mixture(
        maximum=row["maximum"],
        log_total=row["log_total"],
        ref_maximum=row["ref_maximum"],
        ref_log_total=row["ref_log_total"],
        **by_name(MIXTURE, sums),
    )
    library = native_build.library()
    library.shard_mixture(_shard(request, logits), *_operands(request, logits, ref_logits), ctypes.byref(mixture))
    return sums


def shard_grad(
    request: Request, *, out: Tensor, logits: Tensor, ref_logits: Tensor | None, saved: Tensor, upstream: Upstream
) -> None:
    coefficients = _Coefficients(**gradient_coefficients(request, saved=saved, upstream=upstream)._asdict())
    native_build.library().shard_grad(
        _shard(request, logits), _matrix(out), *_operands(request, logits, ref_logits), ctypes.byref(coefficients)
    )
