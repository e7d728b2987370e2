"""Compute Megatron's warm-up and decay, as a function of the step."""

import types

from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

from megatron_kl.app.options import TrainOptions


def learning_rate(options: TrainOptions, step: int) -> float:
    """Return the rate for the batch that follows `step` others. It has no state, so a resume has nothing to load."""
    # In the optimizer's own groups, the scheduler would set the weight decay too, and heed a checkpoint's peak.
    group: dict[str, float] = {}
    scheduler = OptimizerParamScheduler(
        types.SimpleNamespace(param_groups=[group]),
        init_lr=0.0,
        max_lr=options.lr,
        min_lr=options.min_lr,
        lr_warmup_steps=options.lr_warmup_iters,
        lr_decay_steps=options.lr_decay_iters or options.lr_warmup_iters + 1,  # only a constant rate has none
        lr_decay_style=options.lr_decay_style,
        start_wd=0.0,
        end_wd=0.0,
        wd_incr_steps=1,
        wd_incr_style="constant",
    )
    scheduler.step(step)
    return group["lr"]
