"""Turn token lists into a micro-batch for this rank: shifted first, then padded or packed, then split over CP."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor

from megatron_kl.app.model.layout import Layout
from megatron_kl.data.token_sets import KeepSets, TopLogprobs
from megatron_kl.distributed import groups
from megatron_kl.mcore.model.chunks import Chunks
from megatron_kl.rl.sequences import Sequences, zigzag_positions

# The schedule requires these two, and ignores them when the stages exchange each micro-batch's shape.
VARIABLE_SHAPES: dict[str, Any] = {"seq_length": 1, "micro_batch_size": 1}


@dataclasses.dataclass(frozen=True)
class Example:
    """`per_token` holds values for each response token, `loss_mask` among them, under the model's keywords."""

    prompt: Sequence[int]
    response: Sequence[int]
    per_token: Mapping[str, Sequence[float]]
    keep_sets: KeepSets | None = None
    ref_top: TopLogprobs | None = None

    @property
    def scored(self) -> slice:
        """Return the positions that predict the response."""
        return slice(len(self.prompt) - 1, len(self.prompt) - 1 + len(self.response))


@dataclasses.dataclass
class Pack(PackedSeqParams):
    """`local_lengths` counts this rank's tokens of each sequence, so that our attention needn't wait for the device."""

    local_lengths: list[int] | None = None


def padded_length(example: Example, layout: Layout) -> int:
    multiple = 1
    if layout.cp > 1:
        multiple *= 2 * layout.cp
    if layout.sequence_parallel:
        multiple *= layout.tp
    return math.ceil(max(example.scored.stop, 1) / multiple) * multiple


def check_max_tokens(where: str, example: Example, layout: Layout, *, max_tokens: int | None, advice: str = "") -> None:
    """Raise unless the example fits into a micro-batch of `max_tokens`."""
    length = padded_length(example, layout)
    if max_tokens and length > max_tokens:
        raise ValueError(f"{where}: the rollout takes {length} tokens: raise --max-tokens from {max_tokens}{advice}")


def _starts(examples: Sequence[Example], layout: Layout) -> list[int]:
    lengths = [padded_length(example, layout) for example in examples]
    return [0, *itertools.accumulate(lengths if layout.packed else [max(lengths)] * len(lengths))]


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy to `device` without waiting for it."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def collate(examples: Sequence[Example], fields: Sequence[str], layout: Layout, chunks: Chunks) -> dict[str, Any]:
    """Return the keywords for the model, on its device. No examples give filler: one sequence with nothing to score.

    `fields` names those of `per_token`, "keep_ids" for the keep sets, and "ref_top_ids" for the top-k teacher.
    """
    numbers = [name for name in fields if name not in ("keep_ids", "ref_top_ids")]
    examples = examples or [Example([0], [], dict.fromkeys(fields, ()))]
    starts = _starts(examples, layout)
    flat = {name: torch.zeros(starts[-1], dtype=torch.long) for name in ("input_ids", "labels", "position_ids")}
    flat.update({name: torch.zeros(starts[-1]) for name in numbers})
    for example, (begin, end) in zip(examples, itertools.pairwise(starts), strict=True):
        tokens = torch.tensor([*example.prompt, *example.response])
        flat["input_ids"][begin : begin + len(tokens) - 1] = tokens[:-1]
        flat["labels"][begin : begin + len(tokens) - 1] = tokens[1:]
        flat["position_ids"][begin:end] = torch.arange(end - begin)
        for name in numbers:
            flat[name][begin:end][example.scored] = torch.tensor(example.per_token[name], dtype=torch.float32)

    boundaries = torch.tensor(starts, dtype=torch.int32)
    _, mine = zigzag_positions(boundaries, starts[-1] // layout.cp, layout.cp, groups.rank(chunks.cp))
    rows = 1 if layout.packed else len(examples)
    if "ref_top_ids" in fields:
        flat.update(_top_logprobs(examples, starts))
    local = {name: values[mine].unflatten(0, (rows, -1)) for name, values in flat.items()}
    if "keep_ids" in fields:
        local.update(_keep_sets(examples, starts, mine))
    batch: dict[str, Any] = {name: upload(values, chunks.device) for name, values in local.items()}
    if layout.packed:
        # Padding counts as the end of its sequence, where causal attention makes it harmless. So there are no
        # padded offsets, which Transformer Engine would compare with these in every layer, on the host.
        longest = int(boundaries.diff().max())
        offsets = upload(boundaries, chunks.device)
        batch["packed_seq_params"] = Pack(
            qkv_format="thd",
            cu_seqlens_q=offsets,
            cu_seqlens_kv=offsets,
            max_seqlen_q=longest,
            max_seqlen_kv=longest,
            local_lengths=(boundaries.diff() // layout.cp).tolist(),
        )
    return {**batch, "attention_mask": None}


def _top_logprobs(examples: Sequence[Example], starts: list[int]) -> dict[str, Tensor]:
    """Return ids and logprobs [positions, K] for all positions, with the largest K among the examples."""
    width = max((example.ref_top.ids.shape[1] for example in examples if example.ref_top is not None), default=1)
    ids = torch.full((starts[-1], width), -1, dtype=torch.int32)
    logprobs = torch.zeros(starts[-1], width)
    for example, begin in zip(examples, starts, strict=False):
        if (top := example.ref_top) is not None:
            ids[begin:][example.scored, : top.ids.shape[1]] = torch.from_numpy(top.ids)
            logprobs[begin:][example.scored, : top.ids.shape[1]] = torch.from_numpy(top.logprobs)
    return {"ref_top_ids": ids, "ref_top_logprobs": logprobs}


def _keep_sets(examples: Sequence[Example], starts: list[int], mine: Tensor) -> dict[str, Tensor]:
    """Return the sets of the positions `mine`, in that order. A position without one gets an empty set."""
    sizes = torch.zeros(starts[-1], dtype=torch.long)
    parts = [np.zeros(0, np.int32)]
    for example, begin in zip(examples, starts, strict=False):
        if example.keep_sets is not None:
            sizes[begin:][example.scored] = torch.from_numpy(example.keep_sets.sizes)
            parts.append(example.keep_sets.ids)
    offsets = torch.nn.functional.pad(sizes[mine].cumsum(0), (1, 0))
    shifts = sizes.cumsum(0)[mine] - offsets[1:]  # from a set's place among mine to its place among all
    places = torch.arange(int(offsets[-1])) + shifts.repeat_interleave(sizes[mine])
    return {"keep_ids": torch.from_numpy(np.concatenate(parts))[places], "keep_offsets": offsets}


def responses(values: Tensor, sequences: Sequences, examples: Sequence[Example], layout: Layout) -> list[Tensor]:
    """Return each example's response from `values` [b, s] or [b, s, K], on the CPU. This is a collective over CP."""
    if values.dim() == 3:
        order = groups.all_gather(sequences.places.unsplit.flatten(), sequences.cp_group).argsort()
        whole = groups.all_gather(values.flatten(0, 1), sequences.cp_group)[order].cpu()
    else:
        whole = sequences.unsplit(values).cpu()
    starts = _starts(examples, layout) if examples else []
    return [whole[begin:][example.scored] for example, begin in zip(examples, starts, strict=False)]
