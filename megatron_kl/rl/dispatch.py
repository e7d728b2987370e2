"""Split a flat list into optimizer steps, data-parallel ranks and micro-batches."""

import dataclasses
import heapq
import math
from collections.abc import Sequence
from typing import TypeVar

from megatron_kl._support import check_integer, check_number

T = TypeVar("T")
MicroBatches = list[list[int]]


@dataclasses.dataclass(frozen=True)
class Dispatch:
    """`steps[step][rank]` is a list of micro-batches, each a list of indices into the input.

    Within a step every rank has equally many. An empty one is filler: run it, with a weight of 0.
    """

    steps: list[list[MicroBatches]]

    def indices(self, rank: int) -> list[int]:
        """Return a rank's items, in the order in which it meets them."""
        return [index for step in self.steps for microbatch in step[rank] for index in microbatch]

    def step_size(self, step: int) -> int:
        """Return the number of items in an optimizer step, on all ranks together."""
        return sum(len(microbatch) for share in self.steps[step] for microbatch in share)

    def restore(self, results: Sequence[Sequence[T]]) -> list[T]:
        """Put each rank's results, given in the order of `indices`, back into the input's order."""
        orders = [self.indices(rank) for rank in range(len(self.steps[0]))]
        if [len(result) for result in results] != [len(order) for order in orders]:
            raise ValueError(
                f"the ranks hold {[len(o) for o in orders]} items, but have {[len(r) for r in results]} results"
            )
        placed = {
            i: item
            for order, result in zip(orders, results, strict=True)
            for i, item in zip(order, result, strict=True)
        }
        return [placed[index] for index in range(len(placed))]


def _balance(
    items: list[int], costs: Sequence[float], bins: int, *, most_items: float = math.inf, most_cost: float = math.inf
) -> list[list[int]]:
    """Give each item, dearest first, to the cheapest bin with room for it; open another if there is none."""
    filled: list[list[int]] = [[] for _ in range(bins)]
    heap = [(0.0, 0, index) for index in range(bins)]
    for item in items:
        if heap[0][0] + costs[item] > most_cost:
            heapq.heappush(heap, (0.0, 0, len(filled)))
            filled.append([])
        load, count, index = heapq.heappop(heap)
        filled[index].append(item)
        if count + 1 < most_items:
            heapq.heappush(heap, (load + costs[item], count + 1, index))
    return filled


def _by_size(items: list[int], costs: Sequence[float], ranks: int, size: int, multiple: int) -> list[MicroBatches]:
    count = _round_up(math.ceil(len(items) / (ranks * size)), multiple)
    shares = _balance(items, costs, ranks, most_items=count * size)
    # Neighbours in cost share a micro-batch, which keeps padding small.
    return [[share[i * size : (i + 1) * size] for i in range(count)] for share in shares]


def _by_budget(
    items: list[int], costs: Sequence[float], ranks: int, budget: float, multiple: int
) -> list[MicroBatches]:
    shares = _balance(items, costs, ranks)
    count = max(1, *(math.ceil(sum(costs[item] for item in share) / budget) for share in shares))
    while True:
        count = _round_up(count, multiple)
        packed = [_balance(share, costs, count, most_cost=budget) for share in shares]
        if (needed := max(map(len, packed))) == count:
            return packed
        count = needed


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def dispatch(
    costs: Sequence[float],
    *,
    dp_size: int,
    num_steps: int = 1,
    micro_batch_size: int | None = None,
    max_tokens: float | None = None,
    multiple: int = 1,
) -> Dispatch:
    """Deterministically assign every item, given by its cost (such as its tokens), to exactly one micro-batch.

    Optimizer steps take consecutive, nearly equal runs of the list, so `dp_size` doesn't change what a step holds.

    Args:
        micro_batch_size: The most items in a micro-batch. Give this or `max_tokens`.
        max_tokens: The most cost in a micro-batch.
        multiple: What the number of micro-batches must be a multiple of: virtual pipelines need their PP size.
    """
    for name, value in {"dp_size": dp_size, "num_steps": num_steps, "multiple": multiple}.items():
        check_integer(name, value)
    if (micro_batch_size is None) == (max_tokens is None):
        raise ValueError("give either micro_batch_size or max_tokens")
    budget = math.inf if max_tokens is None else check_number("max_tokens", max_tokens)
    if len(costs) < num_steps:
        raise ValueError(f"{len(costs)} item(s) can't fill {num_steps} optimizer step(s)")
    costs = [float(cost) for cost in costs]
    for index, cost in enumerate(costs):
        if not 0 <= cost < math.inf:
            raise ValueError(f"item {index} has cost {cost}, which is not a finite number >= 0")
        if cost > budget:
            raise ValueError(f"item {index} has {cost:g} tokens, more than a micro-batch's budget of {budget:g}")

    steps = []
    for step in range(num_steps):
        run = range(len(costs) * step // num_steps, len(costs) * (step + 1) // num_steps)
        items = sorted(run, key=costs.__getitem__, reverse=True)
        if micro_batch_size is None:
            steps.append(_by_budget(items, costs, dp_size, budget, multiple))
        else:
            steps.append(_by_size(items, costs, dp_size, check_integer("micro_batch_size", micro_batch_size), multiple))
    return Dispatch(steps)
