"""One benchmark's inputs, and the right answer for some of its rows."""

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_kl.app.options import BenchOptions
from megatron_kl.mcore.chunks import DTYPES
from megatron_kl.ops import groups

CHECKED_ROWS = 8


class Problem:
    """Logits [T, V/tp], or hidden states [T, H] and a head [V/tp, H]. The last rows are the masked ones."""

    def __init__(self, options: BenchOptions, dtype: str, backward: bool) -> None:
        self.options, self.backward, self.dtype = options, backward, DTYPES[dtype]
        self.group, self.ranks = dist.group.WORLD, dist.get_world_size()
        self.device, self.width = groups.device_for(self.group), options.vocab // self.ranks
        shape = f"T={options.tokens}, V={options.vocab}" + f", H={options.hidden}" * (options.op == "hidden")
        work = "forward + backward" if backward else "forward only"
        self.title = f"score_{options.op}, {shape}, {dtype}, {options.masked:.0%} masked, {work}"
        self.live_rows = max(1, round(options.tokens * (1 - options.masked)))
        self.mask = torch.arange(options.tokens, device=self.device) < self.live_rows
        self.refill(0)

    def refill(self, seed: int) -> None:
        """Fresh random inputs. All but the shard are the same on every rank."""
        tokens, hidden = self.options.tokens, self.options.hidden
        torch.manual_seed(seed)
        self.labels = torch.randint(self.options.vocab, (tokens,), device=self.device)
        self.upstream = torch.randn(3, tokens, device=self.device) * self.mask
        self.operands = [self._normal(tokens, hidden)] if self.options.op == "hidden" else []
        noise = 0.3 * torch.randn(tokens, device=self.device)
        torch.manual_seed(seed + 1000 * (dist.get_rank() + 1))
        shard = (
            self._normal(self.width, hidden).mul_(2 / hidden**0.5)
            if self.operands
            else self._normal(tokens, self.width).mul_(2)
        )
        self.operands.append(shard)
        # Near the policy's, as in training: the logits are N(0, 4), so their log-sum-exp is about log V + 2.
        self.ref_logprobs = self._label_logits() - torch.tensor(float(self.options.vocab)).log() - 2 + noise

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device, dtype=self.dtype)

    def _label_logits(self) -> Tensor:
        column = self.labels - dist.get_rank() * self.width
        owned, column = (column >= 0) & (column < self.width), column.clamp(0, self.width - 1)
        first, *head = self.operands
        values = (first * head[0][column]).sum(1) if head else first.gather(1, column[:, None])[:, 0]
        return groups.all_reduce(values.float() * owned, self.group)

    def inputs(self) -> list[Tensor]:
        """Copies, because many contenders overwrite theirs."""
        return [operand.clone().requires_grad_(self.backward) for operand in self.operands]

    def k3(self, logprobs: Tensor, rows: slice = slice(None)) -> Tensor:
        gap = self.ref_logprobs[rows] - logprobs
        return gap.exp() - gap - 1

    def exact(self, entropy: bool) -> tuple[Tensor, Tensor]:
        """In float64, for the first rows: the logprobs, and the gradient of the first input."""
        rows = slice(min(CHECKED_ROWS, self.live_rows))
        first, *head = self.operands
        first = first[rows].double()
        shard = torch.cat([first @ part.double().T for part in head[0].split(8192)], 1) if head else first
        logits = groups.all_gather(shard.T, self.group).T.detach().requires_grad_()
        everything = logits.log_softmax(1)
        logprobs, (g, h, k) = everything.gather(1, self.labels[rows, None])[:, 0], self.upstream[:, rows]
        loss = g * logprobs + k * self.k3(logprobs, rows) - entropy * h * (everything.exp() * everything).sum(1)
        grad = torch.autograd.grad(loss.sum(), logits)[0].chunk(self.ranks, 1)[dist.get_rank()]
        if head:
            parts = zip(grad.split(8192, 1), head[0].split(8192), strict=True)
            grad = groups.all_reduce(torch.stack([left @ right.double() for left, right in parts]).sum(0), self.group)
        return logprobs.detach(), grad
