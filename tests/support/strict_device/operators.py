"""CUDA's rules for torch's operators: which may mix devices, which wait for the device, and where results live."""

import functools
from typing import NamedTuple

import torch
from torch.nested._internal.nested_tensor import NestedTensor
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.strict_device import collectives, counts, graphs, memory, stream
from tests.support.strict_device.memory import DEVICE, HOST, UNKNOWN

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
# These touch no element.
_FREE = {
    "empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view", "set_", "resize_",
    "lift_fresh", "record_stream", "is_same_size", "_has_compatible_shallow_copy_type", "promote_types",
}  # fmt: skip
# The host needs their value, or the size of their result.
_SYNCING = {
    "_local_scalar_dense", "equal", "allclose", "nonzero", "masked_select", "bincount", "_unique", "_unique2",
    "unique_dim", "unique_consecutive",
}  # fmt: skip
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_COPYING = {"copy_", "_foreach_copy_", "clone", "_to_copy"}
_WITHOUT_HOST_SCALARS = {"cat", "stack", "gather", "scatter", "scatter_", "index_select", "embedding"}
_GEMMS = {"mm", "bmm", "addmm", "addmm_", "baddbmm", "mv", "dot"}


class _Operator(NamedTuple):
    name: str
    is_free: bool
    is_composite: bool
    writes_first: bool  # its first argument, in place


@functools.cache
def _describe(func):
    name = func.overloadpacket.__name__
    first = func._schema.arguments[0].alias_info if func._schema.arguments else None
    is_aten = func.namespace == "aten"
    return _Operator(
        name=name,
        is_free=func.is_view or name in _FREE or torch.Tag.inplace_view in func.tags or func.namespace == "profiler",
        is_composite=is_aten and func.has_kernel_for_dispatch_key(_COMPOSITE),
        writes_first=first is not None and first.is_write,
    )


def _mixed(func):
    return RuntimeError(f"Expected all tensors to be on the same device, but found cuda:0 and cpu in {func}")


def _check_copy(target, source, non_blocking=False):
    """Whether it is a launch."""
    places = (memory.place_of(target), memory.place_of(source))
    if places == (HOST, DEVICE):
        stream.transfer(target, to_host=True, non_blocking=non_blocking)
    elif places == (DEVICE, HOST):
        stream.transfer(source, to_host=False, non_blocking=non_blocking)
    elif HOST in places:
        stream.check_host_access(source, "copy_")
        stream.check_host_access(target, "copy_", writes=True)
    elif places == (UNKNOWN, DEVICE):
        memory.put(target, DEVICE)
    return HOST not in places


def _check_indexing(func, tensor, indices, values=None, *_):
    """A device tensor takes host indices and one host value, which are uploaded first."""
    indices = memory.tensors_in(indices)
    has_host_values = values is not None and memory.place_of(values) is HOST
    if memory.place_of(tensor) is HOST or (has_host_values and values.dim()):
        raise _mixed(func)
    if has_host_values and len(indices) == 1 and indices[0].dtype == torch.bool:
        has_host_values = False
        indices = [index for index in indices if memory.place_of(index) is HOST]  # this becomes a masked_fill
    if has_host_values or any(index.dtype == torch.bool or memory.place_of(index) is HOST for index in indices):
        stream.sync(func)


def _check_on_device(func, operator, args, kwargs, *, on_host, written):
    if operator.name in _INDEXING:
        _check_indexing(func, *args)
    elif on_host:
        are_scalars = operator.name not in _WITHOUT_HOST_SCALARS and not any(tensor.dim() for tensor in on_host)
        if not are_scalars or any(memory.place_of(tensor) is HOST for tensor in written):
            raise _mixed(func)
    if operator.name in _GEMMS and not (args[0].is_floating_point() or args[0].is_complex()):
        raise NotImplementedError(f"{func} is not implemented for {args[0].dtype} on CUDA")
    lacks_size = func is torch.ops.aten.repeat_interleave.Tensor and kwargs.get("output_size") is None
    if operator.name in _SYNCING or lacks_size:
        stream.sync(func)
    for tensor in written:
        memory.put(tensor, DEVICE)


