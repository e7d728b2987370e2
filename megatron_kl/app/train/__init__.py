"""This package is the command `train`."""

from megatron_kl.app import job
from megatron_kl.app.options import TrainOptions


def main(options: TrainOptions) -> None:
    with job.megatron_job(options):
        from megatron_kl.app.train.loop import train

        train(options)
