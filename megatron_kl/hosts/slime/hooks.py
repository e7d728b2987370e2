"""What the adapter does inside slime's passes, advantages and loss."""

import contextlib
import dataclasses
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
from megatron_kl.hosts.common.megatron_hooks import CHECKPOINT_SEAMS, MegatronHooks, check_checkpoint_format
from megatron_kl.hosts.common.noise import refuse_known_noise
from megatron_kl.hosts.common.run_state import RunState, host_term, kl_settings, measure_samples, reference_settings
from megatron_kl.hosts.common.seams import Original, Seam
from megatron_kl.hosts.slime import checks, head
from megatron_kl.rl.kl_term import KLTerm

_MODEL = "slime.backends.megatron_utils.model"
_LOSS = "slime.backends.megatron_utils.loss"
_CP = "slime.backends.megatron_utils.cp_utils"
_REPLAY_STAGE = "ROUTING_REPLAY_STAGE"
_NOT_IN_THE_LOSS = "a custom loss must add args.kl_loss_coef times slime's compute_approx_kl"
# The options that need slime's own head, each with a test of its arguments.
KEEP_OWN_HEAD: dict[str, Callable[[Any], bool]] = {
    "a custom --loss-type": lambda args: args.loss_type not in ("policy_loss", "sft_loss"),
    "--recompute-loss-function": lambda args: args.recompute_loss_function,
    "--overlap-moe-expert-parallel-comm": lambda args: getattr(args, "overlap_moe_expert_parallel_comm", False),
}
Batch = dict[str, Any]  # slime's lists, with an entry for each sample


@dataclasses.dataclass
class _Rollout:
    """slime scores the reference and perhaps the old policy, takes the advantages, and then its optimizer steps."""

    postponed_pass: Callable[[], Batch] | None = None  # the reference's, until the model holds the policy again
    steps: int = 0
    updated: bool = False
    micro_batch: Batch | None = None  # while its loss is being taken
    logprobs: list[Tensor] | None = None  # of the latest micro-batch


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


def _joined(batch: Batch, *names: str) -> Tensor | None:
    """The samples' values, end to end, under the first of `names` that has any."""
    return next((torch.cat(batch[name]) for name in names if batch.get(name)), None)


