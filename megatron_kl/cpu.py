"""CPU mode runs unmodified Megatron-Core on gloo, to debug any parallel layout without a GPU.

    import megatron_kl.cpu
    megatron_kl.cpu.enable()    # before Megatron is imported; does nothing where there is a GPU

Megatron addresses CUDA by name. This module points those few entry points of torch at the CPU. Megatron's code,
its schedules and every collective stay real. Transformer Engine and Apex, which have only CUDA kernels, are hidden.
Nothing else in the package imports this module, except the commands.
"""

import builtins
import collections
import contextlib
import functools
import importlib.util
import inspect
import logging
import os
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.jit._builtins
import torch.utils._device

_FACTORIES = (
    "arange", "as_tensor", "empty", "empty_like", "eye", "full", "full_like", "linspace", "ones", "ones_like",
    "rand", "randint", "randn", "randperm", "tensor", "zeros", "zeros_like",
)  # fmt: skip
# Megatron prefers these to torch wherever they import, and without a driver their import can raise anything.
_CUDA_LIBRARIES = ("transformer_engine", "transformer_engine_torch", "apex", "amp_C", "fused_weight_gradient_mlp_cuda")
_active = False


def is_active() -> bool:
    return _active


def enable() -> bool:
    """Switch CPU mode on for this process, unless it has a GPU. It returns whether it is on."""
    global _active
    if _active or torch.cuda.is_available():
        return _active
    if "megatron.core" in sys.modules:
        raise RuntimeError("megatron_kl.cpu.enable() has to run before megatron.core is imported")
    # Megatron compiles its small fusions, which takes longer on a CPU than it saves, and needs a C++ compiler.
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    hide_cuda_libraries()
    # Without Transformer Engine, 0.16.1's MoE router reads this name and never defines it. Its module isn't loaded yet.
    _assign(builtins, te_general_gemm=None)
    _redirect_tensors()
    _redirect_random()
    _redirect_runtime()
    _redirect_collectives()
    _active = True
    return True


def hide_cuda_libraries() -> None:
    """From now on Transformer Engine and Apex seem not to be installed, even if they were imported before."""
    for library in _CUDA_LIBRARIES:
        if library in sys.modules or importlib.util.find_spec(library):
            for name in [name for name in sys.modules if name.startswith(f"{library}.")]:
                del sys.modules[name]
            sys.modules[library] = None  # type: ignore[assignment]


def is_hidden(library: str) -> bool:
    """Return whether `library` is installed, and hidden."""
    return library in sys.modules and sys.modules[library] is None


def enable_megatron_lm() -> None:
    """After `enable`, also let Megatron-LM's training loop run, which asks for a GPU by name and builds kernels."""
    properties = types.SimpleNamespace(major=0, minor=0, name="CPU", total_memory=1)
    _assign(
        torch.cuda, get_device_properties=lambda *_: properties, memory_stats=lambda *_: collections.defaultdict(int)
    )
    _assign(torch.cuda, device_memory_used=lambda *_: 0, set_stream=_nothing)
    # Megatron RL keeps its reference as tensor.cpu(), counting on a copy.
    _assign(torch.Tensor, cpu=lambda self, *_, **__: self.clone())
    initialize = importlib.import_module("megatron.training.initialize")

    class OneGpu:
        """This is torch, as that one module sees it."""

        cuda = types.SimpleNamespace(**{**vars(torch.cuda), "is_available": lambda: True, "device_count": lambda: 1})

        def __getattr__(self, name: str) -> Any:
            return getattr(torch, name)

    _assign(initialize, torch=OneGpu())
    if hasattr(initialize, "fused_kernels"):
        _assign(initialize.fused_kernels, load=_nothing)
    if importlib.util.find_spec("megatron.core.datasets.helpers_cpp"):  # wheels have it built, and no Makefile
        _assign(importlib.import_module("megatron.core.datasets.utils"), compile_helpers=_nothing)


def _on_cpu(device: Any) -> Any:
    named_cuda = isinstance(device, str | torch.device) and str(device).startswith("cuda")
    return "cpu" if named_cuda or type(device) is int else device


