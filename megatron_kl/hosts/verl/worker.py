"""In verl's workers, these hooks check the actor, serve the KL in its loss, and save our state."""

import functools
import inspect
import sys
from pathlib import Path
from typing import Any

from megatron_kl.hosts.common import saving
from megatron_kl.hosts.common.noise import refuse_known_noise
from megatron_kl.hosts.common.patch_points import Original, PatchPoint
from megatron_kl.hosts.common.rollout_batch import Phase, RolloutBatch
from megatron_kl.hosts.common.settings import (
    check_coefficient,
    check_teachers,
    host_term,
    kl_settings,
    term_settings,
)
from megatron_kl.hosts.verl import checks
from megatron_kl.hosts.verl.head import ENGINE, is_critic
from megatron_kl.hosts.verl.loss import LOSSES, KLLoss, config_of
from megatron_kl.hosts.verl.reference import LM_ENGINE, ReferenceHooks
from megatron_kl.mcore.model.chunks import Chunks
from megatron_kl.settings import HostSettings

_WORKERS = "verl.workers.engine_workers"
_DETACHED_WORKERS = "verl.experimental.separation.engine_workers"
_ADVICE = "the loss must add kl_loss_coef times verl's kl_penalty, as verl's ppo_loss does"


class WorkerHooks(ReferenceHooks):
    def __init__(self, settings: HostSettings) -> None:
        super().__init__(settings)
        self._has_sampler_logprobs = True

    def init_model(self, original: Original, worker: Any) -> Any:
        if "ref" in worker.role and "actor" not in worker.role and self._needs_actor():
            raise self._another_worker()
        if "actor" in worker.role:
            self._config = worker.config
            self._has_sampler_logprobs = checks.has_sampler_logprobs(worker.config.rollout)
        return original()

    def init_engine(self, original: Original, engine: Any) -> None:
        original()
        if is_critic(engine):
            return
        checks.check_layout(self.settings, is_dynamic=engine.engine_config.dynamic_context_parallel)
        check_teachers(self.settings)
        self.choose_head(engine)
        if not engine.engine_config.forward_only:
            self._actor = engine

    def set_loss_fn(self, original: Original, worker: Any, *, loss_fn: Any) -> Any:
        engine = worker.engine
        config = config_of(loss_fn)
        if engine is self._actor:
            if kl_settings(self.settings):
                self._check_actor(worker, loss_fn)
            if self.state is not None and not self.state.steps_done and _kl_of(config) != _kl_of(self._loss_config):
                self.state = None  # it was made at start-up, for the loss that a recipe now replaces
            self._loss_config = config
        if hasattr(config, "use_kl_loss"):  # the actor's loss, on any engine
            strategy = "megatron" if engine is self._actor else engine.engine_config.strategy
            checks.check_job(self.settings, engine=strategy, in_loss=config.use_kl_loss, in_reward=None)
            self.can_fuse({f"the engine {strategy}": strategy != "megatron"})
            if config.use_kl_loss:
                check_coefficient(self.settings, host_coef=config.kl_loss_coef, host_option="kl_loss_coef")
                host_term(self.settings, placement="loss")  # for its warning
        if engine is self._actor and self._domain_file.has_teachers and hasattr(engine, "module"):
            self._read_teachers()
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

    def restore_model_from_cpu(self, original: Original, _worker: Any) -> Any:
        """The asynchronous trainers score the old policy on earlier weights, and then put the current ones back."""
        self._batch.scored.clear()
        return original()

    def train_mini_batch(self, original: Original, worker: Any, *, data: Any) -> Any:
        if worker.engine is not self._actor:
            return original()
        self._batch.num_samples = self._batch.samples_trained + len(data)
        return original(data=self._as_planned(data))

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
                loss = KLLoss(
                    state,
                    self._as_planned(data),
                    loss_function,
                    plan=self._batch.plan,
                    has_sampler_logprobs=self._has_sampler_logprobs,
                )
                outputs = original(data=loss.data, loss_function=loss.function)
                loss.observe(self._batch)
            else:
                outputs = original()
        self._batch.count_step(updated=True, num_samples=len(data))  # verl raises where Megatron skips a step
        # verl marks a rollout batch's last optimizer step for its learning-rate schedule.
        if tensordict_utils.get(data, key="update_lr_scheduler", default=False):
            metrics = state.finish_batch(self._batch)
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


def _kl_of(loss_config: Any) -> list[object]:
    return [getattr(loss_config, name, None) for name in ("use_kl_loss", "kl_loss_coef")]


PATCH_POINTS = [
    PatchPoint(ENGINE, f"{LM_ENGINE}.__init__", WorkerHooks.init_engine),
    PatchPoint(ENGINE, f"{LM_ENGINE}.forward_backward_batch", WorkerHooks.forward_backward_batch),
    PatchPoint(ENGINE, f"{LM_ENGINE}.train_batch", WorkerHooks.train_batch),
    PatchPoint(ENGINE, f"{LM_ENGINE}.save_checkpoint", WorkerHooks.save_engine),
    PatchPoint(ENGINE, f"{LM_ENGINE}.load_checkpoint", WorkerHooks.load_engine),
    PatchPoint(_WORKERS, "ActorRolloutRefWorker.init_model", WorkerHooks.init_model),
    PatchPoint(_WORKERS, "TrainingWorker.set_loss_fn", WorkerHooks.set_loss_fn),
    PatchPoint(_WORKERS, "TrainingWorker.train_mini_batch", WorkerHooks.train_mini_batch),
    PatchPoint(_DETACHED_WORKERS, "DetachActorWorker.restore_model_from_cpu", WorkerHooks.restore_model_from_cpu),
    PatchPoint(LOSSES, "sft_loss"),
    PatchPoint(LOSSES, "kl_penalty", parameters=("logprob", "ref_logprob", "kl_penalty")),
]
