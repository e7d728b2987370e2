"""Where a tensor's bytes are. The mark is on the storage, so that views, `.data` and saved tensors keep it."""

import contextlib
import dataclasses
import enum
import threading

import torch
from torch.nested._internal.nested_tensor import NestedTensor


class Place(enum.Enum):
    HOST = "cpu"
    DEVICE = "cuda:0"
    # Sparse and meta tensors, and what torch's C++ makes "like" a tensor that we never see. These mix with both.
    UNKNOWN = "unknown"


HOST, DEVICE, UNKNOWN = Place


@dataclasses.dataclass
class Usage:
    """Bytes on the device, without an allocator's rounding and without the libraries' workspaces."""

    now: int = 0
    peak: int = 0


usage = Usage()
registered = {}  # the sizes of the ranges that cudaHostRegister has pinned, by address
generators = {}  # their places, by address: an operator gets a generator in a new Python object


class _Lease:
    """It lives as long as the storage that holds it."""

    def __init__(self, size):
        self.size = size
        self.usage = usage
        usage.now += size
        usage.peak = max(usage.peak, usage.now)

    def __del__(self):
        self.usage.now -= self.size


class _Thread(threading.local):
    checked = False  # torch's dispatch modes are for one thread, and so is the device
    wanted = None  # the place that the running factory was asked for


thread = _Thread()


@contextlib.contextmanager
def unchecked():
    """Inside, every tensor is a plain CPU tensor, and nothing is checked or counted."""
    before = thread.checked
    thread.checked = False
    try:
        with torch._C._DisableTorchDispatch():
            yield
    finally:
        thread.checked = before


def storage_of(tensor):
    if isinstance(tensor, NestedTensor):
        tensor = tensor._values
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage() if torch._C._has_storage(tensor) and not tensor.is_meta else None


def place_of(tensor):
    storage = storage_of(tensor)
    return UNKNOWN if storage is None else getattr(storage, "place", HOST)


def put(tensor, place):
    """Mark a tensor that was just made. Returns the bytes that this newly takes on the device."""
    storage = storage_of(tensor)
    if storage is None or getattr(storage, "place", None) is DEVICE:
        return 0
    storage.place = place
    if place is not DEVICE:
        return 0
    storage.lease = _Lease(storage.nbytes())
    return storage.lease.size


def pin(tensor):
    storage_of(tensor).pinned = True
    return tensor


def is_pinned(tensor):
    address = tensor.data_ptr()
    in_range = any(start <= address < start + size for start, size in registered.items())
    return in_range or getattr(storage_of(tensor), "pinned", False)


def tensors_in(values):
    """Also those in lists and tuples, at any depth."""
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found
