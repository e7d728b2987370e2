"""Losses of whole sequences, such as DPO's and GSPO's, have their true gradient in any layout."""

import torch
from torch.nn.functional import logsigmoid

from megatron_kl import KLRegularizer
from tests.support.loops import Loop
from tests.support.models import VOCAB, load, logprobs, make_rollouts
from tests.support.ranks import on_ranks

ROWS = make_rollouts(4)


def _margins(policy, reference):
    gaps = [(logprobs(policy, row) - logprobs(reference, row)) * torch.tensor(row["loss_mask"]) for row in ROWS]
    return torch.stack([each.sum() for each in gaps])


def _dpo(margins):
    return -logsigmoid(margins[0::2] - margins[1::2]).mean()


def _losses(folder, other):
    policy, reference = load(folder), load(other).requires_grad_(False)
    lengths = torch.tensor([sum(row["loss_mask"]) for row in ROWS])
    for packed in (False, True):
        loop = Loop(folder, ROWS, {"cp": 2, "packed": packed})
        settings = {"kl_coef": 0, "kl_log_always": True, "aggregation": "seq-mean-token-mean"}
        kl = KLRegularizer(loop.model, ref_checkpoint=other, vocab_size=VOCAB, **settings)

        def margins(kl=kl):
            return kl.current.sequences.sum(kl.current.logprobs - kl.current.ref_logprobs)

        def gspo(*_, micro=lambda kl=kl: kl.current):
            ratios = (micro().sequences.spread(margins()) / micro().seq_tokens).exp()
            return *micro().aggregate(ratios), {}

        for loss_func, expected in [
            (lambda *_: (_dpo(margins()), {}), _dpo),
            (lambda *_: (_dpo(margins()), torch.tensor(1, dtype=torch.int), {}), _dpo),
            (gspo, lambda margins: (margins / lengths).exp().mean()),
        ]:
            kl.forward_backward(**loop.arguments(loss_func))
            kl.step()
            policy.zero_grad()
            expected(_margins(policy, reference)).backward()
            loop.check_grads(policy)


def test_dpo_in_both_loss_forms_and_gspo_under_cp_packed_or_not(tiny):
    on_ranks(2, _losses, *(tiny(drift=drift, num_hidden_layers=2) for drift in (0.0, 0.02)))
