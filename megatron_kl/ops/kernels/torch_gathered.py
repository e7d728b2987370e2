"""The gathered ids' contract in plain torch, on any device, with all tokens' entries in one list."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_kl._limits import MAX_PROBABILITY_SUM
from megatron_kl.ops import buckets, records
from megatron_kl.ops.divergences import Dense, divergence_of
from megatron_kl.ops.kernels import torch_backend
from megatron_kl.ops.kernels.contract import LOWEST, SAVED, Upstream, by_name
from megatron_kl.ops.kernels.gathered_contract import (
    CHECKS,
    Arranged,
    Backward,
    BucketGrads,
    BucketScores,
    Head,
    gathered_of,
    picked_of,
)
from megatron_kl.ops.kernels.per_token import gradient_coefficients
from megatron_kl.ops.request import GatheredIds, Request
from megatron_kl.ops.softmax import weighted

_CPU_BLOCK = 1 << 18  # numbers of the weight that are gathered at once: on a CPU they stay in the cache
_DEVICE_BLOCK = 1 << 25


def _is_repeat(keys: Tensor) -> Tensor:
    """Say which of `keys` have come before, along the last dimension."""
    ordered, order = keys.sort(stable=True)
    return torch.empty_like(keys, dtype=torch.bool).scatter_(-1, order, ordered.diff(prepend=ordered[..., :1] - 1) == 0)


def _is_among(keys: Tensor, others: Tensor) -> Tensor:
    ordered = others.flatten().sort().values
    return torch.searchsorted(ordered, keys, right=True) > torch.searchsorted(ordered, keys)


def _culprits(fails: Tensor, values: Tensor) -> Tensor:
    return torch.where(fails, values.double(), -math.inf)


def arrange(request: Request, *, given: Tensor) -> Arranged:
    top = request.top_width()
    culprits = given.new_full((len(CHECKS), len(given)), -math.inf, dtype=torch.float64)
    found = by_name(CHECKS, culprits)
    ids = torch.where(request.live()[:, None], given, -1)
    outside = (ids < -1) | (ids >= request.vocab_size)
    if request.ids is not None and request.ids.shape[1]:
        found["ids"].copy_(_culprits(outside, ids)[:, top + 1 :].amax(1))
    picks = ids.masked_fill(outside | _is_repeat(ids), -1)

    if request.ref_top_logprobs is not None:
        found["ref_top_ids"].copy_(_culprits(outside, ids)[:, :top].amax(1))
        mass = torch.where(picks[:, :top] >= 0, request.ref_top_logprobs.float().exp(), 0).sum(1)
        found["mass"].copy_(_culprits(~(mass <= MAX_PROBABILITY_SUM), mass))
        ordered, order = ids[:, :top].sort()
        logprobs = request.ref_top_logprobs.gather(1, order)
        repeats = (ordered >= 0) & (ordered.diff(prepend=ordered[:, :1] - 1) == 0)
        found["repeat"].copy_(_culprits(repeats & (logprobs != logprobs.roll(1, 1)), ordered).amax(1))

    gathered = GatheredIds(
        picks=picks.int(),
        in_set=torch.zeros_like(picks, dtype=torch.bool),
        spans=picks.new_zeros(len(picks), 2),
        set_ids=picks.new_full((0 if request.keep_ids is None else len(request.keep_ids),), -1, dtype=torch.int32),
    )
    if request.keep_ids is not None and len(picks):
        gathered = _with_keep_sets(request, gathered, found=found)
    return Arranged(gathered=gathered, culprits=culprits)


def _with_keep_sets(request: Request, gathered: GatheredIds, *, found: dict[str, Tensor]) -> GatheredIds:
    """Add the sets to `gathered`, and their culprits to `found`."""
    assert request.keep_ids is not None and request.keep_offsets is not None
    live = request.live()
    offsets = request.keep_offsets.long().contiguous()
    count = len(request.keep_ids)
    found["first_offset"][:1] = _culprits(offsets[:1] != 0, offsets[:1])
    found["last_offset"][-1:] = _culprits(offsets[-1:] != count, offsets[-1:])
    found["offsets"].copy_(_culprits(offsets.diff() < 0, offsets[1:]))
    begins = offsets[:-1].clamp(0, count)
    ends = torch.where(live, offsets[1:].clamp(0, count), 0).maximum(begins)

    rows = torch.searchsorted(offsets[1:-1], torch.arange(count, device=live.device), right=True)
    ids = request.keep_ids.long()
    inside = (ids >= 0) & (ids < request.vocab_size)
    found["keep_ids"].scatter_reduce_(0, rows, _culprits(live[rows] & ~inside, ids), "amax")
    ids = torch.where(live[rows] & inside, ids, -1)

    first_keys = torch.arange(len(live), device=live.device) * (request.vocab_size + 1)
    keys = first_keys[rows] + ids
    pick_keys = first_keys[:, None] + gathered.picks
    is_kept = _is_among(first_keys + request.labels, keys)
    found["label"].copy_(_culprits((ends > begins) & ~is_kept, request.labels))
    return gathered._replace(
        in_set=(gathered.picks >= 0) & _is_among(pick_keys, keys),
        spans=torch.stack([begins, ends], dim=1),
        set_ids=ids.masked_fill(_is_repeat(keys) | _is_among(keys, pick_keys), -1).int(),
    )


class _Entries(NamedTuple):
    """Each is flat, with the picks first. An absent entry points at the shard's very first logit."""

    places: Tensor  # in `values`
    rows: Tensor
    columns: Tensor
    present: Tensor
    in_set: Tensor
    in_sums: Tensor  # of the whole row
    is_label: Tensor

    def within(self, logits: Tensor) -> tuple[Tensor, ...]:
        inner = max(logits.shape[1], 1)
        return self.rows // inner, self.rows % inner, self.columns


