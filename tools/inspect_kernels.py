"""Compile the kernels for real GPU targets, with no GPU, and check the machine code.

    python tools/inspect_kernels.py [80 90 100]

The launches are the package's own, on CPU tensors, so Triton specialises the very arguments that it would get.
It fails on a register spill, a narrow access to the logits, a mask on a usual block, a barrier in the forward loop, or
a lost assertion.
"""

import argparse
import collections
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

os.environ.pop("TRITON_INTERPRET", None)

import torch
import triton
from triton.backends.compiler import GPUTarget

from megatron_kl.ops.divergences import is_dense
from megatron_kl.ops.kernels import triton_backend
from megatron_kl.ops.kernels.contract import Upstream
from megatron_kl.ops.request import Request

# Name, dtype, shard width, true vocabulary, estimator. The kernels have none for a top-k reference.
CASES = [
    ("V=131072", torch.bfloat16, 131072, 131072, "k3"),
    ("V=151669 in 151936", torch.bfloat16, 151936, 151669, "k3"),
    ("tp=8 shard, 18992", torch.bfloat16, 18992, 18725, "k3+"),
    ("tp=16 shard, 9496", torch.float16, 9496, 9496, "low_var_kl"),
    ("V=151669 in 151936, fp32", torch.float32, 151936, 151669, "k1"),
    ("V=151669 in 151936, exact", torch.bfloat16, 151936, 151669, "full"),
    ("V=151669 in 151936, forward KL", torch.bfloat16, 151936, 151669, "forward"),
    ("V=151669 in 151936, JSD", torch.bfloat16, 151936, 151669, "jsd"),
    ("V=151669 in 151936, top-k reference", torch.bfloat16, 151936, 151669, None),
    ("tp=8 shard, top-k reference", torch.bfloat16, 18992, 18725, None),
]
TOOLS = Path(triton.__file__).parent / "backends" / "nvidia" / "bin"


class NoDevice:
    """Just enough of a driver for Triton to compile."""

    def __init__(self, capability: int) -> None:
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = lambda: capability  # compiled kernels are cached by device
        self.get_current_stream = lambda device: 0


def compile_case(dtype: torch.dtype, width: int, vocab: int, estimator: str | None, *, softcap: float | None) -> list:
    compiled = []

    def launch(kernel, *, programs, **arguments):
        compiled.append(kernel.warmup(grid=(programs,), enable_fp_fusion=True, **arguments))

    triton_backend._launch = launch
    logits = torch.empty(1, 4, width, dtype=dtype)
    per_token = torch.ones(4)
    ref_logits = logits if is_dense(estimator) else None
    ref_logprobs = None if is_dense(estimator) or estimator is None else per_token
    request = Request(
        labels=per_token.long(),
        vocab_size=vocab,
        mask=per_token.bool(),
        temperature=0.7,
        softcap=softcap,
        ref_softcap=softcap if is_dense(estimator) else None,
        ref_logprobs=ref_logprobs,
        old_logprobs=ref_logprobs,
        estimator=estimator,
        entropy=True,
        omitted=None if estimator else torch.zeros(4, 66, dtype=torch.int32),
    )
    stats = triton_backend.shard_stats(request, logits=logits, ref_logits=ref_logits)
    saved = triton_backend.merge(request, stats=stats.expand(8, -1, -1)).saved
    if request.term() == "mixture":
        triton_backend.shard_mixture(request, logits=logits, ref_logits=ref_logits, saved=saved)
    upstream = Upstream(
        logprobs=per_token, entropy=per_token, kl=per_token, normalizer=None if estimator else per_token
    )
    triton_backend.shard_grad(request, out=logits, logits=logits, ref_logits=ref_logits, saved=saved, upstream=upstream)
    return compiled


