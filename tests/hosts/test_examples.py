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


def test_miless_script_keeps_the_recipes_own_options_and_refuses_fsdp(tmp_path):
    recipe = tmp_path / "run.py"
    recipe.write_text(PRINT)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = {"MEGATRON_KL": "kl_coef=0.5", "PATH": path}
    script = ROOT / "examples/hosts/miles.sh"
    options = ["train", "--extra-args", "--lr 1", "--extra-env-vars", "A=1", "--num-nodes", "2"]
    *own, _, flags, _, variables = json.loads(run([script, recipe, *options], env=environment).stdout)
    assert own == ["train", "--num-nodes", "2"]
    assert flags == "--lr 1 --use-kl-loss --custom-megatron-init-path megatron_kl.hosts.miles.install"
    assert json.loads(variables) == {"A": "1", "MEGATRON_KL": "kl_coef=0.5"}
    refused = run([script, recipe, "--train-backend", "fsdp"], env=environment, check=False)
    assert (refused.returncode, "FSDP back end" in refused.stdout) == (1, True)
