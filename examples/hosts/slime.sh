#!/usr/bin/env bash
# slime with the fused head, an adaptive coefficient and a lagged reference. Pass its usual arguments, --ref-load included.
set -euo pipefail
python "${SLIME:?name the checkout}/train.py" --use-kl-loss --kl-loss-coef 0.01 \
    --custom-megatron-init-path megatron_kl.hosts.slime.install \
    --custom-config-path "$(cd "$(dirname "$0")" && pwd)/slime.yaml" "$@"
