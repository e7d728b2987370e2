#!/usr/bin/env bash
# Megatron RL with sharded logprobs, and an adaptive coefficient against its own reference. Pass train_rl.py's usual arguments.
set -euo pipefail
torchrun --standalone --nproc-per-node "${GPUS:-8}" -m megatron_kl run "${MEGATRON_LM:?name the checkout}/train_rl.py" \
    --kl-coef 0.001 --kl-estimator k3+ --kl-target 0.01 "$@"
