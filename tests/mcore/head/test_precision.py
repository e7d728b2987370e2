"""A small exact KL in bf16, against float64 on the hidden states that reach the two heads."""

import json

import pytest
import torch

from megatron_kl import KLRegularizer
from tests.support.commands import execute
from tests.support.loops import Loop, zero_loss
from tests.support.models import VOCAB, make_rollouts, read_jsonl
from tests.support.ranks import on_ranks

ROWS = make_rollouts(4)


def _in_a_loop(policy, reference):
    from megatron_kl.app.model.build import build_model

    loop = Loop(policy, ROWS, {"dtype": "bf16"})
    models = [loop.chunks.last, build_model(reference, loop.layout)[0].module]
    distributions, masks = ([], []), []
    for model, found in zip(models, distributions, strict=True):
        weight = model.output_layer.weight[:VOCAB].detach().double()
        model.decoder.register_forward_hook(
            lambda _, __, hidden, weight=weight, found=found: found.append((hidden.double() @ weight.T).log_softmax(2))
        )

    def loss_func(mask, output):
        masks.append(mask.T.bool())
        return zero_loss(mask, output)

    kl = KLRegularizer(loop.model, kl_estimator="full", ref_model=models[1], vocab_size=VOCAB)
    kl.forward_backward(**loop.arguments(loss_func))
    values = [(p.exp() * (p - q)).sum(2)[mask] for p, q, mask in zip(*distributions, masks, strict=True)]
    assert kl.step()["kl/mean"] == pytest.approx(torch.cat(values).mean().item(), rel=0.02)


def test_in_a_loop(tiny):
    on_ranks(1, _in_a_loop, tiny(num_hidden_layers=2, drift=1e-4), tiny(num_hidden_layers=2))


def _at_equal_weights(folder):
    loop = Loop(folder, ROWS, {"dtype": "bf16"})
    kl = KLRegularizer(loop.model, vocab_size=VOCAB)

    def loss_func(mask, output):
        torch.testing.assert_close(kl.current.logprobs, kl.current.ref_logprobs, rtol=0, atol=1e-5)
        return zero_loss(mask, output)

    kl.forward_backward(**loop.arguments(loss_func))


def test_the_references_logprobs_are_as_unrounded_as_the_policys(tiny):
    on_ranks(1, _at_equal_weights, tiny(num_hidden_layers=2))


def _coarse_tail(folder):
    def teacher(batch):
        ids = batch["labels"][..., None]
        return {"ref_top_ids": ids, "ref_top_logprobs": torch.full(ids.shape, -1, dtype=torch.bfloat16)}

    loop = Loop(folder, ROWS, {"pp": 2})
    kl = KLRegularizer(loop.model, kl_estimator="full", ref_precomputed=True)
    with pytest.raises(ValueError, match="half precision"):
        kl.forward_backward(**loop.arguments(change=teacher))


def test_every_stage_refuses_a_tail_from_half_precision(tiny):
    on_ranks(2, _coarse_tail, tiny(num_hidden_layers=2), timeout=60)


def _commands(folder, **options):
    execute("score", output=folder / "scored.jsonl", **options)
    execute("train", output=folder / "run", steps=1, kl_estimator="full", save_interval=0, **options)


def test_train_and_score_agree(tiny, tmp_path):
    rollouts = tmp_path / "rollouts.jsonl"
    rollouts.write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    models = {"model": tiny(num_hidden_layers=2, drift=1e-4), "ref_model": tiny(num_hidden_layers=2)}
    on_ranks(1, _commands, tmp_path, rollouts=rollouts, dtype="bf16", batch_size=len(ROWS), **models)
    rows = read_jsonl(tmp_path / "scored.jsonl")
    values = [kl for row in rows for kl, scored in zip(row["kl"], row["loss_mask"], strict=True) if scored]
    (metrics,) = read_jsonl(tmp_path / "run" / "metrics.jsonl")
    assert metrics["kl/mean"] == pytest.approx(sum(values) / len(values), rel=0.02)
