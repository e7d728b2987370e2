"""GRPO gets the fused head in every pass, and our estimators, controllers and references."""

import contextlib
import copy
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from megatron_kl._support import first_that_applies, patched
from megatron_kl.hosts.common.patch_points import Original, PatchPoint
from megatron_kl.hosts.common.rollout_batch import Logprobs, RolloutBatch
from megatron_kl.hosts.common.run_state import RunState
from megatron_kl.hosts.common.settings import check_coefficient, check_for_rl_host, check_sampling, kl_settings
from megatron_kl.hosts.common.shares import CyclingShares
from megatron_kl.hosts.ms_swift.job import HOST, TRAINERS, CanFuse, Job, deferred_heads, with_metrics
from megatron_kl.mcore.head.deferred import DeferredHead
from megatron_kl.mcore.head.operands import HeadInput
from megatron_kl.mcore.head.teacher import Teacher
from megatron_kl.ops.divergences import is_dense
from megatron_kl.ops.request import Request
from megatron_kl.settings import HostSettings

_MODULE = f"{TRAINERS}.grpo_trainer"


def _placement(args: Any) -> str:
    return "reward" if args.kl_in_reward and args.scale_rewards != "gdpo" else "loss"


@dataclasses.dataclass
class _Part:
    """We keep this of a micro-batch, on the host's record of it. The last two are for a dense divergence."""

    weight: float = 1.0  # of its KL
    reference: HeadInput | None = None
    kl: Tensor | None = None


class _Coefficient:
    """The host's formula is inline, in `beta * per_token_kl`. As `beta`, this puts our term in that product's place.

    So the host's own masks, weights and aggregation apply to it. It also differs from 0, so a KL is always measured.
    """

    def __init__(self, product: Callable[[Tensor], Tensor]) -> None:
        self._product = product

    def __mul__(self, host_kl: Tensor) -> Tensor:
        return self._product(host_kl)

    __rmul__ = __mul__


