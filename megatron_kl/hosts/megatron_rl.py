"""Megatron RL gets sharded logprobs at the sampling temperature, and our estimators, controllers and references.

`megatron_lm` installs this adapter when it finds --perform-rl-step.
"""

import functools
import itertools
import math
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_kl._support import first_that_applies, patched
from megatron_kl.distributed import groups
from megatron_kl.hosts.common.megatron_checkpoints import check_checkpoint_format
from megatron_kl.hosts.common.patch_points import Adapter, Original, PatchPoint, PatchPointError
from megatron_kl.hosts.common.rollout_batch import Logprobs, Phase, RolloutBatch
from megatron_kl.hosts.common.run_state import RunState
from megatron_kl.hosts.common.settings import (
    check_coefficient,
    check_for_rl_host,
    check_sampling,
    kl_settings,
    refuse_domains,
)
from megatron_kl.hosts.common.shares import CyclingShares
from megatron_kl.mcore import core
from megatron_kl.ops.estimators import kl_estimate
from megatron_kl.ops.kernels.per_token import require
from megatron_kl.ops.request import Request
from megatron_kl.rl.sequences import Sequences
from megatron_kl.settings import HostSettings

_HOST = "Megatron RL"
_MODULE = "megatron.rl.rl_utils"
_UNSCORED = math.inf  # the reference's logprob outside the shares of kl_fraction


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


def _check_fraction(args: Any) -> None:
    """Refuse the options under which the steps don't simply take the micro-batches in turn."""
    graphs = [getattr(args, name, None) for name in ("cuda_graph_impl", "cuda_graph_scope")]
    option = first_that_applies(
        {
            "--iterations-to-skip": getattr(args, "iterations_to_skip", None),
            "--rampup-batch-size": getattr(args, "rampup_batch_size", None),
            "--step-batch-size-schedule": getattr(args, "step_batch_size_schedule", None),
            "virtual pipeline stages": getattr(args, "virtual_pipeline_model_parallel_size", None),
            "a CUDA graph of the full iteration": any("full_iteration" in str(value) for value in graphs),
        }
    )
    if option is not None:
        raise ValueError(f"kl_fraction has to know each step's micro-batches in advance, and can't with {option}")
    check_checkpoint_format(args)  # a resume needs the step and the seed of the draws


