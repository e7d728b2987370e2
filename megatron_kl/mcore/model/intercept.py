"""Step in between a forward step and the model that it calls."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from megatron_kl._support import patched
from megatron_kl.mcore.model.chunks import Chunks

Arguments = dict[str, Any]


@contextlib.contextmanager
def intercepted(chunks: Chunks, call: Callable[[Any, Callable[..., Any], Arguments], Any]) -> Iterator[None]:
    """Route each model's forward to `call(model, its forward, the arguments by name)`."""

    def route(model: Any, forward: Callable[..., Any], names: list[str], *args: Any, **kwargs: Any) -> Any:
        return call(model, forward, {**dict(zip(names, args, strict=False)), **kwargs})

    with contextlib.ExitStack() as stack:
        for model in chunks.models:
            # A subclass may take *args, and leave the names to its base.
            forwards = (vars(kind)["forward"] for kind in type(model).__mro__ if "forward" in vars(kind))
            declared = next(forward for forward in forwards if "labels" in _parameters(forward))
            names = _parameters(declared)[1:]
            stack.enter_context(patched(model, forward=functools.partial(route, model, model.forward, names)))
        yield


@functools.cache
def _parameters(function: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(function).parameters)