class Grpo(Job):
    """Without a KL setting there is no `state`, and only the head's hooks do anything."""

    state: RunState | None = None

    @staticmethod
    def check(args: Any, settings: HostSettings) -> None:
        check_for_rl_host(settings, HOST)
        check_coefficient(settings, host_coef=args.beta, host_option="--beta")
        biases = {
            f"--top_p {args.top_p}": args.top_p < 1,
            f"--top_k {args.top_k}": args.top_k > 0,
            f"--repetition_penalty {args.repetition_penalty}": args.repetition_penalty != 1,
            "--structured_outputs_regex": args.structured_outputs_regex,
        }
        check_sampling(settings, biases)
        only_in_loss = {
            f"kl_estimator {settings.kl_estimator}": is_dense(settings.kl_estimator or None),
            "kl_fraction": settings.kl_fraction != 1,
            "kl_off_policy_ratio": settings.kl_off_policy_ratio is not None,
        }
        if _placement(args) == "reward" and (setting := first_that_applies(only_in_loss)):
            raise ValueError(f"{setting} is for a KL in the loss, and this job's is in the reward: see --kl_in_reward")
        if _placement(args) == "loss" and settings.kl_estimator and args.loss_type == "real":
            raise ValueError("kl_estimator can't act with --loss_type real, which averages its own formula apart")

    def __init__(self, trainer: Any, settings: HostSettings, *, can_fuse: CanFuse) -> None:
        fuses = can_fuse({})
        self._placement = _placement(trainer.args)
        if kl_settings(settings):
            self.state = RunState(
                trainer.wrapped_models, settings, host_coef=trainer.args.beta, placement=self._placement
            )
            if self.state.rolling is not None:
                trainer.ref_models = []
            elif trainer.state.iteration:
                _check_reference_stays(trainer.args)
        elif settings.kl_coef == 0:
            trainer.args.beta = 0.0
        self._heads = deferred_heads(trainer, settings) if fuses else {}
        self._running: tuple[DeferredHead, float] | None = None  # with its temperature
        self._batch = RolloutBatch()
        self._shares: CyclingShares | None = None
        self._unscored: list[dict[str, Any]] = []  # the micro-batches that wait for the reference
        self._part = _Part()  # of the running micro-batch
        self._teacher: Teacher | None = None  # in the reference's pass, for a dense divergence
        self._has_moved_advantages = False

    @contextlib.contextmanager
    def _holding_back(self, model: Any, temperature: float) -> Iterator[float]:
        """Yield the temperature that is left for the host to apply."""
        head = self._heads.get(model)
        if head is None:
            yield temperature
            return
        with head.holding_back(), patched(self, _running=(head, temperature)):
            yield 1.0

    def scoring_pass(self, original: Original, *, model: Any, temperature: float, no_grad: bool) -> Any:
        """The host scores after it has left no_grad, where our head would still give its weight a gradient."""
        with torch.no_grad() if no_grad else contextlib.nullcontext(), self._holding_back(model, temperature) as left:
            return original(temperature=left)

    def forward_step(self, original: Original, trainer: Any, *, data_iterator: Any) -> Any:
        data = next(data_iterator)
        with (
            patched(self, _part=getattr(data["grpo_batch"], "megatron_kl", _Part())),
            self._holding_back(trainer.unwrapped_models[0], trainer.temperature) as left,
            patched(trainer, temperature=left),
        ):
            return original(data_iterator=iter([data]))

    def score(self, original: Original, *, labels: Tensor, compute_entropy: bool) -> Any:
        if self._running is None:
            return original()
        head, temperature = self._running
        request = Request(labels=labels, temperature=temperature, entropy=compute_entropy)
        part = self._part
        if part.reference is not None:
            assert self.state is not None and self.state.term is not None
            request = request._replace(estimator=self.state.term.estimator, jsd_beta=self.state.term.jsd_beta)
        scores = head.score(request, teacher=part.reference)
        part.kl = scores.kl
        if self._teacher is not None:
            assert head.held is not None
            part.reference = self._teacher.keep(head.held.head_input)
        return scores.logprobs, scores.entropy

    def rollout(self, original: Original, trainer: Any) -> Any:
        """This starts a rollout batch, or an evaluation, which may come between a rollout batch's steps."""
        if self.state is None:
            return original()
        trainer.beta = self.state.controller.value
        micro_batches = original()
        self._score_reference(trainer)
        if self._placement == "reward" and trainer.beta and not self._has_moved_advantages:
            raise ValueError(f"megatron-kl's KL didn't change the advantages: they must come from {HOST}'s own formula")
        return micro_batches

    def old_logprobs(self, original: Original, trainer: Any) -> Any:
        """The host would run its reference here, for each micro-batch. Ours is swapped in once for all of them."""
        if self.state is None:
            return original()
        with patched(trainer, beta=0.0):
            self._unscored.append(original())
        return self._unscored[-1]

    def _score_reference(self, trainer: Any) -> None:
        state = self.state
        assert state is not None
        micro_batches, self._unscored = self._unscored, []
        if not micro_batches:
            return
        weights = [1.0] * len(micro_batches)
        with contextlib.ExitStack() as stack:
            if trainer.unwrapped_models[0].training:
                weights = self._open_batch(state, total=len(micro_batches), num_steps=trainer.steps_per_generation)
                stack.enter_context(state.reference_pass(self._batch))
            elif state.rolling is not None:
                stack.enter_context(state.rolling.borrowed())
                stack.enter_context(state.chunks.leaving_no_trace())
            has_own = state.rolling is None
            (model,) = stack.enter_context(trainer.null_ref_context()) if has_own else trainer.unwrapped_models
            stack.enter_context(patched(self, _teacher=Teacher(borrowed=True) if state.is_dense else None))
            for data, weight in zip(micro_batches, weights, strict=True):
                record = data["grpo_batch"]
                record.megatron_kl = _Part(weight=weight)
                if not weight:  # the host takes no KL where it finds no reference's logprobs
                    continue
                inputs = copy.deepcopy({name: value for name, value in data.items() if name != "grpo_batch"})
                with patched(self, _part=record.megatron_kl):
                    logprobs, _ = trainer.compute_per_token_logps(
                        model, iter([inputs]), temperature=trainer.temperature
                    )
                record.ref_per_token_logps = _by_sequence(logprobs, record, trainer)

    def _open_batch(self, state: RunState, *, total: int, num_steps: int) -> list[float]:
        """Return the weight of each micro-batch's KL, which is 0 outside the shares of `kl_fraction`."""
        self._batch = RolloutBatch()
        per_step = total // num_steps
        self._shares = shares = CyclingShares(state, total=total, per_step=per_step, num_steps=num_steps)
        return [shares.weight(step=index // per_step, micro_batch=index) for index in range(total)]

    def kl_for_rewards(self, original: Original, trainer: Any, *, mini_batch_data: list[dict[str, Any]]) -> Any:
        if self.state is None:
            return original()
        self._score_reference(trainer)
        term = self.state.term
        with contextlib.ExitStack() as stack:
            for record in (data["grpo_batch"] for data in mini_batch_data if term is not None):
                assert term is not None
                old = record.old_per_token_logps
                kl = term.estimate(old, record.ref_per_token_logps, mask=record.completion_mask)
                stack.enter_context(patched(record, ref_per_token_logps=old - kl))  # the host sums old - ref
            return original()

    def advantages(self, original: Original, *, kl_values: Tensor | None) -> Any:
        result = original()
        if self.state is not None and kl_values is not None and not self._has_moved_advantages:
            other, _ = original(beta=1.0, kl_values=torch.arange(len(kl_values), device=kl_values.device).float())
            self._has_moved_advantages = not torch.equal(other, result[0])
        return result

    def loss_func(self, original: Original, trainer: Any, *, output_tensor: Tensor, data: dict[str, Any]) -> Any:
        state = self.state
        if state is None:
            return original()
        record = data["grpo_batch"]
        part = record.megatron_kl
        logprobs = Logprobs(
            current=output_tensor,
            reference=record.ref_per_token_logps,
            old=record.old_per_token_logps,
            sampler=None if trainer.disable_rollout_importance_sampling else record.rollout_per_token_logps,
        )
        dense_kl = None if part.kl is None else _by_sequence(_whole(part.kl, data, trainer), record, trainer, pad=0)
        part.kl = part.reference = None

        def product(host_kl: Tensor) -> Tensor:
            kl = host_kl if dense_kl is None else dense_kl
            if state.term is not None and not state.is_dense:
                # The host's own correction multiplies the term by the old policy's ratio to the sampler.
                has_ratio = logprobs.sampler is None or trainer.rollout_importance_sampling_mode is not None
                anchor = logprobs.old if has_ratio else logprobs.sampler
                kl = state.term.estimate(
                    output_tensor, logprobs.reference, mask=record.completion_mask, old_logprobs=anchor
                )
            state.first_step.watch(kl)
            return part.weight * state.controller.value * kl

        if trainer.unwrapped_models[0].training:
            self._observe(state, logprobs, record, dense_kl=dense_kl, skips_truncated=trainer.args.overlong_filter)
        with patched(trainer, beta=_Coefficient(product)):
            return original()

    def _observe(
        self, state: RunState, logprobs: Logprobs, record: Any, *, dense_kl: Tensor | None, skips_truncated: bool
    ) -> None:
        assert self._shares is not None
        mask = record.completion_mask & ~record.truncated_mask[:, None] if skips_truncated else record.completion_mask
        self._shares.count_sequences(mask.sum(-1))
        if record.megatron_kl.weight:
            host_estimator = _clamped_k3 if self._placement == "loss" else torch.sub
            state.observe_micro_batch(self._batch, logprobs, mask, host_estimator=host_estimator, dense_kl=dense_kl)

    def train_step(self, original: Original, trainer: Any) -> Any:
        """The first step of a rollout batch also samples and scores it."""
        state = self.state
        if state is None:
            return original()
        with state.first_step.checking(advice="loss_func must add self.beta * per_token_kl, as ms-swift's own does"):
            result = original()
        *_, updated = result
        self._batch.count_step(updated=updated)
        if self._batch.steps < trainer.steps_per_generation:
            return with_metrics(result, state.coef_metrics())
        assert self._shares is not None
        metrics = state.finish(updated=self._batch.updated, num_sequences=self._shares.num_sequences())
        return with_metrics(result, metrics)


def _check_reference_stays(args: Any) -> None:
    if args.tuner_type == "full" and not (args.mcore_model or args.ref_model or args.mcore_ref_model):
        raise ValueError(
            f"this job resumes from --model {args.model}, which {HOST} would then take as the reference too. "
            "Name the run's reference with --ref_model."
        )


def _clamped_k3(logprobs: Tensor, ref_logprobs: Tensor) -> Tensor:
    """This is the host's formula in the loss."""
    log_ratio = (ref_logprobs - logprobs).clamp(-20, 20)
    return (log_ratio.expm1() - log_ratio).clamp(max=10)


def _whole(values: Tensor, data: dict[str, Any], trainer: Any) -> Tensor:
    """Join the context-parallel ranks' per-token values, as the host joins its logprobs."""
    args = trainer.args
    if args.context_parallel_size == 1:
        return values
    packed = data.get("packed_seq_params")
    count = len(values if packed is None else packed.seq_lens)
    join = sys.modules[_MODULE].reconstruct_tensor_cp
    return join(args.context_parallel_size, values, packed, count, args.cp_partition_mode)


def _by_sequence(values: Tensor | None, record: Any, trainer: Any, *, pad: float = -1e10) -> Any:
    """Give each sequence of a pack its own row, as in the host's loss. The default is its padding of logprobs."""
    if not trainer.args.padding_free:
        return values
    rows, length = record.completion_mask.shape
    padded, _ = sys.modules[_MODULE].pad_logps_back_to_batch(
        values, logits_to_keep=length, batch_size=rows, seq_lengths=record.seq_lengths, pad_value=pad
    )
    return padded


_method = functools.partial(Grpo.point, "grpo_trainer")
PATCH_POINTS = [
    Grpo.point("utils", "compute_per_token_logps_fn", Grpo.scoring_pass),
    Grpo.point("vocab_parallel_utils", "compute_logps_and_entropy_from_logits", Grpo.score),
    _method("MegatronGRPOTrainer.forward_step", Grpo.forward_step),
    _method("MegatronGRPOTrainer._generate_and_score_completions", Grpo.rollout),
    _method("MegatronGRPOTrainer._maybe_compute_logps", Grpo.old_logprobs),
    _method("MegatronGRPOTrainer._compute_kl_from_batches", Grpo.kl_for_rewards),
    _method("compute_advantages", Grpo.advantages, "beta"),
    _method("MegatronGRPOTrainer.loss_func", Grpo.loss_func),
    _method("MegatronGRPOTrainer.train_step", Grpo.train_step),
    PatchPoint(_MODULE, "MegatronGRPOTrainer.null_ref_context"),
    PatchPoint(_MODULE, "MegatronGRPOTrainer.compute_per_token_logps", parameters=("temperature",)),
    PatchPoint(_MODULE, "reconstruct_tensor_cp", parameters=("cp_size", "num_samples", "cp_partition_mode")),
    PatchPoint(_MODULE, "pad_logps_back_to_batch", parameters=("logits_to_keep", "seq_lengths", "pad_value")),
]
