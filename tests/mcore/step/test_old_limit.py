"""The KL to the old policy, as a metric and as a limit on the epochs."""

import pytest
import torch

from megatron_kl import KLRegularizer
from megatron_kl._support import patched
from tests.support.loops import Loop
from tests.support.models import VOCAB, load, logprobs, make_rollouts
from tests.support.ranks import on_ranks


def _k3_to_old(folder, rows, old):
    """The sum over the scored tokens, and their number."""
    policy = load(folder)
    gaps = [(logprobs(policy, row) - old(row))[torch.tensor(row["loss_mask"]).bool()] for row in rows]
    gap = torch.cat(gaps).detach()
    return (gap.exp() - 1 - gap).sum().item(), len(gap)


def _epochs(folders, rows, layout, fields, limit, wanted):
    loop = Loop(folders[0], rows, layout)
    kl = KLRegularizer(loop.model, vocab_size=VOCAB, kl_coef=0, kl_old_limit=limit)
    for _ in range(2):  # a new batch starts afresh
        loop.load(folders[0])
        minibatches = kl.prepare(**{**loop.arguments(fields=fields), "num_microbatches": [1, 1]})
        passes = 0
        for minibatch in minibatches * 3:
            loop.optimizer.zero_grad()
            kl.train(minibatch)
            passes += 1
            if kl.past_limit:
                break
            loop.load(folders[passes])  # in place of an optimizer's step
        assert passes == len(folders)
        with pytest.raises(RuntimeError, match="past kl_old_limit"):
            kl.train(minibatches[0])
        assert kl.step()["kl/old"] == pytest.approx(wanted, rel=1e-4)
    arguments = loop.arguments(fields=fields)
    kl = KLRegularizer(loop.model, vocab_size=VOCAB, ref_checkpoint=folders[0], kl_old_limit=1e-9)
    if "sampler_logprobs" in fields:  # which are stale, so the first pass is past the limit
        kl.train(*kl.prepare(**arguments))
        assert kl.past_limit
        assert kl.step(updated=False)["kl/old"] > 0.01
        with patched(loop.optimizer, zero_grad=lambda: None), pytest.raises(ValueError, match="haven't been zeroed"):
            kl.train(*kl.prepare(**loop.arguments(fields=fields)))
    with pytest.raises(ValueError, match="forward_backward"):
        kl.forward_backward(**loop.arguments())


@pytest.mark.parametrize(("ranks", "layout", "has_sampler"), [(4, {"pp": 2}, False), (2, {"cp": 2}, True)])
def test_all_ranks_leave_the_epochs_at_the_first_pass_past_the_limit(tiny, ranks, layout, has_sampler):
    folders = [tiny(num_hidden_layers=2, drift=drift) for drift in (0, 0.01, 0.02, 0.15)]
    start = load(folders[0])
    rows = [{**row, "sampler_logprobs": row["logprobs"]} for row in make_rollouts(2 * ranks, sampler=start)]

    def old(row):
        return torch.tensor(row["logprobs"]) if has_sampler else logprobs(start, row)

    halves = [rows[:ranks], rows[ranks:]] * 2
    passes = [_k3_to_old(folder, half, old) for folder, half in zip(folders, halves, strict=True)]
    *before, last = (total / count for total, count in passes)
    assert max(before) < 0.9 * last
    wanted = sum(total for total, _ in passes) / sum(count for _, count in passes)
    fields = ["loss_mask", "sampler_logprobs"] if has_sampler else ["loss_mask"]
    on_ranks(ranks, _epochs, folders, rows, layout, fields, 0.95 * last, wanted)
