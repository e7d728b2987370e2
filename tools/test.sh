#!/usr/bin/env bash
# Install, then run the tests. Arguments go to pytest, and -m "" adds the slow tests.
set -euo pipefail
cd "$(dirname "$0")/.."
tools/setup.sh test
unset PYTHONDONTWRITEBYTECODE # or every rank that a test starts would compile its imports again
exec "${VENV:-.venv}/bin/python" -m pytest --numprocesses 2 --dist worksteal -m "not slow" "$@"
