"""Logprobs, entropy and KL from one shard of the logits."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron_kl.distributed import groups
from megatron_kl.ops import operators, records
from megatron_kl.ops.gathered.entries import Entries, write_gradient
from megatron_kl.ops.gathered.picks import make_picks
from megatron_kl.ops.gathered.results import make_scores, make_task
from megatron_kl.ops.kernels.contract import Targets
from megatron_kl.ops.scores import Scores, check_operand, check_reference_width, make_targets, wants_gradient


def _row_split(*tensors: Tensor) -> tuple[int, int]:
    """The [A, B] as which the leading dimensions can be viewed: a slice such as logits[:, :-1] needs both."""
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
    """Whether hooks such as `save_on_cpu` are active. Autograd then no longer notices an overwritten tensor."""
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
    """In backward: whether the graph is being freed, and no other tensor shares the memory of the saved `logits`."""
    storage = logits.untyped_storage()
    holders = torch._C._storage_Use_Count(storage._cdata)  # `logits` and `storage` are two
    is_torchs_own = storage.resizable()
    return holders == 2 and is_torchs_own and not torch._C._autograd._get_current_graph_task_keep_graph()


class _FromForward(NamedTuple):
    logits: Tensor
    ref_logits: Tensor | None
    saved: Tensor
    inplace: bool
    may_overwrite: bool


class _ScoreLogits(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        ref_logits: Tensor | None,
        targets: Targets,
        entries: Entries,
        group: groups.Group,
        inplace: bool,
    ) -> tuple[Tensor | None, ...]:
        message = operators.Message(
            stats=operators.shard_stats(targets=targets, logits=logits, ref_logits=ref_logits),
            picked=None
            if entries.ids is None
            else operators.shard_entries(targets=targets, entries=entries, logits=logits),
            candidates=operators.shard_candidates(targets=targets, logits=logits) if targets.top_k else None,
        )
        gathered = message.gather(group)
        merged = operators.merge_stats(targets=targets, stats=gathered.stats)
        if ref_logits is not None and targets.term() == "mixture":
            sums = operators.shard_mixture(targets=targets, logits=logits, ref_logits=ref_logits, saved=merged.saved)
            merged = operators.merge_mixture(targets=targets, first=merged, sums=groups.all_gather(sums[None], group))
        may_overwrite = _may_overwrite(logits)
        results = _FromForward(
            logits=logits.detach() if may_overwrite else logits,  # a tensor of our own, so that other holders show
            ref_logits=ref_logits,
            saved=merged.saved,
            inplace=inplace,
            may_overwrite=may_overwrite,
        )
        records.save(ctx, results=results, targets=targets.for_backward(), entries=entries)
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)
        return tuple(operators.found_in(targets, merged, gathered))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        results, targets, entries = records.restore(ctx, results=_FromForward, targets=Targets, entries=Entries)
        upstream, of_entries = operators.upstream_of(grads)
        shared = {
            "ref_logits": results.ref_logits,
            "saved": results.saved,
            "upstream": upstream,
            "of_entries": of_entries,
        }
        if results.may_overwrite and (results.inplace or _is_last_use(results.logits)):
            grad = results.logits.detach()
            write_gradient(targets, entries, out=grad, logits=grad, **shared)
            # A kernel writes behind autograd's back. This makes any other reader of the logits raise.
            torch.autograd.graph.increment_version(results.logits)
        else:
            grad = operators.shard_grad(targets=targets, entries=entries, logits=results.logits, **shared)
        return grad, None, None, None, None, None


@groups.required_with_several_ranks("tp_group")
def score_logits(
    logits: Tensor,
    labels: Tensor,
    *,
    ref_logprobs: Tensor | None = None,
    ref_logits: Tensor | None = None,
    old_logprobs: Tensor | None = None,
    estimator: str = "k3",
    entropy: bool = False,
    mask: Tensor | None = None,
    temperature: float | Tensor = 1.0,
    softcap: float | None = None,
    ref_softcap: float | None = None,
    vocab_size: int | None = None,
    tp_group: groups.Group = None,
    inplace: bool = False,
    backend: str = "auto",
    jsd_beta: float = 0.5,
    ref_top_ids: Tensor | None = None,
    ref_top_logprobs: Tensor | None = None,
    rest: str = "tail",
    ids: Tensor | None = None,
    top_k: int | None = None,
    keep_ids: Tensor | None = None,
    keep_offsets: Tensor | None = None,
) -> Scores:
    """Score `labels` under p = softmax(logits / temperature), over a vocabulary that is split across `tp_group`.

    Forward reads the shard once and all-gathers a few floats per token. A JSD from `ref_logits` does both twice, and
    `top_k` takes one more read. Backward reads it once, writes the gradient once, and has no collective. Gradient flows
    to `logits` alone, from any per-token upstream gradient that is equal on the tensor-parallel ranks. The host never
    waits for a GPU.

    Args:
        logits: This rank's shard [..., V/tp], in fp32, bf16 or fp16. All shards are equally wide.
        labels: Global token ids [...], already shifted. -100 masks a token.
        ref_logprobs: The reference's logprobs [...], for a sampled estimator.
        ref_logits: The reference's shard, for "full", "forward" and "jsd". With `vocab_size` and no TP, it may be
            padded to another width than `logits`.
        old_logprobs: The sampling policy's logprobs [...]. See `kl_estimate`.
        estimator: A name that `kl_estimate` takes. Or, with `ref_logits` or a top-k reference q: "full" or "reverse"
            for KL(p || q), "forward" for KL(q || p), and "jsd" for beta KL(q || M) + (1 - beta) KL(p || M) with
            M = beta q + (1 - beta) p.
        entropy: Whether to return -sum p log p.
        mask: Rows where it is 0 aren't read, and get 0 as value and gradient.
        temperature: A number, or a tensor per token. It applies to `ref_logits` too.
        softcap: c, to turn each logit x into c tanh(x / c) before the temperature. A logit of -inf becomes -c.
        ref_softcap: The same for `ref_logits`, which `softcap` doesn't touch.
        vocab_size: The true size. Columns from there on are padding, and take no probability.
        tp_group: The ranks that share the vocabulary. None means that this rank has all of it.
        inplace: Let backward overwrite `logits` with their gradient even if something else still holds them. It never
            does so under torch.compile, or under saved-tensor hooks such as `save_on_cpu`, which switch off autograd's
            check of overwritten tensors.
        backend: "triton", "native" or "torch". "auto" takes Triton on a GPU and the native kernels on a CPU.
        jsd_beta: beta. 0 is defined as "forward", and 1 as "full".
        ref_top_ids: A top-k reference's global ids [..., K], with -1 for padding. A repeated id counts once.
            An id whose logprob is -inf, or -9999 or less, is padding too.
        ref_top_logprobs: Its logprobs of those, over its whole vocabulary. They are taken as given, not tempered.
        rest: What becomes of the other tokens. "tail" makes them one more bucket on both sides, "renormalize" scales
            both sides to sum to 1 over the K, and "truncate" cuts the sum short, which the JSD refuses.
        ids: Global ids [..., K], which may repeat. They give `id_logprobs` over the whole vocabulary, with gradient.
            An id of -1 is padding, and gives 0.
        top_k: Gives the policy's `top_ids` and `top_logprobs` [..., K], best first and without gradient. Ties go to
            the lower id.
        keep_ids: The global ids of every token's keep set, flat. `logprobs`, and a sampled KL, are then those of the
            softmax over the set, which must hold the label. All other results stay over the whole vocabulary.
        keep_offsets: Where each set begins, for the labels in row-major order, and then where the last one ends.
            An empty set stands for the whole vocabulary.
    """
    check_operand("logits", logits, labels)
    if labels.shape != logits.shape[:-1]:
        raise ValueError(
            f"labels has shape {tuple(labels.shape)}, but logits of shape {tuple(logits.shape)} "
            f"need {tuple(logits.shape[:-1])}"
        )
    if ref_logits is not None:
        check_operand("ref_logits", ref_logits, labels)
        if ref_logits.shape != logits.shape:
            problem = f"ref_logits has shape {tuple(ref_logits.shape)}, but logits has shape {tuple(logits.shape)}"
            if ref_logits.shape[:-1] != logits.shape[:-1]:
                raise ValueError(problem)
            check_reference_width(ref_logits.shape[-1], problem=problem, vocab_size=vocab_size, group=tp_group)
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
        logits.shape[-1],
        ref_logprobs=ref_logprobs,
        old_logprobs=old_logprobs,
        has_dense_reference=ref_logits is not None,
        ref_top_logprobs=ref_top_logprobs,
        policy_wants_gradient=wants_gradient(logits),
        reference_wants_gradient=wants_gradient(ref_logprobs, ref_logits, ref_top_logprobs),
        dense_arguments="ref_logits",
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
    split = _row_split(logits) if ref_logits is None else _row_split(logits, ref_logits)
    rows = logits.reshape(*split, logits.shape[-1])
    ref_rows = None if ref_logits is None else ref_logits.detach().reshape(*split, ref_logits.shape[-1])
    task = make_task(targets, picks)
    found = _ScoreLogits.apply(rows, ref_rows, task.dense, task.entries, tp_group, inplace)
    return make_scores(task, operators.Found(*found), labels.shape, rest=rest)
