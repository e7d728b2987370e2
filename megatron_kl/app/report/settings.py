"""Describe a run's settings, in words and as a table."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from megatron_kl.app.options import DEFAULTS, TrainOptions
from megatron_kl.app.report.wording import counted
from megatron_kl.flags import flag
from megatron_kl.rl.kl_term import KLTerm

_UNITS = {"token": "per token", "sequence_mean": "per token, averaged by response", "sequence_sum": "per response"}
_DIVERGENCES = {
    "full": "the exact KL",
    "reverse": "the exact KL",
    "forward": "the forward KL",
    "jsd": "the Jensen-Shannon divergence",
}


class Setting(NamedTuple):
    """`values` has one for each run. `chosen` says that one of them isn't the default."""

    flag: str
    values: list[str]
    meaning: str
    chosen: bool


def table(runs: Sequence[Mapping[str, Any]]) -> list[Setting]:
    """A run of an earlier version lacks the newer settings."""
    rows = []
    for field in dataclasses.fields(TrainOptions):
        if values := [run[field.name] for run in runs if field.name in run]:
            rows.append(
                Setting(
                    flag=flag(field.name),
                    values=[_written(run[field.name]) if field.name in run else "-" for run in runs],
                    meaning=field.metadata["help"],
                    chosen=any(value != getattr(DEFAULTS, field.name) for value in values),
                )
            )
    return rows


def _written(value: object) -> str:
    if value is None:
        return "not set"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _reference(options: TrainOptions) -> str:
    start = options.ref_model or "the model's starting weights"
    if options.rollouts and options.precomputed_reference:
        start += ", unless the file of rollouts has its own"
    if options.kl_penalty_step_lag is not None:
        return f"the policy of {counted(options.kl_penalty_step_lag, 'step')} earlier"
    if options.kl_ref_step is not None:
        return f"{start}, and from step {options.kl_ref_step} on that step's policy"
    if options.kl_ref_reset_interval is not None:
        return f"{start}, reset to the policy every {counted(options.kl_ref_reset_interval, 'step')}"
    if options.kl_ref_ema_decay is not None:
        return f"a moving average of the policy, with decay {options.kl_ref_ema_decay:g}, from {start}"
    return start


def _data(options: TrainOptions) -> str:
    if options.sft:
        return f"{counted(options.batch_size, 'row')} a step, from {options.sft}, to fine-tune on"
    if options.prompts is None:
        return f"{counted(options.batch_size, 'rollout')} a step, from {options.rollouts}"
    return (
        f"{counted(options.batch_size, 'response')} a step, {options.group_size} to each prompt of {options.prompts}, "
        f"with up to {counted(options.max_new_tokens, 'token')} at temperature {options.temperature:g}"
    )


def _kl(options: TrainOptions) -> str:
    if options.kl_coef == 0:
        return "none: its coefficient is 0"
    placement = options.kl_placement
    default = KLTerm.choose(placement=placement, estimator=None, off_policy_ratio=False).estimator
    estimator = options.kl_estimator or default
    name = _DIVERGENCES.get(estimator, f"the estimator {estimator}")
    term = f"{name} in the {placement}, measured {_UNITS[options.kl_unit]}"
    if options.kl_target is None:
        return f"{term}, with a fixed coefficient of {options.kl_coef:g}"
    rule = "PI control" if options.kl_horizon is None else "Ziegler's rule"
    return f"{term}. {rule} moves its coefficient from {options.kl_coef:g}, towards a KL of {options.kl_target:g}"


def describe(settings: Mapping[str, Any]) -> dict[str, str]:
    """Return what a colleague asks first, or nothing without a model, since defaults would then be a guess."""
    if not settings.get("model"):
        return {}
    options = dataclasses.replace(DEFAULTS, **{name: value for name, value in settings.items() if value is not None})
    distils = options.prompts is not None and options.reward is None
    is_scheduled = options.lr_warmup_iters > 0 or options.lr_decay_style != "constant"
    facts = {
        "Model": options.model,
        "Reference": _reference(options),
        "Data": _data(options),
        "Stops at": " or ".join(json.dumps(text, ensure_ascii=False) for text in options.stop or []),
        "Reward": "none: the run distils the reference" if distils else options.prompts and options.reward,
        "Held out": options.eval_prompts,
        "KL term": _kl(options),
        "Learning rate": f"{options.lr:g}" + (" at its peak" if is_scheduled else ""),
    }
    return {name: fact for name, fact in facts.items() if fact}
