"""A regularizer has one reference, or one for each of its domains. This runs them in turn."""

import dataclasses
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any, cast

import torch

from megatron_kl.mcore.domains import Domain, DomainSettings
from megatron_kl.mcore.head.head import Head
from megatron_kl.mcore.head.operands import Operands
from megatron_kl.mcore.head.pairing import Part
from megatron_kl.mcore.model.chunks import Chunks
from megatron_kl.mcore.step.assignment import Assignment, assign
from megatron_kl.mcore.step.microbatch import MicroBatch, MiniBatch
from megatron_kl.mcore.step.reference import Reference
from megatron_kl.mcore.step.reference_source import ReferenceSource
from megatron_kl.mcore.step.survey import Survey
from megatron_kl.rl.controllers import make_controller
from megatron_kl.settings import RegularizerSettings

DOMAIN_SOURCES = ("ref_checkpoint", "ref_model", "ref_context")


class References:
    """Domains that name the same reference share it, and one that no domain has is never loaded.

    Args:
        source: The regularizer's own.
        heads_bytes: The device memory in which several references keep their heads for a dense divergence.

    Attributes:
        own: The regularizer's own reference.
        is_kept: Whether the settings use a KL at all. Domains always do.
    """

    def __init__(
        self,
        source: ReferenceSource,
        settings: RegularizerSettings,
        domains: Sequence[DomainSettings],
        *,
        policy: Chunks,
        head: Head | None,
        vocab_size: int | None,
        heads_bytes: float,
    ) -> None:
        self.precomputed = source.precomputed
        self.is_kept = settings.uses_kl or bool(domains)
        self._policy = policy
        self._heads_bytes = heads_bytes
        sources = {domain.name: _source_of(domain) for domain in domains if domain.own_reference}
        if sources and source.precomputed:
            raise ValueError(
                f"domain {next(iter(sources))} names a reference, but with ref_precomputed the data brings each token's"
            )
        if settings.kl_snapshot_dir and any(each.swaps for each in sources.values()) and not source.swaps:
            settings = dataclasses.replace(settings, kl_snapshot_dir=None)  # it is for the domains' snapshots
        is_used = self.is_kept and (len(sources) < len(domains) or not domains or settings.kl_log_initial)
        context: dict[str, Any] = {"policy": policy, "head": head, "vocab_size": vocab_size}
        self.own = Reference(source, settings, is_kept=is_used, **context)

        by_identity = {_identity({}): self.own}
        self.domains: list[Domain] = []
        self._domains_of: dict[Reference, list[int]] = {self.own: [] if domains else [0]}
        for index, (name, its_settings, own_reference) in enumerate(domains):
            identity = _identity(own_reference)
            if identity not in by_identity:
                folder = its_settings.kl_snapshot_dir if sources[name].swaps else None
                alone = dataclasses.replace(its_settings, kl_snapshot_dir=folder, kl_log_initial=False)  # type: ignore[call-arg]
                alone = cast(RegularizerSettings, alone)
                others = list(by_identity.values())
                by_identity[identity] = Reference(sources[name], alone, is_kept=True, others=others, **context)
            reference = by_identity[identity]
            self._domains_of.setdefault(reference, []).append(index)
            controller = make_controller(its_settings, policy.world)
            self.domains.append(Domain(name=name, controller=controller, reference=reference.state))
        self._running = [reference for reference in self._domains_of if reference.is_kept]

    def assign(self, surveyed: Survey) -> dict[Reference, Assignment] | None:
        """Return what each has to read, or None where the only one reads what the policy does. It is a collective."""
        if self.precomputed or not (self.domains or surveyed.has_own_view):
            return None
        readers = [reference.reader(self._domains_of[reference], surveyed=surveyed) for reference in self._running]
        return dict(zip(self._running, assign(surveyed.minibatches, readers, self._policy), strict=True))

    def score(
        self, surveyed: Survey, assignments: dict[Reference, Assignment] | None, *, dense: bool, held_out: bool
    ) -> None:
        """Give each micro-batch in its minibatch's share the references' results, as `Reference.score` does."""
        if self.precomputed:
            return
        if assignments is None:
            self.own.score(surveyed.minibatches, dense=dense, held_out=held_out)
            return
        microbatches = [micro for minibatch in surveyed.minibatches for micro in minibatch.in_share()]
        for micro in microbatches:
            micro.parts = [] if dense else None
            micro.ref_logprobs = None
            if self.own.gives_logprobs(dense=dense):
                micro.ref_logprobs = torch.zeros_like(micro.labels, dtype=torch.float32)
        room = self._heads_bytes
        for reference, assignment in assignments.items():
            parts = reference.score_assigned(surveyed, assignment, dense=dense, held_out=held_out)
            size = sum(weight.nbytes for weight in _heads(parts).values())
            if size > room and len(assignments) > 1:
                parts = _with_heads_on_host(parts)
            else:
                room -= size
            for micro, part in parts.items():
                assert micro.parts is not None
                micro.parts.append(part)

    def check_noise_is_shared(self, minibatch: MiniBatch) -> None:
        """Call this after the first training pass, which is before any update."""
        for reference in self._running:
            reference.check_noise_is_shared(minibatch, domains=self._domains_of[reference])


def _source_of(domain: DomainSettings) -> ReferenceSource:
    given = domain.own_reference
    return ReferenceSource(
        checkpoint=given.get("ref_checkpoint"),
        model=given.get("ref_model"),
        context=given.get("ref_context"),
        precomputed=False,
    )


def _identity(own_reference: dict[str, Any]) -> Hashable:
    """Return what is equal where two domains name the same reference."""
    match own_reference:
        case {"ref_checkpoint": folder}:
            return Path(folder).expanduser()
        case {"ref_model": model}:
            return tuple(Chunks(model).models)
        case {"ref_context": context}:
            return context
    return tuple(own_reference.items())


def _heads(parts: dict[MicroBatch, Part]) -> dict[int, torch.Tensor]:
    return {id(rows.weight): rows.weight for _, rows in parts.values() if isinstance(rows, Operands)}


def _with_heads_on_host(parts: dict[MicroBatch, Part]) -> dict[MicroBatch, Part]:
    on_host = {key: weight.to("cpu", non_blocking=True) for key, weight in _heads(parts).items()}
    moved = dict(parts)
    for micro, (pairing, rows) in parts.items():
        if isinstance(rows, Operands):
            moved[micro] = Part(pairing, dataclasses.replace(rows, weight=on_host[id(rows.weight)]))
    return moved
