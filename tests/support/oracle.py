"""GRPO with a KL penalty, or distillation, one sequence at a time in float64 on transformers.

It shares no code with the package. A row may have `keep_ids`, `ref_top_ids` and `ref_top_logprobs`, each with a list
for every response token. Rows without a reward are distilled: the KL is then the whole loss.
"""

import copy
import math
import statistics

import torch

from tests.support.models import distributions, load

DENSE = ("full", "reverse", "forward", "jsd")


def divergence(p, q, estimator, beta=0.5):
    """From the logprobs of the policy and the reference, over the last dimension."""
    if estimator == "jsd" and 0 < beta < 1:
        mixture = (beta * q.exp() + (1 - beta) * p.exp()).log()
        return beta * divergence(q, mixture, "full") + (1 - beta) * divergence(p, mixture, "full")
    if estimator == "forward" or (estimator == "jsd" and beta == 0):
        p, q = q, p
    return (p.exp() * (p - q)).sum(-1)


def _on_top_k(p, ids, q, rest):
    """One token's logprobs on both sides, as `rest` has them."""
    ids, q = torch.tensor(ids), torch.tensor(q, dtype=torch.float64)
    p, q = p[ids[ids >= 0]], q[ids >= 0]
    if rest == "renormalize":
        return p.log_softmax(0), q.log_softmax(0)
    if rest == "tail":
        return [torch.cat([side, (-side.exp().sum(0, keepdim=True)).log1p()]) for side in (p, q)]
    return p, q


def _with_sampled_rest(p, ids, q, token, ref_logprob, sampler_logprob):
    """One token's estimate of the reverse KL. Nothing is detached."""
    terms = {token: (ref_logprob, math.exp(-sampler_logprob))}
    terms |= {id_: (value, 1) for id_, value in zip(ids, q, strict=True) if id_ >= 0}
    return sum(weight * (p[id_].exp() * (p[id_] - q - 1) + math.exp(q)) for id_, (q, weight) in terms.items())


def _aggregate(values, mode, norm_length):
    values = [value for value in values if len(value)]
    if mode == "token-mean":
        return torch.cat(values).mean()
    means = mode == "seq-mean-token-mean"
    return torch.stack([value.mean() if means else value.sum() for value in values]).mean() / (norm_length or 1)


def _advantages(rows, rewards):
    result = []
    for row, reward in zip(rows, rewards, strict=True):
        peers = [other for peer, other in zip(rows, rewards, strict=True) if peer["group"] == row["group"]]
        result.append((reward - statistics.fmean(peers)) / (statistics.stdev(peers) + 1e-6))
    return result


def _scored(row, values):
    return torch.as_tensor(values, dtype=torch.float64)[torch.tensor(row["loss_mask"]).bool()]


def _clip(value, bound):
    return min(max(value, -bound), bound)


def _true_kl(observed, log_ratios, ratios_to_sampler, mode):
    """PI control's input for a sampled estimator, as docs/controllers.md defines it."""

    def mean_and_error(values):
        leaves = [value.clone().requires_grad_() for value in values if len(value)]
        mean = _aggregate(leaves, mode, None)
        weights = torch.cat(torch.autograd.grad(mean, leaves))
        return mean.item(), (torch.cat(values).std(correction=0) * weights.norm()).item()

    def weighted(values):
        return [ratio * value for ratio, value in zip(ratios_to_sampler, values, strict=True)]

    mean, error = mean_and_error(weighted(observed))
    if mean + 2 * error < 0:
        return None
    k1, error = mean_and_error(weighted(log_ratios))
    k3, _ = mean_and_error([each.clamp(max=10) for each in weighted((-d).exp() - 1 + d for d in log_ratios)])
    return max(k3, k1 - 4 * error)


class _PI:
    """The rule of docs/controllers.md, far from the coefficient's bounds, and for runs too short to back off."""

    def __init__(self, coef):
        self.base, self.floor, self.gain, self.level, self.slope = coef, coef, 1, None, 0
        self.seen, self.far, self.arrived, self.recent, self.noise, self.least_stall = [], 0, False, 0, 0, 1e-6

    def answer(self, coef, ratio):
        self.seen.append(ratio)
        self.far += not self.arrived and not 0.5 < (self.level or 0) < 2
        slowness = min(1 + self.far / 30, 9)
        before = ratio if self.level is None else self.level
        self.level = before + (ratio - before) * 4 / (11 + slowness)
        crossed = (self.level - 1) * (before - 1) < 0
        slope = math.log(self.level + 0.05) - math.log(before + 0.05)
        swings = crossed or slope * self.slope < -0.03
        self.slope, self.arrived = slope, self.arrived or crossed
        self.gain = max(0.8 * self.gain, 0.1) if swings else min(1.01 * self.gain, 1)
        self.arrived |= self.gain < 0.7 and 0.5 < self.level < 2
        change = math.exp(self.gain * slowness * slope)
        self.base *= change * math.exp(0.05 * (0.5 + 2 * self.gain) * min(self.level - 1, 4))
        least = self._floor(ratio) if self.level < 1 and not self.arrived else 0
        self.base = max(self.base, least)
        return min(max(self.base * change**3, least, coef / 2), 2 * coef)

    def _floor(self, ratio):
        count = len(self.seen)
        self.recent += (ratio - self.recent) * 8 / (count + 7)
        self.noise += (abs(ratio - self.level) - self.noise) * 8 / (count + 7)
        climbs = self.recent + 9 * self.noise / count**0.5 >= 1.75 * statistics.fmean(self.seen)
        if count < 7 or climbs:
            return self.floor
        if self.level > 0.5:
            self.arrived = True
            return 0
        if self.recent > self.least_stall:
            factor = max(self.level, 0.01)
            self.base = self.floor = max(self.base, self.floor) * factor
            self.least_stall, self.seen = min(self.recent / factor**0.25, 0.1), [0] * count
        return self.floor


