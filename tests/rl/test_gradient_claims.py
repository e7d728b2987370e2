"""The table in docs/estimators.md, on a policy small enough to enumerate all 27 of its sequences."""

import itertools
import re
from pathlib import Path

import pytest
import torch

from megatron_kl import kl_estimate, kl_penalized_advantages, score_logits
from megatron_kl.rl.kl_term import KLTerm
from megatron_kl.rl.sequences import Sequences

TOKENS = torch.tensor(list(itertools.product(range(3), repeat=3)))
PREFIXES = torch.stack([TOKENS[:, 0] * 0, 1 + TOKENS[:, 0], 4 + 3 * TOKENS[:, 0] + TOKENS[:, 1]], 1)
PAGE = (Path(__file__).parents[2] / "docs" / "estimators.md").read_text()
CLAIMS = [
    (estimator, placement, claim)
    for names, placement, claim in re.findall(
        r"^\| (`.*`) \| (loss|advantage|reward[a-z ,]*) \| \**([a-z-]+)", PAGE, re.M
    )
    for estimator in re.findall(r"`(.*?)`", names)
]


def expected_gradient(estimator, placement):
    """What training would follow, and the candidates for what that is."""
    generator = torch.Generator().manual_seed(0)
    logits, ref_logits = 0.5 * torch.randn(2, 13, 3, dtype=torch.float64, generator=generator)
    p, q = (x.log_softmax(-1)[PREFIXES] for x in (logits.requires_grad_(), ref_logits))
    logprobs, ref = (x.gather(-1, TOKENS[..., None])[..., 0] for x in (p, q))
    probability = logprobs.sum(1, keepdim=True).exp()
    drawn = probability.detach()

    if estimator == "full":
        kl = score_logits(p.float(), TOKENS, ref_logits=q.float(), estimator="full").kl.double()
    else:
        kl = kl_estimate(logprobs, ref, estimator)
    sequences = Sequences(TOKENS)
    penalties = {
        "advantage": -kl_penalized_advantages(torch.zeros_like(kl), kl, torch.ones_like(kl), 1.0),
        "reward, per token": sequences.to_go(kl.detach()),
        "reward, per sequence": sequences.spread(sequences.sum(kl.detach())),
    }
    objectives = {
        "trained": drawn * (kl if placement == "loss" else penalties[placement] * logprobs),
        "per-token": drawn * (p.exp() * (p - q)).sum(-1),
        "sequence": probability * (logprobs - ref),
        "reversed": drawn * (q.exp() * (q - p)).sum(-1),
        "zero": 0 * logprobs,
    }
    return {name: torch.autograd.grad(value.sum(), logits, retain_graph=True)[0] for name, value in objectives.items()}


def test_the_table_was_found():
    assert len(CLAIMS) >= 15
    assert {claim for *_, claim in CLAIMS} == {"per-token", "sequence", "reversed", "zero", "neither"}


@pytest.mark.parametrize(("estimator", "placement", "claim"), CLAIMS)
def test_claim(estimator, placement, claim, recwarn):
    gradients = expected_gradient(estimator, placement)
    trained = gradients.pop("trained")
    assert [name for name, value in gradients.items() if (trained - value).abs().max() < 1e-6] == [claim] * (
        claim != "neither"
    )
    KLTerm.choose(placement=placement.split(",")[0], estimator=estimator, off_policy_ratio=True)
    assert bool(recwarn) == (claim == "zero" or (claim == "neither" and placement != "loss"))
