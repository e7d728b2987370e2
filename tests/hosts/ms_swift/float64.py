"""ms-swift's three losses on transformers' model in float64, trained on the micro-batches that a job has recorded."""

import copy
import functools
import math
from typing import NamedTuple

import torch

from tests.hosts.ms_swift.jobs import ADAM
from tests.support.models import load


class Sample(NamedTuple):
    tokens: torch.Tensor
    labels: torch.Tensor
    weights: torch.Tensor

    def distributions(self, model, temperature=1.0, vocab_size=None):
        logits = model(self.tokens[None]).logits[0, :-1, :vocab_size][self.labels[1:] != -100]
        return (logits / temperature).log_softmax(-1)

    def picked(self, distributions):
        return distributions.gather(1, self.labels[self.labels != -100][:, None])[:, 0]


def samples(micro_batch):
    """Return the sequences of a pack or of padded rows, without those that are only padding."""
    found = []
    for row, tokens in enumerate(micro_batch["input_ids"]):
        positions = micro_batch["position_ids"][row] if micro_batch["position_ids"] else range(len(tokens))
        starts = [index for index, position in enumerate(positions) if position == 0]
        labels = torch.tensor(micro_batch["labels"][row])
        weights = torch.tensor(micro_batch["loss_scale"][row]) if micro_batch["loss_scale"] else labels * 0 + 1
        pieces = (each.tensor_split(starts[1:]) for each in (torch.tensor(tokens), labels, weights))
        found += [Sample(ids, own, scale[own != -100]) for ids, own, scale in zip(*pieces, strict=True)]
    return [sample for sample in found if len(sample.weights)]


def divergence(p, q, beta):
    """`beta` is the share of q in the mixture. 1 gives KL(p || q), and 0 gives KL(q || p)."""
    if beta in (0, 1):
        first, second = (p, q) if beta else (q, p)
        return (first.exp() * (first - second)).sum(-1)
    mixture = torch.logaddexp(p + math.log(1 - beta), q + math.log(beta))
    return beta * divergence(q, mixture, 1) + (1 - beta) * divergence(p, mixture, 1)


def train(folder, steps, loss):
    """`loss(history, micro_batches)` gives the loss and a metric. The last model of `history` is the policy."""
    model = load(folder)
    optimizer = torch.optim.AdamW(model.parameters(), **ADAM)
    history, metrics = [], []
    for micro_batches in steps:
        value, metric = loss([*history, model], micro_batches)
        history.append(copy.deepcopy(model).requires_grad_(False))
        optimizer.zero_grad()
        value.backward()
        optimizer.step()
        metrics.append(metric)
    return model, metrics


def sft(history, micro_batches, *, coefs, reference, dft=False):
    """The metric is the KL."""
    losses, kls = [], []
    for sample in (sample for micro_batch in micro_batches for sample in samples(micro_batch)):
        p = sample.distributions(history[-1])
        logprobs = sample.picked(p)
        losses.append(-logprobs * sample.weights * (logprobs.detach().exp() if dft else 1))
        kls.append(divergence(p, sample.distributions(reference(history)).detach(), 1))
    kl = torch.cat(kls).mean()
    return torch.cat(losses).mean() + coefs[len(history) - 1] * kl, kl.item()


def gkd(history, micro_batches, *, teacher, beta, temperature=1.0, sft_alpha=0.0, top_k=None, vocab_size=None):
    """The metric is the loss."""
    losses = []
    for micro_batch in micro_batches:
        for sample, view in zip(samples(micro_batch), samples(micro_batch["teacher"]), strict=True):
            p = sample.distributions(history[-1], temperature, vocab_size)
            q = view.distributions(teacher or history[-1], temperature, vocab_size).detach()
            if top_k:
                ids = q.topk(top_k).indices
                p, q = (each.gather(1, ids).log_softmax(-1) for each in (p, q))
            logprobs = sample.picked(sample.distributions(history[-1], vocab_size=vocab_size))
            losses.append(divergence(p, q, beta) - sft_alpha * logprobs)
    loss = torch.cat(losses).mean()
    return loss, loss.item()


def grpo(history, micro_batches, *, coefs, reference, estimator, per_batch=1, temperature=1.0, corrects=False):
    """`reference(starts)` picks among the rollout batches' starting weights. The metric is each kept token's KL."""
    starts = history[::per_batch]
    losses, kls = [], []
    for micro_batch in micro_batches:
        extras = (micro_batch[name] for name in ("advantages", "sampler", "truncated"))
        for sample, advantages, sampler, truncated in zip(samples(micro_batch), *extras, strict=True):
            scored = functools.partial(sample.distributions, temperature=temperature)
            p, q = scored(history[-1]), scored(reference(starts)).detach()
            logprobs, old = sample.picked(p), sample.picked(scored(starts[-1])).detach()
            advantages, sampler = torch.tensor(advantages), torch.tensor(sampler)
            ratio = (logprobs - old).exp()
            loss = -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
            gap = logprobs - sample.picked(q)
            if estimator == "full":
                kl = measured = divergence(p, q, 1)
            else:
                old_gap = old - sample.picked(q)
                kl, measured = (-gap).expm1() + gap, (-old_gap).expm1() + old_gap
            if estimator == "k3+":  # its gradient is the score function's, times the log-ratio
                kl = (ratio if corrects else (logprobs - sampler).exp()).detach() * gap.detach() * logprobs
            loss = loss + coefs[len(history) - 1] * micro_batch.get("weight", 1) * kl
            if corrects:
                loss = loss * (old - sampler).exp().clamp(max=2)
            losses.append(loss.mean() * (not truncated))
            kls += [] if truncated else measured.tolist()
    return torch.stack(losses).mean(), kls
