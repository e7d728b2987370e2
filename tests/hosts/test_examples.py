"""Test the launch scripts in examples/hosts, with a trainer that only prints what it was given."""

import json
import os
import sys
from pathlib import Path

from tests.support.ranks import ROOT, run

PRINT = "import json, sys; print(json.dumps(sys.argv[1:]))"


def test_slimes_script_keeps_the_recipes_own_file_and_variables(tmp_path):
    (tmp_path / "train.py").write_text(PRINT)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = {"SLIME": str(tmp_path), "MEGATRON_KL": "kl_coef=0.5", "PATH": path}
    script = ROOT / "examples/hosts/slime.sh"
    recipe = ["--custom-config-path", "mis.yaml", "--train-env-vars", '{"A": "1"}']
    words = json.loads(run([script, *recipe], env=environment).stdout)
    last_value = dict(zip(words, words[1:], strict=False))  # noqa: RUF007
    assert last_value["--custom-config-path"] == "mis.yaml"
    assert json.loads(last_value["--train-env-vars"]) == {"A": "1", "MEGATRON_KL": "kl_coef=0.5"}
    refused = run([script, "--custom-megatron-init-path", "my.init"], env=environment, check=False)
    assert (refused.returncode, "from my.init" in refused.stdout) == (1, True)


def test_miless_script_adds_to_what_the_recipe_submits_and_refuses_what_cannot_act(tmp_path):
    utilities = tmp_path / "miles/utils/external_utils"
    utilities.mkdir(parents=True)
    (utilities / "command_utils.py").write_text(
        "import json\ndef execute_train(train_args, extra_env_vars): print(json.dumps([train_args, extra_env_vars]))"
    )
    recipe = tmp_path / "run.py"
    recipe.write_text(
        "import sys, miles.utils.external_utils.command_utils as U\n"
        "U.execute_train(train_args=sys.argv[1], extra_env_vars={'A': '1'})"
    )
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])

    def launch(settings, flags):
        environment = {"MEGATRON_KL": settings, "PATH": path, "PYTHONPATH": str(tmp_path)}
        return run([ROOT / "examples/hosts/miles.sh", recipe, flags], env=environment, check=False)

    ours = "--custom-megatron-init-path megatron_kl.hosts.miles.install"
    conversion = "--custom-convert-samples-to-train-data-path"
    for settings, flags, added in [
        ("1", "--lr 1", ours),
        ("kl_domains=d", "--ref-load r", f"{ours} --use-kl-loss {conversion} megatron_kl.hosts.miles.with_sources"),
        ("kl_domains=d", f"--ref-load r {conversion} own", f"{ours} --use-kl-loss"),
    ]:
        assert json.loads(launch(settings, flags).stdout) == [f"{flags} {added}", {"A": "1", "MEGATRON_KL": settings}]
    for flags, message in [("--train-backend fsdp", "FSDP back end"), (ours, "your own"), ("", "needs a reference")]:
        refused = launch("kl_coef=0.5", flags)
        assert (refused.returncode, message in refused.stdout) == (1, True)
