"""What the forward step passed to the model for one micro-batch, checked."""

import dataclasses
from collections.abc import Sequence

from torch import Tensor

from megatron_kl.distributed import groups
from megatron_kl.mcore.head.request import Request
from megatron_kl.mcore.model.intercept import Arguments
from megatron_kl.mcore.step.tokens import LOGPROBS, PICKS, Tokens, check_and_count
from megatron_kl.rl.sequences import Sequences


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Inputs:
    """Tensors are [b, s], as this rank holds them.

    Attributes:
        labels: The tokens to score.
        mask: Which of them are scored.
        num_scored: How many are, as a number on the host.
        num_with_set: How many of those have a keep set that isn't empty. None without keep sets.
        has_weighted_mask: Whether a `loss_mask` of this rank's rollout batch held anything but 0 and 1.
        sequences: Reductions over whole sequences, packed or not, across context-parallel ranks.
        sampler_logprobs: The sampler's logprobs, if the forward step passed any.
        precomputed_logprobs: The reference's logprobs, if the forward step passed any.
        ref_top_ids: The ids [b, s, K] of a top-k reference, if the forward step passed one.
        ref_top_logprobs: Its logprobs [b, s, K].
        keep_ids: The flat ids of the sets that the tokens were sampled from, if the forward step passed any.
        keep_offsets: Where each token's set begins and ends: b * s + 1 offsets, row by row.
    """

    labels: Tensor
    mask: Tensor
    num_scored: int
    num_with_set: int | None
    has_weighted_mask: bool
    sequences: Sequences
    sampler_logprobs: Tensor | None
    precomputed_logprobs: Tensor | None
    ref_top_ids: Tensor | None = None
    ref_top_logprobs: Tensor | None = None
    keep_ids: Tensor | None = None
    keep_offsets: Tensor | None = None


def logprobs_request(inputs: Inputs, *, temperature: float) -> Request:
    """Every pass starts from this, so all logprobs of a token are over the same set."""
    return Request(
        labels=inputs.labels,
        mask=inputs.mask,
        temperature=temperature,
        keep_ids=inputs.keep_ids,
        keep_offsets=inputs.keep_offsets,
        num_scored=inputs.num_scored,
        num_with_set=inputs.num_with_set,
    )


def read_inputs(calls: Sequence[Arguments], *, vocab_size: int, cp_group: groups.Group) -> list[Inputs]:
    """From the arguments of the model's calls, with one host sync. It makes no collective, so one rank may raise."""
    if not calls:
        return []
    tokens = Tokens(calls)
    logprobs = {name: tokens.logprobs(name) for name in LOGPROBS}
    counts = check_and_count(tokens, logprobs, vocab_size=vocab_size)
    masks = tokens.split(tokens.mask)
    sampler_logprobs = tokens.split_where_passed("sampler_logprobs", logprobs["sampler_logprobs"])
    ref_logprobs = tokens.split_where_passed("ref_logprobs", logprobs["ref_logprobs"])
    return [
        Inputs(
            labels=call["labels"],
            mask=masks[index],
            num_scored=counts.scored[index],
            num_with_set=None if call["keep_ids"] is None else counts.with_set[index],
            has_weighted_mask=counts.has_weighted_mask,
            sequences=Sequences.of(call["labels"], _boundaries(call), cp_group),
            sampler_logprobs=sampler_logprobs[index],
            precomputed_logprobs=ref_logprobs[index],
            **{name: call[name] for name in PICKS},
        )
        for index, call in enumerate(calls)
    ]


def _boundaries(call: Arguments) -> Tensor | None:
    """Where the sequences of a packed row begin and end."""
    packed = call.get("packed_seq_params")
    if packed is None or packed.qkv_format != "thd":
        return None
    if getattr(packed, "local_cp_size", None) is not None:
        raise ValueError("dynamic context parallelism isn't supported: use one context-parallel size")
    return packed.cu_seqlens_q if packed.cu_seqlens_q_padded is None else packed.cu_seqlens_q_padded
