"""Megatron RL: sharded logprobs at the sampling temperature, with our estimators, controllers and references.

`megatron_lm` installs this when it finds --perform-rl-step.
"""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from megatron_kl._support import patched, warn_once
from megatron_kl.hosts.common.run_state import RunState, check_for_rl_host
from megatron_kl.hosts.common.seams import Adapter, Seam, SeamError
from megatron_kl.mcore.model.head import HeadInput
from megatron_kl.ops import groups
from megatron_kl.ops.divergences import is_dense
from megatron_kl.ops.estimators import kl_estimate
from megatron_kl.ops.kernels.contract import IGNORE_LABEL
from megatron_kl.rl.advantages import estimator_for
from megatron_kl.rl.sequences import Sequences
from megatron_kl.settings import HostSettings

_MODULE = "megatron.rl.rl_utils"
Original = Callable[..., Any]


class Run(RunState):
    def __init__(self, args: Any, model: Any, settings: HostSettings) -> None:
        check_for_rl_host(settings, "Megatron RL", allow_full=True)
        super().__init__(model, settings, args.grpo_kl_beta)
        self._args, self._estimator = args, settings.kl_estimator and estimator_for("loss", settings.kl_estimator)
        self._dense = is_dense(self._estimator or None)
        self._passes = self._trained = 0
        self._updated = self._in_reference = False
        self._measured: tuple[Tensor, Sequences] | None = None
        # For the exact KL. The host regroups its rows between passes, so hidden states go by their row's tokens.
        self._hidden: dict[bytes, Tensor] = {}
        self._weight: Tensor | None = None
        self._exact_kl: Tensor | None = None
        with groups.failing_together(self.chunks.world):
            obstacle = self.deferred.head and self.deferred.head.obstacle
            if self._dense and (obstacle or groups.size(self.chunks.cp) > 1):
                raise ValueError(f"the exact KL can't be taken here, because {obstacle or 'of context parallelism'}")
        if 0 < args.rl_default_top_p < 1 or args.rl_default_top_k > 0:
            warn_once(
                "Rollouts are sampled with top-p or top-k, but scored over the whole vocabulary, as Megatron RL does."
            )

    def prepare(self, original: Original, **arguments: Any) -> Any:
        self._passes, self._trained, self._updated, self._hidden, self._weight = 0, 0, False, {}, None
        if self.rolling is not None:
            arguments["ref_state_dict"] = self.chunks.wrapped[
                0
            ].state_dict()  # the host's own swap then changes nothing
        result = original(**arguments)
        if self._passes != 2:
            raise SeamError(f"Megatron RL ran {self._passes} scoring passes, not the old policy's and the reference's")
        return result

    def scoring_pass(self, original: Original, **arguments: Any) -> Any:
        self._passes += 1
        is_reference = self._passes == 2
        weights = self.reference_weights() if is_reference and self.rolling else contextlib.nullcontext()
        with weights, patched(self, _in_reference=is_reference):
            return original(**{**arguments, "dtype": torch.float32})

    def logprobs(self, original: Original, **arguments: Any) -> Any:
        def score(rows: Tensor, labels: Tensor) -> Tensor:
            rows, whole = rows[..., 0], labels.new_full(self.deferred.shape, IGNORE_LABEL)
            whole.view(-1)[rows] = labels
            exact = self._exact_options(arguments["tokens"], training=not arguments.get("no_grad"))
            scores = self.deferred.score(whole, temperature=self._args.rl_default_temperature, **exact)
            self._exact_kl = None if scores.kl is None else scores.kl.view(-1)[rows]
            return scores.logprobs.view(-1)[rows]

        with self.deferred.holding_back(row_numbers=True), patched(sys.modules[_MODULE], selective_log_softmax=score):
            return original(**arguments)

    def _exact_options(self, tokens: Tensor, *, training: bool) -> dict[str, Any]:
        given = self.deferred.given
        if not self._dense or given is None or given.weight is None or not (training or self._in_reference):
            return {}
        keys = [row.numpy().tobytes() for row in tokens.cpu()]
        if training:
            reference = HeadInput(torch.stack([self._hidden[key] for key in keys], 1), self._weight)
            return {"estimator": self._estimator, "exact_reference": reference}
        self._hidden.update(zip(keys, given.values.to("cpu", given.weight.dtype, copy=True).unbind(1), strict=True))
        self._weight = given.weight.detach().clone() if self._weight is None else self._weight
        return {}

    def loss(self, original: Original, **arguments: Any) -> Any:
        now, old, ref = (arguments[f"{name}_logprobs"] for name in ("current", "old", "ref"))
        starts = arguments.get("seq_starts")
        boundaries = (
            None if starts is None else torch.tensor([0, *starts[1 : len(arguments["seq_lengths"])], now.numel()])
        )
        exact = self._exact_kl if self._dense else None
        start_kl = kl_estimate(old, ref, self._estimator or "k3") if exact is None else exact
        self._measured = start_kl.detach(), Sequences.of(now, boundaries)
        if not self._estimator:
            return original(**{**arguments, "kl_beta": self.controller.value})
        loss, _, *rest = original(**{**arguments, "kl_beta": 0.0, "ref_logprobs": now.detach()})
        kl = kl_estimate(now, ref, self._estimator) if exact is None else exact
        return loss + self.controller.value * kl, kl, *rest

    def train_step(self, original: Original, arguments: dict[str, Any]) -> tuple[Any, dict[str, float]]:
        args, forward_step = self._args, arguments["forward_step_func"]
        steps_in_epoch = args.grpo_prompts_per_step * args.grpo_group_size // args.global_batch_size

        def observing(*given: Any, **options: Any) -> Any:
            self._measured = None
            output, loss_func = forward_step(*given, **options)
            if self._measured is not None and self._trained < steps_in_epoch:
                (kl, sequences), mask = self._measured, getattr(loss_func, "args", [None])[0]
                if not isinstance(mask, Tensor) or mask.numel() != kl.numel():
                    raise SeamError(
                        "the forward step must return partial(loss_func, loss_mask, ...), as train_rl.py's does"
                    )
                mask = mask.to(kl.device).view_as(kl) != 0
                self.observe(kl, mask, seq_tokens=sequences.spread(sequences.sum(mask)))
            return output, loss_func

        result = original(**{**arguments, "forward_step_func": observing})
        self._trained, self._updated = self._trained + 1, self._updated or not result[1]
        last = self._trained == steps_in_epoch * args.grpo_iterations
        return result, self.finish(self._updated) if last else {"kl/coef": self.controller.value}


_run: Run | None = None


def _method(name: str) -> Original:
    return lambda original, **arguments: getattr(_run, name)(original, **arguments)


ADAPTER = Adapter(
    "Megatron RL",
    ("0.16.1", "0.19.1"),
    [
        Seam(_MODULE, "prepare_data_for_update", "model ref_state_dict", _method("prepare")),
        Seam(_MODULE, "compute_logprobs_batch|_compute_logprobs_batch", "model dtype", _method("scoring_pass")),
        Seam(_MODULE, "get_logprobs", "model tokens no_grad", _method("logprobs")),
        Seam(
            _MODULE,
            "calculate_grpo_loss",
            "current_logprobs old_logprobs ref_logprobs kl_beta seq_starts",
            _method("loss"),
        ),
        Seam(_MODULE, "selective_log_softmax", "logits index"),
    ],
)


def install(args: Any, model: Any, settings: HostSettings) -> Run:
    global _run
    _run = Run(args, model, settings)
    ADAPTER.install()
    return _run


def uninstall() -> None:
    global _run
    ADAPTER.uninstall()
    _run = None
