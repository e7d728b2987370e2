"""Manage a run's folder on rank 0, from the lock to the export."""

import contextlib
import fcntl
import fnmatch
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
from megatron_kl.app.run_folder import checkpoint_files, logs, names
from megatron_kl.app.run_folder.logs import Log
from megatron_kl.app.run_folder.names import CHECKPOINTS, EXPORT, METRICS, ROLLOUTS, TENSORBOARD, TIMINGS
from megatron_kl.app.run_folder.ownership import WEIGHTS, ExportProof, Ownership
from megatron_kl.settings import values_of

_EXPORTED = f"{EXPORT}/*"


def saved_options(options: TrainOptions) -> dict[str, Any]:
    """Return all options but those that speak of one launch, and not of the run."""
    values = values_of(options, TrainOptions)
    return {name: value for name, value in values.items() if name not in ("config", "resume", "overwrite")}


def _launcher() -> str:
    """Return a name that tells torchrun's restart of this very job from another job."""
    return f"{socket.gethostname()} {os.getppid()} {os.environ.get('TORCHELASTIC_RUN_ID')}"


def _finite(values: Mapping[str, Any]) -> dict[str, Any]:
    """Replace what isn't finite by None, since JSON has no NaN."""
    return {name: value if value is not None and math.isfinite(value) else None for name, value in values.items()}


