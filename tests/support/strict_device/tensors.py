"""The Python face of a device tensor: making one, moving it, and asking where it is."""

import functools
import inspect
import sys

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary

from tests.support.strict_device import memory, stream
from tests.support.strict_device.memory import DEVICE, HOST

CUDA = torch.device("cuda", 0)
# torch's own Python would call the real CUDA for a "cuda" device. It sees this one, which it can still pass on.
_DISGUISED = torch.device("cpu", 1)
_Base = torch._C.TensorBase
_FACTORIES = (
    "arange", "empty", "empty_strided", "eye", "full", "linspace", "ones", "rand", "randint", "randn", "randperm",
    "scalar_tensor", "tril_indices", "triu_indices", "zeros",
)  # fmt: skip
_LIKE_FACTORIES = ("empty_like", "full_like", "ones_like", "rand_like", "randint_like", "randn_like", "zeros_like")
_NEW_METHODS = ("new_empty", "new_empty_strided", "new_full", "new_ones", "new_zeros")


def is_torch_asking(depth):
    """Whether the frame that many above the caller's is torch's. Its optimizers only call operators, so not they."""
    module = sys._getframe(depth + 1).f_globals.get("__name__", "")
    return module.startswith("torch.") and not module.startswith("torch.optim.")


def _place_named(device):
    """None for no device, and for "meta"."""
    if device is None:
        return None
    device = CUDA if isinstance(device, int) else torch.device(device)
    if device.type == "cuda" or device == _DISGUISED:
        return DEVICE
    return HOST if device.type == "cpu" else None


def _is_on_device(tensor):
    if not memory.thread.checked or memory.place_of(tensor) is HOST:
        return False
    with torch._C.DisableTorchFunction():
        return not tensor.is_meta


def _factory(function, *, default):
    @functools.wraps(function)
    def make(*args, pin_memory=False, **kwargs):
        place = _place_named(kwargs.get("device"))
        if place is not None:
            kwargs["device"] = "cpu"
        if pin_memory and place is DEVICE:
            raise RuntimeError("Only dense CPU tensors can be pinned")
        before = memory.thread.wanted
        memory.thread.wanted = None if kwargs.get("out") is not None else place or default
        try:
            result = function(*args, **kwargs)
        finally:
            memory.thread.wanted = before
        return memory.pin(result) if pin_memory else result

    return make


def _from_data(function):
    """`torch.tensor` and its like make a host tensor first, and then upload it."""

    @functools.wraps(function)
    def make(data, *args, device=None, pin_memory=False, requires_grad=False, **kwargs):
        place = _place_named(device)
        if place is None and device is not None:
            kwargs["device"] = device
        if isinstance(data, Tensor):
            result = function(data, *args, **kwargs)
        else:
            if isinstance(data, list | tuple):
                for element in memory.tensors_in(data):
                    _read(element, "a tensor in a list")
            with memory.unchecked():
                result = function(data, *args, **kwargs)
        result = result if place is None else _to(result, device)
        result = result.requires_grad_() if requires_grad else result
        return memory.pin(result) if pin_memory else result

    return make


def _new_tensor(self, data, *, dtype=None, device=None, **kwargs):
    return torch.tensor(data, dtype=dtype or self.dtype, device=self.device if device is None else device, **kwargs)


def _sparse(function):
    @functools.wraps(function)
    def make(*args, device=None, **kwargs):
        with memory.unchecked():
            return function(*args, device="cpu" if _place_named(device) else device, **kwargs)

    return make


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, place, dtype, non_blocking):
        ctx.origin = (memory.place_of(tensor), tensor.dtype)
        is_pinned = non_blocking and place is HOST  # as torch does, so that the copy needn't block
        moved = torch.empty_like(tensor, dtype=dtype, device=place.value, pin_memory=is_pinned)
        return moved.copy_(tensor, non_blocking=non_blocking)

    @staticmethod
    def backward(ctx, grad):
        return _Move.apply(grad, *ctx.origin, False), None, None, None


def _keeping_cuda(parse):
    """CPU mode's parser of the arguments of `to` turns every GPU into the CPU."""

    def parse_to(*args, **kwargs):
        device, *rest = parse(*args, **kwargs)
        named = kwargs.get("device", args[0] if args else None)
        named = named.device if isinstance(named, Tensor) else named
        return (CUDA if device is not None and _place_named(named) is DEVICE else device), *rest

    return parse_to


