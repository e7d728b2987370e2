"""Rank 0's hold on a run's folder, from the lock to the export."""

import contextlib
import fcntl
import itertools
import math
import os
import shutil
import socket
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from megatron_kl._support import announce, require, warn_once
from megatron_kl.app import files
from megatron_kl.app.options import TrainOptions
from megatron_kl.app.run_folder import checkpoint_files, names
from megatron_kl.app.run_folder.logs import Log
from megatron_kl.app.run_folder.names import CHECKPOINTS, EXPORT, METRICS, ROLLOUTS, TENSORBOARD, TIMINGS
from megatron_kl.app.run_folder.ownership import WEIGHTS, Ownership
from megatron_kl.settings import values_of

_EXPORTED = f"{EXPORT}/*"


def saved_options(options: TrainOptions) -> dict[str, Any]:
    """All but those that speak of one launch, and not of the run."""
    values = values_of(options, TrainOptions)
    return {name: value for name, value in values.items() if name not in ("config", "resume", "overwrite")}


def _launcher() -> str:
    """Tells torchrun's restart of this very job from another job."""
    return f"{socket.gethostname()} {os.getppid()} {os.environ.get('TORCHELASTIC_RUN_ID')}"


def _finite(values: Mapping[str, Any]) -> dict[str, Any]:
    """JSON has no NaN."""
    return {name: value if value is not None and math.isfinite(value) else None for name, value in values.items()}


