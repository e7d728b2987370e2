"""results.md, which is whole and current at every moment."""

import re
from collections.abc import Sequence
from pathlib import Path

from gpu_run.targets import targets_table
from megatron_kl.app import files

RAN = "ran"
_TITLE = "# GPU results"
_REHEARSAL_TITLE = "# A rehearsal on a CPU: no number here is a result"
_UNFINISHED_BAR = re.compile(r" +\d\d?%\|.*\] *")


def is_page(path: Path) -> bool:
    return path.read_bytes().startswith((_TITLE.encode(), _REHEARSAL_TITLE.encode()))


class Page:
    def __init__(self, path: Path, names: Sequence[str], *, setting: str, rehearse: bool) -> None:
        self.states = dict.fromkeys(names, "not run")
        self._path = path
        self._setting = setting
        self._rehearse = rehearse
        self._lines: dict[str, list[str]] = {name: [] for name in names}

    def add(self, name: str, line: str) -> None:
        if not _UNFINISHED_BAR.fullmatch(line):
            self._lines[name].append(line)
            print(line, flush=True)

    def summary(self) -> str:
        title = _REHEARSAL_TITLE if self._rehearse else _TITLE
        targets = targets_table(self._path.parent, rehearse=self._rehearse)
        states = ["| Job | State |", "|-|-|", *(f"| {name} | {state} |" for name, state in self.states.items())]
        return "\n\n".join([title, self._setting, targets, "\n".join(states)])

    def write(self) -> None:
        with files.written_whole(self._path) as file:
            print(self.summary(), file=file)
            for name, lines in self._lines.items():
                if lines:
                    print(f"\n## {name}\n\n````", *lines, "````", sep="\n", file=file)
