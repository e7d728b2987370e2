"""Cut micro-batches where their shorter sequences would be padded at a greater cost than that of another pass."""

import math
from collections.abc import Sequence

from megatron_kl.rl.dispatch import Dispatch, MicroBatches


def _cut(microbatch: list[int], lengths: Sequence[int], *, pass_tokens: int) -> MicroBatches:
    """`microbatch` has its longest sequence first, as `dispatch` gives it."""
    parts: MicroBatches = []
    for place, index in enumerate(microbatch):
        left = len(microbatch) - place
        if not parts or (lengths[parts[-1][0]] - lengths[index]) * left > pass_tokens:
            parts.append([])
        parts[-1].append(index)
    return parts


def with_less_padding(plan: Dispatch, lengths: Sequence[int], *, pass_tokens: int, multiple: int) -> Dispatch:
    """Cut where that saves over `pass_tokens` tokens. Filler makes the ranks' counts one multiple of `multiple`."""
    (step,) = plan.steps
    shares = [[part for micro in share for part in _cut(micro, lengths, pass_tokens=pass_tokens)] for share in step]
    count = math.ceil(max(map(len, shares)) / multiple) * multiple
    return Dispatch([[share + [[] for _ in range(count - len(share))] for share in shares]])
