"""An RL host scores its reference without dropout, so noise in the policy's pass would count as divergence."""

import torch

from megatron_kl.distributed import groups
from megatron_kl.mcore.model.chunks import Chunks

ADVICE = (
    "The host scores its reference without that noise, so it would count as divergence even at equal weights. "
    "Switch it off, or leave out megatron-kl's KL settings."
)
# Where Megatron's, Transformer Engine's and other common modules keep a rate that they apply without nn.Dropout.
_DROPOUT_RATES = ("hidden_dropout", "attention_dropout", "dropout", "dropout_p", "dropout_prob", "drop_prob")


def refuse_known_noise(chunks: Chunks, *, in_loss: bool) -> None:
    """Raise on every rank if the model has noise. A KL in the reward comes from passes that have no dropout."""
    with groups.failing_together(chunks.world):
        source = _in_any_pass(chunks) or (_in_training(chunks) if in_loss else None)
        if source is not None:
            raise ValueError(f"the model has {source}. {ADVICE}")


def _in_any_pass(chunks: Chunks) -> str | None:
    config = chunks.config
    if config.num_moe_experts and config.moe_input_jitter_eps:
        return f"moe_input_jitter_eps {config.moe_input_jitter_eps}"
    return None


def _in_training(chunks: Chunks) -> str | None:
    config = chunks.config
    if config.num_moe_experts and "sinkhorn" in config.moe_router_load_balancing_type:
        return "the Sinkhorn router, which routes otherwise in training"
    for module in chunks.modules():
        names = ("p",) if isinstance(module, torch.nn.modules.dropout._DropoutNd) else _DROPOUT_RATES
        for name in names:
            rate = vars(module).get(name)
            if isinstance(rate, float) and rate > 0:
                return f"dropout ({type(module).__name__}.{name} is {rate:g})"
    return None
