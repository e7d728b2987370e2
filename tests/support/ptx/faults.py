"""These are the ways in which a simulated kernel can fail."""


class Fault(Exception):
    """The kernel is wrong, or the simulation can't tell that it is right."""


class OutOfBounds(Fault):
    """A thread touched a byte that is in no element of an argument, or past the shared memory."""


class Misaligned(Fault):
    """An address was no multiple of the size of its access."""


class Race(Fault):
    """Two threads touched one byte with no barrier between them, and the order matters."""


class Divergence(Fault):
    """Only some of the threads that a barrier or a shuffle waits for reached it."""


class FailedAssertion(Fault):
    """The kernel's own assertion failed."""


class Unsupported(Fault):
    """The PTX has an instruction, a modifier or an operand that the simulation doesn't know."""
