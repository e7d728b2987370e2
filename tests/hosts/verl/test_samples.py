"""Hold dense divergences, kl_fraction and domains to float64, in verl's real workers."""

import copy
import functools
import types

import pytest
import torch
import torch.distributed as dist

from tests.hosts import by_sample
from tests.hosts.verl.test_engine import needs_verl
from tests.support.models import load
from tests.support.ranks import on_ranks

pytestmark = needs_verl
ACTOR = "actor_rollout_ref.actor"
JSD = f"kl_estimator=jsd,kl_jsd_beta={by_sample.JSD_BETA}"


@pytest.fixture
def models(tiny):
    return by_sample.Models.of(tiny)


@pytest.fixture
def domains(tmp_path, models):
    return by_sample.write_domains(tmp_path, models)


def _dense(models, layout):
    from tests.hosts.verl.sample_job import SampleJob, dynamic_batching

    batching = dynamic_batching(actor=40 // layout.get("cp", 1), reference=60 // layout.get("cp", 1))
    for name, settings in {"full": "kl_estimator=full", "forward": "kl_estimator=forward", "jsd": JSD}.items():
        job = SampleJob(models, settings, *batching, layout=layout, padded=name == "forward")
        job.check(by_sample.rollouts(), name, by_sample.one_domain(models.reference), epochs=1 + (name == "jsd"))


@pytest.mark.slow
def test_dense_divergences_at_tp_2_and_cp_2_with_dynamic_batching(models):
    on_ranks(4, _dense, models, {"tp": 2, "cp": 2})


def _everything(models, domains, layout, overrides, estimators):
    from tests.hosts.verl.sample_job import SampleJob, dynamic_batching

    path, by_source = domains
    if overrides is None:
        overrides = dynamic_batching(actor=40 // layout.get("cp", 1), reference=60 // layout.get("cp", 1))
    for estimator in estimators:
        settings = f"kl_domains={path},kl_fraction=0.6" + f",kl_estimator={estimator}" * (estimator != "k3")
        job = SampleJob(models, settings, *overrides, layout=layout, padded=estimator == "k3", step_size=8)
        job.check(by_sample.rollouts(16), estimator, by_source, fraction=0.6)


def test_domains_and_a_share_with_a_dense_divergence_and_with_verls_own(models, domains):
    on_ranks(1, _everything, models, domains, {}, None, ["full", "k3"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "layout", "overrides", "estimators"),
    [
        pytest.param(4, {"tp": 2, "cp": 2}, None, ["full", "k3+"], id="tp2-cp2"),
        pytest.param(4, {"pp": 2}, None, ["full"], id="pp2-dp2"),
        pytest.param(2, {"pp": 2, "vpp": 2}, [], ["forward"], id="pp2-vpp2-fixed-sizes"),
        pytest.param(2, {"cp": 2}, ["actor_rollout_ref.model.use_remove_padding=False"], ["full"], id="cp2-bshd"),
    ],
)
def test_domains_and_a_share_in_other_layouts(tiny, tmp_path, ranks, layout, overrides, estimators):
    models = by_sample.Models.of(tiny, num_hidden_layers=2 * layout.get("vpp", 1))
    on_ranks(ranks, _everything, models, by_sample.write_domains(tmp_path, models), layout, overrides, estimators)


def _experts(models, domains):
    from tests.hosts.verl.sample_job import SampleJob

    path, by_source = domains
    sources = ["gsm8k", "aime", "aime", "chat", "poems", "poems", "poems", "poems"]
    rows = [{**row, "source": source} for row, source in zip(by_sample.rollouts(), sources, strict=True)]
    job = SampleJob(models, f"kl_estimator=full,kl_domains={path}", layout={"ep": 2})
    job.check(rows, "full", by_source)


@pytest.mark.slow
def test_a_rank_without_samples_for_a_teacher_still_serves_its_experts(tiny, tmp_path):
    models = by_sample.Models.of(tiny, kind="qwen3_moe")
    on_ranks(2, _experts, models, by_sample.write_domains(tmp_path, models))


def _work(models, domains):
    from megatron_kl.hosts import verl as adapter
    from tests.hosts.verl.sample_job import SampleJob, dynamic_batching

    def tokens_in(rows):
        return sum(len(row["prompt_ids"] + row["response_ids"]) for row in rows)

    path, by_source = domains
    job = SampleJob(
        models, f"kl_estimator=full,kl_fraction=0.5,kl_domains={path}", *dynamic_batching(actor=40, reference=60)
    )
    seen = {"reference": 0, "teachers": 0, "rows": 0}

    def count(name, tokens):
        batch = adapter.ADAPTER.hooks._batch
        if batch.phase.name == "REFERENCE":
            seen[name] += tokens.numel()
        elif batch.phase.name == "TRAINING":
            seen["rows"] = sum(kept.hidden.numel() for kept in batch.plan.hidden._kept.values()) // 32

    for name, engine in {"reference": job.worker.ref.engine, "teachers": job.actor}.items():
        model = getattr(engine.module[0], "module", engine.module[0])
        model.decoder.register_forward_hook(lambda _, __, hidden, name=name: count(name, hidden[..., 0]))
    draws = []
    for _ in range(3):
        seen.update(reference=0, teachers=0)
        scored = job.check(by_sample.rollouts(), "full", by_source, fraction=0.5)
        chat = [row for row in scored if row["source"] == "chat"]
        in_loss = sum(sum(row["loss_mask"]) for row in scored)
        assert seen == {"reference": tokens_in(chat), "teachers": tokens_in(scored) - tokens_in(chat), "rows": in_loss}
        assert adapter.ADAPTER.hooks._batch.plan is None
        draws.append(scored)
    assert draws[0] != draws[1] or draws[0] != draws[2]


def test_each_reference_reads_only_its_own_share_which_is_drawn_afresh(models, domains):
    on_ranks(1, _work, models, domains)


def _resume(models, folder, *, resumes):
    from megatron_kl.hosts import verl as adapter
    from megatron_kl.hosts.common import saving
    from tests.hosts.verl.sample_job import SampleJob

    path, by_source = by_sample.write_domains(folder / str(dist.get_rank()), models, kl_target=1e-6, kl_horizon=10)
    settings = f"kl_estimator=full,kl_fraction=0.5,kl_penalty_step_lag=1,kl_domains={path}"
    job = SampleJob(models, settings, layout={"tp": dist.get_world_size()})
    if resumes:
        adapter.ADAPTER.hooks.load_engine(lambda: None, job.actor, local_path=str(folder))
        torch.manual_seed(1)  # the draws go on from the saved seed
    policies = [models.policy, models.reference, models.policy, models.reference]
    draws = []
    for step in range(2 if resumes else 0, 4):
        job.set_weights(policies[step])
        # Ziegler's rule counts all three sequences of the domain, drawn or not.
        math = by_source["gsm8k"]._replace(coef=2 * (1 + 0.2 * 3 / 10) ** step)
        chat = by_source["chat"]._replace(teacher=policies[step - 1] if step else models.policy)
        rows = [
            row | {"source": "poems"} if row["source"] == "chat" and not step else row for row in by_sample.rollouts()
        ]
        draws.append(job.check(rows, "full", by_source | {"gsm8k": math, "aime": math, "chat": chat}, fraction=0.5))
        if step == 1:
            saving.save_beside(adapter.ADAPTER.hooks.state, folder)
    if resumes:
        by_sample.write_domains(folder / str(dist.get_rank()), models, kl_target=0.5, kl_horizon=10)
        job = SampleJob(models, settings, layout={"tp": dist.get_world_size()})
        adapter.ADAPTER.hooks.load_engine(lambda: None, job.actor, local_path=str(folder))
        with pytest.warns(UserWarning, match="changed KL settings: domain math was .*1e-06.*, is .*0.5"):
            job.score(rows)
        by_sample.write_domains(folder / str(dist.get_rank()), models._replace(code=models.math))
        job = SampleJob(models, settings, layout={"tp": dist.get_world_size()})
        adapter.ADAPTER.hooks.load_engine(lambda: None, job.actor, local_path=str(folder))
        with pytest.raises(ValueError, match="was saved with the domains and teachers"):
            job.score(rows)
    return draws


@pytest.mark.slow
def test_a_target_a_rolling_reference_and_the_draws_resume_in_another_layout(models, tmp_path):
    for rank in "01":
        (tmp_path / rank).mkdir()
    (whole,) = on_ranks(1, _resume, models, tmp_path, resumes=False)
    assert on_ranks(2, _resume, models, tmp_path, resumes=True) == [whole[2:]] * 2


def _own_checkpoint(models, folder):
    from tests.hosts.verl.sample_job import SampleJob

    def start():
        learning = [f"{ACTOR}.optim.lr=3e-3", f"{ACTOR}.megatron.use_distributed_optimizer=True"]
        return SampleJob(models, f"kl_estimator=full,kl_fraction=0.5,kl_domains={path}", *learning)

    def step(job, number):
        rows = by_sample.rollouts(seed=number)
        metrics = job.update(rows, job.score(rows))
        return {name: values for name, values in metrics.items() if name.startswith(("kl", "grad_norm"))}

    path, _ = by_sample.write_domains(folder, models, kl_target=0.01)
    job = start()
    step(job, 0)
    job.worker.save_checkpoint(str(folder / "global_step_1" / "actor"), global_step=1)
    whole = [step(job, number) for number in (1, 2)]
    job = start()
    job.load(folder / "global_step_1" / "actor")
    assert [step(job, number) for number in (1, 2)] == whole


@pytest.mark.slow
def test_a_job_that_learns_resumes_exactly_from_verls_own_checkpoint(models, tmp_path):
    on_ranks(1, _own_checkpoint, models, tmp_path)


def _beside_other_features(models, domains):
    from tests.hosts.verl.sample_job import SampleJob
    from tests.hosts.verl.workers import Job
    from tests.support import model_kinds as kinds

    rows = by_sample.rollouts()
    policy = load(models.policy)
    wanted = torch.cat([by_sample.divergence("full", policy, models.reference, row) for row in rows]).mean().item()
    singly = [
        f"{ACTOR}.ppo_micro_batch_size_per_gpu=1",
        "actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=1",
    ]
    job = SampleJob(models, "kl_estimator=full,kl_fraction=0.5", *singly, precision="bf16")
    metrics = job.update(rows, job.score(rows))
    # With a teacher or without, a token's logprob is the old pass's. Rounded logits would be 1e-3 away.
    assert metrics["actor/ppo_kl"] == pytest.approx([0, 0], abs=2e-6)
    job = SampleJob(models, "kl_estimator=full", precision="bf16")
    assert job.update(rows, job.score(rows))["kl/mean"] == [pytest.approx(wanted, rel=0.05)]

    # With LoRA, the reference is the policy without its adapters.
    job = SampleJob(models, "kl_estimator=full", edit=kinds.with_lora, lora=True)
    head = job.actor.module[0].module.output_layer
    head.linear_out.weight.data.normal_(std=0.3)
    policy.lm_head.weight.data += 2 * head.linear_out.weight.data @ head.linear_in.weight.data
    wanted = torch.cat([by_sample.divergence("full", policy, models.policy, row) for row in rows]).mean().item()
    assert job.update(rows, job.score(rows))["kl/mean"] == [pytest.approx(wanted, rel=2e-4)]

    def multimodal(model):
        wrapper = kinds.Multimodal(model)
        wrapper.vision_model.weight.data.zero_()  # so that transformers computes the same
        return wrapper

    job = SampleJob(models, "kl_estimator=full", edit=multimodal)
    for engine in job.engines:
        engine.model_config.hf_config.vision_config = {}
    wanted = torch.cat([by_sample.divergence("full", load(models.policy), models.reference, row) for row in rows])
    assert job.update(rows, job.score(rows))["kl/mean"] == [pytest.approx(wanted.mean().item(), rel=2e-4)]

    # This policy shows only in its first update that it needs its logits.
    in_update = []
    late = kinds.head(lambda _, logits: logits.clamp(-99, 99) if in_update else logits)
    job = SampleJob(models, f"kl_estimator=full,kl_domains={domains[0]}", edit=late, step_size=8)
    update = job.update
    job.update = lambda *args, **options: in_update.append(True) or update(*args, **options)
    with pytest.warns(UserWarning, match="applies clamp"):
        job.check(rows, "full", domains[1])

    def distilled(settings):
        job = Job(models.policy, settings)
        job.distil(models.math, loss_mode="forward_kl_topk", topk=5, use_task_rewards=True, use_policy_gradient=False)
        return {name: values for name, values in job.step(0).items() if "distillation" in name or name == "grad_norm"}

    torch.testing.assert_close(
        distilled("kl_estimator=full,kl_coef=1e-9,kl_fraction=0.5"), distilled("kl_coef=1e-9"), rtol=1e-4, atol=1e-6
    )


@pytest.mark.slow
def test_a_dense_divergence_in_bf16_in_other_models_and_beside_top_k_distillation(models, domains):
    on_ranks(1, _beside_other_features, models, domains)


def _refusals(models, domains):
    from verl.utils import config as verl_config

    from megatron_kl.hosts import verl as adapter
    from tests.hosts.verl.sample_job import SampleJob
    from tests.hosts.verl.workers import configuration, engine_workers
    from tests.support import model_kinds as kinds

    path, _ = domains
    dynamic = f"{ACTOR}.megatron.dynamic_context_parallel=True {ACTOR}.megatron.max_seqlen_per_dp_cp_rank=64"
    for settings in ("kl_estimator=full", "kl_fraction=0.5", f"kl_domains={path}"):
        adapter.install(settings)
        for overrides, message in [
            ("algorithm.use_kl_in_reward=True", "acts in the actor's loss"),
            ("actor_rollout_ref.ref.strategy=fsdp", "for the reference too"),
            ("algorithm.use_pf_ppo=True algorithm.adv_estimator=gae", "use_pf_ppo draws them anew"),
            (dynamic, "dynamic_context_parallel moves it"),
        ]:
            with pytest.raises(ValueError, match=message):
                verl_config.validate_config(configuration(models.policy, *overrides.split()), True, False)
        with pytest.raises(ValueError, match="reference and actor in the same worker"):
            engine_workers.ActorRolloutRefWorker.init_model(types.SimpleNamespace(role="ref"))
    for settings, overrides, options, message in [
        ("kl_estimator=full,kl_fused_head=false", [], {}, "needs kl_fused_head"),
        ("kl_estimator=full", [f"{ACTOR}.megatron.use_megatron_fsdp=True"], {}, "for the hidden states"),
        ("kl_estimator=full", [], {"edit": kinds.FROM_LOGITS["clamp"][0]}, "can't serve this model.*applies clamp"),
        ("kl_estimator=full", [], {"edit": kinds.FROM_LOGITS["edits in place"][0]}, "can't serve this model"),
        (f"kl_domains={path}", [], {"edit": kinds.with_lora, "lora": True}, "LoRA doesn't allow"),
    ]:
        with pytest.raises(ValueError, match=message):
            SampleJob(models, settings, *overrides, **options).score(by_sample.rollouts())

    job = SampleJob(models, f"kl_domains={path}")
    rows = by_sample.rollouts()
    with pytest.raises(ValueError, match=r"data_source is 'gsm8', which .* doesn't name.*gsm8k"):
        job.score([*rows[1:], rows[0] | {"source": "gsm8"}])
    with pytest.raises(ValueError, match="needs each sample's data_source"):
        job.score([{name: value for name, value in row.items() if name != "source"} for row in rows])
    columns = job.score(rows)
    with pytest.raises(ValueError, match="in the same order"):
        job.update(rows[::-1], {name: values.flip(0) for name, values in columns.items()})
    with pytest.raises(ValueError, match="masks have gained tokens"):
        job.update([row | {"loss_mask": [1] * len(row["loss_mask"])} for row in rows], columns)

    # The teachers were read with verl's own loss, which a recipe may then replace.
    job = SampleJob(models, f"kl_domains={path}")
    config = copy.copy(job.worker.loss_fn.keywords["config"])
    object.__setattr__(config, "kl_loss_coef", 0.01)
    job.worker.set_loss_fn(functools.partial(job.worker.loss_fn.func, config=config))
    assert job.update(rows, job.score(rows))["kl/chat/coef"] == [0.01]


def test_what_cannot_carry_the_samples_is_refused(models, domains):
    on_ranks(1, _refusals, models, domains)
