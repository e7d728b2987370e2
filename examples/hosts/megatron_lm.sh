#!/usr/bin/env bash
# Anchor a Megatron-LM fine-tuning run to its starting weights. Pass pretrain_gpt.py's usual arguments.
set -euo pipefail
torchrun --standalone --nproc-per-node "${GPUS:-8}" -m megatron_kl run "${MEGATRON_LM:?name the checkout}/pretrain_gpt.py" \
    --kl-coef 0.1 --kl-target 0.05 "$@"
