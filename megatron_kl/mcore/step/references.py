"""A regularizer has one reference, or one for each of its domains. This runs them in turn."""

import dataclasses
import functools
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
from megatron_kl.settings import SCHEDULE_SETTINGS, RegularizerSettings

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
        # By what they say of it, so that those who name the same one share it.
        own_identity = _identity(_named_by(source, settings))
        identities = [_identity(each.own_reference) if each.own_reference else own_identity for each in domains]
        wanted = {key: each for key, each in zip(identities, domains, strict=True) if key != own_identity}
        is_shared = not domains or own_identity in identities
        _check_settings_act(source, settings, list(wanted.values()), is_shared=is_shared)

        make = functools.partial(Reference, policy=policy, head=head, vocab_size=vocab_size)
        is_used = self.is_kept and (is_shared or settings.kl_log_initial)
        self.own = make(source, _for_source(settings, source) if wanted else settings, is_kept=is_used)
        made = {own_identity: self.own}
        for key, domain in wanted.items():
            its_source = _source_of(domain)
            its_settings = dataclasses.replace(cast(RegularizerSettings, domain.settings), kl_log_initial=False)
            made[key] = make(its_source, _for_source(its_settings, its_source), is_kept=True, others=[*made.values()])

        self.domains = [
            Domain(name=each.name, controller=make_controller(each.settings, policy.world), reference=made[key].state)
            for key, each in zip(identities, domains, strict=True)
        ]
        # Without domains, every token counts as one of domain 0.
        self._domains_of = {
            reference: [index for index, other in enumerate(identities or [own_identity]) if other == key]
            for key, reference in made.items()
            if reference.is_kept
        }

    def assign(self, surveyed: Survey) -> dict[Reference, Assignment] | None:
        """Return what each has to read, or None where the only one reads what the policy does. It is a collective."""
        if self.precomputed or not (self.domains or surveyed.has_own_view):
            return None
        readers = [reference.reader(self._domains_of[reference], surveyed=surveyed) for reference in self._domains_of]
        # Without domains, the survey hasn't watched the forward step, and there is next to nothing to skip.
        in_lockstep = surveyed.ranks_talk or not self.domains
        assignments = assign(surveyed.minibatches, readers, self._policy, in_lockstep=in_lockstep)
        return dict(zip(self._domains_of, assignments, strict=True))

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
        for reference in self._domains_of:
            reference.check_noise_is_shared(minibatch, domains=self._domains_of[reference])


def _check_settings_act(
    source: ReferenceSource, settings: RegularizerSettings, others: list[DomainSettings], *, is_shared: bool
) -> None:
    """`others` are domains with another reference than the regularizer's. `is_shared` says whether any has that."""
    if not others:
        return
    if source.precomputed:
        raise ValueError(
            f"domain {others[0].name} names a reference, but with ref_precomputed the data brings each token's"
        )
    if not is_shared and (named := _named_by(source, settings)):
        raise ValueError(f"{next(iter(named))} has no effect, because every domain has its own reference")
    own_swaps = source.swaps and (is_shared or settings.kl_log_initial)
    if settings.kl_snapshot_dir and not (own_swaps or any(_source_of(domain).swaps for domain in others)):
        raise ValueError("kl_snapshot_dir needs snapshots, and no domain's reference keeps any")


def _for_source(settings: RegularizerSettings, source: ReferenceSource) -> RegularizerSettings:
    """Of several references, only some may have snapshots."""
    return settings if source.swaps else dataclasses.replace(settings, kl_snapshot_dir=None)


def _named_by(source: ReferenceSource, settings: RegularizerSettings) -> dict[str, Any]:
    """Return what the regularizer says of its reference, as a domain would say it."""
    given = {name: getattr(settings, name) for name in SCHEDULE_SETTINGS}
    given |= {"ref_checkpoint": source.checkpoint, "ref_model": source.model, "ref_context": source.context}
    return {name: value for name, value in given.items() if value is not None}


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
            return tuple(map(id, model if isinstance(model, Sequence) else [model]))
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
