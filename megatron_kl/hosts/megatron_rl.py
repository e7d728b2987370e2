"""Megatron RL: sharded logprobs at the sampling temperature, with our estimators, controllers and references.

`megatron_lm` installs this when it finds --perform-rl-step.
"""

import dataclasses
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_kl._support import patched
from megatron_kl.distributed import groups
from megatron_kl.hosts.common.noise import refuse_known_noise
from megatron_kl.hosts.common.run_state import (
    Measured,
    RunState,
    check_coefficient,
    check_for_rl_host,
    check_sampling,
    host_term,
    kl_settings,
    measure_samples,
)
from megatron_kl.hosts.common.seams import Adapter, Original, Seam, SeamError
from megatron_kl.ops.estimators import kl_estimate
from megatron_kl.ops.request import Request
from megatron_kl.rl.sequences import Sequences
from megatron_kl.settings import HostSettings

_HOST = "Megatron RL"
_MODULE = "megatron.rl.rl_utils"


@dataclasses.dataclass
class _RolloutBatch:
    """The host scores the old policy, then the reference, and then takes its optimizer steps."""

    scoring_passes: int = 0
    in_reference: bool = False
    steps: int = 0
    updated: bool = False


class _MicroBatch(NamedTuple):
    """What the loss saw. Its mask only comes with the forward step's result."""

    measured: Measured
    sequences: Sequences
    logprobs: Tensor
    old_logprobs: Tensor


def _check_sampling(args: Any, settings: HostSettings) -> None:
    corrects = getattr(args, "rl_inference_logprobs_is_correction", False)
    is_raw = getattr(args, "inference_dynamic_batching_logprobs_mode", "raw_logprobs") == "raw_logprobs"
    if corrects and is_raw and args.rl_default_temperature != 1:
        raise ValueError(
            "megatron-kl scores at --rl-default-temperature, but --rl-inference-logprobs-is-correction would compare "
            "that with the engine's logprobs at temperature 1: sample at 1, or leave the correction out"
        )
    is_stale = getattr(args, "rl_partial_rollouts", False)
    faults = {
        f"--rl-default-top-p {args.rl_default_top_p}": 0 < args.rl_default_top_p < 1,
        f"--rl-default-top-k {args.rl_default_top_k}": args.rl_default_top_k > 0,
        "--rl-partial-rollouts and no --rl-inference-logprobs-is-correction": is_stale and not corrects,
    }
    check_sampling(settings, faults)


