"""Transformer Engine's real layers and optimizer, over stand-ins for its kernels, against float64 on transformers."""

import pytest

from tests.mcore.hf.test_weights import check_scores
from tests.simulated.library_runs import METHOD, assert_as_in_float64, train
from tests.support import ranks
from tests.support.commands import assert_same_metrics, execute
from tests.support.cuda_libraries import transformer_engine_ranks
from tests.support.models import load, logprobs, make_rollouts, read_jsonl, write_jsonl
from tests.support.oracle import Oracle
from tests.support.strict_device import counting

ROWS = make_rollouts(16)


def small(tiny, kind, **changes):
    return tiny(kind, num_hidden_layers=2, **changes)


@pytest.fixture(scope="module")
def on_ranks():
    with transformer_engine_ranks() as launch:
        yield launch


@pytest.fixture
def rollouts(tmp_path):
    return write_jsonl(tmp_path / "rollouts.jsonl", ROWS)


@pytest.mark.slow(both_versions=True)
@pytest.mark.parametrize(
    ("kind", "tied", "layout"),
    [
        ("qwen2", True, {"dp": 2, "packed": True, "distributed_optimizer": True, "overlap": True}),
        ("llama", True, {"kl_fused_head": False, "recompute_activations": True}),
        ("qwen3", True, {"pp": 2}),
        ("qwen3_moe", False, {"dp": 2, "ep": 2, "distributed_optimizer": True}),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else str(value),
)
def test_training_with_a_lagged_reference_and_a_resume(on_ranks, tiny, tmp_path, rollouts, kind, tied, layout):
    options = {**METHOD, "model": small(tiny, kind, tie_word_embeddings=tied)}
    metrics, launches = train(on_ranks, tmp_path / "run", layout, stops=(2, 3), rollouts=rollouts, **options)
    assert_as_in_float64(metrics, tmp_path / "run", rows=ROWS, **options)
    assert {"generic_gemm", "rmsnorm_bwd", "fused_rope_backward", "multi_tensor_adam"} <= launches.keys()
    assert ("te_general_grouped_gemm" in launches) == (kind == "qwen3_moe")


@pytest.mark.parametrize("packed", [False, True])
def test_ring_attention_over_cp_in_half_precision(on_ranks, tiny, tmp_path, rollouts, packed):
    options = {**METHOD, "steps": 1, "kl_penalty_step_lag": None, "model": small(tiny, "qwen3")}
    options["ref_model"] = small(tiny, "qwen3", drift=0.05)
    layout = {"cp": 2, "packed": packed, "dtype": "fp16", "initial_loss_scale": 256}
    metrics, launches = train(on_ranks, tmp_path / "run", layout, rollouts=rollouts, **options)
    assert_same_metrics(metrics, Oracle(rows=ROWS, **options).run(), rel=0.01)
    assert launches["fused_attn_bwd"]


def test_a_checkpoint_of_experts_is_the_reference_and_swaps_into_grouped_ones(on_ranks, tiny, tmp_path, rollouts):
    options = {**METHOD, "steps": 2, "kl_penalty_step_lag": None, "model": small(tiny, "qwen3_moe")}
    options["ref_model"] = small(tiny, "qwen3_moe", drift=0.02)
    layout = {"tp": 2, "sequence_parallel": True}
    metrics, _ = train(on_ranks, tmp_path / "run", layout, rollouts=rollouts, **options)
    assert_as_in_float64(metrics, tmp_path / "run", rows=ROWS, **options)


@pytest.mark.parametrize(
    ("kind", "layout", "tolerance"),
    [
        ("qwen3_moe", {"tp": 2, "sequence_parallel": True}, 1e-4),
        ("llama", {"cp": 2, "dtype": "fp16", "initial_loss_scale": 256}, 0.02),
    ],
    ids=["experts-tp", "cp"],
)
def test_sampled_logprobs_are_those_of_transformers(on_ranks, tiny, tmp_path, kind, layout, tolerance):
    (tmp_path / "reward.py").write_text("def score(response_ids):\n    return sum(response_ids) / 100\n")
    prompts = write_jsonl(tmp_path / "prompts.jsonl", [{"prompt_ids": list(range(3, 4 + 2 * n))} for n in range(4)])
    options = {"model": small(tiny, kind), "prompts": prompts, "reward": f"{tmp_path}/reward.py:score", "steps": 1}
    options.update(max_new_tokens=4, group_size=2, batch_size=8, save_rollouts=True)
    metrics, _ = train(on_ranks, tmp_path / "run", layout, **options)
    model = load(options["model"])
    samples = read_jsonl(tmp_path / "run" / "rollouts.jsonl")
    assert len(samples) == 8
    for row in samples:
        assert row["logprobs"] == pytest.approx(logprobs(model, row).tolist(), abs=tolerance)
    assert metrics[0]["mismatch/max_abs_diff"] < tolerance


@pytest.mark.parametrize("distributed", [False, True])
def test_a_run_moves_to_cpu_mode_and_back(on_ranks, tiny, tmp_path, rollouts, distributed):
    options = {**METHOD, "model": small(tiny, "qwen3_moe")}
    layout = {"distributed_optimizer": distributed}
    for stop, launcher in enumerate([on_ranks, ranks.on_ranks, on_ranks], start=1):
        metrics, _ = train(launcher, tmp_path / "run", layout, stops=[stop], rollouts=rollouts, **options)
    assert_as_in_float64(metrics, tmp_path / "run", rows=ROWS, **options)


def _syncs_of_a_packed_step(options):
    with counting() as counts:
        execute("train", **options)
    layers = {"by": "transformer_engine", "inside": "GPTModel.forward"}
    return len(counts.of("launch", **layers)), counts.of("sync", **layers)


def test_packed_sequences_cost_its_layers_no_sync(on_ranks, tiny, tmp_path, rollouts):
    options = {"model": small(tiny, "llama"), "rollouts": rollouts, "output": tmp_path / "run", "packed": True}
    options.update(steps=1, batch_size=4, save_interval=0, kl_backend="torch")
    ((launches, syncs),) = on_ranks(1, _syncs_of_a_packed_step, options)
    assert launches > 0
    assert not syncs


def test_score_and_a_teacher_of_another_architecture(on_ranks, tiny, tmp_path, rollouts):
    """Neither has DDP's buffers, which the fused accumulation of gradients would need."""
    models = {"model": small(tiny, "qwen2", tie_word_embeddings=True), "ref_model": small(tiny, "qwen3_moe")}
    output = tmp_path / "scores.jsonl"
    on_ranks(1, execute, "score", **models, rollouts=rollouts, output=output, dtype="fp32")
    check_scores(read_jsonl(output), ROWS, load(models["model"]), load(models["ref_model"]))

    options = {**METHOD, **models, "steps": 2, "kl_penalty_step_lag": None, "kl_estimator": "full"}
    metrics, _ = train(on_ranks, tmp_path / "run", {"tp": 2, "sequence_parallel": True}, rollouts=rollouts, **options)
    assert_as_in_float64(metrics, tmp_path / "run", rows=ROWS, **options)


def test_the_local_layers_with_its_optimizer(on_ranks, tiny, tmp_path, rollouts):
    options = {**METHOD, "steps": 2, "model": small(tiny, "qwen3_moe")}
    metrics, launches = train(on_ranks, tmp_path / "run", {"transformer_impl": "local"}, rollouts=rollouts, **options)
    assert_as_in_float64(metrics, tmp_path / "run", rows=ROWS, **options)
    assert launches["multi_tensor_adam"]
    assert not launches["rmsnorm_fwd"]
