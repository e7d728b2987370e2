"""In verl's launcher and driver, these hooks check the job and give `use_kl_in_reward` our estimator and controller."""

import copy
import dataclasses
import functools
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_kl._support import patched, warn_once
from megatron_kl.hosts.common.hooks import Hooks
from megatron_kl.hosts.common.patch_points import Original, PatchPoint
from megatron_kl.hosts.common.run_state import RunState, measure_samples
from megatron_kl.hosts.common.settings import VARIABLE, check_coefficient, host_term, kl_settings
from megatron_kl.hosts.verl import checks, distillation
from megatron_kl.rl.controllers import AdaptiveKLController, FixedKLController, KLController, make_controller
from megatron_kl.rl.kl_term import KLTerm

_ALGOS = "verl.trainer.ppo.core_algos"
_TRAINER = "verl.trainer.ppo.ray_trainer"
_SEPARATE_TRAINER = "verl.experimental.separation.ray_trainer"
_V1_TRAINER = "verl.trainer.ppo.v1.trainer_base"
_CONTROLLER_FILE = "megatron_kl_controller.json"


class DriverHooks(Hooks[RunState]):
    _reward_term: KLTerm | None = None  # set only while verl takes the KL for its reward
    _text: str  # the settings, as MEGATRON_KL holds them
    _checks_advantages = False  # until they have shown that they have the reward's KL
    _has_penalized = False

    def validate_config(self, original: Original, *, config: Any) -> None:
        original()
        self._check(config)

    def run_ppo(self, original: Original, *, config: Any) -> Any:
        """The fully asynchronous launcher never validates its config."""
        self._check(config)
        return original()

    def _check(self, config: Any) -> None:
        actor = config.actor_rollout_ref.actor
        in_reward = bool(config.algorithm.get("use_kl_in_reward", False))
        checks.check_job(self.settings, engine=actor.strategy, in_loss=actor.use_kl_loss, in_reward=in_reward)
        checks.check_rollout(self.settings, config)
        checks.check_resampling(self.settings, config.algorithm)
        checks.check_reference(self.settings, engine=config.actor_rollout_ref.ref.strategy)
        for role in (actor, config.actor_rollout_ref.ref):
            checks.check_layout(self.settings, is_dynamic=role.get("megatron", {}).get("dynamic_context_parallel"))
        if in_reward:
            checks.check_reward(self.settings, config)
        distilling: Any = config.get("distillation") or {}
        loss_mode = ""
        if distilling.get("enabled"):
            checks.check_distillation(self.settings, distilling.distillation_loss)
            loss_mode = distilling.distillation_loss.loss_mode
        self.can_fuse(
            {
                f"the engine {actor.strategy}": actor.strategy != "megatron",
                "calculate_sum_pi_squared": actor.get("calculate_sum_pi_squared"),
                distillation.ANOTHER_LOSS: "topk" in loss_mode and loss_mode != distillation.LOSS_MODE,
            }
        )
        if actor.use_kl_loss:
            check_coefficient(self.settings, host_coef=actor.kl_loss_coef, host_option="kl_loss_coef")

    def get_runtime_env(self, original: Original) -> Any:
        """The workers of a cluster that is already running don't inherit the launcher's environment."""
        runtime_env = original()
        job = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}"))
        # Ray refuses a variable that both the submitted job and its driver set.
        if VARIABLE not in job.get("runtime_env", {}).get("env_vars", {}):
            runtime_env["env_vars"][VARIABLE] = self._text
        return runtime_env

    def get_kl_controller(self, _original: Original, *, kl_ctrl: Any) -> KLController:
        settings = self.settings
        host_term(settings, placement="reward")  # for its warning, which is of most use before the first rollout
        check_coefficient(settings, host_coef=kl_ctrl.kl_coef, host_option="kl_ctrl.kl_coef")
        coef = kl_ctrl.kl_coef if settings.kl_coef is None else settings.kl_coef
        self._checks_advantages = bool(kl_settings(settings)) and coef > 0
        if settings.kl_target is None and kl_ctrl.type == "adaptive":
            return AdaptiveKLController(coef, target=kl_ctrl.target_kl, horizon=kl_ctrl.horizon, group=None)
        if settings.kl_unit == "sequence_sum":
            raise ValueError(
                "with use_kl_in_reward, verl hands the controller the mean of per-sequence means, not sums"
            )
        return make_controller(dataclasses.replace(settings, kl_coef=coef, kl_unit="sequence_mean"), group=None)

    def apply_kl_penalty(self, original: Original, *, data: Any, kl_ctrl: Any, kl_penalty: str) -> Any:
        self._has_penalized = True
        with patched(self, _reward_term=host_term(self.settings, placement="reward")):
            if self.settings.kl_target is None:
                return original()
            # verl would hand the controller the estimator's mean. It gets the tokens, and verl only its coefficient.
            result = original(kl_ctrl=FixedKLController(kl_ctrl.value, group=None))
            logprobs = data.batch["old_log_probs"]
            ref_logprobs = data.batch["ref_log_prob"]
            kl = sys.modules[_ALGOS].kl_penalty(logprobs, ref_logprobs, kl_penalty)
        sampler_logprobs = data.batch.get("rollout_log_probs", None)
        measured = measure_samples(
            kl,
            logprobs=logprobs,
            ref_logprobs=ref_logprobs,
            sampler_logprobs=sampler_logprobs,
            for_zieglers_rule=isinstance(kl_ctrl, AdaptiveKLController),
        )
        kl_ctrl.observe(mask=data.batch["response_mask"], **measured._asdict())
        kl_ctrl.step()
        return result

    def compute_advantage(self, original: Original, *, data: Any) -> Any:
        """Once, the advantages are also taken from other rewards. If they stay the same, they have no KL."""
        if not self._checks_advantages:
            return original()
        if not self._has_penalized:
            raise checks.refusal(self.settings, "this trainer takes its advantages without verl's apply_kl_penalty")
        other = copy.copy(data)
        other.batch = data.batch.copy()
        rewards = data.batch["token_level_rewards"]
        # Reversed, with ties broken, so that advantages which only rank a group's samples change too.
        other.batch["token_level_rewards"] = 1e-3 * torch.arange(1, len(rewards) + 1)[:, None] - rewards
        with torch.random.fork_rng([]):
            other = original(data=other)
        result = original()
        if torch.equal(result.batch["advantages"], other.batch["advantages"]):
            raise checks.refusal(
                self.settings,
                "the KL in the reward didn't reach the advantages in the first step, because this adv_estimator "
                "ignores token_level_rewards: use use_kl_loss",
            )
        self._checks_advantages = False
        return result

    def kl_penalty(self, original: Original, *, logprob: Tensor, ref_logprob: Tensor) -> Tensor:
        """verl calls this for other things than the reference too, such as a teacher. Those keep its formula."""
        if self._reward_term is None:
            return original()
        return self._reward_term.estimate(logprob, ref_logprob)

    def save_trainer(self, original: Original, trainer: Any) -> Any:
        _save_controller(trainer, step=trainer.global_steps)
        return original()

    def load_trainer(self, original: Original, trainer: Any) -> Any:
        result = original()
        _load_controller(trainer, step=trainer.global_steps)
        return result

    def fit_compute_advantage(self, original: Original, trainer: Any) -> Any:
        """FullyAsyncTrainer has its own save and load, in a class that Ray owns. This reaches its instance."""
        if hasattr(trainer, "current_param_version") and "_save_checkpoint" not in vars(trainer):
            _load_controller(trainer, step=trainer.current_param_version)
            trainer._save_checkpoint = functools.partial(_save_async_trainer, trainer, trainer._save_checkpoint)
        return original()


