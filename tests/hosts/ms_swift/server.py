"""Ranks that can import ms-swift: on the strict device, over the stand-ins for Transformer Engine's kernels."""

import contextlib
import importlib
import os
import sys
from unittest import mock

import torch
import torch.distributed as dist

from megatron_kl._support import in_place_of
from megatron_kl.ops.kernels import registry
from tests.support import cuda_libraries

FOLDER = os.environ.get("MS_SWIFT_PATH")
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "USE_HF": "1", "LOG_LEVEL": "ERROR"}


def _gather_flat(gather, output, values, *args, **kwargs):
    """accelerate gathers into a flat tensor, which NCCL allows and gloo doesn't."""
    return gather(output, values.flatten() if output.dim() == 1 else values, *args, **kwargs)


def import_swift(folder):
    dist.all_gather_into_tensor = in_place_of(dist.all_gather_into_tensor, _gather_flat)
    registry.BACKENDS[:] = [each for each in registry.BACKENDS if each.name != "triton"]  # its interpreter is slow
    sys.path.insert(0, folder)
    torch.jit._state.disable()  # TorchScript can't compile the strict device's functions
    cuda_libraries.extensions.import_transformer_engine(cuda_libraries.TRANSFORMER_ENGINE)
    for module in ("pipelines.train.rlhf", "trainers.grpo_trainer", "trainers.gkd_trainer", "trainers.dpo_trainer"):
        importlib.import_module(f"swift.megatron.{module}")


@contextlib.contextmanager
def swift_ranks():
    """Give a function like `ranks.on_ranks`."""
    with mock.patch.dict(os.environ, _OFFLINE), cuda_libraries._server(import_swift, FOLDER) as on_ranks:
        yield on_ranks
