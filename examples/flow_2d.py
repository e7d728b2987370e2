"""Train a flow-matching model by RL, with an adaptive KL and a lagged reference.

    torchrun --standalone --nproc-per-node 2 examples/flow_2d.py --output runs/flow

It pre-trains a small flow on a ring of eight Gaussians, tunes it towards the right-hand side with and without
the KL, and plots the samples. Run it again with more --steps to go on from the state that it saved.
"""

import argparse
import copy
import math
import os
from pathlib import Path

import torch
import torch.distributed as dist

import megatron_kl as mkl

SCHEDULE = mkl.FlowSchedule(torch.linspace(1000, 100, 10))
SAMPLES = 128
SDE_STEPS = 4
OPTIMIZER_STEPS = 2
MICRO_BATCH = 64
DEVICE = (
    torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if torch.cuda.is_available() else torch.device("cpu")
)


class Flow(torch.nn.Sequential):
    def __init__(self, fp16: bool = False) -> None:
        linear = torch.nn.Linear
        silu = torch.nn.SiLU
        super().__init__(linear(3, 96), silu(), linear(96, 96), silu(), linear(96, 96), silu(), linear(96, 2))
        self.fp16 = fp16

    def velocity(self, latents, timesteps):
        with torch.autocast(DEVICE.type, torch.float16, enabled=self.fp16):
            return self(torch.cat([latents, SCHEDULE.model_input(timesteps)[:, None]], 1))

    def transition(self, latents, timesteps):
        return SCHEDULE.transition(self.velocity(latents, timesteps), latents, timesteps)


def reward(points):
    return points[:, 0]


def pretrain(model: Flow, steps: int) -> None:
    adam = torch.optim.Adam(model.parameters())
    decay = torch.optim.lr_scheduler.OneCycleLR(adam, 1e-2, total_steps=steps)
    for _ in range(steps):
        angle = torch.randint(8, (256,), device=DEVICE) * math.pi / 4
        noise = torch.randn(2, 256, 2, device=DEVICE)
        data = 2 * torch.stack([angle.cos(), angle.sin()], 1) + 0.15 * noise[0]
        sigma = torch.rand(256, 1, device=DEVICE)
        velocity = model.velocity((1 - sigma) * data + sigma * noise[1], 1000 * sigma[:, 0])
        adam.zero_grad()
        ((velocity - (noise[1] - data)) ** 2).mean().backward()
        adam.step()
        decay.step()


@torch.no_grad()
def sample(model: Flow, count: int, *, explore: bool = True):
    """Return latents [count, J + 1, 2] and log-probabilities [count, J], by SDE steps; or by plain ODE steps."""
    latents = [torch.randn(count, 2, device=DEVICE)]
    log_probs = []
    for timestep in SCHEDULE.timesteps:
        x = latents[-1]
        timesteps = timestep.to(DEVICE).expand(count)
        step = model.transition(x, timesteps)
        latents.append(
            step.mean + step.std * torch.randn_like(x) if explore else x - step.step_size * model.velocity(x, timesteps)
        )
        log_probs.append(step.log_prob(latents[-1]))
    return torch.stack(latents, 1), torch.stack(log_probs, 1)


def roll_out(model: Flow, step: int) -> list:
    """Make the same pairs on every rank, to stand in for a rollout fleet."""
    torch.manual_seed(step)
    latents, log_probs = sample(model, SAMPLES)
    rewards = reward(latents[:, -1])
    timesteps = SCHEDULE.timesteps.to(DEVICE)
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
    samples = [
        {
            "latents": x,
            "timesteps": timesteps,
            "log_probs": logp,
            "advantage": a,
            "sde_step_indices": torch.randperm(10)[:SDE_STEPS],
        }
        for x, logp, a in zip(latents, log_probs, advantages.tolist(), strict=True)
    ]
    return mkl.flatten_trajectories(samples, SCHEDULE)


def collate(pairs: list, indices: list[int]) -> dict:
    """Filler repeats the first pair, with a mask of 0. Each row is a sequence of one token."""
    chosen = [pairs[index] for index in indices or [0]]
    names = ("latent", "next_latent", "timestep", "old_log_prob", "advantage")
    batch = {name: torch.stack([torch.as_tensor(getattr(pair, name)) for pair in chosen]).to(DEVICE) for name in names}
    return {**batch, "mask": torch.full((len(chosen), 1), bool(indices), device=DEVICE)}


