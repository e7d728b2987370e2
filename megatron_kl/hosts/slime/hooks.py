"""These hooks run inside slime's passes, advantages and loss."""

import contextlib
import functools
import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from megatron_kl._support import announce, patched
from megatron_kl.distributed import groups
from megatron_kl.hosts.common.hidden_rows import check_is_fused
from megatron_kl.hosts.common.megatron_checkpoints import CHECKPOINT_PATCH_POINTS, CheckpointHooks
from megatron_kl.hosts.common.patch_points import Original, PatchPoint
from megatron_kl.hosts.common.rollout_batch import Logprobs, Phase, RolloutBatch
from megatron_kl.hosts.common.run_state import RunState
from megatron_kl.hosts.common.sample_plan import neutral_where_unscored
from megatron_kl.hosts.common.settings import kl_settings, sample_setting
from megatron_kl.hosts.slime import checks, head
from megatron_kl.hosts.slime.reference import ReferencePasses
from megatron_kl.hosts.slime.samples import PlannedSamples

_MODEL = "slime.backends.megatron_utils.model"
_LOSS = "slime.backends.megatron_utils.loss"
_CP = "slime.backends.megatron_utils.cp_utils"
_BACKUPS = "slime.utils.tensor_backper"
_REPLAY_STAGE = "ROUTING_REPLAY_STAGE"
_ADVICE = "a custom loss must add args.kl_loss_coef times slime's compute_approx_kl"
# The options that need slime's own head, each with a test of its arguments.
KEEP_OWN_HEAD: dict[str, Callable[[Any], bool]] = {
    "a custom --loss-type": lambda args: args.loss_type not in ("policy_loss", "sft_loss"),
    "--recompute-loss-function": lambda args: args.recompute_loss_function,
    "--overlap-moe-expert-parallel-comm": lambda args: getattr(args, "overlap_moe_expert_parallel_comm", False),
}
Samples = dict[str, Any]  # slime's lists, with an entry for each sample


@contextlib.contextmanager
def _routing_replay_stage(stage: str | None) -> Iterator[None]:
    if stage is None:
        yield
        return
    before = os.environ[_REPLAY_STAGE]
    os.environ[_REPLAY_STAGE] = stage
    try:
        yield
    finally:
        os.environ[_REPLAY_STAGE] = before


def _joined(samples: Samples, *names: str) -> Tensor | None:
    """Return the samples' values, end to end, under the first of `names` that has any."""
    return next((torch.cat(samples[name]) for name in names if samples.get(name)), None)


