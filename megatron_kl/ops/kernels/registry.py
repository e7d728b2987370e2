"""Each back end's devices and abilities, and the choice among them."""

import dataclasses
from collections.abc import Callable, Collection

import torch
from torch.torch_version import TorchVersion

from megatron_kl._support import MissingExtraError, check_choice, require, warn_once
from megatron_kl.ops.kernels import native_backend, native_build, native_gathered, torch_backend, torch_gathered
from megatron_kl.ops.kernels.contract import Kernels, needs
from megatron_kl.ops.kernels.gathered_contract import GatheredKernels
from megatron_kl.ops.request import Request

AUTO = "auto"
_LEAST_TRITON = "3.5"  # the first with triton.constexpr_function
_SOFTMAX = frozenset({"maximum", "total", "target", "moment", "omitted"})
_DENSE = frozenset({"ref_maximum", "ref_total", "ref_target", "gap", "ref_gap", "mixture", "ref_mixture"})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Backend:
    name: str
    device: str | None  # the type of device that it runs on; None for any
    statistics: frozenset[str]  # those of `contract.needs` that it computes, together with their terms of the gradient
    load: Callable[[], Kernels]  # raises if something that it needs is missing here
    load_gathered: Callable[[], GatheredKernels] = lambda: torch_gathered  # called only after `load`
    emulated: Callable[[], bool] = lambda: False  # whether it runs on other devices too, slowly, if asked for by name
    hint: str = ""  # for an error about the device


def _load_triton() -> Kernels:
    triton = require("triton", "triton")
    if TorchVersion(triton.__version__) < _LEAST_TRITON:
        raise MissingExtraError(f"the Triton kernels need Triton {_LEAST_TRITON} or later, not {triton.__version__}")
    from megatron_kl.ops.kernels import triton_backend

    return triton_backend


def _load_triton_gathered() -> GatheredKernels:
    from megatron_kl.ops.kernels import triton_gathered

    return triton_gathered


def _load_native() -> Kernels:
    native_build.library()
    return native_backend


# "auto" takes the first that fits.
BACKENDS = [
    Backend(
        name="triton",
        device="cuda",
        statistics=_SOFTMAX | _DENSE,
        load=_load_triton,
        load_gathered=_load_triton_gathered,
        emulated=lambda: getattr(_load_triton(), "INTERPRETED", False),
        hint=", or set TRITON_INTERPRET=1 before Triton is imported",
    ),
    Backend(
        name="native",
        device="cpu",
        statistics=_SOFTMAX | _DENSE,
        load=_load_native,
        load_gathered=lambda: native_gathered,
    ),
    Backend(name="torch", device=None, statistics=_SOFTMAX | _DENSE, load=lambda: torch_backend),
]


def check_backend_name(argument: str, name: str) -> None:
    check_choice(argument, name, [AUTO, *(backend.name for backend in BACKENDS)])


def check_backend_loads(argument: str, name: str) -> None:
    """For start-up, when the tensors' device may not be known yet."""
    check_backend_name(argument, name)
    for backend in BACKENDS:
        if backend.name == name:
            backend.load()


def _first_that_fits(device: torch.device, statistics: Collection[str]) -> Backend:
    for backend in BACKENDS:
        if backend.device not in (None, device.type) or not backend.statistics.issuperset(statistics):
            continue
        try:
            backend.load()
        except (MissingExtraError, native_build.BuildError) as error:
            warn_once(f"backend='auto' takes a slower back end than {backend.name}: {error}")
        else:
            return backend
    raise RuntimeError(f"no back end computes the statistics {', '.join(statistics)} on {device.type}")


def choose_backend(name: str, device: torch.device, statistics: Collection[str] = ()) -> Backend:
    """Return the back end that `name` stands for. Raise if it can't compute `statistics` on `device`."""
    if name == AUTO:
        return _first_that_fits(device, statistics)
    check_backend_name("backend", name)
    backend = next(backend for backend in BACKENDS if backend.name == name)
    if backend.device is not None and backend.device != device.type and not backend.emulated():
        raise RuntimeError(
            f"backend={name!r} needs {backend.device.upper()} tensors, got {device.type} ones. "
            f"Use backend='auto'{backend.hint}."
        )
    if missing := set(statistics) - backend.statistics:
        raise RuntimeError(f"backend={name!r} doesn't compute {', '.join(sorted(missing))}. Use backend='auto'.")
    backend.load()
    return backend


def kernels_for(request: Request) -> Kernels:
    return choose_backend(request.backend, request.labels.device, needs(request)).load()


def gathered_kernels_for(request: Request) -> GatheredKernels:
    return choose_backend(request.backend, request.labels.device).load_gathered()
