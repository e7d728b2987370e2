"""This package is the binding to Megatron-Core.

What `KLRegularizer` needs imports Megatron only when it runs, so that the name can be imported before CPU mode is on.
"""

from typing import Any

from megatron_kl._support import require


def core(submodule: str = "") -> Any:
    """Return megatron.core, or one of its modules."""
    return require(f"megatron.core.{submodule}".rstrip("."), "megatron")