class SlimeHooks(MegatronHooks[RunState]):
    """Each public method wraps the function of its name. A critic's process has these hooks too, and no state."""

    host = "slime"

    def __init__(self, args: Any) -> None:
        super().__init__(checks.settings_of(args))
        self._args = args
        self._in_reward = args.kl_coef != 0
        self._uses_kl = args.use_kl_loss or self._in_reward
        self._wants_kl = bool(kl_settings(self.settings))
        self._advantages_are_checked = not (self._wants_kl and self._in_reward)
        self._coefficient = checks.coefficient_name(args)
        # slime resets its own reference at this interval, and forgets that in a resume. Our copy fills the gap.
        scores_reference = self._uses_kl and getattr(args, "compute_advantages_and_returns", True)
        self._reset_interval = getattr(args, "ref_update_interval", None) if scores_reference else None
        self._slime_has_reset = False
        self._term: KLTerm | None = None
        self._fuses: bool | None = None
        self._rollout = _Rollout()
        self._loss_masks: dict[int, Tensor] = {}  # of the running pass, so that it can count tokens with no sync
        # With a critic the role isn't known yet, and a critic's arguments differ.
        if not getattr(args, "use_critic", False):
            self._set_up_actor()

    def _set_up_actor(self) -> None:
        """Refuse what can't act, and choose the head."""
        if self._fuses is not None:
            return
        args = self._args
        checks.check_actor(args, self.settings)
        if self.settings.kl_target is not None or reference_settings(self.settings):
            check_checkpoint_format(args)
        self._term = host_term(self.settings, placement="reward" if self._in_reward else "loss")
        self._fuses = self.can_fuse({option: is_on(args) for option, is_on in KEEP_OWN_HEAD.items()})

    def initialize_model_and_optimizer(self, original: Original, *, args: Any, role: str = "actor") -> Any:
        if role == "actor":
            self._set_up_actor()
        result = original(args=args, role=role)
        self._state_of(result[0])  # now, so that a fault or a lack of memory doesn't wait for the first rollout
        return result

    def _state_of(self, model: Any) -> RunState | None:
        """The actor's state, made when its model is first seen."""
        if getattr(model[0], "role", "actor") != "actor":
            return None
        if self.state is None:
            self._set_up_actor()
            settings = self.settings
            if self._reset_interval:
                settings = dataclasses.replace(settings, kl_ref_reset_interval=self._reset_interval)
            host_coef = getattr(self._args, self._coefficient)
            state = RunState(model, settings, host_coef=host_coef, checks_loss=self._wants_kl and not self._in_reward)
            if self._wants_kl:
                refuse_known_noise(state.chunks, in_loss=not self._in_reward)
            self.adopt(state)
            setattr(self._args, self._coefficient, state.controller.value)
            if self._fuses:
                state.take_over_head()
        return self.state

    @contextlib.contextmanager
    def _fused(self, state: RunState | None, data_iterator: Any) -> Iterator[None]:
        if state is None or state.deferred is None:
            yield
            return
        self._loss_masks = head.loss_masks_on_host(data_iterator[0].rollout_data)
        with state.deferred.holding_back():
            yield

    def forward_only(
        self, original: Original, *, model: Any, data_iterator: Any, store_prefix: str = "", **others: Any
    ) -> Batch:
        state = self._state_of(model)
        stage = os.environ.get(_REPLAY_STAGE)

        def score() -> Batch:
            with _routing_replay_stage(stage), self._fused(state, data_iterator):
                return original(model=model, data_iterator=data_iterator, store_prefix=store_prefix, **others)

        if store_prefix != "ref_" or state is None or state.rolling is None:
            return score()
        if self._reset_interval and (self._slime_has_reset or not self._has_resumed_a_reset(state)):
            self._rollout.postponed_pass = dict  # it only takes our snapshot
            return score()
        # The model now holds slime's own reference. Ours is swapped in once the policy is back.
        self._rollout.postponed_pass = score
        return {}

    def _has_resumed_a_reset(self, state: RunState) -> bool:
        assert state.rolling is not None
        return self.resumed_from is not None and bool(state.rolling.source_step)

    def compute_advantages_and_returns(self, original: Original, *, args: Any, rollout_data: Batch) -> None:
        state = self.state
        if state is not None and self._rollout.postponed_pass is not None:
            with state.reference_pass():
                rollout_data.update(self._rollout.postponed_pass())
            self._rollout.postponed_pass = None
        if state is None or self._advantages_are_checked:
            original(args, rollout_data)
            return
        # Once, the advantages are also taken against another reference. If they stay the same, they have no KL.
        other = {name: list(value) if isinstance(value, list) else value for name, value in rollout_data.items()}
        samples = enumerate(other.get("ref_log_probs") or [])
        other["ref_log_probs"] = [values - 1 - index % 3 for index, values in samples]
        with patched(args, kl_coef=1.0), torch.random.fork_rng([]):
            original(args, other)
        original(args, rollout_data)
        pairs = zip(rollout_data.get("advantages", []), other.get("advantages", []), strict=True)
        differs = any(not torch.equal(*pair) for pair in pairs)
        if not any(groups.gather_objects(differs, state.chunks.world)):
            raise ValueError(
                "megatron-kl's KL term didn't reach the advantages in the first step: "
                f"{args.custom_advantage_function_path or args.advantage_estimator} ignores it. Use --use-kl-loss."
            )
        self._advantages_are_checked = True

    def get_log_probs_and_entropy(
        self,
        original: Original,
        *,
        logits: Tensor,
        args: Any,
        unconcat_tokens: Sequence[Tensor],
        total_lengths: Sequence[int],
        response_lengths: Sequence[int],
        top_p_token_ids: Sequence[head.Integers] | None = None,
        top_p_token_offsets: Sequence[head.Integers] | None = None,
        **others: Any,
    ) -> Any:
        lengths: dict[str, Any] = {"total_lengths": total_lengths, "response_lengths": response_lengths}
        others["unconcat_tokens"] = unconcat_tokens
        deferred = None if self.state is None else self.state.deferred
        if deferred is None or deferred.held is None:
            sets = {"top_p_token_ids": top_p_token_ids, "top_p_token_offsets": top_p_token_offsets}
            result = original(logits, args=args, **lengths, **sets, **others)
        else:

            def lay_out(samples: Sequence[Tensor]) -> Tensor:
                """This rank's labels, on the host."""
                return sys.modules[_LOSS]._build_shifted_tokens(
                    T=logits.shape[1],
                    device=torch.device("cpu"),
                    unconcat_tokens=samples,
                    allgather_cp=args.allgather_cp,
                    **lengths,
                )

            num_in_loss = int(lay_out([self._loss_masks[id(tokens)] for tokens in unconcat_tokens]).sum())
            replay = None
            if top_p_token_ids is not None and top_p_token_offsets is not None:
                replay = head.Replay(token_ids=top_p_token_ids, offsets=top_p_token_offsets, lay_out=lay_out, **lengths)
            # slime isn't given the sets, or it would build a mask [T, V/tp] of them.
            score = functools.partial(head.score, deferred, self._args, replay, num_in_loss=num_in_loss)
            with patched(sys.modules[_LOSS], calculate_log_probs_and_entropy=score):
                result = original(logits, args=args, **lengths, **others)
        _, per_sample = result
        self._rollout.logprobs = [values.detach() for values in per_sample["log_probs"]]
        return result

    def compute_approx_kl(
        self, original: Original, *, log_probs: Tensor, log_probs_base: Tensor, **others: Any
    ) -> Tensor:
        batch = self._rollout.micro_batch
        if self._term is None:
            kl = original(log_probs=log_probs, log_probs_base=log_probs_base, **others)
        else:
            sampler_logprobs = None if batch is None else _joined(batch, "rollout_log_probs", "log_probs")
            kl = self._term.estimate(log_probs, log_probs_base, old_logprobs=sampler_logprobs)
        if batch is not None and self.state is not None:
            self.state.first_step.watch(kl)
        return kl

    def loss_function(self, original: Original, *, batch: Batch, **others: Any) -> Any:
        if self.state is None or not self._uses_kl:
            return original(batch=batch, **others)
        rollout = self._rollout
        rollout.logprobs = None
        module = sys.modules[_LOSS]
        # --recompute-loss-function takes the loss again in the backward pass, which needs the same micro-batch.
        checkpoint = functools.partial(
            module.checkpoint, context_fn=lambda: (contextlib.nullcontext(), patched(rollout, micro_batch=batch))
        )
        with patched(rollout, micro_batch=batch), patched(module, checkpoint=checkpoint):
            result = original(batch=batch, **others)
        if batch.get("ref_log_probs"):
            self._observe(self.state, batch)
        return result

    def _observe(self, state: RunState, batch: Batch) -> None:
        """The policy's KL: from the old policy's pass where that had the current weights, or else from this pass."""
        scored = None if getattr(self._args, "keep_old_actor", False) else _joined(batch, "log_probs")
        trained = torch.cat(self._rollout.logprobs) if self._rollout.logprobs else None
        logprobs = trained if scored is None else scored
        if logprobs is None:
            if self.settings.kl_target is not None:
                raise ValueError("kl_target needs the policy's logprobs: the loss must call get_log_probs_and_entropy")
            return
        ref_logprobs = torch.cat(batch["ref_log_probs"])
        measured = measure_samples(
            state.controller,
            sys.modules[_LOSS].compute_approx_kl(logprobs, ref_logprobs, self._args.kl_loss_type),
            logprobs=logprobs,
            ref_logprobs=ref_logprobs,
            sampler_logprobs=_joined(batch, "rollout_log_probs", "log_probs"),
        )
        this_ranks_part = sys.modules[_CP].slice_log_prob_with_cp
        samples = zip(batch["loss_masks"], batch["total_lengths"], batch["response_lengths"], strict=True)
        seq_tokens = torch.cat(
            [this_ranks_part(mask * mask.sum(), total, response) for mask, total, response in samples]
        )
        state.show(measured, seq_tokens != 0, seq_tokens=seq_tokens, split_over_cp=True)
        state.first_step.count(seq_tokens, logprobs=trained, old_logprobs=scored if self._rollout.steps == 0 else None)

    def train_one_step(self, original: Original, *, model: Any, data_iterator: Any, **others: Any) -> Any:
        state = self._state_of(model)
        if state is None:
            return original(model=model, data_iterator=data_iterator, **others)
        with state.first_step.checking(cause=_NOT_IN_THE_LOSS), self._fused(state, data_iterator):
            losses, grad_norm = original(model=model, data_iterator=data_iterator, **others)
        self._rollout.steps += 1
        self._rollout.updated |= grad_norm is None or math.isfinite(grad_norm)
        if losses and self._uses_kl:
            losses["kl/coef"] = state.controller.value
        return losses, grad_norm

    def train(self, original: Original, *, rollout_id: int, model: Any, **others: Any) -> Any:
        state = self._state_of(model)
        rollout = self._rollout = _Rollout()
        result = original(rollout_id=rollout_id, model=model, **others)
        if state is not None and self._uses_kl:
            metrics = state.finish(updated=rollout.updated)
            announce(f"rollout {rollout_id}: {metrics}")
            setattr(self._args, self._coefficient, state.controller.value)
        if self._reset_interval and (rollout_id + 1) % self._reset_interval == 0:
            self._slime_has_reset = True
        return result


