"""Test verl's top-k distillation in its real workers."""

import functools
import math

import pytest
import torch
import torch.distributed as dist

from megatron_kl import _support
from megatron_kl._support import patched
from megatron_kl.hosts.verl.distillation import top_k_outputs
from tests.hosts.support import no_warning_of_ours
from tests.hosts.verl.test_engine import needs_verl
from tests.mcore.head.test_head import ops_used
from tests.support.ranks import on_ranks

ACTOR = "actor_rollout_ref.actor"
TOP_K = {"loss_mode": "forward_kl_topk", "topk": 8, "use_policy_gradient": False}
UNCLAMPED = {"loss_max_clamp": None, "log_prob_min_clamp": None}
CLAMPED = {"loss_max_clamp": 0.1, "log_prob_min_clamp": -3.6, "distillation_loss_coef": 3.0}
# Whether the batch is packed, and the loss's options.
STEPS = [
    (True, {**UNCLAMPED, "use_task_rewards": False}),
    (False, CLAMPED),
    (True, {**CLAMPED, "use_policy_gradient": True}),
    (False, {**UNCLAMPED, "use_task_rewards": False, "topk": 70}),  # more than a shard has at TP=2
]
METRICS = "loss loss_min loss_max student_mass student_mass_min teacher_mass_max overlap_ratio overlap_token_advantage"


def run_steps(job, teacher):
    """Return each step's metrics and gradients."""
    was_packed = []

    def without_a_padding_mask(_, args, kwargs):
        """Our attention takes none, and padding on the right needs none."""
        was_packed.append("packed_seq_params" in kwargs)
        return args, kwargs | {"attention_mask": None}

    for engine in job.engines:
        engine.module[0].register_forward_pre_hook(without_a_padding_mask, with_kwargs=True)
    results = []
    for number, (packed, options) in enumerate(STEPS):
        for engine in job.engines:
            object.__setattr__(engine.engine_config, "use_remove_padding", packed)  # the field is frozen
        was_packed.clear()
        job.distil(teacher, **TOP_K | options)
        results.append((job.step(number), job.gradients()))
        assert set(was_packed) == {packed}
    return results


def _checks(folder, teacher):
    from tests.hosts.verl.workers import Job

    stock = run_steps(Job(folder, None, f"{ACTOR}.kl_loss_type=k2"), teacher)
    job = Job(folder, "1", f"{ACTOR}.kl_loss_type=k2")
    with ops_used() as used, no_warning_of_ours():
        ours = run_steps(job, teacher)
    assert set(used) == {"score_hidden"}
    for (metrics, gradients), (stock_metrics, stock_gradients) in zip(ours, stock, strict=True):
        assert dist.get_rank() > 0 or {f"distillation/{name}" for name in METRICS.split()} < stock_metrics.keys()
        torch.testing.assert_close({name: metrics[name] for name in stock_metrics}, stock_metrics, rtol=2e-4, atol=2e-5)
        torch.testing.assert_close(gradients, stock_gradients, rtol=2e-4, atol=1e-6)
    if dist.get_rank() == 0:
        (plain, _), (clamped, _), *_ = stock
        assert 0.2 < plain["distillation/overlap_ratio"].mean() < 0.9
        assert clamped["distillation/loss_min"].min() < 0.1 < clamped["distillation/loss_max"].max()
    if dist.get_world_size() == 1:
        check_other_losses(job, teacher)
    check_an_id_outside_the_vocabulary(job, teacher)


def check_other_losses(job, teacher):
    from verl.trainer.distillation.megatron import losses

    loss = job.distil(teacher, **TOP_K)
    widths = set()

    def reading_logits(function, student_logits=None, **arguments):
        if student_logits is not None:
            widths.add(student_logits.shape[-1])
        return function(student_logits=student_logits, **arguments)

    def check():
        _support._warned.clear()
        widths.clear()
        with pytest.warns(UserWarning, match="a top-k loss other than verl's forward_kl_topk, so verl's own head"):
            job.step(0)
        assert widths == {job.worker.actor.engine.module[0].module.vocab_size}

    with patched(losses, compute_forward_kl_topk=functools.partial(reading_logits, losses.compute_forward_kl_topk)):
        check()
    job.worker.set_loss_fn(functools.partial(reading_logits, loss.func, **loss.keywords))
    check()


def check_an_id_outside_the_vocabulary(job, teacher):
    job.distil(teacher, **TOP_K)
    in_vocabulary = job.teacher

    def of_a_larger_vocabulary(tokens):
        columns = in_vocabulary(tokens)
        columns["teacher_ids"].values()[:, -1] = 5000
        return columns

    job.teacher = of_a_larger_vocabulary
    with pytest.raises(ValueError, match="vocab"):
        job.step(0)


@needs_verl
@pytest.mark.parametrize("tp", [1, 2])
def test_the_loss_its_clamps_its_metrics_and_the_gradients_are_stock_verls_packed_and_padded(tiny, tp):
    on_ranks(tp, _checks, tiny(num_hidden_layers=2), tiny(num_hidden_layers=2, drift=0.05))


def test_the_worked_example_with_padding_and_a_floor():
    logits = torch.tensor([0.1, 0.2, 0.3, 0.4]).log().requires_grad_()
    teacher = {
        "student_ids": torch.tensor([3, 2, 1]),
        "teacher_ids": torch.tensor([0, 2, -1]),
        "teacher_logprobs": torch.tensor([0.5, 0.25, 0.0]).log(),
    }
    picked = torch.cat([logits.log_softmax(0)[[0, 2]], torch.zeros(1)])
    outputs = top_k_outputs(picked, floor=None, **teacher)
    wanted = {"distillation_losses": 0.759139, "student_mass": 0.4, "teacher_mass": 0.75, "overlap_count": 1}
    wanted["overlap_token_advantage"] = 0.25 * math.log(0.3 / 0.25)
    assert {name: value.item() for name, value in outputs.items()} == pytest.approx(wanted, abs=1e-6)
    (gradient,) = torch.autograd.grad(outputs["distillation_losses"], logits, retain_graph=True)
    assert gradient.tolist() == pytest.approx([-0.425, 0.15, -0.025, 0.3], abs=1e-6)

    floored = top_k_outputs(picked, floor=-2.0, **teacher)["distillation_losses"]
    assert floored.item() == pytest.approx(0.607846, abs=1e-6)
    assert torch.autograd.grad(floored, logits)[0].tolist() == pytest.approx([0.025, 0.05, -0.175, 0.1], abs=1e-6)
