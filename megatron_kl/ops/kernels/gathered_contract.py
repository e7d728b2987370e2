"""What a back end computes for the gathered ids. Each step is one program a token, which reads that token's own ids.

A token's entries are its picks and then the ids of its span (see `GatheredIds`). `values` are fp32, with a place for
each entry: first the picks [T, P], and then one for each of `set_ids`. Only the places of the request's own tokens mean
anything. An entry is absent if it is -1, if another shard has it, or if its token is masked.

A keep set is a second softmax over the same row. Its statistics are those of contract.py, so `merge` takes them.

A top-k reference's ids and the label are left out of the row's sums. Each is a bucket, and all other tokens are one
more, whose logit is the log of those sums. So the policy's tail is never 1 minus a sum, however small it is. The work
on buckets is in float64.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from megatron_kl.ops import records
from megatron_kl.ops.kernels.contract import Upstream
from megatron_kl.ops.request import GatheredIds, Request

# What `arrange` checks, in the order in which the errors are raised.
CHECKS = ("ref_top_ids", "first_offset", "last_offset", "offsets", "keep_ids", "ids", "label", "mass", "repeat")
SET_STATISTICS = ("maximum", "total", "target")
BUCKET_DIVERGENCES = ("full", "forward", "jsd")  # the compiled kernels have these formulas


class Arranged(NamedTuple):
    gathered: GatheredIds
    culprits: Tensor  # float64 [CHECKS, T]: a value of the token that fails the check, or -inf


class Backward(NamedTuple):
    """The gradient of the logits follows from these, for the softmax over whole rows and for that over keep sets."""

    saved: Tensor
    upstream: Upstream
    set_saved: Tensor | None
    set_upstream: Upstream
    grad_picked: Tensor | None  # [T, P], by the logits as they are stored

    def take(self, span: slice) -> "Backward":
        return Backward(
            saved=self.saved[:, span],
            upstream=records.take(self.upstream, span),
            set_saved=None if self.set_saved is None else self.set_saved[:, span],
            set_upstream=records.take(self.set_upstream, span),
            grad_picked=None if self.grad_picked is None else self.grad_picked[span],
        )


class Head(NamedTuple):
    """The logits of the request's token t are hidden[rows[t]] @ weight.T."""

    hidden: Tensor
    rows: Tensor
    weight: Tensor


class BucketScores(NamedTuple):
    """Each is [T], over the whole vocabulary, and 0 where masked."""

    logprobs: Tensor
    entropy: Tensor
    kl: Tensor
    normalizer: Tensor  # in float64


class BucketGrads(NamedTuple):
    """These are the gradients of the picks' logits [T, P], and of the last bucket's own entropy and normaliser [T]."""

    picked: Tensor
    entropy: Tensor
    normalizer: Tensor


def empty_arranged(*, request: Request, given: Tensor) -> Arranged:
    count = given.shape[0]
    gathered = GatheredIds(
        picks=given.new_empty(given.shape, dtype=torch.int32),
        in_set=given.new_empty(given.shape, dtype=torch.bool),
        spans=given.new_empty(count, 2),
        set_ids=given.new_empty(0 if request.keep_ids is None else request.keep_ids.shape[0], dtype=torch.int32),
    )
    return Arranged(gathered=gathered, culprits=given.new_empty(len(CHECKS), count, dtype=torch.float64))


def gathered_of(request: Request) -> GatheredIds:
    assert request.gathered is not None
    return request.gathered


def empty_values(request: Request) -> Tensor:
    gathered = gathered_of(request)
    return gathered.picks.new_empty(gathered.picks.numel() + len(gathered.set_ids), dtype=torch.float32)


def picked_of(request: Request, values: Tensor) -> Tensor:
    """Return a view [T, P] of the picks' values."""
    picks = gathered_of(request).picks
    return values[: picks.numel()].view(picks.shape)


def empty_set_stats(request: Request) -> Tensor:
    return request.labels.new_empty(len(SET_STATISTICS), request.labels.shape[0], dtype=torch.float32)


def empty_bucket_scores(picked: Tensor) -> BucketScores:
    logprobs, entropy, kl = (picked.new_empty(picked.shape[0]) for _ in range(3))
    return BucketScores(logprobs, entropy, kl, normalizer=picked.new_empty(picked.shape[0], dtype=torch.float64))


def empty_bucket_grads(picked: Tensor) -> BucketGrads:
    entropy, normalizer = (picked.new_empty(picked.shape[0]) for _ in range(2))
    return BucketGrads(picked=picked.new_empty(picked.shape), entropy=entropy, normalizer=normalizer)


class GatheredKernels(Protocol):
    """A back end has a second module with these functions. `width` is the shard's."""

    def arrange(self, request: Request, *, given: Tensor) -> Arranged:
        """Arrange the keep sets and the picks as they are `given`, int64 [T, P]. Bad values do no harm here."""

    def read(self, request: Request, *, logits: Tensor) -> Tensor:
        """Return the entries' logits as they are stored, with 0 for the absent ones."""

    def write(self, request: Request, *, out: Tensor, values: Tensor) -> None:
        """Store the entries that aren't absent in `out`, which is laid out as logits are."""

    def project(self, request: Request, *, head: Head) -> Tensor:
        """Return what `read` would, from one dot product an entry."""

    def backpropagate(
        self, request: Request, *, head: Head, grads: Tensor, grad_hidden: Tensor | None, grad_weight: Tensor | None
    ) -> None:
        """Write the tokens' rows of `grad_hidden`, and add to `grad_weight`. Each row is summed in fp32."""

    def set_stats(self, request: Request, *, values: Tensor, width: int) -> Tensor:
        """Return fp32 [SET_STATISTICS, T], which are finite for a token without a set."""

    def entry_grads(
        self, request: Request, *, values: Tensor, ref_values: Tensor | None, width: int, backward: Backward
    ) -> Tensor:
        """Return each entry's gradient: the fp32 sum of the row's softmax's, the set's and the pick's own."""

    def bucket_scores(self, request: Request, *, picked: Tensor, saved: Tensor) -> BucketScores:
        """Score against a top-k reference, from all shards' `picked` logits and what `merge` saved of the others."""

    def bucket_grads(self, request: Request, *, picked: Tensor, saved: Tensor, upstream: Upstream) -> BucketGrads:
        """Take the backward pass of `bucket_scores`."""