class RunFolder:
    """Whatever would be in the run's way is refused at once. No file changes before `start`.

    `inputs` are the files that the run reads. `side_files` names what its export holds besides weights.
    """

    def __init__(self, options: TrainOptions, *, inputs: Sequence[Path], side_files: Sequence[str]) -> None:
        self._options = options
        self._inputs = inputs
        self.path = Path(str(options.output))
        self._logs: dict[str, Log] = {}
        self._writers: list[Any] = []
        self._has_moved = False  # whether the run is at another step than when this launch found it
        if options.tensorboard:
            require("tensorboard", "tensorboard")
        if options.wandb_project:
            require("wandb", "wandb")
        files.check_folder(files.target(self.path))
        with contextlib.ExitStack() as closing:
            self._lock(closing.enter_context((self.path / names.LOCK).open("a")))
            self._ours = Ownership(self.path, inputs=inputs, side_files=side_files)
            is_restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
            self.resumes = options.resume or (is_restart and self._ours.launcher == _launcher())
            self._check_subfolders()
            self._log_names = self._choose_logs()
            if options.export:
                self._check_export(side_files)
            self._check_earlier_run()
            self._check_inputs_stay()
            self._closing = closing.pop_all()

    def _lock(self, file: Any) -> None:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise ValueError(f"another run is writing to {self.path}: choose another --output") from None
        except OSError:
            pass  # some cluster file systems have no locks

    def _check_subfolders(self) -> None:
        wanted = {CHECKPOINTS: True, EXPORT: self._options.export, TENSORBOARD: self._options.tensorboard}
        for path in (self.path / name for name in wanted if wanted[name]):
            # Its disk may not be mounted, and the run would start again from step 0.
            if path.is_symlink() and not path.exists() and self.resumes and METRICS in self._ours:
                raise ValueError(f"{path} is a link to {path.readlink()}, which doesn't exist")
            if path.exists() and not path.is_dir():
                raise ValueError(f"{path} is in the way of a folder. Move it, or choose another --output.")
            if os.path.lexists(path):
                files.check_folder(files.target(path))

    def _choose_logs(self) -> list[str]:
        chosen = [METRICS]
        if self._options.save_rollouts or (self.resumes and ROLLOUTS in self._ours):
            chosen.append(ROLLOUTS)
        if self._is_free(TIMINGS):
            chosen.append(TIMINGS)
        else:
            warnings.warn(f"{self.path / TIMINGS} isn't this run's, so it stays and no times are saved.", stacklevel=1)
        for name in chosen:
            files.check_output(self.path / name, is_ours=lambda path: path.name in self._ours, inputs=self._inputs)
        return chosen

    def _is_free(self, name: str) -> bool:
        path = self.path / name
        return name in self._ours or (files.is_vacant(path) and not files.is_among(path, self._inputs))

    def _check_export(self, side_files: Sequence[str]) -> None:
        # Weights under any name, because transformers might load those in place of ours.
        weights = [path.name for path in (self.path / EXPORT).glob("model*") if WEIGHTS.fullmatch(path.name)]
        for name in (f"{EXPORT}/{name}" for name in [*weights, *side_files]):
            path = self.path / name
            if files.is_among(path, self._inputs):
                raise ValueError(f"this run would replace its own input {path.parent}: choose another --output")
            if path.exists() and name not in self._ours:
                raise ValueError(
                    f"{path} is in the way of the export, and is your own file or has been changed. Move it, pass "
                    "--no-export, or choose another --output."
                )

    def _check_earlier_run(self) -> None:
        if self.resumes:
            return
        checkpoints = checkpoint_files.complete(self.path / CHECKPOINTS)
        for path in itertools.filterfalse(checkpoint_files.is_ours, checkpoints):
            raise ValueError(f"{path} is in the way, and is no checkpoint of ours. Move it, or choose another --output")
        found = [METRICS] if METRICS in self._ours and not files.is_vacant(self.path / METRICS) else []
        found += [f"{CHECKPOINTS}/{path.name}" for path in checkpoints] + self._ours.names(_EXPORTED)
        if found and not self._options.overwrite:
            raise ValueError(
                f"{self.path} already holds a run's {found[0]}. Pass --resume to go on with it, --overwrite to delete "
                "it, or choose another --output."
            )

    def _partials(self) -> list[Path]:
        return [folder / names.PARTIAL for folder in (self.path, self.path / CHECKPOINTS, self.path / EXPORT)]

    def _check_inputs_stay(self) -> None:
        """Unfinished folders go whole, and so does the link to a checkpoint, which an input's path may need."""
        checkpoints = [] if self.resumes else checkpoint_files.complete(self.path / CHECKPOINTS)
        doomed = self._partials() + [path for path in checkpoints if path.is_symlink()]
        for folder, path in itertools.product(doomed, self._inputs):
            if files.target(path).is_relative_to(files.target(folder)):
                raise ValueError(f"the input {path} lies in {folder}, which this run would delete: move it out")

    def start(self, step: int) -> None:
        """Drop whatever was logged from `step` on, because those steps will run again."""
        for partial in self._partials():
            shutil.rmtree(partial, ignore_errors=True)
        if not self.resumes:
            self._delete_run()
        self._write_config()
        for name in self._log_names:
            self._ours.add(name)
        self._ours.launcher = _launcher()
        self._ours.save()
        for name in self._log_names:
            self._logs[name] = self._closing.enter_context(contextlib.closing(Log(self.path / name)))
        self._has_moved = self._logs[METRICS].reaches(step)
        for log in self._logs.values():
            log.cut_back(step)
        if self._options.tensorboard:
            self._open_tensorboard(step)
        if self._options.wandb_project:
            self._open_wandb()

    def _delete_run(self) -> None:
        for checkpoint in checkpoint_files.complete(self.path / CHECKPOINTS):
            checkpoint_files.remove(checkpoint)
            files.remove_if_empty(checkpoint.parent)
        self._ours.remove("*")

    def _write_config(self) -> None:
        self._ours.remove(names.CONFIGS)
        numbered = (f"config.resolved.{number}.yaml" for number in itertools.count(2))
        name = next(filter(self._is_free, itertools.chain([names.CONFIG, "config.resolved.yaml"], numbered)))
        with files.written_whole(self.path / name) as file:
            require("yaml", "train").safe_dump(saved_options(self._options), file)
        self._ours.add(name, self.path / name)
        if name != names.CONFIG:
            announce(f"{self.path / names.CONFIG} stays as it is, and this run's resolved options are in {name}.")

    def _drop_export(self) -> None:
        folder = self.path / EXPORT
        if self._ours.names(_EXPORTED):
            announce(f"deleting the export in {folder}, whose weights are those of another step.")
            self._ours.remove(_EXPORTED)
        if any(WEIGHTS.fullmatch(path.name) for path in folder.glob("model*")):
            warn_once(f"The weights in {folder} aren't those of this run's last step. They are yours, and stay.")

    def _open_tensorboard(self, step: int) -> None:
        folder = self.path / TENSORBOARD
        before = set(folder.glob("events.*"))
        board = require("torch.utils.tensorboard", "tensorboard").SummaryWriter(folder, purge_step=step)
        self._closing.callback(board.close)
        self._writers.append(lambda values, at: [board.add_scalar(name, value, at) for name, value in values.items()])
        for path in set(folder.glob("events.*")) - before:
            self._ours.add(f"{TENSORBOARD}/{path.name}")
        self._ours.save()

    def _open_wandb(self) -> None:
        run = require("wandb", "wandb").init(
            project=self._options.wandb_project,
            group=self.path.name,
            dir=self.path,
            config=saved_options(self._options),
        )
        self._closing.callback(run.finish)
        self._writers.append(lambda values, at: run.log(values, step=at))

    def log(
        self,
        metrics: Mapping[str, Any],
        *,
        timings: Mapping[str, Any] | None = None,
        rollouts: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        """Add all that one step gave. `rollouts` are kept only under --save-rollouts."""
        step = metrics["step"]
        self._has_moved = True
        if rollouts and self._options.save_rollouts:
            self._logs[ROLLOUTS].append(step, rollouts)
        if timings and TIMINGS in self._logs:
            self._logs[TIMINGS].append(step, [_finite(timings)])
        self._logs[METRICS].append(step, [_finite(metrics)])
        numbers = _finite({**metrics, **(timings or {})})
        for write in self._writers:
            write({name: value for name, value in numbers.items() if value is not None and name != "step"}, step)

    def flush(self) -> None:
        """Call this before a save and at the end. A checkpoint is never ahead of the logs, or of the export."""
        for log in self._logs.values():
            log.flush()
        if self._has_moved:
            self._drop_export()

    def skipped_every_step(self) -> bool:
        """Since step 0, whichever launch ran it. A step with no update has no gradient norm."""
        norms = [row.get("grad_norm") for row in self._logs[METRICS].rows()]
        return bool(norms) and all(norm is None for norm in norms)

    @contextlib.contextmanager
    def exporting(self) -> Iterator[Path]:
        """An empty folder, whose files become the export if the block ends well."""
        destination = self.path / EXPORT
        staged = (destination if destination.exists() else self.path) / names.PARTIAL
        try:
            with files.naming(destination, names.MAKE_ROOM):
                staged.mkdir()
                yield staged
                self._ours.remove(_EXPORTED)
                for name in files.contents(staged):
                    self._ours.add(f"{EXPORT}/{name}", staged / name)
                self._ours.save()
                files.publish(staged, destination, last="config.json")
        finally:
            shutil.rmtree(staged, ignore_errors=True)

    def close(self) -> None:
        self._closing.close()
