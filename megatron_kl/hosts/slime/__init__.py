"""slime: the fused head in all three passes, and a coefficient and reference that survive a resume.

    --custom-megatron-init-path megatron_kl.hosts.slime.install --custom-config-path kl.yaml

where kl.yaml has a mapping `megatron_kl` of settings.
"""

import contextlib
import dataclasses
import functools
import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_kl._support import announce, patched
from megatron_kl.flags import flag
from megatron_kl.hosts.common.hooks import read_settings
from megatron_kl.hosts.common.megatron_hooks import CHECKPOINT_SEAMS, MegatronHooks, check_checkpoint_format
from megatron_kl.hosts.common.run_state import (
    RunState,
    check_coefficient,
    check_for_rl_host,
    host_term,
    reference_settings,
    term_settings,
)
from megatron_kl.hosts.common.seams import Adapter, Original, Seam
from megatron_kl.hosts.slime import head
from megatron_kl.rl.kl_term import KLTerm
from megatron_kl.rl.schedules import make_schedule
from megatron_kl.settings import HostSettings

_MODEL = "slime.backends.megatron_utils.model"
_LOSS = "slime.backends.megatron_utils.loss"
_CP = "slime.backends.megatron_utils.cp_utils"
_REPLAY_STAGE = "ROUTING_REPLAY_STAGE"
# The options that need slime's own head, each with a test of its arguments.
KEEP_OWN_HEAD: dict[str, Callable[[Any], bool]] = {
    "a custom --loss-type": lambda args: args.loss_type not in ("policy_loss", "sft_loss"),
    "--recompute-loss-function": lambda args: args.recompute_loss_function,
    "--overlap-moe-expert-parallel-comm": lambda args: getattr(args, "overlap_moe_expert_parallel_comm", False),
}


class _ScoringPass(NamedTuple):
    forward_only: Original
    arguments: dict[str, Any]
    replay_stage: str | None


def _settings(args: Any) -> HostSettings:
    given = getattr(args, "megatron_kl", None) or {}
    settings = read_settings("megatron_kl in --custom-config-path", given.items())
    if getattr(args, "ref_update_interval", None) and (args.use_kl_loss or args.kl_coef != 0):
        if make_schedule(settings).chosen():
            raise ValueError("--ref-update-interval conflicts with megatron-kl's reference schedule: choose one")
        settings = dataclasses.replace(settings, kl_ref_reset_interval=args.ref_update_interval)
    check_for_rl_host(settings, "slime")
    return settings


def _replay(arguments: dict[str, Any]) -> head.Replay | None:
    """From the arguments of `get_log_probs_and_entropy`."""
    if arguments.get("top_p_token_ids") is None or arguments.get("top_p_token_offsets") is None:
        return None

    def lay_out(tokens: Sequence[Tensor]) -> Tensor:
        return sys.modules[_LOSS]._build_shifted_tokens(
            T=arguments["logits"].shape[1],
            device=torch.device("cpu"),
            unconcat_tokens=tokens,
            total_lengths=arguments["total_lengths"],
            response_lengths=arguments["response_lengths"],
            allgather_cp=arguments["args"].allgather_cp,
        )

    return head.Replay(
        token_ids=arguments["top_p_token_ids"],
        offsets=arguments["top_p_token_offsets"],
        total_lengths=arguments["total_lengths"],
        response_lengths=arguments["response_lengths"],
        lay_out=lay_out,
    )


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


