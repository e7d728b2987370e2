"""Read what a file of `score`'s holds: the figures, and the tokens and sequences to show."""

import dataclasses
import heapq
import json
import math
import statistics
from pathlib import Path
from typing import Any, NamedTuple

from megatron_kl.app import files
from megatron_kl.app.drift import LABELS, Drift
from megatron_kl.app.drift.token_quantiles import Figure
from megatron_kl.app.report.estimators import Comparison, Estimate
from megatron_kl.app.report.panels import KL_ROUNDING
from megatron_kl.app.report.samples import EarlyAndLate, Pair, Sample, read_sample
from megatron_kl.data import text
from megatron_kl.data.records import Record, as_number, loss_mask, per_token

_OPACITY = 0.8  # of the darkest shade, on which black text is still easy to read
_BEFORE = 100  # characters that are shown before one of the worst tokens


class Token(NamedTuple):
    text: str
    kl: float
    policy: float
    reference: float
    scored: int


class WorstToken(NamedTuple):
    """`favourites` are the policy's and the reference's likeliest tokens, where they are known to differ."""

    where: str
    before: str
    token: Token
    favourites: tuple[str, str] | None


class Drifted(NamedTuple):
    mean_kl: float
    sample: Sample


@dataclasses.dataclass(frozen=True, kw_only=True)
class Scores:
    """`divergence` and `settings` come from the summary beside the file, and are None and empty without it."""

    name: str
    divergence: str | None
    settings: dict[str, Any]
    rollouts: int
    tokens: int
    figures: dict[str, Figure]  # by their labels
    estimates: list[Estimate]
    worst_tokens: list[WorstToken]
    worst: list[Drifted]
    samples: list[Pair]
    darkest: float

    @property
    def models_differ(self) -> bool:
        return self.darkest >= KL_ROUNDING

    def shade(self, kl: float) -> str:
        """Shade by the square root, or one outlier would leave every other token white."""
        return f"background: rgb(240 100 40 / {_OPACITY * math.sqrt(min(max(kl / self.darkest, 0), 1)):.2f})"


def _numbers(record: Record, name: str, length: int) -> list[float]:
    numbers = [as_number(value) for value in per_token(record, name, length)]
    if None in numbers:
        raise record.error(f"{name} holds something that is no finite number")
    return [number or 0.0 for number in numbers]


def read_tokens(record: Record) -> list[Token]:
    ids = record.token_ids("response_ids")
    decoded = isinstance(record.get("response_tokens"), list)  # an input may have had a count under this name
    texts = per_token(record, "response_tokens", len(ids)) if decoded else [f"{i} " for i in ids]
    columns = [_numbers(record, name, len(ids)) for name in ("kl", "policy_logprobs", "ref_logprobs")]
    return list(map(Token, map(str, texts), *columns, loss_mask(record, len(ids))))


def _argmax_pairs(record: Record, length: int) -> list[tuple[int, int]] | None:
    """Return each place's likeliest id under the policy and under the reference, which older files lack."""
    if "policy_argmax" not in record or "ref_argmax" not in record:
        return None
    policy, reference = (map(int, _numbers(record, name, length)) for name in ("policy_argmax", "ref_argmax"))
    return list(zip(policy, reference, strict=True))


class _WorstTokens:
    """This holds the `count` scored tokens with the highest KL. A token that recurs after the same text counts once."""

    def __init__(self, count: int) -> None:
        self._count = count
        self.held: list[WorstToken] = []

    def add(self, sample: Sample, tokens: list[Token], argmax: list[tuple[int, int]] | None) -> None:
        least = self.held[-1].token.kl if len(self.held) == self._count else -math.inf
        places = [place for place, token in enumerate(tokens) if token.scored and token.kl > least]
        if not places:
            return
        record = sample.source
        prompt = record.get("prompt_text") if isinstance(record.get("prompt_text"), str) else f"{sample.prompt} "
        texts = record.get("argmax_texts") if isinstance(record.get("argmax_texts"), dict) else {}
        for place in heapq.nlargest(self._count, places, key=lambda place: tokens[place].kl):
            before = prompt + "".join(token.text for token in tokens[:place])
            favourites = None
            if argmax is not None and argmax[place][0] != argmax[place][1]:
                policy, reference = (str(texts.get(str(token), f"token {token}")) for token in argmax[place])
                favourites = policy, reference
            shown = before if len(before) <= _BEFORE else f"\N{HORIZONTAL ELLIPSIS}{before[-_BEFORE:]}"
            same_place = [each.token.kl for each in self.held if each.before == shown]
            if not any(math.isclose(kl, tokens[place].kl, rel_tol=1e-3) for kl in same_place):
                self.held.append(WorstToken(record.where, shown, tokens[place], favourites))
        self.held = heapq.nlargest(self._count, self.held, key=lambda each: each.token.kl)


def _summary(path: Path) -> dict[str, Any]:
    summary = path.with_name(f"{Path(path.name.removesuffix('.gz')).stem}.summary.json")
    if not (summary.is_file() and files.has_keys(summary, "per_token")):
        return {}
    # Version 0.1.0 computed no other divergence, and didn't name it.
    return {"kl_estimator": "full", **json.loads(summary.read_bytes())}


def _darkest(samples: list[Sample]) -> float:
    return max((token.kl for sample in samples for token in read_tokens(sample.source) if token.scored), default=0)


def read_scores(path: Path, count: int) -> Scores:
    """Stream the file, and hold the `count` tokens and sequences with the highest KL. Repeats of one count once."""
    worst: dict[tuple[str, tuple[str, ...], float], Drifted] = {}
    comparison = Comparison()
    chosen = EarlyAndLate()
    drift = Drift()
    worst_tokens = _WorstTokens(count)
    rollouts = 0
    scored_tokens = 0
    for where, row in text.json_values(path):
        sample = read_sample(Record(where, row))
        chosen.add(sample)
        tokens = read_tokens(sample.source)
        scored = [token for token in tokens if token.scored]
        rollouts += 1
        scored_tokens += len(scored)
        if not scored:
            continue
        texts, kls, policy, reference, _ = zip(*scored, strict=True)
        comparison.add(exact=kls, policy=policy, reference=reference)
        argmax = _argmax_pairs(sample.source, len(tokens))
        agrees = [p == q for (p, q), token in zip(argmax or [], tokens, strict=False) if token.scored]
        drift.add(kl=kls, policy=policy, reference=reference, agrees=agrees or None)
        worst_tokens.add(sample, tokens, argmax)
        mean = statistics.fmean(kls)
        worst.setdefault((sample.prompt, texts, round(mean, 4)), Drifted(mean, sample))
        if len(worst) > count:
            del worst[min(worst, key=lambda key: worst[key].mean_kl)]
    summary = _summary(path)
    pairs = chosen.pairs()
    paired = [sample for pair in pairs for group in pair if group for sample in group.samples]
    return Scores(
        name=str(path),
        divergence=summary.get("kl_estimator"),
        settings=summary.get("settings", {}),
        rollouts=rollouts,
        tokens=scored_tokens,
        figures={LABELS[name]: figure for name, figure in drift.finish().items()},
        worst_tokens=worst_tokens.held,
        estimates=comparison.estimates(),
        worst=sorted(worst.values(), key=lambda each: each.mean_kl, reverse=True),
        samples=pairs,
        darkest=_darkest([*paired, *(each.sample for each in worst.values())]),
    )
