"""Copy tensors and NumPy arrays together, so that those which share memory still do."""

import collections
import contextlib
import itertools
from collections.abc import Iterable
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

Array: TypeAlias = Tensor | np.ndarray
_ALIGNMENT = 16  # bytes, of the widest dtype


def copy_arrays(arrays: Iterable[Array]) -> dict[int, Array]:
    """Return the copies, by the originals' identities."""
    copies: dict[int, Array] = {}
    plain: list[tuple[Array, Tensor]] = []
    for array in arrays:
        if (tensor := _as_plain_tensor(array)) is not None:
            plain.append((array, tensor))
        elif isinstance(array, Tensor):
            with torch.enable_grad():  # gradients still reach the original
                copies[id(array)] = array.clone()
        else:
            copies[id(array)] = array.copy(order="K")
    for (array, _), tensor in zip(plain, _copy_tensors([tensor for _, tensor in plain]), strict=True):
        if isinstance(array, Tensor):
            vars(tensor).update(vars(array))
        copies[id(array)] = tensor if isinstance(array, Tensor) else tensor.numpy()
    return copies


def _as_plain_tensor(array: Array) -> Tensor | None:
    """Return a tensor over the same memory, if strides and values are all that there is to the array."""
    if not isinstance(array, Tensor):
        if type(array) is np.ndarray and array.flags.writeable:
            with contextlib.suppress(TypeError, ValueError):  # strings, or negative strides
                return torch.from_numpy(array)
        return None
    if type(array) is not Tensor or array.layout != torch.strided:
        return None
    return None if array.requires_grad or array.is_nested or array.is_quantized or array.is_conj() else array


def _copy_tensors(tensors: list[Tensor]) -> list[Tensor]:
    """Return copies that overlap as the originals do, in one launch for all that are contiguous."""
    copies: dict[int, Tensor] = {}
    transfers = collections.defaultdict(list)
    for group in _overlapping(tensors):
        for original, new in zip(group, _empty_views(group), strict=True):
            copies[id(original)] = new
            as_bytes = len(group) > 1 or original.is_contiguous()
            target, source = (_bytes(new), _bytes(original)) if as_bytes else (new, original)
            transfers[source.device, source.dtype].append((target, source))
    for pairs in transfers.values():
        torch._foreach_copy_([target for target, _ in pairs], [source for _, source in pairs])
    return [copies[id(tensor)] for tensor in tensors]


def _overlapping(tensors: list[Tensor]) -> list[list[Tensor]]:
    """Return groups whose ranges of addresses overlap, each in the order of those."""
    groups: list[list[Tensor]] = []
    ordered = sorted(tensors, key=lambda tensor: (str(tensor.device), tensor.data_ptr()))
    for _, on_device in itertools.groupby(ordered, key=lambda tensor: tensor.device):
        end = 0
        for tensor in on_device:
            if tensor.data_ptr() == 0 or tensor.data_ptr() >= end:  # an empty tensor has no address
                groups.append([])
            groups[-1].append(tensor)
            end = max(end, _end(tensor)) if tensor.data_ptr() else 0
    return groups


def _empty_views(group: list[Tensor]) -> list[Tensor]:
    """Return new memory, laid out as the group's. It is pinned if that is, so that uploads stay asynchronous."""
    first = group[0]
    pinned = first.is_cpu and first.is_pinned()
    if len(group) == 1:
        return [torch.empty_like(first, pin_memory=pinned)]
    start = first.data_ptr() // _ALIGNMENT * _ALIGNMENT
    size = max(map(_end, group)) - start
    memory = torch.empty(size, dtype=torch.uint8, device=first.device, pin_memory=pinned)
    return [
        memory[tensor.data_ptr() - start : _end(tensor) - start]
        .view(tensor.dtype)
        .as_strided(tensor.shape, tensor.stride())
        for tensor in group
    ]


def _span(tensor: Tensor) -> int:
    """Return how many elements lie from its first to its last."""
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return reach + 1 if tensor.numel() else 0


def _end(tensor: Tensor) -> int:
    return tensor.data_ptr() + _span(tensor) * tensor.element_size()


def _bytes(tensor: Tensor) -> Tensor:
    """Return the memory from its first element to its last."""
    return tensor.as_strided((_span(tensor),), (1,)).view(torch.uint8)
