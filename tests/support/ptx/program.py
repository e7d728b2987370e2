"""Carry out one instruction for some of a program's threads."""

import itertools

import numpy as np

from tests.support.ptx import arithmetic
from tests.support.ptx.faults import FailedAssertion, Misaligned, Unsupported
from tests.support.ptx.formats import FLOATS, decode, encode, join, low_bits, split, width
from tests.support.ptx.parsing import parts
from tests.support.ptx.registers import Registers

WARP = 32
_SPACES = ("global", "shared", "shared::cta", "param", "param::entry", "param::func")
_ACCESS = (*_SPACES, "v2", "v4")
_MATRIX = ("sync", "aligned", "m8n8", "x1", "x2", "x4", "shared")
_ATOMIC = ("global", "gpu", "relaxed", "add", "or", "v2", "v4")
_ATOMIC_TYPES = {"f32": np.float32, "b32": np.uint32, "u32": np.uint32, "s32": np.int32}
_MODIFIERS = {
    **arithmetic.MODIFIERS,
    "mov": (),
    "cvta": ("global",),
    "ld": _ACCESS,
    "st": _ACCESS,
    "atom": _ATOMIC,
    "red": _ATOMIC,
    "ldmatrix": _MATRIX,
    "stmatrix": _MATRIX,
    "shfl": ("sync", "bfly", "idx"),
    "redux": ("sync", "add", "max", "min", "NaN"),
    "bar": ("sync", "warp"),
    "bra": ("uni",),
    "call": ("uni",),
    "ret": (),
    "trap": (),
}
_new_period = itertools.count(2).__next__  # the whole launch is period 1


def check_known(instruction):
    if instruction.name not in _MODIFIERS or not instruction.modifiers.issubset(_MODIFIERS[instruction.name]):
        raise Unsupported(f"the instruction `{instruction.text}` is unknown")
    if instruction.name == "cvt" and instruction.types[1] in FLOATS and instruction.types[0][0] in "su":
        raise Unsupported(f"the rounding of `{instruction.text}` is unknown")


def threads_that_meet(instruction, threads):
    """Return the size of the groups of threads that have to reach `instruction` together."""
    if instruction.name == "bar" and "warp" not in instruction.modifiers:
        return threads
    return WARP if "sync" in instruction.modifiers else 1


def _space(instruction):
    spaces = [modifier.partition("::")[0] for modifier in instruction.modifiers.intersection(_SPACES)]
    if len(spaces) != 1:
        raise Unsupported("an access has to name its memory space")
    return spaces[0]