class SlimeHooks(CheckpointHooks[RunState]):
    """Each public method wraps the function of its name. A critic's process has these hooks too, and no state."""

    host = "slime"

    def __init__(self, args: Any) -> None:
        super().__init__(checks.settings_of(args))
        self._args = args
        self._placement = checks.placement_of(args)
        self._fuses: bool | None = None
        self._checks_advantages = self._placement == "reward" and bool(kl_settings(self.settings))
        # slime resets its own reference at this interval, and forgets that in a resume. Our copy resets too.
        scores_reference = self._placement is not None and getattr(args, "compute_advantages_and_returns", True)
        self._reset_interval = getattr(args, "ref_update_interval", None) if scores_reference else None
        self._replaces_reference = False  # whether ours is scored in place of slime's

        self._batch = RolloutBatch()
        self._postponed_passes: Callable[[], Samples] | None = None  # our references', until the policy is back
        self._samples: PlannedSamples | None = None  # in a batch that has a plan
        self._loss_masks: dict[int, Tensor] = {}  # of the running pass, so that it can count tokens with no sync
        self._micro_batch: Samples | None = None  # while its loss is being taken
        self._logprobs: list[Tensor] | None = None  # of the latest micro-batch
        self._dense_kl: Tensor | None = None  # of the latest micro-batch
        self._through_head: Tensor | None = None  # a 0 whose backward pass runs the head's
        # With a critic the role isn't known yet, and a critic's arguments differ.
        if not getattr(args, "use_critic", False):
            self._set_up_actor()

    def _set_up_actor(self) -> None:
        """Refuse what can't act, and choose the head."""
        if self._fuses is None:
            checks.check_actor(self._args, self.settings)
            self._fuses = self.can_fuse({option: is_on(self._args) for option, is_on in KEEP_OWN_HEAD.items()})

    def initialize_model_and_optimizer(self, original: Original, *, role: str) -> Any:
        if role == "actor":
            self._set_up_actor()
        result = original()
        self._state_of(result[0])  # now, so that a fault or a lack of memory doesn't wait for the first rollout
        return result

    def _state_of(self, model: Any) -> RunState | None:
        """Return the actor's state, which is made when its model is first seen. A critic has none."""
        if getattr(model[0], "role", "actor") != "actor":
            return None
        if self.state is None:
            self._set_up_actor()
            state = RunState(
                model,
                self.settings,
                host_coef=getattr(self._args, checks.coefficient_name(self._placement)),
                placement=self._placement,
                host_reset_interval=self._reset_interval,
            )
            self._set_coefficient(self.register_state(state))
            if state.rolling is not None:
                # Until the first reset, the reference is that of --ref-load.
                self._replaces_reference = not self._reset_interval or bool(state.rolling.source_step)
            self._replaces_reference |= state.domain_file.has_only_teachers
            if self._fuses:
                ours = state.take_over_head().head
                if state.is_dense:
                    obstacle = None if ours is None else ours.obstacle
                    check_is_fused(obstacle, estimator=self.settings.kl_estimator, group=state.chunks.world)
        return self.state

    def _set_coefficient(self, state: RunState) -> None:
        setattr(self._args, checks.coefficient_name(self._placement), state.host_coef)

    def backup(self, original: Original, backups: Any, *, tag: str) -> None:
        """slime keeps no copy of a reference that ours replaces. The tag stays, so that it still asks for the pass."""
        if tag == "ref" and self._replaces_reference:
            backups.get(tag).clear()
        else:
            original()

    def restore(self, original: Original, _backups: Any, *, tag: str) -> None:
        if tag != "ref" or not self._replaces_reference:
            original()

    @contextlib.contextmanager
    def _fused(self, state: RunState | None, data_iterator: Any) -> Iterator[None]:
        if state is None or state.deferred is None:
            yield
            return
        self._loss_masks = head.loss_masks_on_host(data_iterator[0].rollout_data)
        with state.deferred.holding_back():
            yield

    def forward_only(
        self, original: Original, *, model: Any, data_iterator: Any, num_microbatches: Sequence[int], store_prefix: str
    ) -> Samples:
        state = self._state_of(model)
        stage = os.environ.get(_REPLAY_STAGE)

        def score(**changes: Any) -> Samples:
            with _routing_replay_stage(stage), self._fused(state, data_iterator):
                return original(**changes)

        if store_prefix != "ref_" or state is None:
            return score()
        if sample_setting(self.settings):
            self._samples = PlannedSamples(state, data_iterator, num_microbatches)
            self._batch.plan = self._samples.plan
        results = ReferencePasses(score, data_iterator, plan=self._batch.plan, chunks=state.chunks)
        slimes_own = None if self._replaces_reference else state.reference
        if slimes_own is not None:
            with self._batch.running(Phase.REFERENCE):
                results.add_pass(slimes_own)

        def run_ours() -> Samples:
            for reference in state.references():
                if reference.rolling is None:
                    continue
                with state.reference_pass(self._batch, reference):
                    if reference is not slimes_own:  # whose swap only takes our snapshot
                        results.add_pass(reference)
            return results.columns(this_ranks_part=sys.modules[_CP].slice_log_prob_with_cp)

        if all(reference.rolling is None for reference in state.references()):
            return run_ours()
        # The model may hold other weights now. Our references are swapped in once the policy is back.
        self._postponed_passes = run_ours
        return {}

    def compute_advantages_and_returns(self, original: Original, *, args: Any, rollout_data: Samples) -> None:
        state = self.state
        if self._postponed_passes is not None:
            rollout_data.update(self._postponed_passes())
            self._postponed_passes = None
        if state is None or not self._checks_advantages:
            original()
            return
        # Once, the advantages are also taken against another reference. If they stay the same, they have no KL.
        other = {name: list(value) if isinstance(value, list) else value for name, value in rollout_data.items()}
        samples = enumerate(other.get("ref_log_probs") or [])
        other["ref_log_probs"] = [values - 1 - index % 3 for index, values in samples]
        with patched(args, kl_coef=1.0), torch.random.fork_rng([]):
            original(rollout_data=other)
        original()
        pairs = zip(rollout_data.get("advantages", []), other.get("advantages", []), strict=True)
        differs = any(not torch.equal(*pair) for pair in pairs)
        if not any(groups.gather_objects(differs, state.chunks.world)):
            raise ValueError(
                "megatron-kl's KL term didn't reach the advantages in the first step: "
                f"{args.custom_advantage_function_path or args.advantage_estimator} ignores it. Use --use-kl-loss."
            )
        self._checks_advantages = False

    def get_log_probs_and_entropy(
        self,
        original: Original,
        *,
        logits: Tensor,
        args: Any,
        unconcat_tokens: Sequence[Tensor],
        total_lengths: Sequence[int],
        response_lengths: Sequence[int],
        top_p_token_ids: Sequence[head.Integers] | None,
        top_p_token_offsets: Sequence[head.Integers] | None,
    ) -> Any:
        deferred = None if self.state is None else self.state.deferred
        if deferred is None or deferred.held is None:
            result = original()
        else:
            lengths = {"total_lengths": total_lengths, "response_lengths": response_lengths}

            def lay_out(samples: Sequence[Tensor]) -> Tensor:
                """Return this rank's labels, on the CPU."""
                return sys.modules[_LOSS]._build_shifted_tokens(
                    T=logits.shape[1],
                    device=torch.device("cpu"),
                    unconcat_tokens=samples,
                    allgather_cp=args.allgather_cp,
                    **lengths,
                )

            in_loss = lay_out([self._loss_masks[id(tokens)] for tokens in unconcat_tokens]) != 0
            replay = None
            if top_p_token_ids is not None and top_p_token_offsets is not None:
                replay = head.TopPReplay(
                    token_ids=top_p_token_ids, offsets=top_p_token_offsets, lay_out=lay_out, **lengths
                )
            # slime isn't given the sets, or it would build a mask [T, V/tp] of them.
            without_sets = functools.partial(original, top_p_token_ids=None, top_p_token_offsets=None)
            dense = None
            if self._samples is not None and self._batch.phase in (Phase.REFERENCE, Phase.TRAINING):
                scored = torch.ones_like(in_loss) if head.scores_every_token(args) else in_loss
                dense = self._samples.dense_scoring(deferred, unconcat_tokens, lay_out=lay_out, scored=scored)

            def score(*arguments: Any, **keywords: Any) -> tuple[Tensor, Tensor | None]:
                keywords |= {"num_in_loss": int(in_loss.sum()), "through": dense}
                logprobs, entropy = head.score(deferred, args, replay, *arguments, **keywords)
                if args.allgather_cp and logprobs.requires_grad:
                    self._through_head = logprobs[:0].sum()
                return logprobs, entropy

            with patched(sys.modules[_LOSS], calculate_log_probs_and_entropy=score):
                result = without_sets()
            if dense is not None and (kl := dense.kl) is not None:
                # In the logprobs' place, slime slices it into responses and moves it between the ranks.
                with patched(sys.modules[_LOSS], calculate_log_probs_and_entropy=lambda *_, **__: (kl.T, None)):
                    self._dense_kl = torch.cat(without_sets(with_entropy=False)[1]["log_probs"])
        _, per_sample = result
        self._logprobs = [values.detach() for values in per_sample["log_probs"]]
        return result

    def _planned(self, samples: Samples) -> tuple[Tensor, Tensor] | tuple[None, None]:
        return (None, None) if self._samples is None or not samples else self._samples.for_each_token(samples)

    def compute_approx_kl(self, original: Original, *, log_probs: Tensor, log_probs_base: Tensor) -> Tensor:
        state = self.state
        if state is None:
            return original()
        samples = self._micro_batch or {}
        weights, domain_ids = self._planned(samples)
        if domain_ids is not None:
            log_probs_base = neutral_where_unscored(log_probs_base, logprobs=log_probs, domain_ids=domain_ids)
        if state.term is None:
            kl = original(log_probs_base=log_probs_base)
        elif state.is_dense:
            kl = self._dense_kl
        else:
            sampler_logprobs = _joined(samples, "rollout_log_probs", "log_probs")
            kl = state.term.estimate(log_probs, log_probs_base, old_logprobs=sampler_logprobs)
        if weights is not None:
            kl = kl * weights
        if samples:
            state.first_step.watch(kl)
        return kl

    def loss_function(self, original: Original, *, batch: Samples) -> Any:
        """With --allgather-cp, slime drops the logprobs of a rank that has no response, and adds 0 * logits.sum() so
        that every parameter has a gradient. Our stand-in for the logits doesn't reach the head's weight.
        """
        with patched(self, _through_head=None):
            result = self._loss_with_kl(original, batch)
            return result if self._through_head is None else (result[0] + self._through_head, *result[1:])

    def _loss_with_kl(self, original: Original, batch: Samples) -> Any:
        if self.state is None or self._placement is None:
            return original()
        self._logprobs = self._dense_kl = None
        module = sys.modules[_LOSS]
        # --recompute-loss-function takes the loss again in the backward pass, which needs the same micro-batch.
        checkpoint = functools.partial(
            module.checkpoint, context_fn=lambda: (contextlib.nullcontext(), patched(self, _micro_batch=batch))
        )
        with patched(self, _micro_batch=batch), patched(module, checkpoint=checkpoint):
            result = original()
        if batch.get("ref_log_probs"):
            self._observe(self.state, batch)
        self._dense_kl = None  # it holds the micro-batch's graph
        return result

    def _observe(self, state: RunState, samples: Samples) -> None:
        logprobs = Logprobs(
            current=torch.cat(self._logprobs) if self._logprobs else None,
            reference=torch.cat(samples["ref_log_probs"]),
            old=_joined(samples, "log_probs"),
            sampler=_joined(samples, "rollout_log_probs", "log_probs"),
        )
        if self._batch.policy_logprobs(logprobs) is None:
            if self.settings.kl_target is not None:
                raise ValueError("kl_target needs the policy's logprobs: the loss must call get_log_probs_and_entropy")
            return
        this_ranks_part = sys.modules[_CP].slice_log_prob_with_cp
        rows = zip(samples["loss_masks"], samples["total_lengths"], samples["response_lengths"], strict=True)
        seq_tokens = torch.cat([this_ranks_part(mask * mask.sum(), total, response) for mask, total, response in rows])
        estimator = functools.partial(sys.modules[_LOSS].compute_approx_kl, kl_loss_type=self._args.kl_loss_type)
        state.observe_micro_batch(
            self._batch,
            logprobs,
            seq_tokens != 0,
            host_estimator=estimator,
            dense_kl=self._dense_kl,
            seq_tokens=seq_tokens,
            domain_ids=self._planned(samples)[1],
            split_over_cp=True,
        )

    def train_one_step(self, original: Original, *, model: Any, data_iterator: Any) -> Any:
        state = self._state_of(model)
        if state is None:
            return original()
        self._batch.old_is_policy = not getattr(self._args, "keep_old_actor", False)
        with state.optimizer_step(self._batch, advice=_ADVICE), self._fused(state, data_iterator):
            losses, grad_norm = original()
        self._batch.count_step(updated=grad_norm is None or math.isfinite(grad_norm))
        if losses and self._placement is not None:
            losses.update(state.coef_metrics())
        return losses, grad_norm

    def train(self, original: Original, *, rollout_id: int, model: Any, data_iterator: Any) -> Any:
        state = self._state_of(model)
        if self._samples is not None:
            self._samples.check_unchanged(data_iterator[0].rollout_data)
        result = original()
        if state is not None and self._placement is not None:
            metrics = state.finish_batch(self._batch)
            announce(f"rollout {rollout_id}: {metrics}")
            self._set_coefficient(state)
        self._batch = RolloutBatch()
        self._samples = None
        rolling = None if state is None else state.rolling
        if rolling is not None and self._reset_interval and (rollout_id + 1) % self._reset_interval == 0:
            # slime resets now. Ours does too, unless it started late, as it does after a critic's warm-up.
            self._replaces_reference = rolling.source_step == rolling.step
        return result


