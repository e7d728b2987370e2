#!/usr/bin/env bash
# Install, then train the built-in model on four ranks. Arguments go to `megatron-kl train`.
set -euo pipefail
cd "$(dirname "$0")/.."
tools/setup.sh train,plot
bin=${VENV:-.venv}/bin
mkdir -p runs
output=$(mktemp -d runs/quickstart-XXXX)
# On the CPU even where there is a GPU, since four ranks would need four of them.
CUDA_VISIBLE_DEVICES="" OMP_NUM_THREADS=1 "$bin/torchrun" --standalone --local-addr 127.0.0.1 --nproc-per-node 4 \
    -m megatron_kl train --config examples/quickstart.yaml --output "$output" "$@"
"$bin/megatron-kl" report "$output" --output "$output/report.html"
