"""Run verl's real workers on samples with sources, in any layout, and hold each step to float64. Import on a rank."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from verl import DataProto
from verl.utils import tensordict_utils
from verl.workers.utils.padding import left_right_2_no_padding, no_padding_2_padding

from megatron_kl._support import patched
from megatron_kl.mcore.hf import weights as hf_weights
from megatron_kl.mcore.model.chunks import Chunks
from tests.hosts import by_sample, oracle
from tests.hosts.verl.test_engine import nested
from tests.hosts.verl.workers import ACTOR, Job
from tests.support.models import load

_SIZES = {
    "tp": "tensor_model",
    "pp": "pipeline_model",
    "vpp": "virtual_pipeline_model",
    "cp": "context",
    "ep": "expert_model",
}


def dynamic_batching(*, actor, reference):
    """The two passes get these budgets of tokens, and so pack the samples differently."""
    return f"""{ACTOR}.use_dynamic_bsz=True {ACTOR}.ppo_max_token_len_per_gpu={actor}
        actor_rollout_ref.rollout.log_prob_max_token_len_per_gpu={actor}
        actor_rollout_ref.ref.log_prob_max_token_len_per_gpu={reference}""".split()


def _as_the_first_trainer_sends(rows):
    """Prompts are padded on the left, and responses on the right."""
    prompt, response = (max(len(row[name]) for row in rows) + 1 for name in ("prompt_ids", "response_ids"))
    tokens, attention, mask = torch.zeros(3, len(rows), prompt + response, dtype=torch.long)
    for number, row in enumerate(rows):
        start, end = prompt - len(row["prompt_ids"]), prompt + len(row["response_ids"])
        tokens[number, start:end] = torch.tensor(row["prompt_ids"] + row["response_ids"])
        attention[number, start:end] = 1
        mask[number, prompt:end] = torch.tensor(row["loss_mask"])
    tensors = {
        "input_ids": tokens,
        "attention_mask": attention,
        "position_ids": (attention.cumsum(1) - 1).clamp(min=0),
        "prompts": tokens[:, :prompt],
        "responses": tokens[:, prompt:],
        "response_mask": mask[:, prompt:],
    }
    sources = {"data_source": np.array([row["source"] for row in rows], dtype=object)}
    return left_right_2_no_padding(DataProto.from_dict(tensors, sources).to_tensordict())


def _without_padding(rows):
    tokens = [row["prompt_ids"] + row["response_ids"] for row in rows]
    masks = nested([row["loss_mask"] for row in rows])
    columns = {
        "prompts": nested([row["prompt_ids"] for row in rows]),
        "responses": nested([row["response_ids"] for row in rows]),
        "input_ids": nested(tokens),
        "position_ids": nested([range(len(row)) for row in tokens]),
        "loss_mask": masks,
        "response_mask": masks,
    }
    if all("source" in row for row in rows):
        columns["data_source"] = [row["source"] for row in rows]
    return tensordict_utils.get_tensordict(columns)


def _from_replica(output):
    """Return the result of the one rank of this replica that has any."""
    everyones = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, (parallel_state.get_data_parallel_rank(), output))
    mine = parallel_state.get_data_parallel_rank()
    return next(output for replica, output in everyones if replica == mine and output is not None)


class SampleJob(Job):
    """Its weights stay as they are. A rollout batch has two optimizer steps of `step_size` samples."""

    def __init__(self, models, settings, *overrides, layout=None, padded=False, step_size=4, **options):
        layout = {"tp": 1, **(layout or {})}
        words = [f"{ACTOR}.megatron.{_SIZES[name]}_parallel_size={size}" for name, size in layout.items()]
        words += f"""{ACTOR}.optim.lr=0 {ACTOR}.entropy_coeff=0 {ACTOR}.kl_loss_type=k3 {ACTOR}.shuffle=True
            {ACTOR}.megatron.use_distributed_optimizer=False {ACTOR}.ppo_mini_batch_size={step_size // 2}
            actor_rollout_ref.rollout.n=2 actor_rollout_ref.rollout.calculate_log_probs=True""".split()
        words += [word.replace(ACTOR, "actor_rollout_ref.ref") for word in words[: len(layout)]]
        super().__init__(models.policy, settings, *words, *overrides, sequence_parallel=layout["tp"] > 1, **options)
        self.policy = models.policy
        self.step_size = step_size
        self._make = _as_the_first_trainer_sends if padded else _without_padding
        self.actor = self.worker.actor.engine
        if self.worker.ref is not None:
            self.set_weights(models.reference, engine=self.worker.ref.engine)

    def set_weights(self, folder, *, engine=None):
        if engine is None:
            self.policy = folder
        engine = engine or self.actor
        with engine.eval_mode():  # it may be offloaded
            for chunk in engine.module:
                hf_weights.load(Chunks(chunk).models[0], folder)

    def _batch(self, rows, columns, **options):
        data = self._make(rows)
        for name, values in columns.items():
            if data["response_mask"].is_nested:
                values = nested([each[: len(row["loss_mask"])] for each, row in zip(values, rows, strict=True)])
            data[name] = values
        tensordict_utils.assign_non_tensor(
            data, **{"temperature": oracle.TEMPERATURE, "compute_loss": False, **options}
        )
        return data

    def _logprobs(self, method, rows, **options):
        output = method(self._batch(rows, {}, **options))
        values = _from_replica(None if output is None else output["log_probs"].values())
        return no_padding_2_padding(values, self._make(rows))

    def score(self, rows):
        """Run the two scoring passes on this replica's `rows`, and return the columns for the update."""
        old = self._logprobs(self.worker.compute_log_prob, rows)
        if self.lora:
            reference = self._logprobs(self.worker.compute_log_prob, rows, no_lora_adapter=True)
        else:
            reference = self._logprobs(self.worker.compute_ref_log_prob, rows)
        advantages = torch.tensor([[row["reward"] - 0.5] for row in rows]).expand_as(old).contiguous()
        return {"old_log_probs": old, "ref_log_prob": reference, "advantages": advantages}

    def update(self, rows, columns, **options):
        """Return the metrics, each as a list."""
        sizes = {"global_batch_size": self.step_size, "mini_batch_size": self.step_size}
        data = self._batch(rows, columns, **sizes, seed=42, dataloader_kwargs={"shuffle": True}, **options)
        data["number"] = torch.arange(len(rows))
        output = self.worker.update_actor(data)
        return _from_replica(None if output is None else tensordict_utils.get(output, "metrics"))

    def check(self, all_rows, estimator, domains, *, fraction=1.0, epochs=1):
        """Run a rollout batch, and hold each step's gradient and the metrics to float64. Return the scored rows."""
        replicas = parallel_state.get_data_parallel_world_size()
        size = len(all_rows) // replicas
        rows = all_rows[parallel_state.get_data_parallel_rank() * size :][:size]
        columns = self.score(rows)
        is_scored = columns["ref_log_prob"].any(1).tolist()
        policy = load(self.policy)
        weights = {}
        steps = []
        terms = []

        def forward_backward_batch(data, *others, **options):
            outputs = run(data, *others, **options)
            numbers = data["number"].tolist()
            if numbers[0] not in weights:
                step = [rows[number] for number in numbers]
                drawn = by_sample.shares(step, [is_scored[number] for number in numbers], domains, fraction=fraction)
                weights.update(zip(numbers, drawn, strict=True))
            everyones = [None] * replicas
            mine = [(rows[number], weights[number]) for number in numbers]
            dist.all_gather_object(everyones, mine, parallel_state.get_data_parallel_group())
            steps.append([pair for pairs in everyones for pair in pairs])
            terms.append(_backward(policy, steps[-1], estimator, domains))
            by_sample.check_grads(Chunks(self.actor.module), self.policy, policy)
            return outputs

        run = self.actor.forward_backward_batch
        with patched(self.actor, forward_backward_batch=forward_backward_batch):
            metrics = self.update(rows, columns, epochs=epochs)
        assert len(steps) == epochs * len(all_rows) // self.step_size
        coef = metrics["kl_coef"][0]
        assert [coef * kl for kl in metrics["kl_loss"]] == pytest.approx(terms, rel=2e-4)
        scored = [row for step in steps[: len(steps) // epochs] for row, weight in step if weight]
        self.metrics = {name: values[0] for name, values in metrics.items() if name.startswith("kl/")}
        by_sample.check_metrics(self.metrics, estimator, policy, scored, domains)
        return scored


def _backward(policy, step, estimator, domains):
    """Take the gradient of verl's token-mean loss, and return its KL term."""
    policy.zero_grad()
    tokens = sum(sum(row["loss_mask"]) for row, _ in step)
    term = torch.zeros((), dtype=torch.float64)
    for row, weight in step:
        if weight:
            domain = domains[row["source"]]
            term = term + weight * domain.coef * by_sample.divergence(estimator, policy, domain.teacher, row).sum()
    loss = term + sum(by_sample.policy_gradient_loss(policy, row).sum() for row, _ in step)
    (loss / tokens).backward()
    return term.item() / tokens