PATCH_POINTS = [
    PatchPoint(_MODEL, "initialize_model_and_optimizer", SlimeHooks.initialize_model_and_optimizer),
    PatchPoint(_MODEL, "forward_only", SlimeHooks.forward_only),
    PatchPoint(_MODEL, "train_one_step", SlimeHooks.train_one_step),
    PatchPoint(_MODEL, "train", SlimeHooks.train),
    PatchPoint(_LOSS, "compute_advantages_and_returns", SlimeHooks.compute_advantages_and_returns),
    PatchPoint(_LOSS, "get_log_probs_and_entropy", SlimeHooks.get_log_probs_and_entropy, parameters=("with_entropy",)),
    PatchPoint(_LOSS, "compute_approx_kl", SlimeHooks.compute_approx_kl, parameters=("kl_loss_type",)),
    PatchPoint(_LOSS, "loss_function", SlimeHooks.loss_function),
    PatchPoint(_LOSS, "checkpoint", parameters=("context_fn",)),
    PatchPoint(
        _LOSS, "calculate_log_probs_and_entropy", parameters=("logits", "tokens", "with_entropy", "with_entropy_grad")
    ),
    PatchPoint(
        _LOSS,
        "_build_shifted_tokens",
        parameters=("T", "device", "unconcat_tokens", "total_lengths", "response_lengths", "allgather_cp"),
    ),
    PatchPoint(_CP, "slice_log_prob_with_cp", parameters=("total_length", "response_length")),
    PatchPoint(_BACKUPS, "_TensorBackuperNormal.backup", SlimeHooks.backup),
    PatchPoint(_BACKUPS, "_TensorBackuperNormal.restore", SlimeHooks.restore),
    *CHECKPOINT_PATCH_POINTS,
]
