"""Domains, teachers and hints in seeded combinations with layouts and a resume, against float64."""

import os

import pytest

from tests.support.ranks import on_ranks
from tests.support.teachers import random_case, run_with_resume

# Set TEACHER_COMBINATIONS for a longer run.
COUNT = int(os.environ.get("TEACHER_COMBINATIONS", 8))


@pytest.mark.parametrize("ranks", [2, pytest.param(4, marks=pytest.mark.slow)])
@pytest.mark.parametrize("seed", [pytest.param(i, marks=[pytest.mark.slow] if i >= 3 else []) for i in range(COUNT)])
def test_a_random_combination_agrees_with_float64(tiny, tmp_path, ranks, seed):
    case, layouts = random_case(tiny, seed, ranks=ranks)
    print(case.settings, case.domains, layouts, list(case.rows[0]))
    on_ranks(ranks, run_with_resume, case, layouts, tmp_path / "saved")
