"""Read the file of `kl_domains`, which gives each domain its settings and the sources of its samples."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from megatron_kl import flags
from megatron_kl._support import require, suggestion
from megatron_kl.mcore.domains import NO_KL
from megatron_kl.settings import Unit, option

_WITHOUT_KL = "no_kl"


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Entry:
    """A domain may have these keys."""

    sources: list[str] | None = option(None, "the sources of its samples; by default its name")
    ref_checkpoint: str | None = option(None, "its teacher")
    kl_coef: float = option(0.0, "its coefficient")
    kl_target: float | None = option(None, "its target")
    kl_horizon: float | None = option(None, "its horizon")
    kl_unit: Unit = option("token", "its unit")
    kl_min_coef: float | None = option(None, "its coefficient's floor")
    kl_max_coef: float | None = option(None, "its coefficient's ceiling")


class DomainFile(NamedTuple):
    """A job without `kl_domains` has an empty one.

    Attributes:
        settings: By name, the settings that each domain gives.
        teachers: By name, each domain's `ref_checkpoint`, or None for the job's reference.
        by_source: Each source's place among the domains, or NO_KL.
    """

    path: str | None
    settings: dict[str, dict[str, Any]]
    teachers: dict[str, str | None]
    by_source: dict[str, int]

    @property
    def has_teachers(self) -> bool:
        return any(self.teachers.values())

    @property
    def has_only_teachers(self) -> bool:
        """Say whether nothing uses the job's reference."""
        return self.has_teachers and all(self.teachers.values())

    def described(self) -> dict[str, Any]:
        """Return each domain's settings and sources, as a resume compares them."""
        return {
            f"domain {name}": {**given, "sources": sorted(key for key, at in self.by_source.items() if at == index)}
            for index, (name, given) in enumerate(self.settings.items())
        }

    def domain_ids(self, sources: Sequence[object], *, column: str) -> list[int]:
        """Return each sample's domain. `column` is the host's name for its source."""
        if self.path is None:
            return [0] * len(sources)
        for source in sources:
            if source is None:
                raise ValueError(f"kl_domains needs each sample's {column}, and this batch lacks it")
            if str(source) not in self.by_source:
                raise ValueError(
                    f"a sample's {column} is {str(source)!r}, which {self.path} doesn't name: add it to a domain's "
                    f"sources, or to {_WITHOUT_KL}.{suggestion(str(source), self.by_source)}"
                )
        return [self.by_source[str(source)] for source in sources]


def read_domain_file(path: str | None) -> DomainFile:
    found = DomainFile(path=path, settings={}, teachers={}, by_source={})
    if path is None:
        return found
    for name, entry in _pairs(_compose(path), where=f"kl_domains: {path}"):
        where = f"{path}, {name}"
        if name == _WITHOUT_KL:
            sources = flags.parse_values(_Entry, [(where, "sources", _text(entry, where=where))])["sources"] or []
            index = NO_KL
        else:
            items = [(where, key, _text(value, where=where)) for key, value in _pairs(entry, where=where)]
            given = flags.parse_values(_Entry, items)
            for key in ("sources", "ref_checkpoint"):
                if key in given and not given[key]:  # as an unset variable leaves it, in a templated file
                    raise ValueError(f"{where}: {key} is empty. Give it a value, or leave it out.")
            sources = given.pop("sources", [name])
            teacher = given.pop("ref_checkpoint", None)
            index = len(found.settings)
            found.settings[name] = given
            found.teachers[name] = teacher
        for source in sources:
            if found.by_source.setdefault(source, index) != index:
                raise ValueError(f"{where}: the source {source!r} is named twice, and a sample has only one domain")
    if not found.settings:
        raise ValueError(f"kl_domains: {path} has no domain")
    return found


def _compose(path: str) -> Any:
    """Return YAML's nodes. Their values are read as flags are, so 1e-5 is a number and a source named "no" is text."""
    yaml = require("yaml", "train")
    try:
        return yaml.compose(Path(path).expanduser().read_bytes(), yaml.SafeLoader)
    except (OSError, yaml.YAMLError) as error:
        raise ValueError(f"kl_domains: {path} can't be read: {error}") from None


def _pairs(node: Any, *, where: str) -> list[tuple[str, Any]]:
    if node is None or node.tag.endswith(":null"):
        return []
    if node.id != "mapping" or any(key.id != "scalar" for key, _ in node.value):
        raise ValueError(f"{where} must hold lines of the form key: value")
    pairs: Mapping[str, Any] = {key.value: value for key, value in node.value}
    if len(pairs) < len(node.value):
        raise ValueError(f"{where} has a key twice")
    return list(pairs.items())


def _text(node: Any, *, where: str) -> str | list[str] | None:
    if node.id == "scalar":
        return None if node.tag.endswith(":null") else node.value
    if node.id == "sequence" and all(item.id == "scalar" for item in node.value):
        return [item.value for item in node.value]
    raise ValueError(f"{where}, line {node.start_mark.line + 1}: expected a value, or a list of values")
