"""Compute the instructions whose result depends only on the thread's own registers."""

import functools
import operator

import numpy as np

from tests.support.ptx.formats import FLOATS, decode, encode, join, split, width

_ORDERS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}

# The modifiers that each instruction may have.
MODIFIERS = {
    **dict.fromkeys(["and", "or", "xor", "not", "shl", "shr", "bfe", "rem", "selp", "prmt"], ()),
    **dict.fromkeys(["add", "sub", "fma", "neg", "abs"], ("rn", "ftz")),
    **dict.fromkeys(["mul", "mad"], ("rn", "ftz", "lo", "hi", "wide")),
    **dict.fromkeys(["div", "rcp", "ex2", "lg2"], ("rn", "ftz", "approx", "full")),
    **dict.fromkeys(["max", "min"], ("NaN",)),
    "cvt": ("rn",),
    "setp": (*_ORDERS, *(f"{order}u" for order in _ORDERS), "nan", "num"),
}


def _remainder(a, b):
    """C's remainder has the sign of `a`, and NumPy's `%` has that of `b`."""
    return np.fmod(a, b)


def _divide(a, b):
    return a / b if a.dtype.kind == "f" else (a - _remainder(a, b)) // b


_FORMULAS = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "mad": lambda a, b, c: a * b + c,
    "fma": lambda a, b, c: (a.astype(np.longdouble) * b + c).astype(c.dtype),
    "div": _divide,
    "rem": _remainder,
    "rcp": np.reciprocal,
    "neg": operator.neg,
    "abs": np.abs,
    "ex2": np.exp2,
    "lg2": np.log2,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
}


def extreme(name, modifiers):
    """Return the NumPy function for `max` or `min`, which pass over a NaN unless they are told to keep it."""
    if "NaN" in modifiers:
        return np.maximum if name == "max" else np.minimum
    return np.fmax if name == "max" else np.fmin


def _flushed(values):
    return np.where(np.abs(values) < np.finfo(values.dtype).tiny, values * 0, values)


def _compare(test, a, b):
    unordered = (a != a) | (b != b)
    if test in ("nan", "num"):
        return unordered if test == "nan" else ~unordered
    return np.where(unordered, test.endswith("u"), _ORDERS[test.removesuffix("u")](a, b))


def _shift(name, kind, bits, count):
    """NumPy, like PTX, shifts every bit out when the count is too large."""
    values = decode(bits, kind)
    count = decode(count, "u32").astype(values.dtype)
    return encode(values << count if name == "shl" else values >> count, kind)


def _bit_field(kind, bits, start, length):
    values = decode(bits, kind)
    start = decode(start, "u8").astype(values.dtype)
    unused = 64 - decode(length, "u8").astype(values.dtype)
    return encode(values >> start << unused >> unused, kind)


def _permute_bytes(low, high, selectors):
    source = join([low, high], size=32)
    chosen = []
    for selector in split(selectors, count=4, size=4):
        byte = source >> 8 * (selector & 7) & 0xFF
        chosen.append(np.where(selector & 8, (byte >> 7) * 0xFF, byte))  # the fourth bit asks for the byte's sign
    return join(chosen, size=8)


def _multiply_long(modifiers, kind, a, b, addend=None):
    """`wide` gives the whole product, which has twice the bits, and `hi` gives its upper half."""
    if "wide" in modifiers:
        product = decode(a, kind) * decode(b, kind)
        kind = f"{kind[0]}{2 * width(kind)}"
    else:
        exact = decode(a, kind).astype(object) * decode(b, kind).astype(object)
        product = (exact >> width(kind)).astype(decode(a, kind).dtype)
    return encode(product if addend is None else product + decode(addend, kind), kind)


def _convert(target, source, operands):
    if target.endswith("x2"):
        halves = [encode(decode(bits, source), target.removesuffix("x2")) for bits in reversed(operands)]
        return join(halves, size=width(target) // 2)
    (bits,) = operands
    converted = encode(decode(bits, source), target)
    return decode(converted, target).astype(np.uint64) if target.startswith("s") else converted


def _one_result(name, modifiers, types, operands):
    kind = types[0]
    if name == "selp":
        return np.where(operands[2], operands[0], operands[1])
    if name in ("shl", "shr"):
        return _shift(name, kind, *operands)
    if name == "bfe":
        return _bit_field(kind, *operands)
    if name == "prmt":
        return _permute_bytes(*operands)
    if modifiers & {"wide", "hi"}:
        return _multiply_long(modifiers, kind, *operands)
    # With two types, as in sub.f32.bf16, the last operand has the result's type and the others have the second.
    values = [*(decode(bits, types[-1]) for bits in operands[:-1]), decode(operands[-1], kind)]
    if name == "setp":
        (test,) = modifiers
        return encode(_compare(test, *values), "pred")
    if name in ("max", "min"):
        return encode(functools.reduce(extreme(name, modifiers), values), kind)
    if "ftz" in modifiers and kind in FLOATS:
        return encode(_flushed(_FORMULAS[name](*map(_flushed, values))), kind)
    return encode(_FORMULAS[name](*values), kind)


def compute(instruction, operands):
    """Return the bits for each of the instruction's destinations, from the bits of its sources."""
    name, modifiers, types = instruction.name, instruction.modifiers, instruction.types
    if name == "cvt":
        return [_convert(*types, operands)]
    if not types[0].endswith("x2"):
        return [_one_result(name, modifiers, types, operands)]
    kind = types[0].removesuffix("x2")
    halves = zip(*(split(bits, count=2, size=width(kind)) for bits in operands), strict=True)
    results = [_one_result(name, modifiers, (kind,), half) for half in halves]
    return results if name == "setp" else [join(results, size=width(kind))]
