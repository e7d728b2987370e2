"""The share that kl_fraction draws."""

import collections

import pytest

from megatron_kl.rl.fraction import draw_share


@pytest.mark.parametrize(
    ("count", "fraction", "multiple", "size"),
    [(8, 0.125, 1, 1), (10, 0.3, 1, 3), (10, 0.25, 1, 3), (3, 0.001, 1, 1), (12, 0.125, 4, 4), (6, 0.9, 4, 6)],
)
def test_every_unit_has_an_expected_weight_of_1(count, fraction, multiple, size):
    draws = 4000
    weights = collections.Counter()
    for step in range(draws):
        share = draw_share(count, fraction, seed=1, step=step, minibatch=0, multiple=multiple)
        assert len(set(share.indices)) == size
        weights.update(dict.fromkeys(share.indices, share.weight))
    error = ((count / size - 1) / draws) ** 0.5
    assert [weights[unit] / draws for unit in range(count)] == pytest.approx([1] * count, abs=4 * error)


def test_the_seed_the_step_and_the_minibatch_each_change_the_draw():
    cases = [(0, 0, 0), (1, 0, 0), (0, 1, 0), (0, 0, 1), (0, 0, 0)]
    drawn = [tuple(draw_share(64, 0.125, seed=a, step=b, minibatch=c).indices) for a, b, c in cases]
    assert len(set(drawn)) == 4
    assert drawn[0] == drawn[-1]
