"""Which passes a rollout batch needs, and in which order."""

from typing import Any

import torch
from torch import Tensor

from megatron_kl.mcore.model.modes import Modes
from megatron_kl.mcore.step.checks import check_extra_passes, term_for_batch
from megatron_kl.mcore.step.loss import Loss
from megatron_kl.mcore.step.measurements import measure
from megatron_kl.mcore.step.microbatch import MiniBatch, policy_scores
from megatron_kl.mcore.step.passes import run_pass
from megatron_kl.mcore.step.placement import place_penalties
from megatron_kl.mcore.step.setup import Setup, policy_task
from megatron_kl.mcore.step.survey import Survey
from megatron_kl.rl.controllers import KLController
from megatron_kl.rl.meters import Totals


class RolloutBatch:
    """Each token is measured once, by the policy's first pass over it. Every method is a collective.

    Attributes:
        trained: How many optimizer steps it has had.
        modes: The modules' modes in its scoring passes.
    """

    def __init__(self, setup: Setup, survey: Survey) -> None:
        self.minibatches = survey.minibatches
        self.trained = 0
        self.modes: Modes = {}
        self._setup = setup
        self._survey = survey
        self._microbatches = [micro for minibatch in self.minibatches for micro in minibatch.microbatches]
        precomputed = setup.reference.source.precomputed
        self._has_reference = setup.reference.is_kept and (survey.has_reference or not precomputed)
        self._term = setup.term
        if self._has_reference:
            self._term = term_for_batch(setup.term, setup.settings, passed=survey.passed, precomputed=precomputed)
        # Without the sampler's logprobs, the policy ratio's anchor has to come from the starting weights.
        self._needs_anchors = setup.settings.recompute_old_logprobs or not survey.has_sampler_logprobs
        self._reference_is_policy = False
        self._unmeasured: list[MiniBatch] = []
        self._kl_loss = Totals(["kl_loss"], setup.chunks.world)

    def score_reference(self, *, held_out: bool, may_stand_in: bool) -> None:
        """Run the reference's pass. It forgets what earlier passes on the policy have measured.

        Args:
            held_out: Whether to leave the regularizer's state as it is.
            may_stand_in: Whether the pass may also serve as the policy's, if the reference has the same weights.
        """
        setup = self._setup
        if self._has_reference:
            setup.reference.score(self.minibatches, setup.state, dense=self._term.dense, held_out=held_out)
        has_all_logprobs = not self._term.dense and setup.settings.kl_fraction == 1
        self._reference_is_policy = may_stand_in and has_all_logprobs and setup.reference.is_policy(setup.state)
        self.modes = setup.chunks.modes()
        self._unmeasured = list(self.minibatches)
        for micro in self._microbatches:
            micro.measured = None

    def prepare_losses(self) -> None:
        """Score the starting weights as far as the losses need that, and place the penalties."""
        settings = self._setup.settings
        coef = self._setup.state.controller.value
        has_source = settings.kl_source == "learner" or self._survey.has_sampler_logprobs
        has_penalties = self._term.placement != "loss" and coef > 0 and self._has_reference and has_source
        if has_penalties and settings.kl_source == "learner":
            self.score_start_weights()
        elif self._needs_anchors:
            # The first optimizer step runs on the starting weights anyway, and measures itself.
            self.score_start_weights(skip=self.minibatches[0])
        if has_penalties:
            place_penalties(self._microbatches, self._setup.chunks, settings, term=self._term, coef=coef)

    def score_start_weights(self, *, skip: MiniBatch | None = None) -> None:
        """Measure the minibatches that are still due. The model must hold the weights that the batch began with."""
        due = [minibatch for minibatch in self._unmeasured if minibatch is not skip]
        if not due:
            return
        with self._setup.chunks.leaving_no_trace():
            for minibatch in due:
                self._score_start_weights(minibatch)
                self._unmeasured.remove(minibatch)

    def _score_start_weights(self, minibatch: MiniBatch) -> None:
        setup = self._setup
        results: list[tuple[Tensor | None, Tensor | None]]  # the logprobs, and a dense KL
        if self._reference_is_policy:
            results = [(micro.ref_logprobs, None) for micro in minibatch.microbatches]
        else:
            check_extra_passes(setup.chunks)
            tasks = [policy_task(micro, self._term) for micro in minibatch.microbatches]
            scored = run_pass([minibatch.replay], setup.chunks, setup.head, tasks).scored
            results = [(scores.logprobs, scores.kl) for scores, _ in scored if scores is not None]
        for micro, (logprobs, dense_kl) in zip(minibatch.microbatches, results, strict=True):
            assert logprobs is not None
            micro.measured = policy_scores(
                micro, logprobs, dense_kl=dense_kl, correction=setup.correction, on_start_weights=True
            )

    def train(self, minibatch: MiniBatch) -> list[Any]:
        """Run forward and backward, and return what Megatron's schedule returns."""
        setup = self._setup
        is_first = self.trained == 0
        if is_first and self._needs_anchors:
            self.score_start_weights(skip=minibatch)
        loss = Loss(setup, minibatch, self._term, on_start_weights=is_first)
        tasks = loss.tasks(for_training=True)
        results = run_pass([minibatch.replay], setup.chunks, setup.head, tasks, loss=loss.with_kl, forward_only=False)
        self.trained += 1
        if loss.kl_terms and setup.chunks.counts_tokens:
            self._kl_loss.add(kl_loss=loss.coef * torch.stack(loss.kl_terms).double())
        loss.check_token_counts(setup.chunks, has_weighted_mask=self._survey.has_weighted_mask)
        return results.reports

    def validate(self) -> list[Any]:
        """Run forward alone, with the user's loss as it is, and return what Megatron's schedule returns."""
        setup = self._setup
        (minibatch,) = self.minibatches
        loss = Loss(setup, minibatch, self._term, on_start_weights=True)
        tasks = loss.tasks(for_training=False)
        return run_pass([minibatch.replay], setup.chunks, setup.head, tasks, loss=loss.without_kl).reports

    def finish(self, controller: KLController) -> dict[str, float | None]:
        """Show the batch's KL to `controller`, and return the metrics besides its own. Its `step` comes after this."""
        self.release_teacher()
        setup = self._setup
        metrics = measure(
            self._microbatches,
            controller,
            chunks=setup.chunks,
            settings=setup.settings,
            term=self._term,
            has_sampler_logprobs=self._survey.has_sampler_logprobs,
        )
        if self.trained:
            metrics["kl/loss"] = self._kl_loss.reduce()["kl_loss"] / self.trained
        return metrics

    def release_teacher(self) -> None:
        """Free the reference's hidden states and head, once no further pass will come."""
        for micro in self._microbatches:
            micro.teacher = None
