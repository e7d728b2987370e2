"""From what the forward step passed to the model to one checked `Request` for each micro-batch.

A rank's whole rollout batch is checked at once, so that launches and host syncs don't grow with its micro-batches.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_kl._limits import MISSING_LOGPROB
from megatron_kl._support import warn_once
from megatron_kl.distributed import groups
from megatron_kl.mcore.domains import NO_KL
from megatron_kl.mcore.model.intercept import Arguments
from megatron_kl.mcore.step.microbatch import MicroBatch, View
from megatron_kl.mcore.step.replay import BATCH_KEYWORDS
from megatron_kl.mcore.step.sampled_rest import faults_of_top_k
from megatron_kl.ops.checks import check_inputs, check_tail
from megatron_kl.ops.divergences import SAMPLED_REST
from megatron_kl.ops.estimators import check_like
from megatron_kl.ops.gathered.arrange import arrange, arrange_and_validate
from megatron_kl.ops.request import IGNORE_LABEL, Request
from megatron_kl.rl.meters import flattened
from megatron_kl.rl.sequences import Sequences
from megatron_kl.settings import RegularizerSettings

# Only the training pass takes these, and a pass may supply them instead. So the micro-batch holds them.
_LOGPROBS = ("ref_logprobs", "sampler_logprobs")
_HARM = {"ref_logprobs": "The KL would be too high", "sampler_logprobs": "The policy ratio would be too high"}
_INTEGERS = (torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64)
_ROUNDING = 1e-4  # of a logprob that should be 0


class _Check(NamedTuple):
    has_failed: Tensor  # one boolean, on the device
    report: Callable[[], object]  # raises or warns


def read_microbatches(
    calls: Sequence[Arguments],
    settings: RegularizerSettings,
    *,
    vocab_size: int,
    num_domains: int,
    cp_group: groups.Group,
) -> tuple[list[MicroBatch], bool]:
    """Return the micro-batches, and whether a `loss_mask` holds weights other than 0 and 1.

    While nothing is wrong, the host waits for the device once. There is no collective, so one rank alone may raise.
    """
    if not calls:
        return [], False
    requests = [_request(call, settings, vocab_size=vocab_size) for call in calls]
    tokens = _JoinedCalls(calls)
    logprobs = {name: values for name in _LOGPROBS if (values := tokens.logprobs(name)) is not None}
    checks = [_weights_check(tokens), _labels_check(tokens, vocab_size=vocab_size)]
    checks += _domain_checks(tokens, num_domains=num_domains)
    cleaned = {"mask": tokens.mask, "domain_ids": tokens.domain_ids, "kl_weights": tokens.kl_weights}
    by_call = {name: tokens.split(values) for name, values in cleaned.items() if values is not None}
    for index in range(len(calls)):
        own: dict[str, Any] = {name: parts[index] for name, parts in by_call.items()}
        requests[index] = request = requests[index]._replace(**own)
        if request.gathers_ids():
            gathered, is_valid = arrange_and_validate(request.flattened()._replace(backend=settings.kl_backend))
            requests[index] = request._replace(gathered=gathered)
            checks.append(_Check(~is_valid, functools.partial(_arrange_on_host, request)))
    checks += [_missing_check(name, values) for name, values in logprobs.items()]
    if settings.kl_rest == SAMPLED_REST:
        checks += _sampled_rest_checks(requests, ref_logprobs=logprobs.get("ref_logprobs"), mask=tokens.has_kl)
    else:
        checks += _teacher_checks(tokens)
    counts = [tokens.count(tokens.mask)]
    set_sizes = tokens.joined("keep_offsets", missing=0, by_token=torch.diff)
    if set_sizes is not None:
        checks += [_sets_check(name, values, set_sizes=set_sizes) for name, values in logprobs.items()]
        counts.append(tokens.count(tokens.mask & (set_sizes > 0)))

    on_host = torch.cat([torch.stack([check.has_failed for check in checks]).long(), *counts]).cpu()
    failures, *numbers = (part.tolist() for part in on_host.split([len(checks), *map(len, counts)]))
    for check in itertools.compress(checks, failures):
        check.report()

    logprobs_by_call = {name: tokens.split(values) for name, values in logprobs.items()}
    microbatches = []
    for index, (call, request) in enumerate(zip(calls, requests, strict=True)):
        num_with_set = None if request.keep_ids is None else numbers[1][index]
        passed = {name: parts[index] for name, parts in logprobs_by_call.items() if call[name] is not None}
        micro = MicroBatch(
            request=request._replace(num_scored=numbers[0][index], num_with_set=num_with_set),
            sequences=Sequences(request.labels, _boundaries(call), cp_group),
            ref_view=_ref_view(call["ref_inputs"], cp_group),
            ref_logprobs=passed.get("ref_logprobs"),
            sampler_logprobs=passed.get("sampler_logprobs"),
        )
        microbatches.append(micro)
    return microbatches, bool(failures[0])


def _labels(call: Arguments, *, name: str = "labels") -> Tensor:
    labels = call["labels"]
    if labels.dim() != 2 or labels.is_floating_point():
        raise ValueError(f"{name} must be integers [b, s], got {labels.dtype} {tuple(labels.shape)}")
    check_like("loss_mask", call["loss_mask"], name, labels, floating=False)
    return labels


def _ref_view(ref_inputs: Arguments | None, cp_group: groups.Group) -> View | None:
    if ref_inputs is None:
        return None
    labels = _labels(ref_inputs, name="the labels of ref_inputs")
    mask = labels != IGNORE_LABEL
    if ref_inputs["loss_mask"] is not None:
        mask &= ref_inputs["loss_mask"] != 0
    return View(labels, mask, Sequences(labels, _boundaries(ref_inputs), cp_group))


def _request(call: Arguments, settings: RegularizerSettings, *, vocab_size: int) -> Request:
    """Check the shapes and dtypes. The request still lacks its mask."""
    labels = _labels(call)
    if call["domain_ids"] is not None and getattr(call["domain_ids"], "dtype", None) not in _INTEGERS:
        raise ValueError("domain_ids must be a tensor of integers [b, s]: each token's place in domains, or -1")
    for name in _LOGPROBS:
        check_like(name, call[name], "labels", labels)
    inputs = {name: call[name] for name in BATCH_KEYWORDS if name not in (*_LOGPROBS, "ref_inputs")}
    request = Request(labels=labels, temperature=settings.temperature, vocab_size=vocab_size, **inputs)
    check_inputs(request)
    if estimator := settings.kl_estimator:
        check_tail(request.ref_top_logprobs, estimator=estimator, jsd_beta=settings.kl_jsd_beta, rest=settings.kl_rest)
    return request


def _boundaries(call: Arguments) -> Tensor | None:
    """Return where the sequences of a packed row begin and end."""
    packed = call["packed_seq_params"]
    if packed is None or packed.qkv_format != "thd":
        return None
    if getattr(packed, "local_cp_size", None) is not None:
        raise ValueError("dynamic context parallelism isn't supported: use one context-parallel size")
    return packed.cu_seqlens_q if packed.cu_seqlens_q_padded is None else packed.cu_seqlens_q_padded


def split_like(flat: Tensor, parts: Sequence[Tensor]) -> list[Tensor]:
    """Undo `flattened`, with views."""
    pieces = flat.split([part.numel() for part in parts])
    return [piece.view(part.shape) for piece, part in zip(pieces, parts, strict=True)]


class _JoinedCalls:
    """Each per-token argument of the model's `calls` is joined into one flat tensor."""

    def __init__(self, calls: Sequence[Arguments]) -> None:
        self.calls = calls
        self._shapes = [call["labels"] for call in calls]
        self.labels = flattened(self._shapes)
        self.loss_mask = self.joined("loss_mask", missing=1)
        self.mask = self.labels != IGNORE_LABEL
        if self.loss_mask is not None:
            self.mask &= self.loss_mask != 0
        self.has_kl = self.mask
        self.domain_ids = self.joined("domain_ids", missing=0)
        if self.domain_ids is not None:
            self.domain_ids = torch.where(self.mask, self.domain_ids.long(), NO_KL)
            self.has_kl = self.domain_ids != NO_KL
        self.kl_weights = self.joined("kl_weights", missing=1)
        if self.kl_weights is not None:
            self.kl_weights = torch.where(self.has_kl, self.kl_weights.detach().float(), 0)

    def joined(self, name: str, *, missing: int, by_token: Callable[[Tensor], Tensor] | None = None) -> Tensor | None:
        """Return None if no call passes `name`. `by_token` first makes one value for each token."""
        if all(call[name] is None for call in self.calls):
            return None
        parts = []
        for call in self.calls:
            if call[name] is None:
                parts.append(torch.full_like(call["labels"], missing))
            else:
                parts.append(call[name] if by_token is None else by_token(call[name]))
        return flattened(parts)

    def logprobs(self, name: str) -> Tensor | None:
        """Return them in fp32, and 0 where they aren't used."""
        values = self.joined(name, missing=0)
        is_used = self.has_kl if name == "ref_logprobs" else self.mask
        return None if values is None else torch.where(is_used, values.detach().float(), 0)

    def split(self, flat: Tensor) -> list[Tensor]:
        return split_like(flat, self._shapes)

    def count(self, flags: Tensor) -> Tensor:
        """Return how many of the flat `flags` are set in each call."""
        offsets = torch.tensor([0, *itertools.accumulate(part.numel() for part in self._shapes)], device="cpu")
        before = torch.nn.functional.pad(flags.cumsum(0), (1, 0))
        return before[offsets.to(flags.device, non_blocking=True)].diff()