SEAMS = [
    Seam(_MODEL, "initialize_model_and_optimizer", "args role", SlimeHooks.initialize_model_and_optimizer),
    Seam(_MODEL, "forward_only", "model data_iterator store_prefix", SlimeHooks.forward_only),
    Seam(_MODEL, "train_one_step", "model data_iterator", SlimeHooks.train_one_step),
    Seam(_MODEL, "train", "rollout_id model", SlimeHooks.train),
    Seam(_LOSS, "compute_advantages_and_returns", "args rollout_data", SlimeHooks.compute_advantages_and_returns),
    Seam(
        _LOSS,
        "get_log_probs_and_entropy",
        "logits args unconcat_tokens total_lengths response_lengths top_p_token_ids top_p_token_offsets",
        SlimeHooks.get_log_probs_and_entropy,
    ),
    Seam(_LOSS, "compute_approx_kl", "log_probs log_probs_base kl_loss_type", SlimeHooks.compute_approx_kl),
    Seam(_LOSS, "loss_function", "batch logits", SlimeHooks.loss_function),
    Seam(_LOSS, "checkpoint", "context_fn"),
    Seam(_LOSS, "calculate_log_probs_and_entropy", "logits tokens with_entropy with_entropy_grad"),
    Seam(_LOSS, "_build_shifted_tokens", "T device unconcat_tokens total_lengths response_lengths allgather_cp"),
    Seam(_CP, "slice_log_prob_with_cp", "total_length response_length"),
    *CHECKPOINT_SEAMS,
]
