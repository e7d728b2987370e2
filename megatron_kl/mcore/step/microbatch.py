"""What the last pipeline stage knows of each micro-batch, and the view of it that `loss_func` gets."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_kl.mcore.head.operands import HeadInput
from megatron_kl.mcore.head.pairing import Part
from megatron_kl.mcore.step.loss_scale import LossScale
from megatron_kl.mcore.step.replay import BATCH_KEYWORDS, Replay
from megatron_kl.ops.estimators import check_like
from megatron_kl.ops.request import Request, Scores
from megatron_kl.rl.fraction import Share
from megatron_kl.rl.policy_loss import ImportanceSampling
from megatron_kl.rl.sequences import Sequences


class View(NamedTuple):
    """A view is the tokens [b, s] that a model reads, as this rank holds them."""

    labels: Tensor
    mask: Tensor
    sequences: Sequences


class PolicyScores(NamedTuple):
    """The first pass of the policy over a micro-batch measured these."""

    on_start_weights: bool  # whether that was before the rollout batch's first optimizer step
    logprobs: Tensor
    dense_kl: Tensor | None
    importance_weights: Tensor | None
    clipped: Tensor | None  # where the importance weights were cut


@dataclasses.dataclass(kw_only=True)
class Penalty:
    """A penalty is the KL times its coefficient, where that isn't placed in the loss. The loop has to take it."""

    values: Tensor
    per_sequence: bool  # [n] to come off the rewards, and not [b, s] to come off the advantages
    taken: bool = False


