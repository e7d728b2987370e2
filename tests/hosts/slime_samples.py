"""Hold dense divergences, kl_fraction and domains to float64, in slime's real parser, scheduler and actor.

slime_samples.py tp=2,cp=2      on four ranks, of which data parallelism takes those that are left
"""

import ast
import multiprocessing
import os
import sys
import tempfile
import types
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from megatron_kl._support import patched
from megatron_kl.mcore.hf import weights as hf_weights
from megatron_kl.mcore.model.chunks import Chunks
from recipes import slime_config
from tests.hosts import by_sample, oracle
from tests.support.models import TinyModels, load
from tests.support.ranks import on_ranks

RANKS = 4
STEP_SIZE = 8
RECIPE = f"""python3 train.py --swiglu --group-query-attention --disable-bias-linear --qk-layernorm --norm-epsilon 1e-6
    --untie-embeddings-and-output-weights --hidden-dropout 0 --attention-dropout 0 --use-kl-loss --kl-loss-coef 0.5
    --kl-loss-type k3 --use-dynamic-batch-size --rollout-temperature {oracle.TEMPERATURE}"""


def _job(tiny, models, layout, flags):
    words = slime_config.job_of(Path(), RECIPE.split(), tiny).words
    words += f"""--hf-checkpoint {models.policy} --load {models.policy} --ref-load {models.reference} --lr 0
        --actor-num-gpus-per-node {RANKS} --num-gpus-per-node {RANKS} --max-tokens-per-gpu {36 // layout.get("cp", 1)}
        --rollout-batch-size {STEP_SIZE} --global-batch-size {STEP_SIZE} {flags}
        --tensor-model-parallel-size {layout.get("tp", 1)} --pipeline-model-parallel-size {layout.get("pp", 1)}
        --context-parallel-size {layout.get("cp", 1)}""".split()
    return slime_config.Job(words + ["--sequence-parallel"] * ("tp" in layout), RANKS)


def _for_each_replica(trainer, rows):
    """Split the rows as slime's rollout manager does."""
    from slime.utils.dp_schedule import build_dp_schedule

    lengths = [len(row["prompt_ids"] + row["response_ids"]) for row in rows]
    partitions, micro_batches, counts, sizes = build_dp_schedule(
        trainer.args,
        trainer.train_parallel_config,
        lengths,
        global_batch_size=STEP_SIZE,
        rollout_indices=range(len(rows)),
    )
    for partition, indices in zip(partitions, micro_batches, strict=True):
        own = [rows[number] for number in partition]
        yield _whole_sets(own) | {
            "partition": partition,
            "tokens": [torch.tensor(row["prompt_ids"] + row["response_ids"]) for row in own],
            "loss_masks": [torch.tensor(row["loss_mask"]) for row in own],
            "response_lengths": [len(row["loss_mask"]) for row in own],
            "rewards": [row["reward"] - 0.5 for row in own],
            "rollout_mask_sums": torch.tensor([float(sum(row["loss_mask"])) for row in own]),
            "source_names": [row["source"] for row in own],
            "total_lengths": lengths,
            "micro_batch_indices": indices,
            "num_microbatches": counts,
            "global_batch_sizes": sizes,
        }


def _whole_sets(rows):
    """Return top-p sets that have the whole vocabulary, and so change no logprob."""
    return {
        "rollout_top_p_token_ids": [torch.arange(128).repeat(len(row["loss_mask"])).int() for row in rows],
        "rollout_top_p_token_offsets": [128 * torch.arange(len(row["loss_mask"]) + 1).int() for row in rows],
    }


