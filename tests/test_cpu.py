"""CPU mode in a user's own loop, and in a container that has Transformer Engine and Apex, but no GPU."""

import json
import os
import pickle
import sys

import pytest
import torch

from tests.support.cuda_libraries import TRANSFORMER_ENGINE
from tests.support.models import read_jsonl
from tests.support.ranks import on_ranks, run

# Here they import, so Megatron would choose them, and only their kernels fail.
IMPORTABLE = """
def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)
    def kernel(*args, **kwargs):
        raise RuntimeError("no CUDA-capable device is detected")
    return type(name, (), {"__init__": kernel})
"""
SCRIPT = """
import json, sys
import apex.optimizers  # as a host might, before CPU mode is on
try:
    import transformer_engine
except Exception as error:
    print("Without CPU mode:", type(error).__name__)
from megatron_kl.app import cli
for command in json.loads(sys.argv[1]):
    cli.main(command)
    sys.modules["megatron.core.parallel_state"].destroy_model_parallel()
"""


@pytest.fixture
def container(tmp_path):
    """The environment. Transformer Engine is the real package, whose import fails for want of its CUDA libraries."""
    for name in ("apex/__init__", "apex/optimizers", "apex/multi_tensor_apply", "amp_C"):
        path = tmp_path / "site" / f"{name}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(IMPORTABLE)
    folders = [str(tmp_path / "site"), str(TRANSFORMER_ENGINE), os.environ["PYTHONPATH"]]
    return {"PYTHONPATH": os.pathsep.join(folders), "CUDA_VISIBLE_DEVICES": ""}


@pytest.mark.slow(both_versions=True)
def test_the_quick_start_trains_and_doctor_names_what_is_hidden(container, tmp_path):
    train = ["train", "--config", "examples/quickstart.yaml", "--output", str(tmp_path / "run")]
    commands = [["doctor"], [*train, "--tp", "1", "--pp", "1", "--steps", "2", "--batch-size", "8"]]
    output = run([sys.executable, "-c", SCRIPT, json.dumps(commands)], env=container).stdout
    assert "Without CPU mode: RuntimeError" in output
    assert output.count("installed, and hidden in CPU mode") == 2
    assert "GPTModel gets the fused head" in output
    assert all(row["grad_norm"] > 0 for row in read_jsonl(tmp_path / "run" / "metrics.jsonl"))


def _filled(x: torch.Tensor) -> torch.Tensor:
    return torch.empty(x.shape, dtype=x.dtype).fill_(1) + torch.zeros_like(x) + torch.arange(2) + torch.tensor([1, 1])


def _own_loop():
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.models.gpt import GPTModel, gpt_layer_specs
    from megatron.core.transformer import TransformerConfig

    assert torch.jit.script(_filled)(torch.ones(2)).tolist() == [2, 3]
    assert pickle.loads(pickle.dumps(torch.empty)) is torch.empty

    parallel_state.initialize_model_parallel(expert_model_parallel_size=2)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    sizes = {"num_layers": 1, "hidden_size": 16, "num_attention_heads": 2, "num_moe_experts": 4}
    for dispatcher in ("allgather", "alltoall"):
        config = TransformerConfig(
            **sizes, expert_model_parallel_size=2, moe_token_dispatcher_type=dispatcher, add_bias_linear=False
        )
        model = GPTModel(config, gpt_layer_specs.get_gpt_layer_local_spec(num_experts=4), 32, 8).cuda()
        tokens = torch.arange(8)[None]
        model(tokens, tokens, None, labels=tokens).sum().backward()
        assert model.decoder.layers[0].mlp.router.weight.grad.any()


def test_torchscript_and_megatrons_own_moe_layers():
    on_ranks(2, _own_loop)
