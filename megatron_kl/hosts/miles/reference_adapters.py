"""miles loads --lora-adapter-path into its reference too, which would make a resumed policy its own reference.

So each save of the policy's adapters also gets the reference's. Like miles's own, they are in a file for each rank.
"""

import sys
from collections.abc import Mapping
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_kl._support import warn_once
from megatron_kl.hosts.common import saving

LORA = "miles.backends.megatron_utils.lora_utils"


def save(reference: Mapping[str, Tensor], folder: Path) -> None:
    if adapters := _adapters(reference):
        torch.save(adapters, _file(folder))


def restore(reference: Mapping[str, Tensor], folder: Path) -> None:
    """Overwrite the adapters among the tensors of `reference`."""
    adapters = _adapters(reference)
    if not adapters:
        return
    if not _file(folder).exists():
        warn_once(f"{folder} lacks the reference's adapters, so the reference takes the policy's.")
        return
    saved = torch.load(_file(folder), weights_only=True)
    for name, tensor in adapters.items():
        tensor.copy_(saved[name])


def _adapters(reference: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in reference.items() if sys.modules[LORA]._is_adapter_param_name(name)}


def _file(folder: Path) -> Path:
    return folder / saving.OWN_FOLDER / f"reference_adapters_rank{dist.get_rank()}.pt"
