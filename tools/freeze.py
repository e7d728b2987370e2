"""Write .ci/constraints.txt from environments in which the tests have passed.

python tools/freeze.py .venv .venv-3.12
"""

import re
import subprocess
import sys
from pathlib import Path

HEADER = """# The versions that CI installs. tools/freeze.py writes this file.
# .ci/run chooses torch, which chooses its own CUDA libraries. Its builds differ in the Triton that they ask for.
"""
_CHOSEN_ELSEWHERE = re.compile(r"(torch|megatron[-_]kl|pip|nvidia-.*|cuda-.*)==")


def output_of(venv: str, *arguments: str) -> str:
    return subprocess.run([f"{venv}/bin/python", *arguments], check=True, capture_output=True, text=True).stdout


def main(venvs: list[str]) -> None:
    pythons: dict[str, list[str]] = {}
    for venv in venvs:
        python = output_of(venv, "-c", "import sysconfig; print(sysconfig.get_python_version())").strip()
        for pin in output_of(venv, "-m", "pip", "list", "--format=freeze").lower().split():
            if not _CHOSEN_ELSEWHERE.match(pin):
                pythons.setdefault(pin.replace("triton==", "triton<="), []).append(python)
    lines = []
    for pin, versions in sorted(pythons.items()):
        if len(versions) == len(venvs):
            lines.append(f"{pin}\n")
        else:
            lines += [f'{pin}; python_version == "{version}"\n' for version in versions]
    (Path(__file__).parents[1] / ".ci" / "constraints.txt").write_text(HEADER + "".join(lines))


if __name__ == "__main__":
    main(sys.argv[1:])
