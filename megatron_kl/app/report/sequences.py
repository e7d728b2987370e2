"""The sequences of a score file that drifted most, token by token."""

import dataclasses
import heapq
from pathlib import Path
from typing import NamedTuple

from megatron_kl.data import text
from megatron_kl.data.records import Record, as_number, loss_mask, per_token


class Token(NamedTuple):
    text: str
    kl: float
    policy: float
    reference: float
    scored: int


@dataclasses.dataclass(frozen=True)
class Scores:
    name: str
    rollouts: int
    mean_kl: float
    worst: list[tuple[float, str, list[Token]]]  # mean KL, where, tokens
    darkest: float


def _numbers(record: Record, name: str, length: int) -> list[float]:
    numbers = [as_number(value) for value in per_token(record, name, length)]
    if None in numbers:
        raise record.error(f"{name} holds something that is no finite number")
    return [number or 0.0 for number in numbers]


def _tokens(record: Record) -> list[Token]:
    ids = record.token_ids("response_ids")
    decoded = isinstance(record.get("response_tokens"), list)  # an input may have had a count under this name
    texts = per_token(record, "response_tokens", len(ids)) if decoded else [f"{i} " for i in ids]
    columns = [_numbers(record, name, len(ids)) for name in ("kl", "policy_logprobs", "ref_logprobs")]
    return list(map(Token, map(str, texts), *columns, loss_mask(record, len(ids))))


def read_scores(path: Path, count: int) -> Scores:
    """Streams the file, and holds only the `count` sequences with the highest mean KL."""
    worst: list[tuple[float, str, list[Token]]] = []
    rollouts = 0
    total = 0.0
    scored = 0
    for where, row in text.json_values(path):
        tokens = _tokens(Record(where, row))
        kls = [token.kl for token in tokens if token.scored]
        rollouts = rollouts + 1
        total = total + sum(kls)
        scored = scored + len(kls)
        if kls:
            (heapq.heappush if len(worst) < count else heapq.heappushpop)(worst, (sum(kls) / len(kls), where, tokens))
    darkest = max((token.kl for *_, tokens in worst for token in tokens if token.scored), default=0)
    return Scores(str(path), rollouts, total / max(scored, 1), sorted(worst, reverse=True), max(darkest, 1e-6))
