"""A head with the loss inside it: each chunk makes its logits, takes its loss and runs its backward GEMMs at once.

So no logits are kept for the backward pass, and none are computed twice. Backward only scales what forward has found.
"""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.autograd.graph import Node

from megatron_kl._support import warn_once
from megatron_kl.distributed import groups
from megatron_kl.ops.checks import check_inputs, check_options_fit
from megatron_kl.ops.chunk_head import ChunkHead
from megatron_kl.ops.gathered.arrange import arranged
from megatron_kl.ops.gathered.results import for_kernels
from megatron_kl.ops.gathered.sparse_head import gathering_is_cheaper
from megatron_kl.ops.hidden import Hidden, Ranks, check_counts, live_tokens
from megatron_kl.ops.kernels.per_token import require
from megatron_kl.ops.logits import saves_through_hooks
from megatron_kl.ops.request import Request, Scores
from megatron_kl.ops.score import hidden_and_request, score, score_hidden

PerToken = Callable[..., Tensor]
_SCORE_HIDDEN = inspect.signature(score_hidden)
_SCALE_TOLERANCE = 1e-5  # a few roundings in fp32


@groups.required_with_several_ranks("tp_group")
def loss_from_hidden(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    per_token: PerToken,
    per_token_args: Sequence[Any] = (),
    **keywords: Any,
) -> tuple[Tensor, Scores]:
    """Return the sum of a per-token loss over the scored tokens, with gradient, and the `Scores`, without.

    Each chunk makes its logits, takes its loss and runs its backward GEMMs at once. That is 3 GEMMs for a logprob and 4
    for "full", "forward" and "jsd", with one chunk of logits alive. Frozen `hidden` or `weight` spares a GEMM, and a
    pass without gradients spares both. Each chunk has one all-gather of statistics, or two for a JSD from `ref_hidden`.

    The gradients of `hidden` and `weight` wait in fp32 for the backward pass, which scales them. So the loss may be
    scaled afterwards, also in fp16. Under torch.compile the call runs eagerly, between two graphs, and so
    `fullgraph=True` refuses it.

    Where most tokens have keep sets so small that `score_hidden` runs no GEMM for them, the loss is taken after that
    op, with all tokens as one chunk.

    Args:
        hidden: As for `score_hidden`, and so are `weight` and `labels`.
        per_token: `per_token(scores, *args)` gets the flat `Scores` of a chunk of n tokens, and returns their losses
            [n]. A token's loss must not depend on other tokens. Any other tensor that it uses gets its gradient too.
            If no token is scored, it is called once with n = 0.
        per_token_args: Tensors whose shape begins with the labels'. `per_token` gets the chunk's part of each.
            A number or None is passed as it is.
        keywords: Those of `score_hidden`. `recompute` isn't needed, since only one chunk is ever held.
    """
    if torch.compiler.is_compiling():
        torch._dynamo.graph_break("loss_from_hidden runs backward passes, which no graph can hold: use score_hidden")
        eagerly = torch.compiler.disable(_loss_from_hidden)
        return eagerly(hidden, weight, labels, per_token, per_token_args, keywords)
    return _loss_from_hidden(hidden, weight, labels, per_token, per_token_args, keywords)


def _loss_from_hidden(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    per_token: PerToken,
    per_token_args: Sequence[Any],
    keywords: dict[str, Any],
) -> tuple[Tensor, Scores]:
    call = _SCORE_HIDDEN.bind(hidden, weight, labels, **keywords)
    call.apply_defaults()
    vocab_size = call.arguments.pop("vocab_size")
    tp_group = call.arguments.pop("tp_group")
    source, request = hidden_and_request(**call.arguments)
    return score_with_loss(source, request, per_token, per_token_args, vocab_size=vocab_size, tp_group=tp_group)