class Program:
    """A Program is one block of threads, with its registers and its shared memory. `active` is bool [threads]."""

    def __init__(self, index, *, threads, given, global_memory, shared_memory):
        self._thread = np.arange(threads)
        self.registers = Registers(threads, {**given, "%tid.x": self._thread, "%laneid": self._thread % WARP})
        self._global_memory = global_memory
        self._shared_memory = shared_memory
        # These two have a row for each level of races.py.
        self._actors = np.stack([np.full(threads, index), self._thread // WARP, self._thread])
        self._periods = np.ones_like(self._actors)
        self._periods[1:] = _new_period()

    def execute(self, instruction, active):
        """Branches are left to the caller."""
        if instruction.name in arithmetic.MODIFIERS:
            sources = [self.registers.read(operand) for operand in instruction.operands[1:]]
            results = arithmetic.compute(instruction, sources)
        else:
            results = getattr(self, f"_{instruction.name}")(instruction, active)
        if results is not None:
            for register, bits in zip(parts(instruction.operands[0]), results, strict=True):
                self.registers.write(register, bits, active=active)

    def _mov(self, instruction, active):
        """A move may also pack several registers into one, or unpack one into several."""
        targets, sources = map(parts, instruction.operands)
        size = width(instruction.types[0])
        bits = join([self.registers.read(source) for source in sources], size=size // len(sources))
        return split(bits, count=len(targets), size=size // len(targets))

    _cvta = _mov  # a generic address is the same number as a global one

    def _locate(self, instruction, operand, active):
        addresses = self.registers.address(operand)[active]
        if _space(instruction) == "shared":
            return self._shared_memory, addresses.astype(np.int32)
        return self._global_memory.locate(addresses)

    def _who(self, active):
        return {"actors": self._actors[:, active, None], "periods": self._periods[:, active, None]}

    def _ld(self, instruction, active):
        targets, source = instruction.operands
        (kind,) = instruction.types
        count = len(parts(targets))
        size = width(kind) // 8
        if _space(instruction) == "param":
            loaded = [low_bits(self.registers.read(source.strip("[]")), width(kind))]
        else:
            allocation, offsets = self._locate(instruction, source, active)
            data = allocation.load(offsets, size=count * size, **self._who(active))
            loaded = np.zeros((count, len(active)), np.uint64)
            loaded[:, active] = data.view(f"u{size}").T
        return [decode(bits, kind).astype(np.uint64) if kind.startswith("s") else bits for bits in loaded]

    def _st(self, instruction, active):
        target, sources = instruction.operands
        if _space(instruction) == "param":
            return  # it is an argument of a call, and every call raises
        values = np.stack([self.registers.read(source)[active] for source in parts(sources)], axis=1)
        data = values.astype(f"uint{width(instruction.types[0])}").view(np.uint8)
        allocation, offsets = self._locate(instruction, target, active)
        allocation.store(offsets, data, **self._who(active))

    def _atom(self, instruction, active):
        target, sources = instruction.operands[-2:]
        (kind,) = instruction.types
        if kind not in _ATOMIC_TYPES:
            raise Unsupported(f"an atomic operation on {kind} is unknown")
        bits = np.stack([self.registers.read(source)[active] for source in parts(sources)], axis=1)
        values = bits.astype(np.uint32).view(_ATOMIC_TYPES[kind])
        combine = np.add if "add" in instruction.modifiers else np.bitwise_or
        allocation, offsets = self._locate(instruction, target, active)
        found = np.zeros((len(parts(sources)), len(active)), np.uint64)
        found[:, active] = allocation.update(offsets, values, combine=combine, **self._who(active)).view(np.uint32).T
        return found

    def _red(self, instruction, active):
        """This is `atom` without a result."""
        self._atom(instruction, active)

    def _matrix_offsets(self, operand, matrix, active):
        """Return where each thread's word of a matrix is. Eight lanes give the rows, and four share each."""
        lane = self._thread % WARP
        rows = self.registers.address(operand).astype(np.int32)[self._thread - lane + 8 * matrix + lane // 4]
        if (rows[active] % 16).any():
            raise Misaligned("a row of a matrix is at no multiple of 16 bytes")
        return (rows + 4 * (lane % 4))[active]

    def _ldmatrix(self, instruction, active):
        targets, source = instruction.operands
        loaded = np.zeros((len(parts(targets)), len(active)), np.uint64)
        for matrix, words in enumerate(loaded):
            data = self._shared_memory.load(self._matrix_offsets(source, matrix, active), size=4, **self._who(active))
            words[active] = data.view(np.uint32)[:, 0]
        return loaded

    def _stmatrix(self, instruction, active):
        target, sources = instruction.operands
        for matrix, source in enumerate(parts(sources)):
            data = self.registers.read(source)[active, None].astype(np.uint32).view(np.uint8)
            self._shared_memory.store(self._matrix_offsets(target, matrix, active), data, **self._who(active))

    def _require(self, operand, value, active):
        if (decode(self.registers.read(operand), "s32")[active] != value).any():
            raise Unsupported(f"the operand {operand} has to be {value}")

    def _shfl(self, instruction, active):
        _, source, selector, last_lane, members = instruction.operands
        self._require(last_lane, WARP - 1, active)
        self._require(members, -1, active)
        lane = self._thread % WARP
        selected = low_bits(self.registers.read(selector), 5).astype(np.int64)
        other_lane = lane ^ selected if "bfly" in instruction.modifiers else selected
        return [self.registers.read(source)[self._thread - lane + other_lane]]

    def _redux(self, instruction, active):
        _, source, members = instruction.operands
        self._require(members, -1, active)
        (kind,) = instruction.types
        (name,) = instruction.modifiers - {"sync", "NaN"}
        combine = np.add if name == "add" else arithmetic.extreme(name, instruction.modifiers)
        warps = decode(self.registers.read(source), kind).reshape(-1, WARP)
        return [encode(combine.reduce(warps, axis=1).repeat(WARP), kind)]

    def _bar(self, instruction, active):
        if len(instruction.operands) != 1:
            raise Unsupported("a barrier for a given number of threads is unknown")
        if "warp" in instruction.modifiers:
            self._require(instruction.operands[0], -1, active)
            self._periods[2, active] = _new_period()
        else:
            self._periods[1:] = _new_period()

    def _call(self, instruction, active):
        if instruction.operands[0] != "__assertfail":
            raise Unsupported("only an assertion may call a function")
        self._trap(instruction, active)

    def _trap(self, instruction, active):
        raise FailedAssertion(f"thread {active.argmax()} failed an assertion")
