"""This small trainer has the patch points of miles, so that the adapter's own logic is tested without a checkout.

It runs the real Megatron model on one rank, on padded pairs of samples. tests/hosts/miles_checks.py runs miles itself.
"""

import argparse
import sys

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from megatron_kl.hosts.common.megatron_checkpoints import CHECKPOINT_PATCH_POINTS
from megatron_kl.hosts.common.patch_points import Adapter
from megatron_kl.hosts.miles import hooks
from tests.hosts import oracle, slime_stand_in
from tests.hosts.slime_stand_in import _TensorBackuperNormal
from tests.support.loops import Loop

DEFAULTS = slime_stand_in.DEFAULTS | {
    "custom_convert_samples_to_train_data_path": None,
    "indep_dp": False,
    "lora_adapter_path": None,
    "multi_lora": False,
    "qkv_format": "bshd",
    "recompute_logprobs_via_prefill": False,
    "rollout_top_k": -1,
    "save": None,
    "ckpt_format": "torch_dist",
    "true_on_policy_mode": False,
}
ADAPTER = Adapter(
    "miles", tested=[], patch_points=[point for point in hooks.PATCH_POINTS if point not in CHECKPOINT_PATCH_POINTS]
)
SAMPLERS_LOGPROB = -4.9
stages = []  # of routing replay, with each scoring pass's prefix


class BaseReplayManager:
    stage = None


all_replay_managers = [BaseReplayManager()]


def slice_log_prob_with_cp(values, total_length, response_length, qkv_format, max_token_len):
    return values


def get_responses(logits, *, args, unconcat_tokens, total_lengths, response_lengths, max_seq_lens):
    for rows, tokens, length in zip(logits, unconcat_tokens, response_lengths, strict=True):
        yield rows[len(tokens) - length - 1 : len(tokens) - 1], tokens[-length:]


def calculate_log_probs_and_entropy(logits, tokens):
    return logits.log_softmax(-1).gather(1, tokens[:, None]), None


def get_log_probs_and_entropy(
    logits,
    *,
    args,
    unconcat_tokens,
    total_lengths,
    response_lengths,
    with_entropy=False,
    entropy_requires_grad=True,
    max_seq_lens=None,
):
    described = {"total_lengths": total_lengths, "response_lengths": response_lengths, "max_seq_lens": max_seq_lens}
    responses = get_responses(
        logits / args.rollout_temperature, args=args, unconcat_tokens=unconcat_tokens, **described
    )
    return {"log_probs": [calculate_log_probs_and_entropy(*response)[0][:, 0] for response in responses]}


def compute_approx_kl(log_probs, log_probs_base, kl_loss_type):
    return oracle.k3(log_probs, log_probs_base)


def _micro_batches(data_iterator):
    iterator = data_iterator[0]
    pairs = [[start, start + 1] for start in range(0, len(iterator.rollout_data["tokens"]), 2)]
    for indices in iterator.micro_batch_indices or pairs:
        yield {name: [values[index] for index in indices] for name, values in iterator.rollout_data.items()}


def _logits(model, batch):
    tokens = pad_sequence(batch["unconcat_tokens"], batch_first=True)
    return model[0](tokens, torch.arange(tokens.shape[1]).expand_as(tokens), None)


def _logprobs(args, batch, logits):
    described = {name: batch[name] for name in ("unconcat_tokens", "total_lengths", "response_lengths")}
    return get_log_probs_and_entropy(logits, args=args, **described)["log_probs"]


def initialize_model_and_optimizer(args, role="actor"):
    if args.lora_adapter_path:
        load_lora_adapter(args.lora_adapter_path)
    return (args.loop.model,)


@torch.no_grad()
def forward_only(args, model, data_iterator, num_microbatches, store_prefix=""):
    stages.append((store_prefix, all_replay_managers[0].stage))
    values = [each for batch in _micro_batches(data_iterator) for each in _logprobs(args, batch, _logits(model, batch))]
    return {f"{store_prefix}log_probs": values}


