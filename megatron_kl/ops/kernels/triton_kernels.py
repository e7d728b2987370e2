# mypy: allow-untyped-defs
# Triton reads a kernel's annotations as types of its own, so only compile-time constants have one.
"""The contract's kernels. `triton_backend` launches them.

A shard's width and its count of real columns are compile-time constants, and strides come in units of
ALIGN. That is how the compiler learns enough to emit 128-bit loads for any true vocabulary size.
"""

import math

import triton
import triton.language as tl

from megatron_kl.ops import divergences, request
from megatron_kl.ops.kernels import contract

IGNORE_LABEL = tl.constexpr(request.IGNORE_LABEL)
LOG2_E = tl.constexpr(math.log2(math.e))
LN_2 = tl.constexpr(math.log(2))
LOWEST = tl.constexpr(contract.LOWEST)
MAX_EXPONENT = tl.constexpr(divergences.MAX_EXPONENT)
LOW_VAR_CAP = tl.constexpr(divergences.LOW_VAR_CAP)
FLOOR = tl.constexpr(-200.0)  # 2^FLOOR is 0, and 0 * FLOOR is 0, where 0 * -inf would be NaN
SQRT_HALF_BITS = tl.constexpr(0x3F3504F3)
SAVED = tl.constexpr(" ".join(contract.SAVED + contract.SAVED_OF_REFERENCE))
MIXTURE = tl.constexpr(" ".join(contract.MIXTURE))


@triton.constexpr_function
def _index(names, name):
    """Which row holds `name`. The names come as one string, which Triton can take as a compile-time constant."""
    return names.split().index(name)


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
def _capped(x, softcap):
    """Return c tanh(x / c), or x without a cap. Triton has no portable tanh, so near 0 it is a Pade approximant."""
    if softcap is not None:
        u = tl.abs(x * (1 / softcap))
        square = u * u
        e = tl.exp2(u * (-2 * LOG2_E))
        small = u < 0.75
        numerator = tl.where(small, u * (945 + square * (105 + square)), 1 - e)
        denominator = tl.where(small, 945 + square * (420 + 15 * square), 1 + e)
        x = tl.where(x < 0, -softcap, softcap) * (numerator / denominator)
    return x


@triton.jit
def _load(row, columns, softcap, STRIDE: tl.constexpr, WIDTH: tl.constexpr, VALID: tl.constexpr, WHOLE: tl.constexpr):
    """fp32 capped logits, with -inf in the padding."""
    if STRIDE != 1:
        columns = columns.to(tl.int64)
    if WHOLE:
        x = _capped(tl.load(row + columns * STRIDE).to(tl.float32), softcap)
    else:
        # Masking the load by VALID would make it scalar.
        x = _capped(tl.load(row + columns * STRIDE, mask=columns < WIDTH, other=0.0).to(tl.float32), softcap)
        x = tl.where(columns < VALID, x, float("-inf"))
    return x


@triton.jit
def _lane_sum(x):
    return tl.sum(tl.sum(x, 2), 0)


@triton.jit
def _absorb(x, m, s, scale):
    """Take one online-softmax step for each lane. Return m, s, the old terms' exponent shift, z and 2^z."""
    new_m = tl.maximum(m, tl.max(tl.max(x, 2), 0))
    shift = _at_least((m - new_m) * scale, FLOOR)
    z = _at_least((x - new_m[None, :, None]) * scale, FLOOR)
    e = tl.exp2(z)
    return new_m, s * tl.exp2(shift) + _lane_sum(e), shift, z, e


@triton.jit
def _absorb_policy(x, m, s, u, scale, ENTROPY: tl.constexpr):
    """Run `_absorb` with the moment u. Return m, s, u, the shift and 2^z."""
    m, new_s, shift, z, e = _absorb(x, m, s, scale)
    if ENTROPY:
        u = (u + shift * s) * tl.exp2(shift) + _lane_sum(e * z)
    return m, new_s, u, shift, e


