# mypy: allow-untyped-defs
# Triton reads a kernel's annotations as types of its own, so only compile-time constants have one.
"""The kernels of the gathered ids' contract. `triton_gathered` launches them.

No kernel reads what it writes, other than through an atomic operation, so the order of a program's threads is free.
"""

import math

import triton
import triton.language as tl

from megatron_kl import _limits
from megatron_kl.ops import buckets
from megatron_kl.ops.kernels import gathered_contract
from megatron_kl.ops.kernels.triton_kernels import (
    FLOOR,
    LOG2_E,
    LOWEST,
    _at_least,
    _block_grad,
    _capped,
    _index,
    _inverse,
    _is_live,
    _rescale,
    _row,
    _saved,
    _shift_to,
)

CHECKS = tl.constexpr(" ".join(gathered_contract.CHECKS))
SET_STATISTICS = tl.constexpr(" ".join(gathered_contract.SET_STATISTICS))
MAX_PROBABILITY_SUM = tl.constexpr(_limits.MAX_PROBABILITY_SUM)
BUCKET_FLOOR = tl.constexpr(buckets.FLOOR)
LOST_TAIL = tl.constexpr(buckets.LOST_TAIL)
ROUNDING = tl.constexpr(buckets.ROUNDING)
NOTHING = tl.constexpr(-math.inf)


@triton.jit
def _culprit(fails, value):
    return tl.where(fails, value.to(tl.float64), NOTHING)


@triton.jit
def _report(culprits, rows, NAME: tl.constexpr, culprit):
    tl.store(culprits + _index(CHECKS, NAME) * rows, culprit)


