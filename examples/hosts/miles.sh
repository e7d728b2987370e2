#!/usr/bin/env bash
# One of miles's launch scripts, with the fused head and an adaptive coefficient against its own reference:
#     miles.sh scripts/run_qwen3_dense.py --model-name Qwen3-4B
set -euo pipefail
# miles's recipes pass --kl-loss-coef 0, from which a coefficient can't adapt.
export MEGATRON_KL=${MEGATRON_KL:-kl_coef=0.001,kl_estimator=k3+,kl_target=0.01}
exec python - "$@" <<'END'
import os, pathlib, runpy, sys
from miles.utils.external_utils import command_utils

settings = os.environ["MEGATRON_KL"]
submit = command_utils.execute_train


def with_megatron_kl(train_args, *arguments, extra_env_vars=None, **options):
    """Only here are all of a recipe's flags known, and some recipes drop their --extra-env-vars."""
    words = train_args.replace("=", " ").split()
    if ("--train-backend", "fsdp") in zip(words, words[1:]):
        raise SystemExit("miles's FSDP back end ignores --custom-megatron-init-path, so megatron-kl can't act there.")
    if "--custom-megatron-init-path" in words:
        raise SystemExit("Call megatron_kl.hosts.miles.install(args) from your own --custom-megatron-init-path.")
    train_args += " --custom-megatron-init-path megatron_kl.hosts.miles.install"
    if settings != "1":
        if "--ref-load" not in words:
            raise SystemExit("A KL needs a reference: pass --extra-args '--ref-load FOLDER'.")
        train_args += " --use-kl-loss"
    if "kl_domains" in settings and "--custom-convert-samples-to-train-data-path" not in words:
        train_args += " --custom-convert-samples-to-train-data-path megatron_kl.hosts.miles.with_sources"
    variables = {**(extra_env_vars or {}), "MEGATRON_KL": settings}  # Ray's workers don't inherit it
    return submit(train_args, *arguments, extra_env_vars=variables, **options)


command_utils.execute_train = with_megatron_kl
del sys.argv[0]
recipe = pathlib.Path(sys.argv[0])
if "execute_train" not in recipe.read_text():
    raise SystemExit(f"{recipe} doesn't launch with miles's execute_train, so add megatron-kl's flag to it yourself.")
sys.path[0] = str(recipe.resolve().parent)
runpy.run_path(str(recipe), run_name="__main__")
END
