"""Check the prompts against a reward function, and call it on a batch."""

import asyncio
import collections
import contextlib
import inspect
import types
import warnings
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from megatron_kl._support import warn_once
from megatron_kl.app.train import signals
from megatron_kl.app.train.rewards import maths, thinking
from megatron_kl.app.train.rewards.answers import alternatives
from megatron_kl.app.train.rewards.loading import BUILT_IN, load_function
from megatron_kl.app.train.rewards.results import RewardResult, fill_unscored, numbers_among, read_result
from megatron_kl.app.train.rewards.signatures import ANSWER_NAMES, Sample, Signature
from megatron_kl.data.prompts import Prompt
from megatron_kl.distributed import groups


class _TrlExtras:
    """These are the values that TRL passes besides the columns, and the metrics that a function logs through it."""

    NAMES = ("trainer_state", "log_metric", "log_extra")

    def __init__(self, count: int, *, step: int, steps: int) -> None:
        self.trainer_state = types.SimpleNamespace(global_step=step, max_steps=steps)
        self.logged: list[dict[str, float]] = [{} for _ in range(count)]

    def log_metric(self, name: str, value: Any) -> None:
        self.log_extra(name, [value] * len(self.logged))

    def log_extra(self, column: str, values: Sequence[Any]) -> None:
        for logged, value in zip(self.logged, values, strict=True):
            logged.update(numbers_among({column: value}))


def _describe(sample: Sample) -> str:
    response = sample.response_ids if sample.response is None else sample.response
    return f"{sample.prompt.where}, for the response {response!r:.200}"


