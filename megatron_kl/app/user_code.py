"""Import the function that a user names as `file.py:function` or `module:function`."""

import functools
import importlib
import os
import sys
import tempfile
import types
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from megatron_kl._support import suggestion

_STUB = """\
__file__, __package__, __spec__ = {path!r}, {package!r}, None
exec(compile(__import__("pathlib").Path(__file__).read_bytes(), __file__, "exec"))
"""


@functools.cache
def _stub_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="megatron-kl-modules-")


def _run_as_module(path: Path, *, package: str) -> types.ModuleType:
    """Run a file under a name of its own, by which a pool's workers can import it, and so unpickle its functions.

    Its real name won't do: a second copy needs another, and verl's math_verify.py would hide the package it imports.
    """
    folder = _stub_folder().name
    name = f"megatron_kl_user_{uuid.uuid4().hex}"  # not a count: a spawned process also sees its parent's stubs
    Path(folder, f"{name}.py").write_text(_STUB.format(path=str(path), package=package), encoding="utf-8")
    if folder not in sys.path:
        sys.path.append(folder)
    importlib.invalidate_caches()
    return importlib.import_module(name)


def _import(source: str, *, own_globals: bool) -> object:
    """The code can import from the working directory, and a file from its own folder, as under `python`."""
    is_file = source.endswith(".py")
    folders = [Path.cwd(), Path(source).resolve().parent] if is_file else [Path.cwd()]
    sys.path.extend(str(folder) for folder in folders if str(folder) not in sys.path)
    if is_file:
        return _run_as_module(Path(source).resolve(), package="")
    module = importlib.import_module(source)
    # A lazy module, such as TRL's, only hands out what other modules define.
    if (
        own_globals
        and type(module) is types.ModuleType
        and (path := getattr(module, "__file__", None) or "").endswith(".py")
    ):
        return _run_as_module(Path(path), package=module.__package__ or "")
    return module


def load_function(spec: str, *, kind: str, own_globals: bool = False) -> Callable[..., Any]:
    """A file is run anew at each call. With `own_globals`, so is a module. `kind` is for messages, such as "reward"."""
    source, _, name = spec.rpartition(":")
    try:
        module = _import(os.path.expanduser(source), own_globals=own_globals)
        function = getattr(module, name, None)  # a lazy module imports only now
    except (Exception, SystemExit) as error:
        raise ValueError(f"couldn't import the {kind} {spec}: {type(error).__name__}: {error}") from error
    if not callable(function):
        raise ValueError(f"{source} has no function {name!r}.{suggestion(name, dir(module))}")
    return function
