"""`train` and its checks, on ranks that have Transformer Engine or Apex."""

import math

import torch

from tests.support.commands import assert_same_metrics, execute
from tests.support.cuda_libraries import extensions
from tests.support.models import load, read_jsonl
from tests.support.oracle import Oracle

# With the usual epsilon, Adam turns the rounding error of a gradient near 0 into a full step.
METHOD = {"batch_size": 8, "lr": 1e-3, "adam_eps": 1e-5, "kl_coef": 0.5, "kl_penalty_step_lag": 1, "steps": 3}


def _train_counting(runs):
    for options in runs:
        execute("train", **options)
    return extensions.launches


def train(on_ranks, output, layout, *, stops=None, **options):
    """The metrics, and how often rank 0's library launched each kernel. At each of `stops` it saves and resumes."""
    size = math.prod(layout.get(name, 1) for name in ("tp", "pp", "cp", "dp"))
    flags = {name: value for name, value in layout.items() if name != "dp"}
    options = {"dtype": "fp32", "kl_backend": "torch", "micro_batch_size": 4, **options, **flags, "output": output}
    runs = [{**options, "save_interval": 0}]
    if stops:
        runs = [{**options, "steps": steps, "resume": True} for steps in stops]
    launches = on_ranks(size, _train_counting, runs)[0]
    return read_jsonl(output / "metrics.jsonl"), launches


def assert_as_in_float64(metrics, output, *, model, rows, **options):
    oracle = Oracle(model, rows, **options)
    assert_same_metrics(metrics, oracle.run(), estimator=oracle.estimator)
    assert metrics[-1]["kl/mean"] > 1e-4
    # Each weight has moved by about 3e-3, so this shows every parameter's gradient, and the export.
    trained = dict(load(output / "hf").named_parameters())
    for name, expected in oracle.policy.named_parameters():
        assert torch.mean((trained[name] - expected).abs()) < 3e-5 or "k_proj.bias" in name, name
