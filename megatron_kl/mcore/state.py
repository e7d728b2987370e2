"""Keep what lasts from one rollout batch to the next: the coefficients, the references and the step."""

import dataclasses
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_kl._support import check_format
from megatron_kl.distributed import groups
from megatron_kl.mcore import core
from megatron_kl.mcore.domains import NO_KL, Domain
from megatron_kl.mcore.model.chunks import Chunks
from megatron_kl.mcore.reference_state import ReferenceState
from megatron_kl.mcore.swap import ModelReference
from megatron_kl.rl.controllers import (
    FixedKLController,
    KLController,
    PIKLController,
    make_controller,
    make_meter,
    step_together,
)
from megatron_kl.rl.fraction import Share, draw_share
from megatron_kl.settings import KLSettings, Unit

_FORMAT_VERSION = 1


class KLState:
    """`KLRegularizer` and every host keep one of these, and save it in their checkpoints.

    Args:
        reference: The job's own, which a domain may share.
        domains: With any, each has its own coefficient, and `controller` only measures all of them together.
    """

    def __init__(
        self, chunks: Chunks, settings: KLSettings, *, reference: ReferenceState, domains: Sequence[Domain] = ()
    ) -> None:
        self.chunks = chunks
        self.settings = settings
        self.reference = reference
        self.domains = list(domains)
        self.controller = make_meter(settings, chunks.world) if domains else make_controller(settings, chunks.world)
        self.steps_done = 0
        # Megatron gives each pipeline stage another seed, and all ranks have to draw the same share.
        self._seed = 0 if settings.kl_fraction == 1 else groups.gather_objects(torch.initial_seed(), chunks.world)[0]

    @property
    def rolling(self) -> ModelReference | None:
        """These are the snapshots of the job's own reference, if it is swapped into the policy's tensors."""
        return self.reference.rolling

    def coefs(self) -> list[float]:
        """Return each domain's coefficient, or the only one."""
        return [domain.controller.value for domain in self.domains] or [self.controller.value]

    def meters(self) -> "KLState":
        """Return a state that measures as this one does, and neither steers nor keeps anything."""
        domains = [
            Domain(name=each.name, controller=self._meter(each.controller), reference=ReferenceState())
            for each in self.domains
        ]
        settings = KLSettings(kl_coef=0, kl_unit=self.settings.kl_unit, kl_rest=self.settings.kl_rest)
        return KLState(self.chunks, settings, reference=ReferenceState(), domains=domains)

    def _meter(self, like: KLController) -> KLController:
        return make_meter(dataclasses.replace(self.settings, kl_unit=cast(Unit, like.unit)), self.chunks.world)

    def reference_weights(self, *, advance: bool = False) -> AbstractContextManager[None]:
        """Swap the job's own reference in, as `ReferenceState.weights` does."""
        return self.reference.weights(advance=advance)

    def draw_share(self, count: int, *, minibatch: int, multiple: int = 1) -> Share:
        """Return which of an optimizer step's `count` units the reference scores in the open rollout batch."""
        fraction = self.settings.kl_fraction
        return draw_share(
            count, fraction, seed=self._seed, step=self.steps_done, minibatch=minibatch, multiple=multiple
        )

    def observe(
        self,
        kl: Tensor,
        mask: Tensor,
        *,
        seq_tokens: Tensor | None = None,
        log_ratio: Tensor | None = None,
        importance_ratio: Tensor | None = None,
        domain_ids: Tensor | None = None,
        domain_tokens: Tensor | None = None,
        split_over_cp: bool = False,
    ) -> None:
        """Show the controllers some tokens, as `KLController.observe` takes them.

        Of the ranks that hold the same ones, only one counts them. `importance_ratio` goes with `log_ratio`, so an
        exact KL takes neither. Where a sequence may have tokens of several domains, `seq_tokens` counts those that have
        any domain, and `domain_tokens` those of the token's own.
        """
        counts = self.chunks.counts_tokens if split_over_cp else self.chunks.counts_sequences
        if not counts:
            return
        ratios = {"log_ratio": log_ratio, "importance_ratio": importance_ratio}
        if domain_ids is not None:
            mask = mask.bool() & (domain_ids != NO_KL)
        self.controller.observe(kl, mask, seq_tokens=seq_tokens, **ratios)
        own_tokens = seq_tokens if domain_tokens is None else domain_tokens
        for index, domain in enumerate(self.domains):
            assert domain_ids is not None
            domain.controller.observe(kl, mask & (domain_ids == index), seq_tokens=own_tokens, **ratios)

    def finish(
        self, updated: bool = True, *, num_sequences: int | None = None, by_domain: Sequence[int] | None = None
    ) -> Mapping[str, float | None]:
        """End the rollout batch on every rank, and return its metrics. `updated` is False if no weight moved.

        With `kl_fraction`, a controller hasn't seen all of its sequences, which Ziegler's rule counts. The batch has
        `num_sequences`, and `by_domain` has each domain's.
        """
        controllers = self._controllers()
        coefs = [controller.value for controller in controllers]
        used = [self.reference, *(domain.reference for domain in self.domains)]
        references = [reference.scored(self.steps_done) for reference in used]
        # While a reference is the policy, a KL of 0 says nothing about the coefficient.
        updates = [updated and not reference.equals_policy for reference in references]
        sizes: list[int | None] = [None] * len(controllers)
        if self.settings.kl_fraction != 1:
            sizes = [num_sequences, *(by_domain or sizes[1:])]
        if self.domains:
            means = step_together(controllers, self.chunks.world, updates=updates, num_sequences=sizes)
        else:
            unseen = {} if sizes[0] is None else {"num_sequences": sizes[0]}
            means = [self.controller.step(update=updates[0], **unseen)]
        for reference in self._references().values():
            reference.finish(updated=updated)
        self.steps_done += 1

        metrics: dict[str, float | None] = {}
        for index, prefix in enumerate(["kl", *(f"kl/{domain.name}" for domain in self.domains)]):
            metrics[f"{prefix}/coef"] = coefs[index]
            metrics[f"{prefix}/mean"] = means[index]
            metrics[f"{prefix}/ref_step"] = references[index].step
            if isinstance(controllers[index], PIKLController):
                metrics[f"{prefix}/controller_input"] = controllers[index].last_input
        if self.domains:
            metrics["kl/coef"] = None
        return metrics

    def _controllers(self) -> list[KLController]:
        return [self.controller, *(domain.controller for domain in self.domains)]

    def _references(self) -> dict[str | None, ReferenceState]:
        """Return each reference once: the job's under None, and the others under their first domain by name."""
        found: dict[str | None, ReferenceState] = {None: self.reference}
        for domain in sorted(self.domains, key=lambda domain: domain.name):
            if domain.reference not in found.values():
                found[domain.name] = domain.reference
        return found

    def _snapshots_of(self) -> dict[str, list[str | None]]:
        """Return for each domain under which key of `_references` its snapshots are, if it has any."""
        with_snapshots = {key: each for key, each in self._references().items() if each.rolling is not None}
        return {
            domain.name: [key for key, reference in with_snapshots.items() if reference is domain.reference]
            for domain in self.domains
        }

    def discard(self) -> None:
        """Forget a rollout batch that hasn't reached the optimizer."""
        for controller in self._controllers():
            controller.clear()
        for reference in self._references().values():
            reference.discard()

    def sharded_state_dict(self, prefix: str = "kl.", metadata: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Return the entries for a Megatron distributed checkpoint."""
        prefix = prefix or "kl."  # without one, the snapshots' keys would be the policy's
        state = {
            "format_version": _FORMAT_VERSION,
            "step": self.steps_done,
            "controller": self.controller.state_dict(),
            "reference": self.reference.state_dict(),
        }
        if self.settings.kl_fraction != 1:
            state["seed"] = self._seed
        entries = {"snapshots": self.reference.sharded_snapshots(prefix, metadata)}
        if self.domains:
            state["domains"] = {
                domain.name: {"controller": domain.controller.state_dict(), "reference": domain.reference.state_dict()}
                for domain in self.domains
            }
            state["snapshots_of"] = self._snapshots_of()
            entries["domains"] = {
                name: reference.sharded_snapshots(f"{prefix}domains.{name}.", metadata)
                for name, reference in self._references().items()
                if name is not None
            }
        shared = core("dist_checkpointing.mapping").ShardedObject(
            key=f"{prefix}state", data=state, global_shape=(1,), global_offset=(0,), replica_id=dist.get_rank()
        )
        return {"state": shared, **entries}

    def load_state_dict(self, loaded: Mapping[str, Any]) -> None:
        """A fixed coefficient is a setting and not state, so it stays as it was set. Domains go by their names."""
        state = loaded["state"]
        check_format("KL state", state, _FORMAT_VERSION)
        saved_domains = state.get("domains", {})
        names = sorted(domain.name for domain in self.domains)
        if sorted(saved_domains) != names:
            raise ValueError(
                f"the KL state was saved with the domains {sorted(saved_domains)}, but now they are {names}: "
                "keep the saved ones"
            )
        for domain, owner in self._snapshots_of().items():
            if state["snapshots_of"][domain] != owner:
                raise ValueError(f"domain {domain} was saved with another reference: keep the saved settings")
        for name, reference in self._references().items():
            if name is None:
                reference.load_state_dict(state["reference"], loaded.get("snapshots", {}))
            else:
                reference.load_state_dict(saved_domains[name]["reference"], loaded.get("domains", {}).get(name, {}))
        saved = [state, *(saved_domains[domain.name] for domain in self.domains)]
        for controller, its_state in zip(self._controllers(), saved, strict=True):
            if not isinstance(controller, FixedKLController):
                controller.load_state_dict(its_state["controller"])
        self.steps_done = state["step"]
        self._seed = state.get("seed", self._seed)