class Reward:
    """A Reward calls the function that --reward names.

    Args:
        key: The entry of a dictionary that is the reward.
        chat: Whether prompts that are text go through the chat template.
        own_globals: Whether to run the function's module again, so that calls leave the first copy's state alone.
    """

    def __init__(self, spec: str, *, key: str | None = None, chat: bool = False, own_globals: bool = False) -> None:
        if key is not None and spec in BUILT_IN:
            raise ValueError(f"--reward-key picks from a dictionary, and the reward {spec} returns a number")
        self._spec = spec
        self._key = key
        self._function = load_function(spec, own_globals=own_globals)
        self._signature = Signature(self._function, chat=chat)
        self.needs_text = self._signature.needs_text
        self.takes_answer = self._signature.takes_answer
        self.parameters = self._signature.names
        self._columns: dict[str, None] = {}
        # One event loop for the whole run, since a function's clients and semaphores belong to the first they meet.
        self._runner = asyncio.Runner()
        weakref.finalize(self, self._runner.close)

    def check(self, prompts: Iterable[Prompt], *, skip: bool = False) -> list[Prompt]:
        """Return the prompts whose answers can be read, and unless `skip`, raise if there are others.

        It also raises for a prompt that lacks another column which the function needs.
        """
        signature = self._signature
        rows = [
            (each, signature.values(Sample(prompt=each, prompt_ids=[], response_ids=[], response="")))
            for each in prompts
        ]
        self._columns.update(dict.fromkeys(name for _, values in rows for name in values))
        if signature.is_trl:  # there, a row that lacks a column has None in it
            for prompt, _ in rows[:1]:
                self._check_names(prompt, [*self._columns, *_TrlExtras.NAMES])
            return [prompt for prompt, _ in rows]
        kept = []
        faults = []
        has_answers = any("answer" in prompt.columns for prompt, _ in rows)
        for prompt, values in rows:
            if has_answers and (fault := self._answer_fault(prompt)):
                faults.append(f"{prompt.where}: {fault}")
            else:
                self._check_names(prompt, values)
                kept.append(prompt)
        count = f"{len(faults)} of the {len(rows)} prompts"
        if faults and not (skip and kept):
            remedy = ", and --bad-answers skip leaves them out" if kept else ""
            raise ValueError(f"{faults[0]}. {count} have no readable answer{remedy}.")
        if faults:
            warnings.warn(f"{count} have no readable answer, and were skipped. The first is {faults[0]}.", stacklevel=1)
        return kept

    def _check_names(self, prompt: Prompt, names: Iterable[str]) -> None:
        if missing := sorted(self._signature.required.difference(names)):
            is_answer = missing[0] in ANSWER_NAMES
            raise ValueError(
                f"{prompt.where}: the reward {self._spec} needs {missing[0]!r}, but there is only {', '.join(names)}"
                + (". Name its column with --answer-column." if is_answer else "")
            )

    def _answer_fault(self, prompt: Prompt) -> str | None:
        if not self._signature.needs_answer:
            return None
        answer = prompt.columns.get("answer")
        blank = answer is None or (isinstance(answer, str | list) and not "".join(map(str, answer)).strip())
        try:
            if self._spec in BUILT_IN:
                blank = not alternatives(answer)
                if isinstance(answer, str) and answer.startswith(("['", '["')):
                    warn_once("An answer is text that spells a list, and stays text. JSON and Parquet can hold lists.")
            if self._spec == "math":
                maths.check_answer(answer, prompt.columns.get("is_multiple_answer"))
        except ValueError as error:
            return f"the reward {self._spec} can't read the answer: {error}"
        may_be_blank = (
            self._signature.is_verl and "answer" in prompt.columns
        )  # as in verl's recipes where a model judges
        return f"the answer is blank, and the reward {self._spec} needs one" if blank and not may_be_blank else None

    def score(
        self, samples: Sequence[Sample], *, ranks: groups.Group = None, step: int = 0, steps: int = 0
    ) -> list[RewardResult]:
        """Score the batch. This is a collective: every rank gives the whole batch, and gets all of its results.

        The ranks share the samples out. A function of a whole batch runs on the first, so that what it sees doesn't
        depend on the layout.
        """
        rank = groups.rank(ranks)
        size = 1 if self._signature.batched else groups.size(ranks)
        mine = []
        with groups.failing_together(ranks), signals.interruptible():
            if not self._signature.batched:
                mine = self._score_each(samples[rank::size])
            elif rank == 0:
                mine = self._score_batch(samples, _TrlExtras(len(samples), step=step, steps=steps))
        parts = groups.gather_objects(mine, ranks)
        return [parts[index % size][index // size] for index in range(len(samples))]

    def _score_each(self, samples: Sequence[Sample]) -> list[RewardResult]:
        signature = self._signature
        if self._spec in BUILT_IN:
            samples = list(map(thinking.marked, samples))
        results = self._call([(_describe(each), signature.arguments(signature.values(each))) for each in samples])
        return [self._read(result, sample) for result, sample in zip(results, samples, strict=True)]

    def _score_batch(self, samples: Sequence[Sample], extras: _TrlExtras) -> list[RewardResult]:
        signature = self._signature
        rows = [signature.values(sample) for sample in samples]
        names = dict.fromkeys(collections.ChainMap(self._columns, *rows))
        arguments = signature.arguments({name: [row.get(name) for row in rows] for name in names})
        if signature.is_trl:
            arguments.update(signature.wanted({name: getattr(extras, name) for name in extras.NAMES}))
        where = f"the batch that starts with {samples[0].prompt.where}"
        if signature.is_trl and isinstance(rows[0]["completions"], str):
            where += ", whose completions are text (--chat makes them messages)"
        (results,) = self._call([(where, arguments)])
        results = results.tolist() if hasattr(results, "tolist") else results
        if not isinstance(results, list | tuple) or len(results) != len(samples):
            raise ValueError(
                f"{where}: the reward {self._spec} returned {results!r:.60}, not a list of {len(samples)} rewards"
            )
        read = [
            None if each is None else self._read(each, sample) for each, sample in zip(results, samples, strict=True)
        ]
        returned = [None if each is None else each.reward for each in read]
        rewards = fill_unscored(returned, [sample.group for sample in samples])
        return [
            RewardResult(reward, {**logged, **(each.metrics if each else {}), "unscored": float(each is None)})
            for reward, each, logged in zip(rewards, read, extras.logged, strict=True)
        ]

    def _call(self, calls: Sequence[tuple[str, Mapping[str, Any]]]) -> list[Any]:
        """Return the result for each (where, arguments). Those of an async function are awaited together."""
        results = []
        for where, arguments in calls:
            with self._blaming(where):
                results.append(self._function(**arguments))  # outside our event loop, so it may run its own

        async def wait_for(result: Any, where: str) -> Any:
            with self._blaming(where):
                return await result if inspect.isawaitable(result) else result

        async def wait_for_all() -> list[Any]:
            return await asyncio.gather(*map(wait_for, results, [where for where, _ in calls]))

        return self._runner.run(wait_for_all()) if any(map(inspect.isawaitable, results)) else results

    @contextlib.contextmanager
    def _blaming(self, where: str) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            raise ValueError(f"{where}: the reward {self._spec} raised {type(error).__name__}: {error}") from error

    def _read(self, result: Any, sample: Sample) -> RewardResult:
        try:
            return read_result(result, self._key)
        except ValueError as error:
            raise ValueError(f"{_describe(sample)}: the reward {self._spec} {error}") from None
