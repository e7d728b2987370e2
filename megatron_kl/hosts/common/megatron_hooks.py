"""Hooks in Megatron-LM's save and load, for the hosts that use those."""

import dataclasses
from typing import Any

from torch.utils._pytree import tree_map

from megatron_kl._support import patched
from megatron_kl.hosts.common import saving
from megatron_kl.hosts.common.hooks import Hooks, S
from megatron_kl.hosts.common.seams import Original, Seam
from megatron_kl.mcore import core


def check_checkpoint_format(args: Any) -> None:
    if getattr(args, "save", None) and args.ckpt_format != "torch_dist":
        raise ValueError(f"the KL state is saved in --ckpt-format torch_dist only, not in {args.ckpt_format}")


class MegatronHooks(Hooks[S]):
    def generate_state_dict(self, original: Original, **arguments: Any) -> Any:
        state_dict = original(**arguments)
        # A load asks for this too, with no iteration. Ours is read later, when the adapter has its model.
        if self.state is None or arguments.get("iteration") is None:
            return state_dict
        options = arguments.get("model_sd_kwargs") or {}
        ours = saving.entries(self.state, options.get("metadata"))
        if getattr(arguments["args"], "async_save", False):
            # A background save copies only what is on a GPU, and the next step overwrites a snapshot.
            ours = tree_map(_copied, ours)
        state_dict.update(ours)
        return state_dict

    def load_checkpoint(self, original: Original, **arguments: Any) -> Any:
        checkpointing = core("dist_checkpointing")
        load = checkpointing.load
        loads: list[tuple[str, int | None]] = []

        def noting(sharded_state_dict: Any, checkpoint_dir: Any, *rest: Any, **options: Any) -> Any:
            loaded = load(sharded_state_dict, checkpoint_dir, *rest, **options)
            loads.append((str(checkpoint_dir), loaded.get("iteration")))
            return loaded

        with patched(checkpointing, load=noting):
            result = original(**arguments)
        if loads:
            folder, saved_iteration = loads[0]
            iteration = result[0]
            # Weights that are only loaded to start from, or as a reference, come back as iteration 0.
            if iteration == saved_iteration and (iteration > 0 or not _is_fine_tuning()):
                self.resumed_from = folder
        return result


def _copied(entry: Any) -> Any:
    if not hasattr(getattr(entry, "data", None), "clone"):
        return entry
    return dataclasses.replace(entry, data=entry.data.clone())


def _is_fine_tuning() -> bool:
    from megatron.training import get_args

    return bool(getattr(get_args(), "finetune", False))


_MODULE = "megatron.training.checkpointing"
CHECKPOINT_SEAMS = [
    Seam(_MODULE, "generate_state_dict", "args iteration model_sd_kwargs", MegatronHooks.generate_state_dict),
    Seam(_MODULE, "load_checkpoint", "optimizer", MegatronHooks.load_checkpoint),
]
