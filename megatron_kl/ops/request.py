"""What goes into scoring, and what comes out. One `Request` travels from a batch or an op's keywords to the kernel."""

import dataclasses
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_kl.ops import records
from megatron_kl.ops.divergences import DEFAULT_BETA, RESTS, Dense, divergence_of, is_dense

IGNORE_LABEL = -100


class GatheredIds(NamedTuple):
    """These are the ids whose logits are read one by one. ops/gathered/arrange.py makes this record.

    A token has each id once, so that its gradients add up. Repeats, padding and the ids of masked tokens are -1.
    """

    picks: Tensor  # int32 [T, P]: a top-k reference's ids, then the label, and then `ids`
    in_set: Tensor  # [T, P]: whether the pick is in the token's keep set
    spans: Tensor  # int64 [T, 2]: where a token's keep set begins and ends in `set_ids`
    set_ids: Tensor  # int32: `keep_ids`, in which an id that is a pick counts as a repeat

    def take(self, tokens: slice | Tensor) -> "GatheredIds":
        return self._replace(picks=self.picks[tokens], in_set=self.in_set[tokens], spans=self.spans[tokens])

    def has_set(self) -> Tensor:
        return self.spans[:, 1] > self.spans[:, 0]


class Request(NamedTuple):
    """The per-token inputs of a micro-batch, and what is wanted of them. `score_logits` explains each field.

    Tensors have the labels' shape, or one more dimension for K ids. Only the keep sets are flat. A kernel gets the
    request `flattened`.
    """

    # The per-token inputs.
    labels: Tensor
    mask: Tensor | None = None
    temperatures: Tensor | None = None
    ref_logprobs: Tensor | None = None
    old_logprobs: Tensor | None = None
    ids: Tensor | None = None
    ref_top_ids: Tensor | None = None
    ref_top_logprobs: Tensor | None = None
    keep_ids: Tensor | None = None
    keep_offsets: Tensor | None = None
    domain_ids: Tensor | None = None  # only a regularizer's loss reads this and the next
    kl_weights: Tensor | None = None

    # What a caller may have worked out from those already. With the counts, the host never waits for the device.
    num_scored: int | None = None
    num_with_set: int | None = None
    gathered: GatheredIds | None = None

    # The options.
    temperature: float = 1.0  # applies where there are no `temperatures`
    softcap: float | None = None
    ref_softcap: float | None = None
    entropy: bool = False
    estimator: str | None = "k3"  # a kernel gets its canonical name, or None if there is no reference
    jsd_beta: float = DEFAULT_BETA
    rest: str = RESTS[0]
    top_k: int | None = None
    backend: str = "auto"

    # What `score` adds for the kernel.
    vocab_size: int = 0
    start: int = 0  # the token id of the shard's first column
    # int32 [T, K]: columns of the shard or past its end, ascending. The label's is among them, and NO_COLUMN is last.
    omitted: Tensor | None = None
    without_set: Tensor | None = None  # the live tokens that have no keep set, if the others need only their sets
    notice: str | None = None  # a warning about the call, which compiled code can give only from inside an operator

    def flattened(self) -> "Request":
        """Return the request with its T tokens in one dimension, contiguous and detached."""
        tokens = self.labels.numel()
        dims = self.labels.dim()
        flat = {}
        for name in PER_TOKEN_INPUTS:
            value = getattr(self, name)
            if value is not None and name not in KEEP_SETS:
                flat[name] = value.detach().reshape(tokens, *value.shape[dims:]).contiguous()
        return self._replace(**flat)

    def take(self, tokens: slice | Tensor) -> "Request":
        """Return the flattened and arranged request for some of its tokens, each at most once. The counts are lost.

        The host doesn't wait for the device. The keep sets are then in `gathered` alone.
        """
        assert self.gathered is not None or self.keep_ids is None
        uncounted = self._replace(keep_ids=None, keep_offsets=None, num_scored=None, num_with_set=None)
        gathered = None if self.gathered is None else self.gathered.take(tokens)
        return records.take(uncounted, tokens)._replace(gathered=gathered)

    def gathers_ids(self) -> bool:
        return self.ids is not None or self.ref_top_ids is not None or self.keep_ids is not None

    def has_keep_sets(self) -> bool:
        """Say whether an arranged request has any set that isn't empty."""
        return self.gathered is not None and self.gathered.set_ids.shape[0] > 0

    def top_width(self) -> int:
        """Return the K of a top-k reference, or 0 without one."""
        return 0 if self.ref_top_logprobs is None else self.ref_top_logprobs.shape[-1]

    def wants_normalizer(self) -> bool:
        return self.ids is not None or self.top_k is not None

    def for_whole_rows(self) -> "Request":
        """Return the request of the softmax over whole rows, which knows nothing of gathered ids."""
        if self.gathered is None:
            return self
        return self._replace(
            mask=self.mask if self.without_set is None else self.without_set,
            estimator=None if self.top_width() else self.estimator,
            gathered=None,
        )

    def for_keep_sets(self) -> "Request":
        """Return the request of the softmax over keep sets, which gives the logprobs and a sampled KL."""
        estimator = None if is_dense(self.estimator) else self.estimator
        return self._replace(entropy=False, estimator=estimator, omitted=None, gathered=None)

    def live(self) -> Tensor:
        """Return the effective mask."""
        scored = self.labels != IGNORE_LABEL
        return scored if self.mask is None else scored.logical_and_(self.mask)

    def columns(self, width: int) -> int:
        """Return how many of the shard's `width` columns are real tokens, not padding."""
        return max(0, min(width, self.vocab_size - self.start))

    def label_columns(self, width: int) -> Tensor:
        """Return each label's column in the shard, or -1 where the shard doesn't have it."""
        column = self.labels.long() - self.start
        return torch.where((column >= 0) & (column < self.columns(width)), column, -1)

    def inverse_temperature(self) -> Tensor:
        if self.temperatures is None:
            return torch.full_like(self.labels, 1 / self.temperature, dtype=torch.float32)
        return 1 / self.temperatures.float()

    def statistics(self) -> tuple[str, ...]:
        """Return the names of the statistics that the results need, in the order of the rows that hold them."""
        for_entropy = ("moment",) if self.entropy else ()
        for_divergence = divergence_of(self.estimator).statistics if self.estimator else ()
        return ("maximum", "total", "target", *for_entropy, *for_divergence)

    def term(self) -> str | None:
        """Return the name of a dense divergence's term of the gradient."""
        divergence = divergence_of(self.estimator) if self.estimator else None
        return divergence.term if isinstance(divergence, Dense) else None

    def for_backward(self) -> "Request":
        """Drop `gathered`, which is saved apart, and what only the forward pass reads, which callers may then reuse."""
        return self._replace(ref_logprobs=None, old_logprobs=None, ids=None, omitted=None, gathered=None)


PER_TOKEN_INPUTS = Request._fields[: Request._fields.index("num_scored")]
KEEP_SETS = tuple(name for name in PER_TOKEN_INPUTS if name.startswith("keep_"))


@dataclasses.dataclass(frozen=True)
class Scores:
    """The per-token results have the labels' shape. They are fp32, 0 where masked, and equal on all TP ranks.

    What wasn't asked for is None. The last three have one more dimension, and `top_ids` is int64.
    """

    logprobs: Tensor
    entropy: Tensor | None
    kl: Tensor | None
    mask: Tensor
    id_logprobs: Tensor | None = None
    top_ids: Tensor | None = None
    top_logprobs: Tensor | None = None