def _save_async_trainer(trainer: Any, save: Callable[[], Any]) -> Any:
    _save_controller(trainer, step=trainer.current_param_version)
    return save()


def _step_folder(trainer: Any, step: int) -> Path:
    return Path(trainer.config.trainer.default_local_dir) / f"global_step_{step}"


def _save_controller(trainer: Any, *, step: int) -> None:
    controller = getattr(trainer, "kl_ctrl_in_reward", None)
    if controller is not None:
        folder = _step_folder(trainer, step)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / _CONTROLLER_FILE).write_text(json.dumps(controller.state_dict()))


def _load_controller(trainer: Any, *, step: int) -> None:
    controller = getattr(trainer, "kl_ctrl_in_reward", None)
    if controller is None or isinstance(controller, FixedKLController) or step == 0:
        return
    config = trainer.config.trainer
    folder = Path(config.resume_from_path) if config.resume_mode == "resume_path" else _step_folder(trainer, step)
    path = folder / _CONTROLLER_FILE
    if path.is_file():
        controller.load_state_dict(json.loads(path.read_text()))
    else:
        warn_once(f"{path} doesn't exist, so the KL coefficient starts afresh.")


PATCH_POINTS = [
    PatchPoint("verl.utils.config", "validate_config", DriverHooks.validate_config),
    PatchPoint("verl.trainer.main_ppo", "run_ppo", DriverHooks.run_ppo),
    PatchPoint("verl.trainer.constants_ppo", "get_ppo_ray_runtime_env", DriverHooks.get_runtime_env),
    PatchPoint(_ALGOS, "get_kl_controller", DriverHooks.get_kl_controller),
    PatchPoint(_ALGOS, "kl_penalty", DriverHooks.kl_penalty, parameters=("kl_penalty",)),
    PatchPoint(_TRAINER, "apply_kl_penalty", DriverHooks.apply_kl_penalty),
    PatchPoint(_TRAINER, "compute_advantage", DriverHooks.compute_advantage),
    PatchPoint(_TRAINER, "RayPPOTrainer._save_checkpoint", DriverHooks.save_trainer),
    PatchPoint(_TRAINER, "RayPPOTrainer._load_checkpoint", DriverHooks.load_trainer),
    PatchPoint(_SEPARATE_TRAINER, "SeparateRayPPOTrainer._fit_compute_advantage", DriverHooks.fit_compute_advantage),
    PatchPoint(_V1_TRAINER, "PPOTrainer._save_checkpoint", DriverHooks.save_trainer),
    PatchPoint(_V1_TRAINER, "PPOTrainer._load_checkpoint", DriverHooks.load_trainer),
]
