"""A run's output folder: who may write to it, its resolved config, and its metrics."""

import contextlib
import fcntl
import json
import math
import os
import shutil
import socket
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from megatron_kl._support import require
from megatron_kl.app.options import TrainOptions
from megatron_kl.settings import values_of

METRICS = "metrics.jsonl"
CONFIG = "config.yaml"
CHECKPOINTS = "checkpoints"
EXPORT = "hf"
TENSORBOARD = "tensorboard"
_PARTS = (METRICS, CONFIG, CHECKPOINTS, EXPORT, TENSORBOARD)
_LOCK = ".lock"


def saved_options(options: TrainOptions) -> dict[str, Any]:
    """All but the two that speak of one launch, and not of the run."""
    return {
        name: value for name, value in values_of(options, TrainOptions).items() if name not in ("resume", "overwrite")
    }


def _launcher() -> str:
    """Tells torchrun's restart of this very job from another job."""
    return f"{socket.gethostname()} {os.getppid()} {os.environ.get('TORCHELASTIC_RUN_ID')}"


class RunFolder:
    """Rank 0's hold on the folder. Nothing in it changes before `start`."""

    def __init__(self, options: TrainOptions) -> None:
        self._options = options
        self.path = Path(str(options.output))
        self._closing = contextlib.ExitStack()
        self._writers: list[Any] = []
        for wanted, module, extra in (
            (options.tensorboard, "tensorboard", "tensorboard"),
            (options.wandb_project, "wandb", "wandb"),
        ):
            if wanted:
                require(module, extra)
        self.path.mkdir(parents=True, exist_ok=True)
        self._lock = self._closing.enter_context((self.path / _LOCK).open("a+"))
        try:
            self._claim()
        except BaseException:
            self.close()
            raise

    def _claim(self) -> None:
        try:
            fcntl.lockf(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise ValueError(f"another run is writing to {self.path}: choose another --output") from None
        except OSError:
            pass  # some cluster file systems have no locks
        self._lock.seek(0)
        restarted = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0" and self._lock.read() == _launcher()
        self.resumes = self._options.resume or restarted
        found = [name for name in _PARTS if (self.path / name).exists()]
        if found and not (self.resumes or self._options.overwrite):
            raise ValueError(
                f"{self.path} already holds a run's {found[0]}. Pass --resume to go on with it, --overwrite to delete "
                "it, or choose another --output."
            )
        inputs = [Path(name).resolve() for name in (self._options.model, self._options.ref_model) if name]
        if any(folder.is_relative_to(self.path.resolve() / EXPORT) for folder in inputs):
            raise ValueError(f"this run would replace its own input {self.path / EXPORT}: choose another --output")

    def start(self, step: int) -> None:
        """Drop whatever was logged from `step` on, because those steps will run again."""
        for path in [] if self.resumes else [self.path / name for name in _PARTS]:
            shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
        self._lock.truncate(0)
        self._lock.write(_launcher())
        self._lock.flush()
        (self.path / CONFIG).write_text(require("yaml", "train").safe_dump(saved_options(self._options)), "utf-8")
        self._metrics = self._closing.enter_context((self.path / METRICS).open("ab+", buffering=0))
        with (self.path / METRICS).open("rb") as file:
            self._metrics.truncate(sum(len(line) for _, line in zip(range(step), file, strict=False)))
        self._open_dashboards(step)

    def _open_dashboards(self, step: int) -> None:
        if self._options.tensorboard:
            board = require("torch.utils.tensorboard", "tensorboard").SummaryWriter(
                self.path / TENSORBOARD, purge_step=step
            )
            self._closing.callback(board.close)
            self._writers.append(
                lambda values, at: [board.add_scalar(name, value, at) for name, value in values.items()]
            )
        if self._options.wandb_project:
            run = require("wandb", "wandb").init(
                project=self._options.wandb_project,
                group=self.path.name,
                dir=self.path,
                config=saved_options(self._options),
            )
            self._closing.callback(run.finish)
            self._writers.append(lambda values, at: run.log(values, step=at))

    def log(self, metrics: Mapping[str, Any]) -> None:
        finite = {name: value for name, value in metrics.items() if value is not None and math.isfinite(value)}
        line = (json.dumps({name: finite.get(name) for name in metrics}) + "\n").encode()
        try:
            while line:
                line = line[self._metrics.write(line) :]
        except OSError as error:
            raise OSError(
                f"couldn't write {self.path / METRICS}: {error.strerror}. Make room, and pass --resume."
            ) from None
        for write in self._writers:
            write({name: value for name, value in finite.items() if name != "step"}, metrics["step"])

    def flush(self) -> None:
        """A checkpoint must never be ahead of the metrics on disk."""
        os.fsync(self._metrics.fileno())

    def close(self) -> None:
        self._closing.close()