def _placed(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if "device" in kwargs:
            kwargs["device"] = _on_cpu(kwargs["device"])
        kwargs.pop("pin_memory", None)
        return function(*args, **kwargs)

    return wrapper


def _assign(target: object, **attributes: Any) -> None:
    for name, value in attributes.items():
        # Dynamo tables torch's functions by identity, and fails to import if two names share one.
        shared = inspect.isfunction(value) and inspect.ismodule(target) and not hasattr(value, "__wrapped__")
        setattr(target, name, functools.partial(value) if shared else value)


def _redirect_tensors() -> None:
    # torch caches the factories by identity. Without the originals in there, `with torch.device("meta")` stops working.
    torch.utils._device._device_constructors()
    for name in _FACTORIES:
        factory = _placed(getattr(torch, name))
        factory.__qualname__ = name  # by which pickle finds it
        torch.jit._builtins._register_builtin(factory, f"aten::{name}")  # or TorchScript would compile the wrapper
        setattr(torch, name, factory)
    to = torch.Tensor.to
    type_of = torch.Tensor.type

    @functools.wraps(to)  # tensor subclasses see it by its name
    def move(self: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        return to(self, *map(_on_cpu, args[:1]), *args[1:], **kwargs)

    def type_name(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        result = type_of(self, *args, **kwargs)
        # Megatron's optimizers tell precisions apart by CUDA's type names.
        if isinstance(result, str) and sys._getframe(1).f_globals.get("__name__", "").startswith("megatron."):
            return result.replace("torch.", "torch.cuda.")
        return result

    def itself(self: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        return self

    _assign(torch.Tensor, to=_placed(move), type=type_name, cuda=itself, pin_memory=itself, record_stream=_nothing)
    _assign(torch.Tensor, new_empty=_placed(torch.Tensor.new_empty))
    parse = torch._C._nn._parse_to  # behind Module.to, and tensordict's
    _assign(
        torch._C._nn, _parse_to=_placed(lambda *args, **kwargs: parse(*map(_on_cpu, args[:1]), *args[1:], **kwargs))
    )


def _redirect_random() -> None:
    """The CPU's generator plays CUDA's, so Megatron's RNG tracker works, dropout included."""
    for module in (torch.cuda, torch.cuda.random):
        _assign(
            module,
            get_rng_state=lambda *_, **__: torch.get_rng_state(),
            set_rng_state=lambda state, *_, **__: torch.set_rng_state(state),
            manual_seed=torch.default_generator.manual_seed,
            manual_seed_all=_nothing,
        )
    _assign(torch.cuda, default_generators=(torch.default_generator,), _lazy_call=lambda call, **_: call())
    # With one generator in both roles, the tracker would complain at every fork.
    logging.getLogger("megatron.core.tensor_parallel.random").setLevel(logging.ERROR)


def _nothing(*_: Any, **__: Any) -> None:
    return None


class _Idle:
    """This stands for a stream or event. A CPU has finished its work by the time a call returns."""

    __init__ = record = synchronize = wait = wait_event = wait_stream = _nothing

    def record_event(self, *_: Any) -> "_Idle":
        return self

    def query(self) -> bool:
        return True


def _redirect_runtime() -> None:
    _assign(
        torch.cuda,
        current_device=lambda: 0,
        set_device=_nothing,
        synchronize=_nothing,
        is_current_stream_capturing=lambda: False,
        Stream=_Idle,
        Event=type("Event", (_Idle,), {}),
        current_stream=lambda *_, **__: _Idle(),
        default_stream=lambda *_, **__: _Idle(),
        stream=lambda *_: contextlib.nullcontext(),
    )
    _assign(torch.cuda.nvtx, range_push=_nothing, range_pop=_nothing)


def _redirect_collectives() -> None:
    init = dist.init_process_group
    all_to_all = dist.all_to_all_single
    all_gather = dist.all_gather

    @functools.wraps(init)
    def init_on_gloo(backend: str | None = None, *args: Any, **kwargs: Any) -> None:
        kwargs.pop("device_id", None)
        init("gloo", *args, **kwargs)

    @functools.wraps(all_to_all)
    def all_to_all_with_lists(*args: Any, **kwargs: Any) -> Any:
        for name in ("output_split_sizes", "input_split_sizes"):
            if kwargs.get(name) is not None:
                kwargs[name] = [int(size) for size in kwargs[name]]
        return all_to_all(*args, **kwargs)

    @functools.wraps(all_gather)
    def all_gather_any_sizes(tensor_list: list[Any], tensor: Any, group: Any = None, async_op: bool = False) -> Any:
        if async_op or len({part.shape for part in tensor_list}) == 1:
            return all_gather(tensor_list, tensor, group, async_op)
        # Experts under tensor parallelism gather unequal parts. NCCL does that by broadcasts too, and gloo not at all.
        tensor_list[dist.get_rank(group)].copy_(tensor)
        for source, part in enumerate(tensor_list):
            dist.broadcast(part, group=group, group_src=source)
        return None

    _assign(dist, init_process_group=init_on_gloo, all_to_all_single=all_to_all_with_lists)
    _assign(dist, all_gather=all_gather_any_sizes)