class Tuner:
    def __init__(self, model: Flow, controller, *, lag: int, micro_batch_size: int = MICRO_BATCH) -> None:
        self.model = model
        self.controller = controller
        self.micro_batch_size = micro_batch_size
        self.reference = mkl.RollingReference(model, mkl.ReferenceSchedule(step_lag=lag), group=dist.group.WORLD)
        self.optimizer = torch.optim.Adam(model.parameters(), 2e-4)
        self.scaler = torch.amp.GradScaler(DEVICE.type, enabled=model.fp16)

    def step(self, pairs: list) -> float | None:
        """Train on one rollout batch, and return its mean KL."""
        sizes = {
            "dp_size": dist.get_world_size(),
            "num_steps": OPTIMIZER_STEPS,
            "micro_batch_size": self.micro_batch_size,
        }
        plan = mkl.dispatch([1] * len(pairs), **sizes)
        shares = [[collate(pairs, indices) for indices in step[dist.get_rank()]] for step in plan.steps]
        batches = [batch for share in shares for batch in share]
        with torch.no_grad():
            with self.reference.swapped():
                for batch in batches:
                    batch["reference"] = self.model.transition(batch["latent"], batch["timestep"])
            for batch in batches:
                start = self.model.transition(batch["latent"], batch["timestep"])
                self.controller.observe(start.kl(batch["reference"])[:, None], batch["mask"])
        updated = [self._optimize(share, plan.step_size(index)) for index, share in enumerate(shares)]
        mean_kl = self.controller.step(update=any(updated) and not self.reference.equals_policy)
        self.reference.advance(any(updated))
        return mean_kl

    def _optimize(self, batches: list[dict], total_pairs: int) -> bool:
        self.optimizer.zero_grad()
        for batch in batches:
            now = self.model.transition(batch["latent"], batch["timestep"])
            loss = mkl.clipped_policy_loss(
                now.log_prob(batch["next_latent"]), batch["old_log_prob"], batch["advantage"]
            )
            loss = loss + self.controller.value * now.kl(batch["reference"])
            self.scaler.scale(
                (loss * mkl.aggregation_weights(batch["mask"], tokens=total_pairs)[:, 0]).sum()
            ).backward()
        for parameter in self.model.parameters():
            dist.all_reduce(parameter.grad)  # a sum, because the weights are already global
        return mkl.scaled_step(self.scaler, self.optimizer, max_norm=1.0, group=dist.group.WORLD)

    def state_dict(self) -> dict:
        return {
            name: getattr(self, name).state_dict()
            for name in ("model", "controller", "reference", "optimizer", "scaler")
        }

    def load_state_dict(self, state: dict) -> None:
        for name, part in state.items():
            getattr(self, name).load_state_dict(part)


def plot(models: dict[str, Flow], path: Path) -> None:
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(1, len(models), figsize=(11, 3.8), layout="constrained")
    for axis, (title, model) in zip(axes, models.items(), strict=True):
        torch.manual_seed(0)
        points = sample(model, 2000, explore=False)[0][:, -1].cpu()
        axis.add_patch(plt.Circle((0, 0), 2, fill=False, color="0.7"))
        axis.scatter(*points.T, s=2, alpha=0.4)
        axis.set(title=f"{title}: reward {reward(points).mean():.2f}", aspect="equal", adjustable="datalim")
        print(axis.get_title())
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, default=Path("runs/flow"))
    parser.add_argument("--pretrain-steps", type=int, default=4000)
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--fp16", action="store_true")
    args = parser.parse_args()
    if DEVICE.type == "cuda":
        torch.cuda.set_device(DEVICE)
    dist.init_process_group("nccl" if DEVICE.type == "cuda" else "gloo")
    args.output.mkdir(parents=True, exist_ok=True)

    torch.manual_seed(0)
    models = {"before": Flow().to(DEVICE)}
    pretrain(models["before"], args.pretrain_steps)
    for parameter in models["before"].parameters():
        dist.broadcast(parameter.data, 0)
    controllers = {
        "with KL": mkl.PIKLController(3.0, 0.003, min_coef=0.003, max_coef=3000, group=dist.group.WORLD),
        "no KL": mkl.FixedKLController(0.0, group=dist.group.WORLD),
    }
    for name, controller in controllers.items():
        models[name] = copy.deepcopy(models["before"])
        models[name].fp16 = args.fp16
        tuner = Tuner(models[name], controller, lag=50)
        saved = args.output / f"{name}, rank {dist.get_rank()}.pt"
        if saved.exists():
            tuner.load_state_dict(torch.load(saved, map_location="cpu"))
        for step in range(tuner.reference.step, args.steps):
            mean_kl = tuner.step(roll_out(tuner.model, step))
            if dist.get_rank() == 0 and (step + 1) % 25 == 0:
                print(f"{name}: step {step}, KL {mean_kl:.4f}, coefficient {controller.value:.3g}", flush=True)
        torch.save(tuner.state_dict(), saved)
    if dist.get_rank() == 0:
        plot(models, args.output / "samples.png")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
