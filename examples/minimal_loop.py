"""A plain Megatron-Core fine-tuning loop. The lines marked `# KL` add an adaptive KL to the starting weights.

torchrun --standalone --nproc-per-node 4 examples/minimal_loop.py
"""

import os
from functools import partial

import torch

import megatron_kl.cpu

megatron_kl.cpu.enable()  # lets Megatron run without a GPU, and does nothing with one

from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.transformer import TransformerConfig

from megatron_kl import KLRegularizer  # KL

VOCAB = 64
LENGTH = 16
MICRO_BATCH = 8


def batches():
    """Runs of consecutive tokens. The first four positions are a prompt, with no loss."""
    generator = torch.Generator().manual_seed(parallel_state.get_data_parallel_rank())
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


def main():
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
    # The data wasn't sampled from the model, so only the exact KL is a KL here.
    kl = KLRegularizer(model, kl_estimator="full", kl_coef=3.0, kl_target=0.05)  # KL

    data = batches()
    for step in range(150):
        model.zero_grad_buffer()
        optimizer.zero_grad()
        reports = kl.forward_backward(  # KL: was get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=data,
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
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
