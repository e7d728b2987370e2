"""The controllers on the built-in task, in a light loop with the package's own loss, estimator and references.

    python tools/controller_study.py hold      does Ziegler's rule hold the target, where a fixed coefficient doesn't?
    python tools/controller_study.py settle    how much sooner does PI control settle? Writes docs/img/controllers.png
    python tools/controller_study.py moving    what happens to an adaptive coefficient under a moving reference?
    python tools/controller_study.py lag       why can't a high coefficient hold the KL to a lagged reference down?
    python tools/controller_study.py noise     does PI control hold a small target on k1? This one simulates its policy.

The policy is the built-in model without its attention, which the task doesn't need. A step takes milliseconds.
"""

import argparse
import functools
import itertools
import logging
import math
import statistics
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.nn.functional as F

from megatron_kl import PIKLController, RollingReference, clipped_policy_loss, kl_estimate
from megatron_kl.rl.advantages import group_advantages
from megatron_kl.rl.controllers import make_controller
from megatron_kl.rl.schedules import make_schedule
from megatron_kl.settings import KLSettings

TOKENS = 16
WIDTH = 32
BATCH = 256
GROUP = 8
LENGTH = 8
LR = 3e-3
TARGETS = (0.1, 0.3)
STARTS = (10, 0.1)
SEEDS = range(9101, 9106)  # nothing was tuned on these
HORIZONS = (5, 10, 15, 20, 30, 40)  # in batches
STEPS = 900


