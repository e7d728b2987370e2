"""Call a reference on other inputs than the policy's: its own `ref_inputs`, or only some of the sequences."""

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_kl._support import first_that_applies
from megatron_kl.mcore.model.intercept import Arguments, Call

# These keywords of a language model are [..., b, s].
_PER_TOKEN = ("input_ids", "position_ids", "labels", "loss_mask", "padding_mask", "mtp_input_mask")
_PACK = "packed_seq_params"
_OFFSETS = ("cu_seqlens_q", "cu_seqlens_kv", "cu_seqlens_q_padded", "cu_seqlens_kv_padded")
_OF_THE_WHOLE_PACK = ("seq_idx", "tokens_per_sample", "cp_scatter_cache")


def _is_option(value: object) -> bool:
    return value is None or isinstance(value, bool | int | float | str)


def in_own_view(call: Call) -> Call:
    """Return the call that its `ref_inputs` ask for, if it has any. Only options such as None carry over."""
    given = call.kwargs.get("ref_inputs")
    if given is None:
        return call
    options = {name: value for name, value in call.arguments().items() if _is_option(value)}
    return call._replace(args=(), kwargs={**options, **given})


def check_ref_inputs(call: Call, *, ours: tuple[str, ...]) -> None:
    """Refuse now what would fail in the middle of a pipeline. `ours` are the keywords that no model takes."""
    given = call.kwargs["ref_inputs"]
    if not isinstance(given, Mapping):
        raise ValueError(f"ref_inputs must be a dictionary of the model's keywords, got a {type(given).__name__}")
    if name := next((name for name in ours if given.get(name) is not None), None):
        raise ValueError(f"ref_inputs holds {name}, which describes the policy's tokens: pass it to the model itself")
    if call.has_head and not isinstance(given.get("labels"), Tensor):
        raise ValueError("ref_inputs needs its own labels")
    try:
        inspect.signature(call.forward).bind(**in_own_view(call).without(ours).kwargs)
    except TypeError as error:
        raise ValueError(f"the model can't be called with ref_inputs: {error}") from None


def why_shapes_are_fixed(config: Any) -> str | None:
    """Name the setting, if any, under which every pass needs the policy's shapes."""
    experts_span_ranks = config.num_moe_experts and (
        config.expert_model_parallel_size > 1 or config.expert_tensor_parallel_size > config.tensor_model_parallel_size
    )
    dispatcher = config.moe_token_dispatcher_type if experts_span_ranks else None
    is_hybrid_ep = dispatcher == "flex" and config.moe_flex_dispatcher_backend == "hybridep"
    pads = getattr(config, "moe_hybridep_pad_uneven_dispatch_inputs", False)
    settings = {
        "tp_comm_overlap": config.tp_comm_overlap,
        "moe_token_dispatcher_type allgather": dispatcher == "allgather",
        "HybridEP without moe_hybridep_pad_uneven_dispatch_inputs": is_hybrid_ep and not pads,
    }
    return first_that_applies(settings)


def sequences_interact(config: Any) -> bool:
    """Say whether a sequence's result depends on the others in its micro-batch."""
    return config.moe_expert_capacity_factor is not None or "sinkhorn" in config.moe_router_load_balancing_type


def can_select(arguments: Arguments) -> bool:
    """Say whether we know how each argument divides by sequence. Of an image's patches, for one, we don't."""
    pack = arguments.get(_PACK)
    if pack is not None and pack.qkv_format != "thd":
        return False
    others = {name: value for name, value in arguments.items() if name != _PACK and not _is_option(value)}
    return all(_divides(name, value, is_packed=pack is not None) for name, value in others.items())


def _divides(name: str, value: object, *, is_packed: bool) -> bool:
    if not isinstance(value, Tensor):
        return False
    if name == "attention_mask":  # with fewer dimensions, its first needn't be the batch
        return value.dim() == 4 and not is_packed
    return name in _PER_TOKEN and value.dim() >= 2 and (value.shape[-2] == 1 or not is_packed)


class Selection(NamedTuple):
    """A selection is some of a micro-batch's sequences. It is the same on every pipeline stage.

    Attributes:
        sequences: Their indices, in order.
        spans: Where each begins and ends among this rank's flattened tokens.
        filler: A pack starts with one more sequence of this many tokens a rank, which makes its length divisible.
        cp_size: So many ranks share each sequence.
    """

    sequences: list[int]
    spans: list[tuple[int, int]]
    filler: int
    cp_size: int

    def tokens(self) -> Tensor:
        """Return, on the host, the place in the micro-batch of each selected token."""
        spans = [torch.arange(begin, end, device="cpu") for begin, end in self.spans]
        return torch.cat([torch.zeros(self.filler, dtype=torch.long, device="cpu"), *spans])

    def places(self, tokens: Tensor) -> Tensor:
        """Return where these of the micro-batch's tokens are in the selection."""
        return torch.searchsorted(self.tokens()[self.filler :], tokens) + self.filler

    def of(self, call: Call) -> Call:
        """Return the call on these sequences alone."""
        arguments = call.arguments()
        pack = arguments.get(_PACK)
        index = torch.tensor(self.sequences, device="cpu") if pack is None else self.tokens()
        dims = dict.fromkeys(_PER_TOKEN, -2 if pack is None else -1) | {"attention_mask": 0}
        for name, dim in dims.items():
            values = arguments.get(name)
            if values is not None and values.shape[dim] > 1:  # one row stands for all
                arguments[name] = _picked(values, index, dim=dim)
        if pack is not None:
            arguments[_PACK] = self._of_pack(pack, length=len(index))
        return call._replace(args=(), kwargs=arguments)

    def _of_pack(self, pack: Any, *, length: int) -> Any:
        changes: dict[str, Any] = {name: None for name in _OF_THE_WHOLE_PACK if hasattr(pack, name)}
        if getattr(pack, "total_tokens", None) is not None:
            changes["total_tokens"] = length * self.cp_size
        if hasattr(pack, "local_lengths"):  # the commands' packs have these on the host
            changes["local_lengths"] = [self.filler, *(end - begin for begin, end in self.spans)]
        first = [0, self.filler * self.cp_size] if self.filler else [0]
        for name in _OFFSETS:
            if (offsets := getattr(pack, name)) is not None:
                start = torch.tensor(first, dtype=offsets.dtype, device="cpu").to(offsets.device, non_blocking=True)
                lengths = _picked(offsets.diff(), torch.tensor(self.sequences, device="cpu"), dim=0)
                changes[name] = torch.cat([start, lengths]).cumsum(0, dtype=offsets.dtype)
        return dataclasses.replace(pack, **changes)


def _picked(values: Tensor, index: Tensor, *, dim: int) -> Tensor:
    return values.index_select(dim, index.to(values.device, non_blocking=True))