def _check_on_host(func, operator, *, on_host, written):
    for tensor in on_host:
        stream.check_host_access(tensor, func, writes=any(tensor is other for other in written))
    if on_host and operator.name not in _COPYING:
        counts.record("host arithmetic", func, size=max(tensor.numel() for tensor in on_host))


def _check_generator(generator, place):
    """The default generator has no place, since it plays the device's too."""
    if generator is not None and memory.generators.get(generator._cdata, place) is not place:
        raise RuntimeError(f"Expected a '{place.value}' device type for generator")


def _has_no_entries(operator, tensors, kwargs):
    """Making an empty sparse tensor is no work for the device, and nor is adding one."""
    is_made = operator.name == "zeros_like" and kwargs.get("layout") is torch.sparse_coo
    return is_made or any(tensor.is_sparse and not tensor._nnz() for tensor in tensors)


def _widening_gemm(gemm, *args, out=None, **scales):
    """A GEMM with `out_dtype`, for which torch has only a CUDA kernel."""
    *operands, dtype = args
    left, right = operands[-2:]
    if (
        left.dtype != right.dtype
        or dtype not in (left.dtype, torch.float32)
        or (out is not None and out.dtype != dtype)
    ):
        raise RuntimeError(
            f"out_dtype must be the operands' dtype or fp32, not {dtype} for {left.dtype}, {right.dtype}"
        )
    result = gemm(*(operand.float() for operand in operands), **scales).to(dtype)
    return result if out is None else out.copy_(result)


def _apply(func, operator, args, kwargs):
    tensors = memory.tensors_in([*args, *kwargs.values()])
    places = [memory.place_of(tensor) for tensor in tensors]
    place = memory.thread.wanted or (DEVICE if DEVICE in places else HOST if HOST in places else UNKNOWN)
    is_launch = place is DEVICE and not operator.is_free and operator.name != "_local_scalar_dense"
    if operator.name == "copy_":
        is_launch = _check_copy(*args, **kwargs)
    elif operator.name == "_foreach_copy_":
        launches = [_check_copy(*pair, *args[2:], **kwargs) for pair in zip(*args[:2], strict=True)]
        is_launch = any(launches)
    elif _has_no_entries(operator, tensors, kwargs):
        is_launch = False
    elif not operator.is_free and memory.thread.wanted is None:
        on_host = [tensor for tensor, where in zip(tensors, places, strict=True) if where is HOST]
        written = memory.tensors_in([args[0] if operator.writes_first else None, kwargs.get("out")])
        if place is DEVICE:
            _check_on_device(func, operator, args, kwargs, on_host=on_host, written=written)
        else:
            _check_on_host(func, operator, on_host=on_host, written=written)
    if place is not UNKNOWN:
        _check_generator(kwargs.get("generator"), place)

    graphs.note_operands(tensors)
    function = func
    if place is DEVICE and operator.name in _GEMMS and isinstance(args[-1], torch.dtype):
        function = functools.partial(_widening_gemm, func.overloadpacket)
    result = function(*args, **kwargs)

    if not operator.writes_first:
        for tensor in memory.tensors_in([result]):
            if size := memory.put(tensor, place):
                counts.record("allocation", func, size=size)
    if is_launch:
        counts.record("launch", func)
        graphs.note_work(function, args, kwargs, result)
    return result


class _Rules(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False  # nothing is compiled here, and the guard would cost more than the rules

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if NestedTensor in types:
            return NotImplemented  # its own dispatch comes back here with its plain parts
        kwargs = kwargs or {}
        if func.namespace == "c10d":
            collectives.check(func, args)
            return func(*args, **kwargs)
        operator = _describe(func)
        if operator.is_composite and torch.is_inference_mode_enabled():
            with self:  # autograd, which is off, would have taken it apart
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        counts.note_autograd_node()
        if func.is_view:
            return func(*args, **kwargs)
        return _apply(func, operator, args, kwargs)


def install():
    memory.thread.checked = True
    _Rules().__enter__()
