"""This fine-tuning script for megatron.training knows nothing of the KL. It packs, and has multi-turn masks."""

import functools

import torch
from megatron.core import parallel_state
from megatron.core.enums import ModelType
from megatron.core.models import backends
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.training import argument_utils, arguments, get_args, global_vars, pretrain, training

from megatron_kl.app.model.layers import CausalAttention
from megatron_kl.rl.sequences import zigzag_positions


class Counting(torch.utils.data.Dataset):
    def __len__(self):
        return 1000

    def __getitem__(self, index):
        return (index * 7 + torch.arange(get_args().seq_length + 1)) % 50


def datasets(*_, **__):
    return Counting(), None, None


def loss_func(mask, losses):
    total, count = (losses * mask).sum(), mask.sum().int()
    return total.clone(), count, {"lm loss": torch.stack([total.detach(), count])}


def forward_step(data, model):
    tokens, length, cp = next(data), get_args().seq_length, parallel_state.get_context_parallel_group()
    bounds = torch.tensor([0, length // 4, length], dtype=torch.int32)
    training.update_seqlen_stats_from_cu_seqlens(bounds)
    _, mine = zigzag_positions(bounds, length // cp.size(), cp.size(), cp.rank())
    mask, packed = (mine % 8 > 2)[None].float(), PackedSeqParams("thd", bounds, bounds, bounds, bounds, length, length)
    losses = model(tokens[:, mine], None, None, labels=tokens[:, mine + 1], loss_mask=mask, packed_seq_params=packed)
    return losses, functools.partial(loss_func, mask)


if __name__ == "__main__":
    backends.LocalSpecProvider.core_attention = lambda _: CausalAttention
    datasets.is_distributed = True
    args = arguments.parse_and_validate_args()
    config = argument_utils.pretrain_cfg_container_from_args(args, argument_utils.gpt_config_from_args(args))
    global_vars.set_run_config(config)
    pretrain(config, datasets, ModelType.encoder_or_decoder, forward_step)
