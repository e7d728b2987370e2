"""Compute in float64 what a KL term by sample should give: any divergence, with teachers, coefficients and a share."""

import functools
import math
import types
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import yaml

from tests.hosts import oracle
from tests.support.loops import Loop
from tests.support.models import distributions, load, make_rollouts

JSD_BETA = 0.3
SOURCES = ["gsm8k", "chat", "code", "aime", "gsm8k", "poems", "code", "chat"]


class Models(NamedTuple):
    policy: Path
    reference: Path
    math: Path
    code: Path

    @classmethod
    def of(cls, tiny, **sizes):
        sizes = {"num_hidden_layers": 2, "vocab_size": 128, **sizes}
        return cls(*(tiny(drift=drift, **sizes) for drift in (0.0, 0.02, 0.03, -0.025)))


class Domain(NamedTuple):
    name: str
    teacher: Path
    coef: float


def rollouts(count=8, *, seed=0):
    """Two samples of a group have the same tokens and other sources, and one sample has nothing in the loss."""
    rows = make_rollouts(count, group_size=2, seed=seed)
    for row in rows:  # verl divides a micro-batch's count of tokens by CP, and drops the remainder
        row["prompt_ids"] = row["prompt_ids"] + [7] * (len(row["prompt_ids"] + row["response_ids"]) % 2)
    rows[3] = {**rows[2], "reward": rows[3]["reward"]}
    rows[-1]["loss_mask"] = [0] * len(rows[-1]["loss_mask"])
    return [{**row, "source": SOURCES[number % len(SOURCES)]} for number, row in enumerate(rows)]


def write_domains(folder, models, **of_math):
    """Return the file, and each source's domain in a job whose own coefficient is 0.5."""
    domains = {
        "math": {"sources": ["gsm8k", "aime"], "ref_checkpoint": str(models.math), "kl_coef": 2.0, **of_math},
        "code": {"ref_checkpoint": str(models.code), "kl_coef": 0.25},
        "chat": None,
        "no_kl": ["poems"],
    }
    path = folder / "domains.yaml"
    path.write_text(yaml.safe_dump(domains))
    of_math = Domain("math", models.math, 2.0)
    others = {"code": Domain("code", models.code, 0.25), "chat": Domain("chat", models.reference, 0.5), "poems": None}
    return path, {"gsm8k": of_math, "aime": of_math, **others}


def one_domain(reference, coef=0.5):
    return dict.fromkeys(SOURCES, Domain("", reference, coef))


@functools.cache
def _frozen(folder):
    return load(folder).requires_grad_(False)


def divergence(name, policy, teacher, row):
    """Return it for the row's tokens in the loss. `k3` is the hosts' own, and `k3+` ours, with the true gradient."""
    live = torch.tensor(row["loss_mask"]).bool()
    log_p, log_q = (distributions(model, row, oracle.TEMPERATURE)[live] for model in (policy, _frozen(teacher)))
    p, q = log_p.exp(), log_q.exp()
    if name == "full":
        return (p * (log_p - log_q)).sum(-1)
    if name == "forward":
        return (q * (log_q - log_p)).sum(-1)
    if name == "jsd":
        log_m = (JSD_BETA * q + (1 - JSD_BETA) * p).log()
        return (JSD_BETA * q * (log_q - log_m) + (1 - JSD_BETA) * p * (log_p - log_m)).sum(-1)
    labels = torch.tensor(row["response_ids"])[live, None]
    log_p, log_q = log_p.gather(1, labels)[:, 0], log_q.gather(1, labels)[:, 0]
    return oracle.k3(log_p, log_q) if name == "k3" else oracle.true_kl(log_p, log_q, log_p.detach())


def policy_gradient_loss(policy, row):
    """Return PPO's loss at a ratio of 1, up to a constant, for the row's tokens in the loss."""
    logprobs = distributions(policy, row, oracle.TEMPERATURE).gather(1, torch.tensor(row["response_ids"])[:, None])
    return -(row["reward"] - 0.5) * logprobs[torch.tensor(row["loss_mask"]).bool(), 0]


def shares(rows, scored, domains, *, fraction):
    """Check that `scored` is a share of one rank's `rows` of one step, and return their weights."""
    with_kl = [domains[row["source"]] is not None and any(row["loss_mask"]) for row in rows]
    assert not any(is_scored > has_kl for is_scored, has_kl in zip(scored, with_kl, strict=True))
    assert sum(scored) == math.ceil(fraction * sum(with_kl))
    return [sum(with_kl) / sum(scored) if is_scored else 0.0 for is_scored in scored]


def check_metrics(metrics, estimator, policy, rows, domains):
    """`rows` are those that were scored."""
    by_name = {}
    for row in rows:
        domain = domains[row["source"]]
        for prefix in {"kl", f"kl/{domain.name}".rstrip("/")}:
            by_name.setdefault(prefix, []).append(divergence(estimator, policy, domain.teacher, row).detach())
        assert metrics[f"kl/{domain.name}/coef".replace("//", "/")] == pytest.approx(domain.coef, rel=1e-4)
    wanted = {f"{prefix}/mean": torch.cat(values).mean().item() for prefix, values in by_name.items()}
    assert {name: value for name, value in metrics.items() if name.endswith("/mean")} == pytest.approx(wanted, rel=2e-4)


def check_grads(chunks, folder, policy):
    """Hold this rank's `main_grad` against the gradient in the transformers model `policy`."""
    grads = {name: parameter.grad for name, parameter in policy.named_parameters()}
    for name, stacked in list(grads.items()):
        prefix, _, kind = name.partition(".experts.")
        for expert, grad in enumerate(stacked if kind else []):  # transformers stacks what its files keep apart
            parts = zip(("gate", "up"), grad.chunk(2), strict=True) if kind == "gate_up_proj" else [("down", grad)]
            grads |= {f"{prefix}.experts.{expert}.{part}_proj.weight": values for part, values in parts}
    Loop.check_grads(types.SimpleNamespace(chunks=chunks, folder=folder), grads)
