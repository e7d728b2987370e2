"""Run a pre-training script without the plugin, with a divergence to the first weights added to each token's loss.

float64_divergence.py {full,forward,jsd} SCRIPT ARGUMENTS...
"""

import runpy
import sys

import torch
import torch.nn.functional as F

from megatron_kl import cpu

COEF = 20
BETA = 0.1


def divergence(name, log_p, log_q):
    if name == "full":
        return (log_p.exp() * (log_p - log_q)).sum(-1)
    if name == "forward":
        return (log_q.exp() * (log_q - log_p)).sum(-1)
    log_m = (BETA * log_q.exp() + (1 - BETA) * log_p.exp()).log()
    return (BETA * log_q.exp() * (log_q - log_m) + (1 - BETA) * log_p.exp() * (log_p - log_m)).sum(-1)


def add_to_the_loss(name):
    """It is taken by float64 autograd on the gathered logits."""
    from megatron.core.models.gpt import GPTModel

    stock = GPTModel.forward
    first = []

    def exchange_weights(model):
        for parameter, other in zip(model.parameters(), first, strict=True):
            values = parameter.data.clone()
            parameter.data.copy_(other)
            other.copy_(values)

    def forward(model, *args, labels, **kwargs):
        def logprobs():
            return stock(model, *args, **kwargs, runtime_gather_output=True).double().log_softmax(-1)

        if not first:
            first.extend(parameter.data.clone() for parameter in model.parameters())
        exchange_weights(model)
        with torch.no_grad():
            log_q = logprobs()
        exchange_weights(model)
        log_p = logprobs()
        return (F.nll_loss(log_p.mT, labels, reduction="none") + COEF * divergence(name, log_p, log_q)).float()

    GPTModel.forward = forward


if __name__ == "__main__":
    cpu.enable()
    cpu.enable_megatron_lm()
    add_to_the_loss(sys.argv[1])
    sys.argv = sys.argv[2:]
    runpy.run_path(sys.argv[0], run_name="__main__")
