"""Fine-tune in a plain Megatron-Core loop. The lines marked `# KL` add an adaptive KL to the starting weights.

torchrun --standalone --nproc-per-node 4 examples/minimal_loop.py --steps 75 --save runs/half
torchrun --standalone --nproc-per-node 4 examples/minimal_loop.py --load runs/half
"""

import argparse
import os
from functools import partial
from pathlib import Path

import torch

import megatron_kl.cpu

megatron_kl.cpu.enable()  # lets Megatron run without a GPU, and does nothing with one

from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.transformer import TransformerConfig

from megatron_kl import KLRegularizer  # KL

VOCAB = 64
LENGTH = 16
MICRO_BATCH = 8


def batches(step):
    """Make runs of consecutive tokens. The first four positions are a prompt, with no loss."""
    seed = step * parallel_state.get_data_parallel_world_size() + parallel_state.get_data_parallel_rank()
    generator = torch.Generator().manual_seed(seed)
    positions = torch.arange(LENGTH).expand(MICRO_BATCH, -1)
    while True:
        tokens = (torch.randint(VOCAB, (MICRO_BATCH, 1), generator=generator) + positions) % VOCAB
        yield tokens.cuda(), positions.cuda(), ((tokens + 1) % VOCAB).cuda(), (positions >= 4).cuda()


def loss_func(loss_mask, losses):
    total = (losses * loss_mask).sum()
    count = loss_mask.sum().int()
    return total, count, {"lm loss": total.detach() / count}


def forward_step(data_iterator, model):
    tokens, positions, labels, loss_mask = next(data_iterator)
    hidden_future = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool, device=tokens.device).triu(1)
    losses = model(tokens, positions, hidden_future, labels=labels, loss_mask=loss_mask)  # KL
    return losses, partial(loss_func, loss_mask)


def sharded_state(model, kl):
    return {"model": model.module.sharded_state_dict(), "kl": kl.sharded_state_dict()}  # KL


def save(folder, *, model, optimizer, kl, step):
    folder.mkdir(parents=True, exist_ok=True)
    dist_checkpointing.save({**sharded_state(model, kl), "step": step}, str(folder))
    torch.save(optimizer.state_dict(), folder / f"optimizer_{torch.distributed.get_rank()}.pt")


def load(folder, *, model, optimizer, kl):
    """Return the step to go on from."""
    loaded = dist_checkpointing.load(sharded_state(model, kl), str(folder))
    model.module.load_state_dict(loaded["model"])
    optimizer.load_state_dict(torch.load(folder / f"optimizer_{torch.distributed.get_rank()}.pt"))
    kl.load_state_dict(loaded["kl"])  # KL: without this, the loaded weights would become the reference
    return loaded["step"]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--load", type=Path, help="go on from this checkpoint")
    parser.add_argument("--save", type=Path, help="a new folder for a checkpoint of the last step")
    args = parser.parse_args()

    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    torch.distributed.init_process_group("nccl")
    size = torch.distributed.get_world_size()
    tp = 2 if size % 2 == 0 else 1
    pp = 2 if size % 4 == 0 else 1
    parallel_state.initialize_model_parallel(tp, pp)
    tensor_parallel.model_parallel_cuda_manual_seed(0)

    layout = {"tensor_model_parallel_size": tp, "pipeline_model_parallel_size": pp, "pipeline_dtype": torch.float32}
    config = TransformerConfig(
        num_layers=2, hidden_size=32, num_attention_heads=4, hidden_dropout=0, attention_dropout=0, **layout
    )
    config.finalize_model_grads_func = finalize_model_grads
    first = parallel_state.is_pipeline_first_stage()
    last = parallel_state.is_pipeline_last_stage()
    model = GPTModel(config, get_gpt_layer_local_spec(), VOCAB, LENGTH, pre_process=first, post_process=last).cuda()
    model = DistributedDataParallel(config, DistributedDataParallelConfig(), model)
    optimizer = get_megatron_optimizer(OptimizerConfig(lr=1e-3), [model])
    kl = KLRegularizer(model, kl_coef=3.0, kl_target=0.05)  # KL

    start = load(args.load, model=model, optimizer=optimizer, kl=kl) if args.load else 0
    for step in range(start, args.steps):
        model.zero_grad_buffer()
        optimizer.zero_grad()
        reports = kl.forward_backward(  # KL: was get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=batches(step),
            model=model,
            num_microbatches=2,
            seq_length=LENGTH,
            micro_batch_size=MICRO_BATCH,
        )
        updated, _, _ = optimizer.step()
        metrics = kl.step(updated)  # KL
        if torch.distributed.get_rank() == size - 1 and step % 15 == 14:
            loss = reports[0]["lm loss"].item()
            print(f"step {step}: lm loss {loss:.3f}, KL {metrics['kl/mean']:.4f}, coefficient {metrics['kl/coef']:.3f}")
    if args.save:
        save(args.save, model=model, optimizer=optimizer, kl=kl, step=args.steps)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
