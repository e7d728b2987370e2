"""In verl's workers: the KL in the loss, the rolling reference, and their state in a checkpoint."""

import copy
import dataclasses
import functools
import inspect
import sys
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from torch import Tensor

from megatron_kl._support import patched
from megatron_kl.hosts.common import saving
from megatron_kl.hosts.common.run_state import RunState, check_coefficient, host_term, reference_settings, term_settings
from megatron_kl.hosts.common.seams import Original, Seam
from megatron_kl.hosts.verl.checks import check_job
from megatron_kl.hosts.verl.head import ENGINE, HeadHooks, is_critic
from megatron_kl.rl.kl_term import KLTerm

_LOSSES = "verl.workers.utils.losses"


class WorkerHooks(HeadHooks):
    _actor: Any = None  # its engine
    _loss_config: Any = None

    def construct(self, original: Original, engine: Any, **arguments: Any) -> None:
        original(engine, **arguments)
        if is_critic(engine):
            return
        self.choose_head(engine)
        if not engine.engine_config.forward_only:
            self._actor = engine

    def set_loss_fn(self, original: Original, worker: Any, loss_fn: Any) -> Any:
        engine = worker.engine
        config = _config_of(loss_fn)
        if engine is self._actor:
            self._loss_config = config
            self._check_loss(loss_fn)
            given = [*term_settings(self.settings), *reference_settings(self.settings)]
            if given and self.unknown_model is not None:
                raise ValueError(f"MEGATRON_KL sets {given[0]}, but {self.unknown_model}")
        if hasattr(config, "use_kl_loss"):  # the actor's loss, on any engine
            strategy = "megatron" if engine is self._actor else engine.engine_config.strategy
            check_job(self.settings, engine=strategy, in_loss=config.use_kl_loss, in_reward=None)
            self.can_fuse({f"the engine {strategy}": strategy != "megatron"})
            if config.use_kl_loss:
                check_coefficient(self.settings, host_coef=config.kl_loss_coef, host_option="kl_loss_coef")
                host_term(self.settings, placement="loss")  # for its warning
        return original(worker, loss_fn)

    def _check_loss(self, loss_fn: Any) -> None:
        """Trinity-RFT's loss is an object with a KL term of its own, and its reward never calls verl's either."""
        given = term_settings(self.settings)
        if given and not isinstance(loss_fn, functools.partial) and not inspect.isroutine(loss_fn):
            raise ValueError(
                f"MEGATRON_KL sets {given[0]}, but the loss is a {type(loss_fn).__name__}, whose KL term megatron-kl "
                "can't reach. Use that trainer's own KL settings: the fused head works with them."
            )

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
        return self.adopt(RunState(self._actor.module, settings, host_coef=host_coef))

    def disable_adapter(self, original: Original, engine: Any) -> AbstractContextManager[None]:
        """With LoRA, verl's reference is the actor with its adapters off. A rolling one is its earlier adapters."""
        if engine is self._actor and reference_settings(self.settings):
            return self._actor_state().reference_pass()
        return original(engine)

    def infer_batch(self, original: Original, engine: Any, **arguments: Any) -> Any:
        is_reference = engine.engine_config.forward_only and not is_critic(engine)
        if not is_reference or not reference_settings(self.settings):
            return original(engine, **arguments)
        if self._actor is None:
            raise ValueError("a rolling reference needs verl's reference and actor in the same worker")
        with self._actor.eval_mode(), self._actor_state().reference_pass():
            return original(self._actor, **arguments)

    def train_batch(self, original: Original, engine: Any, data: Any, loss_function: Any) -> Any:
        from verl.utils import tensordict_utils

        given = term_settings(self.settings)
        if engine is not self._actor or self.unknown_model is not None:
            return original(engine, data, loss_function)
        if given and "ref_log_prob" not in data.keys() and "token_level_rewards" not in data.keys():  # noqa: SIM118
            raise ValueError(f"MEGATRON_KL sets {given[0]}, but this job scores no reference: switch its KL on")
        state = self._actor_state()
        config = _config_of(loss_function)
        in_loss = getattr(config, "use_kl_loss", False)
        if in_loss:
            term = host_term(self.settings, placement="loss")
            _observe(state, data, term=term, host_estimator=config.kl_loss_type)
            config = copy.copy(config)
            object.__setattr__(config, "kl_loss_coef", state.controller.value)  # the field is frozen
            loss_function = functools.partial(loss_function, config=config)
            if term is not None:
                with_term = functools.partial(_loss_with_term, loss_function, term)
                loss_function = functools.update_wrapper(with_term, loss_function)  # the head asks which loss it is
        outputs = original(engine, data, loss_function)
        # verl marks a rollout batch's last optimizer step for its learning-rate schedule.
        if tensordict_utils.get(data, key="update_lr_scheduler", default=False):
            metrics = state.finish(updated=True)  # verl raises where Megatron skips a step
            if engine.is_mp_src_rank_with_outputs():
                shown = {name: [value] for name, value in metrics.items() if in_loss or name == "kl/ref_step"}
                outputs["metrics"].update(shown)
        return outputs

    def save_engine(self, original: Original, engine: Any, local_path: str, **arguments: Any) -> Any:
        if engine is self._actor and self.state is not None:
            saving.save_beside(self.state, local_path)
        return original(engine, local_path, **arguments)

    def load_engine(self, original: Original, engine: Any, local_path: str | None, **arguments: Any) -> Any:
        if engine is self._actor and local_path is not None:
            self.state = None
            self.resumed_from = str(Path(local_path) / saving.OWN_FOLDER)
        return original(engine, local_path, **arguments)