class _Hooks(MegatronHooks[RunState]):
    """Each public method wraps the function of its name. A critic's process has these hooks too, and no state."""

    host = "slime"

    def __init__(self, args: Any) -> None:
        settings = _settings(args)
        super().__init__(settings)
        in_reward = args.kl_coef != 0
        self._args = args
        self._uses_kl = args.use_kl_loss or in_reward
        self._coefficient = "kl_coef" if in_reward else "kl_loss_coef"
        self._term: KLTerm | None = None
        self._fuses = False
        self._postponed: _ScoringPass | None = None
        self._reference_pass: _ScoringPass | None = None  # kept until the old policy's pass has run
        self._measured = False  # whether the controller has seen this rollout batch
        self._logprobs: list[Tensor] = []  # of the latest micro-batch
        self._updated = False
        self._is_set_up = False
        if not getattr(
            args, "use_critic", False
        ):  # otherwise the role isn't known yet, and a critic's arguments differ
            self._set_up_actor()

    def _set_up_actor(self) -> None:
        """Refuse what can't act, and choose the head."""
        if self._is_set_up:
            return
        args = self._args
        settings = self.settings
        in_reward = args.kl_coef != 0
        given = [*term_settings(settings), *reference_settings(settings)]
        if given and not self._uses_kl:
            raise ValueError(f"megatron-kl's {given[0]} needs slime's --use-kl-loss, or its --kl-coef above 0")
        check_coefficient(settings, host_coef=getattr(args, self._coefficient), host_option=flag(self._coefficient))
        check_checkpoint_format(args)
        if settings.kl_off_policy_ratio is not None:
            if in_reward:
                raise ValueError("kl_off_policy_ratio only applies to --use-kl-loss")
            args.use_unbiased_kl = settings.kl_off_policy_ratio
        # slime passes the ratio on exactly when it is wanted.
        self._term = host_term(settings, placement="reward" if in_reward else "loss", host_ratio=True)
        self._fuses = self.can_fuse({option: is_on(args) for option, is_on in KEEP_OWN_HEAD.items()})
        self._is_set_up = True

    def initialize_model_and_optimizer(self, original: Original, **arguments: Any) -> Any:
        if arguments.get("role", "actor") == "actor":
            self._set_up_actor()
        result = original(**arguments)
        self._state_of(result[0])  # now, so that a fault or a lack of memory doesn't wait for the first rollout
        return result

    def _state_of(self, model: Any) -> RunState | None:
        """The actor's state, made when its model is first seen."""
        if getattr(model[0], "role", "actor") != "actor":
            return None
        if self.state is None:
            self._set_up_actor()
            state = self.adopt(RunState(model, self.settings, host_coef=getattr(self._args, self._coefficient)))
            setattr(self._args, self._coefficient, state.controller.value)
            if self._fuses:
                state.take_over_head()
        return self.state

    def _fused(self, state: RunState | None) -> contextlib.AbstractContextManager[None]:
        if state is None or state.deferred is None:
            return contextlib.nullcontext()
        return state.deferred.holding_back()

    def forward_only(self, original: Original, **arguments: Any) -> Any:
        state = self._state_of(arguments["model"])
        prefix = arguments.get("store_prefix", "")
        if state is not None and prefix == "":
            self._reference_pass = None
        if state is not None and prefix == "ref_":
            self._reference_pass = _ScoringPass(original, arguments, replay_stage=os.environ.get(_REPLAY_STAGE))
            if state.rolling is not None:
                # The model now holds slime's own reference. Ours is swapped in once the policy is back.
                self._postponed = self._reference_pass
                return {}
        with self._fused(state):
            return original(**arguments)

    def compute_advantages_and_returns(self, original: Original, args: Any, rollout_data: Any) -> Any:
        postponed = self._postponed
        self._postponed = None
        if postponed is not None:
            assert self.state is not None
            with _routing_replay_stage(postponed.replay_stage), self.state.reference_pass(), self._fused(self.state):
                rollout_data.update(postponed.forward_only(**postponed.arguments))
        self._measured = self._measure_without_dropout(rollout_data)
        return original(args, rollout_data)

    def _measure_without_dropout(self, rollout_data: dict[str, Any]) -> bool:
        """Where slime skips the old policy's pass, run one for the controller alone. Returns whether it did."""
        like = self._reference_pass
        self._reference_pass = None
        state = self.state
        if like is None or state is None or self._args.use_rollout_logprobs or not state.adapts_under_dropout():
            return False
        with _routing_replay_stage(like.replay_stage), state.chunks.scoring(), self._fused(state):
            scored = like.forward_only(**{**like.arguments, "store_prefix": ""})
        if scored:  # on the last stage
            self._observe({**rollout_data, **scored})
        return True

    def get_log_probs_and_entropy(self, original: Original, **arguments: Any) -> Any:
        deferred = None if self.state is None else self.state.deferred
        if deferred is not None and deferred.held is not None:
            score = functools.partial(head.score, deferred, self._args, _replay(arguments))
            arguments.update(top_p_token_ids=None, top_p_token_offsets=None)  # or slime builds a mask [T, V/tp]
            with patched(sys.modules[_LOSS], calculate_log_probs_and_entropy=score):
                result = original(**arguments)
        else:
            result = original(**arguments)
        _, per_sample = result
        self._logprobs = [values.detach() for values in per_sample["log_probs"]]
        return result

    def compute_approx_kl(self, original: Original, **arguments: Any) -> Tensor:
        if self._term is None:
            return original(**arguments)
        logprobs = arguments["log_probs"]
        ratio = arguments.get("importance_ratio")
        old_logprobs = None if ratio is None else logprobs - ratio.log()
        return self._term.estimate(logprobs, arguments["log_probs_base"], old_logprobs=old_logprobs)

    def loss_function(self, original: Original, **arguments: Any) -> Any:
        result = original(**arguments)
        batch = arguments["batch"]
        measures = self._uses_kl and not self._measured and self._args.loss_type != "value_loss"
        if measures and batch.get("ref_log_probs"):
            self._observe(batch)
        return result

    def _observe(self, batch: dict[str, Any]) -> None:
        assert self.state is not None
        # Without an old policy's pass there is one optimizer step, or else the sampler's logprobs are the old ones.
        sampler = batch.get("rollout_log_probs") if self._args.use_rollout_logprobs else None
        start = torch.cat(batch.get("log_probs") or sampler or self._logprobs)
        reference = torch.cat(batch["ref_log_probs"])
        kl = sys.modules[_LOSS].compute_approx_kl(start, reference, self._args.kl_loss_type)
        this_ranks_part = sys.modules[_CP].slice_log_prob_with_cp
        samples = zip(batch["loss_masks"], batch["total_lengths"], batch["response_lengths"], strict=True)
        seq_tokens = torch.cat(
            [this_ranks_part(mask * mask.sum(), total, response) for mask, total, response in samples]
        )
        self.state.observe(kl, seq_tokens != 0, seq_tokens=seq_tokens, log_ratio=start - reference, split_over_cp=True)

    def train_one_step(self, original: Original, **arguments: Any) -> Any:
        state = self._state_of(arguments["model"])
        with self._fused(state):
            losses, grad_norm = original(**arguments)
        self._updated |= grad_norm is None or math.isfinite(grad_norm)
        if state is not None and losses and self._uses_kl:
            losses["kl/coef"] = state.controller.value
        return losses, grad_norm

    def train(self, original: Original, **arguments: Any) -> Any:
        state = self._state_of(arguments["model"])
        self._updated = False
        result = original(**arguments)
        if state is not None and self._uses_kl:
            metrics = state.finish(updated=self._updated)
            announce(f"rollout {arguments['rollout_id']}: {metrics}")
            setattr(self._args, self._coefficient, state.controller.value)
        return result


