"""Sample one batch of responses from a Megatron model, token by token, in any parallel layout."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from megatron_kl.app.train import signals
from megatron_kl.app.train.decoding import Decoder
from megatron_kl.data.token_sets import KeepSets
from megatron_kl.distributed import groups
from megatron_kl.mcore.model.chunks import Chunks


class Response(NamedTuple):
    tokens: list[int]
    logprobs: list[float]  # over the keep sets, if there are any
    keep_sets: KeepSets | None
    truncated: bool  # the length limit ended it


def keep_mask(logits: Tensor, *, top_k: int | None, top_p: float) -> Tensor:
    """Keep the best `top_k` of `logits` [b, V], and of those the fewest whose share of them reaches `top_p`.

    Ties go to the lower id.
    """
    best = logits.topk(min(top_k or logits.shape[-1], logits.shape[-1])).values
    count = torch.full((len(logits), 1), best.shape[-1], device=logits.device)
    if top_p < 1:
        count = 1 + (best.softmax(-1).cumsum(-1)[:, :-1] < top_p).sum(-1, keepdim=True)
    least = best.gather(-1, count - 1)
    above = logits > least
    tied = logits == least
    return above | (tied & (tied.cumsum(-1) <= count - above.sum(-1, keepdim=True)))


def draw(logits: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """Return tokens [b] and their logprobs, by inverting softmax(logits)'s distribution function at `uniforms` [b].

    That function runs in the order of the ids, so rounding that swaps two tokens' ranks doesn't change the draw.
    """
    logprobs = logits.double().log_softmax(-1)
    cumulative = logprobs.exp().cumsum(-1)
    tokens = torch.searchsorted(cumulative, uniforms[:, None] * cumulative[:, -1:], right=True)
    tokens = tokens.clamp(max=logits.shape[-1] - 1)
    # A GPU's parallel cumsum may rise by a rounding error at a token that was cut.
    tokens = torch.where(logprobs.gather(-1, tokens).isneginf(), logprobs.argmax(-1, keepdim=True), tokens)
    return tokens[:, 0], logprobs.gather(-1, tokens)[:, 0]


def _listed(keep: Tensor) -> list[np.ndarray]:
    """Return each row's ids, from a mask [b, V]."""
    ids = keep.nonzero()[:, 1].int().cpu().numpy()
    return np.split(ids, keep.sum(1).cumsum(0)[:-1].tolist())


def sample(
    chunks: Chunks,
    prompts: Sequence[Sequence[int]],
    uniforms: Tensor,
    *,
    temperature: float,
    vocab_size: int,
    has_ended: Sequence[Callable[[int], bool]],
    top_k: int | None = None,
    top_p: float = 1.0,
) -> list[Response]:
    """Continue each prompt. With `top_k` or `top_p`, a response also has the sets that its tokens were drawn from.

    `has_ended` has a function for each prompt, which gets the response's tokens one at a time.
    `uniforms` [b, most new tokens] is all the randomness, so the layout doesn't change the samples. Every rank of
    the job calls this together, each data- and context-parallel rank with at least one prompt of its own.
    """
    (rows, most) = uniforms.shape
    uniforms = uniforms.to(chunks.device, torch.float64)
    truncates = top_k is not None or top_p < 1
    tokens: list[list[int]] = [[] for _ in prompts]
    logprobs: list[list[float]] = [[] for _ in prompts]
    kept: list[list[np.ndarray]] = [[] for _ in prompts]  # on the last stage
    going = list(range(rows))
    drawn = uniforms.new_zeros(2, rows)  # each row's token, and its logprob
    decoder = Decoder(chunks, prompts, most)

    with decoder.attached():
        for index in range(most):
            logits = decoder.next_logits(drawn[0].long()) if index else decoder.first_logits()
            if logits is not None:
                logits = logits[:, :vocab_size].double() / temperature
                if truncates:
                    keep = keep_mask(logits, top_k=top_k, top_p=top_p)
                    logits = logits.masked_fill(~keep, -torch.inf)
                    for row, ids in zip(going, _listed(keep[going]), strict=False):
                        kept[row].append(ids)
                drawn[0], drawn[1] = draw(logits, uniforms[:, index])
            if groups.size(chunks.pp) > 1:
                dist.broadcast(drawn, group=chunks.pp, group_src=groups.size(chunks.pp) - 1)
            (new_tokens, new_logprobs) = drawn.tolist()
            for row in going:
                tokens[row].append(int(new_tokens[row]))
                logprobs[row].append(new_logprobs[row])
            going = [row for row in going if not has_ended[row](tokens[row][-1])]
            # Expert parallelism crosses data-parallel ranks, so all of them stop together.
            counts = torch.stack([drawn.new_full((), count) for count in (len(going), signals.requested())])
            (all_going, must_stop) = groups.all_reduce(counts, chunks.world).tolist()
            if must_stop:
                raise InterruptedError("the run was asked to stop")
            if not all_going:
                break

    sets = groups.gather_objects([KeepSets.of(row) for row in kept], chunks.pp)[-1] if truncates else [None] * rows
    return [Response(tokens[row], logprobs[row], sets[row], truncated=row in going) for row in range(rows)]
