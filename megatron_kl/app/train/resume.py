"""Save a training run, and go on from it."""

import dataclasses
import json
import warnings
from pathlib import Path
from typing import Any

import torch.distributed as dist

from megatron_kl.app import checksums, inputs
from megatron_kl.app.model.build import dtype_name
from megatron_kl.app.model.folder import ModelFiles
from megatron_kl.app.model.layout import Layout
from megatron_kl.app.options import DEFAULTS, TrainOptions
from megatron_kl.app.run_folder import CHECKPOINTS, RunFolder, saved_options
from megatron_kl.app.train import checkpoints
from megatron_kl.app.train.trainer import Trainer
from megatron_kl.distributed import groups
from megatron_kl.flags import flag
from megatron_kl.mcore.hf.export import side_files
from megatron_kl.settings import SCHEDULE_SETTINGS, describe_changes

# These decide which tensors a checkpoint holds.
_STRUCTURAL = (*SCHEDULE_SETTINGS, "kl_log_initial", "distributed_optimizer")
# These don't change what is computed.
_INCIDENTAL = {
    *(field.name for field in dataclasses.fields(Layout)), "steps", "output", "micro_batch_size", "max_tokens",
    "sample_batch_size", "overlap", "recompute_activations", "save_interval", "keep_checkpoints", "export", "timeout",
    "tensorboard", "wandb_project", "kl_snapshot_dir", "save_rollouts", "eval_prompts", "eval_interval",
}  # fmt: skip


def _described(label: str, model: ModelFiles) -> dict[str, Any]:
    architecture = dataclasses.asdict(model.architecture)
    return {f"{label}'s {name}": value for name, value in architecture.items() if name != "max_length"}


def _structure(
    options: TrainOptions, model: ModelFiles, reference: ModelFiles | None, precomputed: bool
) -> dict[str, Any]:
    """Return what a resume can't change, as JSON holds it. This is a collective."""
    # The labels and their values are stored, and compared on a resume. Rewording a label switches its check off.
    if precomputed:
        source = "precomputed"
    elif reference is not None:
        source = "--ref-model"
    else:
        source = "the policy"
    structure = {
        **{flag(name): getattr(options, name) for name in _STRUCTURAL},
        "--dtype": dtype_name(options),
        "expert parallelism": options.ep > 1,
        "the reference": source if options.uses_kl else "none",
        "the data": "--prompts" if options.prompts else "--sft" if options.sft else "--rollouts",
        **_described("the model", model),
    }
    if reference is not None:
        structure |= _described("--ref-model", reference)
        structure["the checksum of --ref-model's weights"] = checksums.hash_weights(reference, dist.group.WORLD)[:16]
    return json.loads(json.dumps(structure))


def _data(options: TrainOptions, model: ModelFiles) -> dict[str, str]:
    """Return the checksum of each file that decides what a step trains on, or is measured on. This is a collective."""
    paths = {f"the file of {name}": path for name, path in inputs.data_files(options).items()}
    paths |= {f"--model's {name}": model.folder / name for name in side_files(model.folder)}
    return dict(zip(paths, checksums.hash_files(list(paths.values()), dist.group.WORLD), strict=True))


def _changed_data(before: dict[str, str], now: dict[str, str]) -> list[str]:
    # A flag that comes or goes is a changed setting, but a template that does is changed data.
    compared = [name for name in before | now if name.startswith("--model") or (name in before and name in now)]
    return [name for name in compared if before.get(name) != now.get(name)]


def _refusal(manifest: dict[str, Any], changes: str) -> ValueError:
    return ValueError(
        f"{manifest['path']} can't be resumed with these changes: {changes}. Keep its settings, or start anew."
    )


