"""Import the function that a user names as `file.py:function` or `module:function`."""

import importlib
import os
import sys
import types
import uuid
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

from megatron_kl._support import suggestion

__path__: list[str] = []  # which makes this module a package, of the users' files


class _Importer:
    """A module's name spells its file's path, so a pool's worker imports it from the name alone."""

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name.rpartition(".")[0] == __name__ else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: types.ModuleType) -> None:
        path, package = (os.fsdecode(bytes.fromhex(part)) for part in module.__name__.split("_")[-2:])
        vars(module).update(__file__=path, __package__=package, __spec__=None)
        exec(compile(Path(path).read_bytes(), path, "exec"), vars(module))


sys.meta_path.append(_Importer())


def _run_as_module(path: Path, *, package: str) -> types.ModuleType:
    """Run a file under a name of its own, by which a pool's workers can import it, and so unpickle its functions.

    Its real name won't do: a second copy needs another, and verl's math_verify.py would hide the package it imports.
    """
    spelled = "_".join(os.fsencode(part).hex() for part in (str(path), package))
    return importlib.import_module(f"{__name__}.copy_{uuid.uuid4().hex}_{spelled}")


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
