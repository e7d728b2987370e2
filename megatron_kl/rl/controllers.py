"""This module has the controllers of the KL coefficient."""

import dataclasses
import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any, get_args

import torch
from torch import Tensor

from megatron_kl._support import check_choice, check_format, check_number, warn_once
from megatron_kl.distributed import groups
from megatron_kl.ops.estimators import check_like
from megatron_kl.rl.batch_kl import BatchKL, ObservedTokens, reduce_batches
from megatron_kl.rl.pi_rule import PAUSE, PIRule
from megatron_kl.settings import KLSettings, Unit

_DEFAULT_RANGE = 1000.0
_FORMAT_VERSION = 1
_MOST_CHANGE = 2.0
_PATIENCE = 100  # updates in a row on one side of the target before it counts as out of reach
_STILL_BATCHES = 3  # the first two may have a KL of 0, where the learning rate warms up from 0
_ADVICE_ABOVE = (
    "Raise the target, or lower the learning rate. Under a long lag, the optimizer's momentum can keep the KL up at "
    "any coefficient: use a moving average or a reset."
)
_ADVICE_BELOW = (
    "The policy moves too little to get there: check its learning rate and its rewards, and how far a moving "
    "reference falls behind."
)


class KLController:
    """A KLController measures a batch's mean KL over all ranks. Subclasses say how the coefficient answers.

    `unit` is "token" (the mean over all tokens), "sequence_mean" (the mean of each sequence's mean) or
    "sequence_sum". `group` spans the data-, context- and pipeline-parallel ranks, and may be replaced.
    `last_input` is the KL that the latest `step` had for `update`, or None if it had none.
    """

    _negative_is_suspect = True  # it isn't for a truncated sum

    def __init__(self, coef: float, unit: str, group: groups.Group) -> None:
        check_choice("unit", unit, get_args(Unit))
        self.value = check_number("coef", coef, allow_zero=True)
        self.unit = unit
        self.group = group
        self.last_input: float | None = None
        self._observed = ObservedTokens()

    def observe(
        self,
        kl: Tensor,
        mask: Tensor | None,
        *,
        seq_tokens: Tensor | None = None,
        log_ratio: Tensor | None = None,
        importance_ratio: Tensor | None = None,
    ) -> None:
        """Add per-token `kl` [..., s] to the batch, with no collective and no host sync.

        Args:
            kl: The estimator's values, whose mean `step` returns.
            mask: Where it is 0, a token doesn't count. With None, every token does.
            seq_tokens: For each token, the number of scored tokens in its whole sequence. Without it each row is one
                whole sequence, so packed or context-parallel input needs it.
            log_ratio: With a sampled estimator, logprobs - ref_logprobs. PI control estimates the true KL from it.
                Give it in all of a batch's calls or in none.
            importance_ratio: p / sampler at each token, where something other than the scored policy p drew them,
                such as stale weights or another engine. It weights PI control's estimate, which is then the policy's
                KL. It needs `log_ratio`, and doesn't change the mean that `step` returns.
        """
        if importance_ratio is not None and log_ratio is None:
            raise ValueError("importance_ratio weights a sampled estimate, so it needs log_ratio")
        if not isinstance(kl, Tensor):
            raise ValueError(f"kl must be a tensor, got {type(kl).__name__}")
        check_like("mask", mask, "kl", kl, floating=False)
        check_like("seq_tokens", seq_tokens, "kl", kl, floating=False)
        check_like("log_ratio", log_ratio, "kl", kl)
        check_like("importance_ratio", importance_ratio, "kl", kl)
        if mask is None:
            mask = torch.ones_like(kl, dtype=torch.bool)
        if seq_tokens is None:
            seq_tokens = mask.bool().sum(-1, keepdim=True).expand_as(kl)
        self._observed.add(
            kl=kl, mask=mask, seq_tokens=seq_tokens, log_ratio=log_ratio, importance_ratio=importance_ratio
        )

    def step(self, *, update: bool = True, num_sequences: int | None = None) -> float | None:
        """End the batch: all-reduce what was observed, update the coefficient, and return the mean KL.

        With no tokens or a non-finite KL it returns None, and the coefficient stays. `num_sequences` is the batch's
        size, if only a share of it was observed.
        """
        (batch,) = reduce_batches([self._observed], self.group)
        return self._conclude(batch, update=update, num_sequences=num_sequences)

    def _conclude(self, batch: BatchKL, *, update: bool, num_sequences: int | None) -> float | None:
        self._observed = ObservedTokens()
        self.last_input = None
        if batch.tokens == 0 or not all(map(math.isfinite, (batch.observed.total, batch.sequences))):
            return None
        per_token = batch.mean(batch.weighted, "token")
        if self._negative_is_suspect and per_token.is_below_zero(errors=4) and per_token.value < -1e-3:
            warn_once(
                "The mean KL estimate is clearly negative, so these tokens weren't sampled from the scored policy. "
                "Check the sampling settings (greedy, top-k, top-p, temperature), pass the keep sets, or use k3 or "
                "the exact KL."
            )
        self.last_input = self._input_from(batch)
        if update and self.last_input is not None:
            self._answer(self.last_input, num_sequences or batch.sequences)
        return batch.mean(batch.observed, self.unit).value

    def _input_from(self, batch: BatchKL) -> float | None:
        """Return the KL for `update` to answer. None leaves the coefficient as it is."""
        return batch.mean(batch.observed, self.unit).value

    def _answer(self, kl: float, sequences: float) -> None:
        self.update(kl, sequences)

    def update(self, current_kl: float | Tensor, n_steps: float | Tensor) -> None:
        """Answer a mean KL that was measured on `n_steps` sequences."""

    def clear(self) -> None:
        """Forget what this rank has observed since the last `step`."""
        self._observed = ObservedTokens()

    def state_dict(self) -> dict[str, Any]:
        """Return the state between two batches: plain numbers, equal on all ranks."""
        return {"format_version": _FORMAT_VERSION, "value": self.value}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from `state`, with this controller's own settings."""
        check_format("controller state", state, _FORMAT_VERSION)
        self.value = check_number("the saved coefficient", state.get("value"), allow_zero=True)
        self.clear()


