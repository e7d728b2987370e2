"""Every group is really gloo. One that was asked for as NCCL says that it is, and takes only what NCCL takes."""

import functools
import inspect
import weakref

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from tests.support.strict_device import counts, memory, stream
from tests.support.strict_device.memory import DEVICE, HOST
from tests.support.strict_device.tensors import is_torch_asking

# With no back end named, torch makes only that of the machine's accelerator.
_CONFIGS = {"undefined": "cuda:nccl", "nccl": "cuda:nccl", "gloo": "cpu:gloo,cuda:gloo"}
_NOT_IN_NCCL = (torch.int16, torch.uint16, torch.uint32, torch.uint64)
_ON_THE_HOST = (
    "all_gather_object", "broadcast_object_list", "gather_object", "scatter_object_list", "send_object_list",
    "recv_object_list", "barrier",
)  # fmt: skip
_backends = {}  # for each group's name, its back end for each type of device


def pose_as(group, backend):
    config = _CONFIGS.get(backend, backend)
    _backends[group.group_name] = dict(pair.split(":") for pair in config.split(","))
    c10d._world.pg_backend_config[group] = config
    c10d._world.pg_map[group] = (backend, c10d._world.pg_map[group][1])  # its subgroups inherit this


def _check_for_nccl(func, args, tensors):
    for tensor in tensors:
        if tensor.dtype in _NOT_IN_NCCL:
            raise TypeError(f"Input tensor data type is not supported for NCCL process group: {tensor.dtype}")
    # Lists of lists are copied to and from a flat buffer.
    direct = [item for arg in args for item in (arg if isinstance(arg, list) else [arg]) if torch.is_tensor(item)]
    if not all(tensor.is_contiguous() for tensor in direct):
        raise ValueError(f"Tensors must be contiguous in {func} on NCCL")


def check(func, args):
    group = dist.ProcessGroup.unbox(next(arg for arg in args if isinstance(arg, torch.ScriptObject)))
    backends = _backends[group.group_name]
    tensors = memory.tensors_in(args)
    places = {memory.place_of(tensor) for tensor in tensors}
    if "barrier" not in func.name():
        if HOST in places and ("cpu" not in backends or DEVICE in places):
            raise RuntimeError(f"No backend type associated with device type cpu ({func})")
        if HOST in places:
            for tensor in tensors:
                stream.check_host_access(tensor, func)
        elif backends["cuda"] == "nccl":
            _check_for_nccl(func, args, tensors)
    counts.record("collective", func, size=max((tensor.nbytes for tensor in tensors), default=0))


def _on_gloo(make_group):
    @functools.wraps(make_group)
    def make(size, rank, ranks, backend, *args, **kwargs):
        kwargs.update(backend_options=None, device_id=None)
        group, store = make_group(size, rank, ranks, dist.Backend("gloo"), *args, **kwargs)
        if isinstance(group, dist.ProcessGroup):
            pose_as(group, str(backend))
        return group, store

    return make


def _waited_for(function):
    """torch makes these collectives' tensors itself, on the device if it has to, and reads them on the host."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call(*args, **kwargs):
        group = signature.bind(*args, **kwargs).arguments.get("group") or dist.group.WORLD
        if memory.thread.checked and isinstance(group, dist.ProcessGroup):
            counts.record("collective", function.__name__)
            if "cpu" not in _backends[group.group_name]:
                stream.sync(function.__name__)
        with memory.unchecked():
            return function(*args, **kwargs)

    return call


def install():
    init = inspect.unwrap(dist.init_process_group)  # without CPU mode's wrapper
    wait = dist.Work.wait
    finished = weakref.WeakSet()
    real_device_types = dist.ProcessGroup._device_types

    @functools.wraps(init)
    def init_without_device(*args, device_id=None, **kwargs):
        return init(*args, **kwargs)

    def wait_unchecked(work, *args, **kwargs):
        if work in finished:  # NCCL allows a second wait, where gloo would wait for a second message
            return True
        finished.add(work)
        with memory.unchecked():  # gloo finishes some collectives here, with copies that NCCL doesn't make
            return wait(work, *args, **kwargs)

    def device_types(group):
        if is_torch_asking(1):
            return real_device_types.__get__(group)
        return [torch.device(name) for name in _backends[group.group_name]]

    dist.init_process_group = init_without_device
    dist.Work.wait = wait_unchecked
    dist.ProcessGroup._device_types = property(device_types)
    c10d._new_process_group_helper = _on_gloo(c10d._new_process_group_helper)
    for name in _ON_THE_HOST:
        setattr(dist, name, _waited_for(getattr(dist, name)))
