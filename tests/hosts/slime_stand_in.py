"""This small trainer has the patch points of slime, so that the adapter's own logic is tested without a checkout.

It runs the real Megatron model on one rank, one sample at a time. tests/hosts/slime_driver.py runs slime itself.
"""

import argparse
import collections
import os
import sys

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from megatron_kl.hosts.common.megatron_checkpoints import CHECKPOINT_PATCH_POINTS
from megatron_kl.hosts.common.patch_points import Adapter
from megatron_kl.hosts.slime import hooks
from tests.hosts import oracle
from tests.support.loops import Loop
from tests.support.models import load, logprobs

DEFAULTS = {
    "advantage_estimator": "grpo",
    "allgather_cp": False,
    "custom_advantage_function_path": None,
    "kl_coef": 0.0,
    "kl_loss_coef": 0.5,
    "kl_loss_type": "k3",
    "loss_type": "policy_loss",
    "recompute_loss_function": False,
    "rollout_temperature": oracle.TEMPERATURE,
    "rollout_top_p": 1.0,
    "use_kl_loss": True,
}
ADAPTER = Adapter(
    "slime", tested=[], patch_points=[point for point in hooks.PATCH_POINTS if point not in CHECKPOINT_PATCH_POINTS]
)
stages = []  # of routing replay, with each scoring pass's prefix


def slice_log_prob_with_cp(values, total_length, response_length):
    return values


def _build_shifted_tokens(T, device, unconcat_tokens, total_lengths, response_lengths, allgather_cp):
    return F.pad(unconcat_tokens[0][1:], (0, 1))


def calculate_log_probs_and_entropy(logits, tokens, *, with_entropy, with_entropy_grad):
    return logits.log_softmax(-1).gather(1, tokens[:, None]), None


def get_log_probs_and_entropy(
    logits,
    *,
    args,
    unconcat_tokens,
    total_lengths,
    response_lengths,
    with_entropy=False,
    top_p_token_ids=None,
    top_p_token_offsets=None,
):
    labels = _build_shifted_tokens(None, None, unconcat_tokens, total_lengths, response_lengths, False)
    values, _ = calculate_log_probs_and_entropy(
        logits[0] / args.rollout_temperature, labels, with_entropy=False, with_entropy_grad=False
    )
    return None, {"log_probs": [values[-response_lengths[0] - 1 : -1, 0]]}


def compute_approx_kl(log_probs, log_probs_base, kl_loss_type, importance_ratio=None):
    return oracle.k3(log_probs, log_probs_base)


def _micro_batches(data_iterator):
    data = data_iterator[0].rollout_data
    return [
        {name: [values[index]] for name, values in data.items()} for (index,) in data_iterator[0].micro_batch_indices
    ]


def _logits(model, batch):
    (tokens,), (mask,) = batch["unconcat_tokens"], batch["loss_masks"]
    whole_mask = F.pad(mask, (len(tokens) - len(mask) - 1, 1))
    return model[0](tokens[None], torch.arange(len(tokens))[None], None, loss_mask=whole_mask[None])


def _logprobs(args, batch, logits):
    described = {name: batch[name] for name in ("unconcat_tokens", "total_lengths", "response_lengths")}
    return get_log_probs_and_entropy(logits, args=args, **described)[1]["log_probs"][0]


def initialize_model_and_optimizer(args, role="actor"):
    return (args.loop.model,)


def forward_only(args, model, data_iterator, num_microbatches, store_prefix=""):
    assert sum(num_microbatches) == len(data_iterator[0].micro_batch_indices)
    stages.append((store_prefix, os.environ["ROUTING_REPLAY_STAGE"]))
    model[0].eval()
    with torch.no_grad():
        values = [_logprobs(args, batch, _logits(model, batch)) for batch in _micro_batches(data_iterator)]
    model[0].train()
    return {f"{store_prefix}log_probs": values}


def compute_advantages_and_returns(args, rollout_data):
    rollout_data["advantages"] = [
        reward * torch.ones(length)
        for reward, length in zip(rollout_data["rewards"], rollout_data["response_lengths"], strict=True)
    ]
    if args.kl_coef and args.custom_advantage_function_path is None:
        pairs = zip(rollout_data["log_probs"], rollout_data["ref_log_probs"], strict=True)
        for advantages, pair in zip(rollout_data["advantages"], pairs, strict=True):
            advantages -= args.kl_coef * compute_approx_kl(*pair, kl_loss_type=args.kl_loss_type)