def compute_advantages_and_returns(args, rollout_data):
    pairs = zip(rollout_data["rewards"], rollout_data["response_lengths"], strict=True)
    rollout_data["advantages"] = [reward * torch.ones(length) for reward, length in pairs]


def _policy_loss(args, batch, logits):
    values = torch.cat(_logprobs(args, batch, logits))
    names = ("advantages", "ref_log_probs", "log_probs", "loss_masks")
    advantages, reference, old, mask = (torch.cat(batch[name]) for name in names)
    kl = compute_approx_kl(values, reference, kl_loss_type=args.kl_loss_type)
    mismatch = compute_approx_kl(torch.full_like(old, SAMPLERS_LOGPROB), old, kl_loss_type="k3")
    return ((args.kl_loss_coef * kl - advantages * values) * mask).sum(), (mismatch * mask).sum().item()


def loss_function(args, batch, logits):
    if args.recompute_loss_function:
        return checkpoint(_policy_loss, args, batch, logits, use_reentrant=True)
    return _policy_loss(args, batch, logits)


def train_one_step(args, model, data_iterator, opt_param_scheduler):
    """It leaves the gradient in the model, and moves no weight."""
    args.loop.optimizer.zero_grad()
    total = 0.0
    for batch in _micro_batches(data_iterator):
        loss, mismatch = loss_function(args, batch, _logits(model, batch))
        loss.backward()
        total += mismatch
    opt_param_scheduler.num_steps += not args.skips_step
    return {"mismatch": total}, 0.0, None


def train(rollout_id, args, model, data_iterator):
    return train_one_step(args, model, data_iterator, argparse.Namespace(num_steps=0))[0]


def save(non_persistent_ckpt=False):
    """Return the state that Megatron's save would get from us."""
    return ADAPTER.hooks.state


def _is_adapter_param_name(name):
    """Every weight counts as an adapter's."""
    return True


def save_lora_checkpoint(save_dir, iteration=None):
    pass


def load_lora_adapter(adapter_path):
    return True, 0


class Actor:
    """`settings` is the YAML file's mapping. Other keywords are miles's arguments."""

    def __init__(self, models, settings, **changes):
        for point in ADAPTER.patch_points:
            sys.modules[point.module] = sys.modules[__name__]
        self.loop = Loop(models.policy, [])
        self.policy = models.policy
        self.args = argparse.Namespace(**DEFAULTS | changes, megatron_kl=settings, loop=self.loop, skips_step=False)
        self.hooks = hooks.MilesHooks(self.args)
        ADAPTER.install(self.hooks)
        initialize_model_and_optimizer(self.args)
        self.backups = _TensorBackuperNormal(self.loop.model[0])
        self.loop.load(models.policy if self.args.lora_adapter_path else models.reference)
        self.backups.backup("ref")

    def rollout(self, number=0, *, rows=oracle.ROWS):
        tokens = [torch.tensor(row["prompt_ids"] + row["response_ids"]) for row in rows]
        self.data = data = {
            "tokens": tokens,
            "unconcat_tokens": tokens,
            "total_lengths": list(map(len, tokens)),
            "response_lengths": [len(row["response_ids"]) for row in rows],
            "loss_masks": [torch.tensor(row["loss_mask"], dtype=torch.int32) for row in rows],
            "rewards": [row["reward"] for row in rows],
            "prompt": [row.get("source") for row in rows],
        }
        iterators = [argparse.Namespace(rollout_data=data, micro_batch_indices=None, micro_batch_size=2)]
        all_replay_managers[0].stage = "fallthrough"
        self.backups.restore("ref")
        data |= forward_only(self.args, self.loop.model, iterators, [len(rows) // 2], store_prefix="ref_")
        all_replay_managers[0].stage = "record"
        self.loop.load(self.policy)
        data |= forward_only(self.args, self.loop.model, iterators, [len(rows) // 2])
        compute_advantages_and_returns(self.args, data)
        self.metrics = train(number, self.args, self.loop.model, iterators)
        return torch.cat(data["ref_log_probs"])[torch.cat(data["loss_masks"]).bool()].double()
