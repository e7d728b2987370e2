"""Wrap a model in Megatron's DDP and optimizer, with a step that a non-finite gradient can't corrupt."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer.clip_grads import clip_grad_by_total_norm_fp32

from megatron_kl.mcore.model.chunks import Chunks

_CHECKPOINT_METADATA = {"distrib_optim_sharding_type": "fully_reshardable", "chained_optim_avoid_prefix": True}


def _place_step(adam: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    """torch's Adam counts its steps for each parameter, and the fused ones for each group."""
    states = list(saved["state"].values())
    step = max(int(holder.pop("step", None) or 0) for holder in [*states, *saved["param_groups"]])
    if isinstance(adam, torch.optim.Adam):
        for state in states:
            state["step"] = torch.tensor(float(step))
    else:
        for group in saved["param_groups"]:
            group["step"] = step


class Optimizer:
    """The Optimizer runs Adam on `chunks.wrapped`. It is TE's or Apex's fused one where Megatron finds either.

    `options` go to Megatron's OptimizerConfig. `overlap` hides the gradient reduction behind backward and, with the
    distributed optimizer, the parameter gather behind forward.
    """

    def __init__(self, model: list[Any], *, distributed: bool = False, overlap: bool = False, **options: Any) -> None:
        config = Chunks(model).config
        ddp = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True,
            use_distributed_optimizer=distributed,
            overlap_grad_reduce=overlap,
            overlap_param_gather=overlap and distributed,
        )
        wrapped = [
            DistributedDataParallel(config, ddp, chunk, disable_bucketing=i > 0) for i, chunk in enumerate(model)
        ]
        self.chunks = Chunks(wrapped)
        self._settings = OptimizerConfig(
            optimizer="adam",
            bf16=config.bf16,
            fp16=config.fp16,
            params_dtype=config.params_dtype,
            use_distributed_optimizer=distributed,
            overlap_param_gather=ddp.overlap_param_gather,
            **options,
        )
        self.megatron = get_megatron_optimizer(self._settings, wrapped)
        config.finalize_model_grads_func = finalize_model_grads
        config.grad_scale_func = self.megatron.scale_loss
        if overlap:
            config.no_sync_func = [chunk.no_sync for chunk in wrapped] if len(wrapped) > 1 else wrapped[0].no_sync
        self._give_each_parameter_its_state()

    def _parts(self) -> list[Any]:
        return [part for part in self.megatron.chained_optimizers if not getattr(part, "is_stub_optimizer", False)]

    def _torch_adams(self) -> list[torch.optim.Adam]:
        return [part.optimizer for part in self._parts() if isinstance(part.optimizer, torch.optim.Adam)]

    def _give_each_parameter_its_state(self) -> None:
        """For torch's Adam, Megatron can't save or load before the first step, and loads one shared step counter."""
        for adam in self._torch_adams():
            for parameter in (parameter for group in adam.param_groups for parameter in group["params"]):
                state = adam.state[parameter]
                for moment in {"exp_avg", "exp_avg_sq"} - state.keys():
                    state[moment] = torch.zeros_like(parameter)
                state["step"] = torch.tensor(float(state.get("step", 0)))

    @property
    def loss_scale(self) -> float:
        return float(self.megatron.get_loss_scale())

    def set_lr(self, lr: float) -> None:
        for group in self.megatron.param_groups:
            group["lr"] = lr

    def zero_grad(self) -> None:
        for chunk in self.chunks.wrapped:
            chunk.zero_grad_buffer()
        self.megatron.zero_grad()

    @torch.no_grad()
    def step(self) -> float | None:
        """Return the gradient's norm before clipping, or None on every rank, with no update, if it isn't finite."""
        if self.megatron.prepare_grads():
            return None
        norm = float(self.megatron.get_grad_norm())
        if not math.isfinite(norm):
            return None  # Megatron's own step() checks this only under fp16
        for part in self._parts():
            if self._settings.clip_grad > 0 and (parameters := part.get_parameters()):
                clip_grad_by_total_norm_fp32(parameters, self._settings.clip_grad, norm)
        self.megatron.step_with_ready_grads()
        return norm

    def sharded_state_dict(self, *, loading: bool) -> dict[str, Any]:
        """Return the model and the optimizer, with its loss scale."""
        self.chunks.finish_param_gather()
        metadata = {**_CHECKPOINT_METADATA, "dp_cp_group": self.chunks.dp_cp}
        state = {f"model{i}": model.sharded_state_dict(metadata=metadata) for i, model in enumerate(self.chunks.models)}
        optimizer = self.megatron.sharded_state_dict(state, is_loading=loading, metadata=metadata)
        return {**state, "optimizer": optimizer}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for index, model in enumerate(self.chunks.models):
            model.load_state_dict(state[f"model{index}"])
        with torch.no_grad(), self._keeping_hyperparameters(), self._placing_steps():
            self.megatron.load_state_dict(state["optimizer"])
        self._give_each_parameter_its_state()

    @contextlib.contextmanager
    def _placing_steps(self) -> Iterator[None]:
        """Put the saved step counter where this Adam keeps it, whichever Adam saved it.

        Megatron 0.16 saves no counter of 0, and fails on torch's counters as it loads distributed moments.
        """
        steps: list[tuple[dict[str, Any], Any]] = []

        def take(adam: torch.optim.Optimizer) -> None:
            steps.extend((state, state.pop("step")) for state in adam.state.values())

        with contextlib.ExitStack() as hooks:
            for part in self._parts():
                hooks.enter_context(part.optimizer.register_load_state_dict_pre_hook(_place_step))
            for adam in self._torch_adams():
                hooks.enter_context(adam.register_load_state_dict_post_hook(take))
            yield
        for state, step in steps:
            state["step"] = step

    @contextlib.contextmanager
    def _keeping_hyperparameters(self) -> Iterator[None]:
        """A checkpoint would overrule this run's weight decay and epsilon."""
        keys = {"weight_decay", "eps", "bias_correction"}  # the fused Adams need the last, which torch's doesn't save
        before = [{key: group[key] for key in keys & group.keys()} for group in self.megatron.param_groups]
        yield
        for group, values in zip(self.megatron.param_groups, before, strict=True):
            group.update(values)
