"""Score tokens from hidden states and one shard of the language-model head."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron_kl._support import check_integer
from megatron_kl.distributed import groups
from megatron_kl.ops import records, shards
from megatron_kl.ops.checks import SourceSummary, check_operand, check_reference_width, wants_gradient
from megatron_kl.ops.divergences import is_dense
from megatron_kl.ops.estimators import check_like
from megatron_kl.ops.gathered.sparse_head import gathering_is_cheaper
from megatron_kl.ops.kernels.per_token import require
from megatron_kl.ops.projection import Projection, backpropagate, head_grads, head_mixture, head_stats
from megatron_kl.ops.request import GatheredIds, Request
from megatron_kl.ops.shards import Outputs, Saved, ShardResults

# Each chunk reads and writes the weight's fp32 gradient once; this many rows hide that behind the GEMM.
_GPU_CHUNK = 2048
_CPU_CHUNK = 256


class Hidden(NamedTuple):
    """This source of `score` stands for the logits hidden @ weight.T. `score_hidden` explains the fields."""

    hidden: Tensor
    weight: Tensor
    ref_hidden: Tensor | None = None
    ref_weight: Tensor | None = None
    sequence_parallel: bool = False
    recompute: bool = False
    drop_masked: bool = True
    fp32_logits: bool = False
    chunk_size: int | None = None
    weight_grad: Tensor | None = None
    transposed: bool = False  # hidden states [s, b, H] go with labels [b, s], as in Megatron. It needs `drop_masked`.

    def checked(self, labels: Tensor, *, vocab_size: int | None, group: groups.Group) -> "Hidden":
        """Return the source with its operands as autocast has them."""
        hidden = _autocast(self.hidden)
        weight = _autocast(self.weight)
        ref_hidden = _autocast(self.ref_hidden)
        ref_weight = _autocast(self.ref_weight)
        by_row = labels.T if self.transposed else labels
        pieces = groups.size(group) if self.sequence_parallel else 1
        _check_head("", hidden, weight, by_row, pieces)
        if (ref_hidden is None) != (ref_weight is None):
            raise ValueError("ref_hidden and ref_weight go together")
        if ref_hidden is not None:
            _check_head("ref_", ref_hidden, ref_weight, by_row, pieces)
            if len(ref_weight) != len(weight):
                problem = f"ref_weight has {len(ref_weight)} vocabulary rows, but weight has {len(weight)}"
                check_reference_width(len(ref_weight), problem=problem, vocab_size=vocab_size, group=group)
        check_like("weight_grad", self.weight_grad, "weight", weight)
        if self.weight_grad is not None and (self.weight_grad.dtype != torch.float32 or torch.compiler.is_compiling()):
            raise ValueError("weight_grad must have dtype float32, and can't be used under torch.compile")
        return self._replace(hidden=hidden, weight=weight, ref_hidden=ref_hidden, ref_weight=ref_weight)

    def summary(self) -> SourceSummary:
        return SourceSummary(
            width=self.weight.shape[0],
            policy=(self.hidden, self.weight),
            reference=() if self.ref_hidden is None or self.ref_weight is None else (self.ref_hidden, self.ref_weight),
            reference_arguments="ref_hidden and ref_weight",
        )

    def run(self, request: Request, group: groups.Group) -> Outputs:
        check_counts(request)
        if not self.drop_masked:
            return self._apply(request, self._projection(request), group)
        live = request.live()
        total = len(live)
        head = self._projection(request)
        if request.without_set is not None and self._gathers(request, live=live):
            count = None if request.num_scored is None else request.num_scored - (request.num_with_set or 0)
            without_set = live_tokens(request.without_set, count=count)
            with_set = live_tokens(live ^ request.without_set, count=request.num_with_set)
            tokens = torch.cat([without_set, with_set])
            rows = self.rows_of(tokens, total=total)
            head = head._replace(rows=rows[: without_set.shape[0]], set_rows=rows[without_set.shape[0] :])
        else:
            tokens = live_tokens(live, count=request.num_scored)
            head = head._replace(rows=self.rows_of(tokens, total=total))
        outputs = self._apply(request._replace(mask=None).take(tokens), head, group)
        return _with_masked_tokens(outputs, request, tokens=tokens, live=live)

    def _gathers(self, request: Request, *, live: Tensor) -> bool:
        """Say whether the tokens that have a keep set take a dot product for each id, and no GEMM."""
        assert request.without_set is not None
        count = request.num_with_set
        if count is None:  # the host waits for the device anyway, but compiled code can't branch on what it learns
            count = live.shape[0] if torch.compiler.is_compiling() else int((live ^ request.without_set).sum())
        return gathering_is_cheaper(request, weight=self.weight, num_with_set=count)

    def _apply(self, request: Request, head: Projection, group: groups.Group) -> Outputs:
        hidden = self.hidden.reshape(-1, self.hidden.shape[-1])
        ranks = Ranks(group=group, sequence_parallel=self.sequence_parallel)
        return Outputs(*_ScoreHidden.apply(hidden, self.weight, request, head, ranks, self.weight_grad))

    def rows_of(self, tokens: Tensor, *, total: int) -> Tensor:
        """Return where the flattened hidden states have these of the `total` tokens."""
        if not self.transposed or self.hidden.shape[1] <= 1:
            return tokens
        rows = torch.arange(total, device=tokens.device).view(-1, self.hidden.shape[1])
        return rows.T.take(tokens)

    def _projection(self, request: Request) -> Projection:
        weight = self.weight
        widens = is_dense(request.estimator) and weight.dtype != torch.float32 and not self.fp32_logits
        chunk_size = self.chunk_size
        if chunk_size is None:
            chunk_size = _CPU_CHUNK if weight.is_cpu else _GPU_CHUNK
            if widens and self.recompute:  # whoever asks for that is short of memory
                chunk_size //= 3
        return Projection(
            hidden=self.hidden.detach(),
            weight=weight.detach(),
            ref_hidden=None
            if self.ref_hidden is None
            else self.ref_hidden.detach().reshape(-1, self.ref_hidden.shape[-1]),
            ref_weight=None if self.ref_weight is None else self.ref_weight.detach(),
            rows=None,
            dtype=torch.float32 if self.fp32_logits or widens else weight.dtype,
            chunk_size=check_integer("chunk_size", chunk_size),
            keeps_logits=not (self.recompute or widens) and wants_gradient(self.hidden, weight),
        )


class Ranks(NamedTuple):
    """These ranks share the vocabulary, and with `sequence_parallel` the hidden states too."""

    group: groups.Group
    sequence_parallel: bool

    def whole(self, hidden: Tensor) -> Tensor:
        return groups.all_gather(hidden, self.group) if self.sequence_parallel else hidden

    def reduce(self, grad_hidden: Tensor) -> Tensor:
        reduce = groups.reduce_scatter if self.sequence_parallel else groups.all_reduce
        return reduce(grad_hidden, self.group)


class _ForBackward(NamedTuple):
    logits: Tensor


class _ScoreHidden(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        request: Request,
        head: Projection,
        ranks: Ranks,
        accumulator: Tensor | None,
    ) -> tuple[Tensor | None, ...]:
        ref_hidden = None if head.ref_hidden is None else ranks.whole(head.ref_hidden)
        head = head._replace(hidden=ranks.whole(hidden), weight=weight, ref_hidden=ref_hidden)
        *local, logits = head_stats(request=request, head=head)
        mixture = functools.partial(
            head_mixture, request=request, head=head, kept=logits if head.keeps_logits else None
        )
        outputs, saved = shards.merge_shards(request, ShardResults(*local), group=ranks.group, mixture=mixture)
        kept = _ForBackward(logits=logits)
        records.save(ctx, kept=kept, saved=saved, request=request.for_backward(), gathered=request.gathered, head=head)
        ctx.ranks = ranks
        ctx.accumulator = accumulator
        ctx.has_logits = head.keeps_logits
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        kept, saved, request, gathered, head = records.restore(
            ctx, kept=_ForBackward, saved=Saved, request=Request, gathered=GatheredIds, head=Projection
        )
        request = request._replace(gathered=gathered)
        needs_grad_hidden, needs_grad_weight = ctx.needs_input_grad[:2]
        logits = kept.logits if ctx.has_logits else None
        compute: Any = head_grads
        if not torch.compiler.is_compiling():
            # The logits turn into their gradient, so a second backward pass has to compute them again.
            ctx.has_logits = False
            logits = None if logits is None else logits.data
            compute = functools.partial(backpropagate, overwrite=True, accumulator=ctx.accumulator)
        local = compute(
            request=request,
            head=head,
            kept=logits,
            backward=shards.unmerge(request, saved, grads),
            needs_grad_hidden=needs_grad_hidden,
            needs_grad_weight=needs_grad_weight,
        )
        grad_hidden = ctx.ranks.reduce(local.hidden) if needs_grad_hidden else None
        grad_weight = local.weight if needs_grad_weight and ctx.accumulator is None else None
        return grad_hidden, grad_weight, None, None, None, None


def _autocast(tensor: Any) -> Any:
    """Return an operand as `F.linear` would take it."""
    if not isinstance(tensor, Tensor) or not tensor.is_floating_point() or tensor.dtype == torch.float64:
        return tensor
    device = tensor.device.type
    return tensor.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else tensor


def _check_head(prefix: str, hidden: Tensor, weight: Tensor, labels: Tensor, pieces: int) -> None:
    check_operand(f"{prefix}hidden", hidden, labels)
    check_operand(f"{prefix}weight", weight, labels)
    if weight.dim() != 2 or weight.shape[1] != hidden.shape[-1] or weight.shape[0] == 0:
        raise ValueError(f"{prefix}weight has shape {tuple(weight.shape)}, but must be [V/tp, {hidden.shape[-1]}]")
    if weight.dtype != hidden.dtype:
        raise ValueError(f"{prefix}hidden has dtype {hidden.dtype}, but {prefix}weight has dtype {weight.dtype}")
    leading = tuple(hidden.shape[:-1])
    expected = (leading[0] * pieces, *leading[1:]) if leading else ()
    if tuple(labels.shape) != expected:
        raise ValueError(
            f"labels has shape {tuple(labels.shape)}, but {prefix}hidden {tuple(hidden.shape)} needs {expected}"
        )


def check_counts(request: Request) -> None:
    if request.num_scored is None and request.num_with_set is not None:
        raise ValueError("num_with_set needs num_scored")
    is_missing = request.num_scored is not None and request.num_with_set is None and request.has_keep_sets()
    if is_missing or (request.num_with_set is not None and request.gathered is None):
        raise ValueError("with num_scored, keep sets and num_with_set go together")
    if request.num_scored is not None and not 0 <= (request.num_with_set or 0) <= request.num_scored:
        raise ValueError("num_scored or num_with_set doesn't fit the tokens that are scored")


def live_tokens(live: Tensor, *, count: int | None) -> Tensor:
    """Return their indices. Only without their `count` does the host have to wait for the device."""
    if count is None:
        return live.nonzero()[:, 0]
    actual = live.sum()
    require(actual == count, values=actual, message="num_scored or num_with_set doesn't fit the tokens that are scored")
    return torch.nonzero_static(live, size=count, fill_value=0)[:, 0]


def _with_masked_tokens(outputs: Outputs, request: Request, *, tokens: Tensor, live: Tensor) -> Outputs:
    """Spread the outputs for the `tokens` that are `live` over all. What wasn't requested is left as it is."""

    def spread(values: Tensor) -> Tensor:
        return values.new_zeros((live.shape[0], *values.shape[1:])).index_copy_(0, tokens, values)

    return Outputs(
        logprobs=spread(outputs.logprobs),
        entropy=spread(outputs.entropy) if request.entropy else outputs.entropy,
        kl=spread(outputs.kl) if request.estimator else outputs.kl,
        normalizer=None if outputs.normalizer is None else spread(outputs.normalizer),
        picked=None if outputs.picked is None else spread(outputs.picked),
        live=live,
        top_ids=None if outputs.top_ids is None else spread(outputs.top_ids),
        top_logits=None if outputs.top_logits is None else spread(outputs.top_logits),
    )
