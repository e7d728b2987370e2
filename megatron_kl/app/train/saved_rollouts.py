"""The lines of --save-rollouts, in the format that `score` and `train` read."""

from typing import Any

import numpy as np

from megatron_kl.data.rollouts import Rollout


def saved_row(rollout: Rollout) -> dict[str, Any]:
    """The log adds the step. What the rollout lacks, such as a reward in distillation, is left out."""
    row = {
        "group": rollout.group,
        **rollout.fields,
        "reward": rollout.reward,
        "truncated": rollout.truncated,
        "temperature": rollout.temperature,
        "prompt_ids": rollout.prompt_ids,
        "response_ids": rollout.response_ids,
        "loss_mask": rollout.loss_mask,
        "logprobs": rollout.logprobs,
    }
    if rollout.logprobs and not any(rollout.logprobs):
        row["logprobs_measured"] = True  # the reader would take them for a placeholder
    if (sets := rollout.keep_sets) is not None:
        row["keep_ids"] = [ids.tolist() for ids in np.split(sets.ids, sets.sizes.cumsum()[:-1])]
    return {name: value for name, value in row.items() if value is not None}
