"""This module has the forward passes of sampling: one for all prompts, however ragged, and then one for each token.

Megatron's static KV cache has one position for all rows, and its dynamic one needs FlashAttention. So the cache is
here, around each layer's core attention, whether that is Transformer Engine's or the local one.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from megatron_kl._support import patched
from megatron_kl.distributed import groups
from megatron_kl.mcore.model.chunks import Chunks

_WHOLE_SEQUENCES = {"sequence_parallel": False, "reduce_scatter_embeddings": False, "cp_group": None}


class Decoder:
    """A Decoder continues b `prompts` by up to `most` tokens, inside `attached`. Only the last stage gets logits.

    The prompts are padded at the end, where causal attention makes that harmless, and equal ones are computed once.
    New tokens are cached behind the longest prompt, with the padding masked. Each has its true rotary position.
    """

    def __init__(self, chunks: Chunks, prompts: Sequence[Sequence[int]], most: int) -> None:
        self._chunks = chunks
        device = chunks.device
        longest = max(map(len, prompts))
        distinct: dict[tuple[int, ...], int] = {}
        rows = [distinct.setdefault(tuple(prompt), len(distinct)) for prompt in prompts]
        self._rows = torch.tensor(rows, device=device)  # each prompt's row in the first pass
        self._padded = torch.tensor([[*prompt, *[0] * (longest - len(prompt))] for prompt in distinct], device=device)
        self._lengths = torch.tensor([len(prompt) for prompt in prompts], device=device)
        slots = torch.arange(longest + most, device=device)
        self._visible = (slots < self._lengths[:, None]) | (slots >= longest)
        self._positions = slots[:longest]
        self._new_tokens = 0
        self._caches: dict[torch.nn.Module, Tensor] = {}  # keys and values, [2, b, kv heads, slots, d]

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        chunks = self._chunks
        with contextlib.ExitStack() as stack:
            stack.enter_context(chunks.scoring())
            stack.enter_context(_whole_sequences(chunks))
            for model in chunks.models:
                # As for a pack, since Megatron caches a table that was split over CP under the same arguments.
                angles = model.rotary_pos_emb(self._visible.shape[1], packed_seq=True)
                stack.enter_context(patched(model.rotary_pos_emb, forward=functools.partial(self._rotary, angles)))
                for layer in model.decoder.layers:
                    attention = layer.self_attention.core_attention
                    forward = functools.partial(self._attend, attention, attention.forward)
                    stack.enter_context(patched(attention, forward=forward))
            yield

    def first_logits(self) -> Tensor | None:
        """Return the logits [b, V], after the prompts."""

        def last_tokens(_: torch.nn.Module, __: Any, hidden: Tensor) -> Tensor:
            return hidden[self._lengths - 1, self._rows, None]

        last = self._chunks.last
        with contextlib.nullcontext() if last is None else last.decoder.register_forward_hook(last_tokens):
            return self._forward(self._padded)

    def next_logits(self, tokens: Tensor) -> Tensor | None:
        """Return logits [b, V] after `tokens` [b], which go in as one row: fused RoPE gives all rows one position."""
        self._positions = self._lengths + self._new_tokens
        self._new_tokens += 1
        return self._forward(tokens[None])

    def _forward(self, tokens: Tensor) -> Tensor | None:
        chunks = self._chunks
        stages = groups.size(chunks.pp)
        stage = groups.rank(chunks.pp)
        for model in chunks.models:
            if not model.pre_process:
                hidden = tokens.new_empty(*tokens.T.shape, model.config.hidden_size, dtype=model.config.pipeline_dtype)
                dist.recv(hidden, group=chunks.pp, group_src=(stage - 1) % stages)
                model.set_input_tensor(hidden)
            output = model(tokens, self._positions.expand_as(tokens), None, runtime_gather_output=True)
            if not model.post_process:
                dist.send(output.contiguous(), group=chunks.pp, group_dst=(stage + 1) % stages)
        return None if chunks.last is None else output[0]

    def _rotary(self, angles: Tensor, *_: Any, **__: Any) -> Tensor:
        return angles[self._positions]

    def _attend(
        self,
        layer: torch.nn.Module,
        original: Callable[..., Tensor],
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        """Stand in for core attention. Its operands are [s, rows, heads, d] at first, and then [b, 1, heads, d]."""
        (batch, slots) = self._visible.shape
        (kv_heads, width) = key.shape[2:]
        end = self._padded.shape[1] + self._new_tokens
        if self._new_tokens == 0:
            self._caches[layer] = key.new_empty(2, batch, kv_heads, slots, width)
            self._caches[layer][:, :, :, :end] = torch.stack([key, value])[:, :, self._rows].permute(0, 2, 3, 1, 4)
            return original(query, key, value, *args, **kwargs)
        (keys, values) = self._caches[layer][:, :, :, :end]
        keys[:, :, -1] = key[:, 0]
        values[:, :, -1] = value[:, 0]
        visible = self._visible[:, :end]
        if window := self._chunks.config.window_size:
            # A new token's slot lies behind the padding, so its position is that much less.
            padding = self._padded.shape[1] - self._lengths[:, None]
            places = torch.arange(end, device=padding.device)
            positions = places - padding * (places >= self._padded.shape[1])
            visible = visible & (positions >= self._positions[:, None] - window[0])
        # The heads that share a key count as its queries, so that no key is repeated.
        context = F.scaled_dot_product_attention(
            query.reshape(batch, kv_heads, -1, width),
            keys,
            values,
            attn_mask=visible[:, None, None],
            scale=self._chunks.config.softmax_scale,
        )
        return context.reshape(batch, 1, -1)


@contextlib.contextmanager
def _whole_sequences(chunks: Chunks) -> Iterator[None]:
    """One token can't be split over ranks, so sequence and context parallelism rest meanwhile."""
    with contextlib.ExitStack() as stack:
        if chunks.config.sequence_parallel or chunks.config.context_parallel_size > 1:
            stack.enter_context(patched(chunks.config, sequence_parallel=False, context_parallel_size=1))
            for module in (module for model in chunks.models for module in model.modules()):
                stack.enter_context(patched(module, **{k: v for k, v in _WHOLE_SEQUENCES.items() if k in vars(module)}))
        yield
