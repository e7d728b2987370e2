"""Megatron RL gets sharded logprobs at the sampling temperature, and our estimators, controllers and references.

`megatron_lm` installs this adapter when it finds --perform-rl-step.
"""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_kl._support import patched
from megatron_kl.distributed import groups
from megatron_kl.hosts.common.patch_points import Adapter, Original, PatchPoint, PatchPointError
from megatron_kl.hosts.common.rollout_batch import Logprobs, Phase, RolloutBatch
from megatron_kl.hosts.common.run_state import RunState
from megatron_kl.hosts.common.settings import check_coefficient, check_for_rl_host, check_sampling, kl_settings
from megatron_kl.ops.estimators import kl_estimate
from megatron_kl.ops.request import Request
from megatron_kl.rl.sequences import Sequences
from megatron_kl.settings import HostSettings

_HOST = "Megatron RL"
_MODULE = "megatron.rl.rl_utils"


class _LossInputs(NamedTuple):
    """The loss saw these of a micro-batch. Its mask only comes with the forward step's result."""

    logprobs: Logprobs
    sequences: Sequences


def _check_sampling(args: Any, settings: HostSettings) -> None:
    corrects = getattr(args, "rl_inference_logprobs_is_correction", False)
    is_raw = getattr(args, "inference_dynamic_batching_logprobs_mode", "raw_logprobs") == "raw_logprobs"
    if corrects and is_raw and args.rl_default_temperature != 1:
        raise ValueError(
            "megatron-kl scores at --rl-default-temperature, but --rl-inference-logprobs-is-correction would compare "
            "that with the engine's logprobs at temperature 1: sample at 1, or leave the correction out"
        )
    is_stale = getattr(args, "rl_partial_rollouts", False)
    biases = {
        f"--rl-default-top-p {args.rl_default_top_p}": 0 < args.rl_default_top_p < 1,
        f"--rl-default-top-k {args.rl_default_top_k}": args.rl_default_top_k > 0,
        "--rl-partial-rollouts and no --rl-inference-logprobs-is-correction": is_stale and not corrects,
    }
    check_sampling(settings, biases)


