#!/usr/bin/env bash
# Megatron RL with sharded logprobs, an adaptive coefficient and a lagged reference. Pass train_rl.py's usual arguments.
set -euo pipefail
torchrun --standalone --nproc-per-node "${GPUS:-8}" -m megatron_kl run "${MEGATRON_LM:?name the checkout}/train_rl.py" \
    --grpo-kl-beta 0.01 --kl-estimator k3+ --kl-target 0.002 --kl-penalty-step-lag 16 "$@"
