"""A rolling reference in a Megatron model's own tensors, and its snapshots as a sharded checkpoint."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from megatron_kl._support import patched
from megatron_kl.mcore import core
from megatron_kl.mcore.model.chunks import Chunks
from megatron_kl.mcore.model.modes import refresh_caches
from megatron_kl.rl.reference import RollingReference
from megatron_kl.rl.schedules import make_schedule
from megatron_kl.rl.snapshots import Replicated, Snapshot
from megatron_kl.settings import KLSettings


def _weights(chunks: Chunks, *, frozen_too: bool) -> dict[str, Replicated]:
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
        parameters = [(name, p) for name, p in policy.named_parameters() if frozen_too or p.requires_grad]
        buffers = [(name, buffer) for name, buffer in policy.named_buffers() if id(buffer) in persistent]
        for name, tensor in parameters + buffers:
            weights[f"{index}.{name}"] = Replicated(tensor, chunks.replica_group(name, tensor))
    return weights


def _latest_iteration(folder: Path) -> Path:
    """The checkpoint that Megatron-LM's --load would take from `folder`, or else `folder` itself."""
    tracker = folder / "latest_checkpointed_iteration.txt"
    if not tracker.is_file():
        return folder
    latest = tracker.read_text().strip()
    iteration = folder / (f"iter_{int(latest):07d}" if latest.isdecimal() else "release")
    if not (latest.isdecimal() or latest == "release") or not iteration.is_dir():
        raise ValueError(f"{tracker} names the iteration {latest!r}, but that folder has no such checkpoint")
    return iteration


class ModelReference(RollingReference):
    """Rolls by `settings`, or holds the weights of `checkpoint`: a Megatron or Hugging Face folder.

    `vocab_size` is the true size, where it is known. A Hugging Face model with fewer tokens is refused.
    """

    def __init__(
        self,
        chunks: Chunks,
        settings: KLSettings,
        *,
        checkpoint: str | Path | None = None,
        keep_initial: bool = False,
        vocab_size: int | None = None,
    ) -> None:
        # Frozen parameters are the same at every step, so only another checkpoint needs copies of them.
        self._chunks = chunks
        self._tensors = _weights(chunks, frozen_too=checkpoint is not None)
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

    @contextlib.contextmanager
    def swapped(self) -> Iterator[None]:
        self._chunks.finish_param_gather()
        with super().swapped():
            yield

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        self._chunks.finish_param_gather()
        with super().borrowed():
            yield

    def _show(self, snapshot: Snapshot, *, share: float | None = None) -> None:
        super()._show(snapshot, share=share)
        refresh_caches(self._chunks.modes())

    def _read(self, folder: Path, snapshot: Snapshot, *, vocab_size: int | None) -> None:
        checkpointing = core("dist_checkpointing")
        folder = _latest_iteration(folder)
        if checkpointing.check_is_distributed_checkpoint(str(folder)):
            metadata = checkpointing.load_content_metadata(str(folder))
            loaded = checkpointing.load({"model": self._sharded(snapshot, "", self._templates(metadata))}, str(folder))
            for name, tensor in snapshot.items():
                tensor.copy_(loaded["model"][name])
        else:
            from megatron_kl.mcore.hf import weights as hf_weights

            sharded = self._sharded(snapshot, "", self._templates(None))
            hf_weights.fill_checked(sharded, folder, self._chunks, vocab_size=vocab_size)

    def _templates(self, metadata: Mapping[str, Any] | None) -> dict[int, Any]:
        """The model's own description of how each tensor is sharded, by the tensor's identity."""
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