class FixedKLController(KLController):
    """This controller keeps a constant coefficient."""

    @groups.required_with_several_ranks("group")
    def __init__(self, coef: float, *, unit: str = "token", group: groups.Group = None) -> None:
        super().__init__(coef, unit, group)


class _TargetController(KLController):
    """This steers the KL to a target, within bounds, and never more than halves or doubles the coefficient at once."""

    def __init__(
        self, coef: float, target: float, min_coef: float | None, max_coef: float | None, unit: str, group: groups.Group
    ) -> None:
        super().__init__(check_number("an adaptive coef", coef), unit, group)
        self.target = check_number("target", target)
        # Even without bounds, a coefficient that reached 0 or infinity could never come back.
        self.min_coef = max(sys.float_info.min, check_number("min_coef", min_coef or 0, allow_zero=True))
        self.max_coef = sys.float_info.max if max_coef is None else check_number("max_coef", max_coef)
        if not self.min_coef <= self.value <= self.max_coef:
            raise ValueError(f"coef {coef} must lie between min_coef {min_coef} and max_coef {max_coef}")
        self._streak = 0  # updates in a row far above (+) or below (-) the target
        self._still_batches = 0  # in a row with a KL of exactly 0

    def _wanted(self, ratio: float, sequences: float) -> float:
        """Return the coefficient that the rule asks for when the KL is `ratio` times the target."""
        raise NotImplementedError

    def _bounded(self, coef: float) -> float:
        return min(max(coef, self.min_coef), self.max_coef)

    def _answer(self, kl: float, sequences: float) -> None:
        if self._has_moved(kl):
            self.update(kl, sequences)

    def _has_moved(self, kl: float) -> bool:
        """No coefficient holds a policy at a KL of exactly 0, so that says nothing about it."""
        self._still_batches = self._still_batches + 1 if kl == 0 else 0
        if self._still_batches == _STILL_BATCHES:
            warn_once(
                f"The KL has been exactly 0 for {_STILL_BATCHES} updates, so the policy doesn't move, and the "
                "coefficient stays as it is. Check that the optimizer gets gradients and changes the model's weights."
            )
        return kl != 0

    def update(self, current_kl: float | Tensor, n_steps: float | Tensor) -> None:
        ratio = float(current_kl) / self.target
        sequences = check_number("n_steps", float(n_steps), allow_zero=True)
        if not math.isfinite(ratio) or sequences == 0:
            return
        wanted = min(max(self._wanted(ratio, sequences), self.value / _MOST_CHANGE), self.value * _MOST_CHANGE)
        self.value = self._bounded(wanted)
        self._warn_if_stuck(ratio)

    def _warn_if_stuck(self, ratio: float) -> None:
        side = 0
        if ratio > 2:
            side = 1
        elif ratio < 0.5:
            side = -1
        self._streak = self._streak + side if self._streak * side > 0 else side
        advice = _ADVICE_ABOVE if ratio > 1 else _ADVICE_BELOW
        where = f"{'above' if ratio > 1 else 'below'} its target of {self.target:g}"
        if self.value == (self.max_coef if ratio > 1 else self.min_coef) and ratio != 1:
            warn_once(f"The KL coefficient sits at its bound of {self.value:g}, with the KL still {where}. {advice}")
        elif abs(self._streak) >= _PATIENCE:
            warn_once(f"The KL has stayed far {where} for {_PATIENCE} updates, so it may be out of reach. {advice}")

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.get("value") == 0:
            raise ValueError("the saved coefficient is 0, from which an adaptive one can never move")
        super().load_state_dict(state)
        self.value = self._bounded(self.value)