class RunFolder:
    """Whatever would be in the run's way is refused at once. No result changes before a step has finished.

    `inputs` are the files that the run reads. `side_files` names what its export holds besides weights.
    """

    def __init__(
        self, options: TrainOptions, *, inputs: Sequence[Path], side_files: Sequence[str], prove_export: ExportProof
    ) -> None:
        self._options = options
        self._inputs = inputs
        self.path = Path(str(options.output))
        self._logs: dict[str, Log] = {}
        self._writers: list[Any] = []
        self._first_step = 0
        self._has_begun = False
        if options.tensorboard:
            require("tensorboard", "tensorboard")
        if options.wandb_project:
            require("wandb", "wandb")
        files.check_folder(files.target(self.path))
        with contextlib.ExitStack() as closing:
            self._lock(closing.enter_context((self.path / names.LOCK).open("a")))
            self._ours = Ownership(self.path, inputs=inputs, prove_export=prove_export)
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
                    f"{path} is in the way of the export, and is your own file, has been changed, or can't be shown "
                    "to be this run's. Move it, pass --no-export, or choose another --output."
                )

    def _check_earlier_run(self) -> None:
        if self.resumes:
            return
        checkpoints = checkpoint_files.complete(self.path / CHECKPOINTS)
        for path in itertools.filterfalse(checkpoint_files.is_ours, checkpoints):
            raise ValueError(f"{path} is in the way, and is no checkpoint of ours. Move it, or choose another --output")
        earlier = [METRICS] if METRICS in self._ours and not files.is_vacant(self.path / METRICS) else []
        earlier += [f"{CHECKPOINTS}/{path.name}" for path in checkpoints] + self._ours.names(_EXPORTED)
        if earlier and not self._options.overwrite:
            raise ValueError(
                f"{self.path} already holds a run's {earlier[0]}. Pass --resume to go on with it, --overwrite to "
                "replace it, or choose another --output."
            )
        for path in self._our_logs():
            if damaged := logs.damaged_lines(path):
                raise ValueError(
                    f"{path} is in the way: its line {damaged[0]} isn't a step's, and may be yours. Move the file, or "
                    "choose another --output."
                )

    def _our_logs(self) -> list[Path]:
        return [self.path / name for name in names.LOGS if name in self._ours]

    def _partials(self) -> list[Path]:
        folders = (self.path, self.path / CHECKPOINTS, self.path / EXPORT)
        return [self.path / CHECKPOINTS / names.DELETING, *(folder / names.PARTIAL for folder in folders)]

    def _new_exports(self) -> list[Path]:
        """Return what a kill has left of an export that was being moved into place."""
        return [path for folder in (self.path, self.path / EXPORT) if (path := folder / names.NEW_EXPORT).exists()]

    def _check_inputs_stay(self) -> None:
        """Unfinished folders go whole, and so does the link to a checkpoint, which an input's path may need."""
        checkpoints = [] if self.resumes else checkpoint_files.complete(self.path / CHECKPOINTS)
        doomed = [*self._partials(), *self._new_exports(), self.path / names.EARLIER]
        doomed += [path for path in checkpoints if path.is_symlink()]
        for folder, path in itertools.product(doomed, self._inputs):
            if files.target(path).is_relative_to(files.target(folder)):
                raise ValueError(f"the input {path} lies in {folder}, which this run would delete: move it out")

    def checkpoints(self) -> list[Path]:
        """Return this run's checkpoints, oldest first."""
        complete = checkpoint_files.complete(self.path / CHECKPOINTS)
        return [path for path in complete if f"{CHECKPOINTS}/{path.name}" not in self._ours.replaced]

    def check_resume(self, step: int) -> None:
        """Refuse to go on from `step` if that would cost a later result, and name any damage to the logs."""
        has_export = EXPORT not in self._ours.replaced and bool(self._ours.names(_EXPORTED))
        if self._ours.reached is None and has_export:
            self._ours.reached = max([1, *map(logs.count_steps, self._our_logs())])
        reached = self._ours.reached or 0
        if step == 0 and reached:
            weights = [self.path / EXPORT] * has_export + self._new_exports()
            where = f" Its only weights are in {' and '.join(map(str, weights))}." if weights else ""
            raise ValueError(
                f"{self.path} holds a run that reached step {reached}, but no checkpoint to resume from.{where} "
                "Choose another --output, or pass --overwrite in place of --resume to start again."
            )
        if has_export and self._options.export and max(step, self._options.steps) < reached:
            raise ValueError(
                f"the run in {self.path} has reached step {reached}, but its newest checkpoint is of step {step}. "
                f"Ending at --steps {self._options.steps} would replace {self.path / EXPORT} with earlier weights: "
                "move it first."
            )
        for path in self._our_logs():
            if damaged := logs.damaged_lines(path):
                listed = ", line ".join(map(str, damaged[:10]))
                warnings.warn(f"{path} is damaged at line {listed}. Every intact line stays.", stacklevel=1)
            elif path.name == METRICS and (logged := logs.count_steps(path)) < step:
                warnings.warn(f"{path} is damaged at line {logged + 1}. It ends before the checkpoint.", stacklevel=1)

    def start(self, step: int) -> None:
        """The run goes on from `step`."""
        self._first_step = step
        for partial in self._partials():
            shutil.rmtree(partial, ignore_errors=True)
        if self._options.wandb_project:
            self._open_wandb()

    def _begin(self) -> None:
        """Take the folder over, once there is something to write. Lines of steps that run again are set aside."""
        if self._has_begun:
            return
        if not self.resumes:
            self._mark_as_replaced()
        self._write_config()
        for name in self._log_names:
            self._ours.add(name)
        self._ours.launcher = _launcher()
        self._ours.save()
        for path in self._our_logs():
            self._logs[path.name] = self._closing.enter_context(contextlib.closing(Log(path)))
            self._logs[path.name].cut_back(self._first_step, into=self.path / names.EARLIER / path.name)
        for name in self._logs.keys() - self._log_names:
            self._ours.remove(name)
        if self._options.tensorboard:
            self._open_tensorboard(self._first_step)
        self._has_begun = True

    def _mark_as_replaced(self) -> None:
        checkpoints = [f"{CHECKPOINTS}/{path.name}" for path in checkpoint_files.complete(self.path / CHECKPOINTS)]
        self._ours.replaced = [*checkpoints, *self._ours.names(f"{TENSORBOARD}/*"), EXPORT, names.EARLIER]
        self._ours.reached = 0
        for name in self._ours.names(names.CONFIGS):
            (self.path / names.EARLIER).mkdir(exist_ok=True)
            shutil.copy(self.path / name, self.path / names.EARLIER)

    def _write_config(self) -> None:
        self._ours.remove(names.CONFIGS)
        numbered = (f"config.resolved.{number}.yaml" for number in itertools.count(2))
        name = next(filter(self._is_free, itertools.chain([names.CONFIG, "config.resolved.yaml"], numbered)))
        with files.written_whole(self.path / name) as file:
            require("yaml", "train").safe_dump(saved_options(self._options), file)
        self._ours.add(name, self.path / name)
        if name != names.CONFIG:
            announce(f"{self.path / names.CONFIG} stays as it is, and this run's resolved options are in {name}.")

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
        self._begin()
        if rollouts and self._options.save_rollouts:
            self._logs[ROLLOUTS].append(step, rollouts)
        if timings and TIMINGS in self._log_names:
            self._logs[TIMINGS].append(step, [_finite(timings)])
        self._logs[METRICS].append(step, [_finite(metrics)])
        numbers = _finite({**metrics, **(timings or {})})
        for write in self._writers:
            write({name: value for name, value in numbers.items() if value is not None and name != "step"}, step)

    def amend(self, step: int, metrics: Mapping[str, Any]) -> None:
        """Add to the last line of metrics, which is `step`'s."""
        self._begin()
        logged = next((row for row in self.metrics() if row["step"] == step), None)
        if logged is not None:
            self._logs[METRICS].cut_back(step, into=self.path / names.EARLIER / METRICS)
            self.log({**logged, **metrics})

    def flush(self) -> None:
        """Call this before a save and at the end, so that a checkpoint isn't ahead of the logs."""
        self._begin()
        for log in self._logs.values():
            log.flush()

    def metrics(self) -> Iterator[dict[str, Any]]:
        """Yield the metrics of every step since step 0, whichever launch ran it."""
        return logs.rows(self.path / METRICS)

    def add_checkpoint(self, staged: Path, step: int) -> None:
        """Give a whole checkpoint its name, and only then delete those that it makes needless."""
        self._begin()
        name = f"{CHECKPOINTS}/{checkpoint_files.name_of(step)}"
        files.sync_all(staged)
        self._delete_replaced_checkpoints(name)
        files.publish(staged, self.path / name, last=checkpoint_files.MANIFEST)
        self._note_reached(step)
        self._delete_replaced_checkpoints(f"{CHECKPOINTS}/*")
        checkpoint_files.prune(self.path / CHECKPOINTS, keep=self._options.keep_checkpoints)

    def _note_reached(self, step: int) -> None:
        self._ours.reached = max(self._ours.reached or 0, step)
        self._ours.save()

    def _delete_replaced_checkpoints(self, pattern: str) -> None:
        for name in fnmatch.filter(self._ours.replaced, pattern):
            if self.path / name in checkpoint_files.complete(self.path / CHECKPOINTS):
                checkpoint_files.remove(self.path / name)
            self._ours.replaced.remove(name)
            self._ours.save()

    @contextlib.contextmanager
    def exporting(self) -> Iterator[Path]:
        """Yield an empty folder, whose files replace the earlier export only if the block ends well."""
        destination = self.path / EXPORT
        staged = (destination if destination.exists() else self.path) / names.PARTIAL
        with files.naming(destination, names.MAKE_ROOM):
            try:
                staged.mkdir()
                yield staged
                files.sync_all(staged)
                self._note_reached(self._options.steps)
                for left_over in self._new_exports():
                    shutil.rmtree(left_over)
                whole = staged.rename(staged.with_name(names.NEW_EXPORT))
            finally:
                shutil.rmtree(staged, ignore_errors=True)
            self._ours.remove(_EXPORTED)
            for name in files.contents(whole):
                self._ours.add(f"{EXPORT}/{name}", whole / name)
            self._ours.replaced = [name for name in self._ours.replaced if name != EXPORT]
            self._ours.reached = self._options.steps
            self._ours.save()
            files.publish(whole, destination, last="config.json")

    def finish(self) -> None:
        """The run has ended well, so all that it replaces can go."""
        steps = self._options.steps
        self._delete_replaced_checkpoints(f"{CHECKPOINTS}/*")
        files.remove_if_empty(self.path / CHECKPOINTS)
        for name in self._ours.replaced:
            self._ours.remove(_EXPORTED if name == EXPORT else name)
        earlier = self.path / names.EARLIER
        set_aside = list(earlier.glob("*.jsonl"))
        is_needed = any(logs.count_steps(path) > steps or logs.damaged_lines(path) for path in set_aside)
        if is_needed and names.EARLIER not in self._ours.replaced:
            announce(f"{earlier} keeps lines of the logs that this run hasn't written again.")
        else:
            shutil.rmtree(earlier, ignore_errors=True)
        self._ours.replaced = []
        self._note_reached(steps)
        has_weights = any(WEIGHTS.fullmatch(path.name) for path in (self.path / EXPORT).glob("model*"))
        if has_weights and not self._options.export and steps > self._first_step:
            warn_once(f"The weights in {self.path / EXPORT} aren't those of this run's last step, and they stay.")

    def close(self) -> None:
        self._closing.close()
