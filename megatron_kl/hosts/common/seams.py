"""Wrap a host's functions after checking that they still fit, and take the wrappers off again."""

import contextlib
import functools
import importlib
import importlib.abc
import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterable, Sequence
from types import ModuleType
from typing import Any, Generic, NamedTuple, TypeVar

from megatron_kl._support import patched, warn_once

Original = Callable[..., Any]
H = TypeVar("H")


class SeamError(ValueError):
    """The host has changed where the adapter attaches."""


class Seam(NamedTuple):
    """A function of the host that an adapter relies on, and what the adapter does in its place."""

    module: str
    name: str  # "function" or "Class.method"; "new|old" if the host has renamed it
    parameters: str  # those that it must have, with spaces between
    # A method of the adapter's hooks. It gets the host's function, then the host's `self` if there is one, and then
    # the other arguments by name. None is for a function that the adapter only calls.
    hook: Callable[..., Any] | None = None


class _Found(NamedTuple):
    owner: Any  # a module or a class
    name: str
    function: Original


class Adapter(Generic[H]):
    """A host's table of seams, and the hooks that serve them in this process.

    Hosts run their own Megatron commits, so what counts is whether the seams fit, not the version. With `lazy`, each
    module's seams are wrapped once something imports it, so that no process loads what it doesn't use.
    """

    def __init__(self, host: str, *, tested: Sequence[str], seams: Sequence[Seam], lazy: bool = False) -> None:
        self.host = host
        self.tested = tested
        self.seams = seams
        self.hooks: H | None = None
        self._lazy = lazy
        self._undo = contextlib.ExitStack()
        self._wrapped: set[Seam] = set()

    def install(self, hooks: H) -> None:
        """Route the host's functions to `hooks`. A second call only replaces those."""
        self.wrap()
        self.hooks = hooks

    def uninstall(self) -> None:
        self.unwrap()
        self.hooks = None

    def check(self) -> dict[str, ImportError]:
        """Raises if a seam doesn't fit. Returns the modules that couldn't be imported, unless that is all of them."""
        failures: dict[str, ImportError] = {}
        for seam in self.seams:
            try:
                self._find(seam)
            except ImportError as error:
                failures[seam.module] = error
        if len(failures) == len({seam.module for seam in self.seams}):
            _, last_error = failures.popitem()
            raise last_error
        return failures

    def note_version(self, version: str) -> None:
        if version not in self.tested:
            warn_once(
                f"megatron-kl is tested with {self.host} {', '.join(self.tested)}, not {version}. "
                "The functions that it wraps still fit."
            )

    def wrap(self) -> None:
        if not self._lazy:
            self._wrap_all(self.seams)
            return
        modules = {seam.module for seam in self.seams}
        for module in modules & sys.modules.keys():
            self._wrap_module(module)
        finder = _AfterImport(modules - sys.modules.keys(), self._wrap_module)
        sys.meta_path.insert(0, finder)
        self._undo.callback(sys.meta_path.remove, finder)

    def unwrap(self) -> None:
        """Give the host its functions back. The hooks keep their state for the next `wrap`."""
        self._undo.close()
        self._wrapped.clear()

    def _find(self, seam: Seam) -> _Found:
        owner: Any = importlib.import_module(seam.module)
        *classes, names = seam.name.split(".")
        for inner in classes:
            owner = getattr(owner, inner, None)
        name = next((name for name in names.split("|") if hasattr(owner, name)), None)
        if owner is None or name is None:
            raise self._misfit(seam, "doesn't exist")
        function = getattr(owner, name)
        if missing := set(seam.parameters.split()) - set(inspect.signature(function).parameters):
            raise self._misfit(seam, f"takes no {', '.join(sorted(missing))}")
        return _Found(owner, name, function)

    def _misfit(self, seam: Seam, fault: str) -> SeamError:
        return SeamError(
            f"megatron-kl doesn't fit this {self.host}: {seam.module}.{seam.name} {fault}. "
            f"It is tested with {', '.join(self.tested)}."
        )

    def _wrap_module(self, module: str) -> None:
        self._wrap_all(seam for seam in self.seams if seam.module == module)

    def _wrap_all(self, seams: Iterable[Seam]) -> None:
        """All of `seams` or none. Those that are already wrapped stay as they are."""
        found = {seam: self._find(seam) for seam in seams if seam not in self._wrapped}
        for seam, (owner, name, original) in found.items():
            self._wrapped.add(seam)
            if seam.hook is None:
                continue
            wrapper = self._wrapper(original, seam.hook)
            if inspect.isclass(owner):
                self._undo.enter_context(patched(owner, **{name: wrapper}))
            else:
                _rebind(original, wrapper)
                self._undo.callback(_rebind, wrapper, original)

    def _wrapper(self, original: Original, hook: Callable[..., Any]) -> Original:
        signature = inspect.signature(original)
        catch_all = next((p.name for p in signature.parameters.values() if p.kind == p.VAR_KEYWORD), "")

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if self.hooks is None:  # someone kept the wrapper past `uninstall`
                return original(*args, **kwargs)
            arguments = dict(signature.bind(*args, **kwargs).arguments)
            arguments.update(arguments.pop(catch_all, {}))
            if "self" in arguments:
                instance = arguments.pop("self")
                return hook(self.hooks, original, instance, **arguments)
            return hook(self.hooks, original, **arguments)

        return wrapper


def _rebind(old: object, new: object) -> None:
    """In every module that has imported the function, under whatever name, the running script included."""
    for module in list(sys.modules.values()):
        for name, value in list(getattr(module, "__dict__", {}).items()):
            if value is old:
                setattr(module, name, new)


class _AfterImport(importlib.abc.MetaPathFinder):
    """Calls `callback` with the name of each of `modules`, once that has been imported."""

    def __init__(self, modules: set[str], callback: Callable[[str], None]) -> None:
        self._modules = modules
        self._callback = callback

    def find_spec(self, fullname: str, *_: Any) -> Any:
        if fullname not in self._modules:
            return None
        self._modules.remove(fullname)  # so that the other finders answer
        try:
            spec: Any = importlib.util.find_spec(fullname)
        finally:
            self._modules.add(fullname)
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_call_back(module: ModuleType) -> None:
            execute(module)
            self._callback(fullname)

        spec.loader.exec_module = execute_and_call_back
        return spec
