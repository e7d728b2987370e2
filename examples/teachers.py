"""Distil in a plain Megatron-Core loop: from two teachers by domain, or from the model itself with a hint.

torchrun --standalone --nproc-per-node 2 examples/teachers.py domains
torchrun --standalone --nproc-per-node 2 examples/teachers.py hint

The task is to go on counting, up or down. The script first teaches its teachers that.
"""

import argparse
import os

import torch
import torch.distributed as dist

import megatron_kl.cpu

megatron_kl.cpu.enable()  # lets Megatron run without a GPU, and does nothing with one

from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.transformer import TransformerConfig

from megatron_kl import KLRegularizer

NUMBERS = 8
UP, DOWN, START = NUMBERS, NUMBERS + 1, NUMBERS + 2  # the tokens of a prompt
LENGTH = 5
ROWS = 32
STEPS = 100


def two_teachers():
    """One teacher only counts up, and a larger one only down. The student learns each from the right one."""
    up = taught(make_model(32), lambda: inputs([UP], counting(1)))
    down = taught(make_model(48), lambda: inputs([DOWN], counting(-1)))
    student = make_model(32)
    domains = {"up": {"ref_model": up}, "down": {"ref_model": down, "kl_coef": 2.0}}
    kl = KLRegularizer(student, kl_coef=1.0, kl_estimator="forward", domains=domains)

    def next_batch():
        is_down = torch.randint(2, (ROWS, 1))
        batch = inputs([UP + is_down], counting(1 - 2 * is_down))
        return {**batch, "domain_ids": is_down.cuda().expand_as(batch["labels"])}

    distil(student, kl, next_batch)


def hint():
    """The model counts down only when it is told to. It learns from its own start to do so untold."""

    def told():
        is_down = torch.randint(2, (ROWS, 1))
        return inputs([UP + is_down, START], counting(1 - 2 * is_down))

    def next_batch():
        runs = counting(-1)
        return {**inputs([START], runs), "ref_inputs": inputs([DOWN, START], runs)}

    model = taught(make_model(32), told)
    distil(model, KLRegularizer(model, kl_coef=1.0, kl_estimator="forward"), next_batch)


def counting(stride):
    return (torch.randint(NUMBERS, (ROWS, 1)) + stride * torch.arange(LENGTH)) % NUMBERS


def inputs(prompt, runs):
    """Return the model's keywords. A run's first number is given, and the others are scored."""
    tokens = torch.cat([*(torch.as_tensor(token).expand(ROWS, 1) for token in prompt), runs], 1).cuda()
    positions = torch.arange(tokens.shape[1] - 1).expand(ROWS, -1).cuda()
    batch = {"input_ids": tokens[:, :-1], "position_ids": positions, "attention_mask": None}
    return {**batch, "labels": tokens[:, 1:], "loss_mask": positions >= len(prompt)}


def make_model(hidden_size):
    sizes = {"num_layers": 1, "hidden_size": hidden_size, "num_attention_heads": 4}
    config = TransformerConfig(**sizes, hidden_dropout=0, attention_dropout=0, init_method_std=0.1)
    config.finalize_model_grads_func = finalize_model_grads
    model = GPTModel(config, get_gpt_layer_local_spec(), vocab_size=16, max_sequence_length=16).cuda()
    model = DistributedDataParallel(config, DistributedDataParallelConfig(), model)
    model.broadcast_params()
    return model


def schedule(batch, *, cross_entropy):
    """Return the keywords of Megatron's schedule. With a `cross_entropy` of 0, the KL is the whole loss."""

    def forward_step(data, model):
        return model(**next(data)), lambda losses: (cross_entropy * losses.mean(), {})

    sizes = {"num_microbatches": 1, "seq_length": batch["labels"].shape[1], "micro_batch_size": ROWS}
    return {"forward_step_func": forward_step, "data_iterator": iter([batch]), **sizes}


def train(model, kl, next_batch, *, cross_entropy):
    optimizer = get_megatron_optimizer(OptimizerConfig(lr=1e-2), [model])
    for _ in range(STEPS):
        model.zero_grad_buffer()
        optimizer.zero_grad()
        kl.forward_backward(**schedule(next_batch(), cross_entropy=cross_entropy))
        updated, _, _ = optimizer.step()
        kl.step(updated)


def taught(model, next_batch):
    train(model, KLRegularizer(model, kl_coef=0), next_batch, cross_entropy=1)
    return model


def distil(model, kl, next_batch):
    held_out = next_batch()
    before = kl.evaluate(**schedule(held_out, cross_entropy=0))
    train(model, kl, next_batch, cross_entropy=0)
    after = kl.evaluate(**schedule(held_out, cross_entropy=0))
    for name in before:
        if name.endswith("mean") and dist.get_rank() == 0:
            print(f"{name}: {before[name]:.4f} before, {after[name]:.4f} after")


def main():
    recipes = {"domains": two_teachers, "hint": hint}
    parser = argparse.ArgumentParser()
    parser.add_argument("recipe", choices=recipes)
    recipe = recipes[parser.parse_args().recipe]

    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    parallel_state.initialize_model_parallel()
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    torch.manual_seed(dist.get_rank())
    recipe()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
