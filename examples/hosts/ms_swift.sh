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
    if [[ -f ${2:-} ]] && grep -q external_plugins "$2"; then
        words+=(--custom_register_path "$plugin") # ms-swift adds this to the list in a YAML or JSON recipe
    else
        words+=(--external_plugins "$plugin")
    fi
fi
exec megatron "${words[@]}"