def score_with_loss(
    source: Hidden,
    request: Request,
    per_token: PerToken,
    per_token_args: Sequence[Any],
    *,
    vocab_size: int | None,
    tp_group: groups.Group,
    grad_scale: Tensor | None = None,
) -> tuple[Tensor, Scores]:
    """Do what `loss_from_hidden` does, for a source and a request as `score` takes them.

    `grad_scale` is the gradient that the loss will get, as a 0-dim tensor, and the backward pass asserts that it is.
    With it, each chunk adds the weight's gradient to `source.weight_grad`. One backward pass must then follow, and any
    other tensor that `per_token` uses has to get its gradient from the caller.
    """
    source = source.checked(request.labels, vocab_size=vocab_size, group=tp_group)
    check_inputs(request)
    _check_loss(per_token, per_token_args, labels=request.labels)
    checked = check_options_fit(request, source.summary(), vocab_size=vocab_size, group=tp_group)
    if checked.notice is not None:
        warn_once(checked.notice)

    shape = request.labels.shape
    flat = arranged(request.flattened()._replace(vocab_size=checked.vocab_size))
    live = flat.live()
    if source.drop_masked:
        check_counts(flat)
        tokens = live_tokens(live, count=flat.num_scored)
    else:
        tokens = torch.arange(len(live), device=live.device)
    args = [_of_tokens(arg, tokens, shape=shape) if isinstance(arg, Tensor) else arg for arg in per_token_args]
    score_on_shard = functools.partial(score, vocab_size=vocab_size, tp_group=tp_group)

    if _gathers_most(source, checked._replace(gathered=flat.gathered), count=len(tokens)):
        scores = score_on_shard(source._replace(recompute=True), request._replace(gathered=flat.gathered))
        return _loss_after_head(scores, per_token, args, tokens=tokens, grad_scale=grad_scale)
    loss, chunks = _loss_in_chunks(
        source,
        flat.take(tokens),
        per_token,
        args,
        rows=source.rows_of(tokens, total=len(live)),
        score_on_shard=score_on_shard,
        ranks=Ranks(group=tp_group, sequence_parallel=source.sequence_parallel),
        grad_scale=grad_scale,
    )
    return loss, _of_all_tokens(chunks, tokens=tokens, live=live.view(shape))


def _gathers_most(source: Hidden, request: Request, *, count: int) -> bool:
    """Say whether at least half of the `count` tokens have keep sets so small that `score` runs no GEMM for them."""
    if not (source.drop_masked and request.has_keep_sets()):
        return False
    request = for_kernels(request.flattened())
    if request.without_set is None:
        return False
    with_set = count - int(request.without_set.sum()) if request.num_with_set is None else request.num_with_set
    return 2 * with_set >= count and gathering_is_cheaper(request, weight=source.weight, num_with_set=with_set)


def _loss_after_head(
    scores: Scores, per_token: PerToken, args: list[Any], *, tokens: Tensor, grad_scale: Tensor | None
) -> tuple[Tensor, Scores]:
    """Take the loss of the scored `tokens` as one chunk, and leave the head's backward pass to autograd."""
    given = _fields(scores)
    own = {name: _of_tokens(values, tokens, shape=scores.mask.shape) for name, values in given.items()}
    seed = scores.logprobs.new_ones(())
    with _without_saving_hooks():
        chunk = _take_loss(dataclasses.replace(scores, **own), per_token, args, seed=seed, has_masked=False)
    upstream = chunk.upstream or {"logprobs": torch.zeros_like(seed)}
    linear = torch.cat([grad * own[name] for name, grad in upstream.items()]).sum()  # has the loss's gradient
    loss = _total(chunk.losses, grad_scale=grad_scale) + (linear - linear.detach())
    return loss, dataclasses.replace(scores, **{name: values.detach() for name, values in given.items()})


def _loss_in_chunks(
    source: Hidden,
    request: Request,
    per_token: PerToken,
    args: list[Any],
    *,
    rows: Tensor,
    score_on_shard: Callable[..., Scores],
    ranks: Ranks,
    grad_scale: Tensor | None,
) -> tuple[Tensor, list[dict[str, Tensor]]]:
    """Return the loss and each chunk's scores. `request` and `args` are flat, and go with the hidden states' `rows`."""

    def at_rows(hidden: Tensor) -> Tensor:
        selected = ranks.whole(hidden.detach().reshape(-1, hidden.shape[-1])).index_select(0, rows)
        # A masked row may hold NaN, which a zero gradient would carry into the weight's.
        return selected if source.drop_masked else selected.masked_fill_(~request.live()[:, None], 0)

    head = ChunkHead(
        source,
        hidden=at_rows(source.hidden),
        ref_hidden=None if source.ref_hidden is None else at_rows(source.ref_hidden),
        estimator=request.estimator,
        grad_scale=grad_scale,
    )
    seed = rows.new_ones((), dtype=torch.float32) if grad_scale is None else grad_scale.detach()
    chunks = []
    with _without_saving_hooks():
        for span in head.spans():
            logits = head.logits(span)
            scores = score_on_shard(logits, request.take(span))
            own_args = [arg[span] if isinstance(arg, Tensor) else arg for arg in args]
            chunk = _take_loss(scores, per_token, own_args, seed=seed, has_masked=not source.drop_masked)
            if logits.logits.requires_grad:
                head.backpropagate(span, _gradient_of(logits.logits, scores=scores, upstream=chunk.upstream))
            chunks.append(chunk._replace(upstream={}))

    loss = _total(_joined([chunk.losses for chunk in chunks]), grad_scale=grad_scale)
    found = _Found(
        grad_rows=head.grad_hidden,
        grad_weight=None if head.adds_to_weight_grad else head.grad_weight,
        rows=rows,
        grad_scale=grad_scale,
    )
    loss = _HandOver.apply(loss, source.hidden, source.weight, found, ranks, source.weight_grad)
    return loss, [chunk.scores for chunk in chunks]


