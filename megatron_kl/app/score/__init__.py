"""This package is the command `score`."""

from megatron_kl.app import job
from megatron_kl.app.options import ScoreOptions


def main(options: ScoreOptions) -> None:
    with job.megatron_job(options):
        from megatron_kl.app.score.loop import score

        score(options)
