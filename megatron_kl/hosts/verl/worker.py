"""In verl's workers, these hooks serve the KL in the loss and the rolling reference, and save their state."""

import contextlib
import dataclasses
import functools
import inspect
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from megatron_kl.hosts.common import saving
from megatron_kl.hosts.common.noise import refuse_known_noise
from megatron_kl.hosts.common.patch_points import Original, PatchPoint
from megatron_kl.hosts.common.rollout_batch import Phase, RolloutBatch
from megatron_kl.hosts.common.run_state import RunState
from megatron_kl.hosts.common.settings import (
    check_coefficient,
    host_term,
    kl_settings,
    reference_settings,
    term_settings,
)
from megatron_kl.hosts.verl import checks
from megatron_kl.hosts.verl.head import ENGINE, HeadHooks, is_critic
from megatron_kl.hosts.verl.loss import LOSSES, KLLoss, config_of
from megatron_kl.mcore.model.chunks import Chunks
from megatron_kl.settings import HostSettings

_LM = "MegatronEngineWithLMHead"
_WORKERS = "verl.workers.engine_workers"
_DETACHED_WORKERS = "verl.experimental.separation.engine_workers"
_ADVICE = "the loss must add kl_loss_coef times verl's kl_penalty, as verl's ppo_loss does"
_ANOTHER_WORKER = "a rolling reference needs verl's reference and actor in the same worker"


class WorkerHooks(HeadHooks):
    def __init__(self, settings: HostSettings) -> None:
        super().__init__(settings)
        self._actor: Any = None  # its engine
        self._loss_config: Any = None
        self._has_sampler_logprobs = True
        self._batch = RolloutBatch()

    def init_model(self, original: Original, worker: Any) -> Any:
        if "ref" in worker.role and "actor" not in worker.role and reference_settings(self.settings):
            raise ValueError(_ANOTHER_WORKER)
        if "actor" in worker.role:
            self._has_sampler_logprobs = checks.has_sampler_logprobs(worker.config.rollout)
        return original()

    def init_engine(self, original: Original, engine: Any) -> None:
        original()
        if is_critic(engine):
            return
        self.choose_head(engine)
        if not engine.engine_config.forward_only:
            self._actor = engine

    def _is_replaced(self, engine: Any) -> bool:
        """Return whether `engine` is verl's reference, and a rolling one runs in the actor's model instead."""
        return bool(engine.engine_config.forward_only and not is_critic(engine) and reference_settings(self.settings))

    def initialize(self, original: Original, engine: Any) -> None:
        """A reference that never runs gets no model, so that verl has nothing to keep, load or offload."""
        if self._is_replaced(engine):
            engine.module = []
            engine.optimizer = engine.lr_scheduler = None
        else:
            original()

    def set_loss_fn(self, original: Original, worker: Any, *, loss_fn: Any) -> Any:
        engine = worker.engine
        config = config_of(loss_fn)
        if engine is self._actor:
            if kl_settings(self.settings):
                self._check_actor(worker, loss_fn)
            self._loss_config = config
        if hasattr(config, "use_kl_loss"):  # the actor's loss, on any engine
            strategy = "megatron" if engine is self._actor else engine.engine_config.strategy
            checks.check_job(self.settings, engine=strategy, in_loss=config.use_kl_loss, in_reward=None)
            self.can_fuse({f"the engine {strategy}": strategy != "megatron"})
            if config.use_kl_loss:
                check_coefficient(self.settings, host_coef=config.kl_loss_coef, host_option="kl_loss_coef")
                host_term(self.settings, placement="loss")  # for its warning
        return original()

    def _check_actor(self, worker: Any, loss_fn: Any) -> None:
        settings = self.settings
        in_loss = getattr(config_of(loss_fn), "use_kl_loss", False)
        if self.unknown_model is not None:
            raise checks.refusal(settings, self.unknown_model)
        if hasattr(worker, "forward_backward"):
            raise checks.refusal(
                settings,
                f"{type(worker).__name__} leaves the training step to its client, so it has no rollout batches in "
                "which to apply that. MEGATRON_KL=1 gives it the fused head.",
            )
        if getattr(loss_fn, "func", None) is sys.modules[LOSSES].sft_loss:
            raise checks.refusal(settings, "verl's SFT trainer has no KL term. MEGATRON_KL=1 gives it the fused head.")
        # Trinity-RFT's loss is an object with a KL term of its own, and its reward never calls verl's either.
        is_object = not isinstance(loss_fn, functools.partial) and not inspect.isroutine(loss_fn)
        drops_term = getattr(self._loss_config, "use_kl_loss", False) and not in_loss
        if term_settings(settings) and (is_object or drops_term):
            raise checks.refusal(
                settings,
                f"the loss is a {type(loss_fn).__name__}, whose KL term megatron-kl can't reach. "
                "Use that trainer's own KL settings: the fused head works with them.",
            )
        if (distilling := getattr(loss_fn, "keywords", {}).get("distillation_config")) is not None:
            checks.check_distillation(settings, distilling.distillation_loss)
        if hasattr(worker.engine, "module"):  # a trainer may build its model later
            refuse_known_noise(Chunks(worker.engine.module), in_loss=in_loss)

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

    def _rolling_reference_pass(self) -> contextlib.AbstractContextManager[None]:
        """The reference moves on only with the actor's update, and a critic's warm-up has none."""
        state = self._actor_state()
        state.discard()
        return state.reference_pass(self._batch, advance=False)

    @contextlib.contextmanager
    def disable_adapter(self, original: Original, engine: Any) -> Iterator[None]:
        """With LoRA, verl's reference is the actor with its adapters off. A rolling one is its earlier adapters."""
        if engine is self._actor and reference_settings(self.settings):
            with self._rolling_reference_pass():
                yield
        else:
            with original(), self._batch.running(Phase.REFERENCE):
                yield

    def infer_batch(self, original: Original, engine: Any, *, data: Any) -> Any:
        from verl.utils import tensordict_utils

        if engine is self._actor and self._batch.phase is not Phase.REFERENCE:
            with self._batch.running(Phase.OLD_LOGPROBS):
                return original()
        if not self._is_replaced(engine):
            return original()
        if self._actor is None:
            raise ValueError(_ANOTHER_WORKER)
        # The batch has to name the head that its model was built with.
        tensordict_utils.assign_non_tensor(data, use_fused_kernels=self._actor.engine_config.use_fused_kernels)
        with self._actor.eval_mode(), self._rolling_reference_pass():
            return original(self=self._actor)

    def restore_model_from_cpu(self, original: Original, _worker: Any) -> Any:
        """The asynchronous trainers score the old policy on earlier weights, and then put the current ones back."""
        self._batch.scored.clear()
        return original()

    def train_mini_batch(self, original: Original, worker: Any, *, data: Any) -> Any:
        if worker.engine is self._actor:
            self._batch.num_samples = self._batch.samples_trained + len(data)
        return original()

    def forward_backward_batch(self, original: Original, engine: Any, *, forward_only: bool) -> Any:
        is_training = engine is self._actor and not forward_only
        if is_training and self._batch.phase is not Phase.TRAINING and kl_settings(self.settings):
            raise checks.refusal(self.settings, "this job trains without the engine's train_batch, where that acts")
        return original()

    def train_batch(self, original: Original, engine: Any, *, data: Any, loss_function: Any) -> Any:
        from verl.utils import tensordict_utils

        if engine is not self._actor or self.unknown_model is not None:
            return original()
        if kl_settings(self.settings) and "ref_log_prob" not in data.keys():  # noqa: SIM118
            raise checks.refusal(self.settings, "this job scores no reference: switch its KL on")
        state = self._actor_state()
        in_loss = getattr(config_of(loss_function), "use_kl_loss", False)
        with state.optimizer_step(self._batch, advice=_ADVICE):
            if in_loss:
                loss = KLLoss(state, data, loss_function, has_sampler_logprobs=self._has_sampler_logprobs)
                outputs = original(data=loss.data, loss_function=loss.function)
                loss.observe(self._batch)
            else:
                outputs = original()
        self._batch.count_step(updated=True, num_samples=len(data))  # verl raises where Megatron skips a step
        # verl marks a rollout batch's last optimizer step for its learning-rate schedule.
        if tensordict_utils.get(data, key="update_lr_scheduler", default=False):
            metrics = state.finish(updated=self._batch.updated)
            self._batch = RolloutBatch()
            if engine.is_mp_src_rank_with_outputs():
                shown = {name: [value] for name, value in metrics.items() if in_loss or name == "kl/ref_step"}
                outputs["metrics"].update(shown)
        return outputs

    def save_engine(self, original: Original, engine: Any, *, local_path: str) -> Any:
        if engine is self._actor and self.state is not None:
            self.state.discard()  # in a critic's warm-up, the reference has scored a batch that the actor never gets
            saving.save_beside(self.state, local_path)
        return original()

    def load_engine(self, original: Original, engine: Any, *, local_path: str | None) -> Any:
        if engine is self._actor and local_path is not None:
            self.state = None
            self.resumed_from = str(Path(local_path) / saving.OWN_FOLDER)
        return original()


