"""Triton's interpreter patches its language again at every call of a device function, which is most of its time."""

from triton.runtime import interpreter


def patch_once_for_each_launch():
    """The patch depends only on the function's module, and lasts until the launch ends."""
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
