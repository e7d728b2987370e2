"""Divergences, top-k references, picked ids and keep sets in float64 autograd, a token at a time."""

import dataclasses
import math

import torch

from tests.support.scoring import DEVICE

FIELDS = ("logprobs", "entropy", "kl", "id_logprobs", "top_logprobs")


def _kl(first, second):
    there = first > -math.inf
    return (first[there].exp() * (first[there] - second[there])).sum()


def divergence(p, q, estimator, beta=0.5):
    """Between two vectors of logprobs."""
    if estimator != "jsd":
        return _kl(q, p) if estimator == "forward" else _kl(p, q)
    there = (p > -math.inf) | (q > -math.inf)
    p, q = p[there], q[there]
    mixture = (beta * q.exp() + (1 - beta) * p.exp()).log()
    return beta * _kl(q, mixture) + (1 - beta) * _kl(p, mixture)


def _log_sum(values):
    return values[values > -math.inf].logsumexp(0)


def top_k_divergence(p, ids, logprobs, estimator, rest="tail", beta=0.5):
    """From the policy's logprobs over the vocabulary, and one token's top-k reference."""
    given = {int(id_): float(value) for id_, value in zip(ids, logprobs, strict=True) if id_ >= 0}
    picked, q = p[list(given)], p.new_tensor(list(given.values()))
    others = [id_ for id_ in range(len(p)) if id_ not in given]
    if rest == "renormalize" and given:
        picked, q = picked.log_softmax(0), q.log_softmax(0)
    elif rest == "tail" and others:
        picked = torch.cat([picked, _log_sum(p[others])[None]])
        q = torch.cat([q, (1 - q.exp().sum()).log()[None]])
    return divergence(picked, q, estimator, beta)


def with_sampled_tail(p, ids, logprobs, *, label, ref_logprob, sampler_logprob):
    """The reverse KL's estimate at one sampled label. Nothing is detached."""
    given = {int(id_): float(value) for id_, value in zip(ids, logprobs, strict=True) if id_ >= 0}
    terms = [(id_, q, 1.0) for id_, q in given.items()]
    if label not in given:
        terms.append((label, float(ref_logprob), math.exp(-sampler_logprob)))
    return sum(weight * (p[id_].exp() * (p[id_] - q - 1) + math.exp(q)) for id_, q, weight in terms)


def flat_sets(sets):
    offsets = torch.tensor([0, *map(len, sets)]).cumsum(0)
    ids = torch.tensor([id_ for ids in sets for id_ in ids], dtype=torch.int32)
    return {"keep_ids": ids.to(DEVICE), "keep_offsets": offsets.to(DEVICE)}


@dataclasses.dataclass
class Ask:
    """What a call asks for. `reference` is None, "sampled", "dense", the `rest` of a top-k one, or "sampled rest"."""

    reference: str | None = None
    estimator: str = "k3"
    beta: float = 0.5
    entropy: bool = False
    ids: bool = False
    top_k: int | None = None
    keep: bool = False
    softcap: float | None = None
    temperature: object = 0.7  # or "tensor"


