"""Logprobs, entropy and KL from hidden states and one shard of the language-model head."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron_kl._support import check_integer
from megatron_kl.distributed import groups
from megatron_kl.ops import operators, records
from megatron_kl.ops.divergences import is_dense
from megatron_kl.ops.estimators import check_like
from megatron_kl.ops.gathered.entries import Entries
from megatron_kl.ops.gathered.picks import make_picks
from megatron_kl.ops.gathered.results import make_scores, make_task
from megatron_kl.ops.kernels.contract import Targets
from megatron_kl.ops.kernels.per_token import require
from megatron_kl.ops.operators import Found
from megatron_kl.ops.projection import Projection, backpropagate, head_grads, head_mixture, head_stats
from megatron_kl.ops.scores import Scores, check_operand, check_reference_width, make_targets, wants_gradient

# Each chunk reads and writes the weight's fp32 gradient once; this many rows hide that behind the GEMM.
_GPU_CHUNK = 2048
_CPU_CHUNK = 256


class _Plan(NamedTuple):
    """Everything that gets no gradient, besides the targets."""

    ref_hidden: Tensor | None
    ref_weight: Tensor | None
    rows: Tensor | None
    dtype: torch.dtype
    chunk_size: int
    entries_apart: bool
    may_sync: bool
    keep: bool
    group: groups.Group
    sequence_parallel: bool
    accumulator: Tensor | None

    def whole(self, hidden: Tensor) -> Tensor:
        return groups.all_gather(hidden, self.group) if self.sequence_parallel else hidden


class _FromForward(NamedTuple):
    kept: Tensor
    saved: Tensor


class _ScoreHidden(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Targets, entries: Entries, plan: _Plan
    ) -> tuple[Tensor | None, ...]:
        head = Projection(
            hidden=plan.whole(hidden),
            weight=weight,
            ref_hidden=None if plan.ref_hidden is None else plan.whole(plan.ref_hidden),
            ref_weight=plan.ref_weight,
            rows=plan.rows,
            dtype=plan.dtype,
            chunk_size=plan.chunk_size,
            entries_apart=plan.entries_apart,
            may_sync=plan.may_sync,
        )
        local = head_stats(targets=targets, entries=entries, head=head, keep=plan.keep)
        message = operators.Message(
            stats=local.stats,
            picked=None if entries.ids is None else local.picked,
            candidates=local.candidates if targets.top_k else None,
        )
        gathered = message.gather(plan.group)
        merged = operators.merge_stats(targets=targets, stats=gathered.stats)
        if targets.term() == "mixture":
            sums = head_mixture(targets=targets, head=head, kept=local.kept if plan.keep else None, saved=merged.saved)
            sums = groups.all_gather(sums[None], plan.group)
            merged = operators.merge_mixture(targets=targets, first=merged, sums=sums)
        results = _FromForward(kept=local.kept, saved=merged.saved)
        records.save(ctx, results=results, targets=targets.for_backward(), entries=entries, head=head)
        ctx.plan = plan._replace(ref_hidden=None, ref_weight=None, rows=None)  # autograd holds those, and frees them
        ctx.has_logits = plan.keep
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)
        return tuple(operators.found_in(targets, merged, gathered))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        results, targets, entries, head = records.restore(
            ctx, results=_FromForward, targets=Targets, entries=Entries, head=Projection
        )
        upstream, of_entries = operators.upstream_of(grads)
        plan = ctx.plan
        for_hidden, for_weight = ctx.needs_input_grad[:2]
        kept = results.kept if ctx.has_logits else None
        compute: Any = head_grads
        if not torch.compiler.is_compiling():
            # The logits turn into their gradient, so a second backward pass has to compute them again.
            ctx.has_logits = False
            kept = None if kept is None else kept.data
            compute = functools.partial(backpropagate, overwrite=True, accumulator=plan.accumulator)
        found = compute(
            targets=targets,
            entries=entries,
            head=head,
            kept=kept,
            saved=results.saved,
            upstream=upstream,
            of_entries=of_entries,
            for_hidden=for_hidden,
            for_weight=for_weight,
        )
        grad_hidden = None
        if for_hidden:
            reduce = groups.reduce_scatter if plan.sequence_parallel else groups.all_reduce
            grad_hidden = reduce(found.hidden, plan.group)
        grad_weight = found.weight if for_weight and plan.accumulator is None else None
        return grad_hidden, grad_weight, None, None, None


def _autocast(tensor: Any) -> Any:
    """An operand as `F.linear` would take it."""
    if not isinstance(tensor, Tensor) or not tensor.is_floating_point() or tensor.dtype == torch.float64:
        return tensor
    device = tensor.device.type
    return tensor.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else tensor


def _check_head(prefix: str, hidden: Tensor, weight: Tensor, labels: Tensor, shards: int) -> None:
    check_operand(f"{prefix}hidden", hidden, labels)
    check_operand(f"{prefix}weight", weight, labels)
    if weight.dim() != 2 or weight.shape[1] != hidden.shape[-1] or weight.shape[0] == 0:
        raise ValueError(f"{prefix}weight has shape {tuple(weight.shape)}, but must be [V/tp, {hidden.shape[-1]}]")
    if weight.dtype != hidden.dtype:
        raise ValueError(f"{prefix}hidden has dtype {hidden.dtype}, but {prefix}weight has dtype {weight.dtype}")
    leading = tuple(hidden.shape[:-1])
    expected = (leading[0] * shards, *leading[1:]) if leading else ()
    if tuple(labels.shape) != expected:
        raise ValueError(
            f"labels has shape {tuple(labels.shape)}, but {prefix}hidden {tuple(hidden.shape)} needs {expected}"
        )


@groups.required_with_several_ranks("tp_group")
def score_hidden(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    ref_logprobs: Tensor | None = None,
    old_logprobs: Tensor | None = None,
    estimator: str = "k3",
    entropy: bool = False,
    mask: Tensor | None = None,
    temperature: float | Tensor = 1.0,
    softcap: float | None = None,
    ref_softcap: float | None = None,
    vocab_size: int | None = None,
    tp_group: groups.Group = None,
    backend: str = "auto",
    ref_hidden: Tensor | None = None,
    ref_weight: Tensor | None = None,
    sequence_parallel: bool = False,
    recompute: bool = False,
    drop_masked: bool = True,
    fp32_logits: bool = False,
    chunk_size: int | None = None,
    weight_grad: Tensor | None = None,
    jsd_beta: float = 0.5,
    ref_top_ids: Tensor | None = None,
    ref_top_logprobs: Tensor | None = None,
    rest: str = "tail",
    ids: Tensor | None = None,
    top_k: int | None = None,
    keep_ids: Tensor | None = None,
    keep_offsets: Tensor | None = None,
    num_scored: int | None = None,
    num_with_set: int | None = None,
) -> Scores:
    """`score_logits(hidden @ weight.T, labels)`, without paying for masked rows.

    Gradient flows to `hidden`, summed over `tp_group`, and to `weight`, summed over rows in fp32. Forward has one
    all-gather of statistics. Arguments that aren't listed here are `score_logits`'s. For logits that are scaled
    by c, divide the temperature by c. Under autocast, hidden states and weights are cast as `F.linear` casts them.

    "full", "forward" and "jsd" always take the GEMMs' fp32 results, because rounded logits would add about 1e-3 to the
    divergence. With operands in half precision they imply `recompute`, unless `fp32_logits` asks to keep those results.

    With keep sets and at most a sampled KL, a token that has a set needs only its own rows of the weight. Unless
    `drop_masked` is off, those are all that is touched, and no GEMM runs for it.

    Args:
        hidden: [..., H], or [s/tp, b, H] with `sequence_parallel`.
        weight: This rank's shard [V/tp, H] of the head, in `hidden`'s dtype.
        labels: [...], or [s, b] with `sequence_parallel`.
        ref_hidden: The reference's hidden states, laid out like `hidden`, for "full", "forward" and "jsd".
        ref_weight: The reference's shard of the head. Its logits are only ever held a chunk at a time.
        sequence_parallel: Whether `hidden` is split over `tp_group` along its first dimension.
        recompute: Hold one chunk of logits and compute them again in backward: 4 GEMMs in place of 3.
            A pass without gradients always holds one chunk.
        drop_masked: Leave masked rows out of the GEMMs, at the price of one host sync unless you pass `num_scored`.
        fp32_logits: Keep the GEMM's fp32 result, rather than round it to the weight's dtype.
        chunk_size: The most rows in a chunk: by default 2048 on a GPU and 256 on a CPU.
        weight_grad: An fp32 tensor like `weight`. Backward adds the weight's gradient to it, and hands autograd none.
        num_scored: How many tokens aren't masked, if the host knows. It then never waits for a GPU. A wrong count
            is an error.
        num_with_set: With `num_scored` and keep sets, how many of those tokens have a set that isn't empty.
    """
    reference_wants_gradient = wants_gradient(ref_logprobs, ref_hidden, ref_weight, ref_top_logprobs)
    hidden = _autocast(hidden)
    weight = _autocast(weight)
    ref_hidden = _autocast(ref_hidden)
    ref_weight = _autocast(ref_weight)
    shards = groups.size(tp_group) if sequence_parallel else 1
    _check_head("", hidden, weight, labels, shards)
    if (ref_hidden is None) != (ref_weight is None):
        raise ValueError("ref_hidden and ref_weight go together")
    if ref_hidden is not None and ref_weight is not None:
        _check_head("ref_", ref_hidden, ref_weight, labels, shards)
        if len(ref_weight) != len(weight):
            problem = f"ref_weight has {len(ref_weight)} vocabulary rows, but weight has {len(weight)}"
            check_reference_width(len(ref_weight), problem=problem, vocab_size=vocab_size, group=tp_group)
        ref_hidden = ref_hidden.detach().reshape(-1, ref_hidden.shape[-1])
        ref_weight = ref_weight.detach()
    check_like("weight_grad", weight_grad, "weight", weight)
    if weight_grad is not None and (weight_grad.dtype != torch.float32 or torch.compiler.is_compiling()):
        raise ValueError("weight_grad must have dtype float32, and can't be used under torch.compile")
    picks = make_picks(
        labels,
        ids=ids,
        ref_top_ids=ref_top_ids,
        ref_top_logprobs=ref_top_logprobs,
        keep_ids=keep_ids,
        keep_offsets=keep_offsets,
    )
    targets = make_targets(
        labels,
        weight.shape[0],
        ref_logprobs=ref_logprobs,
        old_logprobs=old_logprobs,
        has_dense_reference=ref_hidden is not None,
        ref_top_logprobs=ref_top_logprobs,
        policy_wants_gradient=wants_gradient(hidden, weight),
        reference_wants_gradient=reference_wants_gradient,
        dense_arguments="ref_hidden and ref_weight",
        estimator=estimator,
        jsd_beta=jsd_beta,
        rest=rest,
        top_k=top_k,
        entropy=entropy,
        mask=mask,
        temperature=temperature,
        softcap=softcap,
        ref_softcap=ref_softcap,
        vocab_size=vocab_size,
        tp_group=tp_group,
        backend=backend,
    )
    widens = is_dense(estimator) and weight.dtype != torch.float32 and not fp32_logits
    if chunk_size is None:
        chunk_size = _CPU_CHUNK if hidden.is_cpu else _GPU_CHUNK
        if widens and recompute:  # whoever asks for that is short of memory
            chunk_size //= 3
    if num_scored is not None and (num_with_set is None) != (keep_ids is None):
        raise ValueError("with num_scored, keep sets and num_with_set go together")
    if num_with_set is not None and num_scored is None:
        raise ValueError("num_with_set needs num_scored")
    task = make_task(targets, picks, may_skip_rows=drop_masked)
    targets = task.dense
    entries = task.entries
    live = targets.live()
    rows = None
    if drop_masked:
        count = num_scored
        if count is not None and num_with_set is not None and task.keep_sets_alone:
            count -= num_with_set
        rows = _live_rows(live, count=count)
        targets = records.take(targets._replace(mask=None), rows)
        if entries.rows is not None and not task.keep_sets_alone:
            # A masked row's entries are blank, so it does no harm that they join a neighbour.
            entries = entries._replace(rows=(live.cumsum(0) - 1).clamp(min=0)[entries.rows])
    plan = _Plan(
        ref_hidden=ref_hidden,
        ref_weight=ref_weight,
        rows=rows,
        dtype=torch.float32 if fp32_logits or widens else weight.dtype,
        chunk_size=check_integer("chunk_size", chunk_size),
        entries_apart=task.keep_sets_alone,
        may_sync=drop_masked and (num_scored is None or hidden.is_cpu),
        keep=not (recompute or widens) and torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad),
        group=tp_group,
        sequence_parallel=sequence_parallel,
        accumulator=weight_grad,
    )
    found = Found(*_ScoreHidden.apply(hidden.reshape(-1, hidden.shape[-1]), weight, targets, entries, plan))
    if rows is not None:
        found = _with_masked_rows(found, rows=rows, live=live, asked=task.asked)
    return make_scores(task, found, labels.shape, rest=rest)


def _live_rows(live: Tensor, *, count: int | None) -> Tensor:
    """Their indices. Only without their `count` does the host have to wait for it."""
    if count is None:
        return live.nonzero()[:, 0]
    found = live.sum()
    require(found == count, values=found, message="num_scored or num_with_set doesn't fit the tokens that are scored")
    return torch.nonzero_static(live, size=count, fill_value=0)[:, 0]


def _with_masked_rows(found: Found, *, rows: Tensor, live: Tensor, asked: Targets) -> Found:
    """From results for the `rows` that are `live` to results for all. What wasn't `asked` for is left as it is."""

    def spread(values: Tensor) -> Tensor:
        return values.new_zeros((live.shape[0], *values.shape[1:])).index_copy_(0, rows, values)

    return Found(
        logprobs=spread(found.logprobs),
        entropy=spread(found.entropy) if asked.entropy else found.entropy,
        kl=spread(found.kl) if asked.estimator else found.kl,
        normalizer=None if found.normalizer is None else spread(found.normalizer),
        picked=found.picked,
        live=live,
        top_ids=None if found.top_ids is None else spread(found.top_ids),
        top_logits=None if found.top_logits is None else spread(found.top_logits),
    )
