"""Describe the parallel layout and precision of a job. Like `settings`, this imports no torch."""

import dataclasses
from typing import Literal

from megatron_kl._support import check_integer
from megatron_kl.settings import option


@dataclasses.dataclass(frozen=True, kw_only=True)
class Layout:
    """Data parallelism takes the ranks that are left."""

    tp: int = option(1, "tensor-parallel size")
    pp: int = option(1, "pipeline-parallel size")
    vpp: int = option(1, "virtual pipeline stages on each rank")
    cp: int = option(1, "context-parallel size")
    ep: int = option(1, "expert-parallel size")
    sequence_parallel: bool = option(False, "split activations over the tensor-parallel ranks")
    packed: bool = option(False, "pack each micro-batch's sequences into one row (THD)")
    dtype: Literal["fp32", "bf16", "fp16"] | None = option(None, "by default bf16 on a GPU and fp32 on a CPU")
    transformer_impl: Literal["auto", "transformer_engine", "local"] = option(
        "auto", "auto is Transformer Engine where it is installed and there is a GPU"
    )

    def data_parallel_size(self, world_size: int) -> int:
        """Return the data-parallel size, and raise unless the layout fits `world_size` ranks."""
        for name in ("tp", "pp", "vpp", "cp", "ep"):
            check_integer(f"--{name}", getattr(self, name))
        for name, size in {"cp": self.cp, "ep": self.ep}.items():
            if world_size % (self.tp * self.pp * size):
                raise ValueError(
                    f"the world size {world_size} isn't divisible by tp {self.tp} x pp {self.pp} x {name} {size}. "
                    f"Start a multiple of {self.tp * self.pp * size} ranks with torchrun, or change the layout."
                )
        if self.vpp > 1 and self.pp == 1:
            raise ValueError("--vpp needs --pp 2 or more")
        if self.sequence_parallel and self.tp == 1:
            raise ValueError("--sequence-parallel needs --tp 2 or more")
        return world_size // (self.tp * self.pp * self.cp)
