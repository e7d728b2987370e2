"""Sample from a Megatron model with its own KV cache, under tensor, pipeline and expert parallelism."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from megatron.core.inference import utils as inference_utils
from megatron.core.inference.contexts import StaticInferenceContext
from torch import Tensor

from megatron_kl._support import patched
from megatron_kl.app.train.drawing import draw, keep_mask
from megatron_kl.data.token_sets import KeepSets
from megatron_kl.mcore.model.chunks import Chunks
from megatron_kl.ops import groups

_WHOLE_SEQUENCES = {"sequence_parallel": False, "reduce_scatter_embeddings": False, "cp_group": None}


class Response(NamedTuple):
    tokens: list[int]
    logprobs: list[float]  # over the keep sets, if there are any
    keep_sets: KeepSets | None


@contextlib.contextmanager
def _decoding(chunks: Chunks) -> Iterator[None]:
    """One token can't be split over ranks, so sequence and context parallelism rest meanwhile."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(chunks.scoring())
        if hasattr(inference_utils, "InferenceMode"):
            stack.enter_context(inference_utils.InferenceMode.active())
        if chunks.config.sequence_parallel or chunks.config.context_parallel_size > 1:
            stack.enter_context(patched(chunks.config, sequence_parallel=False, context_parallel_size=1))
            for module in (module for model in chunks.models for module in model.modules()):
                stack.enter_context(patched(module, **{k: v for k, v in _WHOLE_SEQUENCES.items() if k in vars(module)}))
                # Megatron 0.16 caches rotary tables by their length, whether or not they were split over CP.
                if clear := getattr(module.forward, "cache_clear", None):
                    clear()
                    stack.callback(clear)
        yield


def _next_logits(chunks: Chunks, tokens: Tensor, context: StaticInferenceContext) -> Tensor | None:
    """Feed `tokens` [b, s] through all stages. The last one gets the next token's logits [b, V]."""
    stages = groups.size(chunks.pp)
    stage = groups.rank(chunks.pp)
    config = chunks.config
    positions = (torch.arange(tokens.shape[1], device=tokens.device) + context.sequence_len_offset).expand_as(tokens)
    for model in chunks.models:
        if not model.pre_process:
            hidden = tokens.new_empty(*tokens.T.shape, config.hidden_size, dtype=config.pipeline_dtype)
            dist.recv(hidden, group=chunks.pp, group_src=(stage - 1) % stages)
            model.set_input_tensor(hidden)
        output = model(tokens, positions, None, inference_context=context, runtime_gather_output=True)
        if not model.post_process:
            dist.send(output.contiguous(), group=chunks.pp, group_dst=(stage + 1) % stages)
    context.sequence_len_offset += tokens.shape[1]
    context.enable_decode_mode()
    return None if chunks.last is None else output[:, -1]


def _listed(keep: Tensor) -> list[np.ndarray]:
    """Each row's ids, from a mask [b, V]."""
    ids = keep.nonzero()[:, 1].int().cpu().numpy()
    return np.split(ids, keep.sum(1).cumsum(0)[:-1].tolist())


def sample(
    chunks: Chunks,
    prompts: Sequence[Sequence[int]],
    uniforms: Tensor,
    *,
    temperature: float,
    vocab_size: int,
    stop_tokens: Collection[int],
    top_k: int | None = None,
    top_p: float = 1.0,
) -> list[Response]:
    """Continue each prompt. With `top_k` or `top_p`, a response also has the sets that its tokens were drawn from.

    `uniforms` [b, most new tokens] is all the randomness, so the layout doesn't change the samples. Every rank of
    the job calls this together, each data- and context-parallel rank with at least one prompt of its own.
    """
    device = chunks.device
    (rows, most) = uniforms.shape
    lengths = torch.tensor([len(prompt) for prompt in prompts], device=device)
    # The prompts' common length is filled in at once. Longer ones then feed their own tokens while the others sample.
    first = int(lengths.min())
    steps = int(groups.all_reduce(lengths.max() - first + most, chunks.world, dist.ReduceOp.MAX))
    tokens = torch.zeros(rows, first + steps, dtype=torch.long, device=device)
    for row, prompt in zip(tokens, prompts, strict=True):
        row[: len(prompt)] = torch.tensor(prompt)
    logprobs = torch.zeros_like(tokens, dtype=torch.float64)
    ends = lengths + most
    uniforms = uniforms.to(device, torch.float64)
    stops = tokens.new_tensor(sorted(stop_tokens))
    context = StaticInferenceContext(rows, first + steps)
    truncates = top_k is not None or top_p < 1
    kept: list[list[np.ndarray]] = []  # by position and row, on the last stage

    with _decoding(chunks):
        for position in range(first, first + steps):
            logits = _next_logits(chunks, tokens[:, context.sequence_len_offset : position], context)
            drawn = logprobs.new_zeros(2, rows)
            sampling = (lengths <= position) & (position < ends)
            if logits is not None:
                uniform = uniforms.gather(1, (position - lengths).clamp(0, most - 1)[:, None])[:, 0]
                logits = logits[:, :vocab_size].double() / temperature
                if truncates:
                    keep = keep_mask(logits, top_k=top_k, top_p=top_p)
                    logits = logits.masked_fill(~keep, -torch.inf)
                    kept.append(_listed(keep & sampling[:, None]))
                drawn[0], drawn[1] = draw(logits, uniform)
            if groups.size(chunks.pp) > 1:
                dist.broadcast(drawn, group=chunks.pp, group_src=groups.size(chunks.pp) - 1)
            tokens[:, position] = torch.where(sampling, drawn[0].long(), tokens[:, position])
            logprobs[:, position] = drawn[1]
            ends = torch.where(sampling & torch.isin(tokens[:, position], stops), position + 1, ends)
            # Expert parallelism crosses data-parallel ranks, so all of them stop together.
            if not groups.all_reduce((ends > position + 1).sum(), chunks.world):
                break
    sets: list[KeepSets | None] = [None] * rows
    if truncates:
        bounds = zip(zip(*kept, strict=True), (lengths - first).tolist(), (ends - first).tolist(), strict=False)
        found = [KeepSets.of(row[begin:end]) for row, begin, end in bounds]
        sets = [*groups.gather_objects(found, chunks.pp)[-1]]
    spans = zip(tokens.tolist(), logprobs.tolist(), lengths.tolist(), ends.tolist(), sets, strict=True)
    return [Response(ids[begin:end], values[begin:end], keep_sets) for ids, values, begin, end, keep_sets in spans]