PATCH_POINTS = [
    PatchPoint(ENGINE, f"{_LM}.__init__", WorkerHooks.init_engine),
    PatchPoint(ENGINE, f"{_LM}.initialize", WorkerHooks.initialize),
    PatchPoint(ENGINE, f"{_LM}.disable_adapter", WorkerHooks.disable_adapter),
    PatchPoint(ENGINE, f"{_LM}.infer_batch", WorkerHooks.infer_batch),
    PatchPoint(ENGINE, f"{_LM}.forward_backward_batch", WorkerHooks.forward_backward_batch),
    PatchPoint(ENGINE, f"{_LM}.train_batch", WorkerHooks.train_batch),
    PatchPoint(ENGINE, f"{_LM}.save_checkpoint", WorkerHooks.save_engine),
    PatchPoint(ENGINE, f"{_LM}.load_checkpoint", WorkerHooks.load_engine),
    PatchPoint(_WORKERS, "ActorRolloutRefWorker.init_model", WorkerHooks.init_model),
    PatchPoint(_WORKERS, "TrainingWorker.set_loss_fn", WorkerHooks.set_loss_fn),
    PatchPoint(_WORKERS, "TrainingWorker.train_mini_batch", WorkerHooks.train_mini_batch),
    PatchPoint(_DETACHED_WORKERS, "DetachActorWorker.restore_model_from_cpu", WorkerHooks.restore_model_from_cpu),
    PatchPoint(LOSSES, "sft_loss"),
    PatchPoint(LOSSES, "kl_penalty", parameters=("logprob", "ref_logprob", "kl_penalty")),
]
