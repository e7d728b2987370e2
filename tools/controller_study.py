"""The controllers on the built-in task, in a light loop with the package's own loss, estimator and references.

    python tools/controller_study.py hold      does Ziegler's rule hold the target, where a fixed coefficient doesn't?
    python tools/controller_study.py settle    how much sooner does PI control settle? Writes docs/img/controllers.png
    python tools/controller_study.py moving    what happens to an adaptive coefficient under a moving reference?

The policy is the built-in model without its attention, which the task doesn't need. A step takes milliseconds.
"""

import argparse
import itertools
import logging
import statistics
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.nn.functional as F

from megatron_kl import RollingReference, clipped_policy_loss, kl_estimate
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
SEEDS = range(301, 306)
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


def run(seed: int, **options: float) -> Iterator[dict[str, float]]:
    """Endless GRPO steps, with `KLSettings(**options)`."""
    torch.manual_seed(seed)
    policy = Policy()
    settings = KLSettings(**options)
    group_ids = torch.arange(BATCH) // GROUP
    adam = torch.optim.Adam(policy.parameters(), LR, fused=True)
    controller = make_controller(settings, None)
    reference = RollingReference(policy, make_schedule(settings))
    initial = policy().detach()
    while True:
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
        kl = kl_estimate(logprobs, ref_table[before, after], "k3+")
        loss = clipped_policy_loss(logprobs, logprobs, group_advantages(rewards, group_ids)[:, None])
        adam.zero_grad()
        (loss + controller.value * kl).mean().backward()
        torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
        adam.step()
        row = {"coef": controller.value, "reward": rewards.mean().item()}
        row["initial"] = (table.exp() * (table - initial)).sum(-1).mean().item()
        controller.observe(kl, torch.ones_like(kl))
        yield {**row, "kl": controller.step(update=not reference.equals_policy)}
        reference.advance()


def column(steps: int, name: str, seed: int, **options: float) -> list[float]:
    return [row[name] for row in itertools.islice(run(seed, **options), steps)]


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


if __name__ == "__main__":
    studies = {"hold": hold, "settle": settle, "moving": moving}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", choices=studies)
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    warnings.filterwarnings("ignore", "The KL")
    studies[parser.parse_args().study]()
