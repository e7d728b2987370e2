"""Keep a rolling reference in a Megatron model's own tensors, and save its snapshots as a sharded checkpoint."""

import contextlib
import dataclasses
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from megatron_kl._support import patched
from megatron_kl.distributed import groups
from megatron_kl.mcore import core
from megatron_kl.mcore.model.chunks import Chunks
from megatron_kl.mcore.model.modes import refresh_caches
from megatron_kl.rl.reference import RollingReference
from megatron_kl.rl.schedules import make_schedule
from megatron_kl.rl.snapshots import Replicated, Snapshot
from megatron_kl.settings import KLSettings

_REMEDY = (
    "Make the regularizer while every weight that the run will ever train has requires_grad, and freeze afterwards."
)


def _kind(name: str) -> str:
    """Return a parameter's name without the numbers of its layer and its expert, which depend on the layout."""
    return re.sub(r"(?<=layers\.)\d+|(?<=experts\.)\d+|(?<=weight)\d+|(?<=bias)\d+", "*", name)


def _kinds(chunks: Chunks, *, frozen_too: bool) -> tuple[set[str], set[str]]:
    """Return the kinds of parameter that snapshots copy and leave out, over all ranks. This is a collective.

    A checkpoint stacks the layers' tensors of one kind, and can't hold a part of a stack. So a kind is left out only
    if it is frozen everywhere.
    """
    parameters = [item for policy in chunks.policies for item in policy.named_parameters()]
    mine = {(_kind(name), frozen_too or parameter.requires_grad) for name, parameter in parameters}
    on_all_ranks = set().union(*groups.gather_objects(mine, chunks.world))
    copied = {kind for kind, is_copied in on_all_ranks if is_copied}
    return copied, {kind for kind, _ in on_all_ranks} - copied


def _weights(chunks: Chunks, *, kinds: set[str]) -> dict[str, Replicated]:
    if any(chunks.ddp_option(name) for name in ("use_megatron_fsdp", "use_custom_fsdp", "fp8_param_gather")):
        raise ValueError(
            "FSDP and FP8 parameters can't be swapped: use a separate reference model or precomputed logprobs"
        )
    weights = {}
    for index, policy in enumerate(chunks.policies):
        for module in policy.modules():
            # Float16Module halves a router's bias, and the router widens it again only in its first forward.
            getattr(module, "_maintain_float32_expert_bias", lambda: None)()
        persistent = {id(tensor) for tensor in policy.state_dict(keep_vars=True).values()}
        parameters = [(name, p) for name, p in policy.named_parameters() if _kind(name) in kinds]
        buffers = [(name, buffer) for name, buffer in policy.named_buffers() if id(buffer) in persistent]
        for name, tensor in parameters + buffers:
            weights[f"{index}.{name}"] = Replicated(tensor, chunks.replica_group(name, tensor))
    return weights


def _interleaving(chunks: Chunks) -> dict[str, int]:
    """Return what decides the order of a snapshot's GLU rows, where the model interleaves them."""
    sizes = ("moe_mlp_glu_interleave_size", "moe_shared_expert_glu_interleave_size")
    if not any(getattr(chunks.config, name, None) for name in sizes):
        return {}
    names = (*sizes, "tensor_model_parallel_size", "expert_tensor_parallel_size")
    return {name: value for name in names if (value := getattr(chunks.config, name, None))}


