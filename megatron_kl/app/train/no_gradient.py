"""Refuse a run that can't learn anything, before step 0 where that can be known, and otherwise at its end.

`has_teacher` says that the KL term pulls the policy towards something other than its own start. With --lr 0 a run is
a measurement, and needs no gradient.
"""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from megatron_kl.app.model.folder import ModelFiles
from megatron_kl.app.options import TrainOptions
from megatron_kl.app.train.file_source import FileSource
from megatron_kl.app.train.prompt_source import PromptSource
from megatron_kl.data.rollouts import Rollout
from megatron_kl.mcore.hf.weights import open_tensors

_ROUNDING_NOISE = 1e-6  # of a gradient's norm
_NO_SIGNAL = "no group has any signal: the rewards within each are equal"


def is_another_model(reference: ModelFiles | None, model: ModelFiles) -> bool:
    """It reads no further than the first tensor that differs."""
    if reference is None:
        return False
    if reference.architecture != model.architecture:
        return True
    theirs, ours = (open_tensors(each.folder, each.architecture) for each in (reference, model))
    return not all(torch.equal(theirs[name][:].float(), ours[name][:].float()) for name in sorted(ours, reverse=True))


def _has_signal(rollouts: Sequence[Rollout]) -> bool:
    rewards = collections.defaultdict(set)
    for rollout in rollouts:
        rewards[rollout.group].add(rollout.reward)
    return any(len(rewards[rollout.group]) > 1 and any(rollout.loss_mask) for rollout in rollouts)


def check_can_learn(options: TrainOptions, source: PromptSource | FileSource, *, has_teacher: bool) -> None:
    if options.lr == 0:
        return
    if source.distils and not has_teacher:
        raise ValueError(
            "--ref-model has the same weights as --model, and there is no reward, so every gradient would be 0. "
            "Name another teacher, or give rewards."
        )
    if isinstance(source, PromptSource):
        if options.top_k == 1 and not (has_teacher or options.entropy_coef):
            raise ValueError("with --top-k 1 a group's responses are all the same, so every gradient would be 0")
        return
    rollouts = source.first_rollouts(options.steps)
    used = f"the {len(rollouts)} rollout(s) of {options.rollouts} that the run trains on"
    if not any(any(rollout.loss_mask) for rollout in rollouts):
        raise ValueError(f"no token has a loss in {used}, so every gradient would be 0. Check their masks.")
    if not (has_teacher or options.entropy_coef or _has_signal(rollouts)):
        raise ValueError(f"in {used}, {_NO_SIGNAL}. Every gradient would be 0: check the fields reward and group.")


def check_has_learnt(options: TrainOptions, metrics: Sequence[Mapping[str, Any]], *, has_teacher: bool) -> None:
    """`metrics` has a line for each step since step 0. A step with no update has no gradient norm."""
    updates = [row for row in metrics if row.get("grad_norm") is not None]
    if metrics and not updates:
        remedy = "a lower --initial-loss-scale, or --dtype bf16" if options.dtype == "fp16" else "--dtype fp32"
        raise ValueError(
            "every step was skipped, because its gradient wasn't finite. The run learnt nothing, and nothing "
            f"is exported. Check the model's weights and the data, or try {remedy}."
        )
    if options.lr == 0 or len(metrics) < options.steps:  # a line that is lost may have had a gradient
        return
    # Adam makes full steps of rounding noise, and the KL then has a gradient. So the norms alone can't tell.
    if not (has_teacher or options.entropy_coef) and all(row.get("no_signal") == 1 for row in updates):
        cause = f"in every step, {_NO_SIGNAL}. Check the reward, and whether --max-new-tokens cuts the responses off"
    elif all(row["grad_norm"] <= _ROUNDING_NOISE for row in updates):
        cause = "the rewards have no signal, or the teacher is the student"
    else:
        return
    raise ValueError(f"every gradient was 0, so the run learnt nothing, and nothing is exported: {cause}.")
