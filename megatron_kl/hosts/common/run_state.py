"""The state and the KL term of an RL host, which keeps its own loss."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch.distributed as dist
from torch import Tensor

from megatron_kl._support import announce, first_that_applies, warn_once
from megatron_kl.distributed import groups
from megatron_kl.hosts.common.first_step import FirstStep
from megatron_kl.mcore.head.deferred import DeferredHead
from megatron_kl.mcore.head.teacher import Teacher
from megatron_kl.mcore.model.chunks import Chunks, Model
from megatron_kl.mcore.state import KLState
from megatron_kl.mcore.swap import ModelReference
from megatron_kl.ops.divergences import has_beta, is_dense
from megatron_kl.ops.request import Request, Scores
from megatron_kl.rl.controllers import AdaptiveKLController, KLController, make_controller
from megatron_kl.rl.kl_term import KLTerm
from megatron_kl.rl.schedules import make_schedule
from megatron_kl.settings import SCHEDULE_SETTINGS, HostSettings


def check_divergence_settings(settings: HostSettings, host: str) -> None:
    if settings.kl_rest != HostSettings.kl_rest:
        raise ValueError(f"kl_rest applies to a top-k reference, and {host} hands megatron-kl's KL term none")
    if settings.kl_jsd_beta != HostSettings.kl_jsd_beta and not has_beta(settings.kl_estimator or None):
        raise ValueError("kl_jsd_beta only applies with kl_estimator jsd")


def check_for_rl_host(settings: HostSettings, host: str, *, allow_dense: bool = False) -> None:
    make_schedule(settings)
    check_divergence_settings(settings, host)
    dense = is_dense(settings.kl_estimator or None)
    if settings.kl_ref_checkpoint is not None:
        raise ValueError(f"{host} loads a fixed reference itself: use its own option, not kl_ref_checkpoint")
    if dense and not allow_dense:
        raise ValueError(
            f"{host} passes only logprobs between its passes, so it can't have kl_estimator {settings.kl_estimator}"
        )
    if settings.kl_snapshot_dir is not None and not reference_settings(settings):
        raise ValueError(f"kl_snapshot_dir needs a rolling reference: {host} keeps a fixed one itself")
    if settings.kl_off_policy_ratio is not None and (dense or not settings.kl_estimator):
        raise ValueError("kl_off_policy_ratio weights a sampled estimator of ours: set kl_estimator to one")


_OF_THE_TERM = ("kl_coef", "kl_target", "kl_unit", "kl_estimator", "kl_off_policy_ratio")


def term_settings(settings: HostSettings) -> list[str]:
    """The settings that were given, and that act only where the host has a KL term."""
    given = [name for name in _OF_THE_TERM if getattr(settings, name) != getattr(HostSettings, name)]
    return [name for name in given if name != "kl_coef" or settings.kl_coef]  # a coefficient of 0 asks for nothing


def reference_settings(settings: HostSettings) -> list[str]:
    """The settings that were given, and that act only where the host runs a reference's pass."""
    return [name for name in SCHEDULE_SETTINGS if getattr(settings, name) is not None]


def kl_settings(settings: HostSettings) -> list[str]:
    """The settings that were given, and that ask for a KL. With none, the job's numbers are the host's."""
    return [*term_settings(settings), *reference_settings(settings)]


def check_coefficient(settings: HostSettings, *, host_coef: float, host_option: str) -> None:
    """What `RunState` would find out about the controller later. `host_option` is where `host_coef` comes from."""
    coef = host_coef if settings.kl_coef is None else settings.kl_coef
    if settings.kl_target is not None and coef == 0:
        raise ValueError(
            f"kl_target adapts the coefficient by factors, so it can't start from {host_option} 0: "
            "give megatron-kl a kl_coef above 0"
        )
    if settings.kl_coef is None and coef == 0 and (given := kl_settings(settings)):
        raise ValueError(
            f"{given[0]} can't act, because {host_option} is 0: give megatron-kl a kl_coef, or kl_coef 0 to only log"
        )
    make_controller(dataclasses.replace(settings, kl_coef=coef), group=None)


def check_sampling(settings: HostSettings, faults: Mapping[str, object]) -> None:
    """`faults` names what keeps the sampled tokens from showing the policy's KL, and says which of them apply."""
    fault = first_that_applies(faults)
    if fault is None or is_dense(settings.kl_estimator or None):
        return
    if settings.kl_target is not None:
        raise ValueError(
            f"kl_target needs the policy's true KL, which sampled tokens can't show with {fault}. "
            "Change that, or use a fixed coefficient."
        )
    if settings.kl_estimator:
        warn_once(f"With {fault}, kl_estimator {settings.kl_estimator} averages over the sampler's tokens only.")


def check_weights_can_be_swapped(chunks: Chunks) -> None:
    """A host can't be handed a reference model, as the swap's own error advises."""
    for option in ("fp8_param_gather", "use_megatron_fsdp", "use_custom_fsdp"):
        if chunks.ddp_option(option):
            raise ValueError(
                f"megatron-kl swaps its reference into the policy's weights, which {option} doesn't allow: "
                f"switch {option} off. FP8 GEMMs and the distributed optimizer work without it."
            )


