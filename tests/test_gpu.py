"""What needs a GPU. tools/gpu_check.py runs these, and rehearses on a CPU those that mean something there."""

import importlib.util
import os
import sys

import pytest
import torch

from megatron_kl import score_hidden, score_logits
from tests.ops.test_distillation import ASKS
from tests.ops.test_hidden import compare
from tests.support.commands import arguments, assert_same_metrics
from tests.support.distillation import Problem
from tests.support.models import make_rollouts, read_jsonl, write_jsonl
from tests.support.oracle import Oracle
from tests.support.ranks import run, torchrun_command
from tests.support.scoring import DEVICE, DTYPES, Case, outputs

pytestmark = pytest.mark.gpu
needs_gpu = pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
rehearsable = pytest.mark.skipif(DEVICE != "cuda" and not os.environ.get("MEGATRON_KL_REHEARSE"), reason="needs a GPU")
OPTIONS = {"steps": 3, "batch_size": 8, "lr": 1e-3, "adam_eps": 1e-5, "kl_coef": 0.5, "kl_penalty_step_lag": 1}


@rehearsable
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("estimator", "settings"), [("k3+", {}), ("full", {"recompute": True, "chunk_size": 3})])
def test_the_fused_head(dtype, estimator, settings):
    compare(Case((4, 2), 4099, estimator), 4112, dtype, backend="triton", **settings)


@needs_gpu
def test_no_host_sync_and_cuda_graph_replay():
    case = Case((8,), 5000, temperature="tensor")
    logits, hidden, weight = (case.normal(*shape).requires_grad_() for shape in ((8, 5000), (8, 16), (5000, 16)))
    _, options = case.expected(logits, logits)

    def step():
        scores = score_logits(logits, case.labels, **options)
        return scores.kl.detach(), *torch.autograd.grad(case.loss(outputs(scores)), logits)

    step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        step()
        score_hidden(hidden, weight, case.labels, drop_masked=False, **options).kl.sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step()
    logits.data.normal_()
    graph.replay()
    torch.testing.assert_close(captured, step(), rtol=0, atol=0)


@needs_gpu
@pytest.mark.parametrize("name", ["forward and all", "jsd and all", "tail jsd and all", "keep sets"])
def test_distillation_has_no_host_sync_and_repeats_its_bits(name):
    problem = Problem(ASKS[name], (2, 3), 8300)
    logits, ref_logits = problem.normal(2, 2, 3, 8320).bfloat16()
    logits = logits.clone().requires_grad_()
    dense = {"ref_logits": ref_logits} if problem.ask.reference == "dense" else {}

    def step():
        scores = score_logits(logits, problem.labels, **problem.options, **dense)
        return scores.kl.detach(), *torch.autograd.grad((scores.logprobs + scores.kl).sum(), logits)

    first = step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        second = step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(second, first, rtol=0, atol=0)


@needs_gpu
def test_a_label_outside_the_vocabulary_asserts_on_the_device():
    code = "import torch, megatron_kl as k; x = torch.ones(1, 8).cuda(); print(k.score_logits(x, 8 * x[:, 0].long()))"
    done = run([sys.executable, "-c", code], check=False)
    assert done.returncode != 0
    assert "outside the vocabulary" in done.stdout


def train(tmp_path, model, ranks=1, **options):
    output, rollouts = (
        tmp_path / f"run-{len(os.listdir(tmp_path))}",
        write_jsonl(tmp_path / "in.jsonl", make_rollouts(16)),
    )
    words = arguments("train", model=model, rollouts=rollouts, output=output, **{**OPTIONS, "dtype": "fp32", **options})
    run(torchrun_command(ranks, "-m", "megatron_kl", *words), env={"NVIDIA_TF32_OVERRIDE": "0"})
    return read_jsonl(output / "metrics.jsonl")


@rehearsable
def test_training_with_the_exact_kl_equals_float64(tiny, tmp_path):
    layout = {"tp": 2, "sequence_parallel": True} if torch.cuda.device_count() > 1 else {"tp": 1}
    got = train(
        tmp_path, tiny(), layout["tp"], transformer_impl="local", kl_estimator="full", kl_backend="triton", **layout
    )
    expected = Oracle(tiny(), make_rollouts(16), **OPTIONS, kl_estimator="full").run()
    assert_same_metrics(got, expected, estimator="full")


@needs_gpu
@pytest.mark.skipif(not importlib.util.find_spec("transformer_engine"), reason="needs Transformer Engine")
def test_transformer_engine_equals_the_local_spec(tiny, tmp_path):
    assert_same_metrics(
        *(train(tmp_path, tiny("qwen3"), transformer_impl=name) for name in ("transformer_engine", "local")), 1e-3
    )
