"""Domains, teachers and their own views: seeded cases, and what transformers makes of them in float64.

The policy's weights of each step are given, so that no optimizer stands between a gradient and its check.
"""

import contextlib
import dataclasses
import functools
import random

import pytest
import torch

from tests.support.distillation import divergence
from tests.support.loops import Loop, lm_loss
from tests.support.models import VOCAB, distributions, load, make_rollouts, with_keep_sets

TEMPERATURE = 0.8
SMALL = {"num_hidden_layers": 4, "hidden_size": 16, "intermediate_size": 16}
OTHER_SIZE = {"num_hidden_layers": 4, "hidden_size": 24, "intermediate_size": 16, "vocab_size": 200}


def make_rows(count, *, num_domains, seed=0, hints=False, weights=False, mixed=False, keep_sets=False):
    """Each row has one domain or none. With `mixed`, some of its tokens have another."""
    rng, rows = random.Random(seed), make_rollouts(count, seed=seed, group_size=1)
    for index, row in enumerate(rows):
        length = len(row["response_ids"])
        if num_domains:
            own = index if index < num_domains else rng.randrange(-1, num_domains)
            row["domain_ids"] = [
                rng.randrange(-1, num_domains) if mixed and place and rng.random() < 0.3 else own
                for place in range(length)
            ]
        if weights:
            row["kl_weights"] = [rng.choice([0, 0.5, 1, 3]) for _ in range(length)]
        if hints:
            row["hint"] = [rng.randrange(VOCAB) for _ in range(rng.randint(0, 17))]
    rng.shuffle(rows)
    return with_keep_sets(rows, seed) if keep_sets else rows


def rows_of_domains(domains, **options):
    rows = make_rows(len(domains), num_domains=0, **options)
    return [
        {**row, "domain_ids": [domain] * len(row["response_ids"])} for row, domain in zip(rows, domains, strict=True)
    ]


class TeacherLoop(Loop):
    """A row's `hint` stands in front of its prompt in `ref_inputs`."""

    def _batch(self, examples, fields):
        from megatron_kl.app.model.batches import Example, collate

        row = examples[0].per_token
        batch = super()._batch(examples, [*fields, *(n for n in ("domain_ids", "kl_weights", "keep_ids") if n in row)])
        if "domain_ids" in batch:
            batch["domain_ids"] = batch["domain_ids"].long()
        if "hint" in row:
            hinted = [Example(e.per_token["hint"] + e.prompt, e.response, e.per_token) for e in examples]
            batch["ref_inputs"] = collate(hinted, ["loss_mask"], self.layout, self.chunks)
        return batch


@dataclasses.dataclass
class Case:
    """`policies` has each step's folder. A `ref_model` or a `ref_context` is given as a folder too."""

    policies: list
    rows: list
    settings: dict
    domains: dict | None = None

    def __post_init__(self):
        self.settings = {"kl_coef": 0.5, "kl_estimator": "full", **self.settings}
        self.expected = _Oracle(self).run()

    def start(self, layout, **options):
        from megatron_kl import KLRegularizer

        if "plain_loss" in self.settings:  # so that Megatron divides by the tokens of all micro-batches
            options["calculate_per_token_loss"] = True
        loop = TeacherLoop(self.policies[0], self.rows, layout, **options)
        settings = _made_real(self.settings, loop)
        if self.domains:
            settings["domains"] = {name: _made_real(given, loop) for name, given in self.domains.items()}
        return loop, KLRegularizer(loop.model, vocab_size=VOCAB, temperature=TEMPERATURE, **settings)

    def run(self, loop, kl, steps=None):
        for step in steps or range(len(self.policies)):
            metrics, grads = self.expected[step]
            loop.load(self.policies[step])
            evaluated = kl.evaluate(**loop.arguments())
            kl.forward_backward(**loop.arguments(functools.partial(self._loss, kl)))
            loop.check_grads(grads)
            for got in (kl.step(), evaluated):
                for name, wanted in metrics.items():
                    if wanted is None:
                        assert got[name] is None
                    elif got is not evaluated or name.endswith("mean"):
                        assert got[name] == pytest.approx(wanted, rel=2e-4, abs=2e-6), (step, name, got[name], wanted)

    def _loss(self, kl, mask, output):
        if "plain_loss" in self.settings:
            return lm_loss(mask, output)
        advantages = kl.current.penalize_advantages(torch.ones_like(output))
        return *kl.current.aggregate(advantages * output), {}


def _made_real(settings, loop):
    from megatron_kl.app.model.build import build_model, reference_layout
    from megatron_kl.mcore.hf.weights import read_architecture

    settings = dict(settings)
    if folder := settings.get("ref_model"):
        settings["ref_model"] = build_model(folder, reference_layout(read_architecture(folder), loop.layout))
    if folder := settings.get("ref_context"):
        settings["ref_context"] = (
            contextlib.nullcontext if folder == "live" else functools.partial(holding, loop, folder)
        )
    return settings


