"""Save a training run, and go on from it."""

import dataclasses
import json
import warnings
from pathlib import Path
from typing import Any

from megatron_kl.app.model.build import dtype_name
from megatron_kl.app.model.folder import ModelFiles
from megatron_kl.app.model.layout import Layout
from megatron_kl.app.options import TrainOptions
from megatron_kl.app.run_folder import CHECKPOINTS, saved_options
from megatron_kl.app.train import checkpoints
from megatron_kl.app.train.trainer import Trainer
from megatron_kl.flags import flag
from megatron_kl.settings import SCHEDULE_SETTINGS, describe_changes

# These decide which tensors a checkpoint holds.
_STRUCTURAL = (*SCHEDULE_SETTINGS, "kl_log_initial", "distributed_optimizer")
# These don't change what is computed.
_INCIDENTAL = {
    *(field.name for field in dataclasses.fields(Layout)), "steps", "output", "micro_batch_size", "max_tokens",
    "sample_batch_size", "overlap", "recompute_activations", "save_interval", "keep_checkpoints", "export", "timeout",
    "tensorboard", "wandb_project", "kl_snapshot_dir",
}  # fmt: skip


def _structure(
    options: TrainOptions, model: ModelFiles, reference: ModelFiles | None, precomputed: bool
) -> dict[str, Any]:
    """What a resume can't change, as JSON holds it."""
    # The labels and their values are stored, and compared on a resume. Rewording a label switches its check off.
    if precomputed:
        source = "precomputed"
    elif reference is not None:
        source = "--ref-model"
    else:
        source = "the policy"
    architecture = dataclasses.asdict(model.architecture)
    structure = {
        **{flag(name): getattr(options, name) for name in _STRUCTURAL},
        "--dtype": dtype_name(options),
        "expert parallelism": options.ep > 1,
        "the reference": source if options.uses_kl else "none",
        "the data": "--prompts" if options.prompts else "--rollouts",
        **{f"the model's {name}": value for name, value in architecture.items() if name != "max_length"},
    }
    if reference is not None:
        structure["the fingerprint of --ref-model's weights"] = reference.fingerprint()
    return json.loads(json.dumps(structure))


class Saver:
    def __init__(
        self, options: TrainOptions, model: ModelFiles, reference: ModelFiles | None, *, precomputed: bool
    ) -> None:
        self._options = options
        self._folder = Path(str(options.output)) / CHECKPOINTS
        self._structure = _structure(options, model, reference, precomputed)

    def newest(self) -> dict[str, Any] | None:
        """The manifest of the checkpoint to resume from. Says which settings changed, and refuses those that can't."""
        if not (found := checkpoints.complete(self._folder)):
            warnings.warn(f"{self._folder} holds no checkpoint, so the run starts at step 0.", stacklevel=1)
            return None
        manifest = checkpoints.read_manifest(found[-1])
        if fixed := describe_changes(manifest["structure"], self._structure):
            raise ValueError(
                f"{found[-1]} can't be resumed with these changes: {fixed}. Keep its settings, or start anew."
            )
        before, now = (
            {flag(name): value for name, value in values.items() if name not in _INCIDENTAL}
            for values in (manifest["options"], saved_options(self._options))
        )
        if changed := describe_changes(before, now):
            kept = "The weights, the position in the data and an adaptive coefficient go on from the checkpoint."
            warnings.warn(f"Resuming with changed settings: {changed}. {kept}", stacklevel=1)
        if manifest["step"] > self._options.steps:
            warnings.warn(f"The run is already at step {manifest['step']}, past --steps.", stacklevel=1)
        return {**manifest, "path": found[-1]}

    def save(self, trainer: Trainer, position: int) -> None:
        # Each step seeds its random streams from the seed and its own number, so those two are the whole RNG state.
        details = {"data_position": position, "structure": self._structure, "options": saved_options(self._options)}
        keep = self._options.keep_checkpoints
        checkpoints.save(self._folder, trainer.kl.steps_done, _sharded(trainer, loading=False), details, keep=keep)


def _sharded(trainer: Trainer, *, loading: bool) -> dict[str, Any]:
    return {**trainer.optimizer.sharded_state_dict(loading=loading), "kl": trainer.kl.sharded_state_dict()}


def restore(trainer: Trainer, path: Path) -> None:
    state = checkpoints.load(path, _sharded(trainer, loading=True))
    trainer.optimizer.load_state_dict(state)
    trainer.kl.load_state_dict(state["kl"])
