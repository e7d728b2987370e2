"""In verl's driver: the estimator and the controller of `use_kl_in_reward`, and the controller's file."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from torch import Tensor

from megatron_kl._support import patched, warn_once
from megatron_kl.hosts.common.hooks import Hooks
from megatron_kl.hosts.common.run_state import RunState, host_term
from megatron_kl.hosts.common.seams import Original, Seam
from megatron_kl.rl.controllers import AdaptiveKLController, FixedKLController, KLController, make_controller
from megatron_kl.rl.kl_term import KLTerm

_CONTROLLER_FILE = "megatron_kl_controller.json"


class DriverHooks(Hooks[RunState]):
    _reward_term: KLTerm | None = None  # set only while verl takes the KL for its reward

    def get_kl_controller(self, _original: Original, kl_ctrl: Any) -> KLController:
        settings = self.settings
        host_term(settings, placement="reward")  # for its warning, which is of most use before the first rollout
        coef = kl_ctrl.kl_coef if settings.kl_coef is None else settings.kl_coef
        if settings.kl_target is None and kl_ctrl.type == "adaptive":
            return AdaptiveKLController(coef, target=kl_ctrl.target_kl, horizon=kl_ctrl.horizon, group=None)
        if settings.kl_unit == "sequence_sum":
            raise ValueError(
                "with use_kl_in_reward, verl hands the controller the mean of per-sequence means, not sums"
            )
        controller = make_controller(dataclasses.replace(settings, kl_coef=coef), group=None)
        update = controller.update

        def update_if_informative(current_kl: float | Tensor, n_steps: float | Tensor) -> None:
            # The driver can't see the workers' weights, but a KL of exactly 0 means that the reference is the policy.
            if current_kl != 0:
                update(current_kl, n_steps)

        controller.update = update_if_informative  # type: ignore[method-assign]
        return controller

    def apply_kl_penalty(self, original: Original, **arguments: Any) -> Any:
        with patched(self, _reward_term=host_term(self.settings, placement="reward")):
            return original(**arguments)

    def kl_penalty(self, original: Original, logprob: Tensor, ref_logprob: Tensor, kl_penalty: str) -> Tensor:
        """verl calls this for other things than the reference too, such as a teacher. Those keep its formula."""
        if self._reward_term is None:
            return original(logprob, ref_logprob, kl_penalty)
        return self._reward_term.estimate(logprob, ref_logprob)

    def save_trainer(self, original: Original, trainer: Any) -> Any:
        controller = getattr(trainer, "kl_ctrl_in_reward", None)
        if controller is not None:
            folder = _step_folder(trainer)
            folder.mkdir(parents=True, exist_ok=True)
            (folder / _CONTROLLER_FILE).write_text(json.dumps(controller.state_dict()))
        return original(trainer)

    def load_trainer(self, original: Original, trainer: Any) -> Any:
        result = original(trainer)
        controller = getattr(trainer, "kl_ctrl_in_reward", None)
        if controller is None or isinstance(controller, FixedKLController) or trainer.global_steps == 0:
            return result
        config = trainer.config.trainer
        folder = Path(config.resume_from_path) if config.resume_mode == "resume_path" else _step_folder(trainer)
        path = folder / _CONTROLLER_FILE
        if path.is_file():
            controller.load_state_dict(json.loads(path.read_text()))
        else:
            warn_once(f"{path} doesn't exist, so the KL coefficient starts afresh.")
        return result


def _step_folder(trainer: Any) -> Path:
    return Path(trainer.config.trainer.default_local_dir) / f"global_step_{trainer.global_steps}"


_ALGOS = "verl.trainer.ppo.core_algos"
_TRAINER = "verl.trainer.ppo.ray_trainer"
_V1_TRAINER = "verl.trainer.ppo.v1.trainer_base"
SEAMS = [
    Seam(_ALGOS, "get_kl_controller", "kl_ctrl", DriverHooks.get_kl_controller),
    Seam(_ALGOS, "kl_penalty", "logprob ref_logprob kl_penalty", DriverHooks.kl_penalty),
    Seam(_TRAINER, "apply_kl_penalty", "data kl_ctrl", DriverHooks.apply_kl_penalty),
    Seam(_TRAINER, "RayPPOTrainer._save_checkpoint", "self", DriverHooks.save_trainer),
    Seam(_TRAINER, "RayPPOTrainer._load_checkpoint", "self", DriverHooks.load_trainer),
    Seam(_V1_TRAINER, "PPOTrainer._save_checkpoint", "self", DriverHooks.save_trainer),
    Seam(_V1_TRAINER, "PPOTrainer._load_checkpoint", "self", DriverHooks.load_trainer),
]
