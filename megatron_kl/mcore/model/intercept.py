"""Step in between a forward step and the model that it calls."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

from megatron_kl._support import in_place_of, patched
from megatron_kl.mcore.model.chunks import Chunks

Arguments = dict[str, Any]


class Call(NamedTuple):
    """This call of one chunk's forward hasn't been made yet."""

    forward: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Arguments
    names: tuple[str, ...]  # of the positional parameters
    has_head: bool
    within: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext

    def arguments(self) -> Arguments:
        """Return all of them, by name."""
        return {**dict(zip(self.names, self.args, strict=False)), **self.kwargs}

    def without(self, keywords: Collection[str]) -> "Call":
        return self._replace(kwargs={name: value for name, value in self.kwargs.items() if name not in keywords})

    def run(self) -> Any:
        with self.within():
            return self.forward(*self.args, **self.kwargs)


@contextlib.contextmanager
def intercepted(chunks: Chunks, on_call: Callable[[Call], Any]) -> Iterator[None]:
    """Route each chunk's forward to `on_call`: below DDP and Float16Module, and above any other wrapper."""

    def route(names: tuple[str, ...], has_head: bool, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        return on_call(Call(forward=forward, args=args, kwargs=kwargs, names=names, has_head=has_head))

    with contextlib.ExitStack() as stack:
        for policy, model in zip(chunks.policies, chunks.models, strict=True):
            routed = functools.partial(route, _positional_names(type(policy), type(model)), model is chunks.last)
            stack.enter_context(patched(policy, forward=in_place_of(policy.forward, routed)))
        yield


def _positional_names(policy: type, model: type) -> tuple[str, ...]:
    """A forward that takes *args leaves the rest of the names to its base, or to the model that it wraps."""
    names: list[str] = []
    for kind in (*policy.__mro__, *model.__mro__):
        if "forward" not in vars(kind):
            continue
        _self, *parameters = inspect.signature(vars(kind)["forward"]).parameters.values()
        positional = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        names += [name for name in positional if name not in names]
        if all(p.kind != p.VAR_POSITIONAL for p in parameters):
            break
    return tuple(names)
