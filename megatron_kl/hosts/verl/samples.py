"""Follow verl's samples from the reference's pass to the actor's update, and run a reference on only some of them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_kl.hosts.common.sample_plan import SamplePlan

# It holds Python's integers, which stay on the host when verl moves a micro-batch to the device.
_COLUMN = "megatron_kl_sample"


def _tensordicts() -> Any:
    from verl.utils import tensordict_utils

    return tensordict_utils


def numbered(data: Any) -> Any:
    """Return `data` with each sample's place in it, which then follows the sample into its micro-batch."""
    data = data.copy()
    _tensordicts().maybe_fix_3d_position_ids(data)
    _tensordicts().assign_non_tensor_stack(data, _COLUMN, list(range(len(data))))
    return data


def numbers_of(data: Any) -> list[int] | None:
    return _column(data, _COLUMN)


def sources_of(data: Any) -> Sequence[object]:
    return _column(data, "data_source") or [None] * len(data)


def _column(data: Any, name: str) -> list[Any] | None:
    """A value that all samples share may be stored once."""
    values = _tensordicts().get(data, name)
    return values if values is None or isinstance(values, list) else [values] * len(data)


def prompt_lengths(data: Any) -> Tensor:
    prompts = data["prompts"]
    if prompts.is_nested:
        return prompts.offsets().diff()
    return data["attention_mask"][:, : prompts.shape[1]].sum(1)


def tokens_of(data: Any) -> list[bytes]:
    return [tokens.long().numpy().tobytes() for tokens in data["input_ids"].cpu().unbind()]


def masks_of(data: Any) -> list[Tensor]:
    """Return each sample's mask over all its tokens, on the host."""
    lengths = data["input_ids"].offsets().diff().tolist()
    rows = zip(data["response_mask"].cpu().unbind(), prompt_lengths(data).tolist(), lengths, strict=True)
    return [F.pad(mask[: length - prompt] != 0, (prompt, 0)) for mask, prompt, length in rows]


def first_epochs_steps(count: int, *, config: Any, engine: Any) -> list[list[int]]:
    """Return the optimizer steps that the workers' `config` makes of this rank's `count` samples.

    A trainer that forms other steps still gets an unbiased gradient, since a sample's weight goes by its own draw.
    """
    size = 0 if config is None else config.actor.ppo_mini_batch_size * config.rollout.n
    size //= engine.get_data_parallel_size()
    if size == 0 or count % size:
        return [list(range(count))]
    steps = _tensordicts().make_iterator(
        _tensordicts().get_tensordict({_COLUMN: torch.arange(count)}),
        mini_batch_size=size,
        epochs=1,
        seed=config.actor.data_loader_seed + engine.get_data_parallel_rank(),
        dataloader_kwargs={"shuffle": config.actor.shuffle},
    )
    return [step[_COLUMN].tolist() for step in steps]


def score_some(
    infer: Callable[..., Any], data: Any, samples: Sequence[int], *, plan: SamplePlan, engine: Any
) -> dict[int, Tensor]:
    """Run `infer(data=...)` on `samples`, on every rank. Return their logprobs, on the last pipeline stage."""
    options = _tensordicts().get_non_tensor_data
    multiple = options(data, "force_group_size", 1)
    if not options(data, "use_dynamic_bsz", True):
        multiple *= data["micro_batch_size_per_gpu"]
    if len(engine.module) > 1:
        multiple *= engine.tf_config.microbatch_group_size_per_vp_stage
    count = plan.on_every_rank(len(samples), multiple=multiple)
    if count == 0:
        return {}
    filled = [*samples, *[plan.filler(samples)] * (count - len(samples))]
    outputs = infer(data=_tensordicts().index_select_tensor_dict(data, filled))
    if "model_output" not in outputs:
        return {}
    return dict(zip(samples, outputs["model_output"]["log_probs"].unbind(), strict=False))


def as_outputs(logprobs: Mapping[int, Tensor], data: Any) -> dict[str, Any]:
    """Return what an engine's `infer_batch` does. The samples that lack `logprobs` get 0."""
    lengths = data["input_ids"].offsets().diff().tolist()
    rows = [logprobs.get(sample, torch.zeros(length)).float().cpu() for sample, length in enumerate(lengths)]
    nested = torch.nested.as_nested_tensor(rows, layout=torch.jagged)
    return {"model_output": {"log_probs": nested}, "loss": [0.0], "metrics": {}}
