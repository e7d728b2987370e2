"""Import the real Python of Transformer Engine or Apex, over modules that take the place of their compiled ones."""

import collections
import dataclasses
import functools
import importlib
import importlib.machinery
import importlib.util
import os
import sys
import types

import torch

from tests.support import strict_device
from tests.support.cuda_libraries import attention, kernels

launches = collections.Counter()  # of each stand-in, in this process


@dataclasses.dataclass(frozen=True)
class _Member:
    name: str
    value: int

    def __int__(self):
        return self.value


class _Unimplemented(type):
    """A compiled function, class or enum that has no stand-in. It can be named, and so can an enum's members."""

    def __call__(cls, *args, **kwargs):
        raise NotImplementedError(f"the compiled {cls.__name__} has no stand-in")

    def __getattr__(cls, name):
        if name.startswith("_"):
            raise AttributeError(name)
        members = [value for value in vars(cls).values() if isinstance(value, _Member)]
        setattr(cls, name, _Member(name=name, value=len(members)))
        return getattr(cls, name)


def _as_kernel(function):
    @functools.wraps(function)
    def launch(*args, **kwargs):
        launches[function.__name__] += 1
        return function(*args, **kwargs)

    return strict_device.kernel(launch)


def _add_module(name, functions=()):
    module = types.ModuleType(name)
    module.__spec__ = importlib.machinery.ModuleSpec(name, loader=None)

    @functools.cache
    def unimplemented(attribute):
        if attribute.startswith("__"):
            raise AttributeError(attribute)
        return _Unimplemented(attribute, (), {})

    module.__getattr__ = unimplemented
    for function in functions:
        setattr(module, function.__name__, _as_kernel(function))
    sys.modules[name] = module
    return module


def _put_first(folder, package):
    """Before any real installation, which CPU mode has hidden."""
    sys.modules.pop(package, None)
    sys.path.insert(0, str(folder))


def _with_named_device(init):
    """Megatron gives a layer its device by number, for which `torch.device` would ask the real driver."""

    @functools.wraps(init)
    def initialize(*args, device, **kwargs):
        init(*args, device=f"cuda:{device}" if isinstance(device, int) else device, **kwargs)

    return initialize


def import_transformer_engine(folder):
    _put_first(folder, "transformer_engine")
    # With these it loads no CUDA library and compiles nothing, and its softmax is torch's.
    os.environ.update(NVTE_PROJECT_BUILDING="1", NVTE_TORCH_COMPILE="0", NVTE_MASKED_SOFTMAX_FUSION="0")
    _add_module("transformer_engine.pytorch.onnx_extensions")  # which would need four more packages
    extension = _add_module("transformer_engine_torch", [*kernels.LAYERS, *kernels.OPTIMIZER, *attention.KERNELS])
    extension.multi_tensor_scale_tensor = extension.multi_tensor_scale
    extension.get_cudnn_version = lambda: 91900
    extension.get_cublasLt_version = lambda: 130100
    extension.get_num_cublas_streams = lambda: 1
    # It asks only in half precision. In fp32 it takes its own attention in torch, as it does on a GPU.
    extension.get_fused_attn_backend = lambda *_: extension.NVTE_Fused_Attn_Backend.NVTE_F16_arbitrary_seqlen
    extension.__all__ = [name for name in vars(extension) if not name.startswith("_")]
    extension.__all__ += ["layernorm_fwd", "layernorm_bwd"]

    torch._efficientzerotensor = torch.zeros  # the strict device marks storages, and that tensor has none

    # The package's own __init__ would look for the compiled extension, so it runs last.
    spec = importlib.util.find_spec("transformer_engine")
    package = sys.modules["transformer_engine"] = importlib.util.module_from_spec(spec)
    importlib.import_module("transformer_engine.common").load_framework_extension = lambda framework: None
    importlib.import_module("transformer_engine.pytorch")
    sys.modules["transformer_engine.jax"] = None
    spec.loader.exec_module(package)
    for layer in (package.pytorch.RMSNorm, package.pytorch.GroupedLinear):
        layer.__init__ = _with_named_device(layer.__init__)


def import_apex(folder):
    _put_first(folder, "apex")
    _add_module("amp_C", kernels.OPTIMIZER)
    torch.cuda.IntTensor = functools.partial(torch.tensor, dtype=torch.int32, device="cuda")
    importlib.import_module("apex.optimizers")