class Problem:
    """Seeded per-token inputs, with garbage in the masked rows, padding, repeats and empty sets."""

    def __init__(self, ask, shape, vocab, seed=0):
        self.ask, self.shape, self.vocab = ask, shape, vocab
        self.generator = torch.Generator().manual_seed(seed)
        self.labels = self.integers(*shape)
        self.labels[self.normal(*shape) > 1.3] = -100
        mask = self.normal(*shape) > -1
        self.live = mask & (self.labels != -100)
        temperature = ask.temperature
        if temperature == "tensor":
            temperature = (0.5 + self.normal(*shape).abs()).masked_fill(~self.live, math.nan)
        self.options = {
            "estimator": ask.estimator,
            "jsd_beta": ask.beta,
            "entropy": ask.entropy,
            "top_k": ask.top_k,
            "softcap": ask.softcap,
            "mask": mask,
            "temperature": temperature,
            "vocab_size": vocab,
        }
        if ask.reference == "dense" and ask.softcap:
            self.options["ref_softcap"] = 2 * ask.softcap
        if ask.reference == "sampled":
            self.options["ref_logprobs"] = -self.normal(*shape).abs()
        if ask.ids:
            self.options["ids"] = self._ids(5)
        if ask.reference not in (None, "sampled", "dense"):
            ids = self._ids(6)
            logprobs = self.normal(*shape, vocab + 1).log_softmax(-1).gather(-1, ids.clamp(0, vocab - 1))
            logprobs = logprobs.masked_fill((ids < 0) | (ids >= vocab), math.nan)
            self.options.update(ref_top_ids=ids.int(), ref_top_logprobs=logprobs, rest=ask.reference.split()[0])
        if ask.reference == "sampled rest":
            unread = ~self.live | (ids == self.labels[..., None]).any(-1)
            ref, old = (-1 - self.normal(2, *shape).abs()).masked_fill(unread, math.nan)
            self.options.update(ref_logprobs=ref, old_logprobs=old)
        self.sets = [[] for _ in self.labels.flatten()]
        if ask.keep:
            for index, label in enumerate(self.labels.flatten().tolist()):
                others = self.integers(index % 5).tolist()
                self.sets[index] = [] if index % 4 == 3 else [*others, label, *others[:1]]
            self.options.update(flat_sets(self.sets))

    def normal(self, *shape):
        return torch.randn(shape, generator=self.generator).to(DEVICE)

    def integers(self, *shape):
        return torch.randint(self.vocab, shape, generator=self.generator).to(DEVICE)

    def _ids(self, count):
        ids = self.integers(*self.shape, count)
        ids[..., 1] = torch.where(self.normal(*self.shape) > 0, self.labels, ids[..., 1])
        ids[..., 2] = torch.where(self.normal(*self.shape) > 0, 0, ids[..., 2])
        ids[..., -1] = ids[..., 0]
        ids[self.normal(*ids.shape) > 1] = -1
        return ids.masked_fill(~self.live[..., None], 10**6)

    def _logprobs(self, logits, where, softcap):
        temperature = self.options["temperature"]
        x = logits[where][: self.vocab].double()
        x = x if softcap is None else softcap * (x / softcap).tanh()
        return (x / (temperature[where] if isinstance(temperature, torch.Tensor) else temperature)).log_softmax(0)

    def _token(self, logits, ref_logits, where, kept):
        ask, options, label = self.ask, self.options, int(self.labels[where])
        p = self._logprobs(logits, where, ask.softcap)
        found = {"logprobs": p[label] - (_log_sum(p[sorted(set(kept))]) if kept else 0)}
        if ask.entropy:
            found["entropy"] = -_kl(p, torch.zeros_like(p))
        if ask.reference == "sampled":
            d = found["logprobs"] - options["ref_logprobs"][where]
            found["kl"] = d * d / 2
        elif ask.reference == "dense":
            q = self._logprobs(ref_logits.detach(), where, options.get("ref_softcap"))
            found["kl"] = divergence(p, q, ask.estimator, ask.beta)
        elif ask.reference == "sampled rest":
            given = options["ref_top_ids"][where], options["ref_top_logprobs"][where]
            ref, old = options["ref_logprobs"][where], options["old_logprobs"][where]
            found["kl"] = with_sampled_tail(p, *given, label=label, ref_logprob=ref, sampler_logprob=old)
        elif ask.reference:
            given = options["ref_top_ids"][where], options["ref_top_logprobs"][where]
            found["kl"] = top_k_divergence(p, *given, ask.estimator, ask.reference, ask.beta)
        if ask.ids:
            found["id_logprobs"] = torch.where(options["ids"][where] < 0, 0, p[options["ids"][where]])
        if ask.top_k:
            found["top_ids"] = logits[where][: self.vocab].sort(descending=True, stable=True).indices[: ask.top_k]
            found["top_logprobs"] = p[found["top_ids"]].detach()
        return found

    def expected(self, logits, ref_logits):
        """The fields of `Scores` that are asked for, by name. At least one token must be live."""
        results = {}
        for where in map(tuple, self.live.nonzero().tolist()):
            index = int(torch.arange(self.live.numel()).view(self.shape)[where])
            for name, value in self._token(logits, ref_logits, where, self.sets[index]).items():
                results.setdefault(name, value.new_zeros((*self.shape, *value.shape)))[where] = value
        return results

    def loss(self, results):
        """A weighted sum of every result that has a gradient. The weights are the same each time."""
        generator = torch.Generator().manual_seed(1)
        terms = [results[name] for name in FIELDS[:-1] if results.get(name) is not None]
        return sum((torch.randn(term.shape, generator=generator).to(DEVICE) * term).sum() for term in terms)

    def check_values(self, scores, expected, tolerance=2e-5):
        assert torch.equal(scores.mask, self.live)
        for name in (*FIELDS, "top_ids"):
            got = getattr(scores, name)
            assert (got is None) == (name not in expected), name
            if got is not None:
                assert got.dtype == (torch.int64 if name == "top_ids" else torch.float32)
                assert not got[~self.live].any()
                close = {"atol": tolerance, "rtol": 0 if name == "top_ids" else 1e-6}
                torch.testing.assert_close(got.double(), expected[name].double(), **close, msg=f"{name}: {{}}".format)
        assert scores.top_logprobs is None or not scores.top_logprobs.requires_grad
