"""A job holds the hooks of one of ms-swift's trainers."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from megatron_kl.distributed import groups
from megatron_kl.hosts.common import saving, supervised
from megatron_kl.hosts.common.patch_points import Original, PatchPoint
from megatron_kl.mcore.head.deferred import DeferredHead
from megatron_kl.mcore.model.chunks import Chunks
from megatron_kl.settings import HostSettings

HOST = "ms-swift"
TRAINERS = "swift.megatron.trainers"
CanFuse = Callable[[Mapping[str, object]], bool]


class Job:
    """A subclass is made from the trainer, the settings, and the hooks' `can_fuse`.

    Attributes:
        state: The checkpoints hold this.
    """

    state: saving.Saved | None = None

    @staticmethod
    def check(args: Any, settings: HostSettings) -> None:
        """Refuse the settings that can't act, before any data or model is loaded."""

    @classmethod
    def point(cls, module: str, name: str, hook: Callable[..., Any], *parameters: str) -> PatchPoint:
        """Return a patch point whose `hook`, a method of this class, runs only in a job of this class."""

        @functools.wraps(hook)
        def routed(hooks: Any, original: Original, *args: Any, **kwargs: Any) -> Any:
            return hook(hooks.job, original, *args, **kwargs) if isinstance(hooks.job, cls) else original()

        return PatchPoint(f"{TRAINERS}.{module}", name, routed, parameters)


def deferred_heads(trainer: Any, settings: HostSettings) -> dict[Any, DeferredHead]:
    """Return a head for the policy, and for the reference and the teacher where they are models of their own."""
    heads = {}
    with trainer.load_teacher_model_context():
        for model in filter(None, (trainer.wrapped_models, trainer.ref_models, trainer.teacher_models)):
            chunks = Chunks(model)
            with groups.failing_together(chunks.world):
                heads[chunks.policies[0]] = DeferredHead(chunks, settings, vocab_size=settings.kl_vocab_size)
    return heads


def with_metrics(result: Any, metrics: Mapping[str, float]) -> Any:
    """Add to what `train_step` returns. It has a row for each micro-batch, and averages each key over its rows."""
    rows, *rest = result
    return [*rows, {name: supervised.on_device(value) for name, value in metrics.items()}], *rest
