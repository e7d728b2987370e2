"""The learning rate's schedule, the entropy bonus and the batch's metrics, against float64 on transformers."""

import math
import statistics

import pytest
import torch

from megatron_kl.app import cli
from megatron_kl.app.train.rollout_metrics import MetricWarnings
from tests.support.commands import arguments, assert_same_metrics, train
from tests.support.models import load, make_rollouts, write_jsonl
from tests.support.oracle import Oracle
from tests.support.ranks import on_ranks

# Two steps of warm-up to 1e-3, and half a cosine that reaches 2e-4 at step 5.
SCHEDULE = {"lr": 1e-3, "lr_warmup_iters": 2, "lr_decay_style": "cosine", "lr_decay_iters": 5, "min_lr": 2e-4}
RATES = [0, 5e-4, 1e-3, 8e-4, 4e-4]


class ScheduledOracle(Oracle):
    """Also takes the entropy off the loss, and finds the clipped tokens by their want of a gradient."""

    def _step(self, step):
        self.adam.param_groups[0]["lr"] = RATES[step]
        self.seen = {"clipped": [], "entropy": []}
        metrics = {**super()._step(step), "lr": RATES[step]}
        return metrics | {name: torch.cat(values).double().mean().item() for name, values in self.seen.items()}

    def _token_losses(self, row, ref, start, gain, share):
        everything, chosen = self._score(self.policy, row)
        sampler = torch.tensor(row["logprobs"])[torch.tensor(row["loss_mask"]).bool()]
        ratio = (chosen - sampler).exp().detach().requires_grad_()
        torch.minimum(gain * ratio, gain * ratio.clamp(0.8, 1.2)).sum().backward()
        self.seen["clipped"].append((ratio.grad == 0) & (gain != 0))
        entropy = -(everything.exp() * everything).sum(-1)
        self.seen["entropy"].append(entropy.detach())
        return super()._token_losses(row, ref, start, gain, share) - self.option("entropy_coef") * entropy


def test_a_schedule_and_an_entropy_bonus_match_float64_across_a_resume(tiny, tmp_path):
    model = tiny()
    rows = make_rollouts(sampler=load(model))
    for index, row in enumerate(rows):
        row.update(reward=row["reward"] if index < 4 else 0.5, truncated=index < 3)
    options = {**SCHEDULE, "steps": 5, "batch_size": 8, "adam_eps": 1e-5, "kl_coef": 0.1, "entropy_coef": 0.7}
    files = {"model": model, "rollouts": write_jsonl(tmp_path / "in.jsonl", rows), "micro_batch_size": 3}
    train(1, tmp_path / "run", **files, **{**options, "steps": 3}, save_interval=3)
    got = train(2, tmp_path / "run", **files, **options, tp=2, resume=True)

    oracle = ScheduledOracle(model, rows, **options)
    assert_same_metrics(got, oracle.run(), keys=("loss", "grad_norm", "kl/mean", "lr", "clipped", "entropy"))
    assert 0.05 < got[0]["clipped"] < 0.5
    trained = dict(load(tmp_path / "run" / "hf").named_parameters())
    errors = torch.cat([(trained[name] - value).abs().flatten() for name, value in oracle.policy.named_parameters()])
    assert errors.quantile(0.999) < 2e-5
    assert (got[0]["truncated"], got[0]["no_signal"]) == (3 / 8, 1 / 2)
    assert got[0]["reward_std"] == pytest.approx(statistics.pstdev(row["reward"] for row in rows))


def _parsed(**flags):
    return cli.parse(arguments("train", model="m", rollouts="r", output="o", lr=1, steps=5, **flags))[1]


def _rates(cases):
    from megatron_kl.app.train.learning_rate import learning_rate

    return [[learning_rate(_parsed(**flags).resolved(distils=False), step) for step in range(5)] for flags in cases]


def test_each_style_of_decay():
    cases = [
        ({}, [1, 1, 1, 1, 1]),
        ({"lr_warmup_iters": 2}, [0, 0.5, 1, 1, 1]),
        ({"lr_warmup_iters": 10}, [0, 0.1, 0.2, 0.3, 0.4]),
        ({"lr_decay_style": "linear"}, [1, 0.8, 0.6, 0.4, 0.2]),
        ({"lr_decay_style": "linear", "lr_decay_iters": 2, "min_lr": 0.5}, [1, 0.75, 0.5, 0.5, 0.5]),
        (
            {"lr_decay_style": "inverse-square-root", "lr_warmup_iters": 1},
            [0, *(1 / math.sqrt(n) for n in range(1, 5))],
        ),
    ]
    (got,) = on_ranks(1, _rates, [flags for flags, _ in cases])
    assert got == [pytest.approx(expected) for _, expected in cases]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"min_lr": 0.1}, "need an --lr-decay-style"),
        ({"lr_decay_style": "cosine", "min_lr": 2}, "is above --lr"),
        ({"lr_decay_style": "cosine", "lr_warmup_iters": 5}, "leaves no room"),
        ({"lr_warmup_iters": -1}, "--lr-warmup-iters must be"),
        ({"entropy_coef": "nan"}, "entropy-coef"),
        ({"eval_interval": 2}, "needs --eval-prompts"),
        ({"save_rollouts": True}, "would do nothing with --rollouts"),
        ({"stop": [""], "eval_prompts": "builtin"}, "--stop is empty"),
    ],
)
def test_settings_that_cannot_act_are_refused(flags, message):
    with pytest.raises(ValueError, match=message):
        _parsed(**flags).check()


def test_each_warning_comes_once_and_at_its_step(recwarn):
    watch = MetricWarnings()
    for step, (truncated, no_signal) in enumerate([(None, None), (0.8, 0.9), (39 / 40, 0), (1, 1), (1, 1)]):
        watch.check({"step": step, "truncated": truncated, "no_signal": no_signal})
    (first, second) = (str(warning.message) for warning in recwarn)
    assert first.startswith("step 2: 98% of the responses were cut off")
    assert second.startswith("step 3: no group has any signal")