def _config_of(loss_function: Any) -> Any:
    return getattr(loss_function, "keywords", {}).get("config")


def _observe(state: RunState, data: Any, *, term: KLTerm | None, host_estimator: str) -> None:
    batch = data.select("old_log_probs", "ref_log_prob", "response_mask").to_padded_tensor()
    if term is None:
        kl = sys.modules[_LOSSES].kl_penalty(batch["old_log_probs"], batch["ref_log_prob"], host_estimator)
    else:
        kl = term.estimate(batch["old_log_probs"], batch["ref_log_prob"])
    state.observe(kl, batch["response_mask"], log_ratio=batch["old_log_probs"].float() - batch["ref_log_prob"])


def _loss_with_term(loss_function: Original, term: KLTerm, *, data: Any, **arguments: Any) -> Any:
    """verl's loss, with our estimator for its KL to the reference and for nothing else."""

    def kl_to_reference(logprob: Tensor, ref_logprob: Tensor, kl_penalty: str) -> Tensor:
        old_logprobs = None
        if term.off_policy_ratio:
            old_logprobs = data.select("old_log_probs").to_padded_tensor()["old_log_probs"]
        return term.estimate(logprob, ref_logprob, old_logprobs=old_logprobs)

    with patched(sys.modules[_LOSSES], kl_penalty=kl_to_reference):
        return loss_function(data=data, **arguments)


SEAMS = [
    Seam(ENGINE, "MegatronEngineWithLMHead.__init__", "engine_config", WorkerHooks.construct),
    Seam(ENGINE, "MegatronEngineWithLMHead.disable_adapter", "self", WorkerHooks.disable_adapter),
    Seam(ENGINE, "MegatronEngineWithLMHead.infer_batch", "data", WorkerHooks.infer_batch),
    Seam(ENGINE, "MegatronEngineWithLMHead.train_batch", "data loss_function", WorkerHooks.train_batch),
    Seam(ENGINE, "MegatronEngineWithLMHead.save_checkpoint", "local_path", WorkerHooks.save_engine),
    Seam(ENGINE, "MegatronEngineWithLMHead.load_checkpoint", "local_path", WorkerHooks.load_engine),
    Seam("verl.workers.engine_workers", "TrainingWorker.set_loss_fn", "loss_fn", WorkerHooks.set_loss_fn),
    Seam(_LOSSES, "kl_penalty", "logprob ref_logprob kl_penalty"),
]