@triton.jit
def _arrange_picks(
    picks, culprits, given, ref_logprobs, row, rows, live, vocab_size,
    PICKS: tl.constexpr, TOP: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Compare each pick with all others. `picks`, `culprits` and `given` point at the token's own."""
    bad_top_id = tl.full([BLOCK], NOTHING, tl.float64)
    bad_id = bad_top_id
    bad_repeat = bad_top_id
    masses = tl.zeros([BLOCK], tl.float32)
    for begin in range(0, PICKS, BLOCK):
        slots = begin + tl.arange(0, BLOCK)
        ids = tl.load(given + slots, mask=slots < tl.where(live, PICKS, 0), other=-1)
        first = slots
        for slot in range(PICKS):
            first = tl.where((ids == tl.load(given + slot)) & (first > slot), slot, first)
        inside = (ids >= 0) & (ids < vocab_size)
        counts = inside & (first == slots)
        tl.store(picks + slots, tl.where(counts, ids, -1).to(tl.int32), mask=slots < PICKS)
        outside = ~inside & (ids != -1)
        bad_id = tl.maximum(bad_id, _culprit(outside & (slots > TOP), ids))
        if TOP > 0:
            in_top = inside & (slots < TOP)
            logprobs = tl.load(ref_logprobs + row * TOP + slots, mask=in_top, other=0.0)
            first_logprobs = tl.load(ref_logprobs + row * TOP + first, mask=in_top, other=0.0)
            masses += tl.where(in_top & counts, tl.exp(logprobs.to(tl.float32)), 0.0)
            bad_top_id = tl.maximum(bad_top_id, _culprit(outside & (slots < TOP), ids))
            bad_repeat = tl.maximum(bad_repeat, _culprit(in_top & ~counts & (logprobs != first_logprobs), ids))
    mass = tl.sum(masses, 0)
    _report(culprits, rows, "ref_top_ids", tl.max(bad_top_id, 0))
    _report(culprits, rows, "ids", tl.max(bad_id, 0))
    _report(culprits, rows, "repeat", tl.max(bad_repeat, 0))
    _report(culprits, rows, "mass", _culprit(~(mass <= MAX_PROBABILITY_SUM), mass))


@triton.jit(do_not_specialize=["first_row", "rows", "count", "words", "vocab_size"])
def arrange_kernel(
    picks, in_set, spans, set_ids, culprits,  # `in_set` is all False
    seen, words,  # zeros [programs, words], with a bit for each id
    given, ref_logprobs, keep_ids, keep_offsets, labels, mask, first_row, rows, count, vocab_size,
    PICKS: tl.constexpr, TOP: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Run one program a token, from `first_row` on. Of an id that a set repeats, the one that sets its bit is kept."""
    program = tl.program_id(0).to(tl.int64)
    row = first_row + program
    rows = rows.to(tl.int64)
    label = tl.load(labels + row).to(tl.int64)
    live = _is_live(label, mask, row)
    given += row * PICKS
    culprits += row
    _arrange_picks(picks + row * PICKS, culprits, given, ref_logprobs, row, rows, live, vocab_size, PICKS, TOP, BLOCK)

    count = count.to(tl.int64)
    offset = tl.zeros([], tl.int64)
    next_offset = offset
    if keep_offsets is not None:
        offset = tl.load(keep_offsets + row).to(tl.int64)
        next_offset = tl.load(keep_offsets + row + 1).to(tl.int64)
    begin = tl.minimum(tl.maximum(offset, 0), count)
    end = tl.minimum(tl.maximum(next_offset, begin), count)
    live_end = tl.where(live, end, begin)
    tl.store(spans + 2 * row, begin)
    tl.store(spans + 2 * row + 1, live_end)
    bad_id = tl.full([BLOCK], NOTHING, tl.float64)
    has_label = tl.zeros([BLOCK], tl.int32)
    if keep_offsets is not None:
        done = begin
        while done < end:
            places = done + tl.arange(0, BLOCK)
            there = places < live_end
            ids = tl.load(keep_ids + places, mask=there, other=-1).to(tl.int64)
            inside = (ids >= 0) & (ids < vocab_size)
            bad_id = tl.maximum(bad_id, _culprit(there & ~inside, ids))
            has_label |= (ids == label).to(tl.int32)
            bit = 1 << (ids & 31).to(tl.int32)
            before = tl.atomic_or(seen + program * words + (ids >> 5), bit, mask=inside, sem="relaxed")
            counts = inside & ((before & bit) == 0)
            for slot in range(PICKS):
                is_pick = inside & (ids == tl.load(given + slot))
                counts &= ~is_pick
                is_kept = tl.max(is_pick.to(tl.int32), 0) > 0
                tl.store(in_set + row * PICKS + slot, is_kept, mask=is_kept)
            tl.store(set_ids + places, tl.where(counts, ids, -1).to(tl.int32), mask=places < end)
            done += BLOCK
    _report(culprits, rows, "first_offset", _culprit((row == 0) & (offset != 0), offset))
    _report(culprits, rows, "last_offset", _culprit((row == rows - 1) & (next_offset != count), next_offset))
    _report(culprits, rows, "offsets", _culprit(next_offset < offset, next_offset))
    _report(culprits, rows, "keep_ids", tl.max(bad_id, 0))
    _report(culprits, rows, "label", _culprit((live_end > begin) & (tl.max(has_label, 0) == 0), label))


@triton.jit
def _token(row, labels, mask, spans, PICKS: tl.constexpr):
    """Return the token's row, label, whether it is live, where its set begins, and the number of its entries."""
    label = tl.load(labels + row).to(tl.int64)
    begin = tl.load(spans + 2 * row)
    return row, label, _is_live(label, mask, row), begin, PICKS + tl.load(spans + 2 * row + 1) - begin


@triton.jit
def _entries(token, slots, picks, set_ids, rows, start, columns, PICKS: tl.constexpr):
    """Return the entries' places, their columns, and which are present. Slots past the end get the first place."""
    row, _, live, begin, count = token
    is_pick = slots < PICKS
    is_set_id = ~is_pick & (slots < count)
    ids = tl.load(picks + row * PICKS + slots, mask=is_pick, other=-1)
    if set_ids is not None:
        ids = tl.where(is_pick, ids, tl.load(set_ids + begin + slots - PICKS, mask=is_set_id, other=-1))
    column = ids.to(tl.int64) - start
    pick_places = row * PICKS + tl.where(is_pick, slots, 0)
    places = tl.where(is_set_id, rows.to(tl.int64) * PICKS + begin + slots - PICKS, pick_places)
    return places, column, (column >= 0) & (column < tl.where(live, columns, 0))


@triton.jit
def _in_set(in_set, slots, places, present, PICKS: tl.constexpr):
    return present & ((slots >= PICKS) | (tl.load(in_set + places, mask=slots < PICKS, other=0) != 0))


@triton.jit(do_not_specialize=["rows", "inner", "start", "columns"])
def move_kernel(
    values, x, x_outer, x_inner, inner, labels, mask, picks, spans, set_ids, rows, start, columns,
    X_STRIDE: tl.constexpr, ALIGN: tl.constexpr, WRITES: tl.constexpr, PICKS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Read a token's entries from the logits `x` into `values`, or write them there."""
    token = _token(tl.program_id(0).to(tl.int64), labels, mask, spans, PICKS)
    row, _, _, _, count = token
    x_row = _row(x, row, inner, x_outer, x_inner, ALIGN)
    done = tl.zeros([], tl.int64)
    while done < count:
        slots = done + tl.arange(0, BLOCK)
        places, column, present = _entries(token, slots, picks, set_ids, rows, start, columns, PICKS)
        if WRITES:
            tl.store(x_row + column * X_STRIDE, tl.load(values + places, mask=present, other=0.0), mask=present)
        else:
            logits = tl.load(x_row + column * X_STRIDE, mask=present, other=0.0)
            tl.store(values + places, logits.to(tl.float32), mask=slots < count)
        done += BLOCK


@triton.jit(do_not_specialize=["rows", "start", "columns"])
def set_stats_kernel(
    stats, values, in_set, temperatures, inverse, softcap, labels, mask, picks, spans, set_ids, rows, start, columns,
    PICKS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Each column of the block keeps its own running maximum, so the loop has no barrier."""
    token = _token(tl.program_id(0).to(tl.int64), labels, mask, spans, PICKS)
    row, label, live, _, count = token
    scale = tl.where(live, _inverse(temperatures, inverse, row), 1.0) * LOG2_E
    maxima = tl.full([BLOCK], LOWEST, tl.float32)
    totals = tl.zeros([BLOCK], tl.float32)
    targets = tl.zeros([BLOCK], tl.float32)
    done = tl.zeros([], tl.int64)
    while done < count:
        slots = done + tl.arange(0, BLOCK)
        places, column, present = _entries(token, slots, picks, set_ids, rows, start, columns, PICKS)
        kept = _in_set(in_set, slots, places, present, PICKS)
        is_label = column == label - start
        x = _capped(tl.load(values + places), softcap)
        targets += tl.where(kept & is_label, x, 0.0)
        x = tl.where(kept & ~is_label, x, NOTHING)
        larger = tl.maximum(maxima, x)
        totals *= tl.exp2(_at_least((maxima - larger) * scale, FLOOR))
        totals += tl.exp2(_at_least((x - larger) * scale, FLOOR))
        maxima = larger
        done += BLOCK
    maximum = tl.max(maxima, 0)
    _shifts, total = _shift_to(maximum, maxima, totals, scale)
    stride = rows.to(tl.int64)
    tl.store(stats + _index(SET_STATISTICS, "maximum") * stride + row, maximum)
    tl.store(stats + _index(SET_STATISTICS, "total") * stride + row, total)
    tl.store(stats + _index(SET_STATISTICS, "target") * stride + row, tl.sum(targets, 0))


@triton.jit(do_not_specialize=["rows", "start", "columns", "saved_stride", "set_saved_stride"])
def entry_grads_kernel(
    grads, values, ref_values, in_set, temperatures, inverse, softcap, ref_softcap, ref_share, policy_share,
    without_set, saved, saved_stride, grad_logprobs, logprobs_stride, grad_entropy, entropy_stride,
    grad_kl, kl_stride, grad_normalizer, normalizer_stride,
    set_saved, set_saved_stride, grad_set_logprobs, set_logprobs_stride, grad_set_kl, set_kl_stride, grad_picked,
    labels, mask, picks, spans, set_ids, rows, start, columns,
    TERM: tl.constexpr, OMITTED: tl.constexpr, PICKS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """To `_block_grad`, `values` is a row of logits, and the entries' places are its columns."""
    token = _token(tl.program_id(0).to(tl.int64), labels, mask, spans, PICKS)
    row, label, _, _, count = token
    reads_row = _is_live(label, without_set, row)
    inverse_t = _inverse(temperatures, inverse, row)
    done = tl.zeros([], tl.int64)
    while done < count:
        slots = done + tl.arange(0, BLOCK)
        places, column, present = _entries(token, slots, picks, set_ids, rows, start, columns, PICKS)
        label_place = tl.where(column == label - start, places, -1)
        grad = tl.zeros([BLOCK], tl.float32)
        if reads_row:
            of_row = _block_grad(
                values, ref_values, row, places, label_place, inverse_t, softcap, ref_softcap, saved, saved_stride,
                grad_logprobs, logprobs_stride, grad_entropy, entropy_stride, grad_kl, kl_stride,
                grad_normalizer, normalizer_stride, ref_share, policy_share,
                X_STRIDE=1, R_STRIDE=1, WIDTH=0, R_WIDTH=0, VALID=0, TERM=TERM, WHOLE=True,
            )  # fmt: skip
            grad = tl.where(slots >= OMITTED, of_row, 0.0)
        if set_saved is not None:
            of_set = _block_grad(
                values, None, row, places, label_place, inverse_t, softcap, None, set_saved, set_saved_stride,
                grad_set_logprobs, set_logprobs_stride, None, 0, grad_set_kl, set_kl_stride, None, 0, None, None,
                X_STRIDE=1, R_STRIDE=1, WIDTH=0, R_WIDTH=0, VALID=0, TERM="", WHOLE=True,
            )  # fmt: skip
            grad += tl.where(_in_set(in_set, slots, places, present, PICKS), of_set, 0.0)
        if grad_picked is not None:
            grad += tl.load(grad_picked + places, mask=slots < PICKS, other=0.0)
        tl.store(grads + places, grad, mask=present)
        done += BLOCK


@triton.jit(do_not_specialize=["rows", "start", "columns"])
def project_kernel(
    values, hidden, hidden_row_stride, hidden_stride, hidden_rows, weight, weight_row_stride, weight_stride,
    labels, mask, picks, spans, set_ids, rows, start, columns,
    HIDDEN: tl.constexpr, UNITS: tl.constexpr, PICKS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Run one program a token, which takes BLOCK entries and UNITS hidden units at a time."""
    token = _token(tl.program_id(0).to(tl.int64), labels, mask, spans, PICKS)
    row, _, _, _, count = token
    hidden += tl.load(hidden_rows + row) * hidden_row_stride
    done = tl.zeros([], tl.int64)
    while done < count:
        slots = done + tl.arange(0, BLOCK)
        places, column, present = _entries(token, slots, picks, set_ids, rows, start, columns, PICKS)
        products = tl.zeros([BLOCK, UNITS], tl.float32)
        for begin in range(0, HIDDEN, UNITS):
            units = (begin + tl.arange(0, UNITS)).to(tl.int64)[None, :]
            h = tl.load(hidden + units * hidden_stride, mask=units < HIDDEN, other=0.0)
            offsets = column[:, None] * weight_row_stride + units * weight_stride
            w = tl.load(weight + offsets, mask=present[:, None] & (units < HIDDEN), other=0.0)
            products += h.to(tl.float32) * w.to(tl.float32)
        tl.store(values + places, tl.where(present, tl.sum(products, 1), 0.0), mask=slots < count)
        done += BLOCK


@triton.jit(do_not_specialize=["rows", "start", "columns"])
def backpropagate_kernel(
    grad_hidden, grad_hidden_row_stride, grad_hidden_stride, grad_weight, grad_weight_row_stride, grad_weight_stride,
    grads, hidden, hidden_row_stride, hidden_stride, hidden_rows, weight, weight_row_stride, weight_stride,
    labels, mask, picks, spans, set_ids, rows, start, columns,
    HIDDEN: tl.constexpr, UNITS: tl.constexpr, PICKS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Run one program for each UNITS hidden units of a token. Tokens share the weight's rows, so add atomically."""
    PARTS: tl.constexpr = (HIDDEN + UNITS - 1) // UNITS
    token = _token((tl.program_id(0) // PARTS).to(tl.int64), labels, mask, spans, PICKS)
    row, _, _, _, count = token
    units = (tl.program_id(0) % PARTS * UNITS + tl.arange(0, UNITS)).to(tl.int64)
    hidden_row = tl.load(hidden_rows + row)
    h = tl.load(hidden + hidden_row * hidden_row_stride + units * hidden_stride, mask=units < HIDDEN, other=0.0)
    sums = tl.zeros([BLOCK, UNITS], tl.float32)
    done = tl.zeros([], tl.int64)
    while done < count:
        slots = done + tl.arange(0, BLOCK)
        places, column, present = _entries(token, slots, picks, set_ids, rows, start, columns, PICKS)
        grad = tl.load(grads + places, mask=present, other=0.0)[:, None]
        there = present[:, None] & (units < HIDDEN)[None, :]
        if grad_hidden is not None:
            sources = weight + column[:, None] * weight_row_stride + units[None, :] * weight_stride
            sums += grad * tl.load(sources, mask=there, other=0.0).to(tl.float32)
        if grad_weight is not None:
            targets = grad_weight + column[:, None] * grad_weight_row_stride + units[None, :] * grad_weight_stride
            tl.atomic_add(targets, grad * h.to(tl.float32)[None, :], mask=there, sem="relaxed")
        done += BLOCK
    if grad_hidden is not None:
        offsets = hidden_row * grad_hidden_row_stride + units * grad_hidden_stride
        tl.store(grad_hidden + offsets, tl.sum(sums, 0), mask=units < HIDDEN)


@triton.jit
def _wide(x):
    return tl.zeros([], tl.float64) + x


@triton.jit
def _tanh(u):
    """Work in float64. Triton has no portable tanh, so near 0 it is a series."""
    square = u * u
    series = u * (1 - square / 3 * (1 - 2 * square / 5 * (1 - 17 * square / 42)))
    return tl.where(tl.abs(u) < 0.01, series, 1 - 2 / (tl.exp(2 * u) + 1))


@triton.jit
def _log_add(a, b):
    larger = tl.where(a > b, a, b)
    return tl.where((a == NOTHING) & (b == NOTHING), a, larger + tl.log(1 + tl.exp(-tl.abs(a - b))))


@triton.jit
def _or_zero(log_total):
    return tl.where(log_total == NOTHING, 0.0, log_total)


@triton.jit
def _log_sum(x):
    shift = _or_zero(tl.max(x, 0))
    return shift + tl.log(tl.sum(tl.exp(x - shift), 0))


@triton.jit
def _buckets(token, slots, softcap, TOP: tl.constexpr):
    """Return the buckets' tempered logits, their slopes by the stored ones, the reference's logprobs, and the ids.

    The reference's ids come first, and then the label and all other tokens.
    """
    picked, picks, ref_logprobs, inverse, z_others = token
    ids = tl.load(picks + slots, mask=slots <= TOP, other=-1)
    x = tl.load(picked + slots, mask=ids >= 0, other=0.0).to(tl.float64)
    slope = tl.zeros_like(x) + inverse
    if softcap is not None:
        share = _tanh(x / _wide(softcap))
        x = _wide(softcap) * share
        slope *= 1 - share * share
    z = tl.where(ids >= 0, x * inverse, tl.where(slots == TOP + 1, z_others, NOTHING))
    ref = tl.load(ref_logprobs + slots, mask=(ids >= 0) & (slots < TOP), other=NOTHING)
    return z, slope, ref, ids


@triton.jit
def _bucket_term(logprob, ref_logprob, ref_share, policy_share, DIVERGENCE: tl.constexpr, REST: tl.constexpr):
    """Return a bucket's term of the divergence, and its slope by `logprob`. ops/buckets.py has the same formulas."""
    p = tl.exp(logprob)
    q = tl.exp(ref_logprob)
    if REST == "sampled":
        slope = _rescale(logprob - ref_logprob, p)
        value = slope + (q - p)
    elif DIVERGENCE == "full":
        value = _rescale(logprob - ref_logprob, p)
        slope = value + p
    elif DIVERGENCE == "forward":
        value = _rescale(ref_logprob - logprob, q)
        slope = -q
    else:
        tl.static_assert(DIVERGENCE == "jsd")
        both = _wide(ref_share) + _wide(policy_share)  # they come in fp32, and must sum to 1
        beta = _wide(ref_share) / both
        rest = _wide(policy_share) / both
        log_p = tl.where(logprob < BUCKET_FLOOR, BUCKET_FLOOR, logprob)
        log_q = tl.where(ref_logprob < BUCKET_FLOOR, BUCKET_FLOOR, ref_logprob)
        mixture = _log_add(log_q + tl.log(beta), log_p + tl.log(rest))
        slope = rest * p * (log_p - mixture)
        value = slope + beta * q * (log_q - mixture)
    return value, slope


@triton.jit(do_not_specialize=["saved_stride", "vocab_size"])
def buckets_kernel(
    logprobs_out, entropy_out, kl_out, normalizer_out,  # in the forward pass
    grad_picked_out, grad_entropy_out, grad_normalizer_out,  # in the backward pass, which repeats the forward pass
    grad_logprobs, logprobs_stride, grad_entropy, entropy_stride, grad_kl, kl_stride,
    grad_normalizer, normalizer_stride, picked, picks, ref_logprobs, saved, saved_stride,
    labels, mask, temperatures, inverse, softcap, ref_share, policy_share, vocab_size,
    DIVERGENCE: tl.constexpr, REST: tl.constexpr, PICKS: tl.constexpr, TOP: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Run one program a token, in float64."""
    row = tl.program_id(0).to(tl.int64)
    label = tl.load(labels + row).to(tl.int64)
    live = _is_live(label, mask, row)
    inverse_t = _wide(_inverse(temperatures, inverse, row))
    maximum = _saved(saved + row, saved_stride, "maximum")
    z_others = _wide(maximum) * inverse_t + _wide(_saved(saved + row, saved_stride, "log_total"))
    z_others = tl.where(maximum == LOWEST, NOTHING, z_others)
    others_entropy = _wide(_saved(saved + row, saved_stride, "entropy"))
    token = (picked + row * PICKS, picks + row * PICKS, ref_logprobs + row * TOP, inverse_t, z_others)

    tops = tl.full([BLOCK], NOTHING, tl.float64)
    ref_tops = tops
    tails = tops
    counts = tl.zeros([BLOCK], tl.int32)
    for begin in range(0, TOP + 2, BLOCK):
        slots = begin + tl.arange(0, BLOCK)
        z, slope, ref, ids = _buckets(token, slots, softcap, TOP)
        tops = _log_add(tops, tl.where(slots < TOP, z, NOTHING))
        tails = tl.where((slots == TOP) | (slots == TOP + 1), z, tails)
        ref_tops = _log_add(ref_tops, ref)
        counts += ((ids >= 0) & (slots < TOP)).to(tl.int32)
    top = _log_sum(tops)
    ref_top = _log_sum(ref_tops)
    tail = _log_sum(tails)
    normalizer = _log_add(top, tail)

    shift = normalizer
    ref_shift = _wide(0.0)
    if REST == "renormalize":
        shift = _or_zero(top)
        ref_shift = _or_zero(ref_top)
    tail_value = _wide(0.0)
    tail_slope = _wide(0.0)
    if REST == "tail":
        mass = 1 - tl.exp(ref_top)
        is_empty = (tl.sum(counts, 0) == vocab_size) | ((tail == NOTHING) & (mass < ROUNDING))
        ref_tail = tl.where(is_empty, NOTHING, tl.log(tl.where(mass > 0, mass, LOST_TAIL)))
        tail_value, tail_slope = _bucket_term(tail - normalizer, ref_tail, ref_share, policy_share, DIVERGENCE, REST)

    logprobs = tl.zeros([BLOCK], tl.float64)
    entropies = logprobs
    values = logprobs
    slopes = logprobs
    for begin in range(0, TOP + 2, BLOCK):
        slots = begin + tl.arange(0, BLOCK)
        z, slope, ref, ids = _buckets(token, slots, softcap, TOP)
        logprob = z - normalizer
        logprobs += tl.where(ids == label, logprob, 0.0)
        entropies += _rescale(tl.where(slots == TOP + 1, others_entropy, 0.0) - logprob, tl.exp(logprob))
        compared = tl.where(slots < TOP, z - shift, NOTHING)
        value, term_slope = _bucket_term(compared, ref - ref_shift, ref_share, policy_share, DIVERGENCE, REST)
        values += value
        slopes += term_slope
    entropy = tl.sum(entropies, 0)

    if grad_picked_out is None:
        tl.store(logprobs_out + row, tl.where(live, tl.sum(logprobs, 0), 0.0))
        tl.store(entropy_out + row, tl.where(live, entropy, 0.0))
        tl.store(kl_out + row, tl.where(live, tl.sum(values, 0) + tail_value, 0.0))
        tl.store(normalizer_out + row, tl.where(live, normalizer, 0.0))
    else:
        total_slope = tl.sum(slopes, 0) + tail_slope
        h = _wide(0.0)
        if grad_entropy is not None:
            h = _wide(tl.load(grad_entropy + row * entropy_stride))
        of_others = tl.zeros([BLOCK], tl.float64)
        for begin in range(0, PICKS + 1, BLOCK):
            slots = begin + tl.arange(0, BLOCK)
            z, slope, ref, ids = _buckets(token, slots, softcap, TOP)
            logprob = z - normalizer
            p = tl.exp(logprob)
            grad = h * _rescale(tl.where(slots == TOP + 1, others_entropy, 0.0) - logprob - entropy, p)
            if grad_logprobs is not None:
                grad += _wide(tl.load(grad_logprobs + row * logprobs_stride)) * tl.where(ids == label, 1 - p, -p)
            if grad_normalizer is not None:
                grad += _wide(tl.load(grad_normalizer + row * normalizer_stride)) * p
            if grad_kl is not None:
                compared = tl.where(slots < TOP, z - shift, NOTHING)
                value, term_slope = _bucket_term(compared, ref - ref_shift, ref_share, policy_share, DIVERGENCE, REST)
                own_slope = tl.where(slots < TOP, term_slope, tl.exp(z - _or_zero(tail)) * tail_slope)
                share = tl.exp(compared) if REST == "renormalize" else p
                grad += _wide(tl.load(grad_kl + row * kl_stride)) * (own_slope - share * total_slope)
            of_picks = tl.where(live, tl.where(ids >= 0, grad * slope, 0.0), 0.0)
            tl.store(grad_picked_out + row * PICKS + slots, of_picks, mask=slots < PICKS)
            of_others += tl.where(slots == TOP + 1, grad, 0.0)
        tl.store(grad_normalizer_out + row, tl.where(live, tl.sum(of_others, 0), 0.0))
        tl.store(grad_entropy_out + row, tl.where(live, h * tl.exp(z_others - normalizer), 0.0))
