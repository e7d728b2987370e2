"""Read prompts and responses for the page, and choose a few from early and late in a run."""

import dataclasses
import json
from collections.abc import Iterable
from typing import NamedTuple

from megatron_kl.data.records import Record, as_number

_PAIRS = 3
_RESPONSES = 4  # shown of a group
_HELD = 64  # groups at each end of a run, among which a prompt may come back
_END = 0.25  # the share of a run that counts as early, and as late


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sample:
    """`source` is the row, from which a score file's tokens are read once the sample has been chosen."""

    source: Record = dataclasses.field(compare=False)
    step: float | None
    prompt: str
    response_ids: list[int]
    answer: str | None
    reward: float | None
    truncated: bool

    @property
    def response(self) -> str:
        return _text(self.source, "response") if "response" in self.source else _ids(self.source, "response_ids")


@dataclasses.dataclass
class Group:
    """A Group holds the first few of one step's `size` responses to one prompt."""

    step: float
    samples: list[Sample] = dataclasses.field(default_factory=list)
    size: int = 0

    def add(self, sample: Sample) -> None:
        self.size += 1
        if len(self.samples) < _RESPONSES:
            self.samples.append(sample)


class Pair(NamedTuple):
    """`late` is None for a run of one step."""

    early: Group
    late: Group | None

    @property
    def shares_prompt(self) -> bool:
        return self.late is None or self.late.samples[0].prompt == self.early.samples[0].prompt


def _text(record: Record, name: str) -> str:
    value = record.get(name)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _ids(record: Record, name: str) -> str:
    return f"token ids {' '.join(map(str, record.token_ids(name)))}" if name in record else ""


def _prompt(record: Record) -> str:
    """The text that the file was given is easier to read than the decoded ids, which have the chat template."""
    for name in ("prompt", "prompt_text"):
        if isinstance(record.get(name), str):
            return record.get(name)
    return _text(record, "prompt") if "prompt" in record else _ids(record, "prompt_ids")


def read_sample(record: Record) -> Sample:
    return Sample(
        source=record,
        step=as_number(record.get("step")),
        prompt=_prompt(record),
        response_ids=record.token_ids("response_ids"),
        answer=_text(record, "answer") if "answer" in record else None,
        reward=as_number(record.get("reward")),
        truncated=record.get("truncated") in (True, 1),
    )


class _End:
    """An end holds the groups nearest to one end of a run: its start for `sign` 1, and its finish for -1."""

    def __init__(self, sign: int) -> None:
        self._sign = sign
        self._groups: dict[tuple[float, str], Group] = {}

    def add(self, sample: Sample, step: float) -> None:
        self._groups.setdefault((step, sample.prompt), Group(step)).add(sample)
        if len(self._groups) > _HELD:
            farthest = max(reversed(self._groups), key=lambda key: self._sign * key[0])
            del self._groups[farthest]

    def nearest_first(self) -> list[Group]:
        return sorted(self._groups.values(), key=lambda group: self._sign * group.step)


class EarlyAndLate:
    """EarlyAndLate holds a bounded number of a stream's samples. Their rewards play no part in the choice."""

    def __init__(self) -> None:
        self._start = _End(1)
        self._finish = _End(-1)

    def add(self, sample: Sample) -> None:
        if sample.step is not None:
            self._start.add(sample, sample.step)
            self._finish.add(sample, sample.step)

    def pairs(self) -> list[Pair]:
        """Prompts that came up both early and late go first, since they show a change best."""
        early = self._start.nearest_first()
        late = self._finish.nearest_first()
        if not early or early[0].step == late[0].step:
            return [Pair(group, None) for group in early[:_PAIRS]]
        reach = _END * (late[0].step - early[0].step)
        starts = _by_prompt(group for group in early if group.step <= early[0].step + reach)
        finishes = _by_prompt(group for group in late if group.step >= late[0].step - reach)
        both = [prompt for prompt in starts if prompt in finishes]
        pairs = [Pair(starts.pop(prompt), finishes.pop(prompt)) for prompt in both]
        pairs += map(Pair, starts.values(), finishes.values())
        return pairs[:_PAIRS]


def _by_prompt(groups: Iterable[Group]) -> dict[str, Group]:
    """Return each prompt's first group."""
    first_groups: dict[str, Group] = {}
    for group in groups:
        first_groups.setdefault(group.samples[0].prompt, group)
    return first_groups