def host_term(settings: HostSettings, *, placement: str) -> KLTerm | None:
    """None leaves the host its own formula."""
    if not settings.kl_estimator:
        return None
    return KLTerm.choose(
        placement=placement,
        estimator=settings.kl_estimator,
        off_policy_ratio=settings.kl_off_policy_ratio is not False,
        jsd_beta=settings.kl_jsd_beta,
    )


class Measured(NamedTuple):
    """Some tokens' KL, as a controller observes it. A dense divergence has no ratios."""

    kl: Tensor
    log_ratio: Tensor | None = None
    importance_ratio: Tensor | None = None


def measure_samples(
    controller: KLController, kl: Tensor, *, logprobs: Tensor, ref_logprobs: Tensor, sampler_logprobs: Tensor | None
) -> Measured:
    """`kl` is an estimator's value at the policy's `logprobs`, for tokens that the sampler drew."""
    log_ratio = logprobs.float() - ref_logprobs
    if sampler_logprobs is None:
        return Measured(kl, log_ratio)
    importance_ratio = (logprobs.float() - sampler_logprobs).exp()
    if isinstance(controller, AdaptiveKLController):  # Ziegler's rule answers the plain mean
        return Measured(kl * importance_ratio, log_ratio)
    return Measured(kl, log_ratio, importance_ratio)


class RunState(KLState):
    """Without a schedule, the host's own reference stays in use.

    Args:
        host_coef: The default of `kl_coef`.
        checks_loss: Whether the user's settings ask for a KL in the loss, which `first_step` then looks for.
    """

    def __init__(self, model: Model, settings: HostSettings, *, host_coef: float, checks_loss: bool = False) -> None:
        chunks = Chunks(model)
        if settings.kl_coef is None:
            settings = dataclasses.replace(settings, kl_coef=host_coef)
        schedule = make_schedule(settings).chosen()
        rolling = None
        if schedule:
            check_weights_can_be_swapped(chunks)
            rolling = ModelReference(chunks, settings)
        super().__init__(chunks, settings, rolling=rolling, external=rolling is None)
        self.first_step = FirstStep(chunks, pending=checks_loss and self.controller.value > 0)
        self.deferred: DeferredHead | None = None
        self._vocab_size = settings.kl_vocab_size
        self._teacher = Teacher(borrowed=True)
        reference = f"the reference rolls by {schedule}" if schedule else "the host's reference"
        announce(f"active, with {type(self.controller).__name__} from {self.controller.value:g}, and {reference}.")

    def take_over_head(self) -> DeferredHead:
        """The first call tries the head out, on every rank. A job that keeps the host's own head makes none."""
        if self.deferred is None:
            with groups.failing_together(self.chunks.world):
                self.deferred = DeferredHead(self.chunks, self.settings, vocab_size=self._vocab_size)
        return self.deferred

    @contextlib.contextmanager
    def reference_pass(self, *, advance: bool = True) -> Iterator[None]:
        """Around the host's pass on the reference. A rolling one needs the model to hold the policy beforehand.

        `advance` is for a host that may save before the batch's last optimizer step.
        """
        self._teacher = Teacher(borrowed=True)
        if self.rolling is None:
            yield
            return
        with self.reference_weights(advance=advance), self.chunks.leaving_no_trace():
            yield

    def show(
        self, measured: Measured, mask: Tensor, *, seq_tokens: Tensor | None = None, split_over_cp: bool = False
    ) -> None:
        self.observe(mask=mask, seq_tokens=seq_tokens, split_over_cp=split_over_cp, **measured._asdict())

    def keep_teacher(self, tokens: Tensor) -> None:
        """In the reference's pass: keep what the head holds back for the rows of `tokens`, for a dense divergence."""
        assert self.deferred is not None and self.deferred.held is not None
        self._teacher.keep_rows(self.deferred.held.head_input, tokens)

    def score_against_teacher(self, stand_in: Tensor, request: Request, *, tokens: Tensor, term: KLTerm) -> Scores:
        """In the training pass: `DeferredHead.score_slice`, with the dense divergence to what `keep_teacher` kept."""
        teacher = self._teacher.rows(tokens)
        request = request._replace(estimator=term.estimator, jsd_beta=term.jsd_beta)
        return self.take_over_head().score_slice(stand_in, request, teacher=teacher)

    def penalized(self, loss: Tensor, kl: Tensor) -> Tensor:
        """A per-token `loss` that is to be minimised, with the per-token `kl` added."""
        return loss + self.controller.value * kl

    def finish(self, updated: bool = True) -> dict[str, float]:
        """Returns those metrics that exist."""
        self.controller.group = dist.group.WORLD  # some hosts rebuild their groups
        return {name: value for name, value in super().finish(updated).items() if value is not None}
