#!/usr/bin/env bash
# One of miles's launch scripts, with the fused head and an adaptive coefficient against its own reference:
#     miles.sh scripts/run_qwen3_dense.py --model-name Qwen3-4B
set -euo pipefail
# miles's recipes pass --kl-loss-coef 0, from which a coefficient can't adapt.
export MEGATRON_KL=${MEGATRON_KL:-kl_coef=0.001,kl_estimator=k3+,kl_target=0.01}
exec python - "$@" <<'END'
import argparse, json, os, sys

parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
parser.add_argument("--extra-args", default=os.environ.get("MILES_SCRIPT_EXTRA_ARGS", ""))
parser.add_argument("--extra-env-vars", default=os.environ.get("MILES_SCRIPT_EXTRA_ENV_VARS", ""))
own, command = parser.parse_known_args()
words = own.extra_args.replace("=", " ").split() + [word.split("=")[-1] for word in command]
if "fsdp" in words or (any(word.endswith("_fsdp.py") for word in words) and "megatron" not in words):
    raise SystemExit("miles's FSDP back end ignores --custom-megatron-init-path, so megatron-kl can't act there.")
if "--custom-megatron-init-path" in words:
    raise SystemExit("Call megatron_kl.hosts.miles.install(args) from your own --custom-megatron-init-path instead.")
# Ray's workers don't inherit MEGATRON_KL. miles splits a pair at each "=", so it gets JSON.
text = own.extra_env_vars.strip()
variables = json.loads(text) if text.startswith("{") else dict(pair.split("=", 1) for pair in text.split())
variables["MEGATRON_KL"] = os.environ["MEGATRON_KL"]
flags = f"{own.extra_args} --use-kl-loss --custom-megatron-init-path megatron_kl.hosts.miles.install"
os.execv(sys.executable, [sys.executable, *command, "--extra-args", flags, "--extra-env-vars", json.dumps(variables)])
END
