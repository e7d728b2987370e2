#!/usr/bin/env bash
# Anchor a Megatron Bridge job to its starting weights. Pass the script and its usual arguments.
set -euo pipefail
export MEGATRON_KL=${MEGATRON_KL:-kl_coef=0.1,kl_target=0.05}
torchrun --standalone --nproc-per-node "${GPUS:-8}" -m megatron_kl run "$@"
