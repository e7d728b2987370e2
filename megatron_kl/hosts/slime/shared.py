"""slime and its sibling miles share these hooks, which run inside their passes, advantages and loss."""

import abc
import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from megatron_kl._support import announce, patched
from megatron_kl.distributed import groups
from megatron_kl.hosts.common.hidden_rows import check_is_fused
from megatron_kl.hosts.common.megatron_checkpoints import CheckpointHooks
from megatron_kl.hosts.common.patch_points import Original, PatchPoint
from megatron_kl.hosts.common.rollout_batch import Logprobs, Phase, RolloutBatch
from megatron_kl.hosts.common.run_state import RunState
from megatron_kl.hosts.common.sample_plan import neutral_where_unscored
from megatron_kl.hosts.common.settings import kl_settings, sample_setting
from megatron_kl.hosts.slime import checks, head
from megatron_kl.hosts.slime.reference import ReferencePasses
from megatron_kl.hosts.slime.samples import PlannedSamples, Samples
from megatron_kl.mcore.head.deferred import DeferredHead

# The options that need the host's own head, each with a test of its arguments.
KEEP_OWN_HEAD: dict[str, Callable[[Any], bool]] = {
    "a custom --loss-type": lambda args: args.loss_type not in ("policy_loss", "sft_loss"),
    "--recompute-loss-function": lambda args: args.recompute_loss_function,
    "--overlap-moe-expert-parallel-comm": lambda args: getattr(args, "overlap_moe_expert_parallel_comm", False),
}


def _joined(samples: Samples, *names: str) -> Tensor | None:
    """Return the samples' values, end to end, under the first of `names` that has any."""
    return next((torch.cat(samples[name]) for name in names if samples.get(name)), None)


