"""Take a run's steps, log them, and save often enough that a stop or an error costs none that has finished."""

import contextlib
import signal
import time
from typing import Any

import torch
import torch.distributed as dist

from megatron_kl._support import announce, require
from megatron_kl.app.options import TrainOptions
from megatron_kl.app.run_folder import RunFolder
from megatron_kl.app.train import signals
from megatron_kl.app.train.checkpoints import SaveError
from megatron_kl.app.train.evaluation import Evaluation
from megatron_kl.app.train.file_source import FileSource
from megatron_kl.app.train.prompt_source import PromptSource
from megatron_kl.app.train.resume import Checkpointer
from megatron_kl.app.train.rollout_metrics import MetricWarnings
from megatron_kl.app.train.seeding import seed_globally
from megatron_kl.app.train.sft_source import SftSource
from megatron_kl.app.train.trainer import Trainer
from megatron_kl.data.rollouts import Rollout, saved_row
from megatron_kl.distributed import groups
from megatron_kl.distributed.shared_errors import SharedErrors

Source = PromptSource | FileSource | SftSource
SAVE_SECONDS = 600.0
_GRACE_SECONDS = 25.0  # torchrun and Slurm kill a job 30 seconds after they ask it to stop
_WORK_PER_SAVE = 10  # saves that come early take at most a tenth as long as the work between them
_FAILURE_TIMEOUT = 5.0  # seconds for which a rank with an error waits for the others to have one too


def is_time_to_save(*, since_save: float, last_update: float, last_save: float) -> bool:
    """Decide from seconds. An update can't be cut short, so if one and a save outlast a stop's grace, save early."""
    stop_would_fail = last_update + last_save > _GRACE_SECONDS
    return since_save >= SAVE_SECONDS or (stop_would_fail and since_save >= _WORK_PER_SAVE * last_save)


