"""What needs a GPU. tools/gpu_check.py runs these, and rehearses them on the strict device."""

import importlib.util
import sys

import pytest
import torch

from megatron_kl import score_hidden, score_logits
from megatron_kl.app import job
from tests.ops.test_distillation import ASKS
from tests.ops.test_hidden import compare
from tests.support.commands import arguments, assert_same_metrics, execute
from tests.support.distillation import Problem
from tests.support.models import make_rollouts, read_jsonl, write_jsonl
from tests.support.oracle import Oracle
from tests.support.ranks import run, torchrun_command
from tests.support.scoring import DEVICE, DTYPES, Case, outputs

pytestmark = [pytest.mark.gpu, pytest.mark.needs_gpu]
# A new process has no strict device.
REAL_GPUS = torch.cuda.device_count() if DEVICE == "cuda" and "simulated" not in torch.cuda.get_device_name() else 0
OPTIONS = {"steps": 3, "batch_size": 8, "lr": 1e-3, "adam_eps": 1e-5, "kl_coef": 0.5, "kl_penalty_step_lag": 1}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("estimator", "settings"), [("k3+", {}), ("full", {"recompute": True, "chunk_size": 3})])
def test_the_fused_head(dtype, estimator, settings):
    compare(Case((4, 2), 4099, estimator), 4112, dtype, backend="triton", **settings)


def test_no_host_sync_and_cuda_graph_replay():
    case = Case((8,), 5000, temperature="tensor")
    logits, hidden, weight = (case.normal(*shape).requires_grad_() for shape in ((8, 5000), (8, 16), (5000, 16)))
    _, options = case.expected(logits.detach(), logits.detach())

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
    # An older autograd graph would tie the logits' gradient to the default stream, which a capture can't wait for.
    assert logits._use_count() == 1
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step()
    logits.data.normal_()
    graph.replay()
    torch.testing.assert_close(captured, step(), rtol=0, atol=0)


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


@pytest.mark.skipif(not REAL_GPUS, reason="needs a real GPU")
def test_a_label_outside_the_vocabulary_asserts_on_the_device():
    code = "import torch, megatron_kl as k; x = torch.ones(1, 8).cuda(); print(k.score_logits(x, 8 * x[:, 0].long()))"
    done = run([sys.executable, "-c", code], check=False)
    assert done.returncode != 0
    assert "outside the vocabulary" in done.stdout


def run_options(tmp_path, model, **options):
    rollouts = write_jsonl(tmp_path / "in.jsonl", make_rollouts(16))
    unsaved = {"save_interval": 0, "export": False}
    return {**OPTIONS, **unsaved, **options, "model": model, "rollouts": rollouts, "output": tmp_path / "run"}


def check_run(tmp_path, model, estimator, rel=1e-4):
    expected = Oracle(model, make_rollouts(16), **OPTIONS, kl_estimator=estimator).run()
    assert_same_metrics(read_jsonl(tmp_path / "run" / "metrics.jsonl"), expected, rel, estimator=estimator)


def test_training_with_the_exact_kl_equals_float64(tiny, tmp_path):
    model = tiny(num_hidden_layers=2)
    with job.process_group(timeout=60):
        execute("train", **run_options(tmp_path, model, dtype="fp32", transformer_impl="local", kl_estimator="full"))
    check_run(tmp_path, model, "full")


@pytest.mark.skipif(REAL_GPUS < 2, reason="needs two real GPUs")
def test_training_on_two_gpus_equals_float64(tiny, tmp_path):
    layout = {"tp": 2, "sequence_parallel": True, "dtype": "fp32", "transformer_impl": "local"}
    words = arguments("train", **run_options(tmp_path, tiny(), **layout, kl_estimator="full"))
    run(torchrun_command(2, "-m", "megatron_kl", *words))
    check_run(tmp_path, tiny(), "full")


@pytest.mark.skipif(not importlib.util.find_spec("transformer_engine"), reason="needs Transformer Engine")
def test_training_on_transformer_engine_equals_float64(tiny, tmp_path):
    model = tiny("qwen3")
    with job.process_group(timeout=60):
        execute("train", **run_options(tmp_path, model, dtype="fp32", transformer_impl="transformer_engine"))
    check_run(tmp_path, model, "k3", rel=1e-3)