def _weights_check(tokens: _JoinedCalls) -> _Check:
    weights = tokens.mask if tokens.loss_mask is None else tokens.loss_mask
    notice = (
        "loss_mask holds weights other than 0 and 1. The KL and aggregate() don't apply them: every token whose "
        "weight isn't 0 counts once. Your own loss may still multiply by them."
    )
    return _Check((tokens.mask & (weights != 1)).any(), functools.partial(warn_once, notice))


def _labels_check(tokens: _JoinedCalls, *, vocab_size: int) -> _Check:
    outside = tokens.mask & ((tokens.labels < 0) | (tokens.labels >= vocab_size))

    def report() -> None:
        raise ValueError(f"label {tokens.labels[outside][0].item()} is outside the vocabulary of {vocab_size} tokens")

    return _Check(outside.any(), report)


def _domain_checks(tokens: _JoinedCalls, *, num_domains: int) -> Iterator[_Check]:
    def refusing(name: str, values: Tensor, *, is_bad: Tensor, advice: str) -> _Check:
        def report() -> None:
            raise ValueError(f"{name} holds {values[is_bad][0].item()} at a scored token, but {advice}")

        return _Check(is_bad.any(), report)

    if (ids := tokens.domain_ids) is not None:
        if not num_domains:
            raise ValueError("the forward step passes domain_ids, but the regularizer has no domains")
        advice = f"the domains are 0 to {num_domains - 1}, and -1 is for no KL"
        yield refusing("domain_ids", ids, is_bad=(ids < NO_KL) | (ids >= num_domains), advice=advice)
    if (weights := tokens.kl_weights) is not None:
        is_bad = ~weights.isfinite() | (weights < 0)
        yield refusing("kl_weights", weights, is_bad=is_bad, advice="a weight must be finite and at least 0")


