"""What a reference's pass leaves for a dense divergence: hidden states on the host, and its head on the device."""

import dataclasses

import torch
from torch import Tensor

from megatron_kl.mcore.model.request import HeadInput, Operands
from megatron_kl.mcore.model.resplit import Resplit

_BLOCK_TOKENS = 512  # whose logits are split again at a time


class Teacher:
    """Keeps one rollout batch's output of the reference. Of a head that isn't fused, it keeps the logits.

    Args:
        borrowed: Whether the head's weight may hold other values by the time that it is read, as it does after a
            swap. It is then copied once.
        resplit: For a model of its own, whose shards may differ from the policy's. `keep` is then a collective over
            the tensor-parallel ranks.
    """

    def __init__(self, *, borrowed: bool, resplit: Resplit | None = None) -> None:
        self._borrowed = borrowed
        self._resplit = resplit
        self._weight: Tensor | None = None
        self._rows: dict[bytes, HeadInput] = {}

    def keep(self, given: HeadInput) -> HeadInput:
        """A lasting copy of what reached the reference's head."""
        if isinstance(given, Tensor):
            return self._lasting_logits(given.detach())
        if self._weight is None:
            self._weight = self._lasting_weight(given.weight.detach())
        hidden = _on_host(given.hidden.to(self._weight.dtype))
        return dataclasses.replace(given, hidden=hidden, weight=self._weight, own_logits=None)

    def _lasting_weight(self, weight: Tensor) -> Tensor:
        if self._resplit is not None and self._resplit.changes(len(weight)):
            return self._resplit.rows(weight)
        return weight.clone() if self._borrowed else weight

    def _lasting_logits(self, logits: Tensor) -> Tensor:
        length, rows, width = logits.shape
        if self._resplit is None or not self._resplit.changes(width):
            return _on_host(logits)
        shape = (length, rows, self._resplit.shard_width)
        kept = torch.empty(shape, dtype=logits.dtype, device="cpu", pin_memory=not logits.is_cpu)
        positions = max(_BLOCK_TOKENS // rows, 1)
        for block, place in zip(logits.split(positions), kept.split(positions), strict=True):
            place.copy_(self._resplit.rows(block.movedim(-1, 0)).movedim(0, -1).contiguous(), non_blocking=True)
        return kept

    def keep_rows(self, given: HeadInput, tokens: Tensor) -> None:
        """For a host that regroups its rows between passes: file each row under its `tokens` [b, s]."""
        for key, row in zip(_keys(tokens), _activations(given).split(1, dim=1), strict=True):
            self._rows[key] = self.keep(_with_activations(given, row))

    def rows(self, tokens: Tensor) -> HeadInput:
        """What `keep_rows` has filed for the rows of `tokens`, in their order and on their device."""
        kept = [self._rows[key] for key in _keys(tokens)]
        rows = [_activations(row).to(tokens.device, non_blocking=True) for row in kept]
        return _with_activations(kept[0], torch.cat(rows, dim=1))


def _on_host(tensor: Tensor) -> Tensor:
    # Only later work on the same stream reads this copy, so the host needn't wait for it.
    return tensor.detach().to("cpu", non_blocking=True, copy=True)


def _activations(given: HeadInput) -> Tensor:
    return given.hidden if isinstance(given, Operands) else given


def _with_activations(given: HeadInput, values: Tensor) -> HeadInput:
    return dataclasses.replace(given, hidden=values) if isinstance(given, Operands) else values


def _keys(tokens: Tensor) -> list[bytes]:
    return [row.numpy().tobytes() for row in tokens.cpu()]