@functools.wraps(_Base.to)
def _to(self, *args, copy=False, **kwargs):
    if has_torch_function_unary(self):
        return handle_torch_function(_to, (self,), self, *args, **({"copy": True} if copy else {}), **kwargs)
    device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*args, **kwargs)
    place = _place_named(device)
    if memory.thread.checked and {place, memory.place_of(self)} == {HOST, DEVICE}:
        if self.is_nested:  # it moves its own parts, and keeps the identity of its ragged dimension
            return _factory(_Base.to, default=None)(self, device=place.value, dtype=dtype, copy=True)
        return _Move.apply(self, place, dtype or self.dtype, non_blocking)
    return _Base.to(self, "cpu" if place else device, dtype, copy=copy, memory_format=memory_format)


def _read(tensor, what):
    if memory.thread.checked and memory.place_of(tensor) is DEVICE:
        stream.transfer(tensor, to_host=True, non_blocking=False)
    elif memory.thread.checked:
        stream.check_host_access(tensor, what)


@functools.wraps(_Base.tolist)
def _tolist(self):
    _read(self, "tolist()")
    with memory.unchecked():
        return _Base.tolist(self)


@functools.wraps(_Base.numpy)
def _numpy(self, *, force=False):
    if memory.thread.checked and memory.place_of(self) is DEVICE and not force:
        raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")
    # The array is only a view. Megatron's MoE makes one of a download, and waits for that before it reads it.
    if sys._getframe(1).f_code.co_name != "maybe_move_tensor_to_cpu":
        _read(self, "numpy()")
    with memory.unchecked():
        return _Base.numpy(self, force=force)


@functools.wraps(_Base.type)
def _type(self, *args, **kwargs):
    result = _Base.type(self, *args, **kwargs)
    return result.replace("torch.", "torch.cuda.") if isinstance(result, str) and _is_on_device(self) else result


def _pin_memory(self):
    if memory.place_of(self) is DEVICE:
        raise RuntimeError("cannot pin a CUDA tensor: only dense CPU tensors can be pinned")
    return self if memory.is_pinned(self) else memory.pin(self.clone())


def _keeping_place(deepcopy):
    @functools.wraps(deepcopy)
    def copy(self, memo):
        with memory.unchecked():
            result = deepcopy(self, memo)
        memory.put(result, memory.place_of(self))
        return result

    return copy


def _device(self):
    if _is_on_device(self):
        return _DISGUISED if is_torch_asking(1) else CUDA
    with torch._C.DisableTorchFunction():
        return _Base.device.__get__(self)


def _is_cpu(self):
    if _is_on_device(self):
        return is_torch_asking(1)
    with torch._C.DisableTorchFunction():
        return _Base.is_cpu.__get__(self)


class _Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        memory.generators[generator._cdata] = _place_named(device)
        return generator

    @property
    def device(self):
        return torch.device(memory.generators[self._cdata].value)


def _replace(owner, names, wrap):
    for name in names:
        setattr(owner, name, wrap(inspect.unwrap(getattr(owner, name))))  # without CPU mode's wrapper


def install():
    _replace(torch, _FACTORIES, functools.partial(_factory, default=HOST))
    _replace(torch, _LIKE_FACTORIES, functools.partial(_factory, default=None))
    _replace(Tensor, _NEW_METHODS, functools.partial(_factory, default=None))
    _replace(torch, ("tensor", "as_tensor", "asarray"), _from_data)
    _replace(torch, ("sparse_coo_tensor",), _sparse)
    _replace(Tensor, ("__deepcopy__",), _keeping_place)
    torch.Generator = _Generator
    torch._C._nn._parse_to = _keeping_cuda(torch._C._nn._parse_to)
    Tensor.new_tensor = _new_tensor
    Tensor.to = _to
    Tensor.cuda = lambda self, device=None, non_blocking=False: _to(self, CUDA, non_blocking=non_blocking)
    Tensor.cpu = lambda self, **kwargs: _to(self, "cpu", **kwargs)
    Tensor.type_as = lambda self, other: _to(self, other)
    Tensor.tolist = _tolist
    Tensor.numpy = _numpy
    Tensor.type = _type
    Tensor.pin_memory = _pin_memory
    Tensor.is_pinned = lambda self: memory.is_pinned(self)
    Tensor.get_device = lambda self: 0 if _is_on_device(self) else -1
    Tensor.device = property(_device)
    Tensor.is_cpu = property(_is_cpu)
    Tensor.is_cuda = property(lambda self: _is_on_device(self) and not is_torch_asking(1))