@contextlib.contextmanager
def holding(loop, folder):
    own = [(parameter, parameter.detach().clone()) for chunk in loop.model for parameter in chunk.parameters()]
    loop.load(folder)
    yield
    for parameter, values in own:
        parameter.data.copy_(values)


_REFERENCES = ("ref_model", "ref_checkpoint", "ref_context", "kl_ref_ema_decay", "kl_penalty_step_lag", "kl_ref_step")


class _Oracle:
    def __init__(self, case):
        self.case, self.domains = case, []
        for given in (case.domains or {"": {}}).values():
            has_own = any(name in given for name in _REFERENCES)
            inherited = {name: value for name, value in case.settings.items() if not has_own or name not in _REFERENCES}
            self.domains.append({**inherited, **given})
        self.coefs = [domain["kl_coef"] for domain in self.domains]

    def run(self):
        return [self._step(step) for step in range(len(self.case.policies))]

    def _reference(self, domain, step):
        """The model, and whether it is one of the policy's steps that the policy hasn't left."""
        policies = self.case.policies
        for name in ("ref_model", "ref_checkpoint", "ref_context"):
            if name in domain:
                return load(policies[step] if domain[name] == "live" else domain[name]), False
        model = load(policies[max(0, step - domain.get("kl_penalty_step_lag", step))])
        if decay := domain.get("kl_ref_ema_decay"):
            for later in policies[1 : step + 1]:
                for average, new in zip(model.parameters(), load(later).parameters(), strict=True):
                    average.data.lerp_(new.data, 1 - decay)
        return model, step == 0

    def _tokens(self, policy, references):
        """(row's index, domain, weight, logprob, KL) of each scored token."""
        estimator = self.case.settings["kl_estimator"] or "full"
        for index, row in enumerate(self.case.rows):
            ours = distributions(policy, row, TEMPERATURE)
            view = {**row, "prompt_ids": row.get("hint", []) + row["prompt_ids"]}
            theirs = functools.cache(lambda domain, view=view: _true_vocabulary(references[domain], view))
            for place, label in enumerate(row["response_ids"]):
                if not row["loss_mask"][place]:
                    continue
                domain = row["domain_ids"][place] if "domain_ids" in row else 0
                kept = row["keep_ids"][place] if "keep_ids" in row else []
                logprob = _over(ours[place], label, kept)
                kl = 0 * logprob
                if domain >= 0 and estimator in ("full", "forward", "jsd"):
                    kl = divergence(ours[place], theirs(domain)[place], estimator)
                elif domain >= 0:
                    d = logprob - _over(theirs(domain)[place], label, kept)
                    kl = {"k1": d, "k2": d * d / 2, "k3": (-d).exp() - 1 + d}[estimator]
                yield index, domain, row["kl_weights"][place] if "kl_weights" in row else 1, logprob, kl

    def _step(self, step):
        settings, policy = self.case.settings, load(self.case.policies[step])
        references, are_policy = zip(*(self._reference(domain, step) for domain in self.domains), strict=True)
        rows, domains, weights, logprobs, kls = zip(*self._tokens(policy, references), strict=True)
        rows, domains, logprobs, kls = (
            torch.tensor(rows),
            torch.tensor(domains),
            torch.stack(logprobs),
            torch.stack(kls),
        )
        terms = torch.tensor([*self.coefs, 0], dtype=torch.float64)[domains] * torch.tensor(weights) * kls
        shares = torch.full_like(terms, 1 / len(terms))
        if settings.get("aggregation") == "seq-mean-token-mean":
            shares = 1 / (rows.bincount()[rows] * len(rows.unique())).double()

        metrics, placement = {}, settings.get("kl_placement", "loss")
        if placement == "loss":
            metrics["kl/loss"] = (shares * terms).sum().item()
            losses = terms - logprobs
        elif placement == "advantage":
            means = torch.stack([terms[domains == domain].mean() for domain in domains])
            losses = -(1 - (terms - means)).detach() * logprobs
        else:
            to_go = torch.stack([terms[i:][rows[i:] == row].sum() for i, row in enumerate(rows)])
            losses = -(1 - to_go).detach() * logprobs
        (shares * losses).sum().backward()

        metrics["kl/mean"] = _mean(kls[domains >= 0], rows[domains >= 0], settings)
        has_hints = "hint" in self.case.rows[0]
        for index, (name, domain) in enumerate(zip(self.case.domains or [None], self.domains, strict=True)):
            prefix, its_rows = f"kl/{name}" if name else "kl", rows[domains == index]
            mean = _mean(kls[domains == index], its_rows, domain)
            metrics |= {f"{prefix}/mean": mean, f"{prefix}/coef": self.coefs[index]}
            if domain.get("kl_target") and mean is not None and (has_hints or not are_policy[index]):
                error = min(max(mean / domain["kl_target"] - 1, -0.2), 0.2)
                self.coefs[index] *= 1 + error * len(its_rows.unique()) / domain["kl_horizon"]
        return metrics, _gradients(policy)