class Oracle:
    """Takes `train`'s options, and returns its metrics. `draw` names the sequences that `kl_fraction` scores."""

    def __init__(self, model, rows, **options):
        self.rows, self.option, self.policy = rows, options.get, load(model)
        self.adam = torch.optim.AdamW(self.policy.parameters(), options["lr"], eps=options["adam_eps"], weight_decay=0)
        self.coef, self.history = options["kl_coef"], []
        self.pi = _PI(self.coef)
        self.fixed = load(options["ref_model"]) if options.get("ref_model") else None
        self.top_k = "ref_top_ids" in rows[0]
        self.vocab_size = options.get("vocab_size") or min(m.config.vocab_size for m in (self.policy, self.fixed) if m)
        self.average = copy.deepcopy(self.policy)
        self.placement = options.get("kl_placement", "loss")
        in_loss = "k3+" if all(row.get("logprobs") is not None for row in rows) else "full"
        self.estimator = options.get("kl_estimator", in_loss if self.placement == "loss" else "k1")

    def run(self):
        return [self._step(step) for step in range(self.option("steps"))]

    def _reference(self, step):
        self.history.append(copy.deepcopy(self.policy))
        if decay := self.option("kl_ref_ema_decay"):
            for mean, now in zip(self.average.parameters(), self.policy.parameters(), strict=True):
                mean.data = decay * mean.data + (1 - decay) * now.data
            return self.average, None
        if self.fixed is not None or self.top_k:
            return self.fixed, None
        source = max(0, step - self.option("kl_penalty_step_lag", math.inf))
        if interval := self.option("kl_ref_reset_interval"):
            source = step // interval * interval
        if step >= self.option("kl_ref_step", math.inf):
            source = self.option("kl_ref_step")
        return self.history[source], source

    def _score(self, model, row):
        """(log p over the vocabulary, the token's logprob over its keep set), at the scored tokens."""
        if model is None:
            names = ["ref_top_ids", "ref_top_logprobs"]
            if self.option("kl_rest") == "sampled":
                names += ["response_ids", "ref_logprobs", "logprobs"]
            return [top for *top, live in zip(*map(row.get, names), row["loss_mask"], strict=True) if live], None
        everything = distributions(model, row, self.option("temperature", 1.0))[:, : self.vocab_size].log_softmax(-1)
        chosen = everything.gather(1, torch.tensor(row["response_ids"])[:, None])[:, 0]
        if "keep_ids" in row:
            sets = zip(everything, row["keep_ids"], strict=True)
            chosen = chosen - torch.stack([(p[kept] if kept else p).logsumexp(0) for p, kept in sets])
        return _scored(row, everything), _scored(row, chosen)

    def _kl(self, policy, reference):
        beta = self.option("kl_jsd_beta", 0.5)
        if self.option("kl_rest") == "sampled":
            return torch.stack([_with_sampled_rest(p, *top) for p, top in zip(policy[0], reference[0], strict=True)])
        if self.top_k:
            rest = self.option("kl_rest", "tail")
            pairs = [_on_top_k(p, *top, rest) for p, top in zip(policy[0], reference[0], strict=True)]
            return torch.stack([divergence(p, q, self.estimator, beta) for p, q in pairs]) if pairs else policy[1]
        if self.estimator in DENSE:
            return divergence(policy[0], reference[0], self.estimator, beta)
        d = policy[1] - reference[1]
        values = {"k1": d, "k2": d * d / 2, "k3": (-d).exp() - 1 + d, "abs": d.abs()}
        value = {**values, "low_var_kl": values["k3"].clamp(max=10)}[self.estimator.rstrip("+")]
        return value.detach() + d * d / 2 - (d * d / 2).detach() if self.estimator.endswith("+") else value

    def _step(self, step):
        size = self.option("batch_size")
        rows = [self.rows[i % len(self.rows)] for i in range(step * size, (step + 1) * size)]
        reference, source = self._reference(step)
        with torch.no_grad():
            refs, starts = ([self._score(model, row) for row in rows] for model in (reference, self.policy))
        kls = [self._kl(start, ref) for start, ref in zip(starts, refs, strict=True)]
        items = list(zip(rows, refs, starts, self._penalised(rows, refs, kls), strict=True))
        parts, losses, norms, measured = self.option("optimizer_steps", 1), [], [], []
        has_anchors = all("logprobs" in row for row in rows) and not self.option("recompute_old_logprobs")
        has_start_pass = not has_anchors or (self.placement != "loss" and self.option("kl_source") != "sampler")
        for part in range(parts):
            mine = items[size * part // parts : size * (part + 1) // parts]
            drawn = self.option("draw", lambda count, **_: range(count))(len(mine), step=step, minibatch=part)
            with torch.no_grad():
                for row, ref, start, _ in (mine[index] for index in drawn):
                    measured.append((row, ref, start if has_start_pass else self._score(self.policy, row)))
            shares = [len(mine) / len(drawn) * (index in drawn) for index in range(len(mine))]
            terms = [self._token_losses(*item, share) for item, share in zip(mine, shares, strict=True)]
            loss = _aggregate(terms, self.option("aggregation", "token-mean"), self.option("norm_length"))
            self.adam.zero_grad()
            loss.backward()
            for parameter in self.policy.parameters():
                parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            norms.append(torch.nn.utils.clip_grad_norm_(self.policy.parameters(), 1.0).item())
            losses.append(loss.item())
            self.adam.step()
        unit = {"token": "token-mean", "sequence_mean": "seq-mean-token-mean"}.get(
            self.option("kl_unit", "token"), "sum"
        )
        sequences = sum(len(values) > 0 for values in kls)
        rows, refs, starts = zip(*measured, strict=True)
        kls = [self._kl(start, ref) for start, ref in zip(starts, refs, strict=True)]
        mean, coef = _aggregate(kls, unit, None).item(), self.coef
        is_external = self.fixed is not None or self.top_k
        if self.option("kl_target") and (is_external or (source if source is not None else 0) != step):
            self._adapt(rows, kls, starts, refs, unit, sequences)
        metrics = {"loss": statistics.fmean(losses), "grad_norm": statistics.fmean(norms), "kl/mean": mean}
        return {"step": step, **metrics, "kl/coef": coef, "kl/ref_step": source}

    def _adapt(self, rows, kls, starts, refs, unit, sequences):
        kl, target = _aggregate(kls, unit, None).item(), self.option("kl_target")
        if horizon := self.option("kl_horizon"):
            self.coef *= 1 + _clip(kl / target - 1, 0.2) * sequences / horizon
            return
        if self.estimator not in DENSE:
            ratios = [
                (start[1] - _scored(row, row["logprobs"])).exp() if "logprobs" in row else 1
                for row, start in zip(rows, starts, strict=True)
            ]
            kl = _true_kl(kls, [start[1] - ref[1] for start, ref in zip(starts, refs, strict=True)], ratios, unit)
        if kl:
            self.coef = self.pi.answer(self.coef, kl / target)

    def _penalised(self, rows, refs, kls):
        if "reward" not in rows[0]:
            return [0.0] * len(rows)
        if self.option("kl_source") == "sampler":
            kls = [self._kl((None, _scored(row, row["logprobs"])), ref) for row, ref in zip(rows, refs, strict=True)]
        per_sequence = self.option("kl_reward_level") == "sequence"
        rewards = [
            row["reward"] - per_sequence * self.coef * kl.sum().item() for row, kl in zip(rows, kls, strict=True)
        ]
        pairs = list(zip(_advantages(rows, rewards), kls, strict=True))
        if self.placement == "advantage":
            return [gain + self.coef * (torch.cat(kls).mean() - kl) for gain, kl in pairs]
        if self.placement == "reward" and not per_sequence:
            return [gain - self.coef * kl.flip(0).cumsum(0).flip(0) for gain, kl in pairs]
        return [gain for gain, _ in pairs]

    def _token_losses(self, row, ref, start, gain, share):
        now, sampler = self._score(self.policy, row), _scored(row, row["logprobs"]) if "logprobs" in row else None
        ratio = (now[1] - (start[1] if sampler is None or self.option("recompute_old_logprobs") else sampler)).exp()
        loss = torch.maximum(-gain * ratio, -gain * ratio.clamp(0.8, 1.2))
        if mode := self.option("importance_sampling"):
            weight, most = start[1] - sampler, self.option("importance_threshold")
            weight = (weight.sum() if mode.startswith("sequence") else weight).exp()
            loss = loss * (
                weight.clamp(max=most) if "truncate" in mode else weight * (weight <= most) * (weight >= 1 / most)
            )
        if self.placement != "loss":
            return loss
        is_weighted = self.estimator not in DENSE and self.option("kl_off_policy_ratio", True)
        return loss + share * self.coef * self._kl(now, ref) * (ratio.detach() if is_weighted else 1)
