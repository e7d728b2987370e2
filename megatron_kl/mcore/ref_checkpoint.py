"""Read a reference's weights from a folder: Hugging Face's safetensors, or a Megatron distributed checkpoint."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from torch.distributed.checkpoint import FileSystemReader, TensorStorageMetadata

from megatron_kl.distributed import groups
from megatron_kl.mcore import core, ref_settings
from megatron_kl.mcore.hf import weights as hf_weights
from megatron_kl.mcore.hf.names import shards_of
from megatron_kl.mcore.model.chunks import Chunks
from megatron_kl.mcore.unpickling import data_only

# From a checkpoint's content metadata to the sharded state dict that is to be filled.
Describe = Callable[[Mapping[str, Any] | None], dict[str, Any]]


def read(folder: Path, describe: Describe, chunks: Chunks, *, vocab_size: int | None) -> None:
    """Fill the tensors, or raise if the weights are another architecture's. This is a collective.

    Where a folder has safetensors, nothing else in it is taken for weights.
    """
    if not hf_weights.has_weights(folder):
        folder = _latest_iteration(folder)
        if (folder / "metadata.json").is_file():
            _read_megatron(folder, describe, chunks, vocab_size=vocab_size)
            return
    sharded = describe(None)
    with groups.failing_together(chunks.world):
        arch = hf_weights.read_architecture(folder)
        ref_settings.check_same(ref_settings.from_architecture(arch), chunks, folder=folder)
        if arch.vocab_size > (rows := chunks.models[0].vocab_size):
            raise ValueError(f"the model in {folder} has {arch.vocab_size} tokens, and the policy only {rows}")
        _check_tokens(folder, arch.vocab_size, vocab_size=vocab_size)
        hf_weights.fill(sharded, folder)


def _latest_iteration(folder: Path) -> Path:
    """Return the checkpoint that Megatron-LM's --load would take from `folder`, or else `folder` itself."""
    tracker = folder / "latest_checkpointed_iteration.txt"
    if not tracker.is_file():
        return folder
    latest = tracker.read_text().strip()
    iteration = folder / (f"iter_{int(latest):07d}" if latest.isdecimal() else "release")
    if not (latest.isdecimal() or latest == "release") or not iteration.is_dir():
        raise ValueError(f"{tracker} names the iteration {latest!r}, but that folder has no such checkpoint")
    return iteration


def _check_tokens(folder: Path, tokens: int, *, vocab_size: int | None) -> None:
    if vocab_size is not None and tokens < vocab_size:
        raise ValueError(f"the model in {folder} has only {tokens} tokens, and vocab_size is {vocab_size}")


@contextlib.contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        with data_only():
            yield
    except Exception as error:  # garbage in a file raises whatever its parser meets first
        raise ValueError(f"{folder} can't be read as a Megatron checkpoint: {error}") from error


def _read_megatron(folder: Path, describe: Describe, chunks: Chunks, *, vocab_size: int | None) -> None:
    checkpointing = core("dist_checkpointing")
    with groups.failing_together(chunks.world):
        with _reading(folder):
            entries = FileSystemReader(folder).read_metadata().state_dict_metadata
            common = checkpointing.load_common_state_dict(str(folder))
            settings = ref_settings.from_checkpoint(folder, common)
        ref_settings.check_same(settings, chunks, folder=folder)
    sharded = describe(checkpointing.load_content_metadata(preloaded_state_dict=common))
    stored = {key: entry.size for key, entry in entries.items() if isinstance(entry, TensorStorageMetadata)}
    mine = {shard.key for entry in sharded.values() for shard in shards_of(entry)}
    wanted = set().union(*groups.gather_objects(mine, chunks.world))
    _check_same_tensors(folder, stored=set(stored), wanted=wanted)
    for key in sorted(wanted):
        if key.endswith(("word_embeddings.weight", "output_layer.weight")):  # Megatron lets their sizes differ
            _check_tokens(folder, stored[key][0], vocab_size=vocab_size)
    tensors = {name: entry.data for name, entry in sharded.items()}
    with _reading(folder):
        loaded = checkpointing.load({"model": sharded}, str(folder))
    for name, tensor in tensors.items():
        tensor.copy_(loaded["model"][name])


def _check_same_tensors(folder: Path, *, stored: set[str], wanted: set[str]) -> None:
    """A checkpoint that doesn't describe its model still shows a bias or a head that the policy would leave out."""
    # Multi-token prediction doesn't change the logits, and the optimizer's tensors have other roots.
    roots = ({key.partition(".")[0] for key in wanted} | {"output_layer"}) - {"mtp"}
    unused = [key for key in stored - wanted if key.partition(".")[0] in roots and "_extra_state" not in key]
    if unused:
        raise ValueError(f"the model in {folder} has {min(unused)}, which the policy lacks: pass it as ref_model")
    if missing := wanted - stored:
        raise ValueError(f"the model in {folder} lacks the policy's {min(missing)}: pass it as ref_model")
