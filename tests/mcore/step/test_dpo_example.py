"""examples/dpo.py, against DPO in float64 on transformers, and as a script."""

import math
import re

import pytest
import torch

from megatron_kl import KLRegularizer
from tests.support.loops import Loop
from tests.support.models import VOCAB, load
from tests.support.ranks import on_ranks, run, torchrun_command

BETA = 0.3


def _response_logprobs(model, tokens, mask):
    tokens, mask = tokens.flatten(0, 1).cpu(), mask.flatten(0, 1).cpu()
    logprobs = model(tokens[:, :-1]).logits.log_softmax(-1).gather(2, tokens[:, 1:, None])[..., 0]
    return (logprobs * mask).sum(1).view(-1, 2)


def _stored_then_trained(start, moved, layout):
    from examples import dpo

    loop, data, pairs = Loop(start, [], layout), dpo.make_pairs(), torch.arange(24, 40)
    kl = KLRegularizer(loop.model, kl_coef=0, vocab_size=VOCAB)
    stored = dpo.score_reference(kl, data)
    reference = _response_logprobs(load(start), *data).detach()
    torch.testing.assert_close(stored.double().cpu(), reference, rtol=1e-6, atol=0)

    loop.load(moved)
    loop.optimizer.zero_grad()
    dpo.dpo_gradient(kl, data, pairs, reference=stored, beta=BETA)
    policy = load(moved)
    rewards = BETA * (_response_logprobs(policy, *data) - reference)[pairs]
    torch.nn.functional.cross_entropy(rewards, torch.zeros(len(pairs), dtype=torch.long)).backward()
    loop.check_grads(policy)


@pytest.mark.parametrize(("ranks", "layout"), [(2, {}), pytest.param(4, {"tp": 2, "pp": 2}, marks=pytest.mark.slow)])
def test_the_stored_logprobs_and_the_gradient_are_those_of_float64(tiny, ranks, layout):
    on_ranks(ranks, _stored_then_trained, *(tiny(drift=drift, num_hidden_layers=2) for drift in (0.0, 0.02)), layout)


@pytest.mark.slow
def test_the_script_learns_and_a_second_run_reads_what_the_first_stored(tmp_path):
    def losses(ranks, *arguments):
        output = run(torchrun_command(ranks, "examples/dpo.py", "--reference", path, *arguments)).stdout
        return [float(loss) for loss in re.findall(r"loss ([\d.]+)", output)]

    path = tmp_path / "dpo" / "reference.pt"
    first, *_, last = losses(2)
    assert first == pytest.approx(math.log(2), abs=1e-4)
    assert last < 0.4
    torch.save(torch.load(path) + torch.tensor([-10.0, 0]), path)  # each margin is now 10 at the start
    assert losses(1, "--steps", 1) == pytest.approx([math.log1p(math.exp(-1))], abs=1e-4)
