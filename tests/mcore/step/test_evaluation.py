"""`forward_only=True` and `evaluate`: what training would see, with nothing moved."""

import pytest
import torch

from megatron_kl import KLRegularizer
from tests.support.loops import Loop, lm_loss, zero_loss
from tests.support.models import VOCAB, distributions, load, logprobs, make_rollouts, with_keep_sets, with_top_k
from tests.support.ranks import on_ranks

ROWS = make_rollouts(4)
SHOWN = ("logprobs", "entropy", "kl", "ref_logprobs", "old_logprobs", "importance_weights", "mask", "weights")


def _seen(loop, kl, *, forward_only, **arguments):
    def loss_func(mask, output):
        micro = kl.current
        report = {name: getattr(micro, name) for name in SHOWN}
        report.update(output=output, advantages=micro.penalize_advantages(torch.ones_like(output)))
        loss, num_tokens = micro.aggregate(output)
        return loss, num_tokens, {**report, "loss": loss.clone()}

    return kl.forward_backward(forward_only=forward_only, **loop.arguments(loss_func, **arguments))


def _ignoring_labels(batch):
    return {"labels": torch.where(batch["labels"] % 3 == 0, -100, batch["labels"])}


def _as_in_training(loop, other):
    sampled = {"recompute_old_logprobs": True, "importance_sampling": "token-truncate"}
    for settings, fields, change in [
        ({"ref_checkpoint": other, **sampled}, ["sampler_logprobs"], _ignoring_labels),
        ({"ref_checkpoint": other, "kl_placement": "advantage"}, ["keep_ids"], None),
        ({"ref_precomputed": True, "kl_estimator": "k3+"}, ["ref_logprobs"], None),
        ({"ref_precomputed": True, "kl_estimator": "forward"}, ["ref_top_ids", "ref_top_logprobs"], None),
    ]:
        kl = KLRegularizer(loop.model, vocab_size=VOCAB, temperature=0.5, entropy=True, **settings)
        arguments = {"fields": ["loss_mask", *fields], "change": change}
        evaluated = _seen(loop, kl, forward_only=True, **arguments)
        assert not any(grad.any() for grad in loop.grads())
        torch.testing.assert_close(evaluated, _seen(loop, kl, forward_only=False, **arguments))
        assert len(evaluated) == 2 * (loop.chunks.last is not None)

    # Validation data without the stored reference, while a batch is open.
    reports = kl.forward_backward(forward_only=True, **loop.arguments(lm_loss))
    if reports:
        policy = load(loop.folder)
        expected = -sum((logprobs(policy, row, 0.5) * torch.tensor(row["loss_mask"])).sum().item() for row in ROWS)
        assert sum(report["loss"] for report in reports) == pytest.approx(expected, rel=1e-5)


def _without_labels(loop):
    def results(schedule):
        arguments = loop.arguments(lambda _, logits, non_loss_data: logits[:, -1], change=lambda _: {"labels": None})
        return schedule(forward_only=True, collect_non_loss_data=True, **arguments)

    with pytest.warns(UserWarning, match="Megatron's own.*must pass labels="):
        ours = results(KLRegularizer(loop.model).forward_backward)
    torch.testing.assert_close(ours, results(loop.stock))


@torch.no_grad()
def _exact_kl(policy, reference):
    pairs = [(distributions(policy, row), distributions(reference, row), row["loss_mask"]) for row in ROWS]
    return torch.cat([(p.exp() * (p - q)).sum(-1)[torch.tensor(mask).bool()] for p, q, mask in pairs]).mean().item()


def _nothing_moves(loop, steps):
    """A run that evaluates at every turn is, bit for bit, the run that doesn't."""
    models = [load(folder) for folder in steps]
    for schedule in ({"kl_penalty_step_lag": 1}, {"kl_ref_ema_decay": 0.5}, {"kl_ref_reset_interval": 2}):
        runs = []
        for evaluates in (False, True):
            torch.manual_seed(0)
            kl = KLRegularizer(loop.model, vocab_size=VOCAB, kl_estimator="full", kl_target=0.01, **schedule)
            loop.load(steps[0])
            history = []
            for step in range(3):
                before = kl.evaluate(**loop.arguments()) if evaluates else None
                kl.forward_backward(**loop.arguments())
                loop.load(steps[step + 1])  # as an optimizer would
                after = kl.evaluate(**loop.arguments(lambda *_: 1 / 0)) if evaluates else None
                if evaluates and step == 1:
                    kl.forward_backward(forward_only=True, **loop.arguments(zero_loss))
                history.append((kl.step(), kl.controller.value, torch.rand(1).item()))
                if evaluates:
                    assert before["kl/mean"] == pytest.approx(history[-1][0]["kl/mean"], rel=1e-5)
                    assert before["kl/tokens"] == sum(sum(row["loss_mask"]) for row in ROWS)
                if evaluates and after["kl/ref_step"] is not None:
                    expected = _exact_kl(models[step + 1], models[after["kl/ref_step"]])
                    assert after["kl/mean"] == pytest.approx(expected, rel=1e-3)
            runs.append(history)
        assert runs[0] == runs[1]
    with pytest.raises(ValueError, match="no reference was kept"):
        KLRegularizer(loop.model, kl_coef=0).evaluate(**loop.arguments())


def _evaluations(steps):
    other = load(steps[1])
    given = [{**row, "ref_logprobs": logprobs(other, row).tolist()} for row in ROWS]
    rows = with_top_k(with_keep_sets([{**row, "sampler_logprobs": row["ref_logprobs"]} for row in given]), other, 4)
    loop = Loop(steps[0], rows, {"pp": 2})
    _as_in_training(loop, steps[1])
    _without_labels(loop)
    _nothing_moves(loop, steps)


def test_evaluation_sees_what_training_would_and_moves_nothing(tiny):
    on_ranks(2, _evaluations, [tiny(drift=0.02 * step, num_hidden_layers=2) for step in range(4)])
