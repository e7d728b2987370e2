"""Read a distributed checkpoint as data. It holds pickles, and torch would run whatever they name."""

import contextlib
import pickle
import re
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch.distributed.checkpoint import CheckpointException, filesystem

from megatron_kl._support import patched

_DCP = "torch.distributed.checkpoint"
# What torch's and Megatron's writers put into a checkpoint's .metadata, besides dtypes.
_METADATA_CLASSES = {
    f"{_DCP}.metadata": "Metadata MetadataIndex StorageMeta TensorProperties TensorStorageMetadata "
    "ChunkStorageMetadata BytesStorageMetadata _MEM_FORMAT_ENCODING",
    f"{_DCP}.filesystem": "_StorageInfo _StoragePrefix",
    f"{_DCP}.planner": "SavePlan WriteItem WriteItemType TensorWriteData BytesIOWriteData",
    "torch.distributed._shard.sharded_tensor.metadata": "TensorProperties MEM_FORMAT_ENCODING",
    "megatron.core.dist_checkpointing.strategies.torch": "MCoreMetadata MCoreSavePlan",
    "torch": "Size",
    "torch.serialization": "_get_layout",
    "collections": "OrderedDict",
    "pathlib": "PosixPath PurePosixPath",
    "pathlib._local": "PosixPath PurePosixPath",
    "numpy": "dtype",
    "numpy.core.multiarray": "scalar",
    "numpy._core.multiarray": "scalar",
}


def _refusal(name: str) -> ValueError:
    return ValueError(f"it refers to {name}, which a checkpoint doesn't need, and loading that could run code")


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not (is_dtype or name in _METADATA_CLASSES.get(module, "").split()):
            raise _refusal(f"{module}.{name}")
        return super().find_class(module, name)


@contextlib.contextmanager
def data_only() -> Iterator[None]:
    """Inside, Megatron's and torch's checkpoint readers refuse a pickle that names anything but data.

    Objects are loaded weights-only, so `torch.serialization.add_safe_globals` admits a class of one's own.
    """
    load = torch.load

    def load_weights_only(*args: Any, **keywords: Any) -> Any:
        try:
            return load(*args, **{**keywords, "weights_only": True})
        except pickle.UnpicklingError as error:
            culprit = re.search(r"GLOBAL (\S+)", str(error))
            raise (_refusal(culprit[1]) if culprit else ValueError("it can't be loaded weights-only")) from None

    restricted = types.SimpleNamespace(**{**vars(pickle), "load": lambda file: _MetadataUnpickler(file).load()})
    with patched(torch, load=load_weights_only), patched(filesystem, pickle=restricted):
        try:
            yield
        except CheckpointException as error:  # no Exception, and its text is every rank's traceback
            (cause, _) = next(iter(error.failures.values()))
            raise ValueError(str(cause)) from cause
