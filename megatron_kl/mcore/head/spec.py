"""A model's head as data: what it does to the hidden states, or why it can't be fused. It is found out by a trial."""

import dataclasses
import math
from typing import Any

from megatron_kl._support import first_that_applies
from megatron_kl.distributed import groups
from megatron_kl.mcore.head.lazy_logits import LazyLogits, Trace
from megatron_kl.mcore.head.output_layer import defer_gemms, defined_by_megatron, projections
from megatron_kl.mcore.head.trial import Trial
from megatron_kl.mcore.model.chunks import Chunks


@dataclasses.dataclass(frozen=True, kw_only=True)
class HeadSpec:
    """This says how the output layer behaved at start-up. Each later call is followed anew: see `lazy_logits`."""

    opaque_because: str | None = None  # ends the sentence "The head can't be fused, because ..."
    scale: float = 1.0
    softcap: float | None = None
    adapters: int = 0  # low-rank products beside the main one
    mtp_depth: int = 0

    def features(self) -> list[str]:
        """Say in words what sets it apart from a plain product."""
        features = {
            f"a scale of {self.scale:g}": not math.isclose(self.scale, 1),
            f"a soft cap of {self.softcap or 0:g}": self.softcap is not None,
            "a LoRA": self.adapters,
            "multi-token prediction left to Megatron": self.mtp_depth,
        }
        return [feature for feature, applies in features.items() if applies]


def describe_head(chunks: Chunks) -> HeadSpec:
    """This is a collective over the last stage's tensor-parallel ranks."""
    model = chunks.last
    assert model is not None
    reason = _why_not_to_try(model)
    spec = HeadSpec(opaque_because=reason) if reason else _try_out(chunks, model)
    # The ranks of one head must take one path, though a trial's numbers are each rank's own.
    reasons = [each for each in groups.gather_objects(spec.opaque_because, chunks.tp) if each]
    return dataclasses.replace(
        spec, opaque_because=reasons[0] if reasons else None, mtp_depth=model.config.mtp_num_layers or 0
    )


def _why_not_to_try(model: Any) -> str | None:
    layer = model.output_layer
    linears = projections(layer)
    is_hooked = any(module._forward_hooks or module._backward_hooks for module in (layer, *linears))
    has_own_gemm = any(not defined_by_megatron(linear, "_forward_impl") for linear in linears)
    reasons = {
        f"its head is a {type(layer).__name__}, with no ColumnParallelLinear in it": not linears,
        "its head is hooked, or has an adapter that is": is_hooked,
        "its head has a bias": any(linear.bias is not None for linear in linears),
        "its head has a matrix product of its own": has_own_gemm,
        "it defers the head's weight gradient": model.config.defer_embedding_wgrad_compute,
        "its head's weight is sharded beyond tensor parallelism": any(
            getattr(linear, "gtp_remat_size", 1) > 1 for linear in linears
        ),
    }
    return first_that_applies(reasons)


def _try_out(chunks: Chunks, model: Any) -> HeadSpec:
    """Run the layer as it is and with its GEMMs deferred, and compare the logits and every gradient."""
    try:
        trial = Trial(chunks, model)
        with trial.running():
            with defer_gemms(projections(model.output_layer), chunks.tp) as trace:
                lazy = trial.logits()
            if not isinstance(lazy, LazyLogits) or not lazy.is_pending:
                return HeadSpec(opaque_because=why_computed(trace))
            operands = lazy.formula.operands(chunks.tp)
            fused = trial.outcome(trial.as_fused(operands))
        with trial.running():
            own = trial.outcome(trial.logits())
    except Exception as error:  # a layer that wants more than a trial gives is still right on its own path
        return HeadSpec(opaque_because=f"its head raised {error!r} in a trial")
    if difference := trial.difference(own, fused):
        return HeadSpec(opaque_because=f"its head's own {difference} from the product that it appears to compute")
    return HeadSpec(scale=operands.scale, softcap=operands.softcap, adapters=len(lazy.formula.products) - 1)


def why_computed(trace: Trace) -> str:
    """Say why the logits of a traced call aren't lazy. It ends the same sentence as `opaque_because`."""
    if trace.has_gemm_apart:
        return "its head's product runs in a checkpoint, in an autograd function or without gradients"
    if trace.computed_for is None:
        return "its logits don't come straight from a ColumnParallelLinear"
    return why_applied(trace.computed_for)


def why_applied(operation: str) -> str:
    return f"it applies {operation} to its logits"