def _gradients(model):
    """By the names in a checkpoint, which has each expert's weights apart."""
    grads = {name: parameter.grad for name, parameter in model.named_parameters()}
    for name in [name for name in grads if name.endswith("experts.gate_up_proj")]:
        experts = name.removesuffix("gate_up_proj")
        for index, (both, down) in enumerate(zip(grads[name], grads[f"{experts}down_proj"], strict=True)):
            parts = zip(("gate", "up", "down"), (*both.chunk(2), down), strict=True)
            grads |= {f"{experts}{index}.{part}_proj.weight": values for part, values in parts}
    return grads


def _true_vocabulary(model, row):
    return distributions(model, row, TEMPERATURE).detach()[:, :VOCAB].log_softmax(-1)


def _over(logprobs, label, kept):
    return logprobs[label] - (logprobs[kept].logsumexp(0) if kept else 0)


def _mean(kls, rows, settings):
    if not len(kls):
        return None
    by_row = [kls[rows == row] for row in rows.unique()]
    unit = settings.get("kl_unit", "token")
    if unit == "token":
        return kls.mean().item()
    return torch.stack([each.mean() if unit == "sequence_mean" else each.sum() for each in by_row]).mean().item()


LAYOUTS = {
    2: [{}, {"tp": 2}, {"tp": 2, "sequence_parallel": True}, {"pp": 2}, {"pp": 2, "vpp": 2}, {"cp": 2}],
    4: [
        {"tp": 2, "sequence_parallel": True, "cp": 2},
        {"tp": 2, "pp": 2, "sequence_parallel": True},
        {"pp": 2, "cp": 2},
        {"pp": 2, "vpp": 2},
        {"cp": 2},
        {"cp": 4},
    ],
}


def random_case(tiny, seed, *, ranks):
    """A case, and two layouts: it is saved in the first, and goes on in the second."""
    rng = random.Random(f"{ranks} {seed}")
    policies = [tiny(**SMALL, drift=drift) for drift in (0, 0.02, 0.04)]
    teachers = [
        {},
        {"ref_checkpoint": tiny(**SMALL, drift=-0.03)},
        {"ref_checkpoint": tiny(**SMALL, drift=0.07)},
        {"ref_model": tiny(**SMALL, drift=-0.03)},
        {"ref_model": tiny(**OTHER_SIZE)},
        {"ref_context": tiny(**SMALL, drift=0.07)},
        {"kl_ref_ema_decay": 0.6},
        {"kl_penalty_step_lag": 1},
    ]
    num_domains = rng.choice([0, 2, 2, 3])
    hints = not num_domains or rng.random() < 0.5
    if hints:
        teachers.append({"ref_context": "live"})
    controllers = [{}, {"kl_coef": 2.0}, {"kl_coef": 0.0, "kl_target": None}, {"kl_target": 0.05, "kl_horizon": 4}]
    units = [{}, {"kl_unit": "sequence_mean"}, {"kl_unit": "sequence_sum"}]
    domains = {
        f"data/{index}": rng.choice(teachers) | rng.choice(controllers) | rng.choice(units)
        for index in range(num_domains)
    }
    settings = rng.choice(teachers)
    if domains and all(set(domain) & set(_REFERENCES) for domain in domains.values()):
        settings = {}  # it would have no effect
    settings = settings | rng.choice(controllers[::3]) | rng.choice(units)
    settings |= rng.choice(
        [
            *({"kl_estimator": name} for name in (None, "full", "forward", "jsd", "k2", "k3")),
            {"kl_estimator": "k1", "kl_placement": "advantage"},
            {"kl_estimator": "k1", "kl_placement": "reward"},
        ]
    )
    heads = [{}, {"kl_fused_head": False}, {"kl_recompute_logits": True}, {"aggregation": "seq-mean-token-mean"}]
    settings |= rng.choice(heads if "kl_placement" in settings else [*heads, {"plain_loss": "cross-entropy"}])
    options = {name: rng.random() < share for name, share in {"weights": 0.5, "mixed": 0.4, "keep_sets": 0.25}.items()}
    rows = make_rows(8, num_domains=num_domains, seed=seed, hints=hints, **options)
    layouts = [layout | {"packed": rng.random() < 0.5} for layout in rng.sample(LAYOUTS[ranks], 2)]
    return Case(policies, rows, settings, domains or None), layouts


def run_with_resume(case, layouts, folder):
    from megatron.core import dist_checkpointing, parallel_state

    loop, kl = case.start(layouts[0])
    case.run(loop, kl, steps=[0, 1])
    folder.mkdir(exist_ok=True)
    dist_checkpointing.save({"kl": kl.sharded_state_dict()}, str(folder))
    parallel_state.destroy_model_parallel()
    loop, kl = case.start(layouts[1])
    loop.load(case.policies[2])
    kl.load_state_dict(dist_checkpointing.load({"kl": kl.sharded_state_dict()}, str(folder))["kl"])
    case.run(loop, kl, steps=[2])
    parallel_state.destroy_model_parallel()