def _entries(request: Request, *, width: int) -> _Entries:
    picks, in_set, spans, set_ids = gathered_of(request)
    count, per_token = picks.shape
    ends = (spans[:, 1] - spans[:, 0]).cumsum(0)
    # Off the CPU, learning how many of the ids are these tokens' would be a host sync. The others get the spare place.
    total = 0 if count == 0 else int(ends[-1]) if picks.is_cpu else len(set_ids)
    index = torch.arange(total, device=picks.device)
    exists = index < ends[-1:]
    set_rows = torch.searchsorted(ends[:-1], index, right=True)
    set_places = torch.where(exists, index + (spans[:, 1] - ends)[set_rows], len(set_ids))
    own_ids = torch.where(exists, set_ids[set_places * exists], -1)

    pick_places = torch.arange(picks.numel(), device=picks.device)
    rows = torch.cat([pick_places // per_token, set_rows])
    ids = torch.cat([picks.flatten(), own_ids]).long()
    columns = ids - request.start
    present = request.live()[rows] & (columns >= 0) & (columns < request.columns(width))
    omitted = request.top_width() + 1 if request.top_width() else 0
    in_sums = torch.cat([pick_places % per_token >= omitted, exists]) & request.for_whole_rows().live()[rows]
    return _Entries(
        places=torch.cat([pick_places, picks.numel() + set_places]),
        rows=rows * present,
        columns=columns * present,
        present=present,
        in_set=present & torch.cat([in_set.flatten(), exists]),
        in_sums=present & in_sums,
        is_label=present & (ids == request.labels[rows]),
    )


def _as_values(request: Request, entries: _Entries, values: Tensor) -> Tensor:
    """Put a value for each entry in its place. There is one spare place at the end."""
    gathered = gathered_of(request)
    placed = values.new_empty(gathered.picks.numel() + len(gathered.set_ids) + 1)
    placed[entries.places] = torch.where(entries.present, values, 0)
    return placed


def read(request: Request, *, logits: Tensor) -> Tensor:
    entries = _entries(request, width=logits.shape[2])
    return _as_values(request, entries, logits[entries.within(logits)].float())


def write(request: Request, *, out: Tensor, values: Tensor) -> None:
    if not out.numel():
        return
    entries = _entries(request, width=out.shape[2])
    values = values[entries.places]
    # Dropping the absent entries would be a host sync. They write what belongs where they point.
    is_first, which = (entries.present & (entries.rows == 0) & (entries.columns == 0)).max(0, keepdim=True)
    first = torch.where(is_first, values[which], out[0, 0, :1])
    out[entries.within(out)] = torch.where(entries.present, values, first).to(out.dtype)


def _blocks(entries: _Entries, weight: Tensor) -> Iterator[slice]:
    size = max(1, (_CPU_BLOCK if weight.is_cpu else _DEVICE_BLOCK) // weight.shape[1])
    return (slice(begin, begin + size) for begin in range(0, len(entries.rows), size))


def project(request: Request, *, head: Head) -> Tensor:
    entries = _entries(request, width=len(head.weight))
    rows = head.rows[entries.rows]
    logits = head.weight.new_empty(len(rows), dtype=torch.float32)
    for block in _blocks(entries, head.weight):
        logits[block] = head.hidden[rows[block]].float().mul_(head.weight[entries.columns[block]]).sum(1)
    return _as_values(request, entries, logits)


def backpropagate(
    request: Request, *, head: Head, grads: Tensor, grad_hidden: Tensor | None, grad_weight: Tensor | None
) -> None:
    entries = _entries(request, width=len(head.weight))
    factors = grads[entries.places, None]

    def add(sums: Tensor, targets: Tensor, *, source: Tensor, source_rows: Tensor) -> Tensor:
        for block in _blocks(entries, head.weight):
            terms = source[source_rows[block]].float().mul_(factors[block])
            sums.index_add_(0, targets[block], terms.masked_fill_(~entries.present[block, None], 0))
        return sums

    if grad_hidden is not None:
        sums = grads.new_zeros(len(head.rows), head.hidden.shape[1])
        add(sums, entries.rows, source=head.weight, source_rows=entries.columns)
        grad_hidden[head.rows] = sums.to(grad_hidden.dtype)
    if grad_weight is not None:
        sums = add(grad_weight.float(), entries.columns, source=head.hidden, source_rows=head.rows[entries.rows])
        grad_weight.copy_(sums)


def _capped(logits: Tensor, softcap: float | None) -> Tensor:
    return logits if softcap is None else softcap * torch.tanh(logits / softcap)


def set_stats(request: Request, *, values: Tensor, width: int) -> Tensor:
    entries = _entries(request, width=width)
    rows = entries.rows
    x = _capped(values[entries.places], request.softcap)
    zeros = x.new_zeros(len(request.labels))
    target = zeros.index_add(0, rows, torch.where(entries.is_label & entries.in_set, x, 0))
    counts = entries.in_set & ~entries.is_label
    maximum = (zeros + LOWEST).scatter_reduce_(0, rows, torch.where(counts, x, LOWEST), "amax")
    weights = torch.where(counts, ((x - maximum[rows]) * request.inverse_temperature()[rows]).exp(), 0)
    total = zeros.double().index_put_((rows,), weights.double(), accumulate=True)  # which adds in a fixed order
    return torch.stack([maximum, total.float(), target])


def _softmax_grads(
    request: Request, entries: _Entries, *, x: Tensor, r: Tensor | None, saved: Tensor, upstream: Upstream
) -> Tensor:
    """Return the gradient of one softmax at each entry, by taking the entry as a row of one logit."""
    gradient = torch_backend.block_gradient(
        saved.new_empty(3, len(x), 1),
        request,
        logits=x[:, None],
        ref_logits=None if r is None else r[:, None],
        labels=torch_backend.Labels(column=torch.zeros_like(entries.rows)[:, None], owned=entries.is_label[:, None]),
        coefficients=records.take(gradient_coefficients(request, saved=saved, upstream=upstream), entries.rows),
        inverse=request.inverse_temperature()[entries.rows],
    )
    return gradient[:, 0]


def entry_grads(
    request: Request, *, values: Tensor, ref_values: Tensor | None, width: int, backward: Backward
) -> Tensor:
    entries = _entries(request, width=width)
    x = values[entries.places]
    r = None if ref_values is None else ref_values[entries.places]
    whole = request.for_whole_rows()
    of_rows = _softmax_grads(whole, entries, x=x, r=r, saved=backward.saved, upstream=backward.upstream)
    grads = torch.where(entries.in_sums, of_rows, 0)
    if backward.set_saved is not None:
        sets = request.for_keep_sets()
        of_sets = _softmax_grads(sets, entries, x=x, r=None, saved=backward.set_saved, upstream=backward.set_upstream)
        grads += torch.where(entries.in_set, of_sets, 0)
    if backward.grad_picked is not None:
        picked_of(request, grads).add_(backward.grad_picked)
    return _as_values(request, entries, grads)


class _Buckets(NamedTuple):
    """The matrices are [T, K + 2]: the reference's ids, the label unless it is among them, and all other tokens."""

    logprobs: Tensor
    is_label: Tensor
    surprises: Tensor  # their mean is the entropy
    kl_slopes: Tensor  # by the buckets' logits
    scores: BucketScores


def _renormalized(logits: Tensor) -> Tensor:
    total = logits.logsumexp(1, keepdim=True)
    return logits - total.masked_fill(total == -math.inf, 0)


def _buckets(request: Request, *, picked: Tensor, saved: Tensor) -> _Buckets:
    assert request.ref_top_logprobs is not None and request.estimator is not None
    divergence = divergence_of(request.estimator)
    assert isinstance(divergence, Dense)
    top = request.top_width()
    ids = torch.nn.functional.pad(gathered_of(request).picks[:, : top + 1], (0, 1), value=-1)
    others = by_name(SAVED, saved)
    inverse = request.inverse_temperature().double()
    z_others = (others["maximum"] * inverse + others["log_total"]).masked_fill(others["maximum"] == LOWEST, -math.inf)
    z = _capped(picked[:, : top + 1].double(), request.softcap) * inverse[:, None]
    z = torch.cat([z.masked_fill(ids[:, :-1] < 0, -math.inf), z_others[:, None]], dim=1)
    normalizer = z.logsumexp(1)
    logprobs = z - normalizer[:, None]
    surprises = -logprobs
    surprises[:, -1] += others["entropy"]

    in_top = ids[:, :top] >= 0
    ref_logprobs = request.ref_top_logprobs.masked_fill(~in_top, -math.inf)
    compared = logprobs
    if request.rest == "renormalize":
        compared = torch.nn.functional.pad(_renormalized(z[:, :top]), (0, 2), value=-math.inf)
        ref_logprobs = _renormalized(ref_logprobs)
    terms = divergence.on_buckets(compared[:, :top], ref_logprobs, request.jsd_beta)
    if request.rest == "sampled":
        terms = buckets.centered(terms, compared[:, :top], ref_logprobs)
    kl = terms.values.sum(1)
    slopes = torch.nn.functional.pad(terms.slopes, (0, 2))
    total_slope = slopes.sum(1)
    if request.rest == "tail":
        tail = logprobs[:, top:].logsumexp(1)
        has_all = in_top.sum(1) == request.vocab_size
        ref_tail = buckets.reference_tail(ref_logprobs.logsumexp(1), policy_tail=tail, has_all=has_all)
        of_tail = divergence.on_buckets(tail, ref_tail, request.jsd_beta)
        kl += of_tail.values
        total_slope += of_tail.slopes
        slopes[:, top:] = weighted(_renormalized(z[:, top:]).exp(), of_tail.slopes[:, None])

    is_label = ids == request.labels[:, None]
    scores = BucketScores(
        logprobs=torch.where(is_label, logprobs, 0).sum(1),
        entropy=weighted(logprobs.exp(), surprises).sum(1),
        kl=kl,
        normalizer=normalizer,
    )
    kl_slopes = slopes - compared.exp() * total_slope[:, None]
    return _Buckets(logprobs=logprobs, is_label=is_label, surprises=surprises, kl_slopes=kl_slopes, scores=scores)


def bucket_scores(request: Request, *, picked: Tensor, saved: Tensor) -> BucketScores:
    live = request.live()
    logprobs, entropy, kl, normalizer = (
        torch.where(live, values, 0) for values in _buckets(request, picked=picked, saved=saved).scores
    )
    return BucketScores(logprobs=logprobs.float(), entropy=entropy.float(), kl=kl.float(), normalizer=normalizer)


def bucket_grads(request: Request, *, picked: Tensor, saved: Tensor, upstream: Upstream) -> BucketGrads:
    found = _buckets(request, picked=picked, saved=saved)
    live = request.live()
    probabilities = found.logprobs.exp()
    slopes = Upstream(
        logprobs=found.is_label.double() - probabilities,
        entropy=weighted(probabilities, found.surprises - found.scores.entropy[:, None]),
        kl=found.kl_slopes,
        normalizer=probabilities,
    )
    grads = torch.zeros_like(probabilities)
    for grad, slope in zip(upstream, slopes, strict=True):
        if grad is not None and slope is not None:
            grads += grad[:, None] * slope
    count = request.top_width() + 1
    of_picks = grads[:, :count] * request.inverse_temperature()[:, None]
    if request.softcap is not None:
        of_picks *= 1 - torch.tanh(picked[:, :count].double() / request.softcap).square()
    of_picks = torch.nn.functional.pad(of_picks, (0, picked.shape[1] - count))
    of_entropy = probabilities[:, -1] * (0 if upstream.entropy is None else upstream.entropy)
    return BucketGrads(
        picked=torch.where(live[:, None], of_picks, 0).float(),
        entropy=torch.where(live, of_entropy, 0).float(),
        normalizer=torch.where(live, grads[:, -1], 0).float(),
    )
