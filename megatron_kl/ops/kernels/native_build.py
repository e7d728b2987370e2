"""Compile the C kernels on first use, and keep the library in the user's cache.

A library's name holds a digest of all that went into it and one of its own bytes. So nodes with different CPUs can
share a cache, and a damaged file is never loaded. No file is overwritten, so ranks that start at once need no lock.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from pathlib import Path

import torch

SOURCE = Path(__file__).with_name("native_kernels.c")
GATHERED_SOURCE = SOURCE.with_name("native_gathered.c")  # it includes the first
# No -ffast-math: NaN and -inf mean something here. OpenMP, because its threads are then torch's own.
FLAGS = ("-O3", "-shared", "-fPIC", "-fopenmp", "-fno-trapping-math", "-fno-math-errno", "-ffp-contract=fast")
_AVX2 = ("-mavx2", "-mfma", "-mf16c")
# By what torch found the CPU to have. Any other gets its compiler's defaults, which on 64-bit Arm include NEON.
VECTOR_FLAGS = {
    "AVX2": _AVX2,
    "AVX512": (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mprefer-vector-width=512"),
}
_TIMEOUT = 120


class BuildError(RuntimeError):
    """The native back end can't be compiled or loaded on this machine."""


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "megatron-kl"


def _load_cached(key: str) -> ctypes.CDLL | None:
    """Return None if the cache has no sound library, or can't be used: there may not even be a home folder."""
    with contextlib.suppress(OSError, RuntimeError):
        for path in _cache().glob(f"{key}-*.so"):
            if path.name == f"{key}-{_digest(path.read_bytes())}.so":
                return ctypes.CDLL(str(path))
            path.unlink()
    return None


def _add_to_cache(key: str, code: bytes) -> None:
    with contextlib.suppress(OSError, RuntimeError):
        _cache().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=_cache()) as folder:
            with (Path(folder) / "new").open("wb") as file:
                file.write(code)
                file.flush()
                os.fsync(file.fileno())
            # Unlike a rename, a link leaves alone a file that another node has mapped.
            os.link(file.name, _cache() / f"{key}-{_digest(code)}.so")


def _compile(command: list[str], output: Path) -> None:
    arguments = [*command, str(GATHERED_SOURCE), "-o", str(output), "-lm"]
    try:
        done = subprocess.run(arguments, capture_output=True, text=True, errors="replace", timeout=_TIMEOUT)
    except FileNotFoundError:
        raise BuildError(f"there is no C compiler named {command[0]}. Install gcc, or name another in CC") from None
    if done.returncode != 0:
        said = " ".join(done.stderr.split())[-500:]
        raise BuildError(f"{command[0]} failed with status {done.returncode}: {said}")


def _load_or_build() -> ctypes.CDLL:
    compiler = shlex.split(os.environ.get("CC", "")) or ["cc"]
    command = [*compiler, *FLAGS, *VECTOR_FLAGS.get(torch.backends.cpu.get_cpu_capability(), ())]
    system = (platform.system(), platform.machine(), platform.libc_ver())
    key = "native-" + _digest(repr((SOURCE.read_bytes(), GATHERED_SOURCE.read_bytes(), command, system)).encode())
    if cached := _load_cached(key):
        return cached
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        built = Path(folder) / "native_kernels.so"
        _compile(command, built)
        _add_to_cache(key, built.read_bytes())
        # The cache first, because a temporary folder may forbid running code.
        return _load_cached(key) or ctypes.CDLL(str(built))


@functools.cache
def _outcome() -> ctypes.CDLL | str:
    """The library, or why there is none: a process tries only once."""
    try:
        return _load_or_build()
    except (BuildError, OSError, ValueError, subprocess.TimeoutExpired) as error:
        return str(error)


def library() -> ctypes.CDLL:
    """Return the compiled kernels, or raise `BuildError` with the cause where they can't be had."""
    outcome = _outcome()
    if isinstance(outcome, str):
        raise BuildError(f"the native back end can't be built, because {outcome}")
    return outcome
