"""Test the part of slime's adapter that needs no slime, on the real Megatron and against transformers in float64."""

import argparse

import pytest
import torch
import torch.nn.functional as F

from megatron_kl.hosts.slime import head
from megatron_kl.settings import HostSettings
from tests.support.loops import Loop
from tests.support.models import VOCAB, load
from tests.support.ranks import on_ranks

TOKENS = torch.tensor([5, 9, 3, 70, 1, 8, 2, 2, 66, 4, 9, 1])
SAMPLES = {"total_lengths": [7, 5], "response_lengths": [4, 3]}
# For the labels 70, 1, 8, 2 and 4, 9, 1. Some sets are empty, lack their label or repeat an id.
SETS = [[[70, 3, 99], [], [8], [60, 5]], [[4, 80, 4, 80], [0, 9, 100], []]]
ROWS = [2, 3, 4, 5, 8, 9, 10]


def shifted(samples):
    """Return slime's labels without context parallelism."""
    return torch.cat([F.pad(sample[1:], (0, 1)) for sample in samples])


def replay(lay_out=shifted, **changes):
    ids = [torch.tensor([each for kept in sample for each in kept], dtype=torch.int32) for sample in SETS]
    offsets = [torch.tensor([0, *map(len, sample)]).cumsum(0).tolist() for sample in SETS]
    return head.TopPReplay(**{"token_ids": ids, "offsets": offsets, **SAMPLES, **changes}, lay_out=lay_out)


def test_each_set_follows_its_label_into_any_layout():
    order = torch.tensor([10, 11, 2, 0, 9, 5])

    def a_ranks_part(samples):
        return F.pad(shifted(samples)[order], (0, 1))

    ids, offsets = replay(a_ranks_part).keep_sets(a_ranks_part(TOKENS.split(SAMPLES["total_lengths"])))
    found = [set(kept.tolist()) for kept in ids.split(offsets.diff().tolist())]
    assert found == [{1}, {0}, {70, 3, 99}, {9}, {0, 9, 100}, {2, 60, 5}, {0}]


@pytest.mark.parametrize("wrong", [[0, 4, 7], [1, 4, 7, 7], [0, 4, 6, 6], [0, 5, 4, 7], []])
def test_offsets_that_do_not_fit_are_refused(wrong):
    with pytest.raises(ValueError, match="don't fit its 3 response tokens"):
        replay(offsets=[[0, 3, 3, 4, 6], wrong]).keep_sets(TOKENS)


def _replayed(folder):
    from megatron.core.distributed import finalize_model_grads

    from megatron_kl.mcore.head.deferred import DeferredHead

    loop = Loop(folder, [], {"tp": 2, "sequence_parallel": True})
    deferred = DeferredHead(loop.chunks, HostSettings(), vocab_size=VOCAB)
    labels = shifted(TOKENS.split(SAMPLES["total_lengths"]))
    mask = torch.zeros(1, len(TOKENS)).index_fill(1, torch.tensor(ROWS), 1)
    weights = torch.linspace(-1, 2, len(ROWS))
    # With a KL in the reward no token is masked, and without an entropy the head needs only the sets' rows.
    for kl_coef, with_entropy in [(0.0, True), (0.1, False)]:
        args = argparse.Namespace(kl_coef=kl_coef, rollout_temperature=0.7)
        loop.optimizer.zero_grad()
        with deferred.holding_back():
            stand_in = loop.model[0](TOKENS[None], torch.arange(len(TOKENS))[None], None, loss_mask=mask)
            logprobs, entropy = head.score(
                deferred, args, replay(), stand_in[0], labels, with_entropy=with_entropy, with_entropy_grad=True
            )
        ours = logprobs[ROWS, 0] + (entropy[ROWS] if with_entropy else 0)
        (weights * ours).sum().backward()
        finalize_model_grads(loop.model)

        oracle = load(folder)
        logits = oracle(TOKENS[None]).logits[0, ROWS] / 0.7
        rows = zip(logits, labels[ROWS].tolist(), SETS[0] + SETS[1], strict=True)
        wanted = torch.stack([row[label] - row[list({label, *kept})].logsumexp(0) for row, label, kept in rows])
        wanted = wanted + with_entropy * torch.distributions.Categorical(logits=logits).entropy()
        (weights * wanted).sum().backward()
        torch.testing.assert_close(ours.double(), wanted, rtol=0, atol=2e-5)
        assert logprobs[[3, 4, 10], 0].tolist() == [0, 0, 0]
        loop.check_grads(oracle)


def test_top_p_replay_at_tp2_with_the_whole_vocabularys_entropy(tiny):
    on_ranks(2, _replayed, tiny())
