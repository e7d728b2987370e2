"""In verl's workers, these hooks give the actor and the reference the fused head."""

import contextlib
import functools
import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_kl._support import patched
from megatron_kl.hosts.common.hooks import Hooks
from megatron_kl.hosts.common.patch_points import Original, PatchPoint
from megatron_kl.hosts.common.run_state import RunState
from megatron_kl.hosts.common.settings import reference_settings
from megatron_kl.hosts.verl import distillation
from megatron_kl.mcore.head.deferred import DeferredHead
from megatron_kl.mcore.model.chunks import Chunks
from megatron_kl.ops.request import Request
from megatron_kl.settings import HostSettings

ENGINE = "verl.workers.engine.megatron.transformer_impl"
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
        if not is_critic(engine):
            self._head_of(engine.module[-1])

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
        # verl packs, pads and splits these as it does the labels.
        columns = {"temperature": _where_scored(logits_processor_args["temperature"], options.batch)}
        if uses_top_k:
            columns |= {name: options.batch[name] for name in ("teacher_ids", "teacher_logprobs")}
        processor = functools.partial(_score, deferred, options, top_k_loss)
        with deferred.holding_back(), _padding_to_window(deferred.config):
            return original(logits_processor=processor, logits_processor_args=logits_processor_args | columns)


def _padding_to_window(config: Any) -> contextlib.AbstractContextManager[None]:
    """DeepSeek-V4 needs a whole attention window on each rank. Only verl's fused forward, which we replace, pads so."""
    if getattr(config, "experimental_attention_variant", None) != "dsv4_hybrid":
        return contextlib.nullcontext()
    module = sys.modules[_FORWARD]
    padding = functools.partial(module.preprocess_thd_engine, min_local_rows=config.csa_window_size)
    return patched(module, preprocess_thd_engine=padding)


def _score(
    deferred: DeferredHead,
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
    mask = temperature > 0
    temperatures = torch.where(mask, temperature, 1)
    request = Request(labels=label, mask=mask, temperatures=temperatures, entropy=options.calculate_entropy)
    if teacher_ids is not None:
        teacher_ids = torch.where(mask[..., None], teacher_ids, -1)
        request = request._replace(ids=teacher_ids, top_k=teacher_ids.shape[-1])
    scores = deferred.score(request)
    outputs = {} if options.distillation_only else {"log_probs": scores.logprobs}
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
    """Return the temperature where a position predicts a response token, and 0 elsewhere.

    verl reads no other position of an RL batch. A mask of its own would cost the syncs with which verl packs a column.
    """
    offsets = temperature.offsets()
    values = torch.where(temperature.values() > 0, temperature.values(), 1e-8)  # verl's stand-in for greedy sampling
    if {"prompts", "responses"} <= set(batch.keys()):
        prompts = batch["prompts"]
        if prompts.is_nested:
            prompt_lengths = prompts.offsets().diff()
        else:
            prompt_lengths = batch["attention_mask"][:, : prompts.shape[1]].sum(1)
        first = (offsets[:-1] + prompt_lengths - 1).repeat_interleave(offsets.diff(), output_size=len(values))
        values = torch.where(torch.arange(len(values), device=values.device) >= first, values, 0)
    return torch.nested.nested_tensor_from_jagged(values, offsets)


PATCH_POINTS = [
    PatchPoint(_FORWARD, "gptmodel_forward_model_engine", HeadHooks.forward),
    PatchPoint(ENGINE, "MegatronEngineWithLMHead._maybe_enable_fused_kernels", HeadHooks.after_building),
]
