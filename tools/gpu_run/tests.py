"""The tests that are marked for a GPU."""

import importlib.util
import os
import re
from pathlib import Path

import pytest

_MOST_PROCESSES = 8


class _Reporter:
    """Shows a failure at once: pytest's own report comes at the end, which a run that is stopped never reaches."""

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            print(f"\nFAILED {report.nodeid}\n{report.longreprtext}", flush=True)


def marked_files() -> list[str]:
    """The other files import packages that a bare machine lacks, so pytest mustn't even collect them."""
    sources = {str(path): path.read_text(encoding="utf-8") for path in sorted(Path("tests").rglob("test_*.py"))}
    marked = [name for name, source in sources.items() if re.search(r"pytest\.mark\.gpu\b", source)]
    # First those that no CPU has ever run.
    return sorted(marked, key=lambda name: "pytest.mark.needs_gpu" not in sources[name])


def run(*, rehearse: bool) -> None:
    marks = "gpu and not slow_on_gpu"
    words = ["-q", "--tb=short", "-p", "no:cacheprovider", "--continue-on-collection-errors"]
    if rehearse:
        marks += " and needs_gpu"
    elif importlib.util.find_spec("xdist"):  # most of the time goes to compiling kernels, on the CPU
        words.append(f"--numprocesses={min(_MOST_PROCESSES, len(os.sched_getaffinity(0)))}")
    status = pytest.main([*words, "-m", marks, *marked_files()], plugins=[_Reporter()])
    if status != pytest.ExitCode.OK:
        raise SystemExit(status)
