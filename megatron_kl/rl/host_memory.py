"""Allocate large buffers in pinned memory or in memory-mapped files, and check that there is room for them."""

import contextlib
import mmap
import os
import shutil
import socket
import tempfile
import weakref
from pathlib import Path

import torch
from torch import Tensor

from megatron_kl._support import MissingExtraError, require
from megatron_kl.distributed import groups


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def _free_memory() -> int:
    """Return what the kernel could hand out, within this container's limit."""
    free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with contextlib.suppress(MissingExtraError):  # with torch alone, the bound is all of the memory
        free = require("psutil", "megatron").virtual_memory().available
    with contextlib.suppress(OSError, IndexError, ValueError):
        cgroup = Path("/sys/fs/cgroup")
        used = int((cgroup / "memory.stat").read_text().split("anon ")[1].split()[0])
        free = min(free, int((cgroup / "memory.max").read_text()) - used)
    return free


def check_room(size: int, folder: Path | None, group: groups.Group) -> tuple[int, int]:
    """Raise on every rank if a node can't hold its ranks' `size` bytes. Return the total and the fullest node's."""
    with groups.failing_together(group):
        if folder is not None:
            folder.mkdir(parents=True, exist_ok=True)
        free = _free_memory() if folder is None else shutil.disk_usage(folder).free
    reports = groups.gather_objects((socket.gethostname(), size, free), group)
    needs: dict[str, int] = {}
    for node, share, _ in reports:
        needs[node] = needs.get(node, 0) + share
    for node, _, room in reports:
        if needs[node] > room:
            mend = "keep them in a folder on disk" if folder is None else "choose a folder with more room"
            raise ValueError(
                f"the reference's snapshots need {format_bytes(needs[node])} of {folder or 'host memory'} on {node}, "
                f"which has {format_bytes(room)} free. Use a shorter lag, or {mend}."
            )
    return sum(needs.values()), max(needs.values())


def allocate(size: int, folder: Path | None, *, pinned: bool) -> Tensor:
    """Return `size` zero bytes. A file in `folder` has no name, so that it goes with the process, however that ends."""
    if size == 0:
        return torch.empty(0, dtype=torch.uint8)
    if folder is not None:
        with tempfile.TemporaryFile(dir=folder) as file:
            file.truncate(size)
            if hasattr(os, "posix_fallocate"):
                try:
                    os.posix_fallocate(file.fileno(), 0, size)  # a full disk fails here, not as a SIGBUS later
                except OSError as error:
                    raise OSError(error.errno, error.strerror, str(folder)) from None
            return torch.frombuffer(mmap.mmap(file.fileno(), size), dtype=torch.uint8)
    pages = mmap.mmap(-1, size)  # shared, because a fork copies private pages that are pinned
    buffer = torch.frombuffer(pages, dtype=torch.uint8).zero_()
    if pinned:
        # pin_memory=True would round the size up to a power of two.
        runtime = torch.cuda.cudart()
        torch.cuda.check_error(runtime.cudaHostRegister(buffer.data_ptr(), size, 1))
        weakref.finalize(pages, runtime.cudaHostUnregister, buffer.data_ptr()).atexit = False
    return buffer
