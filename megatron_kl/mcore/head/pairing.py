"""Pair a policy's tokens with those of one reference's pass, and score a micro-batch that has several references.

That pass may have fewer sequences or longer ones, and may hold a token on another context-parallel rank.
"""

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_kl.distributed import groups
from megatron_kl.mcore.head.operands import HeadInput, Operands, activations, with_activations
from megatron_kl.ops.request import Request, Scores

_NO_DIVERGENCE = {name: Request._field_defaults[name] for name in ("estimator", "jsd_beta")}


class Exchange(NamedTuple):
    """This rank sends and receives so many rows, for each rank of `group`."""

    sent: list[int]
    received: list[int]
    group: groups.Group

    def of(self, rows: Tensor) -> Tensor:
        result = rows.new_empty(sum(self.received), *rows.shape[1:])
        dist.all_to_all_single(
            result, rows, output_split_sizes=self.received, input_split_sizes=self.sent, group=self.group
        )
        return result


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pairing:
    """The row at `sources[i]` of the reference's pass is for the token at `targets[i]`, once rows are exchanged.

    Both are on the host, and index flattened [b, s] tensors of this rank.
    """

    sources: Tensor
    targets: Tensor
    mask: Tensor  # the policy's [b, s], set at `targets`
    num_with_set: int  # the targets that have a keep set
    exchange: Exchange | None  # None where each token is on the same rank in both passes
    tp_group: groups.Group  # the reference's

    def request(self, whole: Request) -> Request:
        """Return the policy's request for these tokens alone."""
        return _narrowed(whole, mask=self.mask, num_scored=len(self.targets), num_with_set=self.num_with_set)

    def rows(self, head_input: HeadInput) -> HeadInput:
        """Return the rows [n, 1, ...] for the policy's tokens. Sequence parallelism splits them again, if it can."""
        values = activations(head_input)
        if _is_split(head_input):
            values = groups.all_gather(values, self.tp_group)
        length = len(values)
        sources = self._on_device(self.sources)
        rows = values[sources % length, sources // length]
        if self.exchange is not None:
            rows = self.exchange.of(rows)
        if not isinstance(head_input, Operands):
            return rows[:, None]
        is_split = head_input.sequence_parallel and self.mask.shape[1] % groups.size(self.tp_group) == 0
        if is_split:
            rows = rows[self._on_device(self._in_shard())]
        return dataclasses.replace(head_input, hidden=rows[:, None], sequence_parallel=is_split, own_logits=None)

    def spread(self, rows: HeadInput) -> HeadInput:
        """Return `rows` in the policy's layout [s, b, ...], on its device, with zeros for all other tokens."""
        size, length = self.mask.shape
        held = length // groups.size(self.tp_group) if _is_split(rows) else length
        targets = self._on_device(self.targets[self._in_shard()] if _is_split(rows) else self.targets)
        values = self._on_device(activations(rows))[:, 0]
        whole = values.new_zeros(held, size, values.shape[-1])
        whole[targets % held, targets // length] = values
        return with_activations(rows, whole)

    def _in_shard(self) -> Tensor:
        """Return which of the targets this tensor-parallel rank holds under sequence parallelism."""
        length = self.mask.shape[1]
        owners = self.targets % length // (length // groups.size(self.tp_group))
        return (owners == groups.rank(self.tp_group)).nonzero()[:, 0]

    def _on_device(self, values: Tensor) -> Tensor:
        return values.to(self.mask.device, non_blocking=True)


def _is_split(head_input: HeadInput) -> bool:
    return isinstance(head_input, Operands) and head_input.sequence_parallel


def _narrowed(request: Request, *, mask: Tensor, num_scored: int, num_with_set: int) -> Request:
    with_set = None if request.keep_ids is None else num_with_set
    return request._replace(mask=mask, num_scored=num_scored, num_with_set=with_set, gathered=None)


class Part(NamedTuple):
    """A part is the tokens of a micro-batch that one reference has scored, and what reached its head there."""

    pairing: Pairing
    rows: HeadInput


def score_in_parts(score: Callable[..., Scores], request: Request, parts: Sequence[Part]) -> Scores:
    """Call `score(request, teacher=...)` for each part, and once for the tokens that are in none. Their KL is 0.

    Masked tokens skip the head's GEMMs, so the calls together cost what one does.
    """
    assert request.mask is not None and request.num_scored is not None
    parts = [part for part in parts if len(part.pairing.targets)]
    results = []
    for pairing, rows in parts:
        with _head_on(request.labels.device, pairing.spread(rows)) as teacher:
            results.append(score(pairing.request(request), teacher=teacher))
    num_left = request.num_scored - sum(len(part.pairing.targets) for part in parts)
    if num_left or not parts:
        left = functools.reduce(operator.xor, (part.pairing.mask for part in parts), request.mask)
        with_set = (request.num_with_set or 0) - sum(part.pairing.num_with_set for part in parts)
        rest = _narrowed(request, mask=left, num_scored=num_left, num_with_set=with_set)
        scores = score(rest._replace(**_NO_DIVERGENCE))
        # It has a graph, since it may be the whole loss, and other stages count on a backward pass.
        no_kl = torch.zeros_like(scores.logprobs) + scores.logprobs[:0].sum()
        results.append(dataclasses.replace(scores, kl=no_kl))

    def total(name: str) -> Tensor:
        return functools.reduce(operator.add, (getattr(scores, name) for scores in results))

    entropy = total("entropy") if request.entropy else None
    return Scores(logprobs=total("logprobs"), entropy=entropy, kl=total("kl"), mask=request.mask)


@contextlib.contextmanager
def _head_on(device: torch.device, teacher: HeadInput) -> Iterator[HeadInput]:
    """A head that waits on the host comes for this block, and again for its backward pass, and doesn't stay."""
    if not isinstance(teacher, Operands) or teacher.weight.device == device:
        yield teacher
        return
    on_host = teacher.weight
    weight = on_host.to(device, non_blocking=True)
    address = weight.data_ptr()

    def pack(tensor: Tensor) -> Tensor | None:
        return None if tensor.data_ptr() == address and tensor.shape == on_host.shape else tensor.detach()

    def unpack(packed: Tensor | None) -> Tensor:
        return on_host.to(device, non_blocking=True) if packed is None else packed

    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        yield dataclasses.replace(teacher, weight=weight)
