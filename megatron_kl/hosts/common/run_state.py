"""An RL host keeps its own loss, and gets the coefficient, the reference and the KL term from a RunState."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_kl._support import announce
from megatron_kl.distributed import groups
from megatron_kl.hosts.common.domain_file import DomainFile, read_domain_file
from megatron_kl.hosts.common.first_step import FirstStep
from megatron_kl.hosts.common.noise import refuse_known_noise
from megatron_kl.hosts.common.rollout_batch import Logprobs, Phase, RolloutBatch
from megatron_kl.hosts.common.sample_plan import SamplePlan
from megatron_kl.hosts.common.settings import check_weights_can_be_swapped, host_term, kl_settings
from megatron_kl.mcore.domains import NO_KL, Domain, read_domains
from megatron_kl.mcore.head.deferred import DeferredHead
from megatron_kl.mcore.head.teacher import Teacher
from megatron_kl.mcore.model.chunks import Chunks, Model
from megatron_kl.mcore.reference_state import ReferenceState
from megatron_kl.mcore.state import KLState
from megatron_kl.mcore.swap import ModelReference
from megatron_kl.ops.request import Request, Scores
from megatron_kl.rl.controllers import AdaptiveKLController, make_controller
from megatron_kl.rl.schedules import make_schedule
from megatron_kl.settings import HostSettings, KLSettings


class ControllerInput(NamedTuple):
    """A controller observes these values of each token. A dense divergence has no ratios."""

    kl: Tensor
    log_ratio: Tensor | None = None
    importance_ratio: Tensor | None = None


def measure_samples(
    kl: Tensor,
    *,
    logprobs: Tensor,
    ref_logprobs: Tensor,
    sampler_logprobs: Tensor | None,
    for_zieglers_rule: Tensor | bool,
) -> ControllerInput:
    """Add the ratios to `kl`, which is an estimator's value at the policy's `logprobs` of sampled tokens.

    Ziegler's rule answers the plain mean, so the tokens that go to it get their importance ratio in `kl` itself.
    """
    log_ratio = logprobs.float() - ref_logprobs
    if sampler_logprobs is None:
        return ControllerInput(kl, log_ratio)
    ratio = (logprobs.float() - sampler_logprobs).exp()
    if isinstance(for_zieglers_rule, Tensor):
        kl = torch.where(for_zieglers_rule, kl * ratio, kl)
        return ControllerInput(kl, log_ratio, torch.where(for_zieglers_rule, 1, ratio))
    return ControllerInput(kl * ratio, log_ratio) if for_zieglers_rule else ControllerInput(kl, log_ratio, ratio)


def _domains(file: DomainFile, settings: HostSettings, *, chunks: Chunks, reference: ReferenceState) -> list[Domain]:
    """Domains that name the same checkpoint share one teacher."""
    if not file.settings:
        return []
    references: dict[str | None, ReferenceState] = {None: reference}
    teachers: list[ModelReference] = []
    fixed = KLSettings(kl_snapshot_dir=settings.kl_snapshot_dir)
    for folder in dict.fromkeys(filter(None, file.teachers.values())):
        check_weights_can_be_swapped(chunks)
        teacher = ModelReference(chunks, fixed, checkpoint=folder, vocab_size=settings.kl_vocab_size, others=teachers)
        teachers.append(teacher)
        references[folder] = ReferenceState(teacher)
    return [
        Domain(name=name, controller=make_controller(own, chunks.world), reference=references[file.teachers[name]])
        for name, own, _ in read_domains(file.settings, settings, sources=())
    ]


class RunState(KLState):
    """A RunState lasts for a job. Without a schedule in `settings`, the host's own reference stays in use.

    Args:
        host_coef: It is the default of `kl_coef`.
        placement: The host puts its KL in the "loss" or in the "reward", or with None not in this process.
        host_reset_interval: The host resets its own reference this often, and a snapshot of ours follows that.
    """

    def __init__(
        self,
        model: Model,
        settings: HostSettings,
        *,
        host_coef: float,
        placement: str | None,
        host_reset_interval: int | None = None,
    ) -> None:
        chunks = Chunks(model)
        wants_kl = bool(kl_settings(settings))
        if wants_kl:
            refuse_known_noise(chunks, in_loss=placement == "loss")
        if settings.kl_coef is None:
            settings = dataclasses.replace(settings, kl_coef=host_coef)
        if host_reset_interval:
            settings = dataclasses.replace(settings, kl_ref_reset_interval=host_reset_interval)
        schedule = make_schedule(settings).chosen()
        rolling = None
        if schedule:
            check_weights_can_be_swapped(chunks)
            rolling = ModelReference(chunks, settings)
        own_reference = ReferenceState(rolling)
        self.domain_file = read_domain_file(settings.kl_domains)
        domains = _domains(self.domain_file, settings, chunks=chunks, reference=own_reference)
        super().__init__(chunks, settings, reference=own_reference, domains=domains)
        self.term = None if placement is None else host_term(settings, placement=placement)
        self.is_dense = self.term is not None and self.term.dense
        self.first_step = FirstStep(chunks, pending=wants_kl and placement == "loss" and self.host_coef > 0)
        self.deferred: DeferredHead | None = None
        self._vocab_size = settings.kl_vocab_size
        self._teacher = Teacher(borrowed=True)
        reference = f"the reference rolls by {schedule}" if schedule else "the host's reference"
        if not domains:
            announce(f"active, with {type(self.controller).__name__} from {self.controller.value:g}, and {reference}.")
        for domain in domains:
            controller = f"{type(domain.controller).__name__} from {domain.controller.value:g}"
            teacher = self.domain_file.teachers[domain.name]
            announce(f"active in the domain {domain.name}, with {controller}, and {teacher or reference}.")

    @property
    def host_coef(self) -> float:
        """This goes into the host's loss. `SamplePlan.weights` scales it down to each domain's own."""
        return max(self.coefs())

    def coef_metrics(self) -> dict[str, float]:
        by_domain = {f"kl/{domain.name}/coef": domain.controller.value for domain in self.domains}
        return by_domain or {"kl/coef": self.controller.value}

    def references(self) -> list[ReferenceState]:
        """Return the references that score a batch, each once."""
        return list(dict.fromkeys(domain.reference for domain in self.domains)) or [self.reference]

    def plan_samples(
        self, *, masks: Sequence[Tensor], sources: Sequence[object], column: str, steps: Sequence[Sequence[int]]
    ) -> SamplePlan:
        """Plan a rollout batch, on every rank. `column` is the host's name for a sample's source."""
        with groups.failing_together(self.chunks.world):
            domain_ids = self.domain_file.domain_ids(sources, column=column)
        return SamplePlan(self, self.term, masks=masks, domain_ids=domain_ids, steps=steps)

    def take_over_head(self) -> DeferredHead:
        """Try our head out, on every rank, and return it. A job that keeps the host's own head never calls this."""
        with groups.failing_together(self.chunks.world):
            self.deferred = DeferredHead(self.chunks, self.settings, vocab_size=self._vocab_size)
        return self.deferred

    @contextlib.contextmanager
    def reference_pass(
        self, batch: RolloutBatch, reference: ReferenceState | None = None, *, advance: bool = True
    ) -> Iterator[None]:
        """Surround the host's pass on a reference, by default the job's. One of ours needs the policy in the model.

        `advance` moves the reference on at once, for a host that may save before the batch's last optimizer step.
        """
        reference = reference or self.reference
        self._teacher = Teacher(borrowed=True)
        with batch.running(Phase.REFERENCE):
            if reference.rolling is None:
                yield
                return
            with reference.weights(advance=advance), self.chunks.leaving_no_trace():
                yield

    @contextlib.contextmanager
    def optimizer_step(self, batch: RolloutBatch, *, advice: str) -> Iterator[None]:
        """Surround one of the host's steps, on every rank. `advice` says how its loss must use the KL term."""
        with batch.running(Phase.TRAINING), self.first_step.checking(advice=advice):
            yield

    def score_slice(self, batch: RolloutBatch, stand_in: Tensor, request: Request, *, tokens: Tensor) -> Scores:
        """Call `DeferredHead.score_slice`. For a dense divergence, the rows of `tokens` pair up the two passes."""
        assert self.deferred is not None and self.deferred.held is not None
        if self.is_dense and batch.phase is Phase.REFERENCE:
            self._teacher.keep_rows(self.deferred.held.head_input, tokens)
        if self.is_dense and batch.phase is Phase.TRAINING:
            assert self.term is not None
            request = request._replace(estimator=self.term.estimator, jsd_beta=self.term.jsd_beta)
            return self.deferred.score_slice(stand_in, request, teacher=self._teacher.rows(tokens))
        return self.deferred.score_slice(stand_in, request)

    def observe_micro_batch(
        self,
        batch: RolloutBatch,
        logprobs: Logprobs,
        mask: Tensor,
        *,
        host_estimator: Callable[[Tensor, Tensor], Tensor],
        dense_kl: Tensor | None = None,
        seq_tokens: Tensor | None = None,
        domain_ids: Tensor | None = None,
        split_over_cp: bool = False,
    ) -> None:
        """Inside `optimizer_step`, show the controller and the first step's check what the loss saw.

        `host_estimator(logprobs, ref_logprobs)` is the host's own formula. `KLState.observe` explains the rest.
        """
        if not batch.in_first_epoch:  # later epochs have the same tokens
            return
        if domain_ids is not None:
            mask = (mask != 0) & (domain_ids != NO_KL)
        if dense_kl is None:
            policy = batch.policy_logprobs(logprobs)
            assert policy is not None
            estimator = host_estimator if self.term is None else self.term.estimate
            measured = measure_samples(
                estimator(policy, logprobs.reference),
                logprobs=policy,
                ref_logprobs=logprobs.reference,
                sampler_logprobs=logprobs.sampler,
                for_zieglers_rule=self._follows_zieglers_rule(domain_ids),
            )
        else:
            measured = ControllerInput(dense_kl.detach())
        self.observe(
            mask=mask, seq_tokens=seq_tokens, domain_ids=domain_ids, split_over_cp=split_over_cp, **measured._asdict()
        )
        has_same_weights = batch.old_is_policy and batch.steps == 0
        self.first_step.count(mask, logprobs=logprobs.current, old_logprobs=logprobs.old if has_same_weights else None)

    def _follows_zieglers_rule(self, domain_ids: Tensor | None) -> Tensor | bool:
        if not self.domains:
            return isinstance(self.controller, AdaptiveKLController)
        assert domain_ids is not None
        found = torch.zeros_like(domain_ids, dtype=torch.bool)
        for index, domain in enumerate(self.domains):
            if isinstance(domain.controller, AdaptiveKLController):
                found |= domain_ids == index
        return found

    def finish_batch(self, batch: RolloutBatch) -> dict[str, float]:
        """Call `finish`, for a host whose `kl_fraction` goes through the batch's plan."""
        if batch.plan is None or self.settings.kl_fraction == 1:
            return self.finish(updated=batch.updated)
        counts = batch.plan.count_sequences()
        return self.finish(updated=batch.updated, num_sequences=sum(counts), by_domain=counts if self.domains else None)

    def finish(
        self, updated: bool = True, *, num_sequences: int | None = None, by_domain: Sequence[int] | None = None
    ) -> dict[str, float]:
        """End the rollout batch on every rank, and return those of its metrics that exist."""
        self.controller.group = dist.group.WORLD  # some hosts rebuild their groups
        metrics = super().finish(updated, num_sequences=num_sequences, by_domain=by_domain)
        return {name: value for name, value in metrics.items() if value is not None}
