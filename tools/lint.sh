#!/usr/bin/env bash
# Install, then check style, types and the layers.
set -euo pipefail
cd "$(dirname "$0")/.."
tools/setup.sh lint
bin=${VENV:-.venv}/bin
"$bin/ruff" check .
"$bin/ruff" format --check .
"$bin/mypy"
"$bin/lint-imports"
