"""Convert between a register's bits, always held as uint64, and the number that they are in one of PTX's types."""

import numpy as np

FLOATS = ("f64", "f32", "f16", "bf16")


def width(kind):
    """Return the number of bits in a type."""
    if kind.endswith("x2"):
        return 2 * width(kind.removesuffix("x2"))
    return 1 if kind == "pred" else int(kind.lstrip("bfsu"))


def low_bits(bits, count):
    return bits & np.uint64(2**count - 1)


def split(bits, *, count, size):
    """Return `count` fields of `size` bits, the lowest first."""
    return [low_bits(bits >> np.uint64(index * size), size) for index in range(count)]


def join(fields, *, size):
    return sum(low_bits(field, size) << np.uint64(index * size) for index, field in enumerate(fields))


def decode(bits, kind):
    """Return float64 for f64, float32 for other floats, int64 for a signed integer, and uint64 for the rest."""
    if kind == "f64":
        return bits.view(np.float64)
    if kind == "f32":
        return bits.astype(np.uint32).view(np.float32)
    if kind == "bf16":
        return decode(bits << np.uint64(16), "f32")
    if kind == "f16":
        return bits.astype(np.uint16).view(np.float16).astype(np.float32)
    if kind.startswith("s"):
        return bits.astype(f"int{width(kind)}").astype(np.int64)
    return low_bits(bits, width(kind))


def encode(values, kind):
    """Return the bits of `values`. Floats are rounded to nearest, with ties to even, and integers wrap around."""
    if kind == "f64":
        return values.astype(np.float64).view(np.uint64)
    if kind == "f32":
        return values.astype(np.float32).view(np.uint32).astype(np.uint64)
    if kind == "bf16":
        bits = values.astype(np.float32).view(np.uint32)
        rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        return np.where(np.isnan(values), 0x7FFF, rounded).astype(np.uint64)
    if kind == "f16":
        return values.astype(np.float16).view(np.uint16).astype(np.uint64)
    return low_bits(values.astype(np.uint64), width(kind))
