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


def save(ctx: Any, **records: tuple[Any, ...]) -> None:
    """Keep `records` for `restore`. Their tensors go through autograd, so its hooks and version checks apply."""
    values = [value for record in records.values() for value in record]
    ctx.save_for_backward(*[value if isinstance(value, Tensor) else None for value in values])
    ctx.record_options = [None if isinstance(value, Tensor) else value for value in values]
    ctx.record_sizes = {name: len(record) for name, record in records.items()}


def restore(ctx: Any, **kinds: Any) -> tuple[Any, ...]:
    """Return, in backward, the records that were saved under these names, as these types."""
    pairs = zip(ctx.saved_tensors, ctx.record_options, strict=True)
    values = [option if tensor is None else tensor for tensor, option in pairs]
    by_name = {}
    for name, size in ctx.record_sizes.items():
        by_name[name] = values[:size]
        values = values[size:]
    return tuple(kind(*by_name[name]) for name, kind in kinds.items())


def _is_record(annotation: Any) -> bool:
    return hasattr(annotation, "_fields")


def _schema_fields(record: Any) -> dict[str, Any]:
    """A field that holds another record stays out of an operator, which sees its default."""
    fields = record.__annotations__
    return {name: kind for name, kind in fields.items() if not any(map(_is_record, get_args(kind)))}


def _spelt_out(parameters: dict[str, Any]) -> Iterator[inspect.Parameter]:
    """A record `request` becomes request_labels, request_mask and so on."""
    for name, annotation in parameters.items():
        members = {name: annotation}
        if _is_record(annotation):
            members = {f"{name}_{field}": kind for field, kind in _schema_fields(annotation).items()}
        for member, kind in members.items():
            yield inspect.Parameter(member, inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=kind)


def _taking_values(function: Callable[..., Any], parameters: dict[str, Any], returns: Any) -> Callable[..., Any]:
    """Return `function` under the flat signature from which torch infers a schema."""
    fields = {name: tuple(_schema_fields(kind)) for name, kind in parameters.items() if _is_record(kind)}

    def flat(*values: Any) -> Any:
        remaining = iter(values)
        arguments = {}
        for name, kind in parameters.items():
            if name in fields:
                arguments[name] = kind(**{field: next(remaining) for field in fields[name]})
            else:
                arguments[name] = next(remaining)
        result = function(**arguments)
        return tuple(result) if _is_record(returns) else result

    flat_returns = tuple[*returns.__annotations__.values()] if _is_record(returns) else returns  # type: ignore[misc]
    signature = inspect.Signature(list(_spelt_out(parameters)), return_annotation=flat_returns)
    flat.__signature__ = signature  # type: ignore[attr-defined]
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
        fields = {name: tuple(_schema_fields(kind)) if _is_record(kind) else () for name, kind in parameters.items()}
        returns_record = _is_record(returns)

        @functools.wraps(function)
        def call(*args: P.args, **arguments: P.kwargs) -> R:
            if not torch.compiler.is_compiling():
                return function(*args, **arguments)
            values: list[Any] = []
            for name, its_fields in fields.items():
                argument: Any = arguments[name]
                values.extend([getattr(argument, field) for field in its_fields] if its_fields else [argument])
            result = op(*values)
            return returns(*result) if returns_record else result

        return call

    return decorate
