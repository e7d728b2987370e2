"""verl's real workers on the strict device, with our head and a lagged reference, against float64."""

import copy

import pytest
import torch

from tests.hosts import by_sample
from tests.hosts.verl.test_engine import needs_verl
from tests.support.models import distributions, load, logprobs, make_rollouts
from tests.support.strict_device import counting, on_strict_ranks

pytestmark = needs_verl
STEPS = 3
TEMPERATURE = 0.7
ACTOR = "actor_rollout_ref.actor"


def _steps(folder):
    from tests.hosts.verl.workers import Job

    overrides = ["actor_rollout_ref.model.use_fused_kernels=True", f"{ACTOR}.optim.weight_decay=0"]
    job = Job(folder, "kl_estimator=k2,kl_penalty_step_lag=1", *overrides)
    with counting() as counts:
        steps = job.steps(STEPS)
    assert counts.of("launch", inside="triton_backend")
    return [{name: values.tolist() for name, values in step.items()} for step in steps]


def _token_losses(policy, row, *, old, ref):
    """PPO, the KL and the entropy bonus, as `Job` sets them."""
    everything = distributions(policy, row, TEMPERATURE)
    now = logprobs(policy, row, TEMPERATURE)
    ratio = (now - old).exp()
    gain = row["reward"] - 0.5
    ppo = torch.maximum(-gain * ratio, -gain * ratio.clamp(0.8, 1.2))
    entropy = -(everything.exp() * everything).sum(-1)
    return (ppo + 0.5 * ratio.detach() * (now - ref).square() / 2 - 0.01 * entropy)[
        torch.tensor(row["loss_mask"]).bool()
    ]


def float64_steps(folder):
    policy = load(folder)
    reference = copy.deepcopy(policy)
    adam = torch.optim.Adam(policy.parameters(), lr=3e-3, eps=1e-3)
    for number in range(STEPS):
        rows = make_rollouts(4, seed=number)
        with torch.no_grad():
            old, ref = ([logprobs(model, row, TEMPERATURE) for row in rows] for model in (policy, reference))
        reference = copy.deepcopy(policy)
        norms = []
        for part in ((0, 1), (2, 3)):
            adam.zero_grad()
            torch.cat([_token_losses(policy, rows[i], old=old[i], ref=ref[i]) for i in part]).mean().backward()
            norms.append(torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0).item())
            adam.step()
        scored = torch.tensor([live for row in rows for live in row["loss_mask"]]).bool()
        yield scored, {"old_log_probs": torch.cat(old), "ref_log_prob": torch.cat(ref)}, norms


@pytest.mark.slow
def test_the_workers_follow_float64(tiny):
    folder = tiny(num_hidden_layers=2, vocab_size=128)  # our builder would pad another, and verl counts padding in
    (steps,) = on_strict_ranks(1, _steps, folder)
    for got, (scored, expected, norms) in zip(steps, float64_steps(folder), strict=True):
        for name, wanted in expected.items():
            torch.testing.assert_close(torch.tensor(got[name]).double()[scored], wanted[scored], rtol=0, atol=1e-4)
        assert got["grad_norm"] == pytest.approx(norms, rel=2e-4)


def _traffic(folder):
    from tests.hosts.verl.test_workers import OFFLOAD
    from tests.hosts.verl.workers import Job

    moved = []
    for settings in (None, "kl_penalty_step_lag=1"):
        job = Job(folder, settings, *OFFLOAD)
        size = sum(parameter.nbytes for parameter in job.worker.actor.engine.module[0].parameters())
        job.step(0, global_batch_size=4, mini_batch_size=4)
        with counting() as counts:
            job.step(1, epochs=0)
        copies = [counts.of(kind, inside="compute_ref_log_prob").size for kind in ("upload", "download")]
        moved.append(round(sum(copies) / size))
    assert job.worker.ref.engine.module == []
    return moved


def test_a_rolling_reference_moves_no_model_that_never_runs(tiny):
    """verl's own reference goes up and down. So does the actor for ours, whose swap then takes three more sizes."""
    assert on_strict_ranks(1, _traffic, tiny(num_hidden_layers=2, vocab_size=128)) == [[2, 5]]


def _syncs_in_passes(folder):
    from tests.hosts.verl.workers import Job

    found = []
    for settings in (None, "kl_estimator=k3+,kl_target=0.01"):
        job = Job(folder, settings)
        with counting() as counts:
            job.step(0, sampler=folder, global_batch_size=4, mini_batch_size=4)
        found.append(counts.of("sync", inside="schedules:forward_backward"))
    stock, ours = map(len, found)
    assert 0 < ours <= stock, (ours, stock)


def _syncs_with_hidden_states(models, domains):
    from tests.hosts.verl.sample_job import SampleJob
    from tests.hosts.verl.test_workers import OFFLOAD

    found = []
    for settings in ("kl_estimator=k3+", f"kl_estimator=full,kl_domains={domains}"):
        job = SampleJob(models, settings, *OFFLOAD, f"{ACTOR}.megatron.use_distributed_optimizer=True", step_size=8)
        rows = by_sample.rollouts()
        columns = job.score(rows)
        with counting() as counts:
            metrics = job.update(rows, columns)
        found.append(len(counts.of("sync", inside="schedules:forward_backward")))
    assert 0 < found[1] <= found[0], found
    return {name: values[0] for name, values in metrics.items() if name.startswith("kl/")}


@pytest.mark.slow
def test_offloaded_teachers_hidden_states_follow_float64_and_add_no_sync_to_the_update(tiny, tmp_path):
    models = by_sample.Models.of(tiny)
    path, domains = by_sample.write_domains(tmp_path, models)
    (metrics,) = on_strict_ranks(1, _syncs_with_hidden_states, models, path)
    rows = [row for row in by_sample.rollouts() if domains[row["source"]]]
    by_sample.check_metrics(metrics, "full", load(models.policy), rows, domains)


def test_the_adapter_adds_no_sync_to_verls_passes(tiny):
    on_strict_ranks(1, _syncs_in_passes, tiny(num_hidden_layers=2, vocab_size=128))
