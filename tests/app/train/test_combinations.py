"""A few random combinations of features against the float64 trainer. tools/random_combinations.py runs many."""

import pytest

from tests.support import combinations

SEEDS = range(4)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.slow(both_versions=True)
def test_a_random_combination_agrees_with_float64(tiny, tmp_path, seed):
    case = combinations.draw(seed)
    print(case)
    combinations.check(case, tiny, tmp_path)
