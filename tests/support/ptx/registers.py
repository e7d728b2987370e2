"""Hold the registers of all of a program's threads."""

import re

import numpy as np

from tests.support.ptx.faults import Unsupported

_REGISTER = re.compile(r"%(p|rs|r|rd|f|fd)\d+|tmp")
_UNDEFINED = 0x7FF7_7FF7_7FF7_7FF7  # NaN as a float of any size, and far out of bounds as an offset


class Registers:
    """Every value is uint64 [threads]. `given` has the special registers, the parameters and the symbols."""

    def __init__(self, threads, given):
        self._threads = threads
        self._values = {name: np.full(threads, value, np.uint64) for name, value in given.items()}

    def _first_value(self, operand):
        if _REGISTER.fullmatch(operand):
            return 1 if operand.startswith("%p") else _UNDEFINED
        if re.fullmatch(r"0f[0-9A-F]{8}|0d[0-9A-F]{16}", operand):
            return int(operand[2:], 16)
        if re.fullmatch(r"-?(0x[0-9a-fA-F]+|\d+)U?", operand):
            return int(operand.removesuffix("U"), 0) % 2**64
        raise Unsupported(f"the operand {operand} is unknown")

    def read(self, operand):
        if operand not in self._values:
            self._values[operand] = np.full(self._threads, self._first_value(operand), np.uint64)
        return self._values[operand]

    def holds(self, predicate):
        """Say for each thread whether `%p` or `!%p` is true."""
        return (self.read(predicate.removeprefix("!")) != 0) != predicate.startswith("!")

    def address(self, operand):
        """Return the value of `[base + offset]`, as int64."""
        terms = operand.strip("[]").split("+")
        return sum(self.read(term.strip()) for term in terms).astype(np.int64)

    def write(self, register, bits, *, active):
        if register != "_":
            self._values[register] = np.where(active, bits, self.read(register))
