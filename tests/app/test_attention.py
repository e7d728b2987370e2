"""Our own attention on packs: its values against a dense mask in float64, and what it costs."""

import itertools
import types

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from megatron_kl.rl.sequences import zigzag_positions
from tests.support.ranks import on_ranks


def _attend(group, boundaries, operands):
    """Return this rank's places in the pack, and their context."""
    from megatron.core.packed_seq_params import PackedSeqParams

    from megatron_kl.app.model.layers import CausalAttention

    size, rank = (1, 0) if group is None else (group.size(), group.rank())
    offsets = torch.tensor(boundaries)
    _, mine = zigzag_positions(offsets, len(operands[0]) // size, size, rank)
    config = types.SimpleNamespace(window_size=None)
    attention = CausalAttention(config, pg_collection=types.SimpleNamespace(cp=group)).eval()
    pack = PackedSeqParams(qkv_format="thd", cu_seqlens_q=offsets, cu_seqlens_kv=offsets)
    return mine, attention(*(x[mine] for x in operands), None, packed_seq_params=pack)[:, 0]


def _operands(tokens):
    torch.manual_seed(0)
    return [torch.randn(tokens, heads, 8, requires_grad=True) for heads in (4, 2, 2)]


def _check_values(group):
    boundaries = [0, 6, 6, 30, 42, 42]  # hosts repeat offsets, and pad behind the last
    operands = _operands(45)
    upstream = torch.randn(45, 32) * (torch.arange(45) < 42)[:, None]
    query, key, value = (x.double().repeat_interleave(4 // x.shape[1], 1) for x in operands)
    sequences = torch.bucketize(torch.arange(45), torch.tensor(boundaries), right=True)
    hidden = (sequences[:, None] != sequences) | torch.ones(45, 45, dtype=torch.bool).triu(1)
    weights = (torch.einsum("qhd,khd->hqk", query, key) / 8**0.5).masked_fill(hidden, -torch.inf).softmax(-1)
    expected = torch.einsum("hqk,khd->qhd", weights, value).flatten(1).float()

    mine, context = _attend(group, boundaries, operands)
    torch.testing.assert_close(context[mine < 42], expected[mine[mine < 42]])
    grads = torch.autograd.grad(context, operands, upstream[mine])
    for got, wanted in zip(grads, torch.autograd.grad(expected, operands, upstream), strict=True):
        if group is not None:
            dist.all_reduce(got, group=group)
        torch.testing.assert_close(got, wanted)


class _Costs(TorchDispatchMode):
    pairs = 0  # of a query and a key
    largest = 0  # storage, in bytes

    def __torch_dispatch__(self, function, _, args=(), kwargs=None):
        if "scaled_dot_product" in function.name():
            self.pairs += args[0].shape[2] * args[1].shape[2]
        result = function(*args, **(kwargs or {}))
        if torch.is_tensor(result):
            self.largest = max(self.largest, result.untyped_storage().nbytes())
        return result


def _costs(group, lengths):
    with _Costs() as costs:
        _attend(group, [0, *itertools.accumulate(lengths)], _operands(sum(lengths)))
    return costs


def _check():
    for group in (None, dist.group.WORLD):
        _check_values(group)
        one, four, long = (_costs(group, lengths) for lengths in ([300], [300] * 4, [1200]))
        assert four.pairs == 4 * one.pairs > 0
        assert max(four.largest, long.largest) <= 4 * one.largest


def test_a_pack_has_the_values_and_the_cost_of_its_sequences_with_and_without_context_parallelism():
    on_ranks(3, _check)
