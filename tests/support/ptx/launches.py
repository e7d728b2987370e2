"""Send Triton's launches to the simulation. That needs a process that has never had Triton's interpreter on."""

import contextlib
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from megatron_kl.ops.kernels import triton_backend
from tests.support.ptx.scheduling import simulate


class _NoDevice:
    """This is just enough of a driver for Triton to compile."""

    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = lambda: capability  # compiled kernels are cached by device
        self.get_current_stream = lambda device: 0


@contextlib.contextmanager
def simulated_gpu(capability):
    """Compile each launch for `capability`, and simulate it. Yield a list of the launches as (name, arguments)."""
    launched = []
    run = triton.JITFunction.run

    def compile_and_simulate(kernel, *args, grid, warmup, **keywords):
        compiled = run(kernel, *args, grid=grid, warmup=True, **keywords)
        given = {**dict(zip(kernel.arg_names, args, strict=False)), **keywords}
        arguments = {name: given[name] for name, kind in compiled.src.signature.items() if kind != "constexpr"}
        launched.append((compiled.name, arguments))
        simulate(
            compiled.asm["ptx"],
            {**arguments, "global_scratch": 0, "profile_scratch": 0},  # Triton adds these two to every kernel
            grid=grid,
            threads=32 * compiled.metadata.num_warps,
            shared_bytes=compiled.metadata.shared,
        )

    triton.runtime.driver.set_active(_NoDevice(capability))
    with (
        mock.patch.object(triton.JITFunction, "run", compile_and_simulate),
        mock.patch.object(triton_backend, "INTERPRETED", True),  # so that the back end takes CPU tensors
    ):
        yield launched