class SharedHooks(CheckpointHooks[RunState], abc.ABC):
    """Each public method wraps the function of its name. A critic's process has these hooks too, and no state.

    Attributes:
        loss_module: It names the module that has the host's `loss_function`.
        source_column: This column of a rollout batch has each sample's source, which users know as `source_name`.
    """

    loss_module: str
    source_column: str
    source_name: str
    keep_own_head: Mapping[str, Callable[[Any], bool]]

    def __init__(self, args: Any) -> None:
        super().__init__(checks.settings_of(args, host=self.host))
        self._args = args
        self._placement = self._find_placement()
        self._fuses: bool | None = None
        self._checks_advantages = self._placement == "reward" and bool(kl_settings(self.settings))
        # The host resets its own reference at this interval, and forgets that in a resume. Our copy resets too.
        scores_reference = self._placement is not None and getattr(args, "compute_advantages_and_returns", True)
        self._reset_interval = getattr(args, "ref_update_interval", None) if scores_reference else None
        self._replaces_reference = False  # whether ours is scored in place of the host's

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

    def _find_placement(self) -> str | None:
        """Return whether the host's KL is in the "loss" or in the "reward". With None, we leave its KL alone."""
        return checks.placement_of(self._args)

    @abc.abstractmethod
    def _check_actor(self) -> None:
        """Refuse the settings that can't act in this job."""

    @abc.abstractmethod
    def _replay_stage(self) -> Callable[[], contextlib.AbstractContextManager[object]]:
        """Return what brings the present stage of routing replay back, for a pass that runs later."""

    @abc.abstractmethod
    def _this_ranks_part(self, values: Tensor, samples: Samples, index: int) -> Tensor:
        """Return this context-parallel rank's part of `values`, which go with the response of sample `index`."""

    def _set_up_actor(self) -> None:
        """Refuse what can't act, and choose the head."""
        if self._fuses is None:
            self._check_actor()
            self._fuses = self.can_fuse({option: is_on(self._args) for option, is_on in self.keep_own_head.items()})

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
        """The host keeps no copy of a reference that ours replaces. The tag stays, so it still asks for the pass."""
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
        in_this_stage = self._replay_stage()

        def score(**changes: Any) -> Samples:
            with in_this_stage(), self._fused(state, data_iterator):
                return original(**changes)

        if store_prefix != "ref_" or state is None:
            return score()
        if sample_setting(self.settings):
            self._samples = PlannedSamples(
                state, data_iterator, num_microbatches, column=self.source_column, source_name=self.source_name
            )
            self._batch.plan = self._samples.plan
        results = ReferencePasses(score, data_iterator, plan=self._batch.plan, chunks=state.chunks)
        hosts_own = None if self._replaces_reference else state.reference
        if hosts_own is not None:
            with self._batch.running(Phase.REFERENCE):
                results.add_pass(hosts_own)

        def run_ours() -> Samples:
            for reference in state.references():
                if reference.rolling is None:
                    continue
                with state.reference_pass(self._batch, reference):
                    if reference is not hosts_own:  # whose swap only takes our snapshot
                        results.add_pass(reference)
            return results.columns(this_ranks_part=self._this_ranks_part)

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
            function = getattr(args, "custom_advantage_function_path", None) or args.advantage_estimator
            raise ValueError(
                f"megatron-kl's KL term didn't reach the advantages in the first step: {function} ignores it. "
                "Use --use-kl-loss."
            )
        self._checks_advantages = False

    def _scoring(
        self, deferred: DeferredHead, tokens: Sequence[Tensor], *, lay_out: head.LayOut
    ) -> tuple[Tensor, head.DenseScoring | None]:
        """Return which of a micro-batch's labels are in the loss, on the CPU, and what takes a dense divergence."""
        in_loss = lay_out([self._loss_masks[id(each)] for each in tokens]) != 0
        if self._samples is None or self._batch.phase not in (Phase.REFERENCE, Phase.TRAINING):
            return in_loss, None
        scored = torch.ones_like(in_loss) if head.scores_every_token(self._args) else in_loss
        return in_loss, self._samples.dense_scoring(deferred, tokens, lay_out=lay_out, scored=scored)

    def _keep_head_in_graph(self, logprobs: Tensor) -> None:
        """With --allgather-cp, the host drops the logprobs of a rank that has no response, and adds 0 * logits.sum() so
        that every parameter has a gradient. Our stand-in for the logits doesn't reach the head's weight.
        """
        if self._args.allgather_cp and logprobs.requires_grad:
            self._through_head = logprobs[:0].sum()

    def _planned(self, samples: Samples) -> tuple[Tensor, Tensor] | tuple[None, None]:
        return (None, None) if self._samples is None or not samples else self._samples.for_each_token(samples)

    def _kl_term(self, original: Original, *, log_probs: Tensor, log_probs_base: Tensor) -> Tensor:
        """Run in place of the host's `compute_approx_kl`, where that takes the KL to the reference."""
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
        with patched(self, _through_head=None):
            result = self._loss_with_kl(original, batch)
            return result if self._through_head is None else (result[0] + self._through_head, *result[1:])

    @contextlib.contextmanager
    def _taking_loss(self, batch: Samples) -> Iterator[None]:
        with patched(self, _micro_batch=batch):
            yield

    def _loss_with_kl(self, original: Original, batch: Samples) -> Any:
        if self.state is None or self._placement is None:
            return original()
        self._logprobs = self._dense_kl = None
        module = sys.modules[self.loss_module]
        hosts_checkpoint = module.checkpoint

        def checkpoint(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
            """--recompute-loss-function takes the loss again in the backward pass, on the same micro-batch."""
            return hosts_checkpoint(self._taking_loss(batch)(function), *arguments, **options)

        with self._taking_loss(batch), patched(module, checkpoint=checkpoint):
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
        masks = enumerate(samples["loss_masks"])
        seq_tokens = torch.cat([self._this_ranks_part(mask * mask.sum(), samples, index) for index, mask in masks])
        hosts_formula = sys.modules[self.loss_module].compute_approx_kl
        state.observe_micro_batch(
            self._batch,
            logprobs,
            seq_tokens != 0,
            host_estimator=functools.partial(hosts_formula, kl_loss_type=self._args.kl_loss_type),
            dense_kl=self._dense_kl,
            seq_tokens=seq_tokens,
            domain_ids=self._planned(samples)[1],
            split_over_cp=True,
        )

    def _take_step(self, original: Original, *, model: Any, data_iterator: Any, updated: Callable[[Any], bool]) -> Any:
        """Run the host's `train_one_step`. Given its result, `updated` says whether the weights have moved."""
        state = self._state_of(model)
        if state is None:
            return original()
        self._batch.old_is_policy = not getattr(self._args, "keep_old_actor", False)
        advice = f"a custom loss must add args.kl_loss_coef times {self.host}'s compute_approx_kl, of args.kl_loss_type"
        with state.optimizer_step(self._batch, advice=advice), self._fused(state, data_iterator):
            result = original()
        self._batch.count_step(updated=updated(result))
        losses = result[0]
        if losses and self._placement is not None:
            losses.update(state.coef_metrics())
        return result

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
            # The host resets now. Ours does too, unless it started late, as it does after a critic's warm-up.
            self._replaces_reference = rolling.source_step == rolling.step
        return result


def shared_patch_points(hooks: type[SharedHooks]) -> list[PatchPoint]:
    """Return those that both hosts have, with the methods of `hooks`."""
    model = f"{hooks.host}.backends.megatron_utils.model"
    backups = f"{hooks.host}.utils.tensor_backper"
    return [
        PatchPoint(model, "initialize_model_and_optimizer", hooks.initialize_model_and_optimizer),
        PatchPoint(model, "forward_only", hooks.forward_only),
        PatchPoint(model, "train", hooks.train),
        PatchPoint(hooks.loss_module, "compute_advantages_and_returns", hooks.compute_advantages_and_returns),
        PatchPoint(hooks.loss_module, "loss_function", hooks.loss_function),
        PatchPoint(hooks.loss_module, "checkpoint"),
        PatchPoint(backups, "_TensorBackuperNormal.backup", hooks.backup),
        PatchPoint(backups, "_TensorBackuperNormal.restore", hooks.restore),
    ]
