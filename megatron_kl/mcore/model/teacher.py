"""What a reference's pass leaves for a dense divergence: hidden states on the host, and its head on the device."""

import dataclasses

import torch
from torch import Tensor

from megatron_kl.mcore.model.request import HeadInput, Operands


class Teacher:
    """Keeps one rollout batch's output of the reference. Of a head that isn't fused, it keeps the logits.

    Args:
        borrowed: Whether the head's weight may hold other values by the time that it is read, as it does after a
            swap. It is then copied once.
    """

    def __init__(self, *, borrowed: bool) -> None:
        self._borrowed = borrowed
        self._weight: Tensor | None = None
        self._rows: dict[bytes, HeadInput] = {}

    def keep(self, given: HeadInput) -> HeadInput:
        """A lasting copy of what reached the reference's head."""
        if isinstance(given, Tensor):
            return _on_host(given)
        if self._weight is None:
            weight = given.weight.detach()
            self._weight = weight.clone() if self._borrowed else weight
        hidden = _on_host(given.hidden.to(self._weight.dtype))
        return dataclasses.replace(given, hidden=hidden, weight=self._weight, own_logits=None)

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
