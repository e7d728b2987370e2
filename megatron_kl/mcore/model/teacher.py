"""What a reference's pass leaves for a dense divergence: hidden states on the host, and its head on the device."""

import torch
from torch import Tensor

from megatron_kl.mcore.model.request import HeadInput


class Teacher:
    """Keeps one rollout batch's output of the reference.

    Args:
        borrowed: Whether the head's weight may hold other values by the time that it is read, as it does after a
            swap. It is then copied once.
    """

    def __init__(self, *, borrowed: bool) -> None:
        self._borrowed = borrowed
        self._weight: Tensor | None = None
        self._rows: dict[bytes, Tensor] = {}

    def keep(self, given: HeadInput) -> HeadInput:
        """A lasting copy of what reached the reference's head."""
        assert given.weight is not None
        if self._weight is None:
            weight = given.weight.detach()
            self._weight = weight.clone() if self._borrowed else weight
        # Only later work on the same stream reads this copy, so the host needn't wait for it.
        hidden = given.values.to(self._weight.dtype).to("cpu", non_blocking=True, copy=True)
        return HeadInput(values=hidden, weight=self._weight)

    def keep_rows(self, given: HeadInput, tokens: Tensor) -> None:
        """For a host that regroups its rows between passes: file each row under its `tokens` [b, s]."""
        for key, row in zip(_keys(tokens), given.values.split(1, dim=1), strict=True):
            self._rows[key] = self.keep(HeadInput(values=row, weight=given.weight)).values

    def rows(self, tokens: Tensor) -> HeadInput:
        """What `keep_rows` has filed for the rows of `tokens`, in their order."""
        assert self._weight is not None
        rows = [self._rows[key].to(self._weight.device, non_blocking=True) for key in _keys(tokens)]
        return HeadInput(values=torch.cat(rows, dim=1), weight=self._weight)


def _keys(tokens: Tensor) -> list[bytes]:
    return [row.numpy().tobytes() for row in tokens.cpu()]
