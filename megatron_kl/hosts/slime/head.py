"""Score slime's tokens on the fused head, with its top-p replay. Nothing here imports slime."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_kl.mcore.head.deferred import DeferredHead
from megatron_kl.ops.request import Request, Scores

Integers = Tensor | Sequence[int]
LayOut = Callable[[Sequence[Tensor]], Tensor]  # lays the samples' per-token values out as this rank's labels


@dataclasses.dataclass(frozen=True, kw_only=True)
class TopPReplay:
    """A TopPReplay holds the sets that a micro-batch was sampled from. Each list has one entry for each sample.

    Attributes:
        token_ids: Response token r of sample i was drawn from token_ids[i][offsets[i][r] : offsets[i][r + 1]].
        lay_out: With this, slime makes this rank's labels [T] of the samples' tokens, with 0 for padding.
    """

    token_ids: Sequence[Integers]
    offsets: Sequence[Integers]
    total_lengths: Sequence[int]
    response_lengths: Sequence[int]
    lay_out: LayOut

    def keep_sets(self, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the ops' `keep_ids` and `keep_offsets`: each of the `labels` [T], followed by its recorded set.

        slime adds the label to every set. So a token with an empty one, such as a tool's, has logprob 0.
        """
        sizes = self._sizes()
        starts = sizes.cumsum(0) - sizes
        # Numbering the tokens shows where slime puts each, in any of its context-parallel layouts.
        numbers = self.lay_out(torch.arange(1, len(sizes)).split(list(self.total_lengths)))
        with_label = sizes[numbers] + 1
        offsets = F.pad(with_label.cumsum(0), (1, 0))
        rows = torch.repeat_interleave(with_label)
        places = torch.arange(len(rows)) - offsets[rows]
        recorded = torch.cat([_on_host([0]), *map(_on_host, self.token_ids)])  # shifted by the label's place
        ids = recorded[starts[numbers][rows] + places].to(labels.device, non_blocking=True)
        offsets = offsets.to(labels.device, non_blocking=True)
        ids[offsets[:-1]] = labels
        return ids, offsets

    def _sizes(self) -> Tensor:
        """Return a 0 for padding, and then the size of the recorded set of each token of each sample."""
        sizes = [_on_host([0])]
        samples = zip(self.token_ids, self.offsets, self.total_lengths, self.response_lengths, strict=True)
        for ids, recorded, total, response in samples:
            offsets = _on_host(recorded)
            if len(offsets) != response + 1 or offsets[0] != 0 or offsets[-1] != len(ids) or (offsets.diff() < 0).any():
                raise ValueError(
                    f"the {len(offsets)} rollout_top_p_token_offsets of a sample don't fit its {response} response "
                    f"tokens: there must be {response + 1}, which rise from 0 to the number of its ids, {len(ids)}"
                )
            sizes.append(F.pad(offsets.diff(), (total - response, 0)))
        return torch.cat(sizes)


def loss_masks_on_host(rollout_data: Mapping[str, Any]) -> dict[int, Tensor]:
    """Return each sample's loss mask over all its tokens, by the id of its tensor of tokens. It takes one sync."""
    masks = rollout_data["loss_masks"]
    on_host = torch.cat(masks).cpu().ne(0).long().split([len(mask) for mask in masks])
    samples = zip(rollout_data["tokens"], on_host, strict=True)
    return {id(tokens): F.pad(mask, (len(tokens) - len(mask), 0)) for tokens, mask in samples}


def _on_host(values: Integers) -> Tensor:
    return torch.as_tensor(values, dtype=torch.int64, device="cpu")


class DenseScoring:
    """This passes a request on to `score`, and keeps the divergence, for which slime's results have no place."""

    def __init__(self, score: Callable[[Request], Scores]) -> None:
        self._score = score
        self.kl: Tensor | None = None

    def __call__(self, request: Request) -> Scores:
        scores = self._score(request)
        self.kl = scores.kl
        return scores


def scores_every_token(args: Any) -> bool:
    """A KL in the reward and distillation use the logprobs of tool tokens too."""
    return bool(args.kl_coef != 0 or getattr(args, "use_opd", False))


def score(
    deferred: DeferredHead,
    args: Any,
    replay: TopPReplay | None,
    _stand_in: Tensor,
    tokens: Tensor,
    *_: Any,
    with_entropy: bool,
    with_entropy_grad: bool,
    num_in_loss: int | None = None,
    through: Callable[[Request], Scores] | None = None,
    **__: Any,
) -> tuple[Tensor, Tensor | None]:
    """With its first three arguments bound, this stands in for slime's `calculate_log_probs_and_entropy`.

    It returns the logprobs [T, 1], over the replayed sets if there are any, and the whole vocabulary's entropy [T].
    `num_in_loss` is how many of the tokens the loss mask keeps. Without it, the head takes a sync to count them.
    `through` takes the place of `deferred.score`.
    """
    assert deferred.held is not None
    needs_all = scores_every_token(args)
    keep_ids, keep_offsets = (None, None) if replay is None else replay.keep_sets(tokens)
    num_scored = len(tokens) if needs_all else num_in_loss
    request = Request(
        labels=tokens[None],
        mask=None if needs_all else deferred.held.loss_mask,
        temperature=getattr(args, "rollout_temperature", 1.0),
        entropy=with_entropy,
        keep_ids=keep_ids,
        keep_offsets=keep_offsets,
        num_scored=num_scored,
        num_with_set=None if replay is None else num_scored,
    )
    scores = (through or deferred.score)(request)
    if scores.entropy is None:
        return scores.logprobs.T, None
    return scores.logprobs.T, scores.entropy[0] if with_entropy_grad else scores.entropy[0].detach()
