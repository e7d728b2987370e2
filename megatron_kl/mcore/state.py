"""The controller and the reference as one piece of a Megatron distributed checkpoint."""

from collections.abc import Mapping
from typing import Any

import torch.distributed as dist

from megatron_kl._support import check_format
from megatron_kl.mcore import core
from megatron_kl.mcore.swap import ModelReference
from megatron_kl.rl.controllers import FixedKLController, KLController

_FORMAT_VERSION = 1


def sharded_state(
    step: int, controller: KLController, rolling: ModelReference | None, prefix: str, metadata: Mapping[str, Any] | None
) -> dict[str, Any]:
    prefix = prefix or "kl."  # without one, the snapshots' keys would be the policy's
    state = {
        "format_version": _FORMAT_VERSION,
        "step": step,
        "controller": controller.state_dict(),
        "reference": rolling and rolling.state_dict(snapshots=False),
    }
    shared = core("dist_checkpointing.mapping").ShardedObject(f"{prefix}state", state, (1,), (0,), dist.get_rank())
    return {"state": shared, "snapshots": rolling.sharded_snapshots(f"{prefix}reference.", metadata) if rolling else {}}


def load_state(loaded: Mapping[str, Any], controller: KLController, rolling: ModelReference | None) -> int:
    """Returns the step. A fixed coefficient is a setting and not state, so it stays as it was set."""
    state = loaded["state"]
    check_format("KL state", state, _FORMAT_VERSION)
    if rolling is not None:
        if state["reference"] is None:
            raise ValueError("the checkpoint holds no reference, because its run kept none")
        saved = loaded.get("snapshots", {})  # a rank that owns no tensor gets none back
        rolling.load_state_dict(
            {**state["reference"], "snapshots": {key: saved.get(key, {}) for key in rolling.snapshots()}}
        )
    if not isinstance(controller, FixedKLController):
        controller.load_state_dict(state["controller"])
    return state["step"]
