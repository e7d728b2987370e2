"""verl's loss with our coefficient and estimator, and what its KL term saw."""

import copy
import functools
import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_kl._support import patched
from megatron_kl.hosts.common.run_state import RunState, measure_samples
from megatron_kl.hosts.common.seams import Original
from megatron_kl.rl.kl_term import KLTerm

LOSSES = "verl.workers.utils.losses"
_COLUMN = "megatron_kl"
_IS_GROUP_LEADER = "_dcp_group_leader"


def config_of(loss_function: Any) -> Any:
    return getattr(loss_function, "keywords", {}).get("config")


class _MicroBatch(NamedTuple):
    """Each tensor is [samples, response tokens]."""

    logprobs: Tensor
    ref_logprobs: Tensor
    mask: Tensor
    old_logprobs: Tensor
    sampler_logprobs: Tensor
    is_group_leader: bool | None  # of the ranks that dynamic context parallelism gave it to


class KLLoss:
    """For one optimizer step. Train on `data` with `function`, and then call `observe`.

    Attributes:
        old_is_samplers: Whether `old_log_probs` is a copy of `rollout_log_probs`, as in bypass mode.
    """

    def __init__(
        self, state: RunState, data: Any, loss_function: Any, *, term: KLTerm | None, has_sampler_logprobs: bool
    ) -> None:
        self._state = state
        self._term = term
        self._config = copy.copy(config_of(loss_function))
        object.__setattr__(self._config, "kl_loss_coef", state.controller.value)  # the field is frozen
        self._verls_loss = functools.partial(loss_function, config=self._config)
        self.function = functools.update_wrapper(functools.partial(self._loss), self._verls_loss)  # for the head
        self._seen: list[_MicroBatch] = []

        padded = data.select("response_mask", "old_log_probs", "rollout_log_probs", strict=False).to_padded_tensor()
        mask = padded["response_mask"] != 0
        old_logprobs = padded["old_log_probs"].float()
        from_engine = padded.get("rollout_log_probs", None)
        self.old_is_samplers = from_engine is not None and torch.equal(from_engine[mask].float(), old_logprobs[mask])
        sampler_logprobs = from_engine.float() if has_sampler_logprobs and from_engine is not None else old_logprobs
        # Padding a micro-batch's jagged columns would take a sync inside the pass, so these go along padded.
        self.data = data.copy()
        self.data[_COLUMN] = torch.stack([mask.float(), old_logprobs, sampler_logprobs], dim=-1)

    def _loss(self, *, data: Any, **others: Any) -> Any:
        """Our estimator takes the place of verl's for the KL to the reference, and for nothing else."""
        module = sys.modules[LOSSES]
        with patched(module, kl_penalty=functools.partial(self._kl_to_reference, module.kl_penalty, data)):
            return self._verls_loss(data=data, **others)

    def _kl_to_reference(
        self, original: Original, data: Any, logprob: Tensor, ref_logprob: Tensor, kl_penalty: str
    ) -> Tensor:
        from verl.utils import tensordict_utils

        mask, old_logprobs, sampler_logprobs = data[_COLUMN][:, : logprob.shape[1]].unbind(-1)
        if self._term is None:
            kl = original(logprob, ref_logprob, kl_penalty)
        else:
            kl = self._term.estimate(logprob, ref_logprob, mask=mask, old_logprobs=sampler_logprobs)
        self._state.first_step.watch(kl)
        is_group_leader = tensordict_utils.get_non_tensor_data(data, _IS_GROUP_LEADER, None)
        self._seen.append(
            _MicroBatch(logprob.detach(), ref_logprob, mask, old_logprobs, sampler_logprobs, is_group_leader)
        )
        return kl

    def reproduces_old_logprobs(self) -> bool:
        return all(
            torch.allclose(seen.logprobs.float()[seen.mask != 0], seen.old_logprobs[seen.mask != 0], atol=1e-5)
            for seen in self._seen
        )

    def observe(self, *, old_is_policy: bool, is_first_step: bool) -> None:
        """Show the controller the policy's KL: the batch's starting one if `old_is_policy`, or else this pass's."""
        state = self._state
        for seen in self._seen:
            if seen.is_group_leader is False:
                continue
            logprobs = seen.old_logprobs if old_is_policy else seen.logprobs
            if self._term is None:
                kl = sys.modules[LOSSES].kl_penalty(logprobs, seen.ref_logprobs, self._config.kl_loss_type)
            else:
                kl = self._term.estimate(logprobs, seen.ref_logprobs)
            measured = measure_samples(
                state.controller,
                kl,
                logprobs=logprobs,
                ref_logprobs=seen.ref_logprobs,
                sampler_logprobs=seen.sampler_logprobs,
            )
            state.show(measured, seen.mask, split_over_cp=bool(seen.is_group_leader))
            old_logprobs = seen.old_logprobs if old_is_policy and is_first_step else None
            state.first_step.count(seen.mask, logprobs=seen.logprobs, old_logprobs=old_logprobs)