def _arrange_on_host(request: Request) -> None:
    """There the check raises an error that names the bad value."""
    on_host = (value.cpu() if isinstance(value, Tensor) else value for value in request.flattened())
    arrange(request=Request._make(on_host))


def _missing_check(name: str, logprobs: Tensor) -> _Check:
    missing = ~logprobs.isfinite() | (logprobs == MISSING_LOGPROB)

    def report() -> None:
        value = logprobs[missing][0].item()
        raise ValueError(f"{name} holds {value} at a scored token: mask the token, or recompute it")

    return _Check(missing.any(), report)


def _teacher_checks(tokens: _JoinedCalls) -> Iterator[_Check]:
    largest = tokens.joined("ref_top_ids", missing=0, by_token=lambda ids: ids.amax(-1))
    if largest is not None:
        notice = "ref_top_ids holds nothing but padding at a scored token, so the KL there is 0."
        yield _Check((tokens.has_kl & (largest < 0)).any(), functools.partial(warn_once, notice))


def _sets_check(name: str, logprobs: Tensor, *, set_sizes: Tensor) -> _Check:
    """Over a set of one id, every model's logprob is 0. Nothing else tells how given logprobs were normalised."""

    def report() -> None:
        raise ValueError(
            f"{name} isn't 0 where a keep set has one id, so it is over the whole vocabulary. {_HARM[name]}, "
            "because the policy's logprobs are over the keep sets. Pass logprobs that are over those sets too."
        )

    return _Check(((set_sizes == 1) & (logprobs < -_ROUNDING)).any(), report)


def _sampled_rest_checks(requests: Sequence[Request], *, ref_logprobs: Tensor | None, mask: Tensor) -> Iterator[_Check]:
    """A keyword that is missing is refused later, when all ranks know what the others have passed."""

    def report(message: str) -> None:
        raise ValueError(message)

    if ref_logprobs is not None and all(request.ref_top_ids is not None for request in requests):
        for message, has_failed in faults_of_top_k(requests, ref_logprobs=ref_logprobs, mask=mask).items():
            yield _Check(has_failed, functools.partial(report, message))