def weights_of(data, rows, domains, *, replicas, fraction):
    """Return each row's weight, from which samples have a reference's logprob on any rank."""
    found = zip(data["partition"], data.get("ref_log_probs", []), strict=False)
    everyones = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, {number for number, values in found if values.any()})
    scored = set().union(*everyones)
    weights = {}
    for replica in replicas:
        for step in range(len(rows) // STEP_SIZE):
            numbers = [number for number in replica["partition"] if number // STEP_SIZE == step]
            own = [rows[number] for number in numbers]
            drawn = by_sample.shares(own, [number in scored for number in numbers], domains, fraction=fraction)
            weights.update(zip(numbers, drawn, strict=True))
    return [weights[number] for number in range(len(rows))]


def backward(policy, step, estimator, domains):
    """Take the gradient of slime's mean of the samples' means, and return its KL term."""
    policy.zero_grad()
    loss = term = torch.zeros((), dtype=torch.float64)
    for row, weight in step:
        if any(row["loss_mask"]):
            loss = loss + by_sample.policy_gradient_loss(policy, row).mean()
        if weight:
            domain = domains[row["source"]]
            term = term + weight * domain.coef * by_sample.divergence(estimator, policy, domain.teacher, row).mean()
    ((loss + term) / len(step)).backward()
    return term.item() / len(step)


def as_if_gathered(trainer):
    """Only DSA's attention reads the layout of --allgather-cp. Ours gets the mask that goes with it."""

    def forward(attention, query, key, value, _, *, packed_seq_params, **__):
        group = attention.cp_group
        key, value = (tensor_parallel.gather_from_sequence_parallel_region(x, group=group) for x in (key, value))
        places = torch.arange(len(key))
        samples = torch.bucketize(places, packed_seq_params.cu_seqlens_q, right=True)
        mine = slice(dist.get_rank(group) * len(query), (dist.get_rank(group) + 1) * len(query))
        mask = (samples[mine, None] == samples) & (places[mine, None] >= places)
        return attention._sdpa(query[:, None], key[:, None], value[:, None], mask=mask).flatten(2)

    def rotated(tensor, frequencies, *, config, cu_seqlens, cp_group, **_):
        places = torch.arange(len(tensor)) + dist.get_rank(cp_group) * len(tensor)
        positions = places - cu_seqlens[torch.bucketize(places, cu_seqlens, right=True) - 1]
        return rope_utils._apply_rotary_pos_emb_bshd(tensor[:, None], frequencies[positions])[:, 0]

    from megatron.core import tensor_parallel
    from megatron.core.models.common.embeddings import rope_utils
    from megatron.core.transformer import attention

    from megatron_kl.app.model import layers

    layers.CausalAttention.forward = forward
    attention.apply_rotary_pos_emb = rotated
    trainer.args.allgather_cp = True


def _check(job, settings, models, estimator, domains, *, fraction, allgather_cp):
    from megatron.core import parallel_state

    from megatron_kl.hosts.slime import shared
    from recipes import slime_job

    def load_weights(ddp_model, load_path, **_):
        for model in Chunks(ddp_model).models:
            hf_weights.load(model, Path(load_path))
        return 0, 0

    args = slime_job.parse(job, settings)
    args.use_distributed_optimizer = False  # so that each rank has whole gradients
    slime_job.checkpoint._load_checkpoint_hf = load_weights
    trainer = slime_job.start(args)
    if allgather_cp:
        as_if_gathered(trainer)
    rows = by_sample.rollouts(2 * STEP_SIZE)
    replicas = list(_for_each_replica(trainer, rows))
    data = replicas[parallel_state.get_data_parallel_rank()]
    policy = load(models.policy)
    weights = []
    terms = []
    logged = []
    announced = []

    def step():
        weights[:] = weights_of(data, rows, domains, replicas=replicas, fraction=fraction)
        pairs = list(zip(rows, weights, strict=True))[len(terms) * STEP_SIZE :][:STEP_SIZE]
        terms.append(backward(policy, pairs, estimator, domains))
        by_sample.check_grads(Chunks(trainer.model), models.policy, policy)
        return True, 1.0, 0

    with (
        patched(trainer.optimizer, step=step),
        patched(slime_job.model.logging_utils, log=lambda _, values, step_key: logged.append(values)),
        patched(shared, announce=announced.append),
    ):
        trainer.train(0, [types.SimpleNamespace(inner=replica) for replica in replicas])
    assert len(terms) == 2
    kl_losses = [values["train/kl_loss"] for values in logged if "train/kl_loss" in values]
    assert not kl_losses or [args.kl_loss_coef * kl for kl in kl_losses] == pytest.approx(terms, rel=2e-4)
    metrics = ast.literal_eval(announced[-1].partition(": ")[2])
    scored = [row for row, weight in zip(rows, weights, strict=True) if weight]
    by_sample.check_metrics(metrics, estimator, policy, scored, domains)
    return len(kl_losses)


# With so little padding both CP ranks have tokens, but not always a response's. DDP then still waits for the head.
_RANK_WITHOUT_RESPONSE = "--data-pad-size-multiplier 16 --overlap-grad-reduce"


def main(folder, layout):
    tiny = TinyModels(folder)
    models = by_sample.Models.of(tiny, kind="qwen3")
    path, by_source = by_sample.write_domains(folder, models)
    one = by_sample.one_domain(models.reference)
    everything = f"kl_domains={path},kl_fraction=0.6"
    cases = [
        (f"{everything},kl_estimator=full", "full", by_source, "--overlap-grad-reduce"),
        (everything, "k3", by_source, ""),
    ]
    if "cp" in layout:
        cases += [
            ("kl_estimator=full", "full", one, ""),
            ("kl_estimator=forward", "forward", one, "--use-rollout-entropy"),
            (f"kl_estimator=jsd,kl_jsd_beta={by_sample.JSD_BETA}", "jsd", one, ""),
            (f"{everything},kl_estimator=full", "full", by_source, f"--allgather-cp {_RANK_WITHOUT_RESPONSE}"),
            (f"{everything},kl_estimator=forward", "forward", by_source, "--rollout-top-p 0.9"),
            (f"{everything},kl_estimator=k3+", "k3+", by_source, "--recompute-loss-function"),
        ]
    for settings, estimator, domains, flags in cases:
        # slime's parser allows that flag only for DSA's models.
        job = _job(tiny, models, layout, flags.replace("--allgather-cp", ""))
        options = {"fraction": 0.6 if everything in settings else 1.0, "allgather_cp": "allgather" in flags}
        assert sum(on_ranks(RANKS, _check, job, settings, models, estimator, domains, **options)) == 2
        print(f"{settings} {flags}: as in float64")
    print("all as in float64")


if __name__ == "__main__":
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    multiprocessing.set_forkserver_preload(["tests.support.preload", "recipes.slime_job"])
    with tempfile.TemporaryDirectory() as name:
        main(Path(name), {pair[:2]: int(pair[3:]) for pair in sys.argv[1].split(",")})
