"""Compile the gathered ids' kernels for real GPU targets, with no GPU, and fail on a register spill.

python tools/inspect_gathered_kernels.py [80 90 100]
"""

import argparse
import sys

from inspect_kernels import NoDevice, disassemble  # first, because it switches Triton's interpreter off

# isort: split
import torch
import triton

from megatron_kl.ops.kernels import triton_backend, triton_gathered
from megatron_kl.ops.kernels.contract import SAVED, SAVED_OF_REFERENCE, Upstream
from megatron_kl.ops.kernels.gathered_contract import Backward, Head
from megatron_kl.ops.request import Request

TOKENS = 4
VOCAB = 151936
HIDDEN = 4096
TOP = 64
PER_TOKEN = torch.ones(TOKENS)
SAVED_ROWS = torch.ones(len(SAVED + SAVED_OF_REFERENCE), TOKENS)
UPSTREAM = Upstream(logprobs=PER_TOKEN, entropy=PER_TOKEN, kl=PER_TOKEN, normalizer=PER_TOKEN)
PLAIN = Request(labels=PER_TOKEN.long(), vocab_size=VOCAB)
CAPPED = PLAIN._replace(mask=PER_TOKEN.bool(), temperatures=PER_TOKEN, softcap=30.0)


def arranged(request: Request, *, picks: int) -> Request:
    given = torch.zeros(TOKENS, picks, dtype=torch.long)
    return request._replace(gathered=triton_gathered.arrange(request, given=given).gathered)


def launch_keep_sets() -> None:
    """Take the sets alone, and beside the JSD, whose gradient has the most terms."""
    sets = {"keep_ids": torch.zeros(100, dtype=torch.int32), "keep_offsets": torch.zeros(TOKENS + 1).long()}
    logits = torch.empty(1, TOKENS, VOCAB, dtype=torch.bfloat16)
    backward = Backward(
        saved=SAVED_ROWS, upstream=UPSTREAM, set_saved=SAVED_ROWS, set_upstream=UPSTREAM, grad_picked=PER_TOKEN[:, None]
    )
    alone = arranged(PLAIN._replace(**sets, without_set=PER_TOKEN.bool()), picks=1)
    values = triton_gathered.read(alone, logits=logits)
    triton_gathered.write(alone, out=logits, values=values)
    triton_gathered.entry_grads(alone, values=values, ref_values=None, width=VOCAB, backward=backward)
    with_jsd = CAPPED._replace(gathered=alone.gathered, estimator="jsd", ref_softcap=30.0)
    triton_gathered.set_stats(with_jsd, values=values, width=VOCAB)
    triton_gathered.entry_grads(with_jsd, values=values, ref_values=values, width=VOCAB, backward=backward)

    hidden = torch.empty(TOKENS, HIDDEN, dtype=torch.bfloat16)
    head = Head(hidden=hidden, rows=alone.labels, weight=hidden)
    triton_gathered.project(alone, head=head)
    triton_gathered.backpropagate(alone, head=head, grads=values, grad_hidden=hidden, grad_weight=hidden.float())


def launch_top_k() -> None:
    """Take each divergence and each `rest` once."""
    logprobs = torch.zeros(TOKENS, TOP, dtype=torch.float64)
    gathered = arranged(PLAIN._replace(ref_top_logprobs=logprobs.float()), picks=TOP + 1).gathered
    picked = torch.zeros(TOKENS, TOP + 1)
    top = {"gathered": gathered, "ref_top_logprobs": logprobs}
    triton_gathered.bucket_scores(
        PLAIN._replace(**top, estimator="full", rest="truncate"), picked=picked, saved=SAVED_ROWS
    )
    renormalized = PLAIN._replace(estimator="forward", rest="renormalize")
    for request in (renormalized, CAPPED._replace(estimator="jsd"), PLAIN._replace(estimator="full", rest="sampled")):
        triton_gathered.bucket_grads(request._replace(**top), picked=picked, saved=SAVED_ROWS, upstream=UPSTREAM)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("capabilities", type=int, nargs="*", default=[80, 90, 100])
    args = parser.parse_args()
    print(f"Triton {triton.__version__}\n\n| Target | Kernel | Registers | Spills |\n|-|-|-|-|")
    failures = []

    def launch(kernel, *, programs, **arguments):
        compiled = kernel.warmup(grid=(programs,), enable_fp_fusion=True, **arguments)
        target = f"sm_{compiled.metadata.target.arch}"
        registers, stack, _ = disassemble(compiled)
        print(f"| {target} | {compiled.name} | {registers} | {stack} |")
        if stack:
            failures.append(f"{target}: {compiled.name} spills {stack} bytes")

    triton_backend._launch = launch
    for capability in args.capabilities:
        triton.runtime.driver.set_active(NoDevice(capability))
        launch_keep_sets()
        launch_top_k()
    sys.exit("\n".join(failures) or 0)


if __name__ == "__main__":
    main()