def _check_loss(per_token: PerToken, per_token_args: Sequence[Any], *, labels: Tensor) -> None:
    if not callable(per_token):
        raise ValueError(f"per_token must be a function of a chunk's scores, got {type(per_token).__name__}")
    if not isinstance(per_token_args, tuple | list):
        raise ValueError(f"per_token_args must be a tuple, got {type(per_token_args).__name__}")
    for index, arg in enumerate(per_token_args):
        name = f"per_token_args[{index}]"
        if arg is None or isinstance(arg, int | float):
            continue
        if not isinstance(arg, Tensor):
            raise ValueError(f"{name} must be a tensor, a number or None, got {type(arg).__name__}")
        if arg.shape[: labels.dim()] != labels.shape:
            raise ValueError(
                f"{name} has shape {tuple(arg.shape)}, which doesn't begin with the labels' {tuple(labels.shape)}. "
                "Expand it, or let per_token hold it if all tokens share it."
            )
        if arg.device != labels.device:
            raise ValueError(f"{name} is on device {arg.device}, but labels is on {labels.device}")


def _of_tokens(values: Tensor, tokens: Tensor, *, shape: torch.Size) -> Tensor:
    """Return the part of `values` that belongs to these of the labels, which have this `shape`."""
    return values.reshape(shape.numel(), *values.shape[len(shape) :]).index_select(0, tokens)


def _fields(scores: Scores) -> dict[str, Tensor]:
    return {name: values for name, values in vars(scores).items() if values is not None}


def _total(losses: Tensor, *, grad_scale: Tensor | None) -> Tensor:
    """Return the sum, whose graph leads to the other tensors that `per_token` uses, unless the caller sees to those."""
    total = losses.sum(dtype=torch.promote_types(losses.dtype, torch.float32))
    return total if grad_scale is None else total.detach()


def _without_saving_hooks() -> contextlib.AbstractContextManager[Any]:
    """A chunk's graph is used at once, so offloading it, or computing it again for a checkpoint, would be a waste."""
    if not saves_through_hooks():
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)


class _Chunk(NamedTuple):
    """This is what `per_token` has made of a chunk. Both dictionaries have the names of the fields of `Scores`."""

    losses: Tensor  # with a graph only if they depend on a tensor besides the scores that requires a gradient
    scores: dict[str, Tensor]
    upstream: dict[str, Tensor]  # the gradient of each score that the losses depend on


def _take_loss(scores: Scores, per_token: PerToken, args: list[Any], *, seed: Tensor, has_masked: bool) -> _Chunk:
    """`per_token` gets leaves of its own, so that its graph can outlive the chunk's logits."""
    given = _fields(scores)
    leaves = {name: value.detach().requires_grad_() for name, value in given.items() if value.requires_grad}
    losses = per_token(dataclasses.replace(scores, **leaves), *args)
    _check_losses(losses, count=len(scores.mask))
    if has_masked:
        losses = torch.where(scores.mask, losses, 0)
    has_others = _has_other_leaves(losses, known=list(leaves.values()))
    upstream = {}
    if leaves and losses.requires_grad:
        grads = torch.autograd.grad(
            losses, list(leaves.values()), seed.expand_as(losses), retain_graph=has_others, allow_unused=True
        )
        upstream = {name: grad for name, grad in zip(leaves, grads, strict=True) if grad is not None}
    return _Chunk(
        losses=losses if has_others else losses.detach(),
        scores={name: value.detach() for name, value in given.items()},
        upstream=upstream,
    )


def _check_losses(losses: Any, *, count: int) -> None:
    if not isinstance(losses, Tensor) or not losses.is_floating_point():
        kind = losses.dtype if isinstance(losses, Tensor) else type(losses).__name__
        raise ValueError(f"per_token must return a floating-point tensor with one loss for each token, got {kind}")
    if losses.shape != (count,):
        raise ValueError(
            f"per_token must return one loss for each token, without a sum or a mean: for a chunk of {count} tokens "
            f"it returned shape {tuple(losses.shape)}"
        )


