"""In verl's workers, these hooks run the references: verl's own, a rolling one, and the domains' teachers."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from torch import Tensor

from megatron_kl._support import patched
from megatron_kl.distributed import groups
from megatron_kl.hosts.common.domain_file import DomainFile, read_domain_file
from megatron_kl.hosts.common.patch_points import Original, PatchPoint
from megatron_kl.hosts.common.rollout_batch import Phase
from megatron_kl.hosts.common.run_state import RunState
from megatron_kl.hosts.common.settings import (
    reference_settings,
    sample_setting,
)
from megatron_kl.hosts.verl import samples
from megatron_kl.hosts.verl.head import ENGINE, HeadHooks, is_critic
from megatron_kl.settings import HostSettings

LM_ENGINE = "MegatronEngineWithLMHead"


class ReferenceHooks(HeadHooks):
    def __init__(self, settings: HostSettings) -> None:
        super().__init__(settings)
        self._actor: Any = None  # its engine
        self._config: Any = None  # its worker's
        self._loss_config: Any = None
        self._adapters_are_off = False
        self._scored_tokens: list[bytes] = []  # of the samples that the batch's plan is for

    @functools.cached_property
    def _domain_file(self) -> DomainFile:
        return read_domain_file(self.settings.kl_domains)

    def _needs_actor(self) -> str | None:
        """Name a setting, if any, under which the reference's pass needs the actor in its own process."""
        return "a rolling reference" if reference_settings(self.settings) else sample_setting(self.settings)

    def _another_worker(self) -> ValueError:
        return ValueError(f"{self._needs_actor()} needs verl's reference and actor in the same worker")

    def _is_replaced(self, engine: Any) -> bool:
        """Return whether `engine` is verl's reference, and only ours run, in the actor's model."""
        only_ours = reference_settings(self.settings) or self._domain_file.has_only_teachers
        return bool(engine.engine_config.forward_only and not is_critic(engine) and only_ours)

    def initialize(self, original: Original, engine: Any) -> None:
        """A reference that never runs gets no model, so that verl has nothing to keep, load or offload."""
        if self._is_replaced(engine):
            engine.module = []
            engine.optimizer = engine.lr_scheduler = None
        else:
            original()

    def _actor_state(self) -> RunState:
        """Return the state. It is made at its first use, when the actor's model is on its device and loaded."""
        if self.state is not None:
            return self.state
        settings = self.settings
        placement = "loss" if getattr(self._loss_config, "use_kl_loss", False) else None
        if placement is None:  # then any coefficient is the driver's
            settings = dataclasses.replace(
                settings, kl_coef=0.0, kl_target=None, kl_horizon=None, kl_min_coef=None, kl_max_coef=None
            )
        host_coef = getattr(self._loss_config, "kl_loss_coef", 0.0)
        return self.register_state(RunState(self._actor.module, settings, host_coef=host_coef, placement=placement))

    def _read_teachers(self) -> None:
        """Do so at start-up, so that a fault or a lack of memory doesn't wait for the first rollout."""
        if self._actor.peft_cls is not None:
            raise ValueError("a domain's ref_checkpoint is swapped into the actor's weights, which LoRA doesn't allow")
        with self._actor.eval_mode():
            self._actor_state()

    @contextlib.contextmanager
    def disable_adapter(self, original: Original, engine: Any) -> Iterator[None]:
        """With LoRA, verl's reference is the actor with its adapters off. A rolling one is its earlier adapters."""
        is_rolling = engine is self._actor and reference_settings(self.settings)
        with contextlib.nullcontext() if is_rolling else original(), patched(self, _adapters_are_off=True):
            yield

    def infer_batch(self, original: Original, engine: Any, *, data: Any) -> Any:
        if engine is self._actor and not self._adapters_are_off:
            with self._batch.running(Phase.OLD_LOGPROBS):
                return original()
        is_reference = engine is self._actor or (engine.engine_config.forward_only and not is_critic(engine))
        if not is_reference or not self._needs_actor():
            return original()
        if self._actor is None:
            raise self._another_worker()
        swaps = reference_settings(self.settings) or self._domain_file.has_teachers
        with self._actor.eval_mode() if swaps and engine is not self._actor else contextlib.nullcontext():
            return self._run_references(original, data, hosts_engine=engine)

    def _run_references(self, original: Original, data: Any, *, hosts_engine: Any) -> Any:
        """A reference moves on only with the actor's update, and a critic's warm-up has none."""
        from verl.utils import tensordict_utils

        def infer(engine: Any, *, data: Any) -> Any:
            # The batch has to name the head that its model was built with.
            tensordict_utils.assign_non_tensor(data, use_fused_kernels=engine.engine_config.use_fused_kernels)
            return original(self=engine, data=data)

        state = self._actor_state()
        state.discard()
        if not sample_setting(self.settings):
            with state.reference_pass(self._batch, advance=False):
                return infer(self._actor, data=data)
        data = samples.numbered(data)
        self._scored_tokens = samples.tokens_of(data)
        plan = self._batch.plan = state.plan_samples(
            masks=samples.masks_of(data),
            sources=samples.sources_of(data),
            column="data_source",
            steps=samples.first_epochs_steps(len(data), config=self._config, engine=self._actor),
        )
        logprobs: dict[int, Tensor] = {}
        for reference in state.references():
            engine = hosts_engine if reference.rolling is None else self._actor
            with plan.collecting(reference), state.reference_pass(self._batch, reference, advance=False):
                own = plan.scored_by(reference)
                logprobs |= samples.score_some(functools.partial(infer, engine), data, own, plan=plan, engine=engine)
        return samples.as_outputs(logprobs, data)

    def _as_planned(self, data: Any) -> Any:
        """Number the samples that the actor gets, which must be those of the reference's pass, on every rank."""
        setting = sample_setting(self.settings)
        if setting is None or samples.numbers_of(data) is not None:
            return data
        with groups.failing_together(dist.group.WORLD):
            if self._batch.plan is None or samples.tokens_of(data) != self._scored_tokens:
                raise ValueError(
                    f"{setting} needs each rank to train on the samples that its reference has just scored, in the "
                    "same order, and this trainer gives it others"
                )
            self._batch.plan.check_masks(samples.masks_of(data))
        return samples.numbered(data)


PATCH_POINTS = [
    PatchPoint(ENGINE, f"{LM_ENGINE}.initialize", ReferenceHooks.initialize),
    PatchPoint(ENGINE, f"{LM_ENGINE}.disable_adapter", ReferenceHooks.disable_adapter),
    PatchPoint(ENGINE, f"{LM_ENGINE}.infer_batch", ReferenceHooks.infer_batch),
]
