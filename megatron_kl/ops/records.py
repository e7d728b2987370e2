"""Records are named tuples of tensors and options. A new field needs no edit here, or in any caller.

These helpers slice a record, keep it for the backward pass, and spell it out in the schema of an operator.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar, get_args

import torch
from torch import Tensor

P = ParamSpec("P")
R = TypeVar("R")
Record = TypeVar("Record", bound=tuple[Any, ...])


def take(record: Record, rows: slice | Tensor) -> Record:
    """Return the same record for some of its tokens. Each of its tensors has the tokens as its first dimension."""
    return type(record)(*[value[rows] if isinstance(value, Tensor) else value for value in record])


def save(ctx: Any, **records: tuple[Any, ...] | None) -> None:
    """Keep `records` for `restore`. Their tensors go through autograd, so its hooks and version checks apply."""
    values = [value for record in records.values() for value in record or ()]
    ctx.save_for_backward(*[value if isinstance(value, Tensor) else None for value in values])
    ctx.record_options = [None if isinstance(value, Tensor) else value for value in values]
    ctx.record_sizes = {name: len(record or ()) for name, record in records.items()}


def restore(ctx: Any, **kinds: Any) -> tuple[Any, ...]:
    """Return, in backward, the records that were saved under these names, as these types or as None."""
    pairs = zip(ctx.saved_tensors, ctx.record_options, strict=True)
    values = [option if tensor is None else tensor for tensor, option in pairs]
    by_name = {}
    for name, size in ctx.record_sizes.items():
        by_name[name] = values[:size]
        values = values[size:]
    return tuple(kind(*by_name[name]) if by_name[name] else None for name, kind in kinds.items())


def _record_in(annotation: Any) -> Any:
    """Return the type of record that an annotation names, alone or beside None. Return None for any other."""
    return next((kind for kind in (annotation, *get_args(annotation)) if hasattr(kind, "_fields")), None)


def _spelt_out(annotations: dict[str, Any]) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yield the path and the type of each value that isn't a record, such as ("request", "labels") and Tensor."""
    for name, annotation in annotations.items():
        record = _record_in(annotation)
        if record is None:
            yield (name,), annotation
            continue
        for path, kind in _spelt_out(record.__annotations__):
            yield (name, *path), kind if record is annotation else kind | None


def _rebuilt(annotation: Any, values: Iterator[Any]) -> Any:
    """Undo `_spelt_out`. An optional record is None if all of its fields are."""
    record = _record_in(annotation)
    if record is None:
        return next(values)
    fields = [_rebuilt(kind, values) for kind in record.__annotations__.values()]
    return record(*fields) if record is annotation or any(field is not None for field in fields) else None


def _at(path: tuple[str, ...], arguments: dict[str, Any]) -> Any:
    value = arguments[path[0]]
    for name in path[1:]:
        value = None if value is None else getattr(value, name)
    return value


def _taking_values(function: Callable[..., Any], parameters: dict[str, Any], returns: Any) -> Callable[..., Any]:
    """Return `function` under the flat signature from which torch infers a schema."""

    def flat(*values: Any) -> Any:
        remaining = iter(values)
        result = function(**{name: _rebuilt(kind, remaining) for name, kind in parameters.items()})
        return tuple(result) if _record_in(returns) else result

    flat_parameters = [
        inspect.Parameter("_".join(path), inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=kind)
        for path, kind in _spelt_out(parameters)
    ]
    flat_returns = tuple[*returns.__annotations__.values()] if _record_in(returns) else returns  # type: ignore[misc]
    flat.__signature__ = inspect.Signature(flat_parameters, return_annotation=flat_returns)  # type: ignore[attr-defined]
    return flat


def operator(*, fake: Callable[..., Any]) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Register a pure function as torch.ops.megatron_kl.<its name>, which torch.compile treats as opaque.

    The schema comes from its annotations. It and `fake`, which only makes empty results, take keywords alone.
    Eager calls go straight to the function, because the dispatcher would cost as much as a small kernel.
    """

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        parameters = dict(function.__annotations__)
        returns = parameters.pop("return")
        name = f"megatron_kl::{function.__name__}"
        op = torch.library.custom_op(name, _taking_values(function, parameters, returns), mutates_args=())
        op.register_fake(_taking_values(fake, parameters, returns))
        paths = [path for path, _ in _spelt_out(parameters)]
        returns_record = _record_in(returns) is not None

        @functools.wraps(function)
        def call(*args: P.args, **arguments: P.kwargs) -> R:
            if not torch.compiler.is_compiling():
                return function(*args, **arguments)
            result = op(*[_at(path, arguments) for path in paths])
            return returns(*result) if returns_record else result

        return call

    return decorate
