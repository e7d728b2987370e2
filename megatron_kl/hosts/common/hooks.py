"""The base of what an adapter does inside its host's functions."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, Generic, TypeVar

from megatron_kl import flags
from megatron_kl._support import first_that_applies, warn_once
from megatron_kl.hosts.common import saving
from megatron_kl.settings import HostSettings

VARIABLE = "MEGATRON_KL"
_OF_THE_HEAD = ("kl_recompute_logits", "kl_fp32_logits", "kl_backend", "kl_vocab_size")
S = TypeVar("S", bound=saving.Saved)


def read_settings(
    source: str, pairs: Iterable[tuple[str, object]], defaults: Mapping[str, Any] | None = None
) -> HostSettings:
    """From keys and values that the user wrote in `source`, which an error names, over `defaults`."""
    items = [(source, key, str(value).strip()) for key, value in pairs]
    return HostSettings(**{**(defaults or {}), **flags.parse_values(HostSettings, items)})


def read_variable(text: str | None = None) -> dict[str, Any]:
    """The settings in `text`, by default MEGATRON_KL's: key=value pairs with commas between, or 0 or 1 for none."""
    if text is None:
        text = os.environ.get(VARIABLE, "")
    entries = [entry.partition("=") for entry in text.split(",") if entry.strip() not in ("", "0", "1")]
    return flags.parse_values(HostSettings, [(VARIABLE, key, value.strip()) for key, _, value in entries])


class Hooks(Generic[S]):
    """An adapter's subclass has a method for each function that it wraps.

    Attributes:
        state: What the host's checkpoints save. It is made late, when the host has its model.
        resumed_from: The folder that the host has resumed from, if it has.
    """

    host: str

    def __init__(self, settings: HostSettings) -> None:
        self.settings = settings
        self.state: S | None = None
        self.resumed_from: str | None = None

    def adopt(self, state: S) -> S:
        """Start saving `state`, after restoring it if the host has resumed."""
        if self.resumed_from is not None:
            saving.restore(state, self.resumed_from)
        self.state = state
        return state

    def can_fuse(self, obstacles: Mapping[str, object]) -> bool:
        """`obstacles` names the host's features that need its own head, and says which are on."""
        obstacle = first_that_applies(obstacles)
        if obstacle is None:
            return True
        # With kl_vocab_size in only some passes, a policy's ratio to itself wouldn't even be 1.
        for name in _OF_THE_HEAD:
            if getattr(self.settings, name) != getattr(HostSettings, name):
                raise ValueError(f"{name} needs megatron-kl's head, but {obstacle} needs {self.host}'s own")
        warn_once(f"megatron-kl's fused head can't honour {obstacle}, so {self.host}'s own head runs there.")
        return False