@triton.jit
def _stats_step(
    state, x_row, r_row, columns, scale, label, softcap, ref_softcap,
    X_STRIDE: tl.constexpr, R_STRIDE: tl.constexpr, WIDTH: tl.constexpr, R_WIDTH: tl.constexpr, VALID: tl.constexpr,
    WHOLE: tl.constexpr, ENTROPY: tl.constexpr, TERM: tl.constexpr,
):  # fmt: skip
    """Take in one block. `label` is the column to leave out, or None where the block can't hold it."""
    m, s, u, ref_m, ref_s, w = state
    old_m, old_s, _old_u, old_ref_m, old_ref_s, _old_w = state
    x = _load(x_row, columns, softcap, X_STRIDE, WIDTH, VALID, WHOLE)
    if label is not None:
        x = tl.where(columns == label, float("-inf"), x)
    m, s, u, shift, e = _absorb_policy(x, m, s, u, scale, ENTROPY)
    if TERM != "":
        r = _load(r_row, columns, ref_softcap, R_STRIDE, R_WIDTH, VALID, WHOLE)
        if label is not None:
            r = tl.where(columns == label, float("-inf"), r)
        ref_m, ref_s, ref_shift, _, ref_e = _absorb(r, ref_m, ref_s, scale)
        if TERM == "gap":
            w = _moved_gap(w, old_s, old_m - m, old_ref_m - ref_m, shift)
            w += _lane_sum(_rescale((x - m[None, :, None]) - (r - ref_m[None, :, None]), e))
        if TERM == "reference":
            w = _moved_gap(w, old_ref_s, old_ref_m - ref_m, old_m - m, ref_shift)
            w += _lane_sum(_rescale((r - ref_m[None, :, None]) - (x - m[None, :, None]), ref_e))
    return m, s, u, ref_m, ref_s, w


