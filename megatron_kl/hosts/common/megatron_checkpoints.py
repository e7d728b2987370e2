"""Keep our state in the checkpoints of the hosts that save and load with Megatron-LM's functions."""

import dataclasses
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch.utils._pytree import tree_map

from megatron_kl._support import patched
from megatron_kl.hosts.common import saving
from megatron_kl.hosts.common.hooks import Hooks, S
from megatron_kl.hosts.common.patch_points import Original, PatchPoint
from megatron_kl.mcore import core

_MODULE = "megatron.training.checkpointing"


def check_checkpoint_format(args: Any) -> None:
    """Refuse the formats that can't hold our state, in a job whose coefficient or reference depends on it."""
    if getattr(args, "save", None) and args.ckpt_format not in ("torch_dist", "torch"):
        raise ValueError(f"the KL state is saved with --ckpt-format torch_dist or torch, not {args.ckpt_format}")
    kind = getattr(args, "non_persistent_ckpt_type", None)
    if kind is not None and (kind != "global" or args.ckpt_format != "torch_dist"):
        raise ValueError(
            f"--non-persistent-ckpt-type {kind} with --ckpt-format {args.ckpt_format} can't hold the KL state, so a "
            "resume would lose the coefficient and the reference: use global with torch_dist, or leave it out"
        )


class CheckpointHooks(Hooks[S]):
    def generate_state_dict(
        self, original: Original, *, args: Any, iteration: int | None, model_sd_kwargs: dict[str, Any] | None
    ) -> Any:
        state_dict = original()
        # A load asks for this too, with no iteration. Ours is read later, when the adapter has its model.
        if self.state is None or iteration is None or args.ckpt_format != "torch_dist":
            return state_dict
        metadata = (model_sd_kwargs or {}).get("metadata")
        state_dict.update(entries_to_save(self.state, metadata, is_async=getattr(args, "async_save", False)))
        return state_dict

    def save_checkpoint(self, original: Original, *, iteration: int, non_persistent_ckpt: bool) -> Any:
        args = _args()
        if self.state is not None and args.ckpt_format == "torch" and not non_persistent_ckpt:
            # First, because Megatron's own save ends by marking the checkpoint as complete.
            saving.save_beside(self.state, _folder(args.save, iteration))
        return original()

    def load_checkpoint(self, original: Original, *, optimizer: Any) -> Any:
        checkpointing = core("dist_checkpointing")
        load = checkpointing.load
        loads: list[tuple[str, int | None]] = []

        def recording_load(sharded_state_dict: Any, checkpoint_dir: Any, *rest: Any, **options: Any) -> Any:
            loaded = load(sharded_state_dict, checkpoint_dir, *rest, **options)
            loads.append((str(checkpoint_dir), loaded.get("iteration")))
            return loaded

        with patched(checkpointing, load=recording_load):
            result = original()
        iteration = result[0]
        if loads:
            folder, saved_iteration = loads[0]
            # Weights that are only loaded to start from, or as a reference, come back as iteration 0.
            if iteration == saved_iteration and (iteration > 0 or not _args().finetune):
                self.resumed_from = folder
        elif optimizer is not None and not _args().finetune and _args().load:
            folder = _folder(_args().load, iteration)
            if Path(folder).is_dir():  # one of --ckpt-format torch
                self.resumed_from = str(Path(folder) / saving.OWN_FOLDER)
        return result


def entries_to_save(state: saving.Saved, metadata: Mapping[str, Any] | None, *, is_async: bool) -> dict[str, Any]:
    entries = saving.entries(state, metadata)
    # A background save copies only what is on a GPU, and the next step overwrites a snapshot.
    return tree_map(_copied, entries) if is_async else entries


def _copied(entry: Any) -> Any:
    if not hasattr(getattr(entry, "data", None), "clone"):
        return entry
    return dataclasses.replace(entry, data=entry.data.clone())


def _args() -> Any:
    return sys.modules[_MODULE].get_args()


def _folder(root: str, iteration: int) -> str:
    return sys.modules[_MODULE].get_checkpoint_name(root, iteration, return_base_dir=True)


CHECKPOINT_PATCH_POINTS = [
    PatchPoint(_MODULE, "generate_state_dict", CheckpointHooks.generate_state_dict),
    PatchPoint(_MODULE, "save_checkpoint", CheckpointHooks.save_checkpoint),
    PatchPoint(_MODULE, "load_checkpoint", CheckpointHooks.load_checkpoint),
    PatchPoint(_MODULE, "get_checkpoint_name", parameters=("iteration", "return_base_dir")),
]
