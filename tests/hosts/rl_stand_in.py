"""This small trainer has Megatron RL's patch points, so that the adapter's logic is tested without a checkout.

It runs the real Megatron model on one rank, one sample at a time. tests/hosts/rl_driver.py runs Megatron RL itself.
"""

import argparse
import copy
import functools
import itertools
import sys

import torch
import torch.nn.functional as F
from megatron.core import num_microbatches_calculator as calculator

from megatron_kl.hosts import megatron_rl
from megatron_kl.settings import HostSettings
from tests.hosts import oracle
from tests.support.loops import Loop
from tests.support.models import load, logprobs

DEFAULTS = {
    "global_batch_size": 4,
    "grpo_group_size": 2,
    "grpo_iterations": 1,
    "grpo_kl_beta": 0.5,
    "grpo_prompts_per_step": 2,
    "rl_default_temperature": oracle.TEMPERATURE,
    "rl_default_top_k": -1,
    "rl_default_top_p": 0,
}
LENGTH = max(len(row["prompt_ids"] + row["response_ids"]) for row in oracle.ROWS)
TOKENS = [torch.tensor([[*row["prompt_ids"], *row["response_ids"], *[0] * LENGTH][:LENGTH]]) for row in oracle.ROWS]


def selective_log_softmax(logits, index):
    return logits.log_softmax(-1).gather(2, index[..., None])[..., 0]


def get_logprobs(model, tokens, no_grad=False):
    model.train(not no_grad)
    with torch.set_grad_enabled(not no_grad):
        logits = model(tokens, torch.arange(tokens.shape[1])[None], None)
        return selective_log_softmax(logits[:, :-1], tokens[:, 1:])


def compute_logprobs_batch(model, data_loader, trajs_batch_size, seq_length, dtype):
    return torch.cat([get_logprobs(model, tokens, no_grad=True) for (tokens,) in data_loader])


def score(model):
    return compute_logprobs_batch(model, [(tokens,) for tokens in TOKENS], len(TOKENS), LENGTH, torch.float32)


def prepare_data_for_update(model, ref_state_dict, per_step):
    old = score(model)
    policy = copy.deepcopy(model.state_dict())
    model.load_state_dict(ref_state_dict)
    reference = score(model)
    model.load_state_dict(policy)
    sizes = {"global_batch_size": per_step, "micro_batch_size": 1, "data_parallel_size": 1}
    calculator.reconfigure_num_microbatches_calculator(rank=0, rampup_batch_size=None, **sizes)
    return old, reference, policy


def calculate_grpo_loss(
    current_logprobs,
    old_logprobs,
    ref_logprobs,
    advantages,
    kl_beta,
    inference_logprobs=None,
    seq_starts=None,
    seq_lengths=None,
):
    kl = oracle.k3(current_logprobs, ref_logprobs)
    return kl_beta * kl - advantages * current_logprobs, kl


def _per_position(row, values):
    after = LENGTH - len(row["prompt_ids"]) - len(values)
    return F.pad(torch.as_tensor(values).detach().float(), (len(row["prompt_ids"]) - 1, after))[None]


def _masked_sum(mask, losses):
    return (losses * mask).sum()


class Trainer:
    """`settings` are ours. Other keywords are Megatron's arguments."""

    def __init__(self, models, settings, *, edit=None, **changes):
        sys.modules["megatron.rl.rl_utils"] = sys.modules[__name__]
        self.loop = Loop(models.reference, [], edit=edit)
        self.model = self.loop.model[0]
        self.ref_state_dict = copy.deepcopy(self.model.state_dict())
        self.loop.load(models.policy)
        self.args = argparse.Namespace(**DEFAULTS | changes)
        self.hooks = megatron_rl.install(self.args, self.loop.model, HostSettings(**settings))
        self.drops_kl = False
        self.skipped = False

    def rollout(self, *, sampler=None, meanwhile=None, per_step=None, order=range(4)):
        """Return each optimizer step's metrics. They leave the gradient in the model, and move no weight.

        Packing gives a step another number of micro-batches than the arguments show: `per_step`.
        """
        per_step = per_step or self.args.global_batch_size
        self.old, self.reference, self.policy_copy = prepare_data_for_update(self.model, self.ref_state_dict, per_step)
        self.sampler = None if sampler is None else load(sampler)
        self.logged = []  # for each step, the sum of the KL term in each of its rows
        rows = itertools.cycle(order)
        metrics = []
        for _ in range(len(TOKENS) // self.args.global_batch_size * self.args.grpo_iterations):
            self.logged.append({})
            step = functools.partial(self._train_step, samples=itertools.islice(rows, per_step))
            metrics.append(self.hooks.train_step(step, forward_step_func=self._forward)[1])
            if meanwhile is not None:
                self.loop.load(meanwhile)
        return metrics

    def _forward(self, index):
        row = oracle.ROWS[index]
        current = get_logprobs(self.model, TOKENS[index])
        drawn = None if self.sampler is None else _per_position(row, logprobs(self.sampler, row, oracle.TEMPERATURE))
        old, reference = self.old[index, None], self.reference[index, None]
        losses, kl = calculate_grpo_loss(current, old, reference, row["reward"], self.args.grpo_kl_beta, drawn)
        loss_func = functools.partial(_masked_sum, _per_position(row, row["loss_mask"]))
        self.logged[-1][index] = loss_func(kl).item()
        return -current if self.drops_kl else losses, loss_func

    def _train_step(self, forward_step_func, samples):
        self.loop.optimizer.zero_grad()
        for index in samples:
            losses, loss_func = forward_step_func(index)
            loss_func(losses).backward()
        return {}, self.skipped
