"""Write a Megatron model as a Hugging Face folder."""

import contextlib
import json
import math
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_kl._support import require
from megatron_kl.distributed import groups
from megatron_kl.mcore import core
from megatron_kl.mcore.hf.names import hf_shapes, pieces, shards_of
from megatron_kl.mcore.hf.weights import INDEX, SIDE_FILES, read_architecture, read_json
from megatron_kl.mcore.model.chunks import Chunks

_FILE_BYTES = 4 << 30


def side_files(source: Path) -> list[str]:
    """List all that an export takes over from the folder `source`, such as the tokenizer and its templates."""
    paths = {path for pattern in SIDE_FILES for path in source.glob(pattern) if path.is_file()}
    return sorted(str(path.relative_to(source)) for path in paths)


@contextlib.contextmanager
def _writing(world: groups.Group) -> Iterator[None]:
    with groups.failing_together(world):
        try:
            yield
        except (OSError, require("safetensors", "train").SafetensorError) as error:
            raise OSError(
                f"couldn't write the export: {error}. If the disk is full, make room and pass --resume."
            ) from error


def export(chunks: Chunks, source: Path, destination: Path | None, *, stop_tokens: Collection[int] = ()) -> None:
    """Fill rank 0's empty folder `destination` like `source`, one file at a time. This is a collective.

    `stop_tokens` join the end-of-sequence tokens that `source` lists.
    """
    save_file = require("safetensors.torch", "train").save_file
    arch = read_architecture(source)
    dtype = chunks.config.params_dtype
    world = chunks.world
    shapes = hf_shapes(arch)
    folder = destination if groups.rank(world) == 0 else None
    chunks.finish_param_gather()
    is_main = core("dist_checkpointing.mapping").is_main_replica
    shards = [s for model in chunks.models for entry in model.sharded_state_dict().values() for s in shards_of(entry)]
    mine = [piece for shard in shards if is_main(shard.replica_id) for piece in pieces(shard, arch)]
    listing = groups.gather_objects([(piece.name, piece.place, piece.local.shape) for piece in mine], world)

    split = require("huggingface_hub", "train").split_state_dict_into_shards_factory(
        shapes,
        get_storage_size=lambda shape: math.prod(shape) * dtype.itemsize,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=_FILE_BYTES,
    )
    for file, listed in split.filename_to_tensors.items():
        names = set(listed)
        tensors = {name: torch.empty(shapes[name], dtype=dtype) for name in names} if folder else {}
        _collect([piece for piece in mine if piece.name in names], listing, tensors, chunks)
        with _writing(world):
            if folder:
                save_file(tensors, folder / file, metadata={"format": "pt"})
    with _writing(world):
        if folder:
            _finish_folder(source, folder, dtype, split.tensor_to_filename if split.is_sharded else None)
            if stop_tokens:
                _add_stop_tokens(folder, stop_tokens)


def _add_stop_tokens(folder: Path, tokens: Collection[int]) -> None:
    for path in filter(Path.is_file, [folder / "config.json", folder / "generation_config.json"]):
        settings = read_json(path)
        listed = settings.get("eos_token_id")
        # Its own stay first, because transformers pads with the first where no padding token is set.
        own = [listed] if isinstance(listed, int) else listed or []
        settings["eos_token_id"] = [*own, *sorted(set(tokens).difference(own))]
        path.write_text(json.dumps(settings, indent=2))


def _collect(mine: list[Any], listing: list[list[Any]], tensors: dict[str, Tensor], chunks: Chunks) -> None:
    """Send this rank's pieces to rank 0, which puts everyone's into `tensors`."""
    for piece in mine:
        if tensors:
            tensors[piece.name][piece.place] = piece.local.cpu()
        else:
            dist.send(piece.local.to(chunks.config.params_dtype).contiguous(), 0)
    for rank, theirs in list(enumerate(listing))[1:]:
        for name, index, shape in theirs:
            if name in tensors:
                buffer = torch.empty(shape, dtype=chunks.config.params_dtype, device=chunks.device)
                dist.recv(buffer, rank)
                tensors[name][index] = buffer.cpu()


def _finish_folder(source: Path, folder: Path, dtype: torch.dtype, index: dict[str, str] | None) -> None:
    for name in side_files(source):
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(source / name, folder / name)
    config = read_json(source / "config.json")
    config.pop("transformers_weights", None)  # it names a file of the source's
    config.update(
        dict.fromkeys({"dtype", "torch_dtype"} & config.keys() or ["dtype"], str(dtype).removeprefix("torch."))
    )
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    for path in folder.glob("*.safetensors"):
        shutil.copymode(folder / "config.json", path)  # safetensors ignores the umask, and lets only the owner read
    if index is not None:
        (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": index}, indent=2))
