"""Wrap a host's functions after checking that they still fit, and take the wrappers off again."""

import contextlib
import functools
import importlib
import importlib.abc
import importlib.util
import inspect
import logging
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from megatron_kl._support import warn_once

logger = logging.getLogger("megatron_kl")


class SeamError(ValueError):
    """The host has changed where the adapter attaches."""


class Seam(NamedTuple):
    """`wrapper(original, **arguments)` stands in for `module`'s function or Class.method, which has `parameters`.

    A function that the host has renamed is "new|old".
    """

    module: str
    name: str
    parameters: str
    wrapper: Callable[..., Any] | None = None  # None for what the adapter only calls


def announce(text: str) -> None:
    """Once for the job, at a level that shows without any set-up of logging."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not distributed.is_initialized() or distributed.get_rank() == 0:
        logger.warning("megatron-kl: %s", text)


def _by_name(original: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(original)
    catch_all = next((p.name for p in signature.parameters.values() if p.kind == p.VAR_KEYWORD), "")

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        arguments = dict(signature.bind(*args, **kwargs).arguments)
        extra = arguments.pop(catch_all, {})
        return wrapper(original, **arguments, **extra)

    return call


def _rebind(old: object, new: object) -> None:
    """In every module that has imported the function, under whatever name, the running script included."""
    for module in list(sys.modules.values()):
        for name in [name for name, value in list(getattr(module, "__dict__", {}).items()) if value is old]:
            setattr(module, name, new)


class Adapter:
    """Hosts run their own Megatron commits, so what counts is whether the seams fit, not the version."""

    def __init__(self, host: str, tested: Sequence[str], seams: Sequence[Seam]) -> None:
        self.host, self.tested, self.seams = host, tested, seams
        self._undo, self._wrapped = contextlib.ExitStack(), set[Seam]()

    def _find(self, seam: Seam) -> tuple[Any, str, Any]:
        owner, (*classes, name) = importlib.import_module(seam.module), seam.name.split(".")
        try:
            owner = functools.reduce(getattr, classes, owner)
            name = next((each for each in name.split("|") if hasattr(owner, each)), name)
            function = getattr(owner, name)
            missing = set(seam.parameters.split()) - set(inspect.signature(function).parameters)
            fault = missing and f"takes no {', '.join(sorted(missing))}"
        except AttributeError:
            fault = "doesn't exist"
        if fault:
            raise SeamError(
                f"megatron-kl doesn't fit this {self.host}: {seam.module}.{seam.name} {fault}. "
                f"It is tested with {', '.join(self.tested)}."
            )
        return owner, name, function

    def check(self) -> list[str]:
        """Raises if a seam doesn't fit. Returns the modules that couldn't be imported, unless that is all of them."""
        failures: dict[str, ImportError] = {}
        for seam in self.seams:
            try:
                self._find(seam)
            except ImportError as error:
                failures[seam.module] = error
        if len(failures) == len({seam.module for seam in self.seams}):
            raise failures.popitem()[1]
        return list(failures)

    def note_version(self, version: str) -> None:
        if version not in self.tested:
            warn_once(f"megatron-kl is tested with {self.host} {', '.join(self.tested)}, not {version}. Its seams fit.")

    def install(self, seams: Iterable[Seam] | None = None) -> None:
        """All of `seams` or none. Those that are already wrapped stay as they are."""
        found = {
            seam: self._find(seam) for seam in (self.seams if seams is None else seams) if seam not in self._wrapped
        }
        for seam, (owner, name, original) in found.items():
            self._wrapped.add(seam)
            if seam.wrapper is None:
                continue
            wrapped = _by_name(original, seam.wrapper)
            if inspect.isclass(owner):
                self._undo.callback(
                    *((setattr, owner, name, original) if name in vars(owner) else (delattr, owner, name))
                )
                setattr(owner, name, wrapped)
            else:
                self._undo.callback(_rebind, wrapped, original)
                _rebind(original, wrapped)

    def install_on_import(self) -> None:
        """Wrap each module's seams once something imports it, so that no process loads what it doesn't use."""

        def install_for(module: str) -> None:
            self.install(seam for seam in self.seams if seam.module == module)

        modules = {seam.module for seam in self.seams}
        for module in modules & sys.modules.keys():
            install_for(module)
        finder = _AfterImport(modules - sys.modules.keys(), install_for)
        sys.meta_path.insert(0, finder)
        self._undo.callback(sys.meta_path.remove, finder)

    def uninstall(self) -> None:
        self._undo.close()
        self._wrapped.clear()


class _AfterImport(importlib.abc.MetaPathFinder):
    def __init__(self, modules: set[str], callback: Callable[[str], None]) -> None:
        self._modules, self._callback = modules, callback

    def find_spec(self, fullname: str, *_: Any) -> Any:
        if fullname not in self._modules:
            return None
        self._modules.remove(fullname)  # so that the other finders answer
        try:
            spec: Any = importlib.util.find_spec(fullname)
        finally:
            self._modules.add(fullname)
        if spec is not None:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (execute(module), self._callback(fullname))
        return spec
