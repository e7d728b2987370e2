"""Host copies of a model's weights, split over the ranks that hold the same ones."""

import datetime
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_kl.ops import groups
from megatron_kl.rl import host_memory

Snapshot = dict[str, Tensor]
_ALIGN = 64


class Replicated(NamedTuple):
    """A tensor that is equal on every rank of `group`."""

    tensor: Tensor
    group: groups.Group


class SplitWeights:
    """Gives each tensor one owner in its group. A snapshot holds only the tensors that this rank owns.

    Whole tensors are the unit, so that a snapshot goes into a sharded checkpoint as it is, and comes back into the
    model by broadcasts in place, with no spare memory on the device.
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

    def _layout(self, widen: bool) -> list[tuple[torch.dtype, int]]:
        """Each owned tensor's dtype and padded bytes. `widen` turns half precision into fp32."""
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

    def capture(self, snapshot: Snapshot) -> None:
        """Copy the model into `snapshot`."""
        for name, tensor in self.owned.items():
            snapshot[name].copy_(tensor.data, non_blocking=True)
        self._wait()

    def install(self, snapshot: Snapshot, timeout: float | None = None) -> None:
        """Copy `snapshot` into the model: a collective over each group. `timeout` is in seconds."""
        for name, tensor in self.owned.items():
            tensor.data.copy_(snapshot[name], non_blocking=True)
        works = [
            dist.broadcast(tensor.data, group_src=self._owners[name], group=group, async_op=True)
            for name, (tensor, group) in self._weights.items()
            if groups.size(group) > 1
        ]
        deadline = None if timeout is None else time.monotonic() + timeout
        for work in works:
            if deadline is None:
                work.wait()
            else:
                work.wait(datetime.timedelta(seconds=max(deadline - time.monotonic(), 0.1)))
        self._wait()

    def _wait(self) -> None:
        # The host is about to read or reuse memory that asynchronous copies still touch.
        if self._on_gpu:
            torch.cuda.current_stream().synchronize()
