"""In verl's workers, these hooks give the actor and the reference the fused head."""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_kl._support import patched
from megatron_kl.hosts.common.hidden_rows import check_is_fused
from megatron_kl.hosts.common.hooks import Hooks
from megatron_kl.hosts.common.patch_points import Original, PatchPoint
from megatron_kl.hosts.common.rollout_batch import Phase, RolloutBatch
from megatron_kl.hosts.common.run_state import RunState
from megatron_kl.hosts.common.settings import reference_settings
from megatron_kl.hosts.verl import distillation, samples
from megatron_kl.mcore.head.deferred import DeferredHead
from megatron_kl.mcore.model.chunks import Chunks
from megatron_kl.ops.divergences import is_dense
from megatron_kl.ops.request import Request, Scores
from megatron_kl.settings import HostSettings

ENGINE = "verl.workers.engine.megatron.transformer_impl"
DENSE_KL = "megatron_kl_dense"  # among the model's outputs: each position's divergence, sample after sample
_FORWARD = "verl.models.mcore.model_forward"


def is_critic(engine: Any) -> bool:
    """The critic's engine is a subclass of the actor's, and so inherits our wrappers."""
    return ENGINE in sys.modules and isinstance(engine, sys.modules[ENGINE].MegatronEngineWithValueHead)


class _ProcessorOptions(NamedTuple):
    """verl binds these keywords to its logits processor."""

    batch: Any
    calculate_entropy: bool
    calculate_sum_pi_squared: bool = False
    distillation_use_topk: bool = False
    distillation_only: bool = False
    logits_processor_func: Any = None

    @classmethod
    def of(cls, processor: functools.partial[Any]) -> "_ProcessorOptions":
        return cls(**{name: value for name, value in processor.keywords.items() if name in cls._fields})


class HeadHooks(Hooks[RunState]):
    def __init__(self, settings: HostSettings) -> None:
        super().__init__(settings)
        self._heads: dict[torch.nn.Module, DeferredHead | None] = {}  # the actor's chunks and the reference's
        self._keeps_own_head = False
        self._batch = RolloutBatch()
        self.unknown_model: str | None = None  # why no language model was found, if none was

    def choose_head(self, engine: Any) -> None:
        """Choose between our head and verl's, before the engine builds its model."""
        config = engine.engine_config
        is_fsdp = getattr(config, "use_megatron_fsdp", False)
        if is_fsdp and (given := reference_settings(self.settings)):
            raise ValueError(
                f"MEGATRON_KL sets {given[0]}, which needs weights that can be swapped, not Megatron-FSDP's"
            )
        unsupported = {
            "Megatron-FSDP": is_fsdp,
            "use_fused_kernels with kl_fused_head off": config.use_fused_kernels and not self.settings.kl_fused_head,
        }
        if self.can_fuse(unsupported):
            config.use_fused_kernels = False  # verl's fused head would replace the forward that ours wraps
        else:
            self._keeps_own_head = True

    def after_building(self, original: Original, engine: Any) -> None:
        """The model is on its device here, so this is where the head is tried out, and its path announced."""
        original()
        if is_critic(engine):
            return
        deferred = self._head_of(engine.module[-1])
        if is_dense(self.settings.kl_estimator or None):
            obstacle = None if deferred is None or deferred.head is None else deferred.head.obstacle
            check_is_fused(obstacle, estimator=self.settings.kl_estimator, group=dist.group.WORLD)

    def _head_of(self, chunk: Any) -> DeferredHead | None:
        """Return our head for `chunk`, or None where verl's own has to run."""
        if chunk not in self._heads:
            self._heads[chunk] = self._take_over(chunk)
        return self._heads[chunk]

    def _take_over(self, chunk: Any) -> DeferredHead | None:
        try:
            chunks = Chunks(chunk)
        except ValueError as error:
            self.unknown_model = str(error)
            self.can_fuse({f"this model ({error})": True})
            return None
        if self._keeps_own_head:
            return None
        return DeferredHead(chunks, self.settings, vocab_size=self.settings.kl_vocab_size)

    def forward(
        self, original: Original, *, model: Any, logits_processor: Any, logits_processor_args: Any, value_model: bool
    ) -> Any:
        if value_model or not hasattr(logits_processor, "keywords"):
            return original()
        options = _ProcessorOptions.of(logits_processor)
        uses_top_k = options.distillation_use_topk
        top_k_loss = distillation.stock_loss_config(options.logits_processor_func) if uses_top_k else None
        unsupported = {
            "calculate_sum_pi_squared": options.calculate_sum_pi_squared,
            distillation.ANOTHER_LOSS: uses_top_k and top_k_loss is None,
        }
        deferred = self._head_of(model) if self.can_fuse(unsupported) else None
        if deferred is None:
            return original()
        temperature = logits_processor_args["temperature"]
        scoring = [_where_scored(temperature, options.batch)]
        hidden = None if self._batch.plan is None else self._batch.plan.hidden
        score: Callable[..., Scores] = deferred.score
        if hidden is not None and self._batch.phase in (Phase.REFERENCE, Phase.TRAINING):
            numbers = samples.numbers_of(options.batch)
            assert numbers is not None
            # A position goes with the next token. Float32 holds the numbers of 16 million tokens exactly.
            numbering = torch.cat(hidden.numbering(numbers)).roll(-1).float()
            scoring.append(numbering.to(temperature.device, non_blocking=True))
            score = functools.partial(hidden.score, deferred, samples=numbers)
        # verl packs and splits a column as it does the labels. That takes syncs, so ours share the temperature's.
        columns = {"temperature": _nested(torch.stack(scoring, dim=-1), like=temperature)}
        if uses_top_k:
            columns |= {name: options.batch[name] for name in ("teacher_ids", "teacher_logprobs")}
        processor = functools.partial(_score, score, options, top_k_loss)
        with deferred.holding_back(), _padding_to_window(deferred.config):
            outputs = original(logits_processor=processor, logits_processor_args=logits_processor_args | columns)
        if isinstance(outputs, dict) and DENSE_KL in outputs:
            both = outputs[DENSE_KL]
            logprobs, outputs[DENSE_KL] = both.values().unbind(-1)
            outputs["log_probs"] = _nested(logprobs.contiguous(), like=both)
        return outputs


