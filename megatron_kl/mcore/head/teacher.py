"""What a reference's pass leaves for a dense divergence: hidden states on the host, and its head on the device."""

import dataclasses
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_kl.mcore.head.operands import HeadInput, Operands, activations, unrounded, with_activations
from megatron_kl.mcore.head.resplit import Resplit

_BLOCK_TOKENS = 512  # whose logits are split again at a time
_SAMPLE_ROWS = 64  # of a weight, which show whether it has been overwritten


class _Known(NamedTuple):
    """This head's weight is made of parameters."""

    parameters: tuple[Tensor, ...]  # held, so that no other tensor gets their addresses
    sample: Tensor
    lasting: Tensor


class Teacher:
    """This keeps one rollout batch's output of the reference. Of a head that isn't fused, it keeps the logits.

    Args:
        borrowed: Whether the head's weight may hold other values by the time that it is read, as it does after a
            swap. Each weight that the model uses is then copied once.
        resplit: For a model of its own, whose shards may differ from the policy's. `keep` is then a collective over
            the tensor-parallel ranks.
    """

    def __init__(self, *, borrowed: bool, resplit: Resplit | None = None) -> None:
        self._borrowed = borrowed
        self._resplit = resplit
        self._weights: list[Tensor] = []
        self._known: dict[tuple[tuple[int, ...], ...], _Known] = {}
        self._rows: dict[bytes, HeadInput] = {}

    def keep(self, head_input: HeadInput) -> HeadInput:
        """Return a lasting copy of what reached the reference's head."""
        if isinstance(head_input, Tensor):
            return self._lasting_logits(head_input.detach())
        weight = self._lasting_weight(head_input)
        hidden = _on_host(head_input.hidden.to(weight.dtype))
        return unrounded(
            dataclasses.replace(head_input, hidden=hidden, weight=weight, weight_parts=(), own_logits=None)
        )

    def _lasting_weight(self, head_input: Operands) -> Tensor:
        """Parameters that were seen before need no comparison of values, for which the host would have to wait."""
        weight = head_input.weight.detach()
        parts = head_input.weight_parts or (head_input.weight,)
        if not all(isinstance(part, torch.nn.Parameter) for part in parts):
            return self._equal_weight(weight, borrowed=True)
        key = tuple((id(part), part.data_ptr(), 0 if part.is_inference() else part._version) for part in parts)
        sample = weight[:: max(len(weight) // _SAMPLE_ROWS, 1)]
        if key in self._known:
            before = self._known[key].sample
            is_same = ((sample == before) | before.isnan()).all()
            torch._assert_async(is_same, "the head's weight was overwritten through .data between two micro-batches")
        else:
            lasting = self._equal_weight(weight, borrowed=self._borrowed)
            self._known[key] = _Known(parameters=parts, sample=sample.clone(), lasting=lasting)
        return self._known[key].lasting

    def _equal_weight(self, weight: Tensor, *, borrowed: bool) -> Tensor:
        """Return the kept weight with these values. A model may use several, such as one for each task."""
        if self._resplit is not None and self._resplit.changes(len(weight)):
            weight = self._resplit.rows(weight)
            borrowed = False
        for kept in self._weights:
            if kept.dtype == weight.dtype and torch.equal(kept, weight):
                return kept
        self._weights.append(weight.clone() if borrowed else weight)
        return self._weights[-1]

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

    def keep_rows(self, head_input: HeadInput, tokens: Tensor) -> None:
        """File each row under its `tokens` [b, s], for a host that regroups its rows between passes."""
        for key, row in zip(_keys(tokens), activations(head_input).split(1, dim=1), strict=True):
            self._rows[key] = self.keep(with_activations(head_input, row))

    def rows(self, tokens: Tensor) -> HeadInput:
        """Return what `keep_rows` has filed for the rows of `tokens`, in their order and on their device."""
        kept = [self._rows[key] for key in _keys(tokens)]
        if len({_head_of(row) for row in kept}) > 1:
            raise ValueError("the reference scored these rows with different heads, so they can't share a micro-batch")
        rows = [activations(row).to(tokens.device, non_blocking=True) for row in kept]
        return with_activations(kept[0], torch.cat(rows, dim=1))


def _on_host(tensor: Tensor) -> Tensor:
    # Only later work on the same stream reads this copy, so the host needn't wait for it.
    return tensor.detach().to("cpu", non_blocking=True, copy=True)


def _head_of(head_input: HeadInput) -> tuple[int, float, float | None] | None:
    return (id(head_input.weight), head_input.scale, head_input.softcap) if isinstance(head_input, Operands) else None


def _keys(tokens: Tensor) -> list[bytes]:
    return [row.numpy().tobytes() for row in tokens.cpu()]
