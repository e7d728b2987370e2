"""Load the function that --reward names."""

from collections.abc import Callable
from typing import Any

from megatron_kl._support import require, suggestion
from megatron_kl.app import user_code
from megatron_kl.app.model.builtin import count_up
from megatron_kl.app.train.rewards import maths, words

BUILT_IN: dict[str, Callable[..., float]] = {
    "exact": words.exact,
    "contains": words.contains,
    "f1": words.f1,
    "math": maths.math_verify,
    "count-up": count_up,
}


def load_function(spec: str, *, own_globals: bool) -> Callable[..., Any]:
    """A file is run anew at each call. With `own_globals`, so is a module."""
    if spec == "math":
        require("math_verify", "math")
    if spec in BUILT_IN:
        return BUILT_IN[spec]
    if not spec.rpartition(":")[0]:
        raise ValueError(
            f"unknown reward {spec!r}. Use {', '.join(BUILT_IN)} or module:function.{suggestion(spec, BUILT_IN)}"
        )
    return user_code.load_function(spec, kind="reward", own_globals=own_globals)
