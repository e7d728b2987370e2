"""The contract in plain torch, a few rows at a time, so that the fp32 work stays in the cache."""

from collections.abc import Iterator

import torch
from torch import Tensor

from megatron_kl.ops.estimators import FULL, value_and_slope
from megatron_kl.ops.kernels.contract import FULL_STATS, LN_2, LOG2_E, LOWEST, SAMPLED_STATS, Merged, Targets

_CPU_BLOCK = 1 << 20  # logits; smaller blocks lose more to each operation's overhead than they gain from the cache
_DEVICE_BLOCK = 1 << 24
# Far below fp32's resolution, yet clear of the subnormals that slow a CPU tenfold. It also tames -inf.
_FLOOR = -80.0


def _block_rows(logits: Tensor) -> int:
    budget = _CPU_BLOCK if logits.is_cpu else _DEVICE_BLOCK
    return max(1, min(logits.shape[1], budget // logits.shape[2]))


def _blocks(logits: Tensor, live: Tensor) -> Iterator[tuple[tuple[int, slice], slice, bool]]:
    """Yield each block's index into the logits, its flat rows, and whether they are live.

    On a CPU a block is all live or all masked. Elsewhere reading the mask would sync, so all count as live.
    """
    outer, inner, _ = logits.shape
    flags = live.tolist() if logits.is_cpu else [True] * len(live)
    most = _block_rows(logits)
    for a in range(outer):
        base, begin = a * inner, 0
        while begin < inner:
            end = begin + 1
            while end < min(inner, begin + most) and flags[base + end] == flags[base + begin]:
                end += 1
            yield (a, slice(begin, end)), slice(base + begin, base + end), flags[base + begin]
            begin = end


def _scratch(logits: Tensor, columns: int, count: int) -> tuple[Tensor, ...]:
    return logits.new_empty(count, _block_rows(logits), columns, dtype=torch.float32).unbind()


def _inverse_temperature(targets: Targets) -> Tensor:
    if targets.temperatures is None:
        return torch.full_like(targets.labels, 1 / targets.temperature, dtype=torch.float32)
    return 1 / targets.temperatures.float()


def _label_index(targets: Targets, logits: Tensor) -> tuple[tuple[Tensor, Tensor, Tensor], Tensor]:
    """An index of each row's label into the logits, and whether this shard has that label."""
    column = targets.labels.long() - targets.start
    owned = (column >= 0) & (column < targets.columns(logits.shape[2]))
    row = torch.arange(len(column), device=column.device)
    return (row // logits.shape[1], row % logits.shape[1], torch.where(owned, column, 0)), owned


def _exponent(x: Tensor, maximum: Tensor, scale: Tensor) -> Tensor:
    """Turn `x` into base-2 exponents, in place. Subtracting first keeps large logits exact."""
    return x.sub_(maximum).mul_(scale).clamp_(min=_FLOOR)


def shard_stats(targets: Targets, logits: Tensor, ref_logits: Tensor | None) -> Tensor:
    kinds = SAMPLED_STATS if ref_logits is None else FULL_STATS
    stats = logits.new_zeros(kinds, len(targets.labels), 1, dtype=torch.float32)
    stats[0::4] = LOWEST
    columns = targets.columns(logits.shape[2])
    if columns == 0 or logits.numel() == 0:
        return stats.squeeze(2)
    inverse = _inverse_temperature(targets)[:, None]
    scale = inverse * LOG2_E
    scratch = _scratch(logits, columns, 2 if ref_logits is None else 4)

    def exponentiate(x: Tensor, rows: slice, first: int, out: Tensor) -> Tensor:
        maximum = torch.amax(x, 1, keepdim=True, out=stats[first, rows]).clamp_(min=LOWEST)
        torch.exp2(_exponent(x, maximum, scale[rows]), out=out)
        torch.sum(out, 1, keepdim=True, out=stats[first + 1, rows])
        return out

    for index, rows, live in _blocks(logits, targets.live()):
        if not live:
            continue
        z, e, *spare = (buffer[: rows.stop - rows.start] for buffer in scratch)
        z.copy_(logits[index][:, :columns])
        if ref_logits is not None:
            r = spare[0].copy_(ref_logits[index][:, :columns])
            gap = torch.sub(z, r, out=spare[1])
            exponentiate(r, rows, 4, out=r)
        exponentiate(z, rows, 0, out=e if targets.entropy or ref_logits is not None else z)
        if ref_logits is not None:
            stats[6, rows] = gap.masked_fill_(z == _FLOOR, 0).mul_(e).sum(1, keepdim=True) * inverse[rows]
        if targets.entropy:
            torch.sum(z.mul_(e), 1, keepdim=True, out=stats[3, rows])

    at_label, owned = _label_index(targets, logits)
    stats[2, :, 0] = torch.where(owned, logits[at_label], 0)
    stats[3] *= LN_2
    return stats.squeeze(2)


def _combine(maxima: Tensor, sums: Tensor, inverse: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Over the shards: M, each shard's (m - M) / t, and S."""
    maximum = maxima.amax(0)
    shift = ((maxima - maximum) * inverse).clamp(min=-200)
    return maximum, shift, (shift.exp() * sums).sum(0)


def merge(targets: Targets, stats: Tensor, ref_logprobs: Tensor | None, old: Tensor | None) -> Merged:
    m, s, target, u, *exact = stats.unbind(1)
    inverse = _inverse_temperature(targets)
    maximum, shift, total = _combine(m, s, inverse)
    log_total = total.log()
    logprobs = (target.sum(0) - maximum) * inverse - log_total
    entropy = kl = slope = ref_maximum = ref_log_total = torch.zeros_like(logprobs)
    if targets.entropy:
        entropy = log_total - (shift.exp() * (u + shift * s)).sum(0) / total
    if targets.estimator == FULL:
        ref_maximum, _, ref_total = _combine(exact[0], exact[1], inverse)
        ref_log_total = ref_total.log()
        mean_gap = (shift.exp() * exact[2]).sum(0) / total
        kl = slope = mean_gap - (maximum - ref_maximum) * inverse - (log_total - ref_log_total)
    elif targets.estimator is not None and ref_logprobs is not None:
        old = None if old is None else old.float()
        kl, slope = value_and_slope(targets.estimator, logprobs, ref_logprobs.float(), old)
    live = targets.live()
    saved = torch.stack([maximum, log_total, entropy, slope, ref_maximum, ref_log_total])
    logprobs, entropy, kl, saved = (torch.where(live, x, 0) for x in (logprobs, entropy, kl, saved))
    return logprobs, entropy, kl, live, saved


def shard_grad(
    targets: Targets,
    out: Tensor,
    logits: Tensor,
    ref_logits: Tensor | None,
    saved: Tensor,
    grad_logprobs: Tensor | None,
    grad_entropy: Tensor | None,
    grad_kl: Tensor | None,
) -> None:
    columns = targets.columns(logits.shape[2])
    out[..., columns:] = 0
    if columns == 0 or logits.numel() == 0:
        return
    maximum, log_total, entropy, slope, ref_maximum, ref_log_total = saved[..., None]
    inverse = _inverse_temperature(targets)[:, None]
    scale = inverse * LOG2_E
    g, h, k = (torch.zeros_like(slope) if x is None else x[:, None] for x in (grad_logprobs, grad_entropy, grad_kl))
    if ref_logits is None and grad_kl is not None:
        g = g + k * slope
    # With z the base-2 exponent: dx = 2^z (constant + by_z z + by_gap (x - r)) + onehot g / t.
    weight = inverse * (-log_total).exp()
    constant = weight * (h * (log_total - entropy) - g)
    by_z, by_gap, at_label = -LN_2 * weight * h, weight * k * inverse, g * inverse
    exact = ref_logits is not None and grad_kl is not None
    if exact:
        constant -= weight * k * ((maximum - ref_maximum) * inverse + (log_total - ref_log_total) + slope)
    (_, _, label), owned = _label_index(targets, logits)
    label, at_label = label[:, None], torch.where(owned[:, None], at_label, 0)
    scratch, mask = _scratch(logits, columns, 3 if exact else 2), targets.live()

    for index, rows, live in _blocks(logits, mask):
        if not live:
            out[index] = 0
            continue
        z, e, *spare = (buffer[: rows.stop - rows.start] for buffer in scratch)
        z.copy_(logits[index][:, :columns])
        if exact and ref_logits is not None:
            gap = torch.sub(z, spare[0].copy_(ref_logits[index][:, :columns]), out=spare[0])
        _exponent(z, maximum[rows], scale[rows])
        if grad_entropy is None and not exact:
            z.exp2_().mul_(constant[rows])
        else:
            torch.exp2(z, out=e)
            if exact:
                gap.masked_fill_(z == _FLOOR, 0)
            z.mul_(by_z[rows]).add_(constant[rows])
            if exact:
                z.addcmul_(gap, by_gap[rows])
            z.mul_(e)
        z.scatter_add_(1, label[rows], at_label[rows])
        if not logits.is_cpu:
            z.masked_fill_(~mask[rows, None], 0)
        out[index][:, :columns] = z
