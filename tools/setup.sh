#!/usr/bin/env bash
# tools/setup.sh EXTRAS: make the environment $VENV (default .venv) with these extras, unless it is up to date.
# $PYTHON chooses the interpreter: 3.11 gets megatron-core 0.16.1, and 3.12 gets 0.21.0. $TORCH chooses torch.
set -euo pipefail
cd "$(dirname "$0")/.."
venv=${VENV:-.venv}
stamp="$venv/.installed-${1//,/-}"
if [ "$stamp" -nt pyproject.toml ] && [ "$stamp" -nt tools/setup.sh ]; then exit 0; fi
install() { "$venv/bin/python" -m pip install --quiet "$@" 2> >(grep -v "^WARNING: Location" >&2); }
[ -x "$venv/bin/python" ] || "${PYTHON:-python3}" -m venv "$venv"
echo "Installing into $venv ..." >&2
install "torch==${TORCH:-2.13.0}" --editable ".[$1]"
if [[ $1 == *test* ]]; then
    # Without its declared dependencies, which would hold transformers back. The test extra has those that it imports.
    install --no-deps verl==0.9.1
    # Transformer Engine's Python without its kernels, in a folder that only the tests which simulate it import from.
    install --no-deps --upgrade --target "$venv/transformer-engine" transformer-engine==2.16.1 einops==0.8.2
fi
touch "$stamp"
