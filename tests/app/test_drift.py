"""The figures by which two models are compared, and their standard errors."""

import tracemalloc

import numpy as np
import pytest

from megatron_kl.app.drift import Drift, token_quantiles

SHARES = [0, 0.013, 0.5, 0.9, 0.999, 1]


def quantiles(sequences):
    held = token_quantiles.TokenQuantiles()
    for values in sequences:
        held.add(values)
    figures = held.at(SHARES)
    held.close()
    return figures


def test_quantiles_are_exact_with_ties_signs_and_a_file(monkeypatch):
    monkeypatch.setattr(token_quantiles, "_IN_MEMORY", 100)
    monkeypatch.setattr(token_quantiles, "_BLOCK", 4000)
    rng = np.random.default_rng(0)
    wide = [rng.lognormal(-5, 4, size) - 1e-6 for size in (1, 700, 2300)]
    for sequences in (wide, [[0.0, -0.0, 0.0], [0.0, 2.0]], [[3.0]], [1 + 1e-4 * rng.random(999)]):
        values = np.concatenate(sequences).astype(np.float32).astype(float)
        found = [figure.value for figure in quantiles(sequences)]
        assert found == pytest.approx(np.quantile(values, SHARES), rel=1e-12, abs=0)
    assert {figure.standard_error for figure in quantiles(wide[2:])} == {None}  # one sequence is one draw


def test_quantiles_take_no_more_memory_for_more_tokens():
    peaks = []
    for count in (100, 1000):
        tracemalloc.start()
        quantiles(np.linspace(0, 1, 3000) for _ in range(count))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 2**20  # the tokens alone take ten times that


def test_standard_errors_match_the_spread_over_files_with_correlated_tokens():
    rng = np.random.default_rng(0)
    trials = []
    for _ in range(60):
        drift = Drift()
        for level in rng.normal(size=60):
            noise = level + 0.5 * rng.normal(size=rng.integers(10, 40))
            logprobs = -3 - 0.3 * noise
            drift.add(
                kl=np.exp(0.5 * noise).tolist(),
                policy=logprobs.tolist(),
                reference=(0.9 * logprobs).tolist(),
                agrees=(noise < 1).tolist(),
            )
        trials.append(drift.finish())
    # Errors that took the tokens for independent would be four times too small.
    for name in trials[0].keys() - {"kl_p95", "kl_p99", "kl_p99.9", "kl_max"}:  # few of 60 sequences reach those
        values, errors = np.array([trial[name] for trial in trials], float).T
        assert np.nanmean(errors) == pytest.approx(values.std(ddof=1), rel=0.3), name
    assert trials[0]["kl_max"].standard_error is None
