"""Measure the time and peak memory of each host's real step, with and without its adapter, at a vocabulary of 49152.

    python tools/bench_hosts.py

It covers the hosts that the tests can reach here: see docs/internals/contributing.md for the checkouts' variables.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

with tempfile.NamedTemporaryFile("r") as results:
    command = [sys.executable, "-m", "pytest", "-q", "tests/hosts", "-k", "measure"]
    done = subprocess.run(
        command, cwd=Path(__file__).parents[1], env={**os.environ, "MEGATRON_KL_MEASURE": results.name}
    )
    print("| Host | Variant | ms | Peak MiB on rank 0 |\n|-|-|-|-|")
    for row in map(json.loads, results):
        print(f"| {row['host']} | {row['variant']} | {row['ms']:.0f} | {row['bytes'] / 2**20:.0f} |")
sys.exit(done.returncode)
