"""Keep host copies of a model's weights, split over the ranks that hold the same ones."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_kl.distributed import groups
from megatron_kl.rl import host_memory

Snapshot = dict[str, Tensor]
_ALIGN = 64
SPARE_BYTES = 64 << 20  # the most that a swap or an average takes on the device, besides the model


class Replicated(NamedTuple):
    """This is a tensor that is equal on every rank of `group`."""

    tensor: Tensor
    group: groups.Group


class _Bucket(NamedTuple):
    """A bucket holds tensors of one owner that travel in one broadcast."""

    tensors: list[Tensor]
    group: groups.Group
    owner: int


def _broadcast(bucket: _Bucket) -> None:
    # Taken afresh each time, because some hosts give a parameter new memory.
    parts = [tensor.data.view(-1).view(torch.uint8) for tensor in bucket.tensors]
    sizes = [len(part) for part in parts]
    send = functools.partial(dist.broadcast, group_src=bucket.owner, group=bucket.group)
    if len(parts) == 1:
        send(parts[0])
    elif groups.rank(bucket.group) == bucket.owner:
        send(torch.cat(parts))
    else:
        message = parts[0].new_empty(sum(sizes))
        send(message)
        torch._foreach_copy_(parts, message.split(sizes))


class SplitWeights:
    """SplitWeights gives each tensor one owner in its group. A snapshot holds only the tensors that this rank owns.

    Whole tensors are the unit, so that a snapshot goes into a sharded checkpoint as it is. A large tensor comes back
    into the model by a broadcast in place, and small ones share a broadcast of at most `SPARE_BYTES`.
    """

    def __init__(self, weights: Mapping[str, Replicated]) -> None:
        self._weights = dict(weights)
        self._owners: dict[str, int] = {}
        loads: dict[groups.Group, list[int]] = {}
        for name, (tensor, group) in sorted(self._weights.items(), key=lambda item: -item[1].tensor.nbytes):
            if type(tensor.data) is not Tensor or not tensor.is_contiguous():
                raise ValueError(
                    f"can't swap {name}: it is a {type(tensor.data).__name__}, not a plain contiguous tensor. FP8, "
                    "quantised and FSDP-sharded parameters need a separate reference model or precomputed logprobs."
                )
            load = loads.setdefault(group, [0] * groups.size(group))
            self._owners[name] = load.index(min(load))
            load[self._owners[name]] += tensor.nbytes
        self.owned = {name: w.tensor for name, w in self._weights.items() if self._owners[name] == groups.rank(w.group)}
        self._on_gpu = any(weight.tensor.is_cuda for weight in self._weights.values())
        self._buckets = self._fill_buckets()
        self.communicates = bool(self._buckets)

    def _fill_buckets(self) -> list[_Bucket]:
        """Fill the buckets, largest first, so that each bucket but an owner's last is more than half full."""
        buckets = []
        newest: dict[tuple[groups.Group, int], _Bucket] = {}
        room: dict[tuple[groups.Group, int], int] = {}
        for name, owner in self._owners.items():
            tensor, group = self._weights[name]
            if groups.size(group) == 1 or tensor.numel() == 0:
                continue
            sender = (group, owner)
            if tensor.nbytes > room.get(sender, 0):
                newest[sender] = _Bucket(tensors=[], group=group, owner=owner)
                room[sender] = SPARE_BYTES
                buckets.append(newest[sender])
            newest[sender].tensors.append(tensor)
            room[sender] -= tensor.nbytes
        return buckets

    def _layout(self, widen: bool) -> list[tuple[torch.dtype, int]]:
        """Return each owned tensor's dtype and padded bytes. `widen` turns half precision into fp32."""
        dtypes = [
            torch.promote_types(t.dtype, torch.float32) if widen and t.is_floating_point() else t.dtype
            for t in self.owned.values()
        ]
        sizes = [t.numel() * dtype.itemsize for t, dtype in zip(self.owned.values(), dtypes, strict=True)]
        return [(dtype, -(-size // _ALIGN) * _ALIGN) for dtype, size in zip(dtypes, sizes, strict=True)]

    def snapshot_bytes(self, *, widen: bool = False) -> int:
        return sum(size for _, size in self._layout(widen))

    def allocate(self, folder: Path | None, *, widen: bool = False) -> Snapshot:
        layout = self._layout(widen)
        buffer = host_memory.allocate(self.snapshot_bytes(widen=widen), folder, pinned=self._on_gpu)
        pieces = buffer.split([size for _, size in layout])
        return {
            name: piece.view(dtype)[: tensor.numel()].view(tensor.shape)
            for (name, tensor), (dtype, _), piece in zip(self.owned.items(), layout, pieces, strict=True)
        }

    @contextlib.contextmanager
    def borrow(self, buffers: Sequence[Tensor]) -> Iterator[Snapshot | None]:
        """Yield a snapshot in the flat `buffers`, or None unless they have the room and hold only zeros there.

        They are zero again afterwards.
        """
        memory = [buffer.data.view(torch.uint8) for buffer in buffers]
        used = [0] * len(memory)
        snapshot = {}
        for (name, tensor), (_, size) in zip(self.owned.items(), self._layout(widen=False), strict=True):
            index = next((index for index, each in enumerate(memory) if used[index] + size <= len(each)), None)
            if index is not None:
                snapshot[name] = memory[index][used[index] :][: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
                used[index] += size
        borrowed = [each[:size] for each, size in zip(memory, used, strict=True) if size]
        if len(snapshot) < len(self.owned) or any(each.any() for each in borrowed):
            yield None
            return
        try:
            yield snapshot
        finally:
            for each in borrowed:
                each.zero_()

    def capture(self, snapshot: Snapshot) -> None:
        """Copy the model into `snapshot`."""
        for name, tensor in self.owned.items():
            snapshot[name].copy_(tensor.data, non_blocking=True)
        self._wait()

    def fold_into(self, average: Snapshot, *, share: float) -> None:
        """Give the model a `share` in `average`, as `_folded` does. The arithmetic is on the device."""
        for name, tensor in self.owned.items():
            for model_part, average_part in _pieces(tensor.data, average[name]):
                average_part.copy_(_folded(average_part, model_part, share=share), non_blocking=True)
        self._wait()

    def install(self, snapshot: Snapshot, *, share: float | None = None) -> None:
        """Copy `snapshot` into the model: a collective over each group.

        With a `share`, copy what `fold_into` would make of it, and leave it as it is.
        """
        for name, tensor in self.owned.items():
            if share is None and snapshot[name].dtype == tensor.dtype:
                tensor.data.copy_(snapshot[name], non_blocking=True)
                continue
            for model_part, snapshot_part in _pieces(tensor.data, snapshot[name]):
                model_part.copy_(_folded(snapshot_part, model_part, share=share or 0))
        for bucket in self._buckets:
            _broadcast(bucket)
        self._wait()

    def _wait(self) -> None:
        # The host is about to read or reuse memory that asynchronous copies still touch.
        if self._on_gpu:
            torch.cuda.current_stream().synchronize()


def _pieces(tensor: Tensor, on_host: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Return matching runs of both, so short that two in the host's dtype fit into `SPARE_BYTES`."""
    length = SPARE_BYTES // (2 * on_host.element_size())
    return zip(tensor.view(-1).split(length), on_host.view(-1).split(length), strict=True)


def _folded(average: Tensor, model: Tensor, *, share: float) -> Tensor:
    """Return average + share * (model - average), on the model's device. Integers are the model's own."""
    if share == 1 or not model.is_floating_point():
        return model.to(average.dtype)
    folded = average.to(model.device, non_blocking=True, copy=True)
    return folded.lerp_(model.to(average.dtype), share) if share else folded