class Policy(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = torch.nn.Parameter(torch.randn(TOKENS, WIDTH))
        shapes = [(WIDTH, 4 * WIDTH), (2 * WIDTH, WIDTH), (WIDTH, TOKENS)]
        self.up, self.down, self.head = (torch.nn.Parameter(0.02 * torch.randn(shape)) for shape in shapes)

    def forward(self) -> torch.Tensor:
        """log p(next token | token), [16, 16]."""
        gate, up = (F.rms_norm(self.embedding, [WIDTH]) @ self.up).chunk(2, -1)
        return (F.rms_norm(self.embedding + (F.silu(gate) * up) @ self.down, [WIDTH]) @ self.head).log_softmax(-1)


def run(
    seed: int, *, momentum: float = 0.9, rewarded_steps: float = math.inf, **options: float
) -> Iterator[dict[str, float]]:
    """Endless GRPO steps, with `KLSettings(**options)`. After `rewarded_steps`, the KL is the whole loss."""
    torch.manual_seed(seed)
    policy = Policy()
    settings = KLSettings(**options)
    group_ids = torch.arange(BATCH) // GROUP
    adam = torch.optim.Adam(policy.parameters(), LR, betas=(momentum, 0.999), fused=True)
    controller = make_controller(settings, None)
    reference = RollingReference(policy, make_schedule(settings))
    initial = policy().detach()
    for step in itertools.count():
        with reference.swapped(), torch.no_grad():
            ref_table = policy()
        table = policy()
        tokens = [group_ids % TOKENS]
        cumulative = table.detach().exp().cumsum(-1)[:, :-1]
        for uniform in torch.rand(LENGTH, BATCH, 1):
            tokens.append((cumulative[tokens[-1]] < uniform).sum(-1))
        before = torch.stack(tokens[:-1], 1)
        after = torch.stack(tokens[1:], 1)
        rewards = (after == (before + 1) % TOKENS).float().mean(1)
        logprobs = table[before, after]
        ref_logprobs = ref_table[before, after]
        kl = kl_estimate(logprobs, ref_logprobs, "k3+")
        advantages = group_advantages(rewards, group_ids) * (step < rewarded_steps)
        loss = clipped_policy_loss(logprobs, logprobs, advantages[:, None])
        adam.zero_grad()
        (loss + controller.value * kl).mean().backward()
        torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
        adam.step()
        row = {"coef": controller.value, "reward": rewards.mean().item()}
        row["initial"] = (table.exp() * (table - initial)).sum(-1).mean().item()
        controller.observe(kl, None, log_ratio=logprobs - ref_logprobs)
        yield {**row, "kl": controller.step(update=not reference.equals_policy)}
        reference.advance()


def column(steps: int, name: str, seed: int, **options: float) -> list[float]:
    return [row[name] for row in itertools.islice(run(seed, **options), steps)]


@functools.cache
def right_coefficient(target: float) -> float:
    """The one that holds `target`, found on a seed of its own."""
    return statistics.geometric_mean(column(600, "coef", 0, kl_coef=0.3, kl_target=target)[300:])


def worst_late_ratio(kls: list[float], target: float) -> float:
    """KL / target, for the 10-step mean of the last third that is furthest from the target."""
    late = kls[len(kls) * 2 // 3 :]
    return max((statistics.fmean(late[i : i + 10]) / target for i in range(len(late) - 9)), key=lambda r: abs(r - 1))


def settling_step(rows: Iterator[dict[str, float]], target: float, limit: int) -> int | None:
    """The first step from which the trailing 10-step mean stays within 15% for 50 steps, if that is before `limit`."""
    kls = []
    since = 9
    for step, row in enumerate(rows):
        kls.append(row["kl"])
        if step >= 9 and abs(statistics.fmean(kls[-10:]) / target - 1) > 0.15:
            since = step + 1
        if since >= limit:
            return None
        if step - since + 1 == 50:
            return since
    return None


def hold() -> None:
    target = TARGETS[1]
    right = right_coefficient(target)
    print(f"target {target}, right coefficient {right:.3g}, horizon 20 batches\n")
    print(
        "| Seed | Start | Worst 10-step KL / target | Fixed: late KL / target | Reward, early and late |\n|-|-|-|-|-|"
    )
    for seed, start in itertools.product(SEEDS, STARTS):
        rows = list(itertools.islice(run(seed, kl_coef=start * right, kl_target=target, kl_horizon=20 * BATCH), STEPS))
        worst = worst_late_ratio([row["kl"] for row in rows], target)
        rewards = [row["reward"] for row in rows]
        fixed = statistics.fmean(column(STEPS, "kl", seed, kl_coef=start * right)[600:]) / target
        rise = f"{statistics.fmean(rewards[:50]):.2f}, {statistics.fmean(rewards[-50:]):.2f}"
        print(f"| {seed} | {start}x | {worst:.2f} | {fixed:.2g} | {rise} |", flush=True)


def settle() -> None:
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(2, 2, figsize=(10, 5.5), sharex=True, layout="constrained")
    print("| Target | Start | PI settles at | Best horizon's step (horizon) | Ratios |\n|-|-|-|-|-|")
    ratios = []
    for (target, start), axis in zip(itertools.product(TARGETS, STARTS), axes.flat, strict=True):
        options = {"kl_coef": start * right_coefficient(target), "kl_target": target}
        cases = []
        for seed in SEEDS:
            best = (STEPS, 0)  # each seed gets its own best horizon, which favours Ziegler's rule
            for horizon in sorted(HORIZONS, key=lambda h: abs(h - 20)):
                step = settling_step(run(seed, kl_horizon=horizon * BATCH, **options), target, best[0])
                best = best if step is None else (step, horizon)
            cases.append((settling_step(run(seed, **options), target, STEPS) or STEPS, *best))
        ratios += [step / pi for pi, step, _ in cases]
        cells = [[f"{pi}", f"{step} ({horizon})", f"{step / pi:.1f}"] for pi, step, horizon in cases]
        print(f"| {target} | {start}x | " + " | ".join(map(", ".join, zip(*cells, strict=True))) + " |", flush=True)
        for label, horizon in (("PI", None), (f"2019 rule, horizon {cases[0][2]} batches", cases[0][2] * BATCH)):
            axis.plot(column(400, "kl", SEEDS[0], kl_horizon=horizon, **options), label=label, linewidth=1)
        axis.axhspan(0.85 * target, 1.15 * target, color="0.85")
        axis.set(title=f"target {target}, starting at {start}x the right coefficient", ylabel="KL per token")
        axis.legend()
    figure.supxlabel("step")
    figure.savefig(Path(__file__).parents[1] / "docs" / "img" / "controllers.png", dpi=90)
    print(f"\nratio: least {min(ratios):.2f}, geometric mean {statistics.geometric_mean(ratios):.2f}")


def moving() -> None:
    references = [{}, {"kl_penalty_step_lag": 4}, {"kl_penalty_step_lag": 32}]
    references += [{"kl_ref_reset_interval": 50}, {"kl_ref_ema_decay": 0.99}]
    print("| Reference | Target | KL / target, steps 50-150 | Coefficient at 150 | at 600 | KL to step 0 | Reward |")
    print("|-|-|-|-|-|-|-|")
    for reference, target in itertools.product(references, (0.1, 0.003)):
        rows = list(itertools.islice(run(SEEDS[0], kl_coef=0.3, kl_target=target, **reference), 600))
        ratio = statistics.fmean(row["kl"] for row in rows[50:150]) / target
        last = rows[-1]
        name = ", ".join(f"{key}={value}" for key, value in reference.items()) or "frozen"
        coefs = f"{rows[150]['coef']:.2g} | {last['coef']:.2g}"
        print(
            f"| {name} | {target} | {ratio:.2f} | {coefs} | {last['initial']:.2g} | {last['reward']:.2f} |", flush=True
        )


def lag() -> None:
    changes = {
        "none": {},
        "no reward after step 32": {"rewarded_steps": 32},
        "Adam without momentum": {"momentum": 0.0},
    }
    rules = {"3": {"kl_coef": 3}, "300": {"kl_coef": 300}, "PI": {"kl_coef": 0.3, "kl_target": 0.003}}
    print("| Change | Coefficient | KL, steps 0-100 | 200-300 | 500-600 | Last coefficient | Reward |\n|-|-|-|-|-|-|-|")
    for change, rule in itertools.product(changes, rules):
        rows = list(itertools.islice(run(SEEDS[0], kl_penalty_step_lag=32, **changes[change], **rules[rule]), 600))
        kls = [f"{statistics.fmean(row['kl'] for row in rows[start : start + 100]):.2g}" for start in (0, 200, 500)]
        ending = f"{rows[-1]['coef']:.3g} | {rows[-1]['reward']:.2f}"
        print(f"| {change} | {rule} | {' | '.join(kls)} | {ending} |", flush=True)


def simulate(seed: int, *, target: float, rate: float, steps: int = 400) -> tuple[float, float]:
    """The second half's true KL / target, and the share of all steps that halve or double the coefficient.

    The policy is one distribution, reference * e^(tilt * rewards). The tilt goes `rate` of the way to its optimum,
    1 / coefficient, at each step. The controller is shown k1 and nothing else.
    """
    torch.manual_seed(seed)
    logits, rewards = torch.randn(2, 50, dtype=torch.float64)
    controller = PIKLController(1.0, target, group=None)
    tilt = 0.0
    kls = []
    jumps = 0
    for _ in range(steps):
        coef = controller.value
        tilt += rate * (1 / coef - tilt)
        policy = (logits + tilt * rewards).log_softmax(0)
        k1 = policy - logits.log_softmax(0)
        controller.observe(k1[torch.multinomial(policy.exp(), BATCH * LENGTH, replacement=True)], None)
        controller.step()
        kls.append((policy.exp() * k1).sum().item())
        jumps += abs(math.log2(controller.value / coef)) > 0.999
    return statistics.fmean(kls[steps // 2 :]) / target, jumps / steps


def noise() -> None:
    print("| Rate | Target | True KL / target | Most steps that halve or double |\n|-|-|-|-|")
    for rate, target in itertools.product((0.03, 0.1, 0.3, 0.6, 1.0), (1e-2, 1e-3, 1e-4)):
        ratios, jumps = zip(*(simulate(seed, target=target, rate=rate) for seed in SEEDS[:3]), strict=True)
        print(f"| {rate} | {target:g} | {min(ratios):.2f} to {max(ratios):.2f} | {max(jumps):.1%} |", flush=True)


if __name__ == "__main__":
    studies = {"hold": hold, "settle": settle, "moving": moving, "lag": lag, "noise": noise}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", choices=studies)
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    warnings.filterwarnings("ignore", "The KL")
    studies[parser.parse_args().study]()
