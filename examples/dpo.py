"""DPO in a plain Megatron-Core loop. The reference's logprobs are computed once and stored, so no reference is kept.

torchrun --standalone --nproc-per-node 2 examples/dpo.py --reference runs/dpo/reference.pt
torchrun --standalone --nproc-per-node 2 examples/dpo.py --reference runs/dpo/reference.pt --beta 0.5
"""

import argparse
import os
from pathlib import Path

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

VOCAB = 64
LENGTH = 12
PAIRS = 64
PAIRS_IN_STEP = 16
PAIRS_IN_MICRO_BATCH = 2


def make_pairs():
    """Return tokens [pairs, 2, LENGTH + 1] and a loss mask. After a prompt of four, the chosen response counts up."""
    generator = torch.Generator().manual_seed(0)
    places = torch.arange(LENGTH + 1)
    up_and_down = torch.stack([places, 3 - (places - 3).abs()])
    tokens = (torch.randint(VOCAB, (PAIRS, 1, 1), generator=generator) + up_and_down) % VOCAB
    ends = torch.randint(6, LENGTH + 1, (PAIRS, 2, 1), generator=generator)
    return tokens.cuda(), ((places[:-1] >= 3) & (places[:-1] < ends)).cuda()


def run(kl, data, pairs, loss_of, *, forward_only=False):
    """Run this rank's share of `pairs`. `loss_of` gets their indices [n], and their responses' logprobs [n, 2]."""

    def forward_step(data_iterator, model):
        indices = next(data_iterator)
        tokens, loss_mask = (values[indices].flatten(0, 1) for values in data)
        positions = torch.arange(LENGTH, device=tokens.device).expand(len(tokens), -1)

        def loss_func(_):
            loss = loss_of(indices, kl.current.sequences.sum(kl.current.logprobs).view(-1, 2))
            return loss, {"loss": loss.detach().clone()}

        return model(tokens[:, :-1], positions, None, labels=tokens[:, 1:], loss_mask=loss_mask), loss_func

    by_rank = pairs.view(parallel_state.get_data_parallel_world_size(), -1, PAIRS_IN_MICRO_BATCH)
    micro_batches = by_rank[parallel_state.get_data_parallel_rank()]
    return kl.forward_backward(
        forward_step_func=forward_step,
        data_iterator=iter(micro_batches),
        num_microbatches=len(micro_batches),
        seq_length=LENGTH,
        micro_batch_size=2 * PAIRS_IN_MICRO_BATCH,
        forward_only=forward_only,
    )


def score_reference(kl, data):
    """Return every response's logprob [pairs, 2] under the model's present weights, on all ranks."""
    table = torch.zeros(PAIRS, 2).cuda()

    def note(indices, logprobs):
        table[indices] = logprobs
        return logprobs.new_zeros(())

    with torch.no_grad():
        run(kl, data, torch.arange(PAIRS), note, forward_only=True)
    dist.all_reduce(table, dist.ReduceOp.MIN)  # a rank that didn't score a response has 0 for it
    return table


def dpo_gradient(kl, data, pairs, *, reference, beta):
    """Add the gradient of the mean DPO loss of `pairs` to the model's, and return each micro-batch's report."""

    def dpo_loss(indices, logprobs):
        chosen, rejected = (logprobs - reference[indices]).unbind(1)
        return -torch.nn.functional.logsigmoid(beta * (chosen - rejected)).mean()

    return run(kl, data, pairs, dpo_loss)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--reference", type=Path, required=True, help="the stored logprobs; the first run writes them")
    parser.add_argument("--beta", type=float, default=0.1)
    parser.add_argument("--steps", type=int, default=40)
    args = parser.parse_args()

    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    parallel_state.initialize_model_parallel()
    torch.manual_seed(0)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    # With dropout, the stored logprobs would hold one draw of its noise for good.
    config = TransformerConfig(
        num_layers=2, hidden_size=32, num_attention_heads=4, hidden_dropout=0, attention_dropout=0
    )
    config.finalize_model_grads_func = finalize_model_grads
    model = GPTModel(config, get_gpt_layer_local_spec(), VOCAB, LENGTH).cuda()
    model = DistributedDataParallel(config, DistributedDataParallelConfig(), model)
    optimizer = get_megatron_optimizer(OptimizerConfig(lr=3e-3), [model])
    kl = KLRegularizer(model, kl_coef=0)  # it keeps no reference, and only scores
    data = make_pairs()

    if args.reference.exists():
        reference = torch.load(args.reference, map_location="cpu").cuda()
    else:
        reference = score_reference(kl, data)
        if dist.get_rank() == 0:
            args.reference.parent.mkdir(parents=True, exist_ok=True)
            torch.save(reference, args.reference)

    for step in range(args.steps):
        model.zero_grad_buffer()
        optimizer.zero_grad()
        pairs = (step * PAIRS_IN_STEP + torch.arange(PAIRS_IN_STEP)) % PAIRS
        reports = dpo_gradient(kl, data, pairs, reference=reference, beta=args.beta)
        updated, _, _ = optimizer.step()
        kl.step(updated)
        if dist.get_rank() == 0 and step % 13 == 0:
            print(f"step {step}: loss {sum(report['loss'] for report in reports) / len(reports):.4f} on rank 0")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
