#!/usr/bin/env bash
# One of verl's own recipes, with the plugin. From verl's checkout, on a file system that all nodes share:
#     verl_recipe.sh examples/grpo_trainer/run_qwen3_8b_megatron.sh [overrides]
# Most recipes start through `uv run --frozen`, whose environment has only what verl's lock file lists.
set -euo pipefail
folder=$PWD/.megatron-kl
uv pip install --quiet --reinstall --no-deps --target "$folder" "$(cd "$(dirname "$0")/../.." && pwd)"
export PYTHONPATH=$folder${PYTHONPATH:+:$PYTHONPATH}
export MEGATRON_KL=${MEGATRON_KL:-1}
# verl then stops if it can't import the plugin, rather than train without it.
export VERL_USE_EXTERNAL_MODULES=${VERL_USE_EXTERNAL_MODULES:+$VERL_USE_EXTERNAL_MODULES,}megatron_kl.hosts.verl_plugin
# The workers of a running Ray cluster don't inherit these. The plugin itself passes MEGATRON_KL on.
workers=++ray_kwargs.ray_init.runtime_env.env_vars
bash "$@" "$workers.PYTHONPATH='$PYTHONPATH'" "$workers.VERL_USE_EXTERNAL_MODULES='$VERL_USE_EXTERNAL_MODULES'"
