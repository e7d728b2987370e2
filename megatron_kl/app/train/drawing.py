"""From the next token's logits to a token: top-k and top-p, and the draw."""

import torch
from torch import Tensor


def keep_mask(logits: Tensor, *, top_k: int | None, top_p: float) -> Tensor:
    """Which of `logits` [b, V] stay: the best `top_k`, and of those the fewest whose share of them reaches `top_p`.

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
    """Tokens [b] and their logprobs, by inverting softmax(logits)'s distribution function at `uniforms` [b].

    That function runs in the order of the ids, so rounding that swaps two tokens' ranks doesn't change the draw.
    """
    logprobs = logits.double().log_softmax(-1)
    cumulative = logprobs.exp().cumsum(-1)
    tokens = torch.searchsorted(cumulative, uniforms[:, None] * cumulative[:, -1:], right=True)
    tokens = tokens.clamp(max=logits.shape[-1] - 1)
    # A GPU's parallel cumsum may rise by a rounding error at a token that was cut.
    tokens = torch.where(logprobs.gather(-1, tokens).isneginf(), logprobs.argmax(-1, keepdim=True), tokens)
    return tokens[:, 0], logprobs.gather(-1, tokens)[:, 0]
