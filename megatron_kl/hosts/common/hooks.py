"""An adapter's hooks are the methods that run in place of its host's functions."""

from collections.abc import Mapping
from typing import Generic, TypeVar

from megatron_kl._support import first_that_applies, warn_once
from megatron_kl.hosts.common import saving
from megatron_kl.ops.divergences import is_dense
from megatron_kl.settings import HostSettings

_HEAD_SETTINGS = ("kl_recompute_logits", "kl_fp32_logits", "kl_backend", "kl_vocab_size", "kl_plain_loss")
S = TypeVar("S", bound=saving.Saved)


class Hooks(Generic[S]):
    """An adapter's subclass has a method for each function that it wraps.

    Attributes:
        state: The host's checkpoints save this. It is made late, when the host has its model.
        resumed_from: The host has resumed from this folder, if from any.
    """

    host: str

    def __init__(self, settings: HostSettings) -> None:
        self.settings = settings
        self.state: S | None = None
        self.resumed_from: str | None = None

    def register_state(self, state: S) -> S:
        """Start saving `state`, after restoring it if the host has resumed."""
        if self.resumed_from is not None:
            saving.restore(state, self.resumed_from)
        self.state = state
        return state

    def can_fuse(self, unsupported: Mapping[str, object]) -> bool:
        """Return whether our head can run. `unsupported` says which of the features that need the host's are on."""
        feature = first_that_applies(unsupported)
        if feature is None:
            return True
        # With kl_vocab_size in only some passes, a policy's ratio to itself wouldn't even be 1.
        for name in _HEAD_SETTINGS:
            if getattr(self.settings, name) != getattr(HostSettings, name):
                raise ValueError(f"{name} needs megatron-kl's head, but {feature} needs {self.host}'s own")
        if is_dense(estimator := self.settings.kl_estimator or None):
            raise ValueError(
                f"kl_estimator {estimator} needs megatron-kl's head for the hidden states, but {feature} needs "
                f"{self.host}'s own. Use a sampled estimator, such as k3+."
            )
        warn_once(f"megatron-kl's fused head can't honour {feature}, so {self.host}'s own head runs there.")
        return False
