"""Find the command line that a recipe's shell script would launch."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from recipes.outcome import NotRunnableError

# Recipes kill processes, download models and start Ray. Only these programs exist for them, and any other does nothing.
_PROGRAMS = ("basename", "cat", "cut", "date", "dirname", "grep", "realpath", "seq", "tr", "wc")
_PRELUDE = r"""
enable -n kill ulimit exec
readonly PATH
trap 'set +eu' DEBUG
command_not_found_handle() {
    if [[ " $* " =~ \ (verl\.[a-z_.]+|[^\ ]*train(_async)?\.py)\  ]]; then printf '%s\0' "$@" > "$HOME/launch"; fi
}
mktemp() { echo "$HOME/temporary"; }
cd() { builtin cd "$@" 2> /dev/null || true; }
source() { if [ -f "${1/#\/root\/slime/$CHECKOUT}" ]; then builtin source "${1/#\/root\/slime/$CHECKOUT}"; fi; }
"""
# What some scripts insist on.
_VARIABLES = {
    "MASTER_ADDR": "127.0.0.1",
    "BASE_DIR": "/data",
    "BASE_FOLDER": "/data",
    "MODEL_PATH": "/model",
    "DEVICE": "gpu",
    "COMMAND": "torchrun -m verl.trainer.sft_trainer",
}


def launched_by(script: Path, checkout: Path) -> list[str]:
    """Return the words of the trainer's launch. If there is none, the error has the script's last words."""
    with tempfile.TemporaryDirectory() as name:
        home = Path(name)
        (home / "bin").mkdir()
        for program in _PROGRAMS:
            (home / "bin" / program).symlink_to(shutil.which(program))
        (home / "prelude").write_text(_PRELUDE)
        places = {"HOME": home, "PATH": home / "bin", "BASH_ENV": home / "prelude", "CHECKOUT": checkout}
        done = subprocess.run(
            [shutil.which("bash"), script],
            env={**_VARIABLES, **{variable: os.fspath(path) for variable, path in places.items()}},
            cwd=home,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=60,
        )
        if not (home / "launch").exists():
            said = [line for line in (done.stdout + done.stderr).splitlines() if line and not line.startswith("+")]
            raise NotRunnableError(
                f"the script launches nothing here: {said[-1].replace(str(script), '') if said else ''}"
            )
        return (home / "launch").read_text().replace(name, "/home").split("\0")[:-1]
