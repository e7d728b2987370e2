#!/usr/bin/env bash
#SBATCH --nodes=4 --ntasks-per-node=1 --gpus-per-node=8 --requeue --signal=TERM@300
# sbatch examples/hosts/slurm.sbatch --config run.yaml --output /shared/run
# The output folder has to be on a file system that all nodes share. A requeued job goes on from its last checkpoint.
# Five minutes before the time limit the job is asked to stop, and saves.
set -euo pipefail
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=280  # torchrun's own 30 seconds may not be enough; torch 2.11 ignores this
head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
srun torchrun --nnodes "$SLURM_NNODES" --nproc-per-node 8 --max-restarts 3 \
    --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "$head:29500" \
    -m megatron_kl train --resume "$@"
