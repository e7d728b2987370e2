"""Test tools/run_recipes.py on recipes of our own."""

import sys

import pytest
import torch

from tests.hosts.verl.test_engine import needs_verl
from tests.support.ranks import ROOT, run

RECIPE = """set -euo pipefail
rm "$(dirname "$0")/kept"
uv run --frozen python3 -m verl.trainer.main_ppo model_engine=megatron actor_rollout_ref.rollout.name=vllm \\
    actor_rollout_ref.actor.entropy_coeff=0.01 """


@needs_verl
@pytest.mark.slow
def test_each_outcome_of_a_recipe_and_that_its_other_commands_do_nothing(tmp_path):
    folder = tmp_path / "examples"
    folder.mkdir()
    (folder / "kept").touch()
    for name, overrides in {
        "a": "",
        "b": "actor_rollout_ref.actor.calculate_sum_pi_squared=True actor_rollout_ref.rollout.top_p=0.9",
        "c": "actor_rollout_ref.actor.megatron.use_megatron_fsdp=True",
    }.items():
        (folder / f"{name}_megatron.sh").write_text(RECIPE + overrides)
    output = run([sys.executable, ROOT / "tools/run_recipes.py", "verl", tmp_path], timeout=600).stdout
    a, b, c = (line.split(" | ")[1:] for line in output.splitlines() if line.startswith("| examples/"))
    assert a == ["fused", "acts |"]
    assert b[0].startswith("fell back: megatron-kl's fused head can't honour calculate_sum_pi_squared")
    assert b[1].startswith("refused: kl_target needs the policy's true KL")
    assert c[0] == "not runnable: it uses Megatron-FSDP"
    assert (folder / "kept").exists()


def test_another_gradient_or_metric_is_a_difference(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tools")
    from recipes.outcome import Result, difference

    stock = Result([{"loss": 1.0}], torch.ones(3), set(), [])
    assert difference(stock._replace(metrics=[{"loss": 1.0, "kl/coef": 0.1}]), stock) is None
    for changes in ({"metrics": [{"loss": 1.01}]}, {"metrics": [{}]}, {"gradients": torch.tensor([1, 1, 1.01])}):
        assert difference(stock._replace(**changes), stock).startswith("DIFFERS")
