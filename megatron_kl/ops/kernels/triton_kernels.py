# mypy: allow-untyped-defs
# Triton reads a kernel's annotations as types of its own, so only compile-time constants have one.
"""The contract's three kernels. `triton_backend` launches them.

A shard's width and its count of real columns are compile-time constants, and strides come in units of
ALIGN. That is how the compiler learns enough to emit 128-bit loads for any true vocabulary size.
"""

import triton
import triton.language as tl

from megatron_kl.ops import estimators
from megatron_kl.ops.kernels import contract

IGNORE_LABEL = tl.constexpr(contract.IGNORE_LABEL)
LOG2_E = tl.constexpr(contract.LOG2_E)
LN_2 = tl.constexpr(contract.LN_2)
LOWEST = tl.constexpr(contract.LOWEST)
MAX_EXPONENT = tl.constexpr(estimators.MAX_EXPONENT)
LOW_VAR_CAP = tl.constexpr(estimators.LOW_VAR_CAP)
FLOOR = tl.constexpr(-200.0)  # 2^FLOOR is 0, and 0 * FLOOR is 0, where 0 * -inf would be NaN


@triton.jit
def _at_least(x, bound):
    return tl.maximum(x, bound, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _at_most(x, bound):
    return tl.minimum(x, bound, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _row(base, row, inner, outer_stride, inner_stride, ALIGN: tl.constexpr):
    return base + ((row // inner) * outer_stride + (row % inner) * inner_stride) * ALIGN


@triton.jit
def _is_live(label, mask, row):
    live = label != IGNORE_LABEL
    if mask is not None:
        live = live & (tl.load(mask + row) != 0)
    return live


@triton.jit
def _inverse(temperatures, inverse, row):
    if temperatures is not None:
        inverse = 1.0 / tl.load(temperatures + row).to(tl.float32)
    return inverse


@triton.jit
def _load(row, columns, STRIDE: tl.constexpr, WIDTH: tl.constexpr, VALID: tl.constexpr, WHOLE: tl.constexpr):
    """fp32 logits, with -inf in the padding."""
    if STRIDE != 1:
        columns = columns.to(tl.int64)
    if WHOLE:
        x = tl.load(row + columns * STRIDE).to(tl.float32)
    else:
        # Masking the load by VALID would make it scalar.
        x = tl.load(row + columns * STRIDE, mask=columns < WIDTH, other=0.0).to(tl.float32)
        x = tl.where(columns < VALID, x, float("-inf"))
    return x


@triton.jit
def _lane_sum(x):
    return tl.sum(tl.sum(x, 2), 0)


@triton.jit
def _absorb(x, m, s, scale):
    """One online-softmax step for each lane. Returns m, s, the old terms' exponent shift, z and 2^z."""
    new_m = tl.maximum(m, tl.max(tl.max(x, 2), 0))
    shift = _at_least((m - new_m) * scale, FLOOR)
    z = _at_least((x - new_m[None, :, None]) * scale, FLOOR)
    e = tl.exp2(z)
    return new_m, s * tl.exp2(shift) + _lane_sum(e), shift, z, e


@triton.jit
def _stats_step(
    state, x_row, r_row, columns, scale,
    X_STRIDE: tl.constexpr, R_STRIDE: tl.constexpr, WIDTH: tl.constexpr, VALID: tl.constexpr,
    WHOLE: tl.constexpr, ENTROPY: tl.constexpr, EXACT: tl.constexpr,
):  # fmt: skip
    m, s, u, ref_m, ref_s, w = state
    x = _load(x_row, columns, X_STRIDE, WIDTH, VALID, WHOLE)
    m, new_s, shift, z, e = _absorb(x, m, s, scale)
    if ENTROPY:
        u = (u + shift * s) * tl.exp2(shift) + _lane_sum(e * z)
    if EXACT:
        r = _load(r_row, columns, R_STRIDE, WIDTH, VALID, WHOLE)
        ref_m, ref_s, _, _, _ = _absorb(r, ref_m, ref_s, scale)
        w = _rescale(w, tl.exp2(shift)) + _lane_sum(_rescale(x - r, e))
    return m, new_s, u, ref_m, ref_s, w


@triton.jit
def _rescale(x, probability):
    """x * probability, where no probability means no contribution, even from an infinite x."""
    return tl.where(probability == 0, 0.0, x * probability)


@triton.jit
def _combine(m, s, scale):
    """Over lanes or shards (axis 0): the maximum, each one's base-2 exponent shift, and the sum."""
    maximum = tl.max(m, 0)
    shift = _at_least((m - maximum) * scale, FLOOR)
    return maximum, shift, tl.sum(s * tl.exp2(shift), 0)


@triton.jit(do_not_specialize=["rows", "inner", "start"])
def stats_kernel(
    stats,  # [4 or 7, rows]
    logits, x_outer, x_inner,
    ref_logits, r_outer, r_inner,
    labels, mask, temperatures, inverse, rows, inner, start,
    X_STRIDE: tl.constexpr, R_STRIDE: tl.constexpr, ALIGN: tl.constexpr, WIDTH: tl.constexpr, VALID: tl.constexpr,
    ENTROPY: tl.constexpr, EXACT: tl.constexpr, LANES: tl.constexpr, VECTOR: tl.constexpr, UNROLL: tl.constexpr,
):  # fmt: skip
    """One program a row. Each thread keeps its own running maximum, so the loop has no barrier."""
    row = tl.program_id(0).to(tl.int64)
    rows = rows.to(tl.int64)
    label = tl.load(labels + row).to(tl.int64)
    if _is_live(label, mask, row):
        x_row = _row(logits, row, inner, x_outer, x_inner, ALIGN)
        r_row = _row(ref_logits, row, inner, r_outer, r_inner, ALIGN)
        scale = _inverse(temperatures, inverse, row) * LOG2_E
        BLOCK: tl.constexpr = UNROLL * LANES * VECTOR
        WHOLE_END: tl.constexpr = VALID // BLOCK * BLOCK
        tile = (
            tl.arange(0, UNROLL)[:, None, None] * (LANES * VECTOR)
            + tl.arange(0, LANES)[None, :, None] * VECTOR
            + tl.arange(0, VECTOR)[None, None, :]
        )
        lowest, zero = tl.full([LANES], LOWEST, tl.float32), tl.zeros([LANES], tl.float32)
        state = (lowest, zero, zero, lowest, zero, zero)
        for begin in range(0, WHOLE_END, BLOCK):
            state = _stats_step(
                state, x_row, r_row, begin + tile, scale, X_STRIDE, R_STRIDE, WIDTH, VALID, True, ENTROPY, EXACT
            )
        if WHOLE_END < VALID:
            state = _stats_step(
                state, x_row, r_row, WHOLE_END + tile, scale, X_STRIDE, R_STRIDE, WIDTH, VALID, False, ENTROPY, EXACT
            )
        m, s, u, ref_m, ref_s, w = state

        maximum, shift, total = _combine(m, s, scale)
        column = label - start
        target = tl.load(x_row + column * X_STRIDE, mask=(column >= 0) & (column < VALID), other=0.0)
        tl.store(stats + row, maximum)
        tl.store(stats + rows + row, total)
        tl.store(stats + 2 * rows + row, target.to(tl.float32))
        if ENTROPY:
            tl.store(stats + 3 * rows + row, tl.sum((u + shift * s) * tl.exp2(shift), 0) * LN_2)
        else:
            tl.store(stats + 3 * rows + row, 0.0)
        if EXACT:
            ref_maximum, _, ref_total = _combine(ref_m, ref_s, scale)
            tl.store(stats + 4 * rows + row, ref_maximum)
            tl.store(stats + 5 * rows + row, ref_total)
            tl.store(stats + 6 * rows + row, tl.sum(_rescale(w, tl.exp2(shift)), 0) * (scale * LN_2))
    else:
        for kind in tl.static_range(7 if EXACT else 4):
            tl.store(stats + kind * rows + row, 0.0)


@triton.jit
def _estimate(d, log_ratio, BASE: tl.constexpr, PLUS: tl.constexpr):
    """`estimators.value_and_slope`, given the bounded log-ratio."""
    bounded = log_ratio
    if BASE == "k1":
        value, slope = d, tl.full(d.shape, 1.0, tl.float32)
    elif BASE == "k2":
        value, slope = 0.5 * d * d, d
    elif BASE == "abs":
        value, slope = tl.abs(d), tl.where(d > 0, 1.0, tl.where(d < 0, -1.0, 0.0))
    else:
        u = _at_most(-d, MAX_EXPONENT)
        # Triton has no portable expm1, so the series reaches further than it does in torch.
        series = 0.5 * u * u * (1 + u / 3 * (1 + u / 4 * (1 + u / 5 * (1 + u / 6 * (1 + u / 7 * (1 + u / 8))))))
        small = tl.abs(u) < 0.5
        value = tl.where(small, series, tl.exp(u) - 1 - u)
        slope = tl.where(small, -(series + u), 1 - tl.exp(u))
        if BASE == "low_var_kl":
            capped = value > LOW_VAR_CAP
            value, slope, u = tl.where(capped, LOW_VAR_CAP, value), tl.where(capped, 0.0, slope), tl.where(capped, 0, u)
        bounded = _at_most(log_ratio, MAX_EXPONENT - u)
    return tl.exp(bounded) * value, tl.exp(log_ratio) * d if PLUS else tl.exp(bounded) * slope


@triton.jit(do_not_specialize=["rows"])
def merge_kernel(
    logprobs_out, entropy_out, kl_out, live_out, saved,
    stats,  # [SHARDS, 4 or 7, rows]
    labels, mask, temperatures, inverse, ref_logprobs, old_logprobs, rows, vocab_size,
    SHARDS: tl.constexpr, PADDED_SHARDS: tl.constexpr, ENTROPY: tl.constexpr, BASE: tl.constexpr, PLUS: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """Merge the shards into logprob, entropy and KL, for BLOCK rows."""
    rows = rows.to(tl.int64)
    # Lanes past the end redo the last row, and write the same values to it.
    row = tl.minimum(tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK), rows - 1)
    label = tl.load(labels + row).to(tl.int64)
    live = _is_live(label, mask, row)
    tl.device_assert(~live | ((label >= 0) & (label < vocab_size)), "a label is outside the vocabulary")
    inverse = _inverse(temperatures, inverse, row)
    if temperatures is not None:
        tl.device_assert(~live | ((inverse > 0) & (inverse < float("inf"))), "a temperature is not finite and > 0")
    scale = inverse * LOG2_E

    shard = tl.arange(0, PADDED_SHARDS)[:, None]
    first = stats + shard * (7 if BASE == "full" else 4) * rows + row[None, :]
    there = (shard < SHARDS) & live[None, :]
    s = tl.load(first + rows, mask=there, other=0.0)
    maximum, shift, total = _combine(tl.load(first, mask=there, other=LOWEST), s, scale)
    log_total = tl.log(total)
    logprobs = (tl.sum(tl.load(first + 2 * rows, mask=there, other=0.0), 0) - maximum) * inverse - log_total

    zero = tl.zeros([BLOCK], tl.float32)
    entropy, kl, slope, ref_maximum, ref_log_total = zero, zero, zero, zero, zero
    if ENTROPY:
        u = tl.load(first + 3 * rows, mask=there, other=0.0)
        entropy = log_total - tl.sum((u + shift * LN_2 * s) * tl.exp2(shift), 0) / total
    if BASE == "full":
        ref_m = tl.load(first + 4 * rows, mask=there, other=LOWEST)
        ref_maximum, _, ref_total = _combine(ref_m, tl.load(first + 5 * rows, mask=there, other=0.0), scale)
        ref_log_total = tl.log(ref_total)
        mean_gap = tl.sum(_rescale(tl.load(first + 6 * rows, mask=there, other=0.0), tl.exp2(shift)), 0) / total
        kl = mean_gap - (maximum - ref_maximum) * inverse - (log_total - ref_log_total)
        slope = kl
    elif ref_logprobs is not None:
        log_ratio = zero
        if old_logprobs is not None:
            log_ratio = _at_most(logprobs - tl.load(old_logprobs + row).to(tl.float32), MAX_EXPONENT)
        kl, slope = _estimate(logprobs - tl.load(ref_logprobs + row).to(tl.float32), log_ratio, BASE, PLUS)

    tl.store(logprobs_out + row, tl.where(live, logprobs, 0.0))
    tl.store(entropy_out + row, tl.where(live, entropy, 0.0))
    tl.store(kl_out + row, tl.where(live, kl, 0.0))
    tl.store(live_out + row, live)
    kept = (maximum, log_total, entropy, slope, ref_maximum, ref_log_total)
    for kind in tl.static_range(6):
        tl.store(saved + kind * rows + row, tl.where(live, kept[kind], 0.0))


@triton.jit(do_not_specialize=["inner", "start", "saved_stride"])
def grad_kernel(
    out, o_outer, o_inner,
    logits, x_outer, x_inner,
    ref_logits, r_outer, r_inner,
    labels, mask, temperatures, inverse, inner, start,
    saved, saved_stride, grad_logprobs, g_stride, grad_entropy, h_stride, grad_kl, k_stride,
    O_STRIDE: tl.constexpr, X_STRIDE: tl.constexpr, R_STRIDE: tl.constexpr, ALIGN: tl.constexpr,
    WIDTH: tl.constexpr, VALID: tl.constexpr, EXACT: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """One program for each BLOCK columns of a row. Each element is read before it is written, by the same thread."""
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // BLOCKS).to(tl.int64)
    columns = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    label = tl.load(labels + row).to(tl.int64)
    grad = tl.zeros([BLOCK], tl.float32)
    if _is_live(label, mask, row):
        x = _load(_row(logits, row, inner, x_outer, x_inner, ALIGN), columns, X_STRIDE, WIDTH, VALID, False)
        inverse_t = _inverse(temperatures, inverse, row)
        step = saved_stride.to(tl.int64)
        maximum, log_total = tl.load(saved + row), tl.load(saved + step + row)
        slope = tl.load(saved + 3 * step + row)
        g = tl.zeros([], tl.float32)
        if grad_logprobs is not None:
            g += tl.load(grad_logprobs + row * g_stride)
        if grad_kl is not None and not EXACT:
            g += tl.load(grad_kl + row * k_stride) * slope

        log2_p = _at_least((x - maximum) * (inverse_t * LOG2_E) - log_total * LOG2_E, FLOOR)
        p = tl.exp2(log2_p)
        factor = grad - g
        if grad_entropy is not None:
            factor -= tl.load(grad_entropy + row * h_stride) * (log2_p * LN_2 + tl.load(saved + 2 * step + row))
        grad = p * factor
        if grad_kl is not None and EXACT:
            r = _load(_row(ref_logits, row, inner, r_outer, r_inner, ALIGN), columns, R_STRIDE, WIDTH, VALID, False)
            ref_maximum, ref_log_total = tl.load(saved + 4 * step + row), tl.load(saved + 5 * step + row)
            offset = (maximum - ref_maximum) * inverse_t + (log_total - ref_log_total) + slope
            grad += _rescale((x - r) * inverse_t - offset, p) * tl.load(grad_kl + row * k_stride)
        grad = tl.where(columns == (label - start).to(tl.int32), grad + g, grad) * inverse_t
        if VALID < WIDTH:
            grad = tl.where(columns < VALID, grad, 0.0)
    offsets = columns if O_STRIDE == 1 else columns.to(tl.int64) * O_STRIDE
    tl.store(_row(out, row, inner, o_outer, o_inner, ALIGN) + offsets, grad, mask=columns < WIDTH)
