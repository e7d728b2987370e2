"""The contract in plain torch, on any device, a few rows at a time so that the fp32 work stays in the cache."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_kl.ops import records
from megatron_kl.ops.dense import log_over_mixture
from megatron_kl.ops.kernels.contract import LOWEST, Upstream, by_name, empty_mixture, empty_stats, saved_names
from megatron_kl.ops.kernels.per_token import Coefficients, gradient_coefficients
from megatron_kl.ops.kernels.per_token import merge as merge
from megatron_kl.ops.request import Request
from megatron_kl.ops.softmax import ordered_sum_

_CPU_BLOCK = 1 << 20  # logits; smaller blocks lose more to each operation's overhead than they gain from the cache
_DEVICE_BLOCK = 1 << 24
# Far below fp32's resolution, yet clear of the subnormals that slow a CPU tenfold. It also tames -inf.
_FLOOR = -60.0


class _Block(NamedTuple):
    where: tuple[int, slice]  # into the logits
    rows: slice  # into the per-token tensors
    live: bool


class Labels(NamedTuple):
    """Both are [T, 1]: a column of each row, and whether that is its label."""

    column: Tensor
    owned: Tensor

    @classmethod
    def of(cls, request: Request, width: int) -> "Labels":
        column = request.label_columns(width)[:, None]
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


def _to_exponents(x: Tensor, *, inverse: Tensor) -> None:
    """`x` are logits less their row's maximum: subtracting first keeps large logits exact."""
    x.mul_(inverse[:, None]).clamp_(min=_FLOOR)


def _exponentiate(x: Tensor, *, inverse: Tensor, out: Tensor) -> None:
    """Turn `x` into the exponents z, and write e^z to `out`, which may be `x`. At the floor that is exactly 0."""
    _to_exponents(x, inverse=inverse)
    torch.exp(x, out=out)  # not exp2, whose bits depend on where in a tensor an element lies
    torch.threshold_(out, math.exp(_FLOOR + 1), 0)


def _load(out: Tensor, logits: Tensor, *, softcap: float | None) -> Tensor:
    """Fill the fp32 `out` with the capped logits."""
    out.copy_(logits)
    return out if softcap is None else out.div_(softcap).tanh_().mul_(softcap)


def _omit(x: Tensor, omitted: Tensor) -> None:
    is_here = omitted < x.shape[1]
    x.scatter_add_(1, (omitted * is_here).long(), torch.where(is_here, -math.inf, 0.0).to(x.dtype))


def _block_stats(
    terms: dict[str, Tensor], request: Request, *, logits: Tensor, ref_logits: Tensor | None, labels: Labels
) -> dict[str, Tensor]:
    """Fill `terms` with what each sum adds up, and return the other statistics. `request` are the block's own."""
    inverse = request.inverse_temperature()
    weights = terms["total"]
    x = _load(terms.get("moment", weights), logits, softcap=request.softcap)
    others = {"target": labels.replace(x, -math.inf)}
    if request.omitted is not None:
        _omit(x, request.omitted)
    others["maximum"] = x.amax(1).clamp_(min=LOWEST)
    x.sub_(others["maximum"][:, None])
    if ref_logits is not None:
        r = _load(terms["ref_total"], ref_logits, softcap=request.ref_softcap)
        others["ref_target"] = labels.replace(r, -math.inf)
        others["ref_maximum"] = r.amax(1).clamp_(min=LOWEST)
        r.sub_(others["ref_maximum"][:, None])
        if "gap" in terms:
            torch.sub(x, r, out=terms["gap"])
        if "ref_gap" in terms:
            torch.sub(r, x, out=terms["ref_gap"])
        _exponentiate(r, inverse=inverse, out=r)
    _exponentiate(x, inverse=inverse, out=weights)
    if "moment" in terms:
        x.mul_(weights)
    for gap, total in (("gap", "total"), ("ref_gap", "ref_total")):
        if gap in terms:
            terms[gap].masked_fill_(terms[total] == 0, 0).mul_(terms[total])
    return others


def shard_stats(request: Request, *, logits: Tensor, ref_logits: Tensor | None) -> Tensor:
    stats = empty_stats(request).zero_()
    results = by_name(request.statistics(), stats)
    for name in results.keys() & {"maximum", "ref_maximum"}:
        results[name].fill_(LOWEST)
    columns = request.columns(logits.shape[2])
    if columns == 0 or logits.numel() == 0:
        return stats
    labels = Labels.of(request, logits.shape[2])
    sums = [name for name in results if name in ("total", "moment", "ref_total", "gap", "ref_gap")]
    scratch = stats.new_empty(len(sums), _block_rows(logits), columns)

    for block in _blocks(logits, request.live()):
        if not block.live:
            continue
        terms = scratch[:, : block.rows.stop - block.rows.start]
        others = _block_stats(
            dict(zip(sums, terms, strict=True)),
            records.take(request, block.rows),
            logits=logits[block.where][:, :columns],
            ref_logits=None if ref_logits is None else ref_logits[block.where][:, :columns],
            labels=records.take(labels, block.rows),
        )
        others.update(zip(sums, ordered_sum_(terms, 2), strict=True))
        for name, values in others.items():
            results[name][block.rows] = values
    return stats


