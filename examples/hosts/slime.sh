#!/usr/bin/env bash
# slime with the fused head, and an adaptive coefficient against its own reference. Pass a recipe's arguments, with --ref-load.
set -euo pipefail
# slime's recipes pass --kl-loss-coef 0, from which a coefficient can't adapt.
export MEGATRON_KL=${MEGATRON_KL:-kl_coef=0.001,kl_estimator=k3+,kl_target=0.01}
# The workers of a running Ray cluster don't inherit that variable, so it joins the recipe's own --train-env-vars.
variables=$(python - "$@" <<'END'
import argparse, json, os

parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
parser.add_argument("--train-env-vars", type=json.loads, default={})
parser.add_argument("--custom-megatron-init-path")
recipe, _ = parser.parse_known_args()
if recipe.custom_megatron_init_path:
    raise SystemExit(f"Call megatron_kl.hosts.slime.install(args) from {recipe.custom_megatron_init_path} instead.")
print(json.dumps(recipe.train_env_vars | {"MEGATRON_KL": os.environ["MEGATRON_KL"]}))
END
)
python "${SLIME:?name the checkout}/train.py" "$@" --use-kl-loss --train-env-vars "$variables" \
    --custom-megatron-init-path megatron_kl.hosts.slime.install
