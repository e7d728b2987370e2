"""In verl's workers: the KL in the loss, the rolling reference, and their state in a checkpoint."""

import contextlib
import dataclasses
import functools
import inspect
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from megatron_kl._support import patched
from megatron_kl.hosts.common import saving
from megatron_kl.hosts.common.noise import refuse_known_noise
from megatron_kl.hosts.common.run_state import (
    RunState,
    check_coefficient,
    host_term,
    kl_settings,
    reference_settings,
    term_settings,
)
from megatron_kl.hosts.common.seams import Original, Seam
from megatron_kl.hosts.verl import checks
from megatron_kl.hosts.verl.head import ENGINE, HeadHooks, is_critic
from megatron_kl.hosts.verl.loss import LOSSES, KLLoss, config_of
from megatron_kl.mcore.model.chunks import Chunks
from megatron_kl.settings import HostSettings

_WORKERS = "verl.workers.engine_workers"
_DETACHED_WORKERS = "verl.experimental.separation.engine_workers"
_NOT_IN_THE_LOSS = "the loss must add kl_loss_coef times verl's kl_penalty, as verl's ppo_loss does"
_ANOTHER_WORKER = "a rolling reference needs verl's reference and actor in the same worker"


@dataclasses.dataclass
class _RolloutBatch:
    """verl scores the old policy and the reference, and then takes its optimizer steps, epoch after epoch."""

    is_scored: bool = False  # whether the actor has scored it, with the weights that it starts training from
    old_is_policy: bool | None = None  # whether its `old_log_probs` are that pass's; known after the first step
    unseen_samples: float = math.inf  # of the first epoch
    in_step: bool = False


