import copy
import math

import pytest
import torch
import torch.distributed as dist

from examples import flow_2d
from megatron_kl import FixedKLController, FlowSchedule, PIKLController, clipped_policy_loss, flatten_trajectories
from tests.support.ranks import on_ranks, run, torchrun_command

SCHEDULE = flow_2d.SCHEDULE


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_log_probability_and_kl_agree_with_torch_distributions(dtype):
    torch.manual_seed(0)
    x, after, v, ref_v = torch.randn(4, 10, 3, 5).to(dtype)
    v, ref_v = v.requires_grad_(), ref_v.requires_grad_()
    sigma, following = (s.double().view(10, 1, 1) for s in (SCHEDULE.sigmas[:-1], SCHEDULE.sigmas[1:]))
    s, dt = 0.7 * (sigma / (1 - sigma.clamp(max=0.9))).sqrt(), following - sigma

    def gaussian(velocity):
        velocity = velocity.double()  # once, or autograd would round each use's gradient to fp16 and add them there
        # Euler-Maruyama on dx = (v - s^2 / 2 * score) dt + s dw, with the score that the velocity implies.
        score = -(x + (1 - sigma) * velocity) / sigma
        return torch.distributions.Normal(x + (velocity - s * s / 2 * score) * dt, s * (-dt).sqrt())

    policy, reference = (SCHEDULE.transition(velocity, x, SCHEDULE.timesteps) for velocity in (v, ref_v))
    kl = torch.distributions.kl_divergence(gaussian(v), gaussian(ref_v.detach())).mean((1, 2))
    expected = [gaussian(v).log_prob(after.double()).mean((1, 2)), kl, kl * -dt.flatten()]
    for got, wanted in zip(
        [policy.log_prob(after), policy.kl(reference), policy.kl(reference, "step_scaled")], expected, strict=True
    ):
        assert got.dtype == torch.float32
        torch.testing.assert_close(got, wanted.float(), rtol=1e-5, atol=1e-6)
        grads = (torch.autograd.grad(y.sum(), [v, ref_v], retain_graph=True, allow_unused=True) for y in (got, wanted))
        torch.testing.assert_close(*grads)


@pytest.mark.parametrize("shift", [1.0, 3.0])
def test_the_schedule_follows_diffusers(shift):
    scheduler = pytest.importorskip("diffusers").FlowMatchEulerDiscreteScheduler(shift=shift)
    scheduler.set_timesteps(7)
    given = FlowSchedule(scheduler.timesteps, scheduler.sigmas, needs_timestep_scaling=False)
    derived = FlowSchedule(scheduler.timesteps)
    torch.testing.assert_close(derived.sigmas, scheduler.sigmas)
    torch.testing.assert_close(derived.model_input(scheduler.timesteps), scheduler.sigmas[:-1])
    assert torch.equal(given.model_input(scheduler.timesteps), scheduler.timesteps)
    x, v = torch.randn(2, 1, 4)
    for timestep in scheduler.timesteps:
        assert given.index(timestep).item() == scheduler.index_for_timestep(timestep)
        almost_ode = [schedule.transition(v, x, timestep[None], 1e-5).mean for schedule in (given, derived)]
        torch.testing.assert_close(almost_ode, [scheduler.step(v, timestep, x).prev_sample] * 2)


def make_samples(steps):
    torch.manual_seed(1)
    latents, log_probs = flow_2d.sample(flow_2d.Flow(), len(steps))
    shared = {"timesteps": SCHEDULE.timesteps, "prompt": "a ring"}
    return [
        {"latents": x, "log_probs": logp, "advantage": index - 1.5, "sde_step_indices": own, **shared}
        for index, (x, logp, own) in enumerate(zip(latents, log_probs, steps, strict=True))
    ]