class Run(RunState):
    """The state of a Megatron RL run, with a method for each function that is wrapped."""

    def __init__(self, args: Any, model: Any, settings: HostSettings) -> None:
        self._wants_kl = bool(kl_settings(settings))
        check_for_rl_host(settings, _HOST, allow_dense=True)
        check_coefficient(settings, host_coef=args.grpo_kl_beta, host_option="--grpo-kl-beta")
        if self._wants_kl:
            _check_sampling(args, settings)
        super().__init__(model, settings, host_coef=args.grpo_kl_beta, checks_loss=self._wants_kl)
        self._args = args
        self._term = host_term(settings, placement="loss")
        self._is_dense = self._term is not None and self._term.dense
        self._batch = _RolloutBatch()
        self._dense_kl: Tensor | None = None  # of the latest micro-batch
        self._latest: _MicroBatch | None = None
        self.chunks.check_forward_is_called()
        if self._wants_kl:
            refuse_known_noise(self.chunks, in_loss=True)
        self._head = self.take_over_head()
        if self._is_dense and groups.size(self.chunks.cp) > 1:
            raise ValueError(
                f"kl_estimator {settings.kl_estimator} can't be taken here, because of context parallelism"
            )

    def prepare(self, original: Original, *, ref_state_dict: Any, **others: Any) -> Any:
        batch = self._batch = _RolloutBatch()
        if self.rolling is not None:
            ref_state_dict = self.chunks.wrapped[0].state_dict()  # the host's own swap then changes nothing
        result = original(ref_state_dict=ref_state_dict, **others)
        if batch.scoring_passes != 2:
            raise SeamError(
                f"Megatron RL ran {batch.scoring_passes} scoring passes, not the old policy's and the reference's"
            )
        return result

    def scoring_pass(self, original: Original, *, dtype: torch.dtype, **others: Any) -> Any:
        """Our logprobs are in fp32, whatever the model's `dtype`."""
        has_old_logprobs = self._batch.scoring_passes == 1
        self._batch.scoring_passes += 1
        if not has_old_logprobs:
            return original(dtype=torch.float32, **others)
        with self.reference_pass(), patched(self._batch, in_reference=True):
            return original(dtype=torch.float32, **others)

    def logprobs(self, original: Original, *, tokens: Tensor, no_grad: bool = False, **others: Any) -> Any:
        # The host scores at temperature 1, though the KL is that of the policy which samples.
        temperature = self._args.rl_default_temperature if self._wants_kl else 1.0

        def score(stand_in: Tensor, labels: Tensor) -> Tensor:
            request = Request(labels=labels, temperature=temperature, num_scored=labels.numel())
            if self._is_dense and not no_grad:
                assert self._term is not None
                scores = self.score_against_teacher(stand_in, request, tokens=tokens, term=self._term)
                self._dense_kl = scores.kl
                return scores.logprobs
            if self._is_dense and self._batch.in_reference:
                self.keep_teacher(tokens)
            return self._head.score_slice(stand_in, request).logprobs

        with self._head.holding_back(row_numbers=True), patched(sys.modules[_MODULE], selective_log_softmax=score):
            return original(tokens=tokens, no_grad=no_grad, **others)

    def loss(
        self,
        original: Original,
        *,
        current_logprobs: Tensor,
        old_logprobs: Tensor,
        ref_logprobs: Tensor,
        inference_logprobs: Tensor | None = None,
        seq_starts: Sequence[int] | None = None,
        seq_lengths: Sequence[int] | None = None,
        **others: Any,
    ) -> Any:
        self._latest = _MicroBatch(
            measured=self._measure(old_logprobs, ref_logprobs, sampler_logprobs=inference_logprobs),
            sequences=Sequences(current_logprobs, _boundaries(seq_starts, seq_lengths, current_logprobs.numel())),
            logprobs=current_logprobs,
            old_logprobs=old_logprobs,
        )
        others |= {
            "current_logprobs": current_logprobs,
            "old_logprobs": old_logprobs,
            "inference_logprobs": inference_logprobs,
            "seq_starts": seq_starts,
            "seq_lengths": seq_lengths,
        }
        if self._term is None:
            loss, kl, *rest = original(**others | {"kl_beta": self.controller.value}, ref_logprobs=ref_logprobs)
        else:
            sampler_logprobs = old_logprobs if inference_logprobs is None else inference_logprobs
            kl = self._dense_kl
            if not self._is_dense:
                kl = self._term.estimate(current_logprobs, ref_logprobs, old_logprobs=sampler_logprobs)
            # The host's own term is made 0, and not just weighted by 0, because it can overflow.
            loss, _host_kl, *rest = original(**others | {"kl_beta": 0.0}, ref_logprobs=current_logprobs.detach())
            loss = self.penalized(loss, kl)
        self.first_step.watch(kl)
        return loss, kl, *rest

    def _measure(self, logprobs: Tensor, ref_logprobs: Tensor, *, sampler_logprobs: Tensor | None) -> Measured:
        """A sampled KL on the batch's starting weights. A dense one exists only in the training pass."""
        if self._is_dense:
            assert self._dense_kl is not None
            return Measured(self._dense_kl.detach())
        kl = kl_estimate(logprobs, ref_logprobs, "k3" if self._term is None else self._term.estimator)
        return measure_samples(
            self.controller, kl, logprobs=logprobs, ref_logprobs=ref_logprobs, sampler_logprobs=sampler_logprobs
        )

    def train_step(
        self, original: Original, *, forward_step_func: Callable[..., Any], **others: Any
    ) -> tuple[Any, dict[str, float]]:
        args = self._args
        batch = self._batch
        steps_in_epoch = args.grpo_prompts_per_step * args.grpo_group_size // args.global_batch_size

        def observing(*arguments: Any, **options: Any) -> Any:
            self._latest = None
            output, loss_func = forward_step_func(*arguments, **options)
            if self._latest is not None and batch.steps < steps_in_epoch:  # later epochs have the same tokens
                self._observe(self._latest, loss_func)
            self._latest = None
            return output, loss_func

        with self.first_step.checking(cause="the forward step must return the loss of calculate_grpo_loss"):
            result = original(forward_step_func=observing, **others)
        _losses, skipped, *_ = result
        batch.steps += 1
        batch.updated = batch.updated or not skipped
        if batch.steps == steps_in_epoch * args.grpo_iterations:
            return result, self.finish(updated=batch.updated)
        return result, {"kl/coef": self.controller.value}

    def _observe(self, latest: _MicroBatch, loss_func: Any) -> None:
        kl = latest.measured.kl
        mask = getattr(loss_func, "args", [None])[0]
        if not isinstance(mask, Tensor) or mask.numel() != kl.numel():
            raise SeamError("the forward step must return partial(loss_func, loss_mask, ...), as train_rl.py's does")
        mask = mask.to(kl.device).view_as(kl) != 0
        self.show(latest.measured, mask, seq_tokens=latest.sequences.spread(latest.sequences.sum(mask)))
        old_logprobs = latest.old_logprobs if self._batch.steps == 0 else None
        self.first_step.count(mask, logprobs=latest.logprobs, old_logprobs=old_logprobs)


def _boundaries(starts: Sequence[int] | None, lengths: Sequence[int] | None, size: int) -> Tensor | None:
    """Of the sequences in a packed row of `size` tokens."""
    if starts is None or lengths is None:
        return None
    return torch.tensor([0, *starts[1 : len(lengths)], size])


ADAPTER: Adapter[Run] = Adapter(
    _HOST,
    tested=("0.16.1", "0.19.1"),
    seams=[
        Seam(_MODULE, "prepare_data_for_update", "model ref_state_dict", Run.prepare),
        Seam(_MODULE, "compute_logprobs_batch|_compute_logprobs_batch", "model dtype", Run.scoring_pass),
        Seam(_MODULE, "get_logprobs", "model tokens no_grad", Run.logprobs),
        Seam(
            _MODULE,
            "calculate_grpo_loss",
            "current_logprobs old_logprobs ref_logprobs kl_beta inference_logprobs seq_starts seq_lengths",
            Run.loss,
        ),
        Seam(_MODULE, "selective_log_softmax", "logits index"),
    ],
)


def install(args: Any, model: Any, settings: HostSettings) -> Run:
    """`args` are Megatron's, and `model` is its list of chunks. `megatron_lm.install` sees to this call."""
    run = Run(args, model, settings)
    ADAPTER.install(run)
    return run


def uninstall() -> None:
    """Give Megatron RL its own functions back."""
    ADAPTER.uninstall()
