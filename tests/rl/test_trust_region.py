"""The masks by KL and the dual clip, against their definitions. tests/rl/test_against_verl.py has verl's."""

import itertools
import math

import pytest
import torch
import torch.distributed as dist

from megatron_kl import clipped_policy_loss, sequence_kl_mask, token_kl_mask
from megatron_kl.rl.sequences import Sequences
from tests.support.ranks import on_ranks

LIMITS = {"mean": 0.05, "sum": 0.4, "max": 0.25}


def _sequences(lengths):
    """Return logprobs, old logprobs and a mask for each. One has no scored token, and one an impossible token."""
    generator = torch.Generator().manual_seed(0)
    rows = []
    for index, length in enumerate(lengths):
        old = -2 - torch.rand(length, generator=generator)
        new = old + (0.1, 0.5, 0.3)[index % 3] * torch.randn(length, generator=generator)
        mask = (torch.rand(length, generator=generator) < 0.8) & (index != 2)
        if index == len(lengths) - 2:
            new[1], mask[1] = -math.inf, True
        rows.append((new.masked_fill(~mask, math.nan), old, mask))
    return rows


def _expected(new, old, mask, reduction):
    k3 = [math.expm1(r) - r for r in (new.double() - old.double())[mask].tolist()] or [0.0]
    reduced = {"mean": sum(k3) / len(k3), "sum": sum(k3), "max": max(k3)}[reduction]
    return mask & (reduced <= LIMITS[reduction])


def _masks_in_each_layout():
    rank, size = dist.get_rank(), dist.get_world_size()

    def mine(values):
        pieces = values.chunk(2 * size)
        return values if size == 1 else torch.cat([pieces[rank], pieces[-1 - rank]])

    for packed, reduction in itertools.product((False, True), LIMITS):
        lengths = [8, 4, 12, 16, 4, 8, 20, 8, 12, 4, 8, 8] if packed else [12] * 12
        rows = _sequences(lengths)
        rows = [(*row, _expected(*row, reduction)) for row in rows]
        assert 3 <= sum(row[3].any() for row in rows) <= 9
        columns = [[mine(values) for values in column] for column in zip(*rows, strict=True)]
        new, old, mask, expected = (torch.cat(parts)[None] if packed else torch.stack(parts) for parts in columns)
        boundaries = torch.tensor([0, *itertools.accumulate(lengths)]) if packed else None
        sequences = Sequences(new, boundaries, dist.group.WORLD)
        keep = sequence_kl_mask(new, old, LIMITS[reduction], mask=mask, sequences=sequences, reduction=reduction)
        assert torch.equal(keep, expected), (packed, reduction)


@pytest.mark.parametrize("cp", [1, 2])
def test_a_sequence_is_judged_as_a_whole_when_packed_or_split(cp):
    on_ranks(cp, _masks_in_each_layout)


def test_the_binary_kl_is_that_of_two_outcomes():
    new, old = torch.rand(2, 500, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    exact = torch.distributions.kl_divergence(torch.distributions.Bernoulli(old), torch.distributions.Bernoulli(new))
    assert torch.equal(token_kl_mask(new.log(), old.log(), 0.2, estimator="binary"), exact <= 0.2)


@pytest.mark.parametrize("estimator", ["binary", "k2", "k3"])
def test_certain_tokens_and_nan_are_kept_and_impossible_ones_dropped(estimator):
    new, old = torch.tensor([[0, 0, 1e-6, math.nan, -math.inf], [0, -1e-4, 0, -1, -1]])
    assert token_kl_mask(new, old, 0.01, estimator=estimator).tolist() == [True, True, True, True, False]


def test_bad_arguments_are_refused():
    x = torch.zeros(2, 3)
    rows = {"mask": x == 0, "sequences": None}
    for call, message in [
        (lambda: token_kl_mask(x, x[:1], 0.1), "old_logprobs has shape"),
        (lambda: token_kl_mask(x, x, 0.1, advantages=x[0]), "advantages has shape"),
        (lambda: token_kl_mask(x, x, -0.1), "limit"),
        (lambda: token_kl_mask(x, x, 0.1, estimator="full"), "needs logits"),
        (lambda: sequence_kl_mask(x, x, math.nan, **rows), "limit"),
        (lambda: sequence_kl_mask(x, x, 0.1, reduction="min", **rows), "reduction"),
        (lambda: sequence_kl_mask(x[0], x[0], 0.1, mask=x[0], sequences=None), r"must be \[b, s\]"),
        (lambda: sequence_kl_mask(x, x, 0.1, mask=x[:, :1], sequences=None), "mask has shape"),
        (lambda: clipped_policy_loss(x, x, x, dual_clip=1.0), "must be above 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
