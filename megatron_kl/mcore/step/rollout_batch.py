"""Which passes on the policy's weights a rollout batch needs, and when."""

import dataclasses

from megatron_kl.mcore.step.measurements import Measurements
from megatron_kl.mcore.step.microbatch import MiniBatch
from megatron_kl.mcore.step.placement import place_penalties
from megatron_kl.mcore.step.policy_passes import LossPass, Policy, start_pass
from megatron_kl.mcore.step.survey import Survey
from megatron_kl.rl.controllers import KLController


class RolloutBatch:
    """A batch after the reference's pass. Each token is measured once, on the weights that the batch starts with.

    Args:
        has_reference: Whether there is a KL to measure.
        reference_is_policy: Whether the reference's pass ran on the policy's present weights.
        meter: Gets the KL of a held-out batch, in place of the controller.
    """

    def __init__(
        self,
        policy: Policy,
        survey: Survey,
        *,
        has_reference: bool,
        reference_is_policy: bool,
        meter: KLController | None = None,
    ) -> None:
        self.survey = survey
        self.minibatches = survey.minibatches
        self.trained = 0  # optimizer steps so far
        self._policy = policy
        self._chunks = policy.state.chunks
        self._has_sampler_logprobs = survey.has_sampler_logprobs
        self._has_reference = has_reference
        self.modes = self._chunks.modes()  # in which its scoring passes run
        self._reference_is_policy = reference_is_policy
        self._measurements = Measurements(policy.state, policy.settings, policy.term, controller=meter)
        self._unmeasured = list(self.minibatches)

    def prepare(self) -> None:
        """Score the starting weights as far as the losses need that, and place the penalties."""
        settings = self._policy.settings
        coef = self._policy.state.controller.value
        has_source = settings.kl_source == "learner" or self._has_sampler_logprobs
        penalised = self._policy.term.placement != "loss" and coef > 0 and self._has_reference and has_source
        if penalised and settings.kl_source == "learner":
            self.measure()
        # The first optimizer step runs on the starting weights anyway, and measures itself.
        self.measure(but=self.minibatches[0])
        if penalised:
            place_penalties(self.minibatches, self._chunks, settings, term=self._policy.term, coef=coef)

    def measure(self, *, but: MiniBatch | None = None) -> None:
        """Run the start passes that are still due. The model must hold the starting weights."""
        anchors_are_given = self._has_sampler_logprobs and not self._policy.settings.recompute_old_logprobs
        if anchors_are_given and not self._has_reference:
            return
        due = [each for each in self._unmeasured if each is not but]
        if not due:
            return
        with self._chunks.leaving_no_trace():
            for minibatch in due:
                start_pass(self._policy, minibatch, self._measurements, reference_is_policy=self._reference_is_policy)
                self._unmeasured.remove(minibatch)

    def training_pass(self, minibatch: MiniBatch) -> LossPass:
        """A collective. Before the first optimizer step, it measures whatever that step's own pass won't."""
        is_first = self.trained == 0
        is_start = is_first and minibatch in self._unmeasured
        if is_first:
            self.measure(but=minibatch)
        return LossPass(self._policy, minibatch, self._measurements, is_start=is_start, forward_only=False)

    def forward_only_pass(self) -> LossPass:
        (minibatch,) = self.minibatches
        is_start = minibatch in self._unmeasured
        return LossPass(self._policy, minibatch, self._measurements, is_start=is_start, forward_only=True)

    def forget_scores(self) -> None:
        """So that its minibatches can be scored again."""
        for minibatch in self.minibatches:
            minibatch.microbatches[:] = [dataclasses.replace(micro, start=None) for micro in minibatch.microbatches]

    def finish(self) -> dict[str, float | None]:
        """Show the KL to the controller or the meter, and return the other metrics. A collective."""
        self.release()
        return self._measurements.finish(optimizer_steps=max(self.trained, 1), mismatch=self._has_sampler_logprobs)

    def release(self) -> None:
        """No further pass will come."""
        for minibatch in self.minibatches:
            minibatch.release_teacher()
