"""The passes of one rollout batch that run on the policy's weights: one that only scores, and the one that trains."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from megatron_kl.mcore.model.head import Head
from megatron_kl.mcore.model.request import HeadInput, Request
from megatron_kl.mcore.regularizer.inputs import logprobs_request
from megatron_kl.mcore.regularizer.measurements import Measurements
from megatron_kl.mcore.regularizer.microbatch import Current, MicroBatch, MiniBatch
from megatron_kl.mcore.regularizer.replay import LossFunc
from megatron_kl.mcore.state import KLState
from megatron_kl.ops import groups
from megatron_kl.rl.aggregation import weighted_sum
from megatron_kl.rl.kl_term import KLTerm
from megatron_kl.settings import RegularizerSettings


@dataclasses.dataclass(frozen=True, kw_only=True)
class Policy:
    """What stays the same from one rollout batch to the next."""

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


def start_pass(policy: Policy, minibatch: MiniBatch, measurements: Measurements) -> None:
    """Give each micro-batch its `start`. The model must still hold the weights that the rollout batch began with."""

    def score(index: int, given: HeadInput) -> MicroBatch:
        assert policy.head is not None
        micro = minibatch.microbatches[index]
        scores = policy.head.score(given, policy.request(micro))
        return dataclasses.replace(micro, start=measurements.take(micro, scores.logprobs, dense_kl=scores.kl))

    rolling = policy.state.rolling
    reference_is_policy = rolling is not None and rolling.source_step == policy.state.steps_done
    if policy.term.dense or not reference_is_policy:
        minibatch.microbatches[:] = minibatch.replay.score(policy.state.chunks, policy.head, score)
        return
    # The reference's pass has already scored these very weights, over the same keep sets.
    for index, micro in enumerate(minibatch.microbatches):
        assert micro.ref_logprobs is not None
        start = measurements.take(micro, micro.ref_logprobs, dense_kl=None)
        minibatch.microbatches[index] = dataclasses.replace(micro, start=start)


class TrainingPass:
    """Forward and backward for one optimizer step. For each micro-batch, `_score` runs and then `_loss`.

    `on_starting_weights` says that no optimizer step of this rollout batch has come before.
    """

    def __init__(
        self, policy: Policy, minibatch: MiniBatch, measurements: Measurements, *, on_starting_weights: bool
    ) -> None:
        self.current: Current | None = None
        self._policy = policy
        self._chunks = policy.state.chunks
        self._minibatch = minibatch
        self._measurements = measurements
        self._on_starting_weights = on_starting_weights
        self._in_loss = policy.term.placement == "loss" and policy.state.controller.value > 0
        self._token_counts: list[Tensor] = []  # as the user's loss_func returned them

    def run(self) -> list[Any]:
        """Returns what Megatron's schedule returns."""
        return self._minibatch.replay.run(self._chunks, self._policy.head, on_head=self._score, on_loss=self._loss)

    def _score(self, index: int, given: HeadInput) -> Tensor:
        """Stands in for the output layer and the cross-entropy, and returns the latter."""
        policy = self._policy
        assert policy.head is not None
        micro = self._minibatch.microbatches[index]
        old_logprobs = micro.start_logprobs
        if micro.sampler_logprobs is not None and not policy.settings.recompute_old_logprobs:
            old_logprobs = micro.sampler_logprobs

        request = dataclasses.replace(policy.request(micro), entropy=policy.entropy)
        if self._in_loss and micro.ref_logprobs is not None:
            request = dataclasses.replace(
                request,
                estimator=policy.term.estimator,
                ref_logprobs=micro.ref_logprobs,
                old_logprobs=policy.term.ratio_to(old_logprobs),
            )
        scores = policy.head.score(given, request)

        if micro.start is None and self._on_starting_weights:
            dense_kl = scores.kl if policy.term.dense else None
            micro = dataclasses.replace(micro, start=self._measurements.take(micro, scores.logprobs, dense_kl=dense_kl))
        self._minibatch.microbatches[index] = Current.of(
            micro, scores, old_logprobs=scores.logprobs.detach() if old_logprobs is None else old_logprobs
        )
        return -scores.logprobs

    def _loss(self, index: int, loss_func: LossFunc, output: Any) -> tuple[Any, ...]:
        """Calls the user's `loss_func`, and adds the KL to what it returns."""
        current = self._minibatch.microbatches[index]
        assert isinstance(current, Current)
        self.current = current
        try:
            loss, *rest = loss_func(output)
        finally:
            self.current = None
        if current.penalty is not None and not current.penalty.taken:
            method = "penalize_rewards" if current.penalty.per_sequence else "penalize_advantages"
            placement = self._policy.term.placement
            raise RuntimeError(f"the KL is placed in the {placement}, but the loop never called {method}()")

        num_tokens = rest[0] if len(rest) == 2 else None
        if num_tokens is not None:
            self._token_counts.append(num_tokens.long().sum())
        if self._in_loss and current.kl is not None:
            term = self._policy.state.controller.value * weighted_sum(current.kl, current.weights)
            self._measurements.add_loss(term)
            loss = loss + term * current.scale.factor(num_tokens)
        self._minibatch.microbatches[index] = current.spent()
        return loss, *rest

    def check_token_counts(self) -> None:
        """Where Megatron divides the gradient by the tokens that `loss_func` reports, those must be the scored ones."""
        if not (self._chunks.config.calculate_per_token_loss and self._in_loss):
            return
        reported = torch.zeros(2, dtype=torch.long, device=self._chunks.device)
        if self._chunks.counts_tokens:
            reported[0] = sum(self._token_counts)
            reported[1] = len(self._token_counts)
        tokens, losses = groups.all_reduce(reported, self._chunks.world).tolist()
        if losses and tokens != self._minibatch.num_tokens:
            raise ValueError(
                f"loss_func counted {tokens} tokens, but {self._minibatch.num_tokens} are scored, so the KL's gradient "
                "would be misweighted. Pass the loss's own mask to the model as loss_mask=."
            )
