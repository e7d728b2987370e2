"""verl: the fused head in its Megatron engine, our estimators, and a resumable coefficient and rolling reference.

    MEGATRON_KL="kl_target=0.05,kl_penalty_step_lag=4"      or MEGATRON_KL=1 for the fused head alone

The workers' part wraps the engine. The driver's part wraps the controller of `use_kl_in_reward`.
"""

import copy
import dataclasses
import functools
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_kl import flags
from megatron_kl._support import warn_once
from megatron_kl.hosts.common import saving
from megatron_kl.hosts.common.run_state import RunState, check_for_rl_host
from megatron_kl.hosts.common.seams import Adapter, Seam, announce
from megatron_kl.mcore import core
from megatron_kl.mcore.model.chunks import Chunks
from megatron_kl.mcore.model.deferred import DeferredHead
from megatron_kl.ops import groups
from megatron_kl.ops.estimators import kl_estimate
from megatron_kl.rl.controllers import AdaptiveKLController, FixedKLController, make_controller
from megatron_kl.rl.schedules import make_schedule
from megatron_kl.settings import HostSettings

_ENGINE, _ALGOS = "verl.workers.engine.megatron.transformer_impl", "verl.trainer.ppo.core_algos"
_FOLDER, _REWARD_FILE = "megatron_kl", "megatron_kl_controller.json"
Original = Callable[..., Any]


@dataclasses.dataclass
class _Process:
    settings: HostSettings
    actor: Any = None
    state: RunState | None = None
    resumed_from: Path | None = None
    loss_config: Any = None


_process = _Process(HostSettings())


def _construct(original: Original, self: Any, **arguments: Any) -> None:
    original(self, **arguments)
    if not self.engine_config.forward_only:
        _process.actor = self
    if self.engine_config.use_fused_kernels:
        warn_once("use_fused_kernels is on, so verl's fused head runs, and not megatron-kl's.")


def _set_loss(original: Original, self: Any, loss_fn: Any) -> Any:
    if self.engine is _process.actor:
        _process.loss_config = getattr(loss_fn, "keywords", {}).get("config")
    return original(self, loss_fn)


def _state() -> RunState:
    """Made at its first use, when the actor's model is on its device and its checkpoint is loaded."""
    if _process.state is None:
        config, settings = _process.loss_config, _process.settings
        if not getattr(config, "use_kl_loss", False):  # then any coefficient is the driver's
            settings = dataclasses.replace(
                settings, kl_coef=0.0, kl_target=None, kl_horizon=None, kl_min_coef=None, kl_max_coef=None
            )
        _process.state = RunState(_process.actor.module, settings, getattr(config, "kl_loss_coef", 0.0))
        if _process.resumed_from is not None:
            saving.restore(_process.state, str(_process.resumed_from))
    return _process.state


def _scored_positions(input_ids: Any, batch: Any) -> Tensor:
    """1 where a position predicts a response token: all that verl reads of an RL batch."""
    offsets = input_ids.offsets()
    live = torch.ones_like(input_ids.values())
    if "prompts" in batch.keys() and "responses" in batch.keys():  # noqa: SIM118
        prompts = batch["prompts"]
        lengths = (
            prompts.offsets().diff() if prompts.is_nested else batch["attention_mask"][:, : prompts.shape[1]].sum(1)
        )
        first = (offsets[:-1] + lengths - 1).repeat_interleave(offsets.diff(), output_size=len(live))
        live = (torch.arange(len(live), device=live.device) >= first).long()
    return torch.nested.nested_tensor_from_jagged(live, offsets)


