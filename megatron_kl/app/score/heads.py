"""Compare two heads on the same tokens, a chunk of rows at a time, with one GEMM for each model."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_kl.app.options import ScoreOptions
from megatron_kl.distributed import groups
from megatron_kl.mcore.head.operands import HeadInput
from megatron_kl.ops.gemm import matmul_into
from megatron_kl.ops.score import score_logits

_CPU_ROWS = 256
_GPU_ROWS = 1024
_NARROW = 32768  # a smaller vocabulary gets more rows, or each call's fixed cost would be most of its time

# One sequence's fields in `score`'s output, each with a value for every response token.
Scored = dict[str, list[Any]]


class Tokens(NamedTuple):
    """These are the T tokens to score. An empty keep set stands for the whole vocabulary."""

    places: Tensor  # [T, 2]: a token's indices in the first two dimensions of what reached the heads
    labels: Tensor  # [T]
    keep_ids: Tensor | None = None
    keep_offsets: Tensor | None = None  # [T + 1]

    def keep_sets(self, span: slice) -> dict[str, Tensor]:
        if self.keep_ids is None or self.keep_offsets is None:
            return {}
        offsets = self.keep_offsets[span.start : span.stop + 1]
        return {"keep_ids": self.keep_ids[offsets[0] : offsets[-1]], "keep_offsets": offsets - offsets[0]}


@torch.no_grad()
def chunks_of_logits(head: HeadInput, places: Tensor, *, rows: int) -> Iterator[Tensor]:
    """Yield the fp32 logits [rows, V/tp] at `places`. Each chunk may overwrite the one before."""
    if isinstance(head, Tensor):
        yield from (head[part.unbind(1)].float() for part in places.split(rows))
        return
    buffer = head.weight.new_empty(min(rows, len(places)), len(head.weight), dtype=torch.float32)
    for part in places.split(rows):
        logits = matmul_into(buffer[: len(part)], head.hidden[part.unbind(1)].to(head.weight.dtype), head.weight.T)
        if head.softcap is not None:
            logits.div_(head.softcap).tanh_().mul_(head.softcap)
        yield logits if head.scale == 1 else logits.mul_(head.scale)


def _empty_columns(labels: Tensor, *, top_k: int | None) -> dict[str, Tensor]:
    numbers = ["policy_logprobs", "ref_logprobs", "entropy", "kl"]
    columns = {name: torch.empty_like(labels, dtype=torch.float32) for name in numbers}
    columns |= {name: torch.empty_like(labels) for name in ("policy_argmax", "ref_argmax")}
    if top_k is not None:
        columns["ref_top_ids"] = labels.new_empty(len(labels), top_k)
        columns["ref_top_logprobs"] = labels.new_empty(len(labels), top_k, dtype=torch.float32)
        columns["ref_top_kl"] = torch.empty_like(labels, dtype=torch.float32)
    return columns


def compare_heads(
    policy: HeadInput,
    reference: HeadInput,
    tokens: Tokens,
    options: ScoreOptions,
    *,
    vocab_size: int,
    tp_group: groups.Group,
) -> dict[str, Tensor]:
    """Return the fields that `score` adds, as [T] or [T, K]. This is a collective over `tp_group`."""
    columns = _empty_columns(tokens.labels, top_k=options.ref_top_k)
    rows = (_CPU_ROWS if tokens.labels.is_cpu else _GPU_ROWS) * min(max(_NARROW // vocab_size, 1), 16)
    policy_chunks = chunks_of_logits(policy, tokens.places, rows=rows)
    ref_chunks = chunks_of_logits(reference, tokens.places, rows=rows)
    common: dict[str, Any] = {"temperature": options.temperature, "vocab_size": vocab_size, "tp_group": tp_group}
    divergence: dict[str, Any] = {"estimator": options.kl_estimator, "jsd_beta": options.kl_jsd_beta, **common}
    for begin in range(0, len(tokens.labels), rows):
        span = slice(begin, begin + rows)
        labels = tokens.labels[span]
        keep_sets: dict[str, Any] = tokens.keep_sets(span)
        logits = next(policy_chunks)
        ref_logits = next(ref_chunks)
        q = score_logits(ref_logits, labels, top_k=options.ref_top_k or 1, **keep_sets, **common)
        p = score_logits(logits, labels, ref_logits=ref_logits, entropy=True, top_k=1, **keep_sets, **divergence)
        assert p.top_ids is not None and q.top_ids is not None
        found = {
            "policy_logprobs": p.logprobs,
            "ref_logprobs": q.logprobs,
            "entropy": p.entropy,
            "kl": p.kl,
            "policy_argmax": p.top_ids[:, 0],
            "ref_argmax": q.top_ids[:, 0],
        }
        if options.ref_top_k is not None:
            top: dict[str, Any] = {"ref_top_ids": q.top_ids, "ref_top_logprobs": q.top_logprobs}
            found |= {**top, "ref_top_kl": score_logits(logits, labels, rest=options.kl_rest, **top, **divergence).kl}
        for name, values in found.items():
            assert values is not None
            columns[name][span] = values
    return columns
