"""The training and evaluation modes of a model's modules.

A mode is always set through `train`, because a module may keep a cache of its weights in step there, as Mamba's does.
"""

import contextlib
from collections.abc import Iterator, Mapping

from torch.nn import Module

Modes = Mapping[Module, bool]  # whether each module is training, parents first


def set_modes(modes: Modes) -> None:
    for module, training in modes.items():
        if module.training != training:
            module.train(training)
            module.training = training  # its own `train` may have other ideas


@contextlib.contextmanager
def in_modes(modes: Modes) -> Iterator[None]:
    """Afterwards each module's mode is as it was."""
    before = {module: module.training for module in modes}
    try:
        set_modes(modes)
        yield
    finally:
        set_modes(before)


def refresh_caches(modes: Modes) -> None:
    """After the weights have changed, have each module in evaluation mode enter that mode anew."""
    for module, training in modes.items():
        if not training and type(module).train is not Module.train:
            module.train()
    set_modes(modes)
