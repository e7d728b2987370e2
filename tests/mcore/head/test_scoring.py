"""A head takes and returns [b, s], while the model's activations are [s, b]."""

import itertools

import pytest
import torch

from megatron_kl.settings import KLSettings
from tests.support.loops import Loop
from tests.support.models import VOCAB
from tests.support.ranks import on_ranks


def _picks(folder):
    from megatron_kl.mcore.head.head import Head
    from megatron_kl.mcore.head.operands import Operands
    from megatron_kl.ops.request import Request

    head = Head(Loop(folder, []).chunks, KLSettings(), vocab_size=VOCAB)
    torch.manual_seed(0)
    hidden, weight, ids = torch.randn(5, 3, 8), torch.randn(128, 8), torch.randint(VOCAB, (3, 5, 2))
    p = (hidden @ weight[:VOCAB].T).transpose(0, 1).double().log_softmax(-1)
    labels = ids[..., 0]
    sets = [
        [(label + 7 * i) % VOCAB for i in range(token % 4)] for token, label in enumerate(labels.flatten().tolist())
    ]
    offsets = torch.tensor([0, *itertools.accumulate(map(len, sets))])
    keep_ids = torch.tensor(list(itertools.chain(*sets)))
    request = Request(labels=labels, temperature=1.0, ids=ids, top_k=3, keep_ids=keep_ids, keep_offsets=offsets)
    masses = torch.stack(
        [(row[kept] if kept else row).logsumexp(0) for row, kept in zip(p.flatten(0, 1), sets, strict=True)]
    )

    for given in (Operands(hidden=hidden, weight=weight), hidden @ weight.T):
        scores = head.score(given, request)
        torch.testing.assert_close(scores.logprobs, (p.gather(-1, ids)[..., 0] - masses.view(3, 5)).float())
        torch.testing.assert_close(scores.id_logprobs, p.gather(-1, ids).float())
        torch.testing.assert_close(scores.top_logprobs, p.topk(3).values.float())
        assert torch.equal(scores.top_ids, p.topk(3).indices)

    falling = offsets.clone()
    falling[3] = 0
    for wrong in (offsets[1:], offsets + 1, 2 * offsets, falling):
        with pytest.raises(ValueError, match="keep_offsets"):
            head.score(hidden @ weight.T, request._replace(keep_offsets=wrong))


def test_ids_top_k_and_keep_sets_are_in_the_labels_order(tiny):
    on_ranks(1, _picks, tiny(num_hidden_layers=2))
