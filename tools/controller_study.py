"""The controllers on a small model, in a light loop with the package's own loss, estimator and references.

    python tools/controller_study.py settle     the KL's peak and its settling. Writes docs/img/controllers.png
    python tools/controller_study.py simulated  the same for simulated policies, with delays and noise
    python tools/controller_study.py hold       does Ziegler's rule hold the target, where a fixed coefficient doesn't?
    python tools/controller_study.py moving     what happens to an adaptive coefficient under a moving reference?
    python tools/controller_study.py lag        why can't a high coefficient hold the KL to a lagged reference down?

The policy is the built-in model without its attention, which the tasks don't need. A step takes milliseconds.
"""

import argparse
import collections
import functools
import itertools
import logging
import math
import random
import statistics
import warnings
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_kl import PIKLController, RollingReference, clipped_policy_loss, kl_estimate
from megatron_kl.rl.advantages import group_advantages
from megatron_kl.rl.controllers import KLController, make_controller
from megatron_kl.rl.schedules import make_schedule
from megatron_kl.settings import KLSettings

TOKENS = 16
WIDTH = 32
BATCH = 256
GROUP = 8
LENGTH = 8
TEXT_BATCH = 8  # sequences, when fine-tuning
STARTS = (10, 0.1)
SEED = 9101  # nothing was tuned on this one or the next
HORIZONS = (5, 10, 20, 40)  # in batches


class Job(NamedTuple):
    task: str = "RL"  # or "fine-tuning"
    optimizer: str = "Adam"  # or "SGD"
    lr: float = 3e-3
    steps: int = 600
    seed: int = SEED
    momentum: float = 0.9
    rewarded_steps: float = math.inf  # after these, the KL is the whole loss


class Run(NamedTuple):
    """Each has a value for every step."""

    kl: list[float]  # exact, over the batch's positions in RL and over all contexts in fine-tuning
    initial: list[float]  # the KL to step 0
    coef: list[float]
    reward: list[float]


class Policies(torch.nn.Module):
    """One for each controller. They start equal, and are trained side by side."""

    def __init__(self, count: int) -> None:
        super().__init__()
        shapes = [(WIDTH, 4 * WIDTH), (2 * WIDTH, WIDTH), (WIDTH, TOKENS)]
        weights = [torch.randn(TOKENS, WIDTH), *(0.02 * torch.randn(shape) for shape in shapes)]
        self.embedding, self.up, self.down, self.head = (torch.nn.Parameter(w.repeat(count, 1, 1)) for w in weights)

    def forward(self) -> Tensor:
        """log p(next token | token), [policies, 16, 16]."""
        gate, up = (F.rms_norm(self.embedding, [WIDTH]) @ self.up).chunk(2, -1)
        return (F.rms_norm(self.embedding + (F.silu(gate) * up) @ self.down, [WIDTH]) @ self.head).log_softmax(-1)

    def clip_gradients(self) -> None:
        """To a norm of 1 for each policy."""
        gradients = [parameter.grad for parameter in self.parameters() if parameter.grad is not None]
        norms = torch.cat([gradient.flatten(1) for gradient in gradients], 1).norm(dim=1)
        for gradient in gradients:
            gradient /= norms.clamp(min=1)[:, None, None]