def _policy_loss(args, batch, logits):
    values = _logprobs(args, batch, logits)
    losses = -batch["advantages"][0] * values
    if args.use_kl_loss:
        kl = compute_approx_kl(values, batch["ref_log_probs"][0], kl_loss_type=args.kl_loss_type)
        if args.loss_type == "policy_loss":
            losses = losses + args.kl_loss_coef * kl
    return (losses * batch["loss_masks"][0]).sum()


def loss_function(args, batch, logits):
    if args.recompute_loss_function:
        return checkpoint(_policy_loss, args, batch, logits, use_reentrant=False)
    return _policy_loss(args, batch, logits)


def train_one_step(args, model, data_iterator):
    """It leaves the gradient in the model, and moves no weight."""
    args.loop.optimizer.zero_grad()
    total = 0.0
    for batch in _micro_batches(data_iterator):
        loss = loss_function(args, batch, _logits(model, batch))
        loss.backward()
        total += loss.item()
    return {"loss": total}, args.grad_norm


def train(rollout_id, args, model, data_iterator):
    return train_one_step(args, model, data_iterator)[0]


class _TensorBackuperNormal:
    """It keeps weights on the host, by tag, and lists the tags that it has copied back into the model."""

    def __init__(self, model):
        self._model = model
        self._backups = collections.defaultdict(dict)
        self.uploads = []

    def get(self, tag):
        return self._backups[tag]

    def backup(self, tag):
        self._backups[tag].update({name: each.detach().clone() for name, each in self._model.named_parameters()})

    def restore(self, tag):
        self.uploads.append(tag)
        for name, parameter in self._model.named_parameters():
            parameter.data.copy_(self._backups[tag][name])


class Actor:
    """`settings` is the YAML file's mapping. Other keywords are slime's arguments."""

    def __init__(self, models, settings, *, edit=None, resumed_from=None, **changes):
        for point in ADAPTER.patch_points:
            sys.modules[point.module] = sys.modules[__name__]
        self.loop = Loop(models.policy, [], edit=edit)
        self.policy = models.policy
        self.args = argparse.Namespace(**DEFAULTS | changes, megatron_kl=settings, loop=self.loop, grad_norm=1.0)
        self.hooks = hooks.SlimeHooks(self.args)
        self.hooks.resumed_from = resumed_from
        ADAPTER.install(self.hooks)
        initialize_model_and_optimizer(self.args)
        self.backups = _TensorBackuperNormal(self.loop.model[0])
        self.loop.load(models.reference)
        self.backups.backup("ref")

    def rollout(self, number=0, *, sampler=None, old_policy=True, rows=oracle.ROWS, before_training=None):
        """`old_policy` is False to skip that pass, or else the folder of other weights for it."""
        tokens = [torch.tensor(row["prompt_ids"] + row["response_ids"]) for row in rows]
        data = {
            "tokens": tokens,
            "unconcat_tokens": tokens,
            "total_lengths": list(map(len, tokens)),
            "response_lengths": [len(row["response_ids"]) for row in rows],
            "loss_masks": [torch.tensor(row["loss_mask"]) for row in rows],
            "rewards": [row["reward"] for row in rows],
        }
        if "source" in rows[0]:
            data["source_names"] = [row["source"] for row in rows]
        if sampler is not None:
            model = load(sampler)
            data["rollout_log_probs"] = [logprobs(model, row, oracle.TEMPERATURE).detach().float() for row in rows]
        data_iterator = [
            argparse.Namespace(rollout_data=data, micro_batch_indices=[[index] for index in range(len(rows))])
        ]
        os.environ["ROUTING_REPLAY_STAGE"] = "fallthrough"
        self.backups.restore("ref")
        data |= forward_only(self.args, self.loop.model, data_iterator, [len(rows)], store_prefix="ref_")
        os.environ["ROUTING_REPLAY_STAGE"] = "record"
        if old_policy:
            self.loop.load(self.policy if old_policy is True else old_policy)
            data |= forward_only(self.args, self.loop.model, data_iterator, [len(rows)])
        self.loop.load(self.policy)
        compute_advantages_and_returns(self.args, data)
        if before_training is not None:
            before_training(data)
        self.metrics = train(number, self.args, self.loop.model, data_iterator)
        interval = getattr(self.args, "ref_update_interval", None)
        if interval and (number + 1) % interval == 0:
            self.backups.backup("ref")
        self.data = data
        mask = torch.cat(data["loss_masks"]).bool()
        return {name: torch.cat(data[name])[mask].double() for name in ("ref_log_probs", "advantages")}
