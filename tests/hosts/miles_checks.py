"""Check the adapter in miles's real actor, on the flags of miles's own launch scripts.

miles_checks.py CHECK...      each is a function of this file, without its prefix `check_`
"""

import ast
import multiprocessing
import os
import re
import shlex
import sys
import tempfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from megatron_kl._support import patched
from megatron_kl.mcore.model.chunks import Chunks
from recipes import outcome, slime_config
from tests.hosts import by_sample, oracle, slime_samples, support
from tests.support.models import TinyModels, load, make_rollouts
from tests.support.ranks import on_ranks

DENSE = "py/scripts/run_qwen3_dense.py/execute.txt"
MOE = "py/scripts/run_qwen3_30b_a3b.py/execute.txt"
NEGLIGIBLE = "kl_coef=1e-12,kl_estimator=k3+,kl_ref_step=0"
SOURCES = "--custom-convert-samples-to-train-data-path megatron_kl.hosts.miles.with_sources"
STEP_SIZE = slime_samples.STEP_SIZE
# Besides those that slime has too: flags of the dashboard, the logs and the engines.
_DROPPED = re.compile(
    r"--(use-miles-|dump-details|disable-wandb|use-fault-tol|check-weight|megatron-to-hf|moe-router-f)"
)
ROWS = [row | {"logprobs": [-4.9] * len(row["loss_mask"])} for row in make_rollouts(4, group_size=2)]


def job_of(script, tiny, flags=""):
    """miles records each script's commands in a snapshot, so nothing here runs a script, which would start Ray."""
    text = (Path(os.environ["MILES_CHECKOUT"]) / "tests/snapshots/launch_scripts" / script).read_text()
    command = [part for part in text.split("### ") if re.search(r"train(_async)?\.py", part)][-1]
    words = [word for words in map(shlex.split, re.split(r"\n\s+", command)) for word in words]
    job = slime_config.job_of(Path(), words, tiny)
    kept = [part for part in re.split(r"\0(?=--)", "\0".join(job.words)) if not _DROPPED.match(part)]
    words = "\0".join(kept).replace("recipes.slime_job", "tests.hosts.miles_job").split("\0")
    return job._replace(words=[*words, *flags.split()])


def _rollouts(words, settings, **changes):
    from tests.hosts.miles_job import Trainer
    from tests.mcore.head.test_head import ops_used

    with ops_used() as used:
        trainer = Trainer(words, settings, **changes)
        for number in range(2):
            trainer.train(number, ROWS)
    return outcome.Result(trainer.logged, outcome.gradients_of(trainer.actor.optimizer), set(used), outcome.notices())


def _compare(job, settings="1", *, head="fused", **changes):
    stock, ours = (on_ranks(job.ranks, _rollouts, job.words, each, **changes) for each in (None, settings))
    for got, wanted in zip(ours, stock, strict=True):
        if settings != "1":  # the KL to another reference is logged
            for metrics in wanted.metrics:
                metrics.pop("train/kl_loss", None)
                metrics.pop("rollout/ref_log_probs", None)
        assert outcome.difference(got, wanted) is None, outcome.difference(got, wanted)
    assert any("train/loss" in metrics for result in stock for metrics in result.metrics)
    assert head in outcome.head_of(ours[-1]), outcome.head_of(ours[-1])


def check_recipes(tiny, folder):
    for script in [
        DENSE,
        MOE,
        "py/scripts/run_qwen3_sft.py/execute.txt",
        "sh/examples/infra_features/train_infer_mismatch_helper/run-qwen3-4b-mis.sh.txt",
        "sh/examples/on_policy_distillation/run-qwen3-8B-opd-megatron.sh.txt",
    ]:
        _compare(job_of(script, tiny))
        print(f"{script}: as stock")


