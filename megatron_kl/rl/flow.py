"""In a flow-matching policy, one denoising transition is one action, with a Gaussian log-probability and KL."""

import contextlib
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_kl._support import check_choice, check_integer, check_number

_FIELDS = ("latents", "timesteps", "log_probs", "sde_step_indices", "advantage")


class Transition(NamedTuple):
    """A Transition is x' ~ N(mean, std^2), in fp32. `mean` is [b, ...]; the others broadcast against it."""

    mean: Tensor
    std: Tensor
    step_size: Tensor  # sigma - sigma', > 0

    def log_prob(self, next_latents: Tensor) -> Tensor:
        """Return [b], the mean over a latent's elements of log N(x'; mean, std^2). Gradient flows to `mean` alone."""
        _check_shapes(next_latents=next_latents, mean=self.mean)
        z = (next_latents.detach().float() - self.mean) / self.std
        return _per_pair(-0.5 * z * z - self.std.log() - 0.5 * math.log(2 * math.pi))

    def kl(self, reference: "Transition", kind: str = "true") -> Tensor:
        """Return [b], the mean over elements of KL(self || reference) = (mean - reference's)^2 / (2 std^2).

        Both come from the same latents and timesteps, so they share `std`. kind="step_scaled" is that times the step
        size, as miles_diffusion has it. No gradient flows to the reference.
        """
        check_choice("kind", kind, ("true", "step_scaled"))
        _check_shapes(reference=reference.mean, mean=self.mean)
        if not torch.allclose(self.std, reference.std):
            raise ValueError("the two transitions differ in std: give both the same timesteps and noise level")
        kl = 0.5 * ((self.mean - reference.mean.detach()) / self.std) ** 2
        return _per_pair(kl if kind == "true" else kl * self.step_size)


def _per_pair(values: Tensor) -> Tensor:
    return values[..., None].flatten(1).mean(1)


def _check_shapes(**tensors: Tensor) -> None:
    if len({tensor.shape for tensor in tensors.values()}) > 1:
        raise ValueError(" and ".join(f"{name} {tuple(t.shape)}" for name, t in tensors.items()) + " differ in shape")


class FlowSchedule:
    """A FlowSchedule holds a scheduler's raw `timesteps` [J] and noise levels `sigmas` [J + 1], both falling.

    Without `sigmas`, they are timesteps / num_train_timesteps, and a last 0. `needs_timestep_scaling` says whether
    the model takes its timestep divided by `num_train_timesteps`.
    """

    def __init__(
        self,
        timesteps: Tensor | Sequence[float],
        sigmas: Tensor | Sequence[float] | None = None,
        *,
        num_train_timesteps: int = 1000,
        needs_timestep_scaling: bool = True,
    ) -> None:
        self.timesteps = torch.as_tensor(timesteps).float().cpu()
        self._divisor = check_integer("num_train_timesteps", num_train_timesteps) if needs_timestep_scaling else 1
        if sigmas is None:
            sigmas = torch.nn.functional.pad(self.timesteps / num_train_timesteps, (0, 1))
        self.sigmas = torch.as_tensor(sigmas).float().cpu()
        if self.timesteps.dim() != 1 or not len(self.timesteps) or self.sigmas.shape != (len(self.timesteps) + 1,):
            raise ValueError(
                f"{tuple(self.timesteps.shape)} timesteps need one more sigma, got {tuple(self.sigmas.shape)}"
            )
        if not ((self.sigmas.diff() < 0).all() and self.sigmas[0] <= 1 and self.sigmas[-1] >= 0):
            raise ValueError("sigmas must fall strictly, from at most 1 to at least 0")

    def model_input(self, timesteps: Tensor) -> Tensor:
        """Return what the network takes for raw `timesteps`. Every other method takes the raw ones."""
        return timesteps / self._divisor

    def index(self, timesteps: Tensor, names: Sequence[object] | None = None) -> Tensor:
        """Return each timestep's place in the schedule. Errors name a sample by `names`, or else by its row."""
        wanted = timesteps.detach().float().cpu().reshape(-1)
        distance, index = (wanted[:, None] - self.timesteps).abs().min(1)
        for row in (~(distance <= 1e-6 * wanted.abs())).nonzero()[:, 0].tolist():
            raise ValueError(
                f"sample {names[row] if names else row}: timesteps holds {wanted[row]:g}, which isn't in the schedule "
                f"({self.timesteps[0]:g} to {self.timesteps[-1]:g}). Pass raw timesteps, unscaled and in fp32."
            )
        return index

    def transition(
        self, velocity: Tensor, latents: Tensor, timesteps: Tensor, noise_level: float | Tensor = 0.7
    ) -> Transition:
        """Return the SDE step from `latents` x [b, ...] at raw `timesteps` [b], given the model's `velocity` v.

        With the step's noise levels sigma > sigma', D = sigma' - sigma and s = noise_level sqrt(sigma / (1 - sigma)):

            mean = x (1 + s^2 D / (2 sigma)) + v D (1 + s^2 (1 - sigma) / (2 sigma))        std = s sqrt(-D)

        At sigma = 1, the schedule's second sigma stands in under the root. Gradient flows to `velocity`.
        """
        _check_shapes(velocity=velocity, latents=latents)
        if timesteps.shape != latents.shape[:1]:
            raise ValueError(f"timesteps has shape {tuple(timesteps.shape)}, but there are {len(latents)} latents")
        index = self.index(timesteps)
        eta = torch.as_tensor(noise_level).float().cpu().expand(len(latents))
        for row, level in enumerate(eta.tolist()):
            check_number(f"sample {row}: noise_level", level)
        sigma = self.sigmas[index]
        delta = self.sigmas.diff()[index]
        variance = eta**2 * sigma / (1 - torch.where(sigma == 1, self.sigmas[1], sigma))
        factors = [1 + variance * delta / (2 * sigma), delta * (1 + variance * (1 - sigma) / (2 * sigma))]
        per_pair = torch.stack([*factors, (variance * -delta).sqrt(), -delta]).to(latents.device)
        latents_factor, velocity_factor, std, step_size = per_pair.view(4, len(latents), *[1] * (latents.dim() - 1))
        return Transition(
            latents.detach().float() * latents_factor + velocity.float() * velocity_factor, std, step_size
        )


