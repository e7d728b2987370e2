#!/usr/bin/env bash
# slime with the fused head, and an adaptive coefficient against its own reference. Pass a recipe's arguments, with --ref-load.
set -euo pipefail
python "${SLIME:?name the checkout}/train.py" "$@" --use-kl-loss \
    --custom-megatron-init-path megatron_kl.hosts.slime.install \
    --custom-config-path "$(cd "$(dirname "$0")" && pwd)/slime.yaml"
