import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_kl import dispatch


def steps_of(plan):
    return [sorted(i for share in step for micro in share for i in micro) for step in plan.steps]


@settings(max_examples=300)
@given(
    costs=st.lists(st.integers(0, 50), min_size=3, max_size=80),
    dp_size=st.integers(1, 9),
    num_steps=st.integers(1, 3),
    multiple=st.integers(1, 4),
    limit=st.one_of(
        st.fixed_dictionaries({"micro_batch_size": st.integers(1, 7)}),
        st.fixed_dictionaries({"max_tokens": st.integers(50, 200)}),
    ),
)
def test_properties(costs, dp_size, num_steps, multiple, limit):
    plan = dispatch(costs, dp_size=dp_size, num_steps=num_steps, multiple=multiple, **limit)
    assert plan == dispatch(costs, dp_size=dp_size, num_steps=num_steps, multiple=multiple, **limit)
    assert [index for step in steps_of(plan) for index in step] == list(range(len(costs)))
    assert steps_of(plan) == steps_of(dispatch(costs, dp_size=1, num_steps=num_steps, micro_batch_size=1))
    sizes = [plan.step_size(step) for step in range(num_steps)]
    assert max(sizes) - min(sizes) <= 1
    assert plan.restore([[costs[i] for i in plan.indices(rank)] for rank in range(dp_size)]) == costs
    for step in plan.steps:
        (count,) = {len(share) for share in step}
        assert (len(step), count % multiple, count > 0) == (dp_size, 0, True)
        for micro in (micro for share in step for micro in share):
            assert len(micro) <= limit.get("micro_batch_size", 80)
            assert sum(costs[i] for i in micro) <= limit.get("max_tokens", 10**9)
        if "max_tokens" in limit:
            loads = [sum(costs[i] for micro in share for i in micro) for share in step]
            assert max(loads) - min(loads) <= max(costs)


@pytest.mark.parametrize("limit", [{"micro_batch_size": 4}, {"max_tokens": 32768}])
@pytest.mark.parametrize("seed", range(3))
def test_log_normal_lengths_are_balanced_to_two_percent(limit, seed):
    rng = random.Random(seed)
    lengths = [min(32768, 1 + int(rng.lognormvariate(7, 1))) for _ in range(4096)]
    plan = dispatch(lengths, dp_size=64, **limit)
    assert max(sum(lengths[i] for i in plan.indices(rank)) for rank in range(64)) <= 1.02 * sum(lengths) / 64


@pytest.mark.parametrize(
    ("costs", "options", "message"),
    [
        ([1, 9], {"max_tokens": 8}, "item 1 has 9 tokens"),
        ([1, float("nan")], {"max_tokens": 8}, "item 1 has cost nan"),
        ([1], {"micro_batch_size": 1, "num_steps": 2}, "can't fill 2"),
        ([1], {}, "either"),
        ([1], {"micro_batch_size": 0}, "micro_batch_size"),
    ],
)
def test_bad_input(costs, options, message):
    with pytest.raises(ValueError, match=message):
        dispatch(costs, dp_size=2, **options)
