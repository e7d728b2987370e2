"""Read what a file of `score`'s holds: the estimators, and the sequences to show token by token."""

import dataclasses
import json
import math
import statistics
from pathlib import Path
from typing import Any, NamedTuple

from megatron_kl.app import files
from megatron_kl.app.report.estimators import Comparison, Estimate
from megatron_kl.app.report.panels import KL_ROUNDING
from megatron_kl.app.report.samples import EarlyAndLate, Pair, Sample, read_sample
from megatron_kl.data import text
from megatron_kl.data.records import Record, as_number, loss_mask, per_token

_OPACITY = 0.8  # of the darkest shade, on which black text is still easy to read


class Token(NamedTuple):
    text: str
    kl: float
    policy: float
    reference: float
    scored: int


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
    estimates: list[Estimate]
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


def _summary(path: Path) -> dict[str, Any]:
    summary = path.with_name(f"{Path(path.name.removesuffix('.gz')).stem}.summary.json")
    if not (summary.is_file() and files.has_keys(summary, "per_token")):
        return {}
    # Version 0.1.0 computed no other divergence, and didn't name it.
    return {"kl_estimator": "full", **json.loads(summary.read_bytes())}


def _darkest(samples: list[Sample]) -> float:
    return max((token.kl for sample in samples for token in read_tokens(sample.source) if token.scored), default=0)


def read_scores(path: Path, count: int) -> Scores:
    """Stream the file, and hold the `count` sequences with the highest mean KL. Repeats of one count once."""
    worst: dict[tuple[str, tuple[str, ...], float], Drifted] = {}
    comparison = Comparison()
    chosen = EarlyAndLate()
    lengths = []
    for where, row in text.json_values(path):
        sample = read_sample(Record(where, row))
        chosen.add(sample)
        scored = [token for token in read_tokens(sample.source) if token.scored]
        lengths.append(len(scored))
        if not scored:
            continue
        texts, kls, policy, reference, _ = zip(*scored, strict=True)
        comparison.add(exact=kls, policy=policy, reference=reference)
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
        rollouts=len(lengths),
        tokens=sum(lengths),
        estimates=comparison.estimates(),
        worst=sorted(worst.values(), key=lambda each: each.mean_kl, reverse=True),
        samples=pairs,
        darkest=_darkest([*paired, *(each.sample for each in worst.values())]),
    )
