"""Run slime's real parser and actor, as tools/run_recipes.py does, on the recipe in the arguments."""

import multiprocessing
import os
import sys
import tempfile
from pathlib import Path

from recipes import outcome, slime_config
from tests.support.models import TinyModels
from tests.support.ranks import on_ranks

NEGLIGIBLE = "kl_coef=1e-12,kl_estimator=k3+,kl_penalty_step_lag=1"


def _rollouts(job, settings):
    from recipes import slime_job

    def with_another_reference(self, tag, path):
        """The weights are seeded, so --ref-load can't name others."""
        for parameter in self.model[0].parameters():
            parameter.data.mul_(1.1)
        self.weights_backuper.backup(tag)
        self._switch_model("actor")

    slime_job.actor.MegatronTrainRayActor.load_other_checkpoint = with_another_reference
    return slime_job.run(job, settings, rollouts=3)


if __name__ == "__main__":
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    multiprocessing.set_forkserver_preload(["tests.support.preload", "recipes.slime_job"])
    with tempfile.TemporaryDirectory() as folder:
        tiny = TinyModels(Path(folder))
        for flags, settings in [
            ("--use-routing-replay", NEGLIGIBLE),
            ("--use-rollout-routing-replay", NEGLIGIBLE),
            ("--ref-update-interval 2 --kl-loss-coef 0.5", "1"),
        ]:
            job = slime_config.job_of(Path(), [*sys.argv[1:], *flags.split()], tiny)
            stock, ours = (on_ranks(1, _rollouts, job, each)[0] for each in (None, settings))
            if settings == NEGLIGIBLE:  # the KL to another reference is logged
                for metrics in stock.metrics:
                    metrics.pop("train/kl_loss", None)
                    metrics.pop("rollout/ref_log_probs", None)
            assert outcome.difference(ours, stock) is None, (flags, outcome.difference(ours, stock))
            print(f"{flags}: as stock")
