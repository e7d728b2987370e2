"""Check a rank's whole rollout batch at once, so that launches and host syncs don't grow with its micro-batches."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_kl._support import warn_once
from megatron_kl.mcore.model.intercept import Arguments
from megatron_kl.ops.estimators import check_like
from megatron_kl.ops.gathered.picks import PLACEHOLDER, check_picks, make_picks, picks_are_valid
from megatron_kl.ops.kernels.contract import IGNORE_LABEL
from megatron_kl.rl.meters import flattened

PICKS = ("ref_top_ids", "ref_top_logprobs", "keep_ids", "keep_offsets")
LOGPROBS = ("ref_logprobs", "sampler_logprobs")
_HARM = {"ref_logprobs": "The KL would be too high", "sampler_logprobs": "The policy ratio would be too high"}
_ROUNDING = 1e-4  # of a logprob that should be 0


def split_like(flat: Tensor, parts: Sequence[Tensor]) -> list[Tensor]:
    """The inverse of `flattened`, as views."""
    pieces = flat.split([part.numel() for part in parts])
    return [piece.view(part.shape) for piece, part in zip(pieces, parts, strict=True)]


class Tokens:
    """The per-token arguments of the model's `calls`, each joined into one flat tensor."""

    def __init__(self, calls: Sequence[Arguments]) -> None:
        for call in calls:
            _check_shapes(call)
        self.calls = calls
        self._shapes = [call["labels"] for call in calls]
        self.labels = flattened(self._shapes)
        self.loss_mask = self.joined("loss_mask", missing=1)
        self.mask = self.labels != IGNORE_LABEL
        if self.loss_mask is not None:
            self.mask &= self.loss_mask != 0

    def joined(self, name: str, *, missing: int, by_token: Callable[[Tensor], Tensor] | None = None) -> Tensor | None:
        """None if no call passes `name`. `by_token` first makes one value for each token of what was passed."""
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
        """In fp32, and 0 where masked."""
        values = self.joined(name, missing=0)
        return None if values is None else torch.where(self.mask, values.detach().float(), 0)

    def split(self, flat: Tensor) -> list[Tensor]:
        return split_like(flat, self._shapes)

    def split_where_passed(self, name: str, flat: Tensor | None) -> list[Tensor | None]:
        if flat is None:
            return [None] * len(self.calls)
        return [None if call[name] is None else part for call, part in zip(self.calls, self.split(flat), strict=True)]

    def count(self, flags: Tensor) -> Tensor:
        """How many of the flat `flags` are set in each call."""
        offsets = torch.tensor([0, *itertools.accumulate(part.numel() for part in self._shapes)], device="cpu")
        before = torch.nn.functional.pad(flags.cumsum(0), (1, 0))
        return before[offsets.to(flags.device, non_blocking=True)].diff()


def _check_shapes(call: Arguments) -> None:
    labels = call["labels"]
    if labels.dim() != 2 or labels.is_floating_point():
        raise ValueError(f"labels must be integers [b, s], got {labels.dtype} {tuple(labels.shape)}")
    check_like("loss_mask", call["loss_mask"], "labels", labels, floating=False)
    for name in LOGPROBS:
        check_like(name, call[name], "labels", labels)
    make_picks(labels, **{name: call[name] for name in PICKS})


class Counts(NamedTuple):
    """The lists have an entry for each call."""

    scored: list[int]
    with_set: list[int]
    has_weighted_mask: bool


class _Check(NamedTuple):
    is_found: Tensor  # one boolean, on the device
    report: Callable[[], None]  # raises or warns


def check_and_count(tokens: Tokens, logprobs: Mapping[str, Tensor | None], *, vocab_size: int) -> Counts:
    """Raise or warn for whatever is wrong with the values. While nothing is, the host waits for the device once."""
    set_sizes = tokens.joined("keep_offsets", missing=0, by_token=torch.diff)
    given = {name: values for name, values in logprobs.items() if values is not None}
    checks = [
        _weights_check(tokens),
        _labels_check(tokens, vocab_size=vocab_size),
        *_picks_checks(tokens, vocab_size=vocab_size),
        *(_missing_check(name, values) for name, values in given.items()),
        *_teacher_checks(tokens),
    ]
    columns = [tokens.count(tokens.mask)]
    if set_sizes is not None:
        checks += [_sets_check(name, values, set_sizes=set_sizes) for name, values in given.items()]
        columns.append(tokens.count(tokens.mask & (set_sizes > 0)))
    numbers = torch.cat([torch.stack([check.is_found for check in checks]).long(), *columns]).tolist()

    findings = numbers[: len(checks)]
    for check in itertools.compress(checks, findings):
        check.report()
    counts = numbers[len(checks) :]
    scored = counts[: len(tokens.calls)]
    return Counts(scored=scored, with_set=counts[len(tokens.calls) :], has_weighted_mask=bool(findings[0]))


def _weights_check(tokens: Tokens) -> _Check:
    weights = tokens.mask if tokens.loss_mask is None else tokens.loss_mask
    notice = (
        "loss_mask holds weights other than 0 and 1. The KL and aggregate() don't apply them: every token whose "
        "weight isn't 0 counts once. Your own loss may still multiply by them."
    )
    return _Check((tokens.mask & (weights != 1)).any(), functools.partial(warn_once, notice))


def _labels_check(tokens: Tokens, *, vocab_size: int) -> _Check:
    outside = tokens.mask & ((tokens.labels < 0) | (tokens.labels >= vocab_size))

    def report() -> None:
        raise ValueError(f"label {tokens.labels[outside][0].item()} is outside the vocabulary of {vocab_size} tokens")

    return _Check(outside.any(), report)


def _picks_checks(tokens: Tokens, *, vocab_size: int) -> Iterator[_Check]:
    """Call by call, because checking sorts the picks, and a whole batch's may be too many for that."""
    for call, mask in zip(tokens.calls, tokens.split(tokens.mask), strict=True):
        picks = {name: call[name] for name in PICKS if call[name] is not None}
        if picks:
            arguments = {"labels": call["labels"], "live": mask, "vocab_size": vocab_size, **picks}
            yield _Check(~picks_are_valid(**arguments), functools.partial(check_picks, **arguments))


def _missing_check(name: str, logprobs: Tensor) -> _Check:
    missing = ~logprobs.isfinite() | (logprobs == PLACEHOLDER)

    def report() -> None:
        value = logprobs[missing][0].item()
        raise ValueError(f"{name} holds {value} at a scored token: mask the token, or recompute it")

    return _Check(missing.any(), report)


def _teacher_checks(tokens: Tokens) -> Iterator[_Check]:
    largest = tokens.joined("ref_top_ids", missing=0, by_token=lambda ids: ids.amax(-1))
    if largest is not None:
        notice = "ref_top_ids holds nothing but padding at a scored token, so the KL there is 0."
        yield _Check((tokens.mask & (largest < 0)).any(), functools.partial(warn_once, notice))


def _sets_check(name: str, logprobs: Tensor, *, set_sizes: Tensor) -> _Check:
    """Over a set of one id, every model's logprob is 0. Nothing else tells how given logprobs were normalised."""

    def report() -> None:
        raise ValueError(
            f"{name} isn't 0 where a keep set has one id, so it is over the whole vocabulary. {_HARM[name]}, "
            "because the policy's logprobs are over the keep sets. Pass logprobs that are over those sets too."
        )

    return _Check(((set_sizes == 1) & (logprobs < -_ROUNDING)).any(), report)
