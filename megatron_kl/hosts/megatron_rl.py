"""Megatron RL: sharded logprobs at the sampling temperature, with our estimators, controllers and references.

`megatron_lm` installs this when it finds --perform-rl-step.
"""

import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_kl._support import patched, warn_once
from megatron_kl.hosts.common.run_state import RunState, check_coefficient, check_for_rl_host, host_term
from megatron_kl.hosts.common.seams import Adapter, Original, Seam, SeamError
from megatron_kl.mcore.model.request import Request
from megatron_kl.ops import groups
from megatron_kl.ops.divergences import REVERSE_KL
from megatron_kl.ops.estimators import kl_estimate
from megatron_kl.rl.sequences import Sequences
from megatron_kl.settings import HostSettings

_HOST = "Megatron RL"
_MODULE = "megatron.rl.rl_utils"


class _Measured(NamedTuple):
    """A micro-batch's KL, for the controller."""

    kl: Tensor
    log_ratio: Tensor | None
    sequences: Sequences


class Run(RunState):
    """The state of a Megatron RL run, with a method for each function that is wrapped."""

    def __init__(self, args: Any, model: Any, settings: HostSettings) -> None:
        check_for_rl_host(settings, _HOST, allow_dense=True)
        check_coefficient(settings, host_coef=args.grpo_kl_beta, host_option="--grpo-kl-beta")
        super().__init__(model, settings, host_coef=args.grpo_kl_beta)
        self._args = args
        self._term = host_term(settings, placement="loss")
        self._passes = 0  # scoring passes of this rollout batch so far: the old policy's, then the reference's
        self._in_reference = False
        self._trained = 0  # optimizer steps of this rollout batch so far
        self._updated = False
        self._dense_kl: Tensor | None = None  # of the latest micro-batch
        self._measured: _Measured | None = None
        self.chunks.check_forward_is_called()
        self._head = self.take_over_head()
        if self._term is not None and self._term.dense and groups.size(self.chunks.cp) > 1:
            raise ValueError(f"kl_estimator {self._term.estimator} can't be taken here, because of context parallelism")
        self._measures_in_training = self._can_measure_in_training()
        if 0 < args.rl_default_top_p < 1 or args.rl_default_top_k > 0:
            warn_once(
                "Rollouts are sampled with top-p or top-k, but scored over the whole vocabulary, as Megatron RL does."
            )

    def _can_measure_in_training(self) -> bool:
        """A dense divergence exists only in the training pass, whose dropout mustn't reach the controller."""
        if self._term is None or not self._term.dense:
            return False
        if not self.adapts_under_dropout():
            return True
        if self._term.estimator != REVERSE_KL:
            raise ValueError(
                f"kl_target can't steer kl_estimator {self._term.estimator} here, because it is measured in the "
                "training pass, and dropout or router jitter would read as drift. Switch those off, or use full."
            )
        warn_once("The training pass has dropout, so kl/mean and the controller take k3 from the scoring passes.")
        return False

    def prepare(self, original: Original, **arguments: Any) -> Any:
        self._passes = 0
        self._trained = 0
        self._updated = False
        if self.rolling is not None:
            # The host's own swap then changes nothing.
            arguments["ref_state_dict"] = self.chunks.wrapped[0].state_dict()
        result = original(**arguments)
        if self._passes != 2:
            raise SeamError(f"Megatron RL ran {self._passes} scoring passes, not the old policy's and the reference's")
        return result

    def scoring_pass(self, original: Original, **arguments: Any) -> Any:
        self._passes += 1
        arguments["dtype"] = torch.float32
        if self._passes != 2:
            return original(**arguments)
        with self.reference_pass(), patched(self, _in_reference=True):
            return original(**arguments)

    def logprobs(self, original: Original, **arguments: Any) -> Any:
        term = self._term
        tokens = arguments["tokens"]

        def score(stand_in: Tensor, labels: Tensor) -> Tensor:
            request = Request(labels=labels, temperature=self._args.rl_default_temperature)
            if term is not None and term.dense and not arguments.get("no_grad"):
                scores = self.score_against_teacher(stand_in, request, tokens=tokens, term=term)
                self._dense_kl = scores.kl
                return scores.logprobs
            if term is not None and term.dense and self._in_reference:
                self.keep_teacher(tokens)
            return self._head.score_slice(stand_in, request).logprobs

        with self._head.holding_back(row_numbers=True), patched(sys.modules[_MODULE], selective_log_softmax=score):
            return original(**arguments)

    def loss(self, original: Original, **arguments: Any) -> Any:
        logprobs = arguments["current_logprobs"]
        old_logprobs = arguments["old_logprobs"]
        ref_logprobs = arguments["ref_logprobs"]
        sequences = Sequences.of(logprobs, _boundaries(arguments))
        log_ratio = old_logprobs - ref_logprobs
        by_k3 = _Measured(kl_estimate(old_logprobs, ref_logprobs, "k3"), log_ratio, sequences)
        if self._term is None:
            self._measured = by_k3
            return original(**{**arguments, "kl_beta": self.controller.value})
        if self._term.dense:
            assert self._dense_kl is not None
            kl = self._dense_kl
            self._measured = _Measured(kl.detach(), None, sequences) if self._measures_in_training else by_k3
        else:
            kl = self._term.estimate(logprobs, ref_logprobs, old_logprobs=old_logprobs)
            self._measured = _Measured(self._term.estimate(old_logprobs, ref_logprobs), log_ratio, sequences)
        # The host's own term is made 0, and not just weighted by 0, because it can overflow.
        loss, _host_kl, *rest = original(**{**arguments, "kl_beta": 0.0, "ref_logprobs": logprobs.detach()})
        return self.penalized(loss, kl), kl, *rest

    def train_step(self, original: Original, arguments: dict[str, Any]) -> tuple[Any, dict[str, float]]:
        args = self._args
        steps_in_epoch = args.grpo_prompts_per_step * args.grpo_group_size // args.global_batch_size

        def observing(*given: Any, **options: Any) -> Any:
            self._measured = None
            output, loss_func = arguments["forward_step_func"](*given, **options)
            if self._trained < steps_in_epoch:  # later epochs have the same tokens
                self._observe_measured(loss_func)
            return output, loss_func

        result = original(**{**arguments, "forward_step_func": observing})
        _losses, skipped, *_ = result
        self._trained += 1
        self._updated = self._updated or not skipped
        if self._trained == steps_in_epoch * args.grpo_iterations:
            return result, self.finish(updated=self._updated)
        return result, {"kl/coef": self.controller.value}

    def _observe_measured(self, loss_func: Any) -> None:
        if self._measured is None:
            return
        kl, log_ratio, sequences = self._measured
        mask = getattr(loss_func, "args", [None])[0]
        if not isinstance(mask, Tensor) or mask.numel() != kl.numel():
            raise SeamError("the forward step must return partial(loss_func, loss_mask, ...), as train_rl.py's does")
        mask = mask.to(kl.device).view_as(kl) != 0
        self.observe(kl, mask, seq_tokens=sequences.spread(sequences.sum(mask)), log_ratio=log_ratio)


def _boundaries(arguments: dict[str, Any]) -> Tensor | None:
    """Of a packed row's sequences, from the arguments of `calculate_grpo_loss`."""
    starts = arguments.get("seq_starts")
    if starts is None:
        return None
    count = len(arguments["seq_lengths"])
    return torch.tensor([0, *starts[1:count], arguments["current_logprobs"].numel()])


ADAPTER: Adapter[Run] = Adapter(
    _HOST,
    tested=("0.16.1", "0.19.1"),
    seams=[
        Seam(_MODULE, "prepare_data_for_update", "model ref_state_dict", Run.prepare),
        Seam(_MODULE, "compute_logprobs_batch|_compute_logprobs_batch", "model dtype", Run.scoring_pass),
        Seam(_MODULE, "get_logprobs", "model tokens no_grad", Run.logprobs),
        Seam(_MODULE, "calculate_grpo_loss", "current_logprobs old_logprobs ref_logprobs kl_beta seq_starts", Run.loss),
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
