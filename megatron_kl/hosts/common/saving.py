"""Our state inside a host's distributed checkpoints."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from torch.utils._pytree import tree_map

from megatron_kl._support import patched, warn_once
from megatron_kl.hosts.common.seams import Seam, announce
from megatron_kl.mcore import core
from megatron_kl.rl.schedules import make_schedule
from megatron_kl.settings import KLSettings, describe_changes, values_of

_STATE, _SETTINGS = "megatron_kl", "megatron_kl_settings"
_MODULE = "megatron.training.checkpointing"


def entries(state: Any, metadata: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """What to add to a sharded state dict, for a `KLRegularizer` or a `RunState`."""
    return {_STATE: state.sharded_state_dict(metadata=metadata), _SETTINGS: values_of(state.settings, KLSettings)}


def restore(state: Any, folder: str) -> None:
    checkpointing = core("dist_checkpointing")
    is_sharded = checkpointing.check_is_distributed_checkpoint(folder)
    saved = checkpointing.load_common_state_dict(folder).get(_SETTINGS) if is_sharded else None
    if saved is None:
        warn_once(f"{folder} holds no KL state, so the coefficient and the reference start afresh from its weights.")
        return
    changes = describe_changes(saved, values_of(state.settings, KLSettings))
    if make_schedule(KLSettings(**saved)) != make_schedule(state.settings):
        raise ValueError(f"{folder} lacks the snapshots for another reference schedule: {changes}")
    if changes:
        warn_once(f"Resuming with changed KL settings: {changes}.")
    metadata = checkpointing.load_content_metadata(folder)
    state.load_state_dict(checkpointing.load({_STATE: state.sharded_state_dict(metadata=metadata)}, folder)[_STATE])
    announce(f"restored step {state.steps_done}, with coefficient {state.controller.value:g}, from {folder}.")


def _copied(entry: Any) -> Any:
    return (
        dataclasses.replace(entry, data=entry.data.clone()) if hasattr(getattr(entry, "data", None), "clone") else entry
    )


class MegatronCheckpoints:
    """Seams in Megatron-LM's save and load. `state` is what they save, once the adapter has called `adopt`."""

    def __init__(self) -> None:
        self.state: Any = None
        self._resumed_from: str | None = None
        self.seams = [
            Seam(_MODULE, "generate_state_dict", "args iteration model_sd_kwargs", self._generate),
            Seam(_MODULE, "load_checkpoint", "optimizer", self._load),
        ]

    def adopt(self, state: Any, args: Any) -> None:
        """Start saving `state`, after restoring it if the host resumed."""
        if getattr(args, "save", None) and args.ckpt_format != "torch_dist":
            raise ValueError(f"the KL state is saved in --ckpt-format torch_dist only, not in {args.ckpt_format}")
        if self._resumed_from is not None:
            restore(state, self._resumed_from)
        self.state = state

    def reset(self) -> None:
        self.state = self._resumed_from = None

    def _generate(self, original: Callable[..., Any], **arguments: Any) -> Any:
        state_dict = original(**arguments)
        # A load asks for this too, with no iteration. Ours is read later, when the adapter has its model.
        if self.state is not None and arguments.get("iteration") is not None:
            ours = entries(self.state, (arguments.get("model_sd_kwargs") or {}).get("metadata"))
            # A background save copies only what is on a GPU, and the next step overwrites a snapshot.
            state_dict.update(tree_map(_copied, ours) if getattr(arguments["args"], "async_save", False) else ours)
        return state_dict

    def _load(self, original: Callable[..., Any], **arguments: Any) -> Any:
        checkpointing, folders = core("dist_checkpointing"), []
        load = checkpointing.load

        def noting(sharded_state_dict: Any, checkpoint_dir: Any, *rest: Any, **options: Any) -> Any:
            loaded = load(sharded_state_dict, checkpoint_dir, *rest, **options)
            folders.append((str(checkpoint_dir), loaded.get("iteration")))
            return loaded

        with patched(checkpointing, load=noting):
            result = original(**arguments)
        # Weights that are only loaded to start from, or as a reference, come back as iteration 0.
        if folders and folders[0][1] == result[0] and (result[0] > 0 or not _is_fine_tuning()):
            self._resumed_from = folders[0][0]
        return result


def _is_fine_tuning() -> bool:
    from megatron.training import get_args

    return bool(getattr(get_args(), "finetune", False))
