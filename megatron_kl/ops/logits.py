"""Score tokens from one shard of the logits."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron_kl.distributed import groups
from megatron_kl.ops import records, shards
from megatron_kl.ops.checks import SourceSummary, check_operand, check_reference_width
from megatron_kl.ops.kernels.contract import empty_mixture
from megatron_kl.ops.kernels.gathered_contract import Backward
from megatron_kl.ops.kernels.registry import kernels_for
from megatron_kl.ops.request import GatheredIds, Request
from megatron_kl.ops.shards import Outputs, Saved, ShardResults


class Logits(NamedTuple):
    """This source of `score` is a shard of logits that exist already. `score_logits` explains the fields."""

    logits: Tensor
    ref_logits: Tensor | None = None
    inplace: bool = False

    def checked(self, labels: Tensor, *, vocab_size: int | None, group: groups.Group) -> "Logits":
        logits = self.logits
        check_operand("logits", logits, labels)
        if labels.shape != logits.shape[:-1]:
            raise ValueError(
                f"labels has shape {tuple(labels.shape)}, but logits of shape {tuple(logits.shape)} "
                f"need {tuple(logits.shape[:-1])}"
            )
        if self.ref_logits is None:
            return self
        check_operand("ref_logits", self.ref_logits, labels)
        ref_shape = self.ref_logits.shape
        if ref_shape != logits.shape:
            problem = f"ref_logits has shape {tuple(ref_shape)}, but logits has shape {tuple(logits.shape)}"
            if ref_shape[:-1] != logits.shape[:-1]:
                raise ValueError(problem)
            check_reference_width(ref_shape[-1], problem=problem, vocab_size=vocab_size, group=group)
        return self

    def summary(self) -> SourceSummary:
        return SourceSummary(
            width=self.logits.shape[-1],
            policy=(self.logits,),
            reference=() if self.ref_logits is None else (self.ref_logits,),
            reference_arguments="ref_logits",
        )

    def run(self, request: Request, group: groups.Group) -> Outputs:
        logits = self.logits
        ref_logits = self.ref_logits
        split = _row_split(logits) if ref_logits is None else _row_split(logits, ref_logits)
        rows = logits.reshape(*split, logits.shape[-1])
        ref_rows = None if ref_logits is None else ref_logits.detach().reshape(*split, ref_logits.shape[-1])
        return Outputs(*_ScoreLogits.apply(rows, ref_rows, request, group, self.inplace))


def _row_split(*tensors: Tensor) -> tuple[int, int]:
    """Return the [A, B] as which the leading dimensions can be viewed: a slice such as logits[:, :-1] needs both."""
    leading = tensors[0].shape[:-1]
    split = 0
    for tensor in tensors:
        for dim in range(1, len(leading)):
            if leading[dim - 1] > 1 and tensor.stride(dim - 1) != tensor.stride(dim) * leading[dim]:
                split = max(split, dim)
    return math.prod(leading[:split]), math.prod(leading[split:])


def _overlaps_itself(tensor: Tensor) -> bool:
    extent = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < extent:
            return True
        extent += stride * (size - 1)
    return False


def saves_through_hooks() -> bool:
    """Say whether hooks such as `save_on_cpu` are active. Autograd then no longer notices an overwritten tensor."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("this only asks whether there are any"):
            return False
    except RuntimeError:
        return True


def _may_overwrite(logits: Tensor) -> bool:
    if torch.compiler.is_compiling():  # a compiler plans its own buffers
        return False
    return not _overlaps_itself(logits) and not saves_through_hooks()


def _is_last_use(logits: Tensor) -> bool:
    """Say, in backward, whether the graph is being freed, and nothing else shares the saved `logits`' memory."""
    storage = logits.untyped_storage()
    holders = torch._C._storage_Use_Count(storage._cdata)  # `logits` and `storage` are two
    is_torchs_own = storage.resizable()
    return holders == 2 and is_torchs_own and not torch._C._autograd._get_current_graph_task_keep_graph()


@records.operator(fake=shards.empty_results)
def logits_stats(*, request: Request, logits: Tensor, ref_logits: Tensor | None) -> ShardResults:
    shards.check_on_host(request)
    return shards.read_shard(request, logits=logits, ref_logits=ref_logits)


@records.operator(fake=lambda request, **_: empty_mixture(request))
def logits_mixture(*, request: Request, logits: Tensor, ref_logits: Tensor | None, saved: Tensor) -> Tensor:
    assert ref_logits is not None
    return kernels_for(request).shard_mixture(request, logits=logits, ref_logits=ref_logits, saved=saved)


class _ForBackward(NamedTuple):
    logits: Tensor
    ref_logits: Tensor | None


@records.operator(fake=lambda kept, **_: torch.empty_like(kept.logits))
def logits_grad(*, request: Request, kept: _ForBackward, backward: Backward) -> Tensor:
    out = torch.empty_like(kept.logits)
    shards.write_gradient(request, out=out, logits=kept.logits, ref_logits=kept.ref_logits, backward=backward)
    return out


class _ScoreLogits(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, ref_logits: Tensor | None, request: Request, group: groups.Group, inplace: bool
    ) -> tuple[Tensor | None, ...]:
        local = logits_stats(request=request, logits=logits, ref_logits=ref_logits)
        mixture = functools.partial(logits_mixture, request=request, logits=logits, ref_logits=ref_logits)
        outputs, saved = shards.merge_shards(request, local, group=group, mixture=mixture)
        may_overwrite = _may_overwrite(logits)
        own = logits.detach() if may_overwrite else logits  # a tensor of our own, so that other holders show
        kept = _ForBackward(logits=own, ref_logits=ref_logits)
        records.save(ctx, kept=kept, saved=saved, request=request.for_backward(), gathered=request.gathered)
        ctx.may_overwrite = may_overwrite
        ctx.inplace = inplace
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        kept, saved, request, gathered = records.restore(
            ctx, kept=_ForBackward, saved=Saved, request=Request, gathered=GatheredIds
        )
        request = request._replace(gathered=gathered)
        backward = shards.unmerge(request, saved, grads)
        if ctx.may_overwrite and (ctx.inplace or _is_last_use(kept.logits)):
            grad = kept.logits.detach()
            shards.write_gradient(request, out=grad, logits=kept.logits, ref_logits=kept.ref_logits, backward=backward)
            # A kernel writes behind autograd's back. This makes any other reader of the logits raise.
            torch.autograd.graph.increment_version(kept.logits)
        else:
            grad = logits_grad(request=request, kept=kept, backward=backward)
        return grad, None, None, None, None