class WorkerHooks(HeadHooks):
    def __init__(self, settings: HostSettings) -> None:
        super().__init__(settings)
        self._actor: Any = None  # its engine
        self._loss_config: Any = None
        self._has_sampler_logprobs = True
        self._batch = _RolloutBatch()

    def init_model(self, original: Original, worker: Any) -> Any:
        if "ref" in worker.role and "actor" not in worker.role and reference_settings(self.settings):
            raise ValueError(_ANOTHER_WORKER)
        if "actor" in worker.role:
            self._has_sampler_logprobs = checks.has_sampler_logprobs(worker.config.rollout)
        return original(worker)

    def construct(self, original: Original, engine: Any, **arguments: Any) -> None:
        original(engine, **arguments)
        if is_critic(engine):
            return
        self.choose_head(engine)
        if not engine.engine_config.forward_only:
            self._actor = engine

    def set_loss_fn(self, original: Original, worker: Any, loss_fn: Any) -> Any:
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
        return original(worker, loss_fn)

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
        if (teaching := getattr(loss_fn, "keywords", {}).get("distillation_config")) is not None:
            checks.check_distillation(settings, teaching.distillation_loss)
        if hasattr(worker.engine, "module"):  # a trainer may build its model later
            refuse_known_noise(Chunks(worker.engine.module), in_loss=in_loss)

    def _actor_state(self) -> RunState:
        """Made at its first use, when the actor's model is on its device and its checkpoint is loaded."""
        if self.state is not None:
            return self.state
        settings = self.settings
        if not getattr(self._loss_config, "use_kl_loss", False):  # then any coefficient is the driver's
            settings = dataclasses.replace(
                settings, kl_coef=0.0, kl_target=None, kl_horizon=None, kl_min_coef=None, kl_max_coef=None
            )
        host_coef = getattr(self._loss_config, "kl_loss_coef", 0.0)
        checks_loss = bool(kl_settings(self.settings))
        return self.adopt(RunState(self._actor.module, settings, host_coef=host_coef, checks_loss=checks_loss))

    def _reference_pass(self) -> contextlib.AbstractContextManager[None]:
        """The reference moves on only with the actor's update, and a critic's warm-up has none."""
        state = self._actor_state()
        state.discard()
        return state.reference_pass(advance=False)

    @contextlib.contextmanager
    def disable_adapter(self, original: Original, engine: Any) -> Iterator[None]:
        """With LoRA, verl's reference is the actor with its adapters off. A rolling one is its earlier adapters."""
        is_rolling = engine is self._actor and reference_settings(self.settings)
        # This pass runs on the actor's engine, but it isn't the old policy's.
        with self._reference_pass() if is_rolling else original(engine), patched(self, _batch=_RolloutBatch()):
            yield

    def infer_batch(self, original: Original, engine: Any, **arguments: Any) -> Any:
        self._batch.is_scored |= engine is self._actor
        is_reference = engine.engine_config.forward_only and not is_critic(engine)
        if not is_reference or not reference_settings(self.settings):
            return original(engine, **arguments)
        if self._actor is None:
            raise ValueError(_ANOTHER_WORKER)
        with self._actor.eval_mode(), self._reference_pass():
            return original(self._actor, **arguments)

    def restore_model_from_cpu(self, original: Original, worker: Any, **arguments: Any) -> Any:
        """The asynchronous trainers score the old policy on earlier weights, and then put the current ones back."""
        self._batch.is_scored = False
        return original(worker, **arguments)

    def train_mini_batch(self, original: Original, worker: Any, data: Any) -> Any:
        if worker.engine is self._actor:
            self._batch.unseen_samples = len(data)
        return original(worker, data)

    def forward_backward_batch(
        self, original: Original, engine: Any, *, forward_only: bool = False, **others: Any
    ) -> Any:
        if engine is self._actor and not forward_only and not self._batch.in_step and kl_settings(self.settings):
            raise checks.refusal(self.settings, "this job trains without the engine's train_batch, where that acts")
        return original(engine, forward_only=forward_only, **others)

    def train_batch(self, original: Original, engine: Any, data: Any, loss_function: Any) -> Any:
        from verl.utils import tensordict_utils

        if engine is not self._actor or self.unknown_model is not None:
            return original(engine, data, loss_function)
        if kl_settings(self.settings) and "ref_log_prob" not in data.keys():  # noqa: SIM118
            raise checks.refusal(self.settings, "this job scores no reference: switch its KL on")
        state = self._actor_state()
        in_loss = getattr(config_of(loss_function), "use_kl_loss", False)
        step = functools.partial(original, engine)
        with patched(self._batch, in_step=True):
            outputs = self._step_with_kl(step, data, loss_function) if in_loss else step(data, loss_function)
        # verl marks a rollout batch's last optimizer step for its learning-rate schedule.
        if tensordict_utils.get(data, key="update_lr_scheduler", default=False):
            self._batch = _RolloutBatch()
            metrics = state.finish(updated=True)  # verl raises where Megatron skips a step
            if engine.is_mp_src_rank_with_outputs():
                shown = {name: [value] for name, value in metrics.items() if in_loss or name == "kl/ref_step"}
                outputs["metrics"].update(shown)
        return outputs

    def _step_with_kl(self, step: Original, data: Any, loss_function: Any) -> Any:
        state = self._actor_state()
        batch = self._batch
        term = host_term(self.settings, placement="loss")
        loss = KLLoss(state, data, loss_function, term=term, has_sampler_logprobs=self._has_sampler_logprobs)
        with state.first_step.checking(cause=_NOT_IN_THE_LOSS):
            outputs = step(loss.data, loss.function)
            is_first_step = batch.old_is_policy is None
            if batch.old_is_policy is None:
                # An engine that is exact gives the actor's own logprobs, also outside bypass mode.
                batch.old_is_policy = (batch.is_scored and not loss.old_is_samplers) or loss.reproduces_old_logprobs()
            if batch.unseen_samples > 0:
                loss.observe(old_is_policy=batch.old_is_policy, is_first_step=is_first_step)
        batch.unseen_samples -= len(data)
        return outputs

    def save_engine(self, original: Original, engine: Any, local_path: str, **others: Any) -> Any:
        if engine is self._actor and self.state is not None:
            self.state.discard()  # in a critic's warm-up, the reference has scored a batch that the actor never gets
            saving.save_beside(self.state, local_path)
        return original(engine, local_path, **others)

    def load_engine(self, original: Original, engine: Any, local_path: str | None, **others: Any) -> Any:
        if engine is self._actor and local_path is not None:
            self.state = None
            self.resumed_from = str(Path(local_path) / saving.OWN_FOLDER)
        return original(engine, local_path, **others)


_LM = "MegatronEngineWithLMHead"
SEAMS = [
    Seam(ENGINE, f"{_LM}.__init__", "engine_config", WorkerHooks.construct),
    Seam(ENGINE, f"{_LM}.disable_adapter", "self", WorkerHooks.disable_adapter),
    Seam(ENGINE, f"{_LM}.infer_batch", "data", WorkerHooks.infer_batch),
    Seam(ENGINE, f"{_LM}.forward_backward_batch", "forward_only", WorkerHooks.forward_backward_batch),
    Seam(ENGINE, f"{_LM}.train_batch", "data loss_function", WorkerHooks.train_batch),
    Seam(ENGINE, f"{_LM}.save_checkpoint", "local_path", WorkerHooks.save_engine),
    Seam(ENGINE, f"{_LM}.load_checkpoint", "local_path", WorkerHooks.load_engine),
    Seam(_WORKERS, "ActorRolloutRefWorker.init_model", "self", WorkerHooks.init_model),
    Seam(_WORKERS, "TrainingWorker.set_loss_fn", "loss_fn", WorkerHooks.set_loss_fn),
    Seam(_WORKERS, "TrainingWorker.train_mini_batch", "data", WorkerHooks.train_mini_batch),
    Seam(_DETACHED_WORKERS, "DetachActorWorker.restore_model_from_cpu", "self", WorkerHooks.restore_model_from_cpu),
    Seam(LOSSES, "sft_loss", ""),
    Seam(LOSSES, "kl_penalty", "logprob ref_logprob kl_penalty"),
]