class Checkpointer:
    """Making a Checkpointer is a collective, as are its methods. Only rank 0 has a `folder`."""

    def __init__(
        self,
        options: TrainOptions,
        folder: RunFolder | None,
        model: ModelFiles,
        reference: ModelFiles | None,
        *,
        precomputed: bool,
    ) -> None:
        self._options = options
        self._folder = folder
        self._path = Path(str(options.output)) / CHECKPOINTS
        self._structure = _structure(options, model, reference, precomputed)
        self._data = _data(options, model)

    def newest(self) -> dict[str, Any] | None:
        """Return the manifest of the verified checkpoint to resume from, if any."""
        world = dist.group.WORLD
        with groups.failing_together(world):
            manifest = self._read_newest(self._folder) if self._folder and self._folder.resumes else None
        manifest = groups.gather_objects(manifest, world)[0]
        if manifest:
            checkpoints.verify(manifest["path"], manifest["checksums"])
        return manifest

    def _read_newest(self, folder: RunFolder) -> dict[str, Any] | None:
        if not (saved := folder.checkpoints()):
            folder.check_resume(0)
            warnings.warn(f"{self._path} holds no checkpoint, so the run starts at step 0.", stacklevel=1)
            return None
        manifest = {**checkpoints.read_manifest(saved[-1]), "path": saved[-1]}
        self._refuse_changes(manifest)
        folder.check_resume(manifest["step"])
        self._name_changes(manifest)
        return manifest

    def _refuse_changes(self, manifest: dict[str, Any]) -> None:
        if fixed := describe_changes(manifest["structure"], self._structure):
            raise _refusal(manifest, fixed)
        if manifest["step"] > self._options.steps:
            raise ValueError(
                f"the run is already at step {manifest['step']}, past --steps {self._options.steps}. Raise --steps, or "
                f"move {manifest['path']} away to go on from an earlier checkpoint."
            )

    def _name_changes(self, manifest: dict[str, Any]) -> None:
        # An option that is newer than the checkpoint was, in effect, at its default.
        earlier = saved_options(DEFAULTS) | manifest["options"]
        before, now = (
            {flag(name): value for name, value in values.items() if name not in _INCIDENTAL}
            for values in (earlier, saved_options(self._options))
        )
        kept = "The weights, the position in the data and an adaptive coefficient go on from the checkpoint."
        if changed := describe_changes(before, now):
            warnings.warn(f"Resuming with changed settings: {changed}. {kept}", stacklevel=1)
        if manifest["format_version"] == 1:
            warnings.warn(
                f"{manifest['path']} is of format 1, which has no checksums. Damage to it, or an edit to the data, "
                "can go unnoticed.",
                stacklevel=1,
            )
        elif names := _changed_data(manifest["data"], self._data):
            warnings.warn(f"Resuming with changed data, in {' and '.join(names)}. {kept}", stacklevel=1)

    def save(self, trainer: Trainer, *, position: int, owes_evaluation: bool) -> None:
        # Each step seeds its random streams from the seed and its own number, so those two are the whole RNG state.
        details = {
            "data_position": position,
            "structure": self._structure,
            "options": saved_options(self._options),
            "data": self._data,
            "owes_evaluation": owes_evaluation,
        }
        checkpoints.save(self._path, trainer.kl.steps_done, _sharded(trainer, loading=False), details, run=self._folder)


def _sharded(trainer: Trainer, *, loading: bool) -> dict[str, Any]:
    return {**trainer.optimizer.sharded_state_dict(loading=loading), "kl": trainer.kl.sharded_state_dict()}


def _reference_checksums(trainer: Trainer) -> dict[str, str]:
    """Return the checksums of this rank's share of a --ref-model that is swapped into the policy's tensors."""
    snapshot = trainer.kl.sharded_state_dict()["snapshots"].get("0", {})
    return {name: checksums.hash_tensor(entry.data) for name, entry in snapshot.items()}


def restore(trainer: Trainer, manifest: dict[str, Any]) -> None:
    # Format 1 has no checksum of --ref-model, but it holds all of its weights, and they replace those just read.
    compares = manifest["format_version"] == 1 and manifest["structure"].get("the reference") == "--ref-model"
    from_flag = _reference_checksums(trainer) if compares else {}
    state = checkpoints.load(manifest["path"], _sharded(trainer, loading=True))
    trainer.optimizer.load_state_dict(state)
    trainer.kl.load_state_dict(state["kl"])
    saved = _reference_checksums(trainer) if compares else {}
    with groups.failing_together(dist.group.WORLD):
        if from_flag != saved:
            raise _refusal(manifest, "--ref-model's weights differ from those that it holds")
