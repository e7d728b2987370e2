"""This rank's part of a Megatron model: its chunks, with their wrappers, groups and weights."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_kl._support import first_that_applies, patched
from megatron_kl.distributed import groups
from megatron_kl.mcore import core
from megatron_kl.mcore.model.modes import Modes, in_modes
from megatron_kl.mcore.model.no_trace import forward_alone, state_restored
from megatron_kl.mcore.model.streams import global_streams, rewound

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
Model = torch.nn.Module | Sequence[torch.nn.Module]


def _policy(chunk: Any) -> Any:
    """Return what is inside DDP and Float16Module. A wrapper with anything of its own is part of the policy."""
    while [name for name, _ in chunk.named_children()] == ["module"] and not list(chunk.parameters(recurse=False)):
        chunk = chunk.module
    return chunk


def _language_model(policy: torch.nn.Module) -> Any:
    # Asked of the class, because PEFT's wrappers pass every attribute on.
    found = {name: each for name, each in policy.named_modules() if hasattr(type(each), "compute_language_model_loss")}
    by_name = [each for name, each in found.items() if name.split(".")[-1] == "language_model"]
    if len(by_name) == 1:
        return by_name[0]
    if "" in found or len(found) == 1:
        return next(iter(found.values()))
    if found:
        raise ValueError(f"can't tell which of {', '.join(found)} is {type(policy).__name__}'s language model")
    raise ValueError(f"expected a GPTModel or HybridModel, bare or wrapped, but got a {type(policy).__name__}")


class Chunks:
    """Each list has an entry for each virtual pipeline stage.

    Attributes:
        wrapped: What the schedules take.
        policies: What is inside DDP and Float16Module: the language model, or a multimodal or PEFT model around it.
        models: The language models.
        last: The one with the head, or None on other stages.
    """

    def __init__(self, model: Model) -> None:
        self.wrapped: list[Any] = list(model) if isinstance(model, Sequence | torch.nn.ModuleList) else [model]
        for chunk in self.wrapped:
            if not isinstance(chunk, torch.nn.Module):
                raise ValueError(
                    f"expected a GPTModel or HybridModel, bare or wrapped, but got a {type(chunk).__name__}"
                )
        self.policies: list[Any] = [_policy(chunk) for chunk in self.wrapped]
        self.models: list[Any] = [_language_model(policy) for policy in self.policies]
        self.config = self.models[0].config
        self.last = self.models[-1] if self.models[-1].post_process else None

    @property
    def device(self) -> torch.device:
        # Looked up each time, because some hosts move the model.
        return next(self.models[0].parameters()).device

    def modules(self) -> list[torch.nn.Module]:
        """Return the policies' modules, parents first."""
        return [module for policy in self.policies for module in policy.modules()]

    def modes(self) -> Modes:
        return {module: module.training for chunk in self.wrapped for module in chunk.modules()}

    def bypasses_forward(self) -> str | None:
        """Name the setting, if any, under which Megatron doesn't call the model's forward for each micro-batch."""
        graphs = f"{getattr(self.config, 'cuda_graph_scope', '')} {getattr(self.config, 'cuda_graph_impl', '')}"
        settings = {
            "overlap_moe_expert_parallel_comm": getattr(self.config, "overlap_moe_expert_parallel_comm", False),
            "a CUDA graph of the full iteration": re.search(
                r"full_iteration\b", graphs
            ),  # not full_iteration_inference
        }
        return first_that_applies(settings)

    def check_forward_is_called(self) -> None:
        if setting := self.bypasses_forward():
            raise ValueError(f"{setting} bypasses the model's forward, where the KL is taken")

    def _group(self, name: str) -> groups.Group:
        # Looked up each time, because some hosts rebuild their groups.
        group = getattr(self.models[0].pg_collection, name, None)
        if group is None:
            group = getattr(core("process_groups_config").ProcessGroupCollection.use_mpu_process_groups([name]), name)
        return group

    tp = property(lambda self: self._group("tp"))
    cp = property(lambda self: self._group("cp"))
    pp = property(lambda self: self._group("pp"))
    dp_cp = property(lambda self: self._group("dp_cp"))

    @property
    def data_parallel(self) -> groups.Group:
        """These ranks hold other tokens of a batch: `dp_cp`, and the ranks over which weights are sharded too."""
        group = getattr(self.models[0].pg_collection, "dp_cp_gtp_remat", None)
        return self.dp_cp if group is None else group

    @property
    def counts_tokens(self) -> bool:
        """Say whether this rank adds its tokens to sums over the job. Each token is on exactly one such rank."""
        return self.last is not None and groups.rank(self.tp) == 0

    @property
    def counts_sequences(self) -> bool:
        """Say the same for values of whole sequences, of which every context-parallel rank has a copy."""
        return self.counts_tokens and groups.rank(self.cp) == 0

    @property
    def world(self) -> groups.Group:
        return dist.group.WORLD

    @property
    def microbatch_multiple(self) -> int:
        """An interleaved schedule takes micro-batches in groups of this many."""
        return self.config.microbatch_group_size_per_vp_stage if len(self.models) > 1 else 1

    def count_data_parallel_collectives(self) -> int:
        """Count this rank's collectives so far in all groups that have a rank with other sequences."""
        others = set(dist.get_process_group_ranks(self.data_parallel)) - set(dist.get_process_group_ranks(self.cp))
        ours: list[Any] = list(dist.distributed_c10d._world.pg_map)
        spanning = [group for group in ours if not others.isdisjoint(dist.get_process_group_ranks(group))]
        return sum(group._get_sequence_number_for_group() for group in spanning)

    def ddp_option(self, name: str) -> bool:
        return bool(getattr(getattr(self.wrapped[0], "ddp_config", None), name, False))

    def grad_buffers(self) -> list[Tensor]:
        """Return DDP's flat buffers of gradients."""
        # On a bare module, `buffers` is torch's method.
        lists = [getattr(chunk, name, ()) for chunk in self.wrapped for name in ("buffers", "expert_parallel_buffers")]
        return [buffer.grad_data for each in lists if isinstance(each, list) for buffer in each]

    def replica_group(self, name: str, tensor: Tensor) -> groups.Group:
        """Return the ranks that hold this same tensor."""
        is_expert = ".experts." in name or not getattr(tensor, "allreduce", True)
        return self._group("expt_dp") if is_expert else self.dp_cp

    def finish_param_gather(self) -> None:
        """With overlapped gathers, most of a rank's weights are stale from the optimizer step until their next use."""
        if self.ddp_option("overlap_param_gather"):
            with torch.no_grad():
                for chunk in self.wrapped:
                    chunk.start_param_sync(force_sync=True)

    def safe_p2p(self) -> contextlib.AbstractContextManager[None]:
        """Keep virtual stages from sending activations and gradients in one exchange, as Megatron-LM's default does.

        At PP=2 both neighbours are one peer, and 0.16.1 then swaps the two tensors with no error. With variable
        lengths the exchange can also deadlock.
        """
        if len(self.models) > 1 and (groups.size(self.pp) == 2 or self.config.variable_seq_lengths):
            return patched(self.config, batch_p2p_comm=False, overlap_p2p_comm=True)
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def leaving_no_trace(self) -> Iterator[None]:
        """Surround a pass that the job wouldn't run without us. The caller sees to the random streams."""
        modules = self.modules()
        with state_restored(modules), forward_alone(modules, self.config):
            yield

    @contextlib.contextmanager
    def without_noise(self) -> Iterator[None]:
        """Run in evaluation mode. Afterwards each module's mode and the global random streams are as they were."""
        evaluating = dict.fromkeys(self.modes(), False)
        # Megatron's routers add their jitter in evaluation mode too.
        with (
            in_modes(evaluating),
            patched(self.config, moe_input_jitter_eps=None),
            rewound(global_streams(self.device)),
        ):
            yield

    @contextlib.contextmanager
    def scoring(self) -> Iterator[None]:
        """Run with no gradient, no noise and no trace."""
        with self.without_noise(), self.leaving_no_trace():
            yield