def check_options(tiny, folder):
    in_reward = "--advantage-estimator reinforce_plus_plus --normalize-advantages --kl-coef 0.1"
    for script, flags, settings, head in [
        (DENSE, "--kl-loss-coef 0.5 --entropy-coef 0.1 --use-rollout-entropy --rollout-temperature 0.7", "1", "fused"),
        (DENSE, f"{in_reward} --observe-training-entropy --ref-update-interval 1", "1", "fused"),
        (DENSE, "--kl-loss-coef 0.5 --recompute-loss-function", "1", "--recompute-loss-function"),
        (MOE, "--use-routing-replay", NEGLIGIBLE, "fused"),
        (MOE, "--use-rollout-routing-replay", NEGLIGIBLE, "fused"),
    ]:
        _compare(job_of(script, tiny, flags), settings, head=head)
        print(f"{flags}: as stock")
    _compare(job_of(DENSE, tiny), NEGLIGIBLE.replace("k3+", "full"), offload_train=True)
    # The flag would also ask for SGLang's kernels in the layers.
    _compare(job_of(DENSE, tiny, "--kl-loss-coef 0.5"), head="--true-on-policy-mode", true_on_policy_mode=True)
    words = job_of(DENSE, tiny, "--kl-loss-coef 0.5 --global-batch-size 4 --lr 0").words
    stock, ours = (
        on_ranks(2, _rollouts, words, each, bf16=True, params_dtype=torch.bfloat16)[0].gradients for each in (None, "1")
    )
    assert (ours - stock).norm() < torch.finfo(torch.bfloat16).eps * stock.norm()


def _words(tiny, models, *, ranks=2, tp=1, pp=1, cp=1, flags=""):
    """Return those of miles's quick start, for the architecture of `models`."""
    own = f"""--hf-checkpoint {models.policy} --ref-load {models.reference} --untie-embeddings-and-output-weights
        --rotary-base 10000 --actor-num-gpus-per-node {ranks} --num-gpus-per-node {ranks} --kl-loss-coef 0.5
        --max-tokens-per-gpu {36 // cp} --rollout-batch-size {STEP_SIZE} --global-batch-size {STEP_SIZE}
        --rollout-temperature {oracle.TEMPERATURE} --disable-rewards-normalization --tensor-model-parallel-size {tp}
        --pipeline-model-parallel-size {pp} --context-parallel-size {cp} {SOURCES} {flags}"""
    words = job_of(DENSE, tiny, own).words
    return [word for word in words if word != "--use-dynamic-batch-size" or "bshd" not in flags]


def _against_float64(words, settings, models, estimator, domains, *, scheduled=True, allgather_cp=False):
    from megatron_kl.hosts.slime import shared
    from tests.hosts.miles_job import Trainer

    # Without the distributed optimizer, each rank has whole gradients.
    trainer = Trainer(words, settings, policy=models.policy, use_distributed_optimizer=False)
    if allgather_cp:
        slime_samples.as_if_gathered(trainer)
    rows = by_sample.rollouts(2 * STEP_SIZE)
    replicas = trainer.split(rows, scheduled=scheduled)
    policy = load(models.policy)
    weights = []
    terms = []
    announced = []

    def step():
        data = trainer.data | {"partition": trainer.data["sample_indices"]}
        fraction = 0.6 if "kl_fraction" in settings else 1.0
        weights[:] = slime_samples.weights_of(
            data, rows, domains, replicas=[each.inner for each in replicas], fraction=fraction
        )
        pairs = list(zip(rows, weights, strict=True))[len(terms) * STEP_SIZE :][:STEP_SIZE]
        terms.append(slime_samples.backward(policy, pairs, estimator, domains))
        by_sample.check_grads(Chunks(trainer.actor.model), models.policy, policy)
        return True, 1.0, 0

    with patched(trainer.actor.optimizer, step=step), patched(shared, announce=announced.append):
        trainer.actor.train(0, replicas)
    assert len(terms) == 2
    kl_losses = [values["train/kl_loss"] for values in trainer.logged if "train/kl_loss" in values]
    assert not kl_losses or [trainer.args.kl_loss_coef * kl for kl in kl_losses] == pytest.approx(terms, rel=2e-4)
    scored = [row for row, weight in zip(rows, weights, strict=True) if weight]
    by_sample.check_metrics(ast.literal_eval(announced[-1].partition(": ")[2]), estimator, policy, scored, domains)
    return len(kl_losses)


