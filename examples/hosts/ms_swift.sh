#!/usr/bin/env bash
# ms-swift with megatron-kl. Pass what you pass to `megatron`, such as `sft --model ...`, and set MEGATRON_KL for a KL.
set -euo pipefail
plugin=$(python -m megatron_kl.hosts.ms_swift.plugin)
words=()
for word in "$@"; do
    # A second --external_plugins would replace the first, so ours joins the recipe's own list.
    case $word in
    --external_plugins) words+=("$word" "$plugin") ;;
    --external_plugins=*) words+=(--external_plugins "$plugin" "${word#*=}") ;;
    *) words+=("$word") ;;
    esac
done
if [[ " $* " != *" --external_plugins"[\ =]* ]]; then
    words+=(--external_plugins "$plugin")
fi
exec megatron "${words[@]}"
