"""A domain is a part of the data with its own coefficient and target, and perhaps its own reference."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from megatron_kl._support import suggestion
from megatron_kl.mcore.reference_state import ReferenceState
from megatron_kl.rl.controllers import KLController, make_controller
from megatron_kl.rl.schedules import make_schedule
from megatron_kl.settings import SCHEDULE_SETTINGS, KLSettings

NO_KL = -1  # in place of a domain's index
_OF_A_TARGET = ("kl_horizon", "kl_min_coef", "kl_max_coef")
_OF_THE_CONTROLLER = ("kl_coef", "kl_target", "kl_unit", *_OF_A_TARGET)


class DomainSettings(NamedTuple):
    """These are the job's settings, with those that the domain names in their place."""

    name: str
    settings: KLSettings
    own_reference: dict[str, Any]  # what it says of its reference. If that is nothing, it has the job's.


@dataclasses.dataclass(kw_only=True, eq=False)
class Domain:
    name: str
    controller: KLController
    reference: ReferenceState


def read_domains(domains: object, settings: KLSettings, *, sources: Collection[str]) -> list[DomainSettings]:
    """Check `{name: {setting: value}}`. `sources` are the names under which a domain may give a teacher."""
    if not isinstance(domains, Mapping) or not domains:
        raise ValueError(f"domains must be a dictionary of one or more names and their settings, got {domains!r:.200}")
    found = []
    for name, given in domains.items():
        if not isinstance(name, str) or not name:
            raise ValueError(f"a domain's name must be a string that isn't empty, got {name!r}")
        try:
            found.append(_read_domain(name, given, settings, sources=sources))
        except ValueError as error:
            raise ValueError(f"domain {name}: {error}") from None
    return found


def _read_domain(name: str, given: object, settings: KLSettings, *, sources: Collection[str]) -> DomainSettings:
    if not isinstance(given, Mapping):
        raise ValueError(f"its settings must be a dictionary, which may be empty, got {given!r:.200}")
    of_the_reference = (*SCHEDULE_SETTINGS, *sources)
    allowed = (*_OF_THE_CONTROLLER, *of_the_reference)
    for key in given:
        if key not in allowed:
            raise ValueError(f"it can't set {key}, only {', '.join(allowed)}.{suggestion(str(key), allowed)}")
    own_reference = {key: given[key] for key in of_the_reference if given.get(key) is not None}
    if len(own_reference) > 1:
        raise ValueError(f"the reference settings {' and '.join(own_reference)} conflict: choose one")

    changes = {key: given[key] for key in _OF_THE_CONTROLLER if key in given}
    if "kl_target" in given and given["kl_target"] is None:
        changes = dict.fromkeys(_OF_A_TARGET) | changes
    if own_reference:
        changes |= {key: own_reference.get(key) for key in SCHEDULE_SETTINGS}
    settings = dataclasses.replace(settings, **changes)
    make_schedule(settings)
    make_controller(settings, None)
    return DomainSettings(name=name, settings=settings, own_reference=own_reference)