@triton.jit
def _omitting_step(
    state, cursor, upcoming, x_row, begin, tile, scale, softcap,
    X_STRIDE: tl.constexpr, WIDTH: tl.constexpr, VALID: tl.constexpr, WHOLE: tl.constexpr, ENTROPY: tl.constexpr,
):  # fmt: skip
    """Take in the block from `begin` on, without its omitted columns. `upcoming` is the one that `cursor` points at.

    Each of them costs a thread one bit, and not a comparison with each of its columns.
    """
    UNROLL: tl.constexpr = tile.shape[0]
    LANES: tl.constexpr = tile.shape[1]
    VECTOR: tl.constexpr = tile.shape[2]
    m, s, u, ref_m, ref_s, w = state
    # Zeros in the layout of the sums. With tl.zeros, Triton 3.6 converts them to it in each step, behind a barrier.
    bits = (s < 0).to(tl.int32)
    while upcoming < begin + UNROLL * LANES * VECTOR:
        offset = upcoming - begin
        bit = offset // (LANES * VECTOR) * VECTOR + offset % VECTOR
        bits |= (tl.arange(0, LANES) == offset // VECTOR % LANES).to(tl.int32) << bit
        cursor += 1
        upcoming = tl.load(cursor)
    x = _load(x_row, begin + tile, softcap, X_STRIDE, WIDTH, VALID, WHOLE)
    own_bit = 1 << (tl.arange(0, UNROLL)[:, None, None] * VECTOR + tl.arange(0, VECTOR)[None, None, :])
    x = tl.where((bits[None, :, None] & own_bit) != 0, float("-inf"), x)
    m, s, u, _, _ = _absorb_policy(x, m, s, u, scale, ENTROPY)
    return (m, s, u, ref_m, ref_s, w), cursor, upcoming


@triton.jit
def _rescale(x, probability):
    """Return x * probability, where no probability means no contribution, even from an infinite x."""
    return tl.where(probability == 0, 0.0, x * probability)


@triton.jit
def _moved_gap(gap, total, drop, other_drop, shift):
    """Move a sum of gaps to both models' new maxima. A drop is the old maximum less the new one."""
    return _rescale(gap + _rescale(drop - other_drop, total), tl.exp2(shift))


@triton.jit
def _dot(x, y):
    """Return the sum of x * y over axis 0.

    A plain product would be fused into the first addition between lanes. Their sums would then differ in the last bit,
    and Triton 3.9 has all lanes of a warp write theirs to one word.
    """
    return tl.sum(tl.fma(x, y, tl.zeros_like(x)), 0)


@triton.jit
def _shift_to(maximum, m, s, scale):
    """Move the sums of lanes or shards (axis 0) to one maximum. Returns each one's base-2 shift, and the total."""
    shift = _at_least((m - maximum) * scale, FLOOR)
    return shift, _dot(s, tl.exp2(shift))


@triton.jit(do_not_specialize=["rows", "inner", "start", "omitted_width"])
def stats_kernel(
    stats,  # a row of `rows` numbers for each of NAMES
    x, x_outer, x_inner,  # the logits
    r, r_outer, r_inner,  # the reference's
    labels, mask, temperatures, inverse, rows, inner, start, softcap, ref_softcap, omitted, omitted_width,
    X_STRIDE: tl.constexpr, R_STRIDE: tl.constexpr, ALIGN: tl.constexpr,
    WIDTH: tl.constexpr, R_WIDTH: tl.constexpr, VALID: tl.constexpr,
    NAMES: tl.constexpr, ENTROPY: tl.constexpr, TERM: tl.constexpr,
    LANES: tl.constexpr, VECTOR: tl.constexpr, UNROLL: tl.constexpr,
):  # fmt: skip
    """Run one program a row. Each thread keeps its own running maximum, so the loop has no barrier."""
    BLOCK: tl.constexpr = UNROLL * LANES * VECTOR
    WHOLE_BLOCKS: tl.constexpr = VALID // BLOCK
    row = tl.program_id(0).to(tl.int64)
    rows = rows.to(tl.int64)
    label = tl.load(labels + row).to(tl.int64)
    live = _is_live(label, mask, row)
    owned = live & (label >= start) & (label < start + VALID)
    column = tl.where(owned, label - start, -1).to(tl.int32)
    x_row = _row(x, row, inner, x_outer, x_inner, ALIGN)
    r_row = _row(r, row, inner, r_outer, r_inner, ALIGN)
    scale = _inverse(temperatures, inverse, row) * LOG2_E
    lowest = tl.full([LANES], LOWEST, tl.float32)
    zero = tl.zeros([LANES], tl.float32)
    state = (lowest, zero, zero, lowest, zero, zero)
    if live:
        tile = (
            tl.arange(0, UNROLL)[:, None, None] * (LANES * VECTOR)
            + tl.arange(0, LANES)[None, :, None] * VECTOR
            + tl.arange(0, VECTOR)[None, None, :]
        )
        if omitted is not None:
            cursor = omitted + row * omitted_width
            upcoming = tl.load(cursor)
            for block in range(WHOLE_BLOCKS):
                state, cursor, upcoming = _omitting_step(
                    state, cursor, upcoming, x_row, block * BLOCK, tile, scale, softcap,
                    X_STRIDE, WIDTH, VALID, WHOLE=True, ENTROPY=ENTROPY,
                )  # fmt: skip
            if WHOLE_BLOCKS * BLOCK < VALID:
                state, cursor, upcoming = _omitting_step(
                    state, cursor, upcoming, x_row, WHOLE_BLOCKS * BLOCK, tile, scale, softcap,
                    X_STRIDE, WIDTH, VALID, WHOLE=False, ENTROPY=ENTROPY,
                )  # fmt: skip
        else:
            if WHOLE_BLOCKS > 0:
                # The label's block is set aside, so that the loop needn't compare any column with the label.
                aside = tl.minimum(tl.maximum(column, 0) // BLOCK, WHOLE_BLOCKS - 1)
                for step in range(WHOLE_BLOCKS - 1):
                    block = step + (aside <= step).to(tl.int32)
                    state = _stats_step(
                        state, x_row, r_row, block * BLOCK + tile, scale, None, softcap, ref_softcap,
                        X_STRIDE, R_STRIDE, WIDTH, R_WIDTH, VALID, WHOLE=True, ENTROPY=ENTROPY, TERM=TERM,
                    )  # fmt: skip
                state = _stats_step(
                    state, x_row, r_row, aside * BLOCK + tile, scale, column, softcap, ref_softcap,
                    X_STRIDE, R_STRIDE, WIDTH, R_WIDTH, VALID, WHOLE=True, ENTROPY=ENTROPY, TERM=TERM,
                )  # fmt: skip
            if WHOLE_BLOCKS * BLOCK < VALID:
                state = _stats_step(
                    state, x_row, r_row, WHOLE_BLOCKS * BLOCK + tile, scale, column, softcap, ref_softcap,
                    X_STRIDE, R_STRIDE, WIDTH, R_WIDTH, VALID, WHOLE=False, ENTROPY=ENTROPY, TERM=TERM,
                )  # fmt: skip
    m, s, u, ref_m, ref_s, w = state

    out = stats + row
    maximum = tl.max(m, 0)
    shift, total = _shift_to(maximum, m, s, scale)
    target = tl.load(x_row + column.to(tl.int64) * X_STRIDE, mask=owned, other=0.0)
    tl.store(out + _index(NAMES, "maximum") * rows, maximum)
    tl.store(out + _index(NAMES, "total") * rows, total)
    tl.store(out + _index(NAMES, "target") * rows, _capped(target.to(tl.float32), softcap))
    if ENTROPY:
        tl.store(out + _index(NAMES, "moment") * rows, _dot(u + shift * s, tl.exp2(shift)) * LN_2)
    if TERM != "":
        ref_maximum = tl.max(ref_m, 0)
        ref_shift, ref_total = _shift_to(ref_maximum, ref_m, ref_s, scale)
        ref_target = tl.load(r_row + column.to(tl.int64) * R_STRIDE, mask=owned, other=0.0)
        tl.store(out + _index(NAMES, "ref_maximum") * rows, ref_maximum)
        tl.store(out + _index(NAMES, "ref_total") * rows, ref_total)
        tl.store(out + _index(NAMES, "ref_target") * rows, _capped(ref_target.to(tl.float32), ref_softcap))
    if TERM == "gap":
        gaps = _moved_gap(w, s, m - maximum, ref_m - ref_maximum, shift)
        tl.store(out + _index(NAMES, "gap") * rows, tl.sum(gaps, 0))
    if TERM == "reference":
        gaps = _moved_gap(w, ref_s, ref_m - ref_maximum, m - maximum, ref_shift)
        tl.store(out + _index(NAMES, "ref_gap") * rows, tl.sum(gaps, 0))


@triton.jit
def _estimate(d, log_ratio, BASE: tl.constexpr, PLUS: tl.constexpr):
    """Compute `estimators.estimate`, given the bounded log-ratio."""
    bounded = log_ratio
    if BASE == "k1":
        value = d
        slope = tl.full(d.shape, 1.0, tl.float32)
    elif BASE == "k2":
        value = 0.5 * d * d
        slope = d
    elif BASE == "abs":
        value = tl.abs(d)
        slope = tl.where(d > 0, 1.0, tl.where(d < 0, -1.0, 0.0))
    else:
        u = _at_most(-d, MAX_EXPONENT)
        # Triton has no portable expm1, so the series reaches further than it does in torch.
        series = 0.5 * u * u * (1 + u / 3 * (1 + u / 4 * (1 + u / 5 * (1 + u / 6 * (1 + u / 7 * (1 + u / 8))))))
        small = tl.abs(u) < 0.5
        value = tl.where(small, series, tl.exp(u) - 1 - u)
        slope = tl.where(small, -(series + u), 1 - tl.exp(u))
        if BASE == "low_var_kl":
            capped = value > LOW_VAR_CAP
            value = tl.where(capped, LOW_VAR_CAP, value)
            slope = tl.where(capped, 0.0, slope)
            u = tl.where(capped, 0, u)
        bounded = _at_most(log_ratio, MAX_EXPONENT - u)
    return tl.exp(bounded) * value, tl.exp(log_ratio) * d if PLUS else tl.exp(bounded) * slope


@triton.jit
def _twice_atanh(y):
    """log((1 + y) / (1 - y)), by its series, for |y| <= 1/5."""
    square = y * y
    return 2 * y * (1 + square * (1 / 3 + square * (1 / 5 + square * (1 / 7 + square * (1 / 9)))))


@triton.jit
def _log1p(x):
    """log(1 + x) for x >= 0. Triton has no portable one, so small x take a series."""
    return tl.where(x < 0.5, _twice_atanh(x / (2 + x)), tl.log(1 + x))


@triton.jit
def _softmax(maxima, totals, label_logits, inverse):
    """As `softmax.combine`, return M, the label's logit and exponent, drops, base-2 shifts, `off_label` and log S."""
    target = tl.sum(label_logits, 0)
    maximum = tl.maximum(tl.max(maxima, 0), target)
    label_exponent = (target - maximum) * inverse
    shift, off_label = _shift_to(maximum, maxima, totals, inverse * LOG2_E)
    log_total = tl.where(label_exponent == 0, _log1p(off_label), tl.log(off_label + tl.exp(label_exponent)))
    return maximum, target, label_exponent, maxima - maximum, shift, off_label, log_total


@triton.jit
def _kl(first, second, gaps, totals, inverse):
    """As `dense._kl`, return the KL between two results of `_softmax`, and the gaps off the label and at it."""
    maximum, target, label_exponent, drops, shift, off_label, _ = first
    other_maximum, other_target, other_label_exponent, other_drops, _, other_off_label, _ = second
    label_weight = tl.exp(label_exponent)
    other_label_weight = tl.exp(other_label_exponent)
    total = off_label + label_weight
    gap_off_label = tl.sum(_moved_gap(gaps, totals, drops, other_drops, shift), 0) * inverse
    gap_at_label = ((target - maximum) - (other_target - other_maximum)) * inverse
    excess = (off_label - other_off_label) + (label_weight - other_label_weight)
    log_ratio = _log1p(tl.abs(excess) / tl.minimum(total, other_off_label + other_label_weight))
    kl = (gap_off_label + _rescale(gap_at_label, label_weight)) / total - tl.where(excess < 0, -log_ratio, log_ratio)
    return _at_least(kl, 0.0), gap_off_label, gap_at_label


@triton.jit
def _save(saved, rows, live, NAME: tl.constexpr, value):
    tl.store(saved + _index(SAVED, NAME) * rows, tl.where(live, value, 0.0))


@triton.jit(do_not_specialize=["rows"])
def merge_kernel(
    logprobs_out, entropy_out, kl_out, live_out, saved_out,
    stats,  # [SHARDS, COUNT, rows], with a row for each of NAMES
    labels, mask, temperatures, inverse, ref_logprobs, old_logprobs, rows, vocab_size,
    NAMES: tl.constexpr, COUNT: tl.constexpr, SHARDS: tl.constexpr, PADDED_SHARDS: tl.constexpr,
    ENTROPY: tl.constexpr, BASE: tl.constexpr, TERM: tl.constexpr, PLUS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Compute `per_token.merge` in one launch, for BLOCK rows a program."""
    rows = rows.to(tl.int64)
    # Lanes past the end redo the last row, and write the same values to it.
    row = tl.minimum(tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK), rows - 1)
    label = tl.load(labels + row).to(tl.int64)
    live = _is_live(label, mask, row)
    tl.device_assert(~live | ((label >= 0) & (label < vocab_size)), "a label is outside the vocabulary")
    inverse = _inverse(temperatures, inverse, row)
    if temperatures is not None:
        tl.device_assert(~live | ((inverse > 0) & (inverse < float("inf"))), "a temperature is not finite and > 0")

    shard = tl.arange(0, PADDED_SHARDS)[:, None]
    first = stats + shard * COUNT * rows + row[None, :]
    there = (shard < SHARDS) & live[None, :]
    totals = tl.load(first + _index(NAMES, "total") * rows, mask=there, other=0.0)
    policy = _softmax(
        tl.load(first + _index(NAMES, "maximum") * rows, mask=there, other=LOWEST),
        totals,
        tl.load(first + _index(NAMES, "target") * rows, mask=there, other=0.0),
        inverse,
    )
    maximum, _target, label_exponent, _drops, shift, off_label, log_total = policy
    label_weight = tl.exp(label_exponent)
    total = off_label + label_weight
    logprobs = label_exponent - log_total

    zero = tl.zeros([BLOCK], tl.float32)
    entropy = zero
    if ENTROPY:
        moments = tl.load(first + _index(NAMES, "moment") * rows, mask=there, other=0.0)
        moment_off_label = _dot(moments + shift * LN_2 * totals, tl.exp2(shift))
        entropy = log_total - (moment_off_label + _rescale(label_exponent, label_weight)) / total

    kl = zero
    slope = zero
    mean_gap = zero
    label_gap = zero
    saved = saved_out + row
    if TERM != "":
        ref_totals = tl.load(first + _index(NAMES, "ref_total") * rows, mask=there, other=0.0)
        reference = _softmax(
            tl.load(first + _index(NAMES, "ref_maximum") * rows, mask=there, other=LOWEST),
            ref_totals,
            tl.load(first + _index(NAMES, "ref_target") * rows, mask=there, other=0.0),
            inverse,
        )
        ref_maximum, _ref_target, ref_label_exponent, _ref_drops, _ref_shift, ref_off_label, ref_log_total = reference
        _save(saved, rows, live, "ref_maximum", ref_maximum)
        _save(saved, rows, live, "ref_log_total", ref_log_total)
        _save(saved, rows, live, "ref_logprob", ref_label_exponent - ref_log_total)
        _save(saved, rows, live, "ref_off_label_share", ref_off_label / (ref_off_label + tl.exp(ref_label_exponent)))
        if TERM == "gap":
            gaps = tl.load(first + _index(NAMES, "gap") * rows, mask=there, other=0.0)
            kl, gap_off_label, gap_at_label = _kl(policy, reference, gaps, totals, inverse)
            mean_gap = (gap_off_label + _rescale(gap_at_label, label_weight)) / total
            label_gap = (off_label * gap_at_label - gap_off_label) / total
        if TERM == "reference":
            gaps = tl.load(first + _index(NAMES, "ref_gap") * rows, mask=there, other=0.0)
            kl, _gap_off_label, _gap_at_label = _kl(reference, policy, gaps, ref_totals, inverse)
    elif ref_logprobs is not None:
        log_ratio = zero
        if old_logprobs is not None:
            log_ratio = _at_most(logprobs - tl.load(old_logprobs + row).to(tl.float32), MAX_EXPONENT)
        kl, slope = _estimate(logprobs - tl.load(ref_logprobs + row).to(tl.float32), log_ratio, BASE, PLUS)

    tl.store(logprobs_out + row, tl.where(live, logprobs, 0.0))
    tl.store(entropy_out + row, tl.where(live, entropy, 0.0))
    tl.store(kl_out + row, tl.where(live, kl, 0.0))
    tl.store(live_out + row, live)
    _save(saved, rows, live, "maximum", maximum)
    _save(saved, rows, live, "log_total", log_total)
    _save(saved, rows, live, "logprob", logprobs)
    _save(saved, rows, live, "off_label_share", off_label / total)
    _save(saved, rows, live, "entropy", entropy)
    _save(saved, rows, live, "slope", slope)
    _save(saved, rows, live, "mean_gap", mean_gap)
    _save(saved, rows, live, "label_gap", label_gap)


@triton.jit
def _saved(saved, stride, NAME: tl.constexpr):
    return tl.load(saved + _index(SAVED, NAME) * stride.to(tl.int64))


@triton.jit
def _log2_probability(x, maximum, log_total, inverse):
    return _at_least((x - maximum) * (inverse * LOG2_E) - log_total * LOG2_E, FLOOR)


@triton.jit
def _log2(x):
    """Return n + log2(m), with m within a factor of sqrt(2) of 1. tl.log2 has more instructions."""
    bits = x.to(tl.int32, bitcast=True)
    n = (bits - SQRT_HALF_BITS) >> 23
    m = (bits - (n << 23)).to(tl.float32, bitcast=True)
    return n.to(tl.float32) + _twice_atanh((m - 1) / (m + 1)) * LOG2_E


@triton.jit
def _log2_over_mixture(log_ratio, ref_share, policy_share):
    """Compute `dense.log_over_mixture` in base 2."""
    smaller = tl.exp2(-tl.abs(log_ratio))
    mixture = tl.where(log_ratio < 0, ref_share + policy_share * smaller, policy_share + ref_share * smaller)
    return _at_most(log_ratio, 0.0) - _log2(mixture)


@triton.jit
def _mixture_step(
    sums, x_row, r_row, columns, label, normalizers, inverse, softcap, ref_softcap, ref_share, policy_share,
    X_STRIDE: tl.constexpr, R_STRIDE: tl.constexpr, WIDTH: tl.constexpr, R_WIDTH: tl.constexpr, VALID: tl.constexpr,
    WHOLE: tl.constexpr,
):  # fmt: skip
    """Add one block to the policy's and the reference's sums, without the column `label`."""
    policy_sums, reference_sums = sums
    maximum, log_total, ref_maximum, ref_log_total = normalizers
    logits = _load(x_row, columns, softcap, X_STRIDE, WIDTH, VALID, WHOLE)
    ref = _load(r_row, columns, ref_softcap, R_STRIDE, R_WIDTH, VALID, WHOLE)
    log2_p = _log2_probability(logits, maximum, log_total, inverse)
    log2_q = _log2_probability(ref, ref_maximum, ref_log_total, inverse)
    gap = _log2_over_mixture(log2_p - log2_q, ref_share, policy_share)
    policy_sums += tl.where(columns == label, 0.0, tl.exp2(log2_p) * gap)
    reference_sums += tl.where(columns == label, 0.0, tl.exp2(log2_q) * (gap - (log2_p - log2_q)))
    return policy_sums, reference_sums


@triton.jit(do_not_specialize=["rows", "inner", "start", "saved_stride"])
def mixture_kernel(
    sums,  # a row of `rows` numbers for each of MIXTURE
    x, x_outer, x_inner,  # the logits
    r, r_outer, r_inner,  # the reference's
    labels, mask, temperatures, inverse, rows, inner, start, softcap, ref_softcap, saved, saved_stride,
    ref_share, policy_share,
    X_STRIDE: tl.constexpr, R_STRIDE: tl.constexpr, ALIGN: tl.constexpr,
    WIDTH: tl.constexpr, R_WIDTH: tl.constexpr, VALID: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Run one program a row. Each column of the block has sums of its own, so the loop has no barrier."""
    WHOLE_BLOCKS: tl.constexpr = VALID // BLOCK
    row = tl.program_id(0).to(tl.int64)
    label = tl.load(labels + row).to(tl.int64)
    state = (tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32))
    if _is_live(label, mask, row):
        x_row = _row(x, row, inner, x_outer, x_inner, ALIGN)
        r_row = _row(r, row, inner, r_outer, r_inner, ALIGN)
        column = (label - start).to(tl.int32)
        inverse_t = _inverse(temperatures, inverse, row)
        normalizers = (
            _saved(saved + row, saved_stride, "maximum"),
            _saved(saved + row, saved_stride, "log_total"),
            _saved(saved + row, saved_stride, "ref_maximum"),
            _saved(saved + row, saved_stride, "ref_log_total"),
        )
        for block in range(WHOLE_BLOCKS):
            state = _mixture_step(
                state, x_row, r_row, block * BLOCK + tl.arange(0, BLOCK), column, normalizers, inverse_t,
                softcap, ref_softcap, ref_share, policy_share, X_STRIDE, R_STRIDE, WIDTH, R_WIDTH, VALID, WHOLE=True,
            )  # fmt: skip
        if WHOLE_BLOCKS * BLOCK < VALID:
            state = _mixture_step(
                state, x_row, r_row, WHOLE_BLOCKS * BLOCK + tl.arange(0, BLOCK), column, normalizers, inverse_t,
                softcap, ref_softcap, ref_share, policy_share, X_STRIDE, R_STRIDE, WIDTH, R_WIDTH, VALID, WHOLE=False,
            )  # fmt: skip
    policy_sums, reference_sums = state
    rows = rows.to(tl.int64)
    tl.store(sums + _index(MIXTURE, "mixture") * rows + row, tl.sum(policy_sums, 0) * LN_2)
    tl.store(sums + _index(MIXTURE, "ref_mixture") * rows + row, tl.sum(reference_sums, 0) * LN_2)


@triton.jit
def _block_grad(
    x_row, r_row, row, columns, label, inverse, softcap, ref_softcap, saved, saved_stride,
    grad_logprobs, logprobs_stride, grad_entropy, entropy_stride, grad_kl, kl_stride,
    grad_normalizer, normalizer_stride, ref_share, policy_share,
    X_STRIDE: tl.constexpr, R_STRIDE: tl.constexpr, WIDTH: tl.constexpr, R_WIDTH: tl.constexpr, VALID: tl.constexpr,
    TERM: tl.constexpr, WHOLE: tl.constexpr,
):  # fmt: skip
    """Return the gradient of one block of a live row. `label` is its column, or None where the block can't hold it."""
    logits = _load(x_row, columns, softcap, X_STRIDE, WIDTH, VALID, WHOLE)
    mine = saved + row
    g = tl.zeros([], tl.float32)
    if grad_logprobs is not None:
        g += tl.load(grad_logprobs + row * logprobs_stride)
    if grad_kl is not None and TERM == "":
        g += tl.load(grad_kl + row * kl_stride) * _saved(mine, saved_stride, "slope")
    logprob = _saved(mine, saved_stride, "logprob")
    off_label_share = _saved(mine, saved_stride, "off_label_share")
    at_label = g * off_label_share
    if grad_normalizer is not None:
        n = tl.load(grad_normalizer + row * normalizer_stride)
        g -= n
        at_label += n * tl.exp(logprob)

    maximum = _saved(mine, saved_stride, "maximum")
    log2_p = _log2_probability(logits, maximum, _saved(mine, saved_stride, "log_total"), inverse)
    p = tl.exp2(log2_p)
    factor = tl.zeros_like(p) - g
    if grad_entropy is not None:
        h = tl.load(grad_entropy + row * entropy_stride)
        entropy = _saved(mine, saved_stride, "entropy")
        factor -= h * (log2_p * LN_2 + entropy)
        at_label -= h * _rescale(logprob + entropy, tl.exp(logprob))
    grad = p * factor
    if grad_kl is not None and TERM != "":
        k = tl.load(grad_kl + row * kl_stride)
        ref = _load(r_row, columns, ref_softcap, R_STRIDE, R_WIDTH, VALID, WHOLE)
        ref_maximum = _saved(mine, saved_stride, "ref_maximum")
        if TERM == "gap":
            gap = ((logits - maximum) - (ref - ref_maximum)) * inverse
            grad += k * _rescale(gap - _saved(mine, saved_stride, "mean_gap"), p)
            at_label += k * _rescale(_saved(mine, saved_stride, "label_gap"), tl.exp(logprob))
        else:
            log2_q = _log2_probability(ref, ref_maximum, _saved(mine, saved_stride, "ref_log_total"), inverse)
        if TERM == "reference":
            grad += k * (p - tl.exp2(log2_q))
            at_label += k * (_saved(mine, saved_stride, "ref_off_label_share") - off_label_share)
        if TERM == "mixture":
            gap = _log2_over_mixture(log2_p - log2_q, ref_share, policy_share) * LN_2
            grad += k * policy_share * p * (gap - _saved(mine, saved_stride, "mean_gap"))
            at_label += k * policy_share * tl.exp(logprob) * _saved(mine, saved_stride, "label_gap")
    if label is not None:
        grad = tl.where(columns == label, at_label, grad)
    grad *= inverse
    if softcap is not None:
        grad *= (softcap - logits) * (softcap + logits) * (1 / (softcap * softcap))  # 1 - tanh^2
    if not WHOLE and VALID < WIDTH:
        grad = tl.where(columns < VALID, grad, 0.0)
    return grad


@triton.jit(do_not_specialize=["inner", "start", "saved_stride"])
def grad_kernel(
    out, out_outer, out_inner,
    x, x_outer, x_inner,  # the logits
    r, r_outer, r_inner,  # the reference's
    labels, mask, temperatures, inverse, inner, start, softcap, ref_softcap, saved, saved_stride,
    grad_logprobs, logprobs_stride, grad_entropy, entropy_stride, grad_kl, kl_stride,
    grad_normalizer, normalizer_stride, ref_share, policy_share,
    OUT_STRIDE: tl.constexpr, X_STRIDE: tl.constexpr, R_STRIDE: tl.constexpr, ALIGN: tl.constexpr,
    WIDTH: tl.constexpr, R_WIDTH: tl.constexpr, VALID: tl.constexpr, TERM: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Run one program for each BLOCK columns of a row. Each element is read before it is written, by the same thread.

    Only the block with the label and those that reach past the real columns have masks.
    """
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // BLOCKS).to(tl.int64)
    begin = tl.program_id(0) % BLOCKS * BLOCK
    columns = begin + tl.arange(0, BLOCK)
    label = tl.load(labels + row).to(tl.int64)
    column = (label - start).to(tl.int32)
    offsets = columns if OUT_STRIDE == 1 else columns.to(tl.int64) * OUT_STRIDE
    targets = _row(out, row, inner, out_outer, out_inner, ALIGN) + offsets
    if _is_live(label, mask, row):
        x_row = _row(x, row, inner, x_outer, x_inner, ALIGN)
        r_row = _row(r, row, inner, r_outer, r_inner, ALIGN)
        inverse_t = _inverse(temperatures, inverse, row)
        if (begin + BLOCK <= VALID) & ((column < begin) | (column >= begin + BLOCK)):
            grad = _block_grad(
                x_row, r_row, row, columns, None, inverse_t, softcap, ref_softcap, saved, saved_stride,
                grad_logprobs, logprobs_stride, grad_entropy, entropy_stride, grad_kl, kl_stride,
                grad_normalizer, normalizer_stride, ref_share, policy_share,
                X_STRIDE, R_STRIDE, WIDTH, R_WIDTH, VALID, TERM, WHOLE=True,
            )  # fmt: skip
            tl.store(targets, grad)
        else:
            grad = _block_grad(
                x_row, r_row, row, columns, column, inverse_t, softcap, ref_softcap, saved, saved_stride,
                grad_logprobs, logprobs_stride, grad_entropy, entropy_stride, grad_kl, kl_stride,
                grad_normalizer, normalizer_stride, ref_share, policy_share,
                X_STRIDE, R_STRIDE, WIDTH, R_WIDTH, VALID, TERM, WHOLE=False,
            )  # fmt: skip
            tl.store(targets, grad, mask=columns < WIDTH)
    else:
        tl.store(targets, tl.zeros([BLOCK], tl.float32), mask=columns < WIDTH)