class StepLoop:
    """Making a StepLoop is a collective, as is `run`. Only rank 0 has a `folder`."""

    def __init__(
        self,
        options: TrainOptions,
        *,
        source: Source,
        trainer: Trainer,
        evaluation: Evaluation | None,
        folder: RunFolder | None,
        checkpointer: Checkpointer,
    ) -> None:
        self._options = options
        self._source = source
        self._trainer = trainer
        self._evaluation = evaluation
        self._folder = folder
        self._checkpointer = checkpointer
        self._world = trainer.chunks.world
        self._errors = SharedErrors(self._world)
        self._warnings = MetricWarnings(samples=options.prompts is not None)
        self._position = source.position  # in the data, after the last finished step
        self._owes_evaluation = False
        self._saved_step = trainer.kl.steps_done
        self._saved_at = time.monotonic()
        self._save_seconds = 0.0
        self._update_seconds = 0.0

    def run(self, *, owes_evaluation: bool) -> bool:
        """Return whether the run reached its last step. `owes_evaluation` says that a stop cut the last one short."""
        try:
            if owes_evaluation:
                self._catch_up_on_evaluation()
            stop = self._take_steps()
        except SaveError:
            raise
        except Exception:
            if self._trainer.is_mid_update or not self._have_all_failed():
                raise
            # A request to stop interrupts the sampling and the reward, and so it arrives as an error too.
            (stop,) = self._largest(signals.requested())
            if not stop:
                if self._options.save_interval != 0:
                    self._save_before_leaving("an error")
                raise
        if stop:
            self._save_before_leaving(signal.Signals(stop).name)
        if stop == signal.SIGINT:
            raise SystemExit(128 + stop)  # so that a shell script stops too
        return not stop

    def _take_steps(self) -> int:
        """Take the steps, and return the signal that ended them early, or 0."""
        start = self._trainer.kl.steps_done
        tqdm = require("tqdm", "train").tqdm
        with tqdm(initial=start, total=self._options.steps, unit="step", disable=self._folder is None) as bar:
            for step in range(start, self._options.steps):
                self._take_step(step, bar)
                stop, is_late = self._largest(signals.requested(), self._is_late())
                if stop:
                    return stop
                if self._is_due(step + 1, is_late=bool(is_late)):
                    self._save()
        return 0

    def _take_step(self, step: int, bar: Any) -> None:
        evaluation = self._evaluation
        trainer = self._trainer
        held_out = evaluation.run(trainer, "eval/initial/") if evaluation and step == 0 else {}
        seed_globally(self._options.seed, step)
        with trainer.timings.phase("step"):
            rollouts = self._source.next_batch(step)
            began = time.monotonic()
            metrics = trainer.step(rollouts) | held_out
            self._update_seconds = time.monotonic() - began
        self._position = self._source.position
        if evaluation and evaluation.is_due(step + 1):
            self._owes_evaluation = True
            try:
                metrics |= evaluation.run(trainer, "eval/")
            except Exception:
                if self._folder:  # without a collective, since the other ranks may not have failed
                    self._log(self._folder, metrics, rollouts)
                raise
            self._owes_evaluation = False
        with groups.failing_together(self._world):
            if self._folder:
                self._log(self._folder, metrics, rollouts)
            self._warnings.check(metrics)
            aim = "cross_entropy" if self._options.sft else "reward"
            shown = ("kl/mean",) if self._source.distils else (aim, "kl/mean", "kl/coef")
            bar.set_postfix({name: metrics[name] for name in shown}, refresh=False)
            bar.update()

    def _log(self, folder: RunFolder, metrics: dict[str, Any], rollouts: list[Rollout]) -> None:
        rows = list(map(saved_row, rollouts)) if self._options.save_rollouts else None
        folder.log(metrics, timings=self._trainer.timings.take(), rollouts=rows)

    def _catch_up_on_evaluation(self) -> None:
        if self._evaluation is None:
            return
        held_out = self._evaluation.run(self._trainer, "eval/")
        with groups.failing_together(self._world):
            if self._folder:
                self._folder.amend(self._trainer.kl.steps_done - 1, held_out)

    def _largest(self, *values: int) -> list[int]:
        mine = torch.tensor(values, dtype=torch.int64, device=self._trainer.chunks.device)
        return groups.all_reduce(mine, self._world, dist.ReduceOp.MAX).tolist()

    def _is_late(self) -> bool:
        since_save = time.monotonic() - self._saved_at
        return is_time_to_save(since_save=since_save, last_update=self._update_seconds, last_save=self._save_seconds)

    def _is_due(self, steps_done: int, *, is_late: bool) -> bool:
        interval = self._options.save_interval
        if interval == 0:
            return False
        return steps_done == self._options.steps or (is_late if interval is None else steps_done % interval == 0)

    def _save(self) -> None:
        began = time.monotonic()
        with groups.failing_together(self._world), contextlib.suppress(OSError):  # the weights matter more than a log
            if self._folder:
                self._folder.flush()
        self._checkpointer.save(self._trainer, position=self._position, owes_evaluation=self._owes_evaluation)
        self._saved_step = self._trainer.kl.steps_done
        self._saved_at = time.monotonic()
        self._save_seconds = self._saved_at - began

    def _save_before_leaving(self, cause: str) -> None:
        steps_done = self._trainer.kl.steps_done
        if steps_done > self._saved_step:
            self._trainer.kl.discard()
            self._save()
        if steps_done:
            announce(f"Stopped by {cause} and saved after {steps_done} steps. Pass --resume to go on.")
        else:
            announce(f"Stopped by {cause} before the first step had finished.")

    def _have_all_failed(self) -> bool:
        """Others may be waiting in a collective, which a save's own collectives must not be paired with."""
        try:
            return self._errors.all_arrive(timeout=_FAILURE_TIMEOUT)
        except RuntimeError:  # the job's store has gone with a rank that died
            return False
