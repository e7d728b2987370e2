"""`score`, which every caller goes through, and the two public ops that wrap it."""

from typing import Any

from torch import Tensor

from megatron_kl.distributed import groups
from megatron_kl.ops.checks import check_inputs, check_options_fit
from megatron_kl.ops.gathered.results import for_kernels, make_scores
from megatron_kl.ops.hidden import Hidden
from megatron_kl.ops.logits import Logits
from megatron_kl.ops.request import Request, Scores


def score(source: Logits | Hidden, request: Request, *, vocab_size: int | None, tp_group: groups.Group) -> Scores:
    """Score the tokens of `request` under the logits that `source` holds, or computes a chunk at a time."""
    source = source.checked(request.labels, vocab_size=vocab_size, group=tp_group)
    check_inputs(request)
    for_shard = check_options_fit(request, source.summary(), vocab_size=vocab_size, group=tp_group)
    flat = for_kernels(for_shard.flattened())
    return make_scores(flat, source.run(flat, tp_group), request.labels.shape)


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
        ref_logprobs: The reference's logprobs [...], for a sampled estimator or a sampled `rest`.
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
            both sides to sum to 1 over the K, and "truncate" cuts the sum short, which the JSD refuses. "sampled"
            estimates their part of "full" from the label, without bias in value or gradient. It needs `ref_logprobs`,
            `old_logprobs`, no keep sets, and ids that don't depend on the label: remove one that an engine appended.
        ids: Global ids [..., K], which may repeat. They give `id_logprobs` over the whole vocabulary, with gradient.
            An id of -1 is padding, and gives 0.
        top_k: Gives the policy's `top_ids` and `top_logprobs` [..., K], best first and without gradient. Ties go to
            the lower id.
        keep_ids: The global ids of every token's keep set, flat. `logprobs`, and a sampled KL, are then those of the
            softmax over the set, which must hold the label. All other results stay over the whole vocabulary.
        keep_offsets: Where each set begins, for the labels in row-major order, and then where the last one ends.
            An empty set stands for the whole vocabulary.
    """
    source = Logits(logits=logits, ref_logits=ref_logits, inplace=inplace)
    request = Request(
        labels=labels,
        mask=mask,
        ref_logprobs=ref_logprobs,
        old_logprobs=old_logprobs,
        ids=ids,
        ref_top_ids=ref_top_ids,
        ref_top_logprobs=ref_top_logprobs,
        keep_ids=keep_ids,
        keep_offsets=keep_offsets,
        softcap=softcap,
        ref_softcap=ref_softcap,
        entropy=entropy,
        estimator=estimator,
        jsd_beta=jsd_beta,
        rest=rest,
        top_k=top_k,
        backend=backend,
    )
    return score(source, _at_temperature(request, temperature), vocab_size=vocab_size, tp_group=tp_group)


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
    """Compute `score_logits(hidden @ weight.T, labels)`, without paying for masked rows.

    Gradient flows to `hidden`, summed over `tp_group`, and to `weight`, summed over rows in fp32. Forward has one
    all-gather of statistics. Arguments that aren't listed here are `score_logits`'s. For logits that are scaled
    by c, divide the temperature by c. Under autocast, hidden states and weights are cast as `F.linear` casts them.

    "full", "forward" and "jsd" always take the GEMMs' fp32 results, because rounded logits would add about 1e-3 to the
    divergence. With operands in half precision they imply `recompute`, unless `fp32_logits` asks to keep those results.

    With keep sets and at most a sampled KL, a token that has a set needs only its own rows of the weight. Where
    the sets are small enough for that to beat a GEMM, and `drop_masked` is on, those are all that is touched.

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
    source, request = hidden_and_request(
        hidden=hidden,
        weight=weight,
        ref_hidden=ref_hidden,
        ref_weight=ref_weight,
        sequence_parallel=sequence_parallel,
        recompute=recompute,
        drop_masked=drop_masked,
        fp32_logits=fp32_logits,
        chunk_size=chunk_size,
        weight_grad=weight_grad,
        labels=labels,
        mask=mask,
        temperature=temperature,
        ref_logprobs=ref_logprobs,
        old_logprobs=old_logprobs,
        ids=ids,
        ref_top_ids=ref_top_ids,
        ref_top_logprobs=ref_top_logprobs,
        keep_ids=keep_ids,
        keep_offsets=keep_offsets,
        softcap=softcap,
        ref_softcap=ref_softcap,
        entropy=entropy,
        estimator=estimator,
        jsd_beta=jsd_beta,
        rest=rest,
        top_k=top_k,
        backend=backend,
        num_scored=num_scored,
        num_with_set=num_with_set,
    )
    return score(source, request, vocab_size=vocab_size, tp_group=tp_group)


def hidden_and_request(*, temperature: float | Tensor, **arguments: Any) -> tuple[Hidden, Request]:
    """Sort the arguments of `score_hidden` into the two records that `score` takes."""
    source = Hidden(**{name: value for name, value in arguments.items() if name in Hidden._fields})
    request = Request(**{name: value for name, value in arguments.items() if name not in Hidden._fields})
    return source, _at_temperature(request, temperature)


def _at_temperature(request: Request, temperature: float | Tensor) -> Request:
    """A tensor may have one value for all tokens, one for each sequence, or one for each token."""
    if not isinstance(temperature, Tensor):
        return request._replace(temperature=temperature)
    labels = request.labels
    if isinstance(labels, Tensor) and temperature.dim() in (0, labels.dim()):
        sizes = zip(temperature.shape, labels.shape, strict=False)
        if all(size in (1, wanted) for size, wanted in sizes):
            temperature = temperature.expand(labels.shape)
    return request._replace(temperatures=temperature)