class MegatronRLHooks:
    """Each public method wraps the function of its name. `megatron_lm` calls `train_step`, and saves the state."""

    def __init__(self, args: Any, model: Any, settings: HostSettings) -> None:
        check_for_rl_host(settings, _HOST, allow_dense=True)
        check_coefficient(settings, host_coef=args.grpo_kl_beta, host_option="--grpo-kl-beta")
        self._temperature = 1.0  # the host's own, though the KL is that of the policy which samples
        if kl_settings(settings):
            _check_sampling(args, settings)
            self._temperature = args.rl_default_temperature
        self._args = args
        self.state = RunState(model, settings, host_coef=args.grpo_kl_beta, placement="loss")
        self.state.chunks.check_forward_is_called()
        self._head = self.state.take_over_head()
        if self.state.is_dense and groups.size(self.state.chunks.cp) > 1:
            raise ValueError(
                f"kl_estimator {settings.kl_estimator} can't be taken here, because of context parallelism"
            )
        self._batch = RolloutBatch()
        self._holds_reference = False  # whether the host has loaded its reference into the model
        self._dense_kl: Tensor | None = None  # of the latest micro-batch
        self._latest: _LossInputs | None = None

    def _steps_in_epoch(self) -> int:
        return self._args.grpo_prompts_per_step * self._args.grpo_group_size // self._args.global_batch_size

    def prepare_data_for_update(self, original: Original, *, ref_state_dict: Mapping[str, Any]) -> Any:
        """Start a rollout batch. The weights that the host loads show which scoring pass is the reference's."""
        self._batch = RolloutBatch(num_samples=self._steps_in_epoch() * self._args.global_batch_size)
        model = self.state.chunks.wrapped[0]
        load = model.load_state_dict
        if self.state.rolling is not None:
            ref_state_dict = model.state_dict()  # the host's own swap then changes nothing

        def load_state_dict(state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
            self._holds_reference = state_dict is ref_state_dict
            return load(state_dict, *args, **kwargs)

        with patched(model, load_state_dict=load_state_dict), patched(self, _holds_reference=False):
            result = original(ref_state_dict=ref_state_dict)
        if self._batch.scored != [Phase.OLD_LOGPROBS, Phase.REFERENCE]:
            passes = [phase.name for phase in self._batch.scored]
            raise PatchPointError(f"{_HOST} ran the scoring passes {passes}, not the old policy's and the reference's")
        return result

    def compute_logprobs_batch(self, original: Original) -> Any:
        batch = self._batch
        with self.state.reference_pass(batch) if self._holds_reference else batch.running(Phase.OLD_LOGPROBS):
            return original(dtype=torch.float32)  # our logprobs have this dtype, whatever the model's is

    def get_logprobs(self, original: Original, *, tokens: Tensor) -> Any:
        def score(stand_in: Tensor, labels: Tensor) -> Tensor:
            request = Request(labels=labels, temperature=self._temperature, num_scored=labels.numel())
            scores = self.state.score_slice(self._batch, stand_in, request, tokens=tokens)
            self._dense_kl = scores.kl
            return scores.logprobs

        with self._head.holding_back(row_numbers=True), patched(sys.modules[_MODULE], selective_log_softmax=score):
            return original()

    def calculate_grpo_loss(
        self,
        original: Original,
        *,
        current_logprobs: Tensor,
        old_logprobs: Tensor,
        ref_logprobs: Tensor,
        inference_logprobs: Tensor | None,
        seq_starts: Sequence[int] | None,
        seq_lengths: Sequence[int] | None,
    ) -> Any:
        state = self.state
        self._latest = _LossInputs(
            Logprobs(current=current_logprobs, reference=ref_logprobs, old=old_logprobs, sampler=inference_logprobs),
            Sequences(current_logprobs, _boundaries(seq_starts, seq_lengths, current_logprobs.numel())),
        )
        if state.term is None:
            loss, kl, *rest = original(kl_beta=state.controller.value)
        else:
            sampler_logprobs = old_logprobs if inference_logprobs is None else inference_logprobs
            kl = self._dense_kl
            if not state.is_dense:
                kl = state.term.estimate(current_logprobs, ref_logprobs, old_logprobs=sampler_logprobs)
            # The host's own term is made 0, and not just weighted by 0, because it can overflow.
            loss, _host_kl, *rest = original(kl_beta=0.0, ref_logprobs=current_logprobs.detach())
            loss = loss + state.controller.value * kl
        state.first_step.watch(kl)
        return loss, kl, *rest

    def train_step(self, original: Original, *, forward_step_func: Callable[..., Any]) -> tuple[Any, dict[str, float]]:
        """Return the host's result, and our metrics."""
        batch = self._batch

        def forward_step(*args: Any, **kwargs: Any) -> Any:
            self._latest = None
            output, loss_func = forward_step_func(*args, **kwargs)
            if self._latest is not None and batch.in_first_epoch:
                self._observe(self._latest, loss_func)
            self._latest = None
            return output, loss_func

        with self.state.optimizer_step(batch, advice="the forward step must return the loss of calculate_grpo_loss"):
            result = original(forward_step_func=forward_step)
        _losses, skipped, *_ = result
        batch.count_step(updated=not skipped, num_samples=self._args.global_batch_size)
        if batch.steps == self._steps_in_epoch() * self._args.grpo_iterations:
            return result, self.state.finish(updated=batch.updated)
        return result, {"kl/coef": self.state.controller.value}

    def _observe(self, latest: _LossInputs, loss_func: Any) -> None:
        logprobs, sequences = latest
        mask = getattr(loss_func, "args", [None])[0]
        if not isinstance(mask, Tensor) or mask.numel() != logprobs.reference.numel():
            raise PatchPointError(
                "the forward step must return partial(loss_func, loss_mask, ...), as train_rl.py's does"
            )
        mask = mask.to(logprobs.reference.device).view_as(logprobs.reference) != 0
        self.state.observe_micro_batch(
            self._batch,
            logprobs,
            mask,
            host_estimator=functools.partial(kl_estimate, estimator="k3"),
            dense_kl=self._dense_kl,
            seq_tokens=sequences.spread(sequences.sum(mask)),
        )


def _boundaries(starts: Sequence[int] | None, lengths: Sequence[int] | None, size: int) -> Tensor | None:
    """Return the boundaries of the sequences in a packed row of `size` tokens."""
    if starts is None or lengths is None:
        return None
    return torch.tensor([0, *starts[1 : len(lengths)], size])


ADAPTER: Adapter[MegatronRLHooks] = Adapter(
    _HOST,
    tested=("0.16.1", "0.19.1"),
    patch_points=[
        PatchPoint(_MODULE, "prepare_data_for_update", MegatronRLHooks.prepare_data_for_update),
        PatchPoint(
            _MODULE,
            "compute_logprobs_batch|_compute_logprobs_batch",
            MegatronRLHooks.compute_logprobs_batch,
            parameters=("dtype",),
        ),
        PatchPoint(_MODULE, "get_logprobs", MegatronRLHooks.get_logprobs),
        PatchPoint(_MODULE, "calculate_grpo_loss", MegatronRLHooks.calculate_grpo_loss, parameters=("kl_beta",)),
        PatchPoint(_MODULE, "selective_log_softmax", parameters=("logits", "index")),
    ],
)


def install(args: Any, model: Any, settings: HostSettings) -> MegatronRLHooks:
    """Patch Megatron RL, given Megatron's `args` and its list of model chunks. `megatron_lm.install` sees to this."""
    hooks = MegatronRLHooks(args, model, settings)
    ADAPTER.install(hooks)
    return hooks


def uninstall() -> None:
    """Give Megatron RL its own functions back."""
    ADAPTER.uninstall()
