"""The contract in plain torch, on any device, a few rows at a time so that the fp32 work stays in the cache."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_kl.ops import records
from megatron_kl.ops.kernels.contract import LOWEST, Targets, Upstream, by_name
from megatron_kl.ops.kernels.per_token import Coefficients, gradient_coefficients
from megatron_kl.ops.kernels.per_token import merge as merge
from megatron_kl.ops.softmax import ordered_sum_

_CPU_BLOCK = 1 << 20  # logits; smaller blocks lose more to each operation's overhead than they gain from the cache
_DEVICE_BLOCK = 1 << 24
# Far below fp32's resolution, yet clear of the subnormals that slow a CPU tenfold. It also tames -inf.
_FLOOR = -60.0


class _Block(NamedTuple):
    where: tuple[int, slice]  # into the logits
    rows: slice  # into the per-token tensors
    live: bool


class _Labels(NamedTuple):
    """[T, 1]: a column of each row, and whether that is its label."""

    column: Tensor
    owned: Tensor

    @classmethod
    def of(cls, targets: Targets, width: int) -> "_Labels":
        column = targets.label_columns(width)[:, None]
        return cls(column=column.clamp(min=0), owned=column >= 0)

    def replace(self, block: Tensor, values: Tensor | float) -> Tensor:
        """Put `values` at the labels. Returns what was there, or 0 where the shard has no label."""
        before = block.gather(1, self.column)
        block.scatter_(1, self.column, torch.where(self.owned, values, before))
        return torch.where(self.owned, before, 0)[:, 0]


def _block_rows(logits: Tensor) -> int:
    budget = _CPU_BLOCK if logits.is_cpu else _DEVICE_BLOCK
    return max(1, min(logits.shape[1], budget // logits.shape[2]))


def _blocks(logits: Tensor, live: Tensor) -> Iterator[_Block]:
    """On a CPU a block is all live or all masked. Elsewhere reading the mask would sync, so all count as live."""
    outer, inner, _ = logits.shape
    flags = live.tolist() if logits.is_cpu else [True] * len(live)
    most = _block_rows(logits)
    for a in range(outer):
        base = a * inner
        begin = 0
        while begin < inner:
            end = begin + 1
            while end < min(inner, begin + most) and flags[base + end] == flags[base + begin]:
                end += 1
            yield _Block(where=(a, slice(begin, end)), rows=slice(base + begin, base + end), live=flags[base + begin])
            begin = end


def _exponentiate(x: Tensor, *, maximum: Tensor, inverse: Tensor, out: Tensor) -> None:
    """Turn `x` into the exponents z, and write e^z to `out`, which may be `x`. At the floor that is exactly 0."""
    x.sub_(maximum[:, None]).mul_(inverse[:, None]).clamp_(min=_FLOOR)  # subtracting first keeps large logits exact
    torch.exp(x, out=out)  # not exp2, whose bits depend on where in a tensor an element lies
    torch.threshold_(out, math.exp(_FLOOR + 1), 0)


def _load(out: Tensor, logits: Tensor, *, softcap: float | None) -> Tensor:
    """Fill the fp32 `out` with the capped logits."""
    out.copy_(logits)
    return out if softcap is None else out.div_(softcap).tanh_().mul_(softcap)


def _block_stats(
    terms: dict[str, Tensor],
    targets: Targets,
    *,
    logits: Tensor,
    ref_logits: Tensor | None,
    labels: _Labels,
    inverse: Tensor,
) -> dict[str, Tensor]:
    """Fill `terms` with what each sum adds up, and return the other statistics."""
    weights = terms["total"]
    x = _load(terms.get("moment", weights), logits, softcap=targets.softcap)
    found = {"target": labels.replace(x, -math.inf)}
    if ref_logits is not None:
        r = _load(terms["ref_total"], ref_logits, softcap=targets.ref_softcap)
        found["ref_target"] = labels.replace(r, -math.inf)
        torch.sub(x, r, out=terms["gap"])
        found["ref_maximum"] = r.amax(1).clamp_(min=LOWEST)
        _exponentiate(r, maximum=found["ref_maximum"], inverse=inverse, out=r)
    found["maximum"] = x.amax(1).clamp_(min=LOWEST)
    _exponentiate(x, maximum=found["maximum"], inverse=inverse, out=weights)
    if "moment" in terms:
        x.mul_(weights)
    if ref_logits is not None:
        terms["gap"].masked_fill_(weights == 0, 0).mul_(weights)
    return found


def shard_stats(targets: Targets, *, logits: Tensor, ref_logits: Tensor | None) -> Tensor:
    stats = targets.empty_stats().zero_()
    results = by_name(targets.statistics(), stats)
    for name in results.keys() & {"maximum", "ref_maximum"}:
        results[name].fill_(LOWEST)
    columns = targets.columns(logits.shape[2])
    if columns == 0 or logits.numel() == 0:
        return stats
    labels = _Labels.of(targets, logits.shape[2])
    inverse = targets.inverse_temperature()
    sums = [name for name in results if name in ("total", "moment", "ref_total", "gap")]
    scratch = stats.new_empty(len(sums), _block_rows(logits), columns)

    for block in _blocks(logits, targets.live()):
        if not block.live:
            continue
        terms = scratch[:, : block.rows.stop - block.rows.start]
        found = _block_stats(
            dict(zip(sums, terms, strict=True)),
            targets,
            logits=logits[block.where][:, :columns],
            ref_logits=None if ref_logits is None else ref_logits[block.where][:, :columns],
            labels=records.take(labels, block.rows),
            inverse=inverse[block.rows],
        )
        found.update(zip(sums, ordered_sum_(terms, 2), strict=True))
        for name, values in found.items():
            results[name][block.rows] = values
    return stats


def _block_grad(
    scratch: Tensor,
    targets: Targets,
    *,
    logits: Tensor,
    ref_logits: Tensor | None,
    coefficients: Coefficients,
    inverse: Tensor,
) -> Tensor:
    """The gradient by the capped logits, off the label, in `scratch[1]`."""
    x = _load(scratch[0], logits, softcap=targets.softcap)
    weights = scratch[1]
    if ref_logits is not None:
        torch.sub(x, _load(scratch[2], ref_logits, softcap=targets.ref_softcap), out=scratch[2])
    _exponentiate(x, maximum=coefficients.maximum, inverse=inverse, out=weights)
    factor = coefficients.constant[:, None]
    if coefficients.by_exponent is not None:
        factor = x.mul_(coefficients.by_exponent[:, None]).add_(factor)
    if coefficients.by_gap is not None:
        factor = scratch[2].masked_fill_(weights == 0, 0).mul_(coefficients.by_gap[:, None]).add_(factor)
    return weights.mul_(factor)


def shard_grad(
    targets: Targets, *, out: Tensor, logits: Tensor, ref_logits: Tensor | None, saved: Tensor, upstream: Upstream
) -> None:
    columns = targets.columns(logits.shape[2])
    out[..., columns:] = 0
    if columns == 0 or logits.numel() == 0:
        return
    coefficients = gradient_coefficients(targets, saved=saved, upstream=upstream)
    if coefficients.by_gap is None:
        ref_logits = None
    labels = _Labels.of(targets, logits.shape[2])
    inverse = targets.inverse_temperature()
    live = targets.live()
    scratch = saved.new_empty(2 if ref_logits is None else 3, _block_rows(logits), columns)

    for block in _blocks(logits, live):
        if not block.live:
            out[block.where] = 0
            continue
        grad = _block_grad(
            scratch[:, : block.rows.stop - block.rows.start],
            targets,
            logits=logits[block.where][:, :columns],
            ref_logits=None if ref_logits is None else ref_logits[block.where][:, :columns],
            coefficients=records.take(coefficients, block.rows),
            inverse=inverse[block.rows],
        )
        records.take(labels, block.rows).replace(grad, coefficients.at_label[block.rows, None])
        if targets.softcap is not None:
            tanh = scratch[0, : len(grad)].copy_(logits[block.where][:, :columns]).div_(targets.softcap).tanh_()
            grad.mul_(tanh.square_().neg_().add_(1))
        if not logits.is_cpu:
            grad.masked_fill_(~live[block.rows, None], 0)
        out[block.where][:, :columns] = grad