def test_pairs_are_views_at_each_samples_own_steps():
    samples = make_samples([[4, 0], [], torch.tensor([9])])
    pairs = flatten_trajectories(samples, SCHEDULE)
    assert [(p.sample_index, p.timestep.item(), p.sample["prompt"]) for p in pairs] == [
        (0, 600, "a ring"), (0, 1000, "a ring"), (2, 100, "a ring"),
    ]  # fmt: skip
    assert (pairs[0].latent.data_ptr(), pairs[0].next_latent.data_ptr()) == tuple(
        x.data_ptr() for x in samples[0]["latents"][4:6]
    )
    assert pairs[2].old_log_prob == samples[2]["log_probs"][9]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"log_probs": None}, "the field log_probs is missing"),
        ({"noise_level": 0}, "noise_level must be"),
        ({"timesteps": SCHEDULE.timesteps / 1000}, "timesteps holds 0.7, which isn't in the schedule"),
        ({"timesteps": SCHEDULE.timesteps[1:]}, "timesteps has shape"),
        ({"sde_step_indices": [10]}, "sde_step_indices must be"),
        ({"log_probs": torch.full([10], math.nan)}, "log_probs isn't finite"),
        ({"sde_step_indices": 3}, "sde_step_indices must be a list"),
        ({"advantage": [1.0, 2.0]}, "advantage must be one number"),
        ({"log_probs": [None] * 10}, "log_probs must be a list"),
    ],
)
def test_a_bad_sample_is_named_with_its_field(change, message):
    good, bad = make_samples([[3], [3]])
    with pytest.raises(ValueError, match=f"sample 1: {message}"):
        flatten_trajectories([good, {**bad, **change}], SCHEDULE)


def test_a_noise_level_of_zero_is_refused():
    with pytest.raises(ValueError, match="sample 1: noise_level"):
        SCHEDULE.transition(torch.ones(2, 1), torch.ones(2, 1), SCHEDULE.timesteps[:2], torch.tensor([0.7, 0]))


def test_what_would_give_a_plausible_wrong_number_is_refused():
    first, second = (SCHEDULE.transition(*torch.ones(2, 2, 1), SCHEDULE.timesteps[:2], eta) for eta in (0.5, 0.7))
    with pytest.raises(ValueError, match="differ in std"):
        first.kl(second)
    with pytest.raises(ValueError, match=r"advantages has shape \(2, 1\)"):
        clipped_policy_loss(torch.ones(2), torch.ones(2), torch.ones(2, 1))


def _gradients(count, micro_batch_size):
    pairs = flatten_trajectories(make_samples([range(7), range(3, 10), range(2), range(10)]), SCHEDULE)[:count]
    torch.manual_seed(1)
    model, grads = flow_2d.Flow(), []
    tuner = flow_2d.Tuner(
        model, FixedKLController(50.0, group=dist.group.WORLD), lag=1, micro_batch_size=micro_batch_size
    )
    tuner.optimizer.register_step_pre_hook(lambda *_: grads.append([p.grad.clone() for p in model.parameters()]))
    return [tuner.step(pairs) for _ in range(2)], grads, len(pairs)


@pytest.mark.parametrize("count", [26, 3])
def test_four_ranks_train_on_every_pair_as_one_rank_does(count):
    (one,) = on_ranks(1, _gradients, count, 26)
    assert (len(one[1]), one[2], one[0][1] > 0) == (4, count, True)
    for many in on_ranks(4, _gradients, count, 2):
        torch.testing.assert_close(many, one, rtol=1e-3, atol=2e-6)


def _overflow_on_one_rank():
    def make():
        torch.manual_seed(1)
        return flow_2d.Tuner(flow_2d.Flow(fp16=True), PIKLController(1.0, 0.1, group=dist.group.WORLD), lag=1)

    pairs, tuner = flatten_trajectories(make_samples([range(10)] * 2), SCHEDULE), make()
    tuner.scaler = torch.amp.GradScaler("cpu", 1024)
    tuner.step(pairs)
    before, step = copy.deepcopy(tuner.state_dict()), flow_2d.mkl.scaled_step

    def overflowing(*args, **options):  # after the reduction, as with gradients that are sharded over the ranks
        tuner.model[0].weight.grad[0, 0] = math.inf if dist.get_rank() == 1 else 0
        return step(*args, **options)

    flow_2d.mkl.scaled_step = overflowing
    assert tuner.step(pairs) > 0
    resumed = make()
    resumed.load_state_dict(tuner.state_dict())
    torch.testing.assert_close(resumed.model.state_dict(), before["model"], rtol=0, atol=0)
    return resumed.scaler.get_scale(), resumed.controller.value, resumed.reference.step


def test_all_ranks_skip_an_overflow_and_the_scale_is_saved():
    assert on_ranks(2, _overflow_on_one_rank) == [(256, 1.0, 2)] * 2


@pytest.mark.slow
def test_the_example_runs_under_torchrun(tmp_path):
    command = torchrun_command(2, "examples/flow_2d.py", "--output", tmp_path, "--pretrain-steps", 200, "--steps", 25)
    before, with_kl, without = (
        float(line.split()[-1]) for line in run(command).stdout.splitlines() if ": reward" in line
    )
    assert before + 0.1 < with_kl < without
    assert (tmp_path / "samples.png").stat().st_size > 10_000
