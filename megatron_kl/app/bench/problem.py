"""Make one case's settings and random inputs."""

import dataclasses
import itertools
import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from megatron_kl.app.bench import id_sets
from megatron_kl.app.options import BenchOptions
from megatron_kl.distributed import groups
from megatron_kl.mcore.model.chunks import DTYPES
from megatron_kl.ops.divergences import canonical_estimator, check_options, is_dense

IGNORED_LABEL = -100
_LOGIT_SPREAD = 2.0
# The reference is near the policy, as in training: this is the spread of the difference of their logits.
_DRIFT = 0.3
_BACKWARD = {"train": [True], "forward": [False], "both": [True, False]}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Case:
    """A Case holds one table's settings. Those that play no part are None, as `hidden` is for the op from logits."""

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
    jsd_beta: float | None = None
    ref_top_k: int | None = None
    rest: str | None = None
    keep_size: int | None = None

    @property
    def exact(self) -> bool:
        """Return whether the reference has logits over the whole vocabulary."""
        return is_dense(self.estimator) and self.ref_top_k is None

    @property
    def beta(self) -> float | None:
        """Return the JSD's beta, where 0 is the forward KL and 1 the reverse, or None for a sampled estimator."""
        return {"forward": 0.0, "jsd": self.jsd_beta, "full": 1.0}.get(self.estimator)

    @property
    def distils(self) -> bool:
        """Return whether it needs more than a cross-entropy and the reverse KL, and so has peers of its own."""
        return self.estimator in ("forward", "jsd") or self.ref_top_k is not None or self.keep_size is not None

    def title(self, without: str | None = None) -> str:
        """`without` names a size to leave out, because it varies."""
        parts = [f"score_{self.op}"]
        for name, letter in {"tokens": "T", "vocab": "V", "hidden": "H"}.items():
            size = getattr(self, name)
            if size is not None and name != without:
                parts.append(f"{letter}={size}")
        parts.append(self.dtype)
        parts.append(self.estimator if self.jsd_beta is None else f"jsd({self.jsd_beta:g})")
        if self.ref_top_k is not None:
            parts.append(f"top-{self.ref_top_k} reference ({self.rest})")
        if self.keep_size is not None:
            parts.append(f"keep sets of {self.keep_size}")
        work = "forward + backward" if self.backward else "forward only"
        return ", ".join([*parts, f"{self.masked:.0%} masked", work])


def _divergence(options: BenchOptions) -> dict[str, Any]:
    """Return a case's fields that say what is computed."""
    estimator = canonical_estimator(options.estimator)
    if options.jsd_beta is not None and estimator != "jsd":
        raise ValueError("--jsd-beta needs --estimator jsd")
    if options.ref_top_k is not None and not is_dense(estimator):
        raise ValueError("--ref-top-k needs --estimator full, forward or jsd")
    if options.keep_size is not None and is_dense(estimator):
        raise ValueError(f"--keep-size needs a sampled estimator: {estimator} is over the whole vocabulary")
    jsd_beta = 0.5 if options.jsd_beta is None else options.jsd_beta
    rest = options.rest or "tail"
    check_options(estimator, jsd_beta=jsd_beta, rest=rest)
    return {
        "estimator": estimator,
        "jsd_beta": jsd_beta if estimator == "jsd" else None,
        "ref_top_k": options.ref_top_k,
        "rest": None if options.ref_top_k is None else rest,
        "keep_size": options.keep_size,
    }


def cases(options: BenchOptions, ranks: int) -> list[Case]:
    """Return every combination of the options' lists."""
    for vocab in options.sizes("vocab"):
        if vocab % ranks:
            raise ValueError(f"--vocab {vocab} isn't divisible by the {ranks} ranks")
    divergence = _divergence(options)
    combinations = itertools.product(
        options.dtype_names,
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
            backend=",".join(options.backends),
            ranks=ranks,
            **divergence,
        )
        for dtype, backward, hidden, vocab, tokens in combinations
    ]


class Problem:
    """A Problem holds the inputs of a case. The last rows are the masked ones.

    `operands` are logits [T, V/tp], or hidden states [T, H] and a head [V/tp, H]. For an exact divergence,
    `ref_operands` are the reference's, and otherwise there are none.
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
        if self.keep is not None:
            self.notes.append(self.keep.summary())

    @property
    def logits_bytes(self) -> int:
        return self.case.tokens * self.width * self.dtype.itemsize

    @property
    def least_traffic(self) -> int:
        """Count the bytes that `score_logits` must move: each pass reads the live rows, and backward writes all."""
        read = 2 * self.live_rows if self.case.exact else self.live_rows
        rows = read
        if self.case.exact and self.case.beta not in (0, 1):
            rows += read  # the mixture needs both normalisers first
        if self.case.backward:
            rows += read + self.case.tokens
        return rows * self.width * self.dtype.itemsize

    @property
    def ref_logits(self) -> Tensor | None:
        """Return the reference's logits, if the op takes logits and the divergence is exact."""
        return self.ref_operands[0] if self.case.exact else None

    def refill(self, seed: int) -> None:
        """Draw fresh random inputs. All but the shard are the same on every rank."""
        case = self.case
        self.operands: list[Tensor] = []
        self.ref_operands: list[Tensor] = []
        torch.manual_seed(seed)
        self.labels = torch.randint(case.vocab, (case.tokens,), device=self.device)
        # Chance would hardly put a label at the end of the vocabulary or of a shard, where kernels go wrong.
        for row, edge in zip(range(case.tokens), (-1, 0, self.width - 1, self.width), strict=False):
            self.labels[row] = edge % case.vocab
        self.masked_labels = self.labels.masked_fill(~self.mask, IGNORED_LABEL)
        # For the logprobs, the entropy and the KL.
        self.upstream = torch.randn(3, case.tokens, device=self.device) * self.mask
        noise = _DRIFT * torch.randn(case.tokens, device=self.device)
        if case.hidden is not None:
            self._add_operand((case.tokens, case.hidden), spread=1.0)
        self._draw_id_sets()

        torch.manual_seed(seed + 1000 * (dist.get_rank() + 1))
        if case.hidden is None:
            self._add_operand((case.tokens, self.width), spread=_LOGIT_SPREAD)
        else:
            self._add_operand((self.width, case.hidden), spread=_LOGIT_SPREAD / math.sqrt(case.hidden))
        expected_log_sum_exp = math.log(case.vocab) + _LOGIT_SPREAD**2 / 2
        self.ref_logprobs = self._label_logits() - expected_log_sum_exp + noise

    def _draw_id_sets(self) -> None:
        case = self.case
        self.ref_top: id_sets.TopK | None = None
        self.keep: id_sets.RandomKeepSets | None = None
        if case.ref_top_k is not None:
            self.ref_top = id_sets.top_k(self.labels, k=case.ref_top_k, vocab=case.vocab)
        if case.keep_size is not None:
            self.keep = id_sets.keep_sets(self.labels, mean_size=case.keep_size, vocab=case.vocab)
            # TRL's format, made here so that it isn't timed.
            self.padded_keep_ids = pad_sequence(list(self.keep.lists()), batch_first=True, padding_value=-1)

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