@dataclasses.dataclass(frozen=True)
class TrainPair:
    """A TrainPair is one transition of one sample. Its tensors are views of `sample`, the sample's whole mapping."""

    sample_index: int
    step_index: int
    latent: Tensor
    next_latent: Tensor
    timestep: Tensor
    old_log_prob: Tensor
    advantage: float
    sample: Mapping[str, Any]


def _tensor(sample: Mapping[str, Any], index: int, name: str, dims: int) -> Tensor:
    with contextlib.suppress(TypeError, ValueError, RuntimeError):
        values = torch.as_tensor(sample[name])
        if values.dim() == 1 if dims else values.numel() == 1:
            return values
    wanted = "a list of numbers" if dims else "one number"
    raise ValueError(f"sample {index}: {name} must be {wanted}, got {sample[name]!r:.60}")


def flatten_trajectories(samples: Sequence[Mapping[str, Any]], schedule: FlowSchedule) -> list[TrainPair]:
    """Return every sample's pairs, sample by sample, each in the order of its own `sde_step_indices`.

    A sample has `latents` [J + 1, ...], raw `timesteps` [J], `log_probs` [J], `sde_step_indices` and `advantage`.
    Its other fields, such as its conditioning, stay reachable through `TrainPair.sample`.
    """
    pairs = []
    for index, sample in enumerate(samples):
        for name in _FIELDS:
            if sample.get(name) is None:
                raise ValueError(f"sample {index}: the field {name} is missing")
        latents = sample["latents"]
        count = len(sample["latents"]) - 1
        timesteps, log_probs = (_tensor(sample, index, name, 1) for name in ("timesteps", "log_probs"))
        for name, values in {"timesteps": timesteps, "log_probs": log_probs}.items():
            if values.shape != (count,):
                raise ValueError(
                    f"sample {index}: {name} has shape {tuple(values.shape)}, but latents has {count} steps"
                )
        if sample.get("noise_level") is not None:
            check_number(f"sample {index}: noise_level", float(_tensor(sample, index, "noise_level", 0)))
        _tensor(sample, index, "advantage", 0)  # only a check: the tensor would round a Python float to fp32
        if not math.isfinite(advantage := float(sample["advantage"])):
            raise ValueError(f"sample {index}: advantage is {advantage}")
        steps = _tensor(sample, index, "sde_step_indices", 1).tolist()
        if len(set(steps)) < len(steps) or not all(type(step) is int and 0 <= step < count for step in steps):
            raise ValueError(f"sample {index}: sde_step_indices must be distinct integers below {count}, got {steps}")
        if not log_probs[steps].isfinite().all():
            raise ValueError(f"sample {index}: log_probs isn't finite at an SDE step. Was its noise level 0?")
        schedule.index(timesteps[steps], [index] * len(steps))
        pairs += [
            TrainPair(index, j, latents[j], latents[j + 1], timesteps[j], log_probs[j], advantage, sample)
            for j in steps
        ]
    if not pairs:
        raise ValueError("no sample has an entry in sde_step_indices, so there is nothing to train on")
    return pairs