def _forward(original: Original, **arguments: Any) -> Any:
    asked = getattr(arguments.get("logits_processor"), "keywords", None)
    if asked is None or arguments.get("value_model"):
        return original(**arguments)
    needs = [
        name for name in ("calculate_sum_pi_squared", "distillation_use_topk", "distillation_only") if asked.get(name)
    ]
    needs += [name for name in ("vision_model", "mtp_enable_train") if arguments.get(name)]
    if needs or (chunks := Chunks(arguments["model"])).config.mtp_num_layers:
        warn_once(f"megatron-kl's fused head can't honour {needs[0] if needs else 'MTP'}, so verl's own head runs.")
        return original(**arguments)
    deferred = DeferredHead(chunks, _process.settings, _process.settings.kl_vocab_size)

    def process(_: Tensor, label: Tensor, temperature: Tensor, live: Tensor) -> dict[str, Tensor]:
        temperature = torch.where(temperature > 0, temperature, 1e-8)  # verl's stand-in for greedy sampling
        scores = deferred.score(label, mask=live, temperature=temperature, entropy=asked["calculate_entropy"])
        return {"log_probs": scores.logprobs, **({} if scores.entropy is None else {"entropy": scores.entropy})}

    per_token = {
        **arguments["logits_processor_args"],
        "live": _scored_positions(arguments["input_ids"], asked["batch"]),
    }
    with deferred.holding_back():
        return original(**{**arguments, "logits_processor": process, "logits_processor_args": per_token})


def _infer_batch(original: Original, self: Any, **arguments: Any) -> Any:
    if not (self.engine_config.forward_only and make_schedule(_process.settings).chosen()):
        return original(self, **arguments)
    if _process.actor is None:
        raise ValueError("a rolling reference needs verl's reference and actor in the same worker")
    with _process.actor.eval_mode(), _state().reference_weights():
        return original(_process.actor, **arguments)


def _train_batch(original: Original, self: Any, data: Any, loss_function: Any) -> Any:
    from verl.utils import tensordict_utils

    state = _state()
    config: Any = getattr(loss_function, "keywords", {}).get("config")
    if in_loss := getattr(config, "use_kl_loss", False):
        config = copy.copy(config)
        object.__setattr__(config, "kl_loss_coef", state.controller.value)  # the field is frozen
        loss_function = functools.partial(loss_function, config=config)
        batch = data.select("old_log_probs", "ref_log_prob", "response_mask").to_padded_tensor()
        kl = sys.modules[_ALGOS].kl_penalty(batch["old_log_probs"], batch["ref_log_prob"], config.kl_loss_type)
        state.observe(kl, batch["response_mask"])
    outputs = original(self, data, loss_function)
    # verl marks a rollout batch's last optimizer step for its learning-rate schedule.
    if tensordict_utils.get(data, key="update_lr_scheduler", default=False):
        metrics = state.finish()
        if self.is_mp_src_rank_with_outputs():
            outputs["metrics"].update(
                {name: [value] for name, value in metrics.items() if in_loss or name == "kl/ref_step"}
            )
    return outputs


def _save_engine(original: Original, self: Any, local_path: str, **arguments: Any) -> Any:
    state, folder = _process.state, Path(local_path) / _FOLDER
    if self is _process.actor and state is not None:
        with groups.failing_together(state.chunks.world):
            folder.mkdir(parents=True, exist_ok=True)
        core("dist_checkpointing").save(saving.entries(state), str(folder))
    return original(self, local_path, **arguments)


def _load_engine(original: Original, self: Any, local_path: str | None, **arguments: Any) -> Any:
    if self is _process.actor and local_path is not None:
        _process.state, _process.resumed_from = None, Path(local_path) / _FOLDER
    return original(self, local_path, **arguments)


def _kl_penalty(original: Original, logprob: Tensor, ref_logprob: Tensor, kl_penalty: str) -> Tensor:
    estimator = _process.settings.kl_estimator
    return kl_estimate(logprob, ref_logprob, estimator) if estimator else original(logprob, ref_logprob, kl_penalty)


def _reward_controller(_: Original, kl_ctrl: Any) -> Any:
    settings = _process.settings
    coef = kl_ctrl.kl_coef if settings.kl_coef is None else settings.kl_coef
    if settings.kl_target is None and kl_ctrl.type == "adaptive":
        return AdaptiveKLController(coef, kl_ctrl.target_kl, kl_ctrl.horizon, group=None)
    if settings.kl_unit == "sequence_sum":
        raise ValueError("with use_kl_in_reward, verl hands the controller the mean of per-sequence means, not sums")
    controller = make_controller(dataclasses.replace(settings, kl_coef=coef), None)
    update = controller.update
    # The driver can't see the workers' weights, but a KL of exactly 0 means that the reference is the policy.
    controller.update = lambda current_kl, n_steps: update(current_kl, n_steps) if current_kl else None  # type: ignore[method-assign]
    return controller