class ModelReference(RollingReference):
    """This reference rolls by `settings`, or holds the weights of `checkpoint`: a Megatron or Hugging Face folder.

    `vocab_size` is the true size, where it is known. A checkpoint with fewer tokens is refused. `others` are the
    model's earlier references, with which a checkpoint's shares the place where the policy waits.
    """

    def __init__(
        self,
        chunks: Chunks,
        settings: KLSettings,
        *,
        checkpoint: str | Path | None = None,
        keep_initial: bool = False,
        vocab_size: int | None = None,
        others: Iterable["ModelReference"] = (),
    ) -> None:
        self._chunks = chunks
        self._interleaving = _interleaving(chunks)
        if checkpoint is not None and self._interleaving:
            raise ValueError(
                f"a checkpoint holds each GLU's gate and up rows apart, and {next(iter(self._interleaving))} mixes "
                "them in the policy, so it can't be swapped in as the reference"
            )
        if checkpoint is not None and not keep_initial:
            self._lent_backup = next((other._backup for other in others if other._never_keeps_policy), None)
        # Frozen parameters are the same at every step, so only another checkpoint needs copies of them.
        self._copied, self._left_out = _kinds(chunks, frozen_too=checkpoint is not None)
        self._tensors = _weights(chunks, kinds=self._copied)
        self._frozen = [
            (name, parameter)
            for policy in chunks.policies
            for name, parameter in policy.named_parameters()
            if _kind(name) in self._left_out
        ]
        super().__init__(
            self._tensors,
            make_schedule(settings),
            group=chunks.world,
            folder=settings.kl_snapshot_dir,
            keep_initial=keep_initial,
            external=checkpoint is not None,
        )
        if checkpoint is not None:
            self._read(Path(checkpoint).expanduser(), self.snapshots()["0"], vocab_size=vocab_size)

    @property
    def _never_keeps_policy(self) -> bool:
        return self._external and not self._keep_initial

    @contextlib.contextmanager
    def swapped(self) -> Iterator[None]:
        self._check_still_frozen()
        self._chunks.finish_param_gather()
        with super().swapped():
            yield

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        self._check_still_frozen()
        self._chunks.finish_param_gather()
        with super().borrowed():
            yield

    def _idle_device_memory(self) -> list[torch.Tensor]:
        # A host may have offloaded the gradients, and left their tensors without storage.
        return [each for each in self._chunks.grad_buffers() if not each.is_cpu and each.untyped_storage().nbytes()]

    def _show(self, snapshot: Snapshot, *, share: float | None = None) -> None:
        super()._show(snapshot, share=share)
        refresh_caches(self._chunks.modes())

    def advance(self, updated: bool = True) -> None:
        self._check_still_frozen()
        super().advance(updated)

    def _check_still_frozen(self) -> None:
        """Raise if a weight that was frozen is trained now. This is a collective in a job that has frozen weights."""
        if not self._left_out:
            return
        with groups.failing_together(self._chunks.world):
            for name, parameter in self._frozen:
                if parameter.requires_grad:
                    raise ValueError(
                        f"{name} was frozen when the reference was made, and is trained now. The reference has no copy "
                        f"of it, and would follow the policy. {_REMEDY}"
                    )

    def state_dict(self, *, snapshots: bool = True) -> dict[str, Any]:
        kinds = {"copied": sorted(self._copied), "left_out": sorted(self._left_out)}
        return {**super().state_dict(snapshots=snapshots), **kinds, "interleaving": self._interleaving}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if (saved := state.get("interleaving", self._interleaving)) != self._interleaving:
            raise ValueError(
                f"the reference's GLU rows were saved in the order of {saved or 'no interleaving'}, and now the model "
                f"has {self._interleaving or 'none'}: keep the saved settings"
            )
        if dropped := self._left_out.intersection(state.get("copied", [])):
            raise ValueError(
                f"{min(dropped)} was trained in the saved run, and is frozen now. The reference would lose its copy of "
                f"it, and take the policy's. {_REMEDY}"
            )
        if added := self._copied.intersection(state.get("left_out", [])):
            raise ValueError(f"{min(added)} was frozen in the saved run, so its reference has no copy of it. {_REMEDY}")
        super().load_state_dict(state)

    def _read(self, folder: Path, snapshot: Snapshot, *, vocab_size: int | None) -> None:
        from megatron_kl.mcore import ref_checkpoint  # torch's checkpoint package is slow to import

        def describe(metadata: Mapping[str, Any] | None) -> dict[str, Any]:
            return self._sharded(snapshot, "", self._templates(metadata))

        ref_checkpoint.read(folder, describe, self._chunks, vocab_size=vocab_size)

    def _templates(self, metadata: Mapping[str, Any] | None) -> dict[int, Any]:
        """Return the model's own description of how each tensor is sharded, by the tensor's identity."""
        metadata = {"dp_cp_group": self._chunks.dp_cp, **(metadata or {})}
        entries = []
        for policy in self._chunks.policies:
            if hasattr(policy, "sharded_state_dict"):
                entries += policy.sharded_state_dict(metadata=metadata).values()
            else:  # a plain torch module around the language model
                default = core("transformer.module").MegatronModule.sharded_state_dict
                with patched(policy, tp_group=self._chunks.tp):
                    entries += default(policy, metadata=metadata).values()
        return {id(entry.data): entry for entry in entries if isinstance(getattr(entry, "data", None), torch.Tensor)}

    def _sharded(self, snapshot: Snapshot, prefix: str, templates: dict[int, Any]) -> dict[str, Any]:
        sharded = {}
        for name, data in snapshot.items():
            template = templates.get(id(self._tensors[name].tensor))
            if template is None:
                raise ValueError(
                    f"the model's sharded_state_dict doesn't hold {name} itself, so its snapshot can't be saved"
                )
            self._check_split(name, template)
            # The last of a replica's coordinates is its data-parallel rank. Among those, the owner has the only copy.
            replica = template.replica_id
            changes: dict[str, Any] = {"replica_id": (*replica[:-1], 0) if isinstance(replica, tuple) else 0}
            if hasattr(template, "dtype"):
                changes["dtype"] = data.dtype
            sharded[name] = dataclasses.replace(template, key=prefix + template.key, data=data, **changes)
        return sharded

    def _check_split(self, name: str, template: Any) -> None:
        """Megatron saves all of a module that it doesn't know, such as PEFT's LoRA layer, as replicated."""
        tensor = self._tensors[name].tensor
        index, *path, _ = name.split(".")
        owner = self._chunks.policies[int(index)].get_submodule(".".join(path))
        parallel = core("tensor_parallel")
        is_linear = isinstance(owner, parallel.ColumnParallelLinear | parallel.RowParallelLinear)
        is_split = is_linear and tensor.dim() == 2 and tensor.shape != (owner.output_size, owner.input_size)
        if is_split and tuple(getattr(template, "global_shape", ())[-2:]) == tuple(tensor.shape):
            raise ValueError(
                f"{name} is split over the tensor-parallel ranks, but the model's sharded_state_dict calls it "
                "replicated, so a checkpoint would hold only one rank's part of its snapshot"
            )

    def sharded_snapshots(self, prefix: str, metadata: Mapping[str, Any] | None) -> dict[str, Any]:
        templates = self._templates(metadata)
        return {key: self._sharded(part, f"{prefix}{key}.", templates) for key, part in self.snapshots().items()}