ADAPTER: Adapter[_Hooks] = Adapter(
    _Hooks.host,
    tested=("commit 624b824a8",),
    seams=[
        Seam(_MODEL, "initialize_model_and_optimizer", "args role", _Hooks.initialize_model_and_optimizer),
        Seam(_MODEL, "forward_only", "model store_prefix", _Hooks.forward_only),
        Seam(_MODEL, "train_one_step", "model", _Hooks.train_one_step),
        Seam(_MODEL, "train", "rollout_id model", _Hooks.train),
        Seam(_LOSS, "compute_advantages_and_returns", "args rollout_data", _Hooks.compute_advantages_and_returns),
        Seam(
            _LOSS,
            "get_log_probs_and_entropy",
            "logits args total_lengths response_lengths with_entropy top_p_token_ids top_p_token_offsets",
            _Hooks.get_log_probs_and_entropy,
        ),
        Seam(
            _LOSS,
            "compute_approx_kl",
            "log_probs log_probs_base kl_loss_type importance_ratio",
            _Hooks.compute_approx_kl,
        ),
        Seam(_LOSS, "loss_function", "batch logits", _Hooks.loss_function),
        Seam(_LOSS, "calculate_log_probs_and_entropy", "logits tokens with_entropy with_entropy_grad"),
        Seam(_LOSS, "_build_shifted_tokens", "T device unconcat_tokens total_lengths response_lengths allgather_cp"),
        Seam(_CP, "slice_log_prob_with_cp", "total_length response_length"),
        *CHECKPOINT_SEAMS,
    ],
)


def install(args: Any) -> None:
    """The function for slime's --custom-megatron-init-path. `args` are slime's."""
    ADAPTER.install(ADAPTER.hooks or _Hooks(args))


def uninstall() -> None:
    """Give slime its own functions back."""
    ADAPTER.uninstall()
