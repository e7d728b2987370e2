"""In verl's workers: the fused head, the KL in the loss, the rolling reference, and their state in a checkpoint."""

import copy
import dataclasses
import functools
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_kl._support import patched, warn_once
from megatron_kl.hosts.common import saving
from megatron_kl.hosts.common.hooks import Hooks
from megatron_kl.hosts.common.run_state import RunState, host_term
from megatron_kl.hosts.common.seams import Original, Seam
from megatron_kl.mcore import core
from megatron_kl.mcore.model.chunks import Chunks
from megatron_kl.mcore.model.deferred import DeferredHead
from megatron_kl.mcore.model.request import Request
from megatron_kl.ops import groups
from megatron_kl.rl.kl_term import KLTerm
from megatron_kl.rl.schedules import make_schedule

_ENGINE = "verl.workers.engine.megatron.transformer_impl"
_LOSSES = "verl.workers.utils.losses"
_FOLDER = "megatron_kl"


class WorkerHooks(Hooks[RunState]):
    _actor: Any = None  # its engine
    _loss_config: Any = None

    def construct(self, original: Original, engine: Any, **arguments: Any) -> None:
        original(engine, **arguments)
        if not engine.engine_config.forward_only:
            self._actor = engine
        if engine.engine_config.use_fused_kernels:
            warn_once("use_fused_kernels is on, so verl's fused head runs, and not megatron-kl's.")

    def set_loss_fn(self, original: Original, worker: Any, loss_fn: Any) -> Any:
        if worker.engine is self._actor:
            self._loss_config = _config_of(loss_fn)
        return original(worker, loss_fn)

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

    def forward(self, original: Original, **arguments: Any) -> Any:
        asked = getattr(arguments.get("logits_processor"), "keywords", None)
        if asked is None or arguments.get("value_model"):
            return original(**arguments)
        obstacles = {
            "calculate_sum_pi_squared": asked.get("calculate_sum_pi_squared"),
            "distillation_use_topk": asked.get("distillation_use_topk"),
            "distillation_only": asked.get("distillation_only"),
            "vision_model": arguments.get("vision_model"),
            "mtp_enable_train": arguments.get("mtp_enable_train"),
        }
        if not self.can_fuse(obstacles):
            return original(**arguments)
        chunks = Chunks(arguments["model"])
        if not self.can_fuse({"MTP": chunks.config.mtp_num_layers}):
            return original(**arguments)
        deferred = DeferredHead(chunks, self.settings, vocab_size=self.settings.kl_vocab_size)

        def process(_stand_in: Tensor, label: Tensor, temperature: Tensor, live: Tensor) -> dict[str, Tensor]:
            temperature = torch.where(temperature > 0, temperature, 1e-8)  # verl's stand-in for greedy sampling
            request = Request(labels=label, mask=live, temperature=temperature, entropy=asked["calculate_entropy"])
            scores = deferred.score(request)
            if scores.entropy is None:
                return {"log_probs": scores.logprobs}
            return {"log_probs": scores.logprobs, "entropy": scores.entropy}

        live = _scored_positions(arguments["input_ids"], asked["batch"])
        arguments["logits_processor"] = process
        arguments["logits_processor_args"] = {**arguments["logits_processor_args"], "live": live}
        with deferred.holding_back():
            return original(**arguments)

    def infer_batch(self, original: Original, engine: Any, **arguments: Any) -> Any:
        if not (engine.engine_config.forward_only and make_schedule(self.settings).chosen()):
            return original(engine, **arguments)
        if self._actor is None:
            raise ValueError("a rolling reference needs verl's reference and actor in the same worker")
        with self._actor.eval_mode(), self._actor_state().reference_pass():
            return original(self._actor, **arguments)

    def train_batch(self, original: Original, engine: Any, data: Any, loss_function: Any) -> Any:
        from verl.utils import tensordict_utils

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
                loss_function = functools.partial(_loss_with_term, loss_function, term)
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
            folder = Path(local_path) / _FOLDER
            with groups.failing_together(self.state.chunks.world):
                folder.mkdir(parents=True, exist_ok=True)
            core("dist_checkpointing").save(saving.entries(self.state), str(folder))
        return original(engine, local_path, **arguments)

    def load_engine(self, original: Original, engine: Any, local_path: str | None, **arguments: Any) -> Any:
        if engine is self._actor and local_path is not None:
            self.state = None
            self.resumed_from = str(Path(local_path) / _FOLDER)
        return original(engine, local_path, **arguments)


def _config_of(loss_function: Any) -> Any:
    return getattr(loss_function, "keywords", {}).get("config")


def _observe(state: RunState, data: Any, *, term: KLTerm | None, host_estimator: str) -> None:
    batch = data.select("old_log_probs", "ref_log_prob", "response_mask").to_padded_tensor()
    if term is None:
        kl = sys.modules[_LOSSES].kl_penalty(batch["old_log_probs"], batch["ref_log_prob"], host_estimator)
    else:
        kl = term.estimate(batch["old_log_probs"], batch["ref_log_prob"])
    state.observe(kl, batch["response_mask"])


def _loss_with_term(loss_function: Original, term: KLTerm, *, data: Any, **arguments: Any) -> Any:
    """verl's loss, with our estimator for its KL to the reference and for nothing else."""

    def kl_to_reference(logprob: Tensor, ref_logprob: Tensor, kl_penalty: str) -> Tensor:
        old_logprobs = None
        if term.off_policy_ratio:
            old_logprobs = data.select("old_log_probs").to_padded_tensor()["old_log_probs"]
        return term.estimate(logprob, ref_logprob, old_logprobs=old_logprobs)

    with patched(sys.modules[_LOSSES], kl_penalty=kl_to_reference):
        return loss_function(data=data, **arguments)


def _scored_positions(input_ids: Any, batch: Any) -> Tensor:
    """1 where a position predicts a response token: all that verl reads of an RL batch."""
    offsets = input_ids.offsets()
    live = torch.ones_like(input_ids.values())
    if {"prompts", "responses"} <= set(batch.keys()):
        prompts = batch["prompts"]
        if prompts.is_nested:
            prompt_lengths = prompts.offsets().diff()
        else:
            prompt_lengths = batch["attention_mask"][:, : prompts.shape[1]].sum(1)
        first = (offsets[:-1] + prompt_lengths - 1).repeat_interleave(offsets.diff(), output_size=len(live))
        live = (torch.arange(len(live), device=live.device) >= first).long()
    return torch.nested.nested_tensor_from_jagged(live, offsets)


SEAMS = [
    Seam(
        "verl.models.mcore.model_forward",
        "gptmodel_forward_model_engine",
        "model input_ids logits_processor logits_processor_args",
        WorkerHooks.forward,
    ),
    Seam(_ENGINE, "MegatronEngineWithLMHead.__init__", "engine_config", WorkerHooks.construct),
    Seam(_ENGINE, "MegatronEngineWithLMHead.infer_batch", "data", WorkerHooks.infer_batch),
    Seam(_ENGINE, "MegatronEngineWithLMHead.train_batch", "data loss_function", WorkerHooks.train_batch),
    Seam(_ENGINE, "MegatronEngineWithLMHead.save_checkpoint", "local_path", WorkerHooks.save_engine),
    Seam(_ENGINE, "MegatronEngineWithLMHead.load_checkpoint", "local_path", WorkerHooks.load_engine),
    Seam("verl.workers.engine_workers", "TrainingWorker.set_loss_fn", "loss_fn", WorkerHooks.set_loss_fn),
    Seam(_LOSSES, "kl_penalty", "logprob ref_logprob kl_penalty"),
]
