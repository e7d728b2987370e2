"""Show that an export is a run's own work, in a folder that has no record of its files."""

import itertools
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from megatron.core.dist_checkpointing import ShardedTensor

from megatron_kl.app.run_folder import CHECKPOINTS, EXPORT, checkpoint_files
from megatron_kl.app.run_folder.ownership import WEIGHTS
from megatron_kl.mcore.hf.export import side_files
from megatron_kl.mcore.hf.names import pieces
from megatron_kl.mcore.hf.weights import open_tensors, read_architecture, read_json
from megatron_kl.mcore.unpickling import data_only


def _holds_same_weights(checkpoint: Path, export: Path) -> bool:
    """It reads one of the checkpoint's tensors at a time, each of which is a stack over the layers."""
    arch = read_architecture(export)
    exported = open_tensors(export, arch)
    compared = set()
    for key, stored in dcp.FileSystemReader(checkpoint).read_metadata().state_dict_metadata.items():
        if not (key.startswith(("embedding.", "decoder.", "output_layer.")) and key.endswith(("weight", "bias"))):
            continue
        assert isinstance(stored, dcp.TensorStorageMetadata)
        stack = torch.empty(stored.size, dtype=stored.properties.dtype)
        dcp.load({key: stack}, checkpoint_id=checkpoint, no_dist=True)
        axes = stack.dim() - (1 if "norm" in key or key.endswith("bias") else 2)
        for place in itertools.product(*map(range, stack.shape[:axes])):
            offsets = [(axis, index, stack.shape[axis]) for axis, index in enumerate(place)]
            shard = ShardedTensor.from_rank_offsets(key, stack[place], *offsets, prepend_axis_num=axes)
            for piece in pieces(shard, arch):
                if not torch.equal(exported[piece.name][piece.place], piece.local):
                    return False
                compared.add(piece.name)
    return compared == exported.keys()


def _content(path: Path) -> Any:
    """Return the file's content, without the entries of config.json that an export changes."""
    if path.name != "config.json":
        return path.read_bytes()
    changed = ("dtype", "torch_dtype", "transformers_weights")
    return {name: value for name, value in read_json(path).items() if name not in changed}


def _is_of_a_checkpoint(run: Path) -> bool:
    try:
        with data_only():
            checkpoints = reversed(checkpoint_files.complete(run / CHECKPOINTS))
            return any(_holds_same_weights(checkpoint, run / EXPORT) for checkpoint in checkpoints)
    except Exception:  # whatever can't be read proves nothing
        return False


def proven_files(run: Path, *, source: Path) -> list[str]:
    """List the exported files that hold nothing but a checkpoint's weights, or are copies from the folder `source`."""
    export = run / EXPORT
    if not _is_of_a_checkpoint(run):
        return []
    weights = [path.name for path in export.iterdir() if WEIGHTS.fullmatch(path.name)]
    shared = set(side_files(export)) & set(side_files(source))
    return weights + [name for name in sorted(shared) if _content(export / name) == _content(source / name)]
