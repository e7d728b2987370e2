#!/usr/bin/env bash
# Install, then run the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
tools/setup.sh test
exec "${VENV:-.venv}/bin/python" -m pytest --numprocesses 2 --dist worksteal "$@"
