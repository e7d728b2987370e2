"""Compute checksums of whole files and of whole models, of which each rank reads an equal share."""

import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from torch import Tensor

from megatron_kl.app.model.folder import ModelFiles
from megatron_kl.distributed import groups
from megatron_kl.mcore.hf.weights import open_tensors

T = TypeVar("T")
# Checkpoints store the results, so the size of a block is part of their format.
_BLOCK_BYTES = 16 << 20


def _hash_in_parallel(digest: Callable[[T], str], parts: Sequence[T], group: groups.Group) -> list[str]:
    """Return every part's digest, on every rank."""
    ranks = groups.size(group)
    with groups.failing_together(group):
        mine = [digest(part) for part in parts[groups.rank(group) :: ranks]]
    shares = groups.gather_objects(mine, group)
    return [shares[index % ranks][index // ranks] for index in range(len(parts))]


def _joined(digests: Sequence[str]) -> str:
    return hashlib.sha256("".join(digests).encode()).hexdigest()


def _hash_block(path: Path, *, start: int) -> str:
    with path.open("rb") as file:
        file.seek(start)
        return hashlib.sha256(file.read(_BLOCK_BYTES)).hexdigest()


def hash_files(paths: Sequence[Path], group: groups.Group) -> list[str]:
    """Return the SHA-256 of each file's blocks' SHA-256s. This is a collective, and all ranks name the same files."""
    with groups.failing_together(group):
        sizes = [path.stat().st_size for path in paths]
    sizes = groups.gather_objects(sizes, group)[0]  # all must agree on the blocks, even of a file that is growing
    blocks = [(index, start) for index, size in enumerate(sizes) for start in range(0, size, _BLOCK_BYTES)]
    digests = _hash_in_parallel(lambda block: _hash_block(paths[block[0]], start=block[1]), blocks, group)
    by_file: list[list[str]] = [[] for _ in paths]
    for (index, _), digest in zip(blocks, digests, strict=True):
        by_file[index].append(digest)
    return [_joined(parts) for parts in by_file]


def hash_tensor(tensor: Tensor) -> str:
    """Return the SHA-256 of a CPU tensor's values as fp32."""
    return hashlib.sha256(tensor.float().contiguous().numpy().data).hexdigest()


def hash_weights(model: ModelFiles, group: groups.Group) -> str:
    """Return the checksum of every value as fp32, however the tensors are split into files. This is a collective."""
    with groups.failing_together(group):
        tensors = open_tensors(model.folder, model.architecture)
    blocks = []
    for name in sorted(tensors):
        rows, *columns = tensors[name].get_shape()
        height = max(_BLOCK_BYTES // (4 * columns[0]), 1) if columns else rows
        blocks += [(name, slice(start, min(start + height, rows))) for start in range(0, rows, height)]

    def digest(block: tuple[str, slice]) -> str:
        name, place = block
        return hash_tensor(tensors[name][place])

    return _joined(_hash_in_parallel(digest, blocks, group))
