"""What every layer shares: optional imports, one-time warnings, temporary patches and checks of settings."""

import contextlib
import difflib
import functools
import importlib
import logging
import math
import sys
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from numbers import Integral, Real
from types import ModuleType
from typing import Any

_warned: set[str] = set()
# Within these, a temperature's inverse and the square of that are ordinary fp32 numbers.
LEAST_TEMPERATURE = 1e-18
MOST_TEMPERATURE = 1e18


class MissingExtraError(ImportError):
    """An optional dependency isn't installed."""


# What the user can mend: bad input, files and installation. Anything else is a bug, and keeps its traceback.
USER_ERRORS = (ValueError, OSError, MissingExtraError)


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, or raise an error that names the extra which brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"{error.name or module} is not installed. It comes with megatron-kl's '{extra}' extra: "
            f"run pip install '.[{extra}]' in the checkout."
        ) from error


def warn_once(message: str) -> None:
    """Warn the first time that this process meets `message`."""
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, stacklevel=3)


def announce(text: str, *, on_this_rank: bool | None = None) -> None:
    """Log once for the job, by default on its first rank, at a level that shows without any set-up of logging."""
    if on_this_rank is None:
        distributed = sys.modules.get("torch.distributed")
        on_this_rank = distributed is None or not distributed.is_initialized() or distributed.get_rank() == 0
    if on_this_rank:
        logging.getLogger("megatron_kl").warning("megatron-kl: %s", text)


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return a sentence for an error about a misspelt `word`, or an empty string."""
    nearest = difflib.get_close_matches(word, list(known), n=1, cutoff=0.5)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def first_that_applies(reasons: Mapping[str, object]) -> str | None:
    """Return the first key whose value is true."""
    return next((reason for reason, applies in reasons.items() if applies), None)


def check_number(name: str, value: object, *, allow_zero: bool = False) -> float:
    """Return `value` as a float, if it is finite and positive."""
    if isinstance(value, Real) and not isinstance(value, bool):
        number = float(value)
        if math.isfinite(number) and (number > 0 or (allow_zero and number == 0)):
            return number
    raise ValueError(f"{name} must be a finite number {'>=' if allow_zero else '>'} 0, got {value!r}")


def check_temperature(name: str, value: object) -> None:
    """Raise unless logits can be divided by `value` in fp32."""
    is_number = isinstance(value, int | float | Real) and not isinstance(value, bool)
    if not (is_number and LEAST_TEMPERATURE <= value <= MOST_TEMPERATURE):  # type: ignore[operator]
        raise ValueError(f"{name} must be a finite number > 0, from 1e-18 to 1e18, got {value!r}")


def check_integer(name: str, value: object, minimum: int = 1) -> int:
    """Return `value`, if it is a whole number of at least `minimum`."""
    if isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= minimum:
        return int(value)
    raise ValueError(f"{name} must be an integer >= {minimum}, got {value!r}")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Raise unless `value` is one of `choices`."""
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}; got {value!r}")


def check_format(what: str, state: Mapping[str, object], newest: int) -> None:
    """Raise unless `state` was saved in a format that this release reads."""
    version = state.get("format_version")
    if not isinstance(version, int):
        raise ValueError(f"this is no saved {what}: it has no format_version")
    if version > newest:
        raise ValueError(f"the {what} has format version {version}, but this release reads up to {newest}: upgrade")


def in_place_of(original: Callable[..., Any], replacement: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that calls `replacement(original, ...)`. It has the original's signature, for hosts."""
    return functools.update_wrapper(functools.partial(replacement, original), original)


@contextlib.contextmanager
def patched(target: object, **attributes: object) -> Iterator[None]:
    """Set attributes of an instance, class or module for the block, then leave it exactly as it was."""
    before = {name: value for name, value in vars(target).items() if name in attributes}
    for name, value in attributes.items():
        setattr(target, name, value)
    try:
        yield
    finally:
        for name in attributes:
            if name in before:
                setattr(target, name, before[name])
            else:
                delattr(target, name)