def _nested(values: Tensor, *, like: Any) -> Tensor:
    return torch.nested.nested_tensor_from_jagged(values, like.offsets())


def _padding_to_window(config: Any) -> contextlib.AbstractContextManager[None]:
    """DeepSeek-V4 needs a whole attention window on each rank. Only verl's fused forward, which we replace, pads so."""
    if getattr(config, "experimental_attention_variant", None) != "dsv4_hybrid":
        return contextlib.nullcontext()
    module = sys.modules[_FORWARD]
    padding = functools.partial(module.preprocess_thd_engine, min_local_rows=config.csa_window_size)
    return patched(module, preprocess_thd_engine=padding)


def _score(
    score: Callable[..., Scores],
    options: _ProcessorOptions,
    top_k_loss: Any,
    _stand_in: Tensor,
    *,
    label: Tensor,
    temperature: Tensor,
    teacher_ids: Tensor | None = None,
    teacher_logprobs: Tensor | None = None,
) -> dict[str, Tensor]:
    """With its first three arguments bound, this stands in for verl's logits processor."""
    temperature, *numbers = temperature.unbind(-1)
    mask = temperature > 0
    temperatures = torch.where(mask, temperature, 1)
    request = Request(labels=label, mask=mask, temperatures=temperatures, entropy=options.calculate_entropy)
    if teacher_ids is not None:
        teacher_ids = torch.where(mask[..., None], teacher_ids, -1)
        request = request._replace(ids=teacher_ids, top_k=teacher_ids.shape[-1])
    scores = score(request, numbers=numbers[0].long(), mask=mask) if numbers else score(request)
    outputs = {}
    if scores.kl is not None:  # verl unpacks each output with syncs too
        outputs[DENSE_KL] = torch.stack([scores.logprobs, scores.kl], dim=-1)
    elif not options.distillation_only:
        outputs["log_probs"] = scores.logprobs
    if scores.entropy is not None:
        outputs["entropy"] = scores.entropy
    if teacher_ids is not None:
        assert teacher_logprobs is not None and scores.id_logprobs is not None and scores.top_ids is not None
        outputs |= distillation.top_k_outputs(
            scores.id_logprobs,
            student_ids=scores.top_ids,
            teacher_ids=teacher_ids,
            teacher_logprobs=teacher_logprobs,
            floor=top_k_loss.log_prob_min_clamp,
        )
    return outputs


def _where_scored(temperature: Any, batch: Any) -> Tensor:
    """Return the temperature where a position predicts a response token, and 0 elsewhere, sample after sample.

    verl reads no other position of an RL batch.
    """
    offsets = temperature.offsets()
    values = torch.where(temperature.values() > 0, temperature.values(), 1e-8)  # verl's stand-in for greedy sampling
    if not {"prompts", "responses"} <= set(batch.keys()):
        return values
    first = offsets[:-1] + samples.prompt_lengths(batch) - 1
    first = first.repeat_interleave(offsets.diff(), output_size=len(values))
    values = torch.where(torch.arange(len(values), device=values.device) >= first, values, 0)
    return values.index_fill_(0, offsets[1:].long() - 1, 0)


PATCH_POINTS = [
    PatchPoint(_FORWARD, "gptmodel_forward_model_engine", HeadHooks.forward),
    PatchPoint(ENGINE, "MegatronEngineWithLMHead._maybe_enable_fused_kernels", HeadHooks.after_building),
]
