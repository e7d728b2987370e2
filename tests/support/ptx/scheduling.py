"""Run a kernel's programs one after another, and decide which of a program's threads go next."""

import itertools
import struct

import numpy as np
import torch

from tests.support.ptx.faults import Divergence, Fault
from tests.support.ptx.memory import GlobalMemory, shared_memory
from tests.support.ptx.parsing import parse
from tests.support.ptx.program import Program, check_known, threads_that_meet

_MOST_STEPS = 1_000_000


def _whole_groups(threads, size):
    """Keep those of `threads` whose group of `size` is there in full."""
    return threads if size == 1 else threads.reshape(-1, size).all(axis=1).repeat(size)


def _next_threads(kernel, positions):
    """Return the earliest position at which some threads needn't wait for others, and those threads."""
    waiting = []
    position = positions.min()
    while position < len(kernel.instructions):
        instruction = kernel.instructions[position]
        ready = _whole_groups(positions == position, threads_that_meet(instruction, len(positions)))
        if ready.any():
            return position, ready
        waiting.append(f"{(positions == position).sum()} threads wait for ever at `{instruction.text}`")
        position = positions[positions > position].min(initial=len(kernel.instructions))
    raise Divergence(", and ".join(waiting))


def _step(kernel, program, positions):
    position, active = _next_threads(kernel, positions)
    instruction = kernel.instructions[position]
    positions[active] += 1
    if instruction.guard:
        active = active & program.registers.holds(instruction.guard)
        if (active != _whole_groups(active, threads_that_meet(instruction, len(positions)))).any():
            raise Divergence(f"only some threads take part in `{instruction.text}`")
    if instruction.name == "bra":
        positions[active] = kernel.labels[instruction.operands[0]]
    elif instruction.name == "ret":
        positions[active] = len(kernel.instructions)
    elif active.any():
        try:
            program.execute(instruction, active)
        except Fault as fault:
            raise type(fault)(f"{fault}, at `{instruction.text}`") from None


def _run(kernel, program, *, threads):
    positions = np.zeros(threads, np.int64)  # the index of each thread's next instruction
    for _ in range(_MOST_STEPS):
        if positions.min() == len(kernel.instructions):
            return
        _step(kernel, program, positions)
    raise Fault(f"a program hasn't ended after {_MOST_STEPS} instructions")


def _bits(name, value, global_memory):
    if isinstance(value, torch.Tensor):
        return global_memory.add(name, value)
    if isinstance(value, float):
        return int.from_bytes(struct.pack("<f", value), "little")
    return value % 2**64


def simulate(ptx, arguments, *, grid, threads, shared_bytes):
    """Run the kernel in `ptx`. `arguments` has a CPU tensor or a number for each of its parameters, in their order."""
    kernel = parse(ptx)
    for instruction in kernel.instructions:
        check_known(instruction)
    global_memory = GlobalMemory()
    values = [_bits(name, value, global_memory) for name, value in arguments.items()]
    given = {**dict.fromkeys(kernel.symbols, 0), **dict(zip(kernel.parameters, values, strict=True))}
    for index, place in enumerate(itertools.product(*map(range, grid))):
        program = Program(
            index,
            threads=threads,
            given={**given, **{f"%ctaid.{axis}": value for axis, value in zip("xyz", place, strict=False)}},
            global_memory=global_memory,
            shared_memory=shared_memory(shared_bytes),
        )
        with np.errstate(all="ignore"):
            _run(kernel, program, threads=threads)
