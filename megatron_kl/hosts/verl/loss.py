"""Run verl's loss with our coefficient and estimator, and keep what its KL term saw."""

import copy
import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_kl._support import patched
from megatron_kl.hosts.common.rollout_batch import Logprobs, Phase, RolloutBatch
from megatron_kl.hosts.common.run_state import RunState
from megatron_kl.hosts.common.sample_plan import SamplePlan, neutral_where_unscored
from megatron_kl.hosts.verl import samples
from megatron_kl.hosts.verl.head import DENSE_KL

LOSSES = "verl.workers.utils.losses"
_COLUMN = "megatron_kl"
_WEIGHTS = "megatron_kl_weights"
_DOMAIN_IDS = "megatron_kl_domain_ids"
_IS_GROUP_LEADER = "_dcp_group_leader"


def config_of(loss_function: Any) -> Any:
    return getattr(loss_function, "keywords", {}).get("config")


class _LossInputs(NamedTuple):
    """The loss saw these of a micro-batch. Each tensor is [samples, response tokens]."""

    logprobs: Logprobs
    mask: Tensor
    dense_kl: Tensor | None
    domain_ids: Tensor | None
    is_group_leader: bool | None  # of the ranks that dynamic context parallelism gave it to

    def reproduces_old_logprobs(self) -> bool:
        assert self.logprobs.current is not None and self.logprobs.old is not None
        scored = self.mask != 0
        return torch.allclose(self.logprobs.current.float()[scored], self.logprobs.old[scored], atol=1e-5)


class KLLoss:
    """A KLLoss serves one optimizer step. Train on its `data` with its `function`, and then call `observe`."""

    def __init__(
        self, state: RunState, data: Any, loss_function: Any, *, plan: SamplePlan | None, has_sampler_logprobs: bool
    ) -> None:
        self._state = state
        self._config = copy.copy(config_of(loss_function))
        object.__setattr__(self._config, "kl_loss_coef", state.host_coef)  # the field is frozen
        self._verls_loss = functools.partial(loss_function, config=self._config)
        self.function = functools.update_wrapper(functools.partial(self._loss), self._verls_loss)  # for the head
        self._seen: list[_LossInputs] = []

        padded = data.select("response_mask", "old_log_probs", "rollout_log_probs", strict=False).to_padded_tensor()
        mask = padded["response_mask"] != 0
        old_logprobs = padded["old_log_probs"].float()
        from_engine = padded.get("rollout_log_probs", None)
        # In bypass mode, `old_log_probs` is a copy of `rollout_log_probs`.
        self._old_is_samplers = from_engine is not None and torch.equal(from_engine[mask].float(), old_logprobs[mask])
        sampler_logprobs = from_engine.float() if has_sampler_logprobs and from_engine is not None else old_logprobs
        # Padding a micro-batch's jagged columns would take a sync inside the pass, so these go along padded.
        self.data = data.copy()
        self.data[_COLUMN] = torch.stack([mask.float(), old_logprobs, sampler_logprobs], dim=-1)
        if plan is not None:
            numbers = samples.numbers_of(data)
            assert numbers is not None
            self.data[_WEIGHTS] = torch.tensor(plan.weights(numbers))
            self.data[_DOMAIN_IDS] = torch.tensor([plan.domain_ids[number] for number in numbers])

    def _loss(self, *, data: Any, **others: Any) -> Any:
        """Our estimator takes the place of verl's for the KL to the reference, and for nothing else."""
        module = sys.modules[LOSSES]
        dense_kl = others["model_output"].pop(DENSE_KL) if self._state.is_dense else None
        with patched(module, kl_penalty=functools.partial(self._kl_to_reference, module.kl_penalty, data, dense_kl)):
            return self._verls_loss(data=data, **others)

    def _kl_to_reference(
        self,
        verls_formula: Callable[..., Tensor],
        data: Any,
        dense_kl: Tensor | None,
        logprob: Tensor,
        ref_logprob: Tensor,
        kl_penalty: str,
    ) -> Tensor:
        from verl.utils import tensordict_utils

        mask, old_logprobs, sampler_logprobs = data[_COLUMN][:, : logprob.shape[1]].unbind(-1)
        domain_ids = data.get(_DOMAIN_IDS, None)
        if domain_ids is not None:
            domain_ids = domain_ids[:, None].expand_as(mask)
            ref_logprob = neutral_where_unscored(ref_logprob, logprobs=logprob, domain_ids=domain_ids)
        if dense_kl is not None:
            kl = _by_response(dense_kl, data, mask=mask)
        elif self._state.term is None:
            kl = verls_formula(logprob, ref_logprob, kl_penalty)
        else:
            kl = self._state.term.estimate(logprob, ref_logprob, mask=mask, old_logprobs=sampler_logprobs)
        seen = _LossInputs(
            Logprobs(current=logprob.detach(), reference=ref_logprob, old=old_logprobs, sampler=sampler_logprobs),
            mask=mask,
            dense_kl=None if dense_kl is None else kl.detach(),
            domain_ids=domain_ids,
            is_group_leader=tensordict_utils.get_non_tensor_data(data, _IS_GROUP_LEADER, None),
        )
        self._seen.append(seen)
        if domain_ids is not None:
            kl = kl * data[_WEIGHTS][:, None]
        self._state.first_step.watch(kl)
        return kl

    def observe(self, batch: RolloutBatch) -> None:
        """Show the state what the loss saw. The batch's first step also shows whose the old logprobs are."""
        if batch.steps == 0:
            actor_scored_them = Phase.OLD_LOGPROBS in batch.scored and not self._old_is_samplers
            # An engine that is exact gives the actor's own logprobs, also outside bypass mode.
            batch.old_is_policy = actor_scored_them or all(seen.reproduces_old_logprobs() for seen in self._seen)
        estimator = functools.partial(sys.modules[LOSSES].kl_penalty, kl_penalty=self._config.kl_loss_type)
        for seen in self._seen:
            if seen.is_group_leader is not False:
                self._state.observe_micro_batch(
                    batch,
                    seen.logprobs,
                    seen.mask,
                    host_estimator=estimator,
                    dense_kl=seen.dense_kl,
                    domain_ids=seen.domain_ids,
                    split_over_cp=bool(seen.is_group_leader),
                )


def _by_response(values: Tensor, data: Any, *, mask: Tensor) -> Tensor:
    """Pad each position's `values` to the `mask` [samples, response tokens]. verl's own function would take syncs."""
    first = data["input_ids"].offsets()[:-1] + samples.prompt_lengths(data) - 1
    places = first[:, None] + torch.arange(mask.shape[1], device=mask.device)
    return torch.where(mask != 0, values[places.clamp(max=len(values) - 1)], 0)
