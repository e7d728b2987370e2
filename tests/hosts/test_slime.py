"""Test slime, from the checkout in SLIME_CHECKOUT, on the patched Megatron commit that it pins, in SLIME_MEGATRON."""

import sys
from pathlib import Path

import pytest

from tests.hosts import support
from tests.support.ranks import ROOT, run, torchrun_command


@pytest.mark.parametrize("megatron", support.checkouts("SLIME_MEGATRON"))
@pytest.mark.parametrize("slime", support.checkouts("SLIME_CHECKOUT"))
def test_parity_controller_rolling_reference_and_resume_or_measure(tiny, tmp_path, slime, megatron):
    sizes = {"vocab_size": support.VOCAB, "hidden_size": support.HIDDEN, "num_hidden_layers": 2}
    command = torchrun_command(
        4, Path(__file__).with_name("slime_driver.py"), tiny(**sizes), tiny(drift=0.02, **sizes), tmp_path
    )
    done = run(command, env=support.environment(megatron, slime), timeout=400)
    assert done.stdout.count("checks passed") == 4
    if not support.MEASURING:
        last_rollout = [line for line in done.stdout.splitlines() if "megatron-kl: rollout 4:" in line][-1]
        assert all(f"'{name}'" in last_rollout for name in ("kl/mean", "kl/coef", "kl/ref_step"))  # as released


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["tp=2,cp=2", "pp=2"])
@pytest.mark.parametrize("megatron", support.checkouts("SLIME_MEGATRON"))
@pytest.mark.parametrize("slime", support.checkouts("SLIME_CHECKOUT"))
def test_in_the_real_actor_dense_divergences_a_share_and_domains_follow_float64(slime, megatron, layout):
    environment = support.environment(ROOT / "tools", megatron, slime)
    done = run([sys.executable, "-m", "tests.hosts.slime_samples", layout], env=environment, timeout=600)
    assert "all as in float64" in done.stdout


RECIPE = """python3 train.py --num-experts 64 --swiglu --group-query-attention --disable-bias-linear
    --hidden-dropout 0 --attention-dropout 0 --recompute-granularity full --recompute-method uniform
    --recompute-num-layers 1 --use-kl-loss --kl-loss-coef 0 --use-dynamic-batch-size"""


@pytest.mark.parametrize("megatron", support.checkouts("SLIME_MEGATRON"))
@pytest.mark.parametrize("slime", support.checkouts("SLIME_CHECKOUT"))
def test_in_the_real_actor_a_rolling_reference_leaves_routing_replay_and_slimes_resets_as_they_were(slime, megatron):
    environment = support.environment(ROOT / "tools", megatron, slime)
    done = run([sys.executable, "-m", "tests.hosts.slime_actor", *RECIPE.split()], env=environment, timeout=600)
    assert done.stdout.count("as stock") == 3
