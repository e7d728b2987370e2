"""Save our state inside a host's distributed checkpoints or beside them, and restore it."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch.distributed as dist

from megatron_kl._support import announce, warn_once
from megatron_kl.distributed import groups
from megatron_kl.hosts.common.run_state import RunState
from megatron_kl.mcore import core
from megatron_kl.mcore.state import KLState
from megatron_kl.mcore.step.regularizer import KLRegularizer
from megatron_kl.rl.schedules import make_schedule
from megatron_kl.settings import KLSettings, describe_changes, values_of

OWN_FOLDER = "megatron_kl"
_STATE = "megatron_kl"
_SETTINGS = "megatron_kl_settings"
_TEACHERS = "megatron_kl_teachers"
_DOMAINS = "megatron_kl_domains"
Saved = KLState | KLRegularizer


def entries(state: Saved, metadata: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Return what to add to a sharded state dict."""
    found = {_STATE: state.sharded_state_dict(metadata=metadata), _SETTINGS: values_of(state.settings, KLSettings)}
    return found | {_TEACHERS: teachers, _DOMAINS: _domains(state)} if (teachers := _teachers(state)) else found


def _teachers(state: Saved) -> dict[str, str | None]:
    return state.domain_file.teachers if isinstance(state, RunState) else {}


def _domains(state: Saved) -> dict[str, Any]:
    return state.domain_file.described() if isinstance(state, RunState) else {}


def save_beside(state: Saved, checkpoint: str | Path) -> None:
    """Write our entries as a distributed checkpoint of our own, in the folder of one that can't hold them."""
    folder = Path(checkpoint) / OWN_FOLDER
    with groups.failing_together(dist.group.WORLD):
        if dist.get_rank() == 0:
            shutil.rmtree(folder, ignore_errors=True)  # a resumed run may save the same step again
    with groups.failing_together(dist.group.WORLD):
        folder.mkdir(parents=True, exist_ok=True)
    core("dist_checkpointing").save(entries(state), str(folder))


def restore(state: Saved, folder: str) -> None:
    checkpointing = core("dist_checkpointing")
    is_sharded = checkpointing.check_is_distributed_checkpoint(folder)
    common = checkpointing.load_common_state_dict(folder) if is_sharded else {}
    saved = common.get(_SETTINGS)
    if saved is None:
        warn_once(f"{folder} holds no KL state, so the coefficient and the reference start afresh from its weights.")
        return
    changes = describe_changes(
        saved | common.get(_DOMAINS, {}), values_of(state.settings, KLSettings) | _domains(state)
    )
    if make_schedule(KLSettings(**saved)) != make_schedule(state.settings):
        raise ValueError(f"{folder} lacks the snapshots for another reference schedule: {changes}")
    if common.get(_TEACHERS, {}) != _teachers(state):
        raise ValueError(
            f"{folder} was saved with the domains and teachers {common.get(_TEACHERS, {})}, but now they are "
            f"{_teachers(state)}. A resume takes their coefficients and weights from there, so keep the saved ones."
        )
    if changes:
        warn_once(f"Resuming with changed KL settings: {changes}.")
    metadata = checkpointing.load_content_metadata(folder)
    loaded = checkpointing.load({_STATE: state.sharded_state_dict(metadata=metadata)}, folder)
    state.load_state_dict(loaded[_STATE])
    coefs = state.coefs() if isinstance(state, RunState) else [state.controller.value]
    shown = " and ".join(f"{coef:g}" for coef in coefs)
    announce(f"restored step {state.steps_done}, with coefficient {shown}, from {folder}.")
