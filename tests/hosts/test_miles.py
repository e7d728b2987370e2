"""Test miles, from the checkout in MILES_CHECKOUT, on its own fork of Megatron, in MILES_MEGATRON."""

import sys

import pytest

from tests.hosts import support
from tests.support.ranks import ROOT, run

pytestmark = [
    pytest.mark.parametrize("megatron", support.checkouts("MILES_MEGATRON")),
    pytest.mark.parametrize("miles", support.checkouts("MILES_CHECKOUT")),
]


def _check(miles, megatron, *checks):
    environment = support.environment(ROOT / "tools", miles, megatron)  # both have a package `examples`
    done = run([sys.executable, "-m", "tests.hosts.miles_checks", *checks], env=environment, timeout=900)
    assert "miles's checks passed" in done.stdout


@pytest.mark.slow
def test_its_own_recipes_and_options_give_stocks_metrics_and_gradients(miles, megatron):
    _check(miles, megatron, "recipes", "options")


@pytest.mark.slow
def test_the_kl_follows_float64_resumes_exactly_and_is_refused_where_it_cannot_act(miles, megatron):
    _check(miles, megatron, "float64", "resume", "start_up")


@support.measuring
def test_measure(miles, megatron):
    _check(miles, megatron, "measure")
