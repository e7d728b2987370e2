"""Run the jobs in worker processes, and go on after one has crashed or hung.

A fault on the device, such as an illegal address, breaks every later CUDA call of its process. So a worker says which
job and which peer it is at, and the next worker starts from there, without that peer.
"""

import contextlib
import itertools
import json
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence

from gpu_run.page import RAN, Page
from gpu_run.plan import Job

_MARK = "@gpu-check "
_POLL_SECONDS = 0.2


def announce_peer(name: str | None) -> None:
    """From a worker: this peer runs now, or none does."""
    print(f"{_MARK}peer {name or ''}", flush=True)


def announce_done() -> None:
    """From a worker: the current job has ended well, and the next begins."""
    print(f"{_MARK}done", flush=True)


def _output(command: Sequence[str]) -> Iterator[list[str]]:
    """The new lines at short intervals, even if there are none. Closing this ends the process and its children."""
    # A file and not a pipe, which an orphan could hold open.
    with tempfile.NamedTemporaryFile() as log, open(log.name, errors="replace") as reader:
        process = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
        unfinished = ""
        try:
            while process.poll() is None:
                time.sleep(_POLL_SECONDS)
                *lines, unfinished = (unfinished + reader.read()).split("\n")
                yield lines
            yield (unfinished + reader.read()).splitlines()
            if process.returncode < 0:
                yield [f"The process was ended by {signal.Signals(-process.returncode).name}."]
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


class Supervisor:
    """`worker` is a command that takes the barred peers as JSON, and then the names of jobs."""

    def __init__(self, jobs: Sequence[Job], page: Page, *, worker: list[str], seconds: float, peer_seconds: float):
        self._pending = list(jobs)
        self._page = page
        self._worker = worker
        self._deadline = time.monotonic() + seconds
        self._peer_seconds = peer_seconds
        self._barred: dict[str, str] = {}
        self._peer = ""
        self._last_event = 0.0

    def run(self) -> None:
        self._page.write()
        while self._pending and time.monotonic() < self._deadline:
            first = self._pending[0]
            batch = [first] if first.alone else list(itertools.takewhile(lambda job: not job.alone, self._pending))
            trouble = self._follow(batch)
            if batch:
                self._blame(batch[0], trouble)
            self._page.write()

    def _follow(self, batch: list[Job]) -> str:
        """Takes each job off the batch as it ends well. Returns what became of the first that is left."""
        command = [*self._worker, json.dumps(self._barred), *(job.name for job in batch)]
        self._begin(batch[0])
        with contextlib.closing(_output(command)) as output:
            for lines in output:
                for line in lines:
                    self._read(line, batch)
                    if not batch:
                        return RAN
                if lines:
                    self._page.write()
                if self._is_overdue(batch[0]):
                    return "ran out of time"
        return "failed"

    def _begin(self, job: Job) -> None:
        self._peer = ""
        self._last_event = time.monotonic()
        self._page.states[job.name] = "unfinished"
        print(f"\n## {job.name}", flush=True)

    def _read(self, line: str, batch: list[Job]) -> None:
        name = batch[0].name
        text, mark, event = line.partition(_MARK)  # a library may have left its own line open
        if text or not mark:
            self._page.add(name, text)
        if event.startswith("peer "):
            self._peer = event.removeprefix("peer ")
            self._last_event = time.monotonic()
        elif event == "done":
            self._page.states[name] = RAN
            self._pending.remove(batch.pop(0))
            if batch:
                self._begin(batch[0])

    def _is_overdue(self, job: Job) -> bool:
        seconds = self._peer_seconds if self._peer else job.seconds
        return time.monotonic() > min(self._deadline, self._last_event + seconds)

    def _blame(self, job: Job, trouble: str) -> None:
        if self._peer and self._peer not in self._barred and time.monotonic() < self._deadline:
            self._barred[self._peer] = f"it {trouble} in the job {job.name}, which ended the process"
            self._page.add(job.name, f"{self._peer} {trouble}. The job starts again without it.")
        else:
            self._page.states[job.name] = trouble
            self._pending.remove(job)