def check_float64(tiny, folder):
    models = by_sample.Models.of(tiny, kind="qwen3")
    path, by_source = by_sample.write_domains(folder, models)
    one = by_sample.one_domain(models.reference)
    all_three = f"kl_domains={path},kl_fraction=0.6,kl_estimator="
    padded = "--qkv-format bshd --micro-batch-size 2"
    no_response = "--data-pad-size-multiplier 16 --overlap-grad-reduce"
    for estimator, settings, layout, options in [
        ("full", all_three, {"tp": 2}, {}),
        ("k3+", all_three, {"tp": 2, "flags": "--recompute-loss-function"}, {}),
        ("jsd", f"kl_jsd_beta={by_sample.JSD_BETA},kl_estimator=", {"tp": 2, "cp": 2, "ranks": 4}, {}),
        ("forward", all_three, {"cp": 2, "flags": padded}, {"scheduled": False}),
        ("full", all_three, {"cp": 2, "flags": no_response}, {"allgather_cp": True}),
        ("full", all_three, {"pp": 2, "ranks": 4}, {}),
    ]:
        domains = by_source if settings == all_three else one
        arguments = (_words(tiny, models, **layout), settings + estimator, models, estimator, domains)
        assert sum(on_ranks(layout.get("ranks", 2), _against_float64, *arguments, **options)) == 2
        print(f"{estimator} {layout}: as in float64")


def _add_adapters():
    """miles gets its LoRA layers from Megatron Bridge. This small one is saved and loaded as they are."""
    from miles.backends.megatron_utils import model

    support.pretend_installed("megatron")  # its Bridge only exports a copy for Hugging Face
    provider_of = model.get_model_provider_func

    def with_adapters(*arguments, **keywords):
        built = provider_of(model.get_args())(*arguments, **keywords).requires_grad_(False)
        decoder = built.decoder
        decoder.final_layernorm.lora_shift = shift = torch.nn.Parameter(torch.zeros(built.config.hidden_size))
        shift.sequence_parallel = built.config.sequence_parallel
        decoder.final_layernorm.register_forward_hook(lambda _, __, hidden: hidden + shift)
        return built

    model.get_model_provider_func = lambda *_: with_adapters


def _until_the_end(words, settings, models, *, lora):
    from tests.hosts.miles_job import Trainer

    if lora:
        _add_adapters()
    # Megatron can't load a distributed optimizer that is built on torch's Adam.
    trainer = Trainer(words, settings, policy=None if lora else models.policy, use_distributed_optimizer=False)
    found = []
    for number in range(trainer.first_rollout, 5):
        trainer.train(number, by_sample.rollouts(2 * STEP_SIZE, seed=number))
        weights = [parameter.detach().clone() for parameter in trainer.actor.model[0].parameters()]
        found.append((trainer.args.kl_loss_coef, trainer.data["ref_log_probs"], weights))
        if number == 2 and trainer.first_rollout < 2:
            trainer.actor.save_model(number)
    return found


def check_resume(tiny, folder):
    models = by_sample.Models.of(tiny, kind="qwen3")
    path, _ = by_sample.write_domains(folder, models, kl_target=0.01)
    lora = "--lora-rank 1 --target-modules linear_qkv"
    adapters = "--lora-adapter-path {}/iter_0000002/adapter"
    for saved, settings, flags, to_resume in [
        (
            folder / "whole",
            f"kl_domains={path},kl_fraction=0.6,kl_estimator=full,kl_penalty_step_lag=2",
            "",
            "--load {}",
        ),
        (folder / "lora", "kl_target=1e-5,kl_ref_step=0", lora, adapters),
        (folder / "lora_with_miless_reference", "kl_target=1e-5", lora, adapters),
    ]:
        words = _words(tiny, models, tp=2, flags=f"{flags} --save {saved} --save-interval 1")
        whole = on_ranks(2, _until_the_end, words, settings, models, lora=bool(flags))
        words += to_resume.format(saved).split()
        resumed = on_ranks(2, _until_the_end, words, settings, models, lora=bool(flags))
        assert len({coef for coef, _, _ in whole[0][1:]}) == 3
        torch.testing.assert_close(resumed, [found[-2:] for found in whole], rtol=0, atol=0)
        print(f"{saved.name}: resumed exactly")


