"""Check the values of the gathered ids, and arrange them so that a token has each id once."""

import math

import torch
from torch import Tensor

from megatron_kl._limits import MISSING_LOGPROB
from megatron_kl.ops import records
from megatron_kl.ops.kernels import per_token
from megatron_kl.ops.kernels.gathered_contract import CHECKS, Arranged, empty_arranged
from megatron_kl.ops.kernels.registry import gathered_kernels_for
from megatron_kl.ops.request import GatheredIds, Request


def arranged(request: Request) -> Request:
    """Return a flat request that has its `vocab_size`, with its ids checked and arranged unless they already are."""
    if request.gathered is not None or not request.gathers_ids():
        return request
    return request._replace(gathered=arrange(request=request))


def _empty_gathered(*, request: Request) -> GatheredIds:
    return empty_arranged(request=request, given=_given_picks(request)).gathered


@records.operator(fake=_empty_gathered)
def arrange(*, request: Request) -> GatheredIds:
    """Bad values raise on a CPU and assert on a GPU. Every rank has the same ids, so all of them refuse."""
    if request.labels.is_cpu:  # on a device the merge asserts them
        per_token.check_values(request)
    gathered, culprits = _arrange(request)
    passed = (culprits == -math.inf).all(1)
    for name, message in _messages(request).items():
        index = CHECKS.index(name)
        if not passed.is_cpu:
            torch._assert_async(passed[index], message)
        elif not passed[index]:
            culprit = culprits[index][culprits[index] != -math.inf][0].item()
            raise ValueError(f"{message}: got {culprit if name == 'mass' else int(culprit)}")
    return gathered


def arrange_and_validate(request: Request) -> tuple[GatheredIds, Tensor]:
    """Return what `arrange` would, and in place of its errors one boolean on the device: whether all is well."""
    gathered, culprits = _arrange(request)
    return gathered, (culprits == -math.inf).all()


def _arrange(request: Request) -> Arranged:
    return gathered_kernels_for(request).arrange(request, given=_given_picks(request))


def _given_picks(request: Request) -> Tensor:
    """Return them in the order of `GatheredIds.picks`. A top-k reference's id without probability becomes padding."""
    parts = [request.labels[:, None]]
    if request.ref_top_ids is not None and request.ref_top_logprobs is not None:
        parts.insert(0, request.ref_top_ids.masked_fill(request.ref_top_logprobs <= MISSING_LOGPROB, -1))
    if request.ids is not None:
        parts.append(request.ids)
    return (parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)).long().contiguous()


def _messages(request: Request) -> dict[str, str]:
    """Return the error of each check that applies to the request."""
    outside = f"is outside the vocabulary of {request.vocab_size} tokens"
    messages = {}
    if request.ref_top_ids is not None:
        messages["ref_top_ids"] = f"an id in ref_top_ids {outside} (pad with -1)"
        messages["mass"] = (
            "the probabilities of ref_top_logprobs must sum to at most 1 for each token (are they logits?)"
        )
        messages["repeat"] = "ref_top_ids repeats an id with another logprob (pad with -1)"
    if request.keep_ids is not None:
        messages["first_offset"] = "keep_offsets must start at 0"
        messages["last_offset"] = f"keep_offsets must end at the {len(request.keep_ids)} keep_ids"
        messages["offsets"] = "keep_offsets must never decrease"
        messages["keep_ids"] = f"an id in keep_ids {outside}"
        messages["label"] = "a label is outside its keep set"
    if request.ids is not None:
        messages["ids"] = f"an id in ids {outside} (pad with -1)"
    return {name: messages[name] for name in CHECKS if name in messages}