def shard_mixture(request: Request, *, logits: Tensor, ref_logits: Tensor, saved: Tensor) -> Tensor:
    sums = empty_mixture(request).zero_()
    columns = request.columns(logits.shape[2])
    if columns == 0 or logits.numel() == 0:
        return sums
    row = by_name(saved_names(request), saved)
    labels = Labels.of(request, logits.shape[2])
    inverse = request.inverse_temperature()
    scratch = saved.new_empty(4, _block_rows(logits), columns)

    for block in _blocks(logits, request.live()):
        if not block.live:
            continue
        rows = block.rows
        x, r, weights, ref_weights = work = scratch[:, : rows.stop - rows.start]
        _load(x, logits[block.where][:, :columns], softcap=request.softcap)
        _load(r, ref_logits[block.where][:, :columns], softcap=request.ref_softcap)
        records.take(labels, rows).replace(x, -math.inf)
        records.take(labels, rows).replace(r, -math.inf)
        _exponentiate(x.sub_(row["maximum"][rows, None]), inverse=inverse[rows], out=weights)
        _exponentiate(r.sub_(row["ref_maximum"][rows, None]), inverse=inverse[rows], out=ref_weights)
        log_ratio = x.sub_(r).add_((row["ref_log_total"] - row["log_total"])[rows, None])
        gap = log_over_mixture(log_ratio, beta=request.jsd_beta)
        weights.mul_(gap)
        ref_weights.mul_(gap.sub_(log_ratio))
        sums[:, rows] = ordered_sum_(work[2:], 2)
    return sums.mul_(torch.stack([row["log_total"], row["ref_log_total"]]).neg_().exp_())


def block_gradient(
    scratch: Tensor,
    request: Request,
    *,
    logits: Tensor,
    ref_logits: Tensor | None,
    labels: Labels,
    coefficients: Coefficients,
    inverse: Tensor,
) -> Tensor:
    """Return the fp32 gradient of a block of logits [rows, columns], in one of the three blocks of `scratch`."""
    x, weights, r = scratch
    _load(x, logits, softcap=request.softcap).sub_(coefficients.maximum[:, None])
    if ref_logits is not None and coefficients.ref_maximum is not None:
        _load(r, ref_logits, softcap=request.ref_softcap).sub_(coefficients.ref_maximum[:, None])
    if coefficients.by_gap is not None:
        torch.sub(x, r, out=r)
    _exponentiate(x, inverse=inverse, out=weights)

    factor = coefficients.constant[:, None]
    if coefficients.by_gap is not None:
        factor = r.masked_fill_(weights == 0, 0).mul_(coefficients.by_gap[:, None]).add_(factor)
    if coefficients.by_mixture is not None:
        assert coefficients.log_ratio is not None
        _to_exponents(r, inverse=inverse)
        log_ratio = torch.sub(x, r, out=r).add_(coefficients.log_ratio[:, None])
        factor = log_over_mixture(log_ratio, beta=request.jsd_beta).mul_(coefficients.by_mixture[:, None]).add_(factor)
    if coefficients.by_exponent is not None:
        factor = x.mul_(coefficients.by_exponent[:, None]).add_(factor)
    grad = weights.mul_(factor)
    if coefficients.by_reference is not None:
        _exponentiate(r, inverse=inverse, out=r)
        grad.add_(r.mul_(coefficients.by_reference[:, None]))

    labels.replace(grad, coefficients.at_label[:, None])
    if request.softcap is not None:
        tanh = x.copy_(logits).div_(request.softcap).tanh_()
        grad.mul_(tanh.square_().neg_().add_(1))
    return grad


def shard_grad(
    request: Request, *, out: Tensor, logits: Tensor, ref_logits: Tensor | None, saved: Tensor, upstream: Upstream
) -> None:
    columns = request.columns(logits.shape[2])
    out[..., columns:] = 0
    if columns == 0 or logits.numel() == 0:
        return
    coefficients = gradient_coefficients(request, saved=saved, upstream=upstream)
    if upstream.kl is None:
        ref_logits = None
    labels = Labels.of(request, logits.shape[2])
    inverse = request.inverse_temperature()
    live = request.live()
    scratch = saved.new_empty(3, _block_rows(logits), columns)

    for block in _blocks(logits, live):
        if not block.live:
            out[block.where] = 0
            continue
        grad = block_gradient(
            scratch[:, : block.rows.stop - block.rows.start],
            request,
            logits=logits[block.where][:, :columns],
            ref_logits=None if ref_logits is None else ref_logits[block.where][:, :columns],
            labels=records.take(labels, block.rows),
            coefficients=records.take(coefficients, block.rows),
            inverse=inverse[block.rows],
        )
        if not logits.is_cpu:
            grad.masked_fill_(~live[block.rows, None], 0)
        out[block.where][:, :columns] = grad
