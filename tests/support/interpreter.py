"""Spare Triton's interpreter the work that takes most of its time and changes no result."""

import dataclasses
import functools

from triton.runtime import interpreter


def speed_up():
    _patch_once_for_each_launch()
    _cache_numpy_dtypes()
    builder = interpreter.interpreter_builder
    # It repeats each integer operation in 64 bits, for an assertion that it then drops unless it is debugging.
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)


def _patch_once_for_each_launch():
    """It patches its language at every call of a device function, though the patch lasts until the launch ends."""
    patch = interpreter._patch_lang
    launch = interpreter.GridExecutor.__call__
    patched = {}

    def patch_once(function):
        if function.__module__ not in patched:
            patched[function.__module__] = patch(function)
        return patched[function.__module__]

    def launch_afresh(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang = patch_once
    interpreter.GridExecutor.__call__ = launch_afresh


def _cache_numpy_dtypes():
    """It builds its table of dtypes at every look-up."""
    look_up = interpreter._get_np_dtype
    cached = functools.cache(look_up)
    interpreter._get_np_dtype = lambda kind: look_up(kind) if kind.scalar.is_ptr() else cached(kind.scalar)
