"""Wrap a host's functions after checking that they still fit, and take the wrappers off again."""

import contextlib
import functools
import importlib
import importlib.abc
import importlib.util
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any, Generic, NamedTuple, TypeVar

from megatron_kl._support import patched, warn_once

# The host's own call. `original()` makes it as the host did, and `original(name=value)` with that argument replaced.
Original = Callable[..., Any]
H = TypeVar("H")


class PatchPointError(ValueError):
    """The host has changed where the adapter attaches."""


class PatchPoint(NamedTuple):
    """A PatchPoint is a function of the host that an adapter relies on.

    Attributes:
        name: It is "function" or "Class.method", or "new|old" if the host has renamed it.
        hook: This method of the hooks runs in the function's place. It gets an `Original`, then the host's `self` if
            there is one, and then the arguments that it names as keyword-only. The function must have those.
        parameters: The function must have these too, because the adapter passes them.
    """

    module: str
    name: str
    hook: Callable[..., Any] | None = None
    parameters: tuple[str, ...] = ()

    def hook_keywords(self) -> list[str]:
        parameters = inspect.signature(self.hook).parameters.values() if self.hook else ()
        return [parameter.name for parameter in parameters if parameter.kind == parameter.KEYWORD_ONLY]


class Adapter(Generic[H]):
    """An Adapter holds a host's patch points, and the hooks that serve them in this process.

    Hosts run their own Megatron commits, so what counts is whether the patch points fit, and not the version. With
    `lazy`, a module is patched once something imports it, so that no process loads what it doesn't use.
    """

    def __init__(
        self, host: str, *, tested: Sequence[str], patch_points: Sequence[PatchPoint], lazy: bool = False
    ) -> None:
        self.host = host
        self.tested = tested
        self.patch_points = patch_points
        self.hooks: H | None = None
        self._modules = {point.module for point in patch_points}
        self._lazy = lazy
        self._undo = contextlib.ExitStack()

    def install(self, hooks: H) -> None:
        """Route the host's functions to `hooks`. A second call only replaces the hooks."""
        if self.hooks is None:
            later = self._modules - sys.modules.keys() if self._lazy else set()
            self._patch(self._modules - later)
            if later:
                finder = _AfterImport(later, lambda module: self._patch({module}))
                sys.meta_path.insert(0, finder)
                self._undo.callback(sys.meta_path.remove, finder)
        self.hooks = hooks

    def uninstall(self) -> None:
        self._undo.close()
        self.hooks = None

    def check(self) -> dict[str, ImportError]:
        """Raise if a patch point doesn't fit, or no module imports. Return the modules that don't import."""
        failures: dict[str, ImportError] = {}
        for point in self.patch_points:
            try:
                self._locate(point)
            except ImportError as error:
                failures[point.module] = error
        if failures.keys() == self._modules:
            _, last_error = failures.popitem()
            raise last_error
        return failures

    def note_version(self, version: str) -> None:
        if version not in self.tested:
            warn_once(
                f"megatron-kl is tested with {self.host} {', '.join(self.tested)}, not {version}. "
                "The functions that it wraps still fit."
            )

    def _locate(self, point: PatchPoint) -> tuple[Any, str]:
        """Return the module or class that has the function, and the function's name there."""
        owner: Any = importlib.import_module(point.module)
        *classes, names = point.name.split(".")
        for inner in classes:
            owner = getattr(owner, inner, None)
        name = next((name for name in names.split("|") if hasattr(owner, name)), None)
        if owner is None or name is None:
            raise self._misfit(point, "doesn't exist")
        needed = {*point.hook_keywords(), *point.parameters}
        if missing := needed - inspect.signature(getattr(owner, name)).parameters.keys():
            raise self._misfit(point, f"takes no {', '.join(sorted(missing))}")
        return owner, name

    def _misfit(self, point: PatchPoint, fault: str) -> PatchPointError:
        return PatchPointError(
            f"megatron-kl doesn't fit this {self.host}: {point.module}.{point.name} {fault}. "
            f"It is tested with {', '.join(self.tested)}."
        )

    def _patch(self, modules: set[str]) -> None:
        """Wrap the patch points of `modules`, or none of them if one doesn't fit."""
        located = {point: self._locate(point) for point in self.patch_points if point.module in modules}
        wrappers = {}
        for point, (owner, name) in located.items():
            if point.hook is None:
                continue
            function = getattr(owner, name)
            wrapper = self._wrapper(function, point.hook, point.hook_keywords(), is_method=inspect.isclass(owner))
            if inspect.isclass(owner):
                self._undo.enter_context(patched(owner, **{name: wrapper}))
            else:
                wrappers[function] = wrapper
        if wrappers:
            _rebind(wrappers)
            self._undo.callback(_rebind, {wrapper: function for function, wrapper in wrappers.items()})

    def _wrapper(
        self, function: Callable[..., Any], hook: Callable[..., Any], keywords: list[str], *, is_method: bool
    ) -> Callable[..., Any]:
        signature = inspect.signature(function)
        positional = [name for name, each in signature.parameters.items() if each.kind <= each.POSITIONAL_OR_KEYWORD]

        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if self.hooks is None:  # someone kept the wrapper past `uninstall`
                return function(*args, **kwargs)

            def original(**changes: Any) -> Any:
                named = [changes.pop(name, value) for name, value in zip(positional, args, strict=False)]
                return function(*named, *args[len(named) :], **kwargs | changes)

            call = signature.bind(*args, **kwargs)
            call.apply_defaults()
            instance = call.args[:1] if is_method else ()
            return hook(self.hooks, original, *instance, **{name: call.arguments[name] for name in keywords})

        return wrapper


def _rebind(replacements: Mapping[Any, Any]) -> None:
    """Replace functions in every module that has imported them, under whatever name, the running script included."""
    by_id = {id(old): new for old, new in replacements.items()}
    for module in list(sys.modules.values()):
        for name, value in list(getattr(module, "__dict__", {}).items()):
            if id(value) in by_id:
                setattr(module, name, by_id[id(value)])


class _AfterImport(importlib.abc.MetaPathFinder):
    """This finder calls `callback` with the name of each of `modules`, once that has been imported."""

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