def disassemble(kernel) -> tuple[int, int, list[str]]:
    """Registers, stack bytes, and the lines of SASS."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([TOOLS / "cuobjdump", "-res-usage", file.name], text=True)
        sass = subprocess.check_output([TOOLS / "nvdisasm", "-c", file.name], text=True, stderr=subprocess.PIPE)
    registers, stack = (int(re.search(rf"{name}:(\d+)", usage)[1]) for name in ("REG", "STACK"))
    return registers, stack, [line for line in sass.splitlines() if re.match(r"\s*(/\*[0-9a-f]+\*/|\.L_\w+:)", line)]


def main_loop(lines: list[str]) -> list[str]:
    """The longest run from a label to a branch back to it. A short row has none."""
    labels = {line.strip(" :"): index for index, line in enumerate(lines) if line.strip().endswith(":")}
    jumps = [(labels[m[1]], end) for end, line in enumerate(lines) if (m := re.search(r"BRA.*\((\.L_\w+)\)", line))]
    loops = [lines[begin : end + 1] for begin, end in jumps if begin < end]
    return max((loop for loop in loops if any("LDG" in line for line in loop)), key=len, default=lines)


def usual_path(lines: list[str]) -> list[str]:
    """Return the shortest way through a kernel with no loop that reads logits: that of a block with no masks."""
    arrivals = collections.defaultdict(list)  # the ways that jump to each label, and under None those that exit
    ways = [[]]
    for line in lines:
        if line.strip().endswith(":"):
            ways += arrivals[line.strip(" :")]
            ways = [min(alike, key=len) for alike in (_reading(ways), ways) if alike]
            continue
        ways = [[*way, line] for way in ways]
        if jump := re.search(r"(@\S+ +)?(?:EXIT|BRA\S* +(!?U?P\w+, *)?.*\((\.L_\w+)\))", line):
            guard, condition, label = jump.groups()
            arrivals[label] += ways
            ways = ways if guard or condition else []
    return min(_reading(arrivals[None]), key=len, default=lines)


def _reading(ways: list[list[str]]) -> list[list[str]]:
    return [way for way in ways if any(re.search(r"LDG\.\S*128", line) for line in way)]


def inspect(name: str, kernel, dtype: torch.dtype, inputs: int) -> tuple[str, list[str]]:
    registers, stack, lines = disassemble(kernel)
    faults = [f"spills {stack} bytes"] if stack else []
    if name == "merge":
        if "__assertfail" not in kernel.asm["ptx"]:
            faults.append("has no assertion")
        return f"{registers} | {stack} | | ", faults
    body = main_loop(lines) if name != "grad" else usual_path(lines)
    wide = {kind: sum(bool(re.search(rf"{kind}\.\S*128", line)) for line in body) for kind in ("LDG", "STG")}
    needed = triton_backend.STATS_TILING.thread_bytes // 16 // inputs
    # The forward kernel fetches each input's logit of the label on its own.
    allowed = inputs if name == "stats" else 0
    narrow = sum(bool(re.search(r"(LDG|STG)\.\S*16\b", line)) for line in lines) > allowed
    if narrow or wide["LDG"] < needed * inputs or (name == "grad" and wide["STG"] < needed):
        faults.append("accesses the logits in less than 128 bits")
    if body is not lines and any("BAR." in line for line in body):
        faults.append("has a barrier in its loop")
    if body is not lines and any(re.search(r"@\S+ +(LDG|STG)\.\S*128", line) for line in body):
        faults.append("masks a block that is not a row's last")
    count = sum("/*" in line and "NOP" not in line for line in body)
    per_logit = count * inputs / max(wide["LDG"] * 16 // dtype.itemsize, 1)
    scope = "in the whole kernel" if body is lines else "in a usual block" if name == "grad" else "in its loop"
    return f"{registers} | {stack} | {'FAULT' if faults else '128-bit'} | {per_logit:.1f} {scope}", faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("capabilities", type=int, nargs="*", default=[80, 90, 100])
    parser.add_argument("--softcap", type=float, help="compile the kernels with this soft cap")
    args = parser.parse_args()
    print(f"Triton {triton.__version__}\n")
    print("| Target | Case | Kernel | Registers | Spills | Accesses | Instructions per logit |\n|-|-|-|-|-|-|-|")
    failures = []
    for capability in args.capabilities:
        triton.runtime.driver.set_active(NoDevice(capability))
        for case, dtype, width, vocab, estimator in CASES:
            kernels = compile_case(dtype, width, vocab, estimator, softcap=args.softcap)
            for kernel in kernels:
                name = kernel.name.removesuffix("_kernel")
                row, faults = inspect(name, kernel, dtype, 2 if is_dense(estimator) else 1)
                print(f"| sm_{capability} | {case} | {name} | {row} |")
                failures += [f"sm_{capability}, {case}: the {name} kernel {fault}" for fault in faults]
    sys.exit("\n".join(failures) or 0)


if __name__ == "__main__":
    main()
