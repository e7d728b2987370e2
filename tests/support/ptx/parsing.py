"""Read the text of a kernel's PTX."""

import dataclasses
import functools
import re

from tests.support.ptx.faults import Unsupported

_TYPE = re.compile(r"pred|[bsu](8|16|32|64)|f64|(f16|bf16|f32)(x2)?")
_INSTRUCTION = re.compile(r"(?:@(?P<guard>!?%\w+)\s+)?(?P<opcode>[\w.:]+)\s*(?P<operands>.*)", re.DOTALL)
_OPERAND = re.compile(r"\{[^}]*\}|\([^)]*\)|[^,\s][^,]*")
_LABEL_OR_BRACE = re.compile(r"\s*(?:([$\w]+):(?!:)|[{}])")


@dataclasses.dataclass(frozen=True)
class Instruction:
    """`@%p1 ld.global.v2.b32 {%r1, %r2}, [%rd1]` has a guard, a name, two modifiers, one type and two operands."""

    text: str
    guard: str | None
    name: str
    modifiers: frozenset[str]
    types: tuple[str, ...]
    operands: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Kernel:
    parameters: list[str]
    symbols: list[str]  # the names of its shared memory and its strings
    instructions: list[Instruction]
    labels: dict[str, int]  # the index of the instruction that follows each


def parts(operand):
    """Return the registers of `{a, b}` or `a|b`, or the one that the operand is."""
    return re.split(r"\s*[,|]\s*", operand.strip("{} "))


def _instruction(statement):
    match = _INSTRUCTION.fullmatch(statement)
    if match is None:
        raise Unsupported(f"can't read `{statement}`")
    name, *suffixes = match["opcode"].split(".")
    return Instruction(
        text=" ".join(statement.split()),
        guard=match["guard"],
        name=name,
        modifiers=frozenset(suffix for suffix in suffixes if not _TYPE.fullmatch(suffix)),
        types=tuple(suffix for suffix in suffixes if _TYPE.fullmatch(suffix)),
        operands=tuple(operand.strip() for operand in _OPERAND.findall(match["operands"])),
    )


@functools.cache
def parse(ptx):
    code = re.sub(r"//.*", "", ptx).partition(".section")[0]  # the sections hold debugging information
    code = re.sub(r"^\s*\.(loc|file)\s.*", "", code, flags=re.MULTILINE)
    declarations, entry = code.split(".entry")
    signature, body = entry.split("{", maxsplit=1)
    instructions = []
    labels = {}
    for statement in body.split(";"):
        while prefix := _LABEL_OR_BRACE.match(statement):
            if prefix[1]:
                labels[prefix[1]] = len(instructions)
            statement = statement[prefix.end() :]
        statement = statement.strip()
        if statement and not statement.startswith((".reg", ".param", ".pragma")):
            instructions.append(_instruction(statement))
    return Kernel(
        parameters=re.findall(r"\w+_param_\d+", signature),
        symbols=re.findall(r"([$\w]+)\[\d*\]", declarations),
        instructions=instructions,
        labels=labels,
    )
