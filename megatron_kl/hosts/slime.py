"""slime: the fused head in all three passes, and a coefficient and reference that survive a resume.

    --custom-megatron-init-path megatron_kl.hosts.slime.install --custom-config-path kl.yaml

where kl.yaml has a mapping `megatron_kl` of settings.
"""

import contextlib
import dataclasses
import math
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from megatron_kl import flags
from megatron_kl._support import patched, warn_once
from megatron_kl.hosts.common.run_state import RunState, check_for_rl_host
from megatron_kl.hosts.common.saving import MegatronCheckpoints
from megatron_kl.hosts.common.seams import Adapter, Seam, announce
from megatron_kl.ops.estimators import kl_estimate
from megatron_kl.rl.advantages import estimator_for
from megatron_kl.rl.schedules import make_schedule
from megatron_kl.settings import HostSettings

_MODEL, _LOSS, _CP = (f"slime.backends.megatron_utils.{name}" for name in ("model", "loss", "cp_utils"))
_REPLAY_STAGE = "ROUTING_REPLAY_STAGE"
Original = Callable[..., Any]


def _needs_logits(args: Any) -> str | None:
    reasons = {
        "top-p replay": getattr(args, "rollout_top_p", 1.0) != 1.0,
        f"--loss-type {args.loss_type}": args.loss_type not in ("policy_loss", "sft_loss"),
        "--recompute-loss-function": args.recompute_loss_function,
        "multi-token prediction": getattr(args, "mtp_num_layers", None),
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


class _Hooks:
    """Each method wraps the function of its name."""

    def __init__(self, args: Any) -> None:
        given = getattr(args, "megatron_kl", None) or {}
        items = [("megatron_kl in --custom-config-path", key, str(value)) for key, value in given.items()]
        settings = HostSettings(**flags.parse_values(HostSettings, items))
        if getattr(args, "ref_update_interval", None):
            if make_schedule(settings).chosen():
                raise ValueError("--ref-update-interval conflicts with megatron-kl's reference schedule: choose one")
            settings = dataclasses.replace(settings, kl_ref_reset_interval=args.ref_update_interval)
        check_for_rl_host(settings, "slime")
        uses_kl = args.use_kl_loss or args.kl_coef != 0
        if not uses_kl and (
            settings.kl_coef or settings.kl_target or settings.kl_estimator or make_schedule(settings).chosen()
        ):
            raise ValueError("megatron-kl's KL settings need slime's --use-kl-loss, or its --kl-coef above 0")
        self._args, self._settings, self._uses_kl = args, settings, uses_kl
        self._coefficient = "kl_coef" if args.kl_coef != 0 else "kl_loss_coef"
        if settings.kl_estimator:
            estimator_for("reward" if args.kl_coef != 0 else "loss", settings.kl_estimator)
        if reason := _needs_logits(args):
            warn_once(f"megatron-kl can't honour {reason} in its fused head, so slime computes the logprobs itself.")
        self._reference_pass: tuple[Original, dict[str, Any], str | None] | None = None
        self._logprobs: list[Tensor] = []
        self._updated = False

    def _state(self, model: Any) -> RunState | None:
        """The actor's state, made when its model is first seen. A critic has none."""
        if getattr(model[0], "role", "actor") != "actor":
            return None
        if checkpoints.state is None:
            state = RunState(model, self._settings, getattr(self._args, self._coefficient))
            checkpoints.adopt(state, self._args)
            setattr(self._args, self._coefficient, state.controller.value)
        return checkpoints.state

    def _fused(self, state: RunState | None) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if state is None or _needs_logits(self._args) else state.deferred.holding_back()

    def forward_only(self, original: Original, **arguments: Any) -> Any:
        state = self._state(arguments["model"])
        if state is not None and state.rolling is not None and arguments.get("store_prefix") == "ref_":
            # The model now holds slime's own reference. Ours is swapped in once the policy is back.
            self._reference_pass = original, arguments, os.environ.get(_REPLAY_STAGE)
            return {}
        with self._fused(state):
            return original(**arguments)

    def compute_advantages_and_returns(self, original: Original, args: Any, rollout_data: Any) -> Any:
        if self._reference_pass is not None:
            (forward_only, arguments, stage), self._reference_pass = self._reference_pass, None
            before = {_REPLAY_STAGE: os.environ[_REPLAY_STAGE]} if stage else {}
            os.environ.update(dict.fromkeys(before, stage or ""))
            with checkpoints.state.reference_weights(), self._fused(checkpoints.state):
                rollout_data.update(forward_only(**arguments))
            os.environ.update(before)
        return original(args, rollout_data)

    def get_log_probs_and_entropy(self, original: Original, **arguments: Any) -> Any:
        args, deferred = self._args, checkpoints.state and checkpoints.state.deferred

        def score(_: Tensor, tokens: Tensor, *__: Any, with_entropy: bool, with_entropy_grad: bool, **___: Any) -> Any:
            # A KL in the reward and distillation use the logprobs of tool tokens too.
            mask = None if args.kl_coef != 0 or getattr(args, "use_opd", False) else deferred.loss_mask
            temperature = getattr(args, "rollout_temperature", 1.0)
            scores = deferred.score(tokens[None], mask=mask, entropy=with_entropy, temperature=temperature)
            entropy = None if scores.entropy is None else scores.entropy[0]
            return scores.logprobs.T, entropy if entropy is None or with_entropy_grad else entropy.detach()

        held = deferred and deferred.given is not None
        with patched(sys.modules[_LOSS], calculate_log_probs_and_entropy=score) if held else contextlib.nullcontext():
            result = original(**arguments)
        self._logprobs = [values.detach() for values in result[1]["log_probs"]]
        return result

    def compute_approx_kl(self, original: Original, **arguments: Any) -> Tensor:
        if not self._settings.kl_estimator:
            return original(**arguments)
        logprobs, ratio = arguments["log_probs"], arguments.get("importance_ratio")
        old = None if ratio is None else logprobs - ratio.log()
        return kl_estimate(logprobs, arguments["log_probs_base"], self._settings.kl_estimator, old_logprobs=old)

    def loss_function(self, original: Original, **arguments: Any) -> Any:
        result, batch = original(**arguments), arguments["batch"]
        if self._uses_kl and self._args.loss_type != "value_loss" and batch.get("ref_log_probs"):
            # Without an old policy's pass there is one optimizer step, or else the sampler's logprobs are the old ones.
            sampler = batch.get("rollout_log_probs") if self._args.use_rollout_logprobs else None
            start = torch.cat(batch.get("log_probs") or sampler or self._logprobs)
            kl = sys.modules[_LOSS].compute_approx_kl(start, torch.cat(batch["ref_log_probs"]), self._args.kl_loss_type)
            samples = zip(batch["loss_masks"], batch["total_lengths"], batch["response_lengths"], strict=True)
            counts = torch.cat(
                [sys.modules[_CP].slice_log_prob_with_cp(m * m.sum(), *lengths) for m, *lengths in samples]
            )
            checkpoints.state.observe(kl, counts, seq_tokens=counts, split_over_cp=True)
        return result

    def train_one_step(self, original: Original, **arguments: Any) -> Any:
        state = self._state(arguments["model"])
        with self._fused(state):
            losses, grad_norm = original(**arguments)
        self._updated |= grad_norm is None or math.isfinite(grad_norm)
        if state is not None and losses and self._uses_kl:
            losses["kl/coef"] = state.controller.value
        return losses, grad_norm

    def train(self, original: Original, **arguments: Any) -> Any:
        state, self._updated = self._state(arguments["model"]), False
        result = original(**arguments)
        if state is not None and self._uses_kl:
            announce(f"rollout {arguments['rollout_id']}: {state.finish(self._updated)}")
            setattr(self._args, self._coefficient, state.controller.value)
        return result


_hooks: _Hooks | None = None
checkpoints = MegatronCheckpoints()


def _seam(module: str, name: str, parameters: str) -> Seam:
    return Seam(module, name, parameters, lambda original, **arguments: getattr(_hooks, name)(original, **arguments))


ADAPTER = Adapter(
    "slime",
    ("commit 624b824a8",),
    [
        _seam(_MODEL, "forward_only", "model store_prefix"),
        _seam(_MODEL, "train_one_step", "model"),
        _seam(_MODEL, "train", "rollout_id model"),
        _seam(_LOSS, "compute_advantages_and_returns", "args rollout_data"),
        _seam(_LOSS, "get_log_probs_and_entropy", "logits with_entropy"),
        _seam(_LOSS, "compute_approx_kl", "log_probs log_probs_base kl_loss_type importance_ratio"),
        _seam(_LOSS, "loss_function", "batch logits"),
        Seam(_LOSS, "calculate_log_probs_and_entropy", "logits tokens with_entropy with_entropy_grad"),
        Seam(_CP, "slice_log_prob_with_cp", "total_length response_length"),
        *checkpoints.seams,
    ],
)


def install(args: Any) -> None:
    global _hooks
    hooks = _hooks or _Hooks(args)
    ADAPTER.install()
    _hooks = hooks


def uninstall() -> None:
    global _hooks
    ADAPTER.uninstall()
    checkpoints.reset()
    _hooks = None