def _save_trainer(original: Original, self: Any) -> Any:
    if controller := getattr(self, "kl_ctrl_in_reward", None):
        folder = Path(self.config.trainer.default_local_dir) / f"global_step_{self.global_steps}"
        folder.mkdir(parents=True, exist_ok=True)
        (folder / _REWARD_FILE).write_text(json.dumps(controller.state_dict()))
    return original(self)


def _load_trainer(original: Original, self: Any) -> Any:
    result, trainer, controller = original(self), self.config.trainer, getattr(self, "kl_ctrl_in_reward", None)
    if controller and not isinstance(controller, FixedKLController) and self.global_steps > 0:
        newest = Path(trainer.default_local_dir) / f"global_step_{self.global_steps}"
        path = (Path(trainer.resume_from_path) if trainer.resume_mode == "resume_path" else newest) / _REWARD_FILE
        if path.is_file():
            controller.load_state_dict(json.loads(path.read_text()))
        else:
            warn_once(f"{path} doesn't exist, so the KL coefficient starts afresh.")
    return result


_TRAINERS = {"verl.trainer.ppo.ray_trainer": "RayPPOTrainer", "verl.trainer.ppo.v1.trainer_base": "PPOTrainer"}
ADAPTER = Adapter(
    "verl",
    ("0.9.1",),
    [
        Seam(_ALGOS, "kl_penalty", "logprob ref_logprob kl_penalty", _kl_penalty),
        Seam(_ALGOS, "get_kl_controller", "kl_ctrl", _reward_controller),
        Seam(
            "verl.models.mcore.model_forward",
            "gptmodel_forward_model_engine",
            "model input_ids logits_processor logits_processor_args",
            _forward,
        ),
        Seam(_ENGINE, "MegatronEngineWithLMHead.__init__", "engine_config", _construct),
        Seam(_ENGINE, "MegatronEngineWithLMHead.infer_batch", "data", _infer_batch),
        Seam(_ENGINE, "MegatronEngineWithLMHead.train_batch", "data loss_function", _train_batch),
        Seam(_ENGINE, "MegatronEngineWithLMHead.save_checkpoint", "local_path", _save_engine),
        Seam(_ENGINE, "MegatronEngineWithLMHead.load_checkpoint", "local_path", _load_engine),
        Seam("verl.workers.engine_workers", "TrainingWorker.set_loss_fn", "loss_fn", _set_loss),
        *(Seam(module, f"{name}._save_checkpoint", "self", _save_trainer) for module, name in _TRAINERS.items()),
        *(Seam(module, f"{name}._load_checkpoint", "self", _load_trainer) for module, name in _TRAINERS.items()),
    ],
)


def install(settings: str = "1") -> None:
    """`settings` is "1", or key=value pairs with commas between."""
    global _process
    pairs = [] if settings.strip() == "1" else [pair.partition("=") for pair in settings.split(",") if pair.strip()]
    chosen = HostSettings(
        **flags.parse_values(HostSettings, [("MEGATRON_KL", key, value.strip()) for key, _, value in pairs])
    )
    check_for_rl_host(chosen, "verl")
    make_controller(
        dataclasses.replace(chosen, kl_coef=chosen.kl_coef or chosen.kl_min_coef or chosen.kl_max_coef or 1.0), None
    )
    if chosen != _process.settings:
        _process = _Process(chosen)
    ADAPTER.install_on_import()
    ADAPTER.note_version(getattr(sys.modules.get("verl"), "__version__", ADAPTER.tested[0]))
    announce(f"the verl plugin is active, with MEGATRON_KL={settings}")


def uninstall() -> None:
    global _process
    ADAPTER.uninstall()
    _process = _Process(HostSettings())
