"""One case's settings and random inputs."""

import dataclasses
import itertools
import math

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_kl.app.options import BenchOptions
from megatron_kl.mcore.model.chunks import DTYPES
from megatron_kl.ops import groups
from megatron_kl.ops.divergences import canonical_estimator, is_dense

IGNORED_LABEL = -100
_LOGIT_SPREAD = 2.0
# The reference is near the policy, as in training: this is the spread of the difference of their logits.
_DRIFT = 0.3
_BACKWARD = {"train": [True], "forward": [False], "both": [True, False]}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Case:
    """The settings of one table. `hidden` is None for the op that starts from logits."""

    op: str
    tokens: int
    vocab: int
    hidden: int | None
    dtype: str
    backward: bool
    masked: float
    estimator: str
    backend: str
    ranks: int

    @property
    def exact(self) -> bool:
        return is_dense(self.estimator)

    def title(self, without: str | None = None) -> str:
        """`without` names a size to leave out, because it varies."""
        parts = [f"score_{self.op}"]
        for name, letter in {"tokens": "T", "vocab": "V", "hidden": "H"}.items():
            size = getattr(self, name)
            if size is not None and name != without:
                parts.append(f"{letter}={size}")
        work = "forward + backward" if self.backward else "forward only"
        return ", ".join([*parts, self.dtype, self.estimator, f"{self.masked:.0%} masked", work])


def cases(options: BenchOptions, ranks: int) -> list[Case]:
    """Every combination of the options' lists."""
    for vocab in options.sizes("vocab"):
        if vocab % ranks:
            raise ValueError(f"--vocab {vocab} isn't divisible by the {ranks} ranks")
    estimator = canonical_estimator(options.estimator)
    combinations = itertools.product(
        options.dtypes.split(","),
        _BACKWARD[options.passes],
        options.sizes("hidden"),
        options.sizes("vocab"),
        options.sizes("tokens"),
    )
    return [
        Case(
            op=options.op,
            tokens=tokens,
            vocab=vocab,
            hidden=hidden if options.op == "hidden" else None,
            dtype=dtype,
            backward=backward,
            masked=options.masked,
            estimator=estimator,
            backend=",".join(options.backends),
            ranks=ranks,
        )
        for dtype, backward, hidden, vocab, tokens in combinations
    ]


class Problem:
    """The inputs of a case. The last rows are the masked ones.

    `operands` are logits [T, V/tp], or hidden states [T, H] and a head [V/tp, H]. For the exact KL, `ref_operands`
    are the reference's, and otherwise there are none.
    """

    def __init__(self, options: BenchOptions, case: Case) -> None:
        self.options = options
        self.case = case
        self.dtype = DTYPES[case.dtype]
        self.group = dist.group.WORLD
        self.device = groups.device_for(self.group)
        self.width = case.vocab // case.ranks
        self.live_rows = max(1, round(case.tokens * (1 - case.masked)))
        self.mask = torch.arange(case.tokens, device=self.device) < self.live_rows
        self.notes: list[str] = []  # what a contender wants said under the table
        self.refill(seed=0)

    @property
    def logits_bytes(self) -> int:
        return self.case.tokens * self.width * self.dtype.itemsize

    @property
    def least_traffic(self) -> int:
        """Bytes that the op from logits has to move: each pass reads the live rows, and backward writes all rows."""
        rows = self.live_rows
        if self.case.exact:
            rows += self.live_rows  # the reference's
        if self.case.backward:
            rows = 2 * rows + self.case.tokens
        return rows * self.width * self.dtype.itemsize

    @property
    def ref_logits(self) -> Tensor | None:
        """For the op from logits, and the exact KL."""
        return self.ref_operands[0] if self.case.exact else None

    def refill(self, seed: int) -> None:
        """Fresh random inputs. All but the shard are the same on every rank."""
        case = self.case
        self.operands: list[Tensor] = []
        self.ref_operands: list[Tensor] = []
        torch.manual_seed(seed)
        self.labels = torch.randint(case.vocab, (case.tokens,), device=self.device)
        self.masked_labels = self.labels.masked_fill(~self.mask, IGNORED_LABEL)
        # For the logprobs, the entropy and the KL.
        self.upstream = torch.randn(3, case.tokens, device=self.device) * self.mask
        noise = _DRIFT * torch.randn(case.tokens, device=self.device)
        if case.hidden is not None:
            self._add_operand((case.tokens, case.hidden), spread=1.0)

        torch.manual_seed(seed + 1000 * (dist.get_rank() + 1))
        if case.hidden is None:
            self._add_operand((case.tokens, self.width), spread=_LOGIT_SPREAD)
        else:
            self._add_operand((self.width, case.hidden), spread=_LOGIT_SPREAD / math.sqrt(case.hidden))
        expected_log_sum_exp = math.log(case.vocab) + _LOGIT_SPREAD**2 / 2
        self.ref_logprobs = self._label_logits() - expected_log_sum_exp + noise

    def inputs(self) -> list[Tensor]:
        """Copies of the operands, because many contenders overwrite theirs."""
        return [operand.clone().requires_grad_(self.case.backward) for operand in self.operands]

    def _add_operand(self, shape: tuple[int, int], spread: float) -> None:
        operand = torch.randn(shape, device=self.device, dtype=self.dtype).mul_(spread)
        self.operands.append(operand)
        if self.case.exact:
            drift = torch.randn_like(operand).mul_(spread * _DRIFT / _LOGIT_SPREAD)
            self.ref_operands.append(drift.add_(operand))

    def _label_logits(self) -> Tensor:
        column = self.labels - dist.get_rank() * self.width
        owned = (column >= 0) & (column < self.width)
        column = column.clamp(0, self.width - 1)
        if self.case.op == "hidden":
            hidden, weight = self.operands
            values = (hidden * weight[column]).sum(1)
        else:
            values = self.operands[0].gather(1, column[:, None]).squeeze(1)
        return groups.all_reduce(values.float() * owned, self.group)