class MegatronRLHooks:
    """Each public method wraps the function of its name. `megatron_lm` calls `train_step`, and saves the state."""

    def __init__(self, args: Any, model: Any, settings: HostSettings) -> None:
        check_for_rl_host(settings, _HOST)
        refuse_domains(settings, _HOST)
        if settings.kl_fraction != 1:
            _check_fraction(args)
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
        self._postponed: list[Callable[[], object]] = []  # the host's loads of weights, and the reference's pass
        self._shares: CyclingShares | None = None
        self._weight = 1.0  # of the KL in the running micro-batch
        self._dense_kl: Tensor | None = None  # of the latest micro-batch
        self._latest: _LossInputs | None = None

    def _steps_in_epoch(self) -> int:
        return self._args.grpo_prompts_per_step * self._args.grpo_group_size // self._args.global_batch_size

    def _steps_in_batch(self) -> int:
        return self._steps_in_epoch() * self._args.grpo_iterations

    def prepare_data_for_update(self, original: Original, *, ref_state_dict: dict[str, Any]) -> Any:
        """Start a rollout batch. The weights that the host loads show which scoring pass is the reference's.

        The host sizes its steps only after scoring. So with `kl_fraction`, its swap and that pass wait until then.
        """
        self._batch = RolloutBatch(num_samples=self._steps_in_epoch() * self._args.global_batch_size)
        model = self.state.chunks.wrapped[0]
        load = model.load_state_dict
        state_dict = model.state_dict
        if self.state.rolling is not None:  # ours replaces the host's reference, so the host keeps and copies nothing
            ref_state_dict.clear()
            state_dict = dict

        def load_state_dict(weights: dict[str, Any]) -> None:
            self._holds_reference = weights is ref_state_dict
            if self.state.rolling is not None:
                return
            if self.state.settings.kl_fraction == 1:
                load(weights)
            else:
                self._postponed.append(functools.partial(load, weights))

        with patched(self, _holds_reference=False, _postponed=[]):
            with patched(model, state_dict=state_dict, load_state_dict=load_state_dict):
                result = original()
            for call in self._postponed:
                call()
        if self._batch.scored != [Phase.OLD_LOGPROBS, Phase.REFERENCE]:
            passes = [phase.name for phase in self._batch.scored]
            raise PatchPointError(f"{_HOST} ran the scoring passes {passes}, not the old policy's and the reference's")
        return result

    def compute_logprobs_batch(
        self, original: Original, *, data_loader: Iterable[Any], trajs_batch_size: int, seq_length: int
    ) -> Any:
        batch = self._batch
        score = functools.partial(original, dtype=torch.float32)  # our logprobs' dtype, whatever the model's is
        if self._holds_reference and self.state.settings.kl_fraction != 1:
            # It is on the device already, so that the host keeps this very tensor and no copy.
            logprobs = torch.full((trajs_batch_size, seq_length - 1), _UNSCORED, device=self.state.chunks.device)
            self._postponed.append(functools.partial(self._score_shares, score, list(data_loader), out=logprobs))
            return logprobs
        with self.state.reference_pass(batch) if self._holds_reference else batch.running(Phase.OLD_LOGPROBS):
            return score()

    def _score_shares(self, score: Original, micro_batches: Sequence[Any], *, out: Tensor) -> None:
        """Run the reference on the shares of all steps, and write its logprobs into their rows of `out`."""
        self._shares = CyclingShares(
            self.state,
            total=len(micro_batches),
            per_step=core("num_microbatches_calculator").get_num_microbatches(),
            num_steps=self._steps_in_batch(),
        )
        rows_of = torch.arange(len(out)).split([len(columns[0]) for columns in micro_batches])
        rows = torch.cat([rows_of[index] for index in self._shares.scored])
        drawn = [micro_batches[index] for index in self._shares.scored]
        with torch.no_grad(), self.state.reference_pass(self._batch):
            out[rows] = score(data_loader=drawn, trajs_batch_size=len(rows)).to(out.device)

    def get_logprobs(self, original: Original, *, tokens: Tensor) -> Any:
        def score(stand_in: Tensor, labels: Tensor) -> Tensor:
            request = Request(labels=labels, temperature=self._temperature, num_scored=labels.numel())
            if self._weight:
                scores = self.state.score_slice(self._batch, stand_in, request, tokens=tokens)
            else:
                scores = self._head.score_slice(stand_in, request)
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
        # This makes the host's own term 0, and doesn't just weight it by 0, because it can overflow.
        without_kl = functools.partial(original, kl_beta=0.0, ref_logprobs=current_logprobs.detach())
        if not self._weight:
            return without_kl()
        if self._shares is not None:
            message = f"kl_fraction needs {_HOST} to train on micro-batches in the order it scored them"
            require(ref_logprobs != _UNSCORED, values=ref_logprobs, message=message)  # with no host sync
        coef = self._weight * state.controller.value
        if state.term is None:
            loss, kl, *rest = original(kl_beta=coef)
        else:
            sampler_logprobs = old_logprobs if inference_logprobs is None else inference_logprobs
            kl = self._dense_kl
            if not state.is_dense:
                kl = state.term.estimate(current_logprobs, ref_logprobs, old_logprobs=sampler_logprobs)
            loss, _host_kl, *rest = without_kl()
            loss = loss + coef * kl
        state.first_step.watch(kl)
        return loss, kl if self._weight == 1 else self._weight * kl, *rest

    def train_step(self, original: Original, *, forward_step_func: Callable[..., Any]) -> tuple[Any, dict[str, float]]:
        """Return the host's result, and our metrics."""
        batch = self._batch
        shares = self._shares
        numbers = itertools.count()

        def forward_step(*args: Any, **kwargs: Any) -> Any:
            weight = 1.0 if shares is None else shares.weight(step=batch.steps, micro_batch=next(numbers))
            with patched(self, _weight=weight, _latest=None):
                output, loss_func = forward_step_func(*args, **kwargs)
                if self._latest is not None and batch.in_first_epoch:
                    self._observe(self._latest, loss_func)
            return output, loss_func

        with self.state.optimizer_step(batch, advice="the forward step must return the loss of calculate_grpo_loss"):
            result = original(forward_step_func=forward_step)
        _losses, skipped, *_ = result
        batch.count_step(updated=not skipped, num_samples=self._args.global_batch_size)
        if batch.steps == self._steps_in_batch():
            num_sequences = None if shares is None else shares.num_sequences()
            return result, self.state.finish(updated=batch.updated, num_sequences=num_sequences)
        return result, {"kl/coef": self.state.controller.value}

    def _observe(self, latest: _LossInputs, loss_func: Any) -> None:
        logprobs, sequences = latest
        mask = getattr(loss_func, "args", [None])[0]
        if not isinstance(mask, Tensor) or mask.numel() != logprobs.reference.numel():
            raise PatchPointError(
                "the forward step must return partial(loss_func, loss_mask, ...), as train_rl.py's does"
            )
        mask = mask.to(logprobs.reference.device).view_as(logprobs.reference) != 0
        lengths = sequences.sum(mask)
        if self._shares is not None:
            self._shares.count_sequences(lengths)
        if not self._weight:
            return
        self.state.observe_micro_batch(
            self._batch,
            logprobs,
            mask,
            host_estimator=functools.partial(kl_estimate, estimator="k3"),
            dense_kl=self._dense_kl,
            seq_tokens=sequences.spread(lengths),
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