class AdaptiveKLController(_TargetController):
    """This follows the rule of Ziegler et al. (2019): coef *= 1 + clip(kl / target - 1, +-0.2) * n / horizon.

    n is the number of sequences with a scored token in the global batch, so `horizon` is in sequences.
    """

    @groups.required_with_several_ranks("group")
    def __init__(
        self,
        coef: float,
        target: float,
        horizon: float,
        *,
        min_coef: float | None = None,
        max_coef: float | None = None,
        unit: str = "token",
        group: groups.Group = None,
    ) -> None:
        super().__init__(coef, target, min_coef, max_coef, unit, group)
        self.horizon = check_number("horizon", horizon)

    def _wanted(self, ratio: float, sequences: float) -> float:
        return self.value * (1 + min(max(ratio - 1, -0.2), 0.2) * sequences / self.horizon)


class PIKLController(_TargetController):
    """This controller applies proportional-integral control of the coefficient's logarithm, once per batch.

    `ki` scales the answer to the KL's distance from its target, and `kp` the answer to its change, which damps the
    overshoot that comes from the KL lagging the coefficient. Both adapt: the slower the policy is to reach its target,
    the harder a change is answered, and each crossing of the target lowers the gain, which ends swings.

    While the KL climbs towards its target for the first time, the coefficient isn't lowered. Where raising it doesn't
    lower the KL, it goes back down.

    It steers by the true KL. Where `observe` gets `log_ratio`, or values of both signs, which can only be k1, `kl` is
    an estimate from those with far less noise than their mean. A KL that is 0, negative or not finite moves nothing.
    """

    @groups.required_with_several_ranks("group")
    def __init__(
        self,
        coef: float,
        target: float,
        *,
        kp: float = 1.0,
        ki: float = 0.05,
        min_coef: float | None = None,
        max_coef: float | None = None,
        unit: str = "token",
        group: groups.Group = None,
    ) -> None:
        super().__init__(coef, target, min_coef, max_coef, unit, group)
        self.kp = check_number("kp", kp, allow_zero=True)
        self.ki = check_number("ki", ki)
        self._rule = PIRule(base=self.value, floor=self.value)

    def _input_from(self, batch: BatchKL) -> float | None:
        observed = batch.mean(batch.weighted, self.unit)
        is_sampled = batch.has_log_ratios or batch.observed_is_signed
        if not is_sampled:
            return observed.value if observed.value >= 0 else None
        # Noise takes the mean of k1 below 0 in many batches. Further below, the tokens aren't the policy's.
        if observed.is_below_zero(errors=2):
            return None
        true_kl = batch.true_kl(self.unit)
        return true_kl if math.isfinite(true_kl) else None

    def update(self, current_kl: float | Tensor, n_steps: float | Tensor) -> None:
        """Answer a mean KL as it is given. One of 0 or less moves nothing."""
        kl = float(current_kl)
        if kl >= 0 and self._has_moved(kl):
            super().update(kl, n_steps)

    def _wanted(self, ratio: float, sequences: float) -> float:
        return self._rule.answer(ratio, kp=self.kp, ki=self.ki, bounded=self._bounded)

    def _warn_if_stuck(self, ratio: float) -> None:
        if self._rule.paused_batches:
            warn_once(
                f"Raising the KL coefficient didn't bring the KL down to its target of {self.target:g}, so it goes "
                f"back down for up to {PAUSE} updates. {_ADVICE_ABOVE}"
            )
        elif self._rule.arrived or not self._rule.is_on_its_way:
            super()._warn_if_stuck(ratio)

    def state_dict(self) -> dict[str, Any]:
        """It includes all that the rule remembers, under `rule`."""
        return {**super().state_dict(), "rule": dataclasses.asdict(self._rule)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Without a `rule`, it goes on from the saved coefficient as if the first approach were over."""
        saved_rule = PIRule.restored(state["rule"]) if "rule" in state else None
        super().load_state_dict(state)
        self._rule = saved_rule or PIRule(base=self.value, floor=self.value, arrived=True)


def step_together(
    controllers: Sequence[KLController],
    group: groups.Group,
    *,
    updates: Sequence[bool],
    num_sequences: Sequence[int | None],
) -> list[float | None]:
    """Do what each controller's `step` does, with one all-reduce for all of them."""
    batches = reduce_batches([controller._observed for controller in controllers], group)
    return [
        controller._conclude(batch, update=update, num_sequences=count)
        for controller, batch, update, count in zip(controllers, batches, updates, num_sequences, strict=True)
    ]


def make_meter(settings: KLSettings, group: groups.Group) -> KLController:
    """Return a controller that measures as that of `settings` does, and steers nothing."""
    return make_controller(KLSettings(kl_coef=0, kl_unit=settings.kl_unit, kl_rest=settings.kl_rest), group)


def make_controller(settings: KLSettings, group: groups.Group) -> KLController:
    """Choose a fixed coefficient without a target, Ziegler's rule with a horizon, and PI control otherwise."""
    is_truncated = settings.kl_rest == "truncate"
    if is_truncated and settings.kl_target is not None:
        raise ValueError(
            "kl_target can't steer by kl_rest truncate, whose sum isn't a divergence and can be negative while the "
            "policy is far from the reference. Use kl_rest tail with a target."
        )
    controller = _controller(settings, group)
    controller._negative_is_suspect = not is_truncated
    return controller


def _controller(settings: KLSettings, group: groups.Group) -> KLController:
    coef = settings.kl_coef
    target = settings.kl_target
    horizon = settings.kl_horizon
    unit = settings.kl_unit
    low = settings.kl_min_coef
    high = settings.kl_max_coef
    if target is None:
        if (horizon, low, high) != (None, None, None):
            raise ValueError(
                "kl_horizon, kl_min_coef and kl_max_coef only act on an adaptive coefficient: set kl_target"
            )
        return FixedKLController(coef, unit=unit, group=group)
    coef = check_number("an adaptive kl_coef", coef)
    low = coef / _DEFAULT_RANGE if low is None else low
    high = coef * _DEFAULT_RANGE if high is None else high
    if horizon is None:
        return PIKLController(coef, target, min_coef=low, max_coef=high, unit=unit, group=group)
    return AdaptiveKLController(coef, target, horizon, min_coef=low, max_coef=high, unit=unit, group=group)
