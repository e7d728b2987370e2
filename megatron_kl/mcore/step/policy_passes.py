"""The passes of one rollout batch that run on the policy's weights: one that only scores, and the one with the loss."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from megatron_kl.distributed import groups
from megatron_kl.mcore.head.head import Head
from megatron_kl.mcore.head.request import HeadInput, Request
from megatron_kl.mcore.state import KLState
from megatron_kl.mcore.step.checks import check_extra_passes
from megatron_kl.mcore.step.inputs import logprobs_request
from megatron_kl.mcore.step.measurements import Measurements
from megatron_kl.mcore.step.microbatch import Current, MicroBatch, MiniBatch
from megatron_kl.mcore.step.replay import LossFunc
from megatron_kl.rl.kl_term import KLTerm
from megatron_kl.rl.meters import flattened
from megatron_kl.settings import RegularizerSettings


@dataclasses.dataclass(frozen=True, kw_only=True)
class Policy:
    """What the passes of one rollout batch have in common."""

    state: KLState
    head: Head | None
    settings: RegularizerSettings
    term: KLTerm
    entropy: bool

    def request(self, micro: MicroBatch) -> Request:
        """For the logprobs, and for a dense divergence if the reference has left its hidden states or its top-k."""
        request = logprobs_request(micro, temperature=self.settings.temperature)
        if micro.reference.teacher is None and micro.ref_top_ids is None:
            return request
        return dataclasses.replace(
            request,
            estimator=self.term.estimator,
            jsd_beta=self.term.jsd_beta,
            rest=self.term.rest,
            teacher=micro.reference.teacher,
            ref_top_ids=micro.ref_top_ids,
            ref_top_logprobs=micro.ref_top_logprobs,
        )


def start_pass(policy: Policy, minibatch: MiniBatch, measurements: Measurements, *, reference_is_policy: bool) -> None:
    """Give each micro-batch its `start`. The model must still hold the weights that the rollout batch began with."""

    def score(index: int, given: HeadInput) -> MicroBatch:
        assert policy.head is not None
        micro = minibatch.microbatches[index]
        scores = policy.head.score(given, policy.request(micro))
        return _started(micro, measurements, logprobs=scores.logprobs, dense_kl=scores.kl)

    if policy.term.dense or not reference_is_policy:
        check_extra_passes(policy.state.chunks)
        minibatch.microbatches[:] = minibatch.replay.score(policy.state.chunks, policy.head, score)
        return
    # The reference's pass has already scored these very weights, over the same keep sets.
    for index, micro in enumerate(minibatch.microbatches):
        assert micro.ref_logprobs is not None
        minibatch.microbatches[index] = _started(micro, measurements, logprobs=micro.ref_logprobs, dense_kl=None)


def _started(micro: MicroBatch, measurements: Measurements, *, logprobs: Tensor, dense_kl: Tensor | None) -> MicroBatch:
    """With its `start`. A micro-batch is measured once, whichever pass comes first."""
    if micro.start is not None:
        return micro
    return dataclasses.replace(micro, start=measurements.take(micro, logprobs, dense_kl=dense_kl))


class LossPass:
    """The pass in which the user's `loss_func` runs. For each micro-batch, `_score` runs and then `_loss`.

    Args:
        is_start: Whether it takes the place of the minibatch's start pass, and so is its own policy ratio's anchor.
        forward_only: As the schedule takes it.
    """

    def __init__(
        self, policy: Policy, minibatch: MiniBatch, measurements: Measurements, *, is_start: bool, forward_only: bool
    ) -> None:
        self.current: Current | None = None
        self._policy = policy
        self._chunks = policy.state.chunks
        self._minibatch = minibatch
        self._measurements = measurements
        self._is_start = is_start
        self._forward_only = forward_only
        self._coef = policy.state.controller.value
        self._in_loss = policy.term.placement == "loss" and self._coef > 0
        self._token_counts: list[Tensor] = []  # as the user's loss_func returned them
        self._kl_shares: list[Tensor] = []  # each micro-batch's share of the aggregated KL

    def run(self) -> list[Any]:
        """Returns what Megatron's schedule returns."""
        results = self._minibatch.replay.run(
            self._chunks,
            self._policy.head,
            on_head=self._score,
            on_loss=self._call_loss if self._forward_only else self._loss,
            forward_only=self._forward_only,
        )
        if self._kl_shares:
            self._measurements.add_loss(self._coef * torch.stack(self._kl_shares).double())
        return results

    def _score(self, index: int, given: HeadInput) -> Tensor:
        """Stands in for the output layer and the cross-entropy, and returns the latter."""
        policy = self._policy
        assert policy.head is not None
        micro = self._minibatch.microbatches[index]
        old_logprobs = None if self._is_start else micro.start_logprobs
        if micro.sampler_logprobs is not None and not policy.settings.recompute_old_logprobs:
            old_logprobs = micro.sampler_logprobs

        request = dataclasses.replace(policy.request(micro), entropy=policy.entropy)
        if self._in_loss and not policy.term.dense and micro.ref_logprobs is not None:
            request = dataclasses.replace(
                request,
                estimator=policy.term.estimator,
                ref_logprobs=micro.ref_logprobs,
                old_logprobs=policy.term.ratio_to(old_logprobs),
            )
        scores = policy.head.score(given, request)

        if self._is_start:
            dense_kl = scores.kl if policy.term.dense else None
            micro = _started(micro, self._measurements, logprobs=scores.logprobs, dense_kl=dense_kl)
        self._minibatch.microbatches[index] = Current.of(
            micro, scores, old_logprobs=scores.logprobs.detach() if old_logprobs is None else old_logprobs
        )
        return -scores.logprobs

    def _call_loss(self, index: int, loss_func: LossFunc, output: Any, **options: Any) -> Any:
        """Calls the user's `loss_func`, with `current` in place."""
        current = self._minibatch.microbatches[index]
        assert isinstance(current, Current)
        self.current = current
        try:
            return loss_func(output, **options)
        finally:
            self.current = None
            self._minibatch.microbatches[index] = current.spent()

    def _loss(self, index: int, loss_func: LossFunc, output: Any) -> tuple[Any, ...]:
        """Calls the user's `loss_func`, and adds the KL to what it returns."""
        current = self._minibatch.microbatches[index]
        assert isinstance(current, Current)
        loss, *rest = self._call_loss(index, loss_func, output)
        if current.penalty is not None and not current.penalty.taken:
            method = "penalize_rewards" if current.penalty.per_sequence else "penalize_advantages"
            placement = self._policy.term.placement
            raise RuntimeError(f"the KL is placed in the {placement}, but the loop never called {method}()")

        # Megatron scales a (loss, report) as the whole sequences' loss, and a sum as this rank's part of it.
        current.sequences.ranks_share_the_loss = len(rest) == 1
        if len(rest) == 1 and current.scale.needs_token_count():
            loss = current.scale.as_sum(loss)
            rest = [current.num_tokens(), *rest]
        num_tokens = rest[0] if len(rest) == 2 else None
        if num_tokens is not None:
            self._token_counts.append(num_tokens)
        if self._in_loss and current.kl is not None:
            share = (current.kl * current.weights).sum()  # the ops give 0 where masked
            self._kl_shares.append(share.detach())
            loss = loss + share * (self._coef * current.scale.factor(num_tokens))
        return loss, *rest

    def check_token_counts(self) -> None:
        """Where Megatron divides the gradient by the tokens that `loss_func` reports, those must be the scored ones."""
        if not (self._chunks.config.calculate_per_token_loss and self._in_loss):
            return
        device = self._chunks.device
        reported = torch.zeros(3, dtype=torch.float64, device=device)
        if self._chunks.counts_tokens and self._token_counts:
            counts = flattened([torch.as_tensor(count) for count in self._token_counts])
            reported[0].copy_(counts.sum(dtype=torch.float64), non_blocking=True)
            reported[1].fill_(len(self._token_counts))
            reported[2].fill_(self._minibatch.microbatches[0].has_weighted_mask)
        tokens, losses, weighted = groups.all_reduce(reported, self._chunks.world).tolist()
        if not losses or tokens == self._minibatch.num_tokens:
            return
        advice = (
            "A token is scored unless its label is -100 or the model's loss_mask= is 0 there. Return "
            "kl.current.mask.sum() as num_tokens, or give the model the mask that your loss counts."
        )
        if weighted:
            advice = (
                "loss_mask holds weights, and a token counts once whatever its weight. Keep the weights in your "
                "loss, and return (loss_mask != 0).sum() or kl.current.mask.sum() as num_tokens."
            )
        raise ValueError(
            f"loss_func counted {tokens:.0f} tokens, but {self._minibatch.num_tokens} are scored, so the KL's "
            f"gradient would be misweighted. {advice}"
        )
