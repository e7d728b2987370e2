"""Whether a model's forward pass is random."""

import torch

from megatron_kl.mcore.model.chunks import Chunks

# Where Megatron's, Transformer Engine's and other common modules keep a rate that they apply without nn.Dropout.
_DROPOUT_RATES = ("hidden_dropout", "attention_dropout", "dropout", "dropout_p", "dropout_prob", "drop_prob")


def has_noise(chunks: Chunks) -> bool:
    """Whether this rank's chunks apply dropout or router jitter in their present mode, as far as the modules tell."""
    if chunks.config.num_moe_experts and chunks.config.moe_input_jitter_eps:
        return True
    for module in (module for policy in chunks.policies for module in policy.modules() if module.training):
        names = ("p",) if isinstance(module, torch.nn.modules.dropout._DropoutNd) else _DROPOUT_RATES
        rates = [vars(module).get(name) for name in names]
        if any(isinstance(rate, float) and rate > 0 for rate in rates):
            return True
    return False
