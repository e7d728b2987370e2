"""Write the two files of `bench --output`."""

import json
from pathlib import Path
from typing import Any

from megatron_kl.app import files

_TITLE = "megatron-kl bench"


def _holds_results(path: Path) -> bool:
    return files.has_keys(path, "options", "machine", "tables")


def check(stem: str) -> None:
    """Raise unless both can be written, and replace nothing but an earlier benchmark's."""
    results = Path(f"{stem}.json")

    def is_our_plot(path: Path) -> bool:
        data = path.read_bytes()
        # The plots of version 0.1.0 have no title, and are known by the results beside them.
        return _TITLE.encode() in data or (b"Matplotlib" in data and results.is_file() and _holds_results(results))

    files.check_output(results, is_ours=_holds_results)
    files.check_output(Path(f"{stem}.png"), is_ours=is_our_plot)


def write_results(stem: str, results: dict[str, Any]) -> None:
    with files.written_whole(Path(f"{stem}.json")) as file:
        json.dump(results, file, indent=2)


def write_plot(stem: str, figure: Any) -> None:
    with files.written_whole(Path(f"{stem}.png")) as file:
        figure.savefig(file.buffer, format="png", dpi=90, metadata={"Title": _TITLE})
