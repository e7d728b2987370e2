"""Where a reference comes from."""

import dataclasses
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

from megatron_kl.mcore.model.chunks import Model
from megatron_kl.rl.schedules import make_schedule
from megatron_kl.settings import RegularizerSettings

Context = Callable[[], AbstractContextManager[object]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReferenceSource:
    """These are `KLRegularizer`'s `ref_*` arguments. With none, the reference is the policy's own earlier weights."""

    checkpoint: str | Path | None
    model: Model | None
    context: Context | None
    precomputed: bool

    def chosen(self) -> list[str]:
        """Return the names of the arguments that were given."""
        arguments = {
            "ref_checkpoint": self.checkpoint is not None,
            "ref_model": self.model is not None,
            "ref_context": self.context is not None,
            "ref_precomputed": self.precomputed,
        }
        return [name for name, is_given in arguments.items() if is_given]

    @property
    def swaps(self) -> bool:
        """Say whether the reference's weights are swapped into the policy's tensors."""
        return not self.chosen() or self.checkpoint is not None

    def check(self, settings: RegularizerSettings) -> None:
        chosen = [*make_schedule(settings).chosen(), *self.chosen()]
        if len(chosen) > 1:
            raise ValueError(f"the reference settings {' and '.join(chosen)} conflict: choose one")
        if settings.kl_fraction != 1 and self.precomputed:
            raise ValueError(
                "kl_fraction saves the reference's pass, and a reference that comes with the data has none"
            )
        if not self.swaps and (settings.kl_log_initial or settings.kl_snapshot_dir):
            raise ValueError(f"kl_log_initial and kl_snapshot_dir need snapshots, and {chosen[0]} keeps none")
        if settings.kl_rest != RegularizerSettings.kl_rest and not self.precomputed:
            raise ValueError(
                "kl_rest only applies to a top-k reference that comes with the data, and this reference has weights"
            )