def _has_other_leaves(losses: Tensor, *, known: list[Tensor]) -> bool:
    """Say whether a backward pass from `losses` would reach a tensor besides the `known` ones."""
    if not losses.requires_grad:
        return False
    seen = {torch.autograd.graph.get_gradient_edge(leaf).node for leaf in known}
    waiting: list[Node | None] = [torch.autograd.graph.get_gradient_edge(losses).node]
    while waiting:
        node = waiting.pop()
        if node is None or node in seen:
            continue
        if not node.next_functions:
            return True
        seen.add(node)
        waiting.extend(earlier for earlier, _ in node.next_functions)
    return False


def _gradient_of(logits: Tensor, *, scores: Scores, upstream: dict[str, Tensor]) -> Tensor:
    if not upstream:
        return logits.detach().zero_()
    (gradient,) = torch.autograd.grad([getattr(scores, name) for name in upstream], logits, list(upstream.values()))
    return gradient


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _of_all_tokens(chunks: list[dict[str, Tensor]], *, tokens: Tensor, live: Tensor) -> Scores:
    """Spread the chunks' scores, which are those of `tokens`, over the shape of `live`."""
    fields: dict[str, Any] = {"entropy": None, "kl": None, "mask": live}
    for name in chunks[0]:
        if name != "mask":
            values = _joined([chunk[name] for chunk in chunks])
            spread = values.new_zeros(live.numel(), *values.shape[1:]).index_copy_(0, tokens, values)
            fields[name] = spread.view((*live.shape, *values.shape[1:]))
    return Scores(**fields)


class _Found(NamedTuple):
    """The forward pass has found these gradients in fp32, for an upstream gradient of `grad_scale`, or else of 1."""

    grad_rows: Tensor | None  # this shard's part of the gradient of the hidden states' `rows`
    grad_weight: Tensor | None  # None if it isn't wanted, or if weight_grad has it already
    rows: Tensor
    grad_scale: Tensor | None


class _HandOver(torch.autograd.Function):
    """This function passes the loss on, and hands autograd the gradients that the forward pass has found."""

    @staticmethod
    def forward(
        ctx: Any, loss: Tensor, hidden: Tensor, weight: Tensor, found: _Found, ranks: Ranks, accumulator: Tensor | None
    ) -> Tensor:
        ctx.save_for_backward(*found)
        ctx.hidden_shape = hidden.shape
        ctx.dtype = weight.dtype
        ctx.ranks = ranks
        ctx.accumulator = accumulator
        ctx.has_run = False
        return loss.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        found = _Found(*ctx.saved_tensors)
        needs_grad_loss, _, needs_grad_weight = ctx.needs_input_grad[:3]
        if needs_grad_weight and found.grad_weight is None and ctx.has_run:
            raise RuntimeError("the forward pass has added to weight_grad, so the loss allows only one backward pass")
        ctx.has_run = True
        factor = grad.float() if found.grad_scale is None else None
        if found.grad_scale is not None:
            is_as_announced = (grad - found.grad_scale).abs() <= _SCALE_TOLERANCE * found.grad_scale.abs()
            message = "the loss was scaled after the head, whose gradient was made for another scale"
            require(is_as_announced, values=grad, message=message)

        grad_hidden = None
        if found.grad_rows is not None:
            pieces = groups.size(ctx.ranks.group) if ctx.ranks.sequence_parallel else 1
            own = _scaled(found.grad_rows, factor, dtype=ctx.dtype)
            whole = own.new_zeros(pieces * ctx.hidden_shape[:-1].numel(), own.shape[1]).index_copy_(0, found.rows, own)
            grad_hidden = ctx.ranks.reduce(whole).view(ctx.hidden_shape)
        grad_weight = None
        if found.grad_weight is not None and ctx.accumulator is not None:
            ctx.accumulator.addcmul_(found.grad_weight, factor)
        elif found.grad_weight is not None:
            grad_weight = _scaled(found.grad_weight, factor, dtype=ctx.dtype)
        return grad if needs_grad_loss else None, grad_hidden, grad_weight, None, None, None


def _scaled(gradient: Tensor, factor: Tensor | None, *, dtype: torch.dtype) -> Tensor:
    """Return `gradient` times `factor` in `dtype`. It is overwritten, unless another backward pass may follow."""
    if torch._C._autograd._get_current_graph_task_keep_graph():
        gradient = gradient.clone()
    return (gradient if factor is None else gradient.mul_(factor)).to(dtype)