def sample(table: Tensor, first: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's predecessor and the token itself, [policies, sequences, length]."""
    cumulative = table.detach().exp().cumsum(-1)[..., :-1].flatten(0, 1)
    offsets = TOKENS * torch.arange(len(table))[:, None]
    tokens = [first.expand(len(table), -1)]
    for uniform in torch.rand(LENGTH, *tokens[0].shape, 1):
        tokens.append(torch.searchsorted(F.embedding(offsets + tokens[-1], cumulative), uniform)[..., 0])
    return torch.stack(tokens[:-1], -1), torch.stack(tokens[1:], -1)


def lookup(table: Tensor, index: Tensor) -> Tensor:
    """Each policy's own entries, by their place in its flattened table."""
    return table.flatten(1).gather(1, index.flatten(1)).view_as(index)


def show(controller: KLController, kl: Tensor, log_ratio: Tensor | None) -> None:
    if isinstance(controller, PIKLController):
        controller.observe(kl, None, log_ratio=log_ratio)
        controller.step()
    else:  # the others need only the mean, which is quicker
        controller.update(kl.mean(), len(kl))


def train(job: Job, controllers: list[KLController], **schedule: float) -> list[Run]:
    """GRPO on counting up, with k3+; or fine-tuning on a random Markov chain's text, with the exact KL."""
    torch.manual_seed(job.seed)
    text = (1.5 * torch.randn(TOKENS, TOKENS)).log_softmax(-1).expand(len(controllers), -1, -1)
    policies = Policies(len(controllers))
    optimizer: torch.optim.Optimizer = torch.optim.SGD(policies.parameters(), job.lr, momentum=job.momentum)
    if job.optimizer == "Adam":
        optimizer = torch.optim.Adam(policies.parameters(), job.lr, betas=(job.momentum, 0.999), fused=True)
    reference = RollingReference(policies, make_schedule(KLSettings(**schedule)))
    group_ids = torch.arange(len(controllers) * BATCH) // GROUP
    initial = policies().detach()
    rows = []
    for step in range(job.steps):
        with reference.swapped(), torch.no_grad():
            ref_table = policies()
        table = policies()
        exact = (table.exp() * (table - ref_table)).sum(-1)
        if job.task == "RL":
            before, after = sample(table, group_ids[:BATCH] % TOKENS)
        else:
            before, after = sample(text, torch.randint(TOKENS, [TEXT_BATCH]))
        rewards = (after == (before + 1) % TOKENS).float().mean(-1)
        logprobs = lookup(table, TOKENS * before + after)
        if job.task == "RL":
            ref_logprobs = lookup(ref_table, TOKENS * before + after)
            advantages = group_advantages(rewards.flatten(), group_ids) * (step < job.rewarded_steps)
            loss = clipped_policy_loss(logprobs, logprobs, advantages.view(-1, BATCH, 1))
            kl = kl_estimate(logprobs, ref_logprobs, "k3+")
            log_ratios = list(logprobs.detach() - ref_logprobs)
            true_kl = lookup(exact, before).mean((1, 2))
        else:
            loss = -logprobs
            kl = lookup(exact, before)
            log_ratios = [None] * len(controllers)
            true_kl = exact.mean(1)
        coefs = torch.tensor([controller.value for controller in controllers])
        optimizer.zero_grad()
        (loss + coefs[:, None, None] * kl).mean((1, 2)).sum().backward()
        policies.clip_gradients()
        optimizer.step()
        to_initial = (table.exp() * (table - initial)).sum(-1).mean(1)
        rows.append(torch.stack([true_kl, to_initial, coefs, rewards.mean(1)], 1).detach())
        if not reference.equals_policy:
            for controller, values, log_ratio in zip(controllers, kl.detach(), log_ratios, strict=True):
                show(controller, values, log_ratio)
        reference.advance()
    return [Run(*columns) for columns in torch.stack(rows, -1).tolist()]


def controller(coef: float, target: float | None = None, horizon: float | None = None) -> KLController:
    return make_controller(KLSettings(kl_coef=coef, kl_target=target, kl_horizon=horizon), None)


@functools.cache
def right_coefficient(task: str, target: float) -> float:
    """The one that holds `target`."""
    (run,) = train(Job(task, steps=400, seed=SEED + 1), [controller(0.3, target)])
    return statistics.geometric_mean(run.coef[200:])


def ten_step_ratios(kls: list[float], target: float) -> list[float]:
    """The trailing mean's ratio to the target, at every step."""
    return [sum(kls[max(step - 9, 0) : step + 1]) / 10 / target for step in range(len(kls))]


def settling_step(kls: list[float], target: float) -> int:
    """The step from which the trailing 10-step mean stays within 15% of the target until the run ends."""
    return 1 + max(step for step, ratio in enumerate(ten_step_ratios(kls, target)) if abs(ratio - 1) > 0.15)


def compared(pi: list[float], zieglers: list[list[float]], target: float) -> str:
    """Cells: PI control's peak and settling step, the best horizon's, and the ratio of those steps."""
    best = min(zieglers, key=lambda kls: settling_step(kls, target))
    steps = [settling_step(kls, target) for kls in (pi, best)]
    peaks = [max(kls) / target for kls in (pi, best)]
    return f"{peaks[0]:.2f} | {steps[0]} | {peaks[1]:.1f} | {steps[1]} | {steps[1] / steps[0]:.1f}"


def settle() -> None:
    import matplotlib.pyplot as plt

    speeds = [Job(), Job(lr=1e-3, steps=800), Job(lr=3e-4, steps=1400), Job(lr=1e-4, steps=2200)]
    cases = [(job, 0.1) for job in speeds] + [(job, 0.3) for job in speeds[::2]]
    cases += [(Job(optimizer="SGD", lr=0.03, steps=800), 0.1)]
    cases += [(Job("fine-tuning", lr=lr, steps=steps), 0.05) for lr, steps in ((1e-3, 600), (3e-4, 1000))]
    figure, axes = plt.subplots(2, 2, figsize=(10, 5.5), layout="constrained")
    plotted = {(speeds[0], 0.1): axes[0], (speeds[2], 0.1): axes[1]}
    print("| Job | Target | Start | PI's peak | settles at | Ziegler's peak | settles at | Ratio |\n|-|-|-|-|-|-|-|-|")
    for job, target in cases:
        right = right_coefficient(job.task, target)
        sequences = BATCH if job.task == "RL" else TEXT_BATCH
        horizons = [None, *(horizon * sequences for horizon in HORIZONS)]
        runs = train(job, [controller(start * right, target, horizon) for start in STARTS for horizon in horizons])
        for place, start in enumerate(STARTS):
            pi, *zieglers = (run.kl for run in runs[place * len(horizons) : (place + 1) * len(horizons)])
            name = f"{job.task}, {job.optimizer} at {job.lr:g}, {job.steps} steps"
            print(f"| {name} | {target} | {start}x | {compared(pi, zieglers, target)} |", flush=True)
            if (job, target) in plotted:
                axis = plotted[job, target][place]
                axis.plot(pi, label="PI control", linewidth=1)
                best = min(zieglers, key=functools.partial(settling_step, target=target))
                axis.plot(best, label="Ziegler's rule, best horizon", linewidth=1)
                axis.axhspan(0.85 * target, 1.15 * target, color="0.85")
                axis.set(title=f"lr {job.lr:g}, from {start}x the right coefficient", xlabel="step")
                axis.set(ylabel="KL per token", ylim=(0, 4 * target))
    axes[0, 0].legend()
    figure.savefig(Path(__file__).parents[1] / "docs" / "img" / "controllers.png", dpi=90)


def simulate(controller: KLController, *, lag: int, delay: int, noise: float) -> list[float]:
    """The true KLs of a policy whose KL is x^2, for a target of 1, which a coefficient of 1 holds.

    Each step is one of SGD, with a rate of 1 / `lag`, on coefficient * x^2 / 2 - x, with the gradient clipped at 1.
    The controller sees the KL `delay` steps late, with log-normal noise of mean 1.
    """
    generator = random.Random(SEED)
    x = 0.0
    kls = []
    late = collections.deque([0.0] * delay)
    for _ in range(8 * lag + 600):
        x += max(1 - controller.value * x, -1) / lag
        kls.append(x * x)
        late.append(x * x)
        controller.update(late.popleft() * generator.lognormvariate(-(noise**2) / 2, noise), 1)
    return kls


def simulated() -> None:
    print("| Lag | Delay | Noise | Start | PI's peak | settles at | Ziegler's peak | settles at | Ratio |")
    print("|-|-|-|-|-|-|-|-|-|")
    policies = [(2, 0, 0.03), (10, 1, 0.03), (30, 4, 0.03), (30, 1, 0.3), (300, 1, 0.3), (3000, 1, 0.03)]
    for (lag, delay, noise), start in itertools.product(policies, STARTS):
        pi, *zieglers = (
            simulate(controller(start, 1, horizon), lag=lag, delay=delay, noise=noise) for horizon in (None, *HORIZONS)
        )
        print(f"| {lag} | {delay} | {noise:.0%} | {start}x | {compared(pi, zieglers, 1)} |", flush=True)


def hold() -> None:
    target = 0.3
    right = right_coefficient("RL", target)
    print("| Start | 10-step KL / target, last third | Fixed: KL / target | Reward, early and late |\n|-|-|-|-|")
    for start in STARTS:
        run, fixed = train(Job(steps=900), [controller(start * right, target, 20 * BATCH), controller(start * right)])
        late = ten_step_ratios(run.kl, target)[600:]
        drift = statistics.fmean(fixed.kl[600:]) / target
        rise = f"{statistics.fmean(run.reward[:50]):.2f}, {statistics.fmean(run.reward[-50:]):.2f}"
        print(f"| {start}x | {min(late):.2f} to {max(late):.2f} | {drift:.2g} | {rise} |", flush=True)


def moving() -> None:
    references = [{}, {"kl_penalty_step_lag": 4}, {"kl_penalty_step_lag": 32}]
    references += [{"kl_ref_reset_interval": 50}, {"kl_ref_ema_decay": 0.99}]
    targets = (0.1, 0.003)
    print("| Reference | Target | KL / target, steps 50-150 | Coefficient at 150 | at 600 | KL to step 0 | Reward |")
    print("|-|-|-|-|-|-|-|")
    for reference in references:
        name = ", ".join(f"{key}={value}" for key, value in reference.items()) or "frozen"
        runs = train(Job(), [controller(0.3, target) for target in targets], **reference)
        for target, run in zip(targets, runs, strict=True):
            ratio = statistics.fmean(run.kl[50:150]) / target
            coefs = f"{run.coef[150]:.2g} | {run.coef[-1]:.2g}"
            print(f"| {name} | {target} | {ratio:.2f} | {coefs} | {run.initial[-1]:.2g} | {run.reward[-1]:.2f} |")


def lag() -> None:
    jobs = {"none": Job(), "no reward after step 32": Job(rewarded_steps=32), "no momentum": Job(momentum=0.0)}
    rules = {"3": (3, None), "300": (300, None), "PI": (0.3, 0.003)}
    print("| Change | Coefficient | KL, steps 0-100 | 200-300 | 500-600 | Last coefficient | Reward |\n|-|-|-|-|-|-|-|")
    for change, job in jobs.items():
        runs = train(job, [controller(*rule) for rule in rules.values()], kl_penalty_step_lag=32)
        for rule, run in zip(rules, runs, strict=True):
            kls = " | ".join(f"{statistics.fmean(run.kl[start : start + 100]):.2g}" for start in (0, 200, 500))
            print(f"| {change} | {rule} | {kls} | {run.coef[-1]:.3g} | {run.reward[-1]:.2f} |", flush=True)


if __name__ == "__main__":
    studies = {"settle": settle, "simulated": simulated, "hold": hold, "moving": moving, "lag": lag}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", choices=studies)
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    warnings.filterwarnings("ignore", ".*KL")
    studies[parser.parse_args().study]()