def _start(words, settings, **changes):
    from megatron_kl.hosts import miles, slime
    from tests.hosts.miles_job import Trainer

    assert miles.ADAPTER.check() == {}
    with pytest.raises(ValueError, match=r"runs miles, not slime: .* megatron_kl\.hosts\.miles\.install"):
        slime.install(None)
    trainer = Trainer(words, settings, **changes)
    with patched(sys.modules["miles.backends.megatron_utils.actor"].ray, put=lambda values: values):
        trainer.train(0, ROWS)
    return getattr(miles.ADAPTER.hooks, "state", None) is not None, trainer.logged


def check_start_up(tiny, folder):
    one_rank = "--tensor-model-parallel-size 1 --actor-num-gpus-per-node 1"

    def start(flags, settings, **changes):
        (result,) = on_ranks(1, _start, job_of(DENSE, tiny, f"{one_rank} {flags}").words, settings, **changes)
        return result

    has_state, _ = start("--advantage-estimator ppo", outcome.KL_SETTINGS, role="critic")
    assert not has_state
    no_kl = "--loss-type custom_loss --custom-loss-function-path miles.backends.training_utils.loss_hub.losses"
    with pytest.raises(AssertionError, match="didn't reach the loss"):
        start(f"{no_kl}.sft_loss_function", outcome.KL_SETTINGS)
    # The recipe's --kl-loss-type is the mismatch metric's formula too, which our estimator must leave alone.
    (_, stock), (_, ours) = (
        start("--global-batch-size 4 --skip-actor-forward-only", settings)
        for settings in (None, "kl_coef=0.1,kl_estimator=k1,kl_target=0.1")
    )
    stock, ours = (next(metrics for metrics in logged if "train/loss" in metrics) for logged in (stock, ours))
    assert ours["train/train_rollout_kl"] == pytest.approx(stock["train/train_rollout_kl"], rel=1e-4)
    assert ours["train/kl_loss"] != pytest.approx(stock["train/kl_loss"], rel=0.1)
    assert ours["train/kl/coef"] == 0.1


def _measure(words):
    from megatron_kl.hosts import miles
    from tests.hosts.miles_job import Trainer

    trainer = Trainer(words, "1")
    stretched = [
        {name: value * support.STRETCH if isinstance(value, list) else value for name, value in row.items()}
        for row in ROWS
    ]
    variants = support.with_and_without(miles.ADAPTER, lambda: trainer.train(0, stretched))

    def chunked():
        with patched(trainer.args, log_probs_chunk_size=32):
            variants["stock"]()

    support.measure("miles", {**variants, "stock, --log-probs-chunk-size 32": chunked})
    dist.barrier()


def check_measure(tiny, folder):
    sizes = f"--vocab-size {support.VOCAB} --hidden-size {support.HIDDEN} --seq-length 1024 --max-tokens-per-gpu 512"
    on_ranks(2, _measure, job_of(DENSE, tiny, f"{sizes} --global-batch-size 4").words, timeout=400)


if __name__ == "__main__":
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", HF_HUB_OFFLINE="1")
    multiprocessing.set_forkserver_preload(["tests.support.preload", "tests.hosts.miles_job"])
    for check in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as name:
            globals()[f"check_{check}"](TinyModels(Path(name)), Path(name))
    print("miles's checks passed")
