"""Host syncs and launches of KLRegularizer on the strict device, and what one more micro-batch adds to them."""

import pytest
import torch

from megatron_kl import KLRegularizer
from tests.support.loops import Loop, lm_loss
from tests.support.models import VOCAB, load, logprobs, make_rollouts, with_keep_sets, with_top_k
from tests.support.strict_device import counting, on_strict_ranks

TOP_K = ["ref_top_ids", "ref_top_logprobs"]
CORRECTED = {"recompute_old_logprobs": True, "importance_sampling": "sequence-truncate"}
# The settings, and what the forward step passes besides the mask.
CASES = {
    "default": ({}, []),
    "rl": ({"entropy": True, "kl_target": 0.01}, ["sampler_logprobs"]),
    "exact": ({"kl_estimator": "full"}, []),
    "advantage": ({"kl_placement": "advantage", "kl_log_initial": True, **CORRECTED}, ["sampler_logprobs"]),
    "reward": ({"kl_placement": "reward", "aggregation": "seq-mean-token-mean"}, []),
    "keep sets": ({}, ["keep_ids"]),
    "top-k": ({"kl_estimator": "forward", "ref_precomputed": True}, TOP_K),
}
# Each is about 5% above today's count, since versions of torch differ by a few.
MOST_LAUNCHES = {"default": 85, "rl": 87, "exact": 69, "advantage": 106, "reward": 100, "keep sets": 125, "top-k": 85}
MOST_LAUNCHES_IN_PARALLEL = 89


def _step(loop, kl, fields, *, microbatches):
    def rl_loss(_, output):
        return *kl.current.aggregate(kl.current.penalize_advantages(output)), {}

    is_rl = kl.settings.kl_placement != "loss" or "sampler_logprobs" in fields
    arguments = loop.arguments(rl_loss if is_rl else lm_loss, ["loss_mask", *fields])
    with counting() as counts:
        kl.forward_backward(**{**arguments, "num_microbatches": microbatches})
        kl.step()
    return counts


def _launches(counts):
    """With the head's GEMMs, and without the norms and attention that our model builder supplies to the layers."""
    ours = [*counts.of("launch", by="ours"), *counts.of("backward launch", by="ours")]
    return [event for event in ours if not event.caller.line.startswith("megatron_kl.app.model.")]


def _added_launches(folder, rows, layout, name, **config):
    loop = Loop(folder, rows, {"dtype": "fp32", **layout}, **config)
    settings, fields = CASES[name]
    kl = KLRegularizer(loop.model, vocab_size=VOCAB, **settings)
    _step(loop, kl, fields, microbatches=1)  # at step 0 the reference is the policy, which saves work
    one, two = (_step(loop, kl, fields, microbatches=count) for count in (1, 2))
    assert two.of("launch", by="ours", inside="schedules:forward_backward") or loop.chunks.last is None
    assert not two.of("sync", by="ours", inside="schedules:forward_backward")
    assert len(two.of("sync", by="ours")) == len(one.of("sync", by="ours")) > 0, two.of("sync", by="ours")
    return len(_launches(two)) - len(_launches(one))


@pytest.fixture(scope="module")
def model_and_rows(tiny):
    folder = tiny(num_hidden_layers=2)
    model = load(folder)
    rows = [
        {**row, "response_ids": row["response_ids"][:2], "loss_mask": row["loss_mask"][:2]} for row in make_rollouts(4)
    ]
    with torch.no_grad():
        rows = [{**row, "sampler_logprobs": logprobs(model, row).tolist()} for row in rows]
        return folder, with_keep_sets(with_top_k(rows, model, 4))


@pytest.mark.parametrize("name", CASES)
def test_a_micro_batch_adds_no_sync_and_few_launches(model_and_rows, name):
    (added,) = on_strict_ranks(1, _added_launches, *model_and_rows, {}, name)
    assert 0 < added <= MOST_LAUNCHES[name]


@pytest.mark.parametrize("layout", [{"tp": 2, "sequence_parallel": True}, {"pp": 2, "packed": True}], ids=str)
def test_nor_does_it_in_parallel_layouts(model_and_rows, layout):
    added = on_strict_ranks(2, _added_launches, *model_and_rows, layout, "default", calculate_per_token_loss=True)
    assert 0 < min(added) <= max(added) <= MOST_LAUNCHES_IN_PARALLEL
