"""Which passes a rollout batch needs, and in which order."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_kl.mcore.model.modes import Modes
from megatron_kl.mcore.state import KLState
from megatron_kl.mcore.step.checks import check_extra_passes, term_for_batch
from megatron_kl.mcore.step.loss import Loss
from megatron_kl.mcore.step.measurements import mean_kl_to_old, measure
from megatron_kl.mcore.step.microbatch import MiniBatch, policy_scores
from megatron_kl.mcore.step.passes import run_pass
from megatron_kl.mcore.step.placement import place_penalties
from megatron_kl.mcore.step.setup import Setup, policy_task
from megatron_kl.mcore.step.survey import Survey
from megatron_kl.rl.meters import Totals


class _TrainingPass(NamedTuple):
    old_and_new: list[tuple[Tensor, Tensor]]
    num_tokens: int


class RolloutBatch:
    """Each token is measured once, by the policy's first pass over it. Every method is a collective.

    Attributes:
        modes: The modules' modes in its scoring passes.
    """

    def __init__(self, setup: Setup, survey: Survey) -> None:
        self.minibatches = survey.minibatches
        self.modes: Modes = {}
        self.sequences_by_domain = survey.sequences_by_domain
        self.has_own_view = survey.has_own_view
        self._setup = setup
        self._survey = survey
        self._microbatches = [micro for minibatch in self.minibatches for micro in minibatch.microbatches]
        precomputed = setup.references.precomputed
        # Validation data may come without the precomputed reference or the domains that the training data has.
        has_domains = "domain_ids" in survey.passed or not setup.state.domains
        self._has_reference = setup.references.is_kept and has_domains and (survey.has_reference or not precomputed)
        self._term = setup.term
        self._assignments = None
        if self._has_reference:
            self._term = term_for_batch(setup.term, setup.settings, passed=survey.passed, precomputed=precomputed)
            self._assignments = setup.references.assign(survey)
        # Without the sampler's logprobs, the policy ratio's anchor has to come from the starting weights.
        self._needs_anchors = setup.settings.recompute_old_logprobs or not survey.has_sampler_logprobs
        self._reference_is_policy = False
        self._unmeasured: list[MiniBatch] = []
        self._kl_loss = Totals(["kl_loss"], setup.chunks.world)
        self._passes: list[_TrainingPass] = []

    @property
    def trained(self) -> int:
        """Count the optimizer steps that it has had."""
        return len(self._passes)

    def score_reference(self, *, held_out: bool, may_stand_in: bool) -> None:
        """Run the reference's pass. It forgets what earlier passes on the policy have measured.

        Args:
            held_out: Whether to leave the regularizer's state as it is.
            may_stand_in: Whether the pass may also serve as the policy's, if the reference has the same weights.
        """
        setup = self._setup
        if self._has_reference:
            setup.references.score(self._survey, self._assignments, dense=self._term.dense, held_out=held_out)
        is_whole = self._has_reference and self._assignments is None and setup.settings.kl_fraction == 1
        self._reference_is_policy = (
            may_stand_in and is_whole and not self._term.dense and setup.references.own.is_policy()
        )
        self.modes = setup.chunks.modes()
        self._unmeasured = list(self.minibatches)
        for micro in self._microbatches:
            micro.measured = None

    def prepare_losses(self) -> None:
        """Score the starting weights as far as the losses need that, and place the penalties."""
        settings = self._setup.settings
        acts = any(self._setup.state.coefs())
        has_source = settings.kl_source == "learner" or self._survey.has_sampler_logprobs
        has_penalties = self._term.placement != "loss" and acts and self._has_reference and has_source
        if has_penalties and settings.kl_source == "learner":
            self.score_start_weights()
        elif self._needs_anchors:
            # The first optimizer step runs on the starting weights anyway, and measures itself.
            self.score_start_weights(skip=self.minibatches[0])
        if has_penalties:
            place_penalties(self._microbatches, self._setup.state, settings, term=self._term)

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
        self._passes.append(_TrainingPass(old_and_new=loss.old_and_new, num_tokens=minibatch.num_tokens))
        if loss.kl_terms and setup.chunks.counts_tokens:
            self._kl_loss.add(kl_loss=loss.coef * torch.stack(loss.kl_terms).double())
        loss.check_token_counts(setup.chunks, has_weighted_mask=self._survey.has_weighted_mask)
        return results.reports

    def kl_to_old(self, *, latest: bool) -> float:
        """Return the mean k3 from the old policy, over the latest training pass or over all of them."""
        passes = self._passes[-1:] if latest else self._passes
        pairs = [pair for each in passes for pair in each.old_and_new]
        return mean_kl_to_old(pairs, self._setup.chunks, num_tokens=sum(each.num_tokens for each in passes))

    def validate(self) -> list[Any]:
        """Run forward alone, with the user's loss as it is, and return what Megatron's schedule returns."""
        setup = self._setup
        (minibatch,) = self.minibatches
        loss = Loss(setup, minibatch, self._term, on_start_weights=True)
        tasks = loss.tasks(for_training=False)
        return run_pass([minibatch.replay], setup.chunks, setup.head, tasks, loss=loss.without_kl).reports

    def finish(self, state: KLState) -> dict[str, float | None]:
        """Show the batch's KL to `state`, and return the metrics besides its own. Its `finish` comes after this."""
        self.release_teacher()
        setup = self._setup
        metrics = measure(
            self._microbatches,
            state,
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
            micro.parts = None