@dataclasses.dataclass(kw_only=True, eq=False)
class MicroBatch:
    """This is one micro-batch of a rollout batch. Its tensors are [b, s], as this rank holds them.

    Attributes:
        sequences: Reductions over whole sequences, packed or not, across context-parallel ranks.
        sampler_logprobs: The sampler's logprobs, if the forward step passed any.
        ref_logprobs: The reference's logprobs. They are None if kl_estimator names full, forward or jsd, if no
            reference is kept, or if kl_fraction has left this micro-batch out. They are 0 where a token has no KL.
        weights: The sum of weights * x over the optimizer step's micro-batches and ranks aggregates x.
        seq_tokens: For each token, the number of scored tokens in its whole sequence.
    """

    # The survey sets these.
    request: Request
    sequences: Sequences
    sampler_logprobs: Tensor | None = None
    ref_view: View | None = None  # with ref_inputs
    weights: Tensor = dataclasses.field(init=False)
    seq_tokens: Tensor = dataclasses.field(init=False)
    scale: LossScale = dataclasses.field(init=False)
    kl_tokens: Tensor | None = None  # with domains, those of `seq_tokens` that have one
    domain_tokens: Tensor | None = None  # and those that have the token's own
    # The reference's pass sets these, unless the data brought them.
    ref_logprobs: Tensor | None = None
    teacher: HeadInput | None = None  # for a dense divergence
    parts: list[Part] | None = None  # in its place, with domains or ref_inputs
    initial_logprobs: Tensor | None = None  # those of step 0, with kl_log_initial
    # The first pass on the policy's weights leads to these.
    measured: PolicyScores | None = None
    penalty: Penalty | None = None
    # The loop may set this, by `declare_loss`.
    declared: tuple[Callable[..., Tensor], tuple[Any, ...]] | None = None

    @property
    def labels(self) -> Tensor:
        """These are the tokens to score."""
        return self.request.labels

    @property
    def mask(self) -> Tensor:
        """It says which tokens are scored."""
        assert self.request.mask is not None
        return self.request.mask

    @property
    def domain_ids(self) -> Tensor | None:
        """These are each token's place in `domains`, and -1 where it has no KL or isn't scored."""
        return self.request.domain_ids

    @property
    def num_scored(self) -> int:
        """It counts the scored tokens, as a number on the host."""
        assert self.request.num_scored is not None
        return self.request.num_scored

    @property
    def start_logprobs(self) -> Tensor | None:
        """These are the logprobs on the rollout batch's starting weights, or None where nothing needs them."""
        return self.measured.logprobs if self.measured is not None and self.measured.on_start_weights else None

    @property
    def importance_weights(self) -> Tensor | float:
        """These correct for the sampler's mismatch, and are 1 without `importance_sampling`."""
        weights = None if self.measured is None else self.measured.importance_weights
        return 1.0 if weights is None else weights

    def penalize_rewards(self, rewards: Tensor) -> Tensor:
        """Return per-sequence `rewards` [n], less the KL if it is placed in the reward per sequence."""
        if self.penalty is None or not self.penalty.per_sequence:
            return rewards
        check_like("rewards", rewards, "the list of sequences", self.penalty.values, floating=False)
        self.penalty.taken = True
        return rewards - self.penalty.values

    def penalize_advantages(self, advantages: Tensor) -> Tensor:
        """Return `advantages` [b, s] or [b, 1], less the KL if it is placed in them or in the reward per token."""
        if self.penalty is None or self.penalty.per_sequence:
            return advantages
        self.penalty.taken = True
        return advantages - self.penalty.values

    def aggregate(self, per_token: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (loss, num_tokens) for `loss_func`, so that the step's loss is the global aggregate."""
        total = (torch.where(self.mask, per_token, 0) * self.weights).sum()
        return total * self.scale.factor(self.num_scored), self.num_tokens()

    def declare_loss(self, per_token: Callable[..., Tensor], *args: Any) -> None:
        """Between `prepare` and `train`, say what `loss_func` will return, so that the head can take the loss at once.

        That is `aggregate(per_token(scores, old_logprobs, importance_weights, *args))`. `per_token` works element by
        element, on tensors of any shape, and each tensor in `args` is [b, s]. Any other gradient is an error.
        """
        self.declared = (per_token, args)

    def num_tokens(self) -> Tensor:
        """Return the number of scored tokens, as Megatron's schedule takes it."""
        return torch.full((), self.num_scored, dtype=torch.int32, device=self.mask.device)


def policy_scores(
    micro: MicroBatch,
    logprobs: Tensor,
    *,
    dense_kl: Tensor | None,
    correction: ImportanceSampling | None,
    on_start_weights: bool,
) -> PolicyScores:
    """It keeps copies, because the user's loss is handed the originals, and may change them in place."""
    logprobs = logprobs.detach().clone()
    dense_kl = None if dense_kl is None else dense_kl.detach().clone()
    weights = None
    clipped = None
    if correction is not None and micro.sampler_logprobs is not None:
        weights, clipped = correction.weights(logprobs - micro.sampler_logprobs, micro.mask, micro.sequences)
    return PolicyScores(
        on_start_weights=on_start_weights,
        logprobs=logprobs,
        dense_kl=dense_kl,
        importance_weights=weights,
        clipped=clipped,
    )


class Current:
    """`loss_func` gets this read-only view of the pass's results. It also has all that the `MicroBatch` has."""

    __slots__ = ("_micro", "_old_logprobs", "_scores")

    def __init__(self, micro: MicroBatch, scores: Scores, *, old_logprobs: Tensor | None) -> None:
        self._micro = micro
        self._scores = scores
        self._old_logprobs = old_logprobs

    @property
    def logprobs(self) -> Tensor:
        """These are the policy's logprobs, with gradient. They are over the keep sets, if there are any."""
        return self._scores.logprobs

    @property
    def entropy(self) -> Tensor | None:
        """This has a gradient, and is None without `entropy=True`."""
        return self._scores.entropy

    @property
    def kl(self) -> Tensor | None:
        """This has a gradient. A sampled estimator's is None unless it is in the loss with a coefficient above 0."""
        return self._scores.kl

    @property
    def old_logprobs(self) -> Tensor:
        """These anchor the policy ratio, and are the sampler's logprobs, or `start_logprobs`."""
        return self.logprobs.detach() if self._old_logprobs is None else self._old_logprobs

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        is_in_request = name in BATCH_KEYWORDS and not hasattr(self._micro, name)
        return getattr(self._micro.request if is_in_request else self._micro, name)


@dataclasses.dataclass(eq=False)
class MiniBatch:
    """A minibatch is one optimizer step's share of a rollout batch.

    Attributes:
        microbatches: This rank's micro-batches. The list is empty except on the last pipeline stage.
        num_tokens: The scored tokens of the optimizer step, on all ranks.
        num_sequences: Its sequences that have a scored token, on all ranks.
    """

    replay: Replay
    microbatches: list[MicroBatch]
    num_tokens: int
    num_sequences: int
    share: Share  # of its micro-batches, which the reference scores

    def in_share(self) -> list[MicroBatch]:
        return [self.microbatches[index] for index in self.share.indices] if self.microbatches else []
