"""`megatron-kl train`."""

import torch.distributed as dist

from megatron_kl.app import job
from megatron_kl.app.options import TrainOptions


def main(options: TrainOptions) -> None:
    with job.process_group(options.timeout):
        options.data_parallel_size(dist.get_world_size())
        job.import_megatron()
        from megatron_kl.app.train_loop import train

        train(options)
