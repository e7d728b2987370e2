"""miles scores sample by sample. This lays a micro-batch out for one call of the fused head, and splits its results."""

import math
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

Responses = Callable[..., Iterable[tuple[Tensor, Tensor]]]


class ResponseRows:
    """This knows which row of this rank's logits [b, s] predicts which response token, in any of miles's layouts.

    miles shows that itself: `get_responses` slices numbered rows and numbered tokens, on the CPU and with no sync.
    """

    def __init__(self, get_responses: Responses, *, shape: tuple[int, int], total_lengths: Sequence[int]) -> None:
        numbered_rows = torch.arange(math.prod(shape), dtype=torch.float32)  # miles insists on the logits' dtype
        numbered_tokens = torch.arange(sum(total_lengths)).split(list(total_lengths))
        responses = list(get_responses(numbered_rows.view(*shape, 1), unconcat_tokens=numbered_tokens))
        self._shape = shape
        self._sizes = [len(rows) for rows, _ in responses]
        self._rows = torch.cat([rows[:, 0] for rows, _ in responses]).long()
        # For an empty response, miles yields no rows but all of the tokens.
        self._places = torch.cat([tokens[: len(rows)] for rows, tokens in responses])

    def lay_out(self, samples: Sequence[Tensor]) -> Tensor:
        """Put the values of the samples' response tokens at the rows [b, s] that predict them, and 0 elsewhere."""
        values = torch.cat(list(samples))
        laid_out = values.new_zeros(self._shape)
        rows, places = (each.to(values.device, non_blocking=True) for each in (self._rows, self._places))
        laid_out.view(-1)[rows] = values[places]
        return laid_out

    def by_sample(self, values: Tensor) -> Sequence[Tensor]:
        """Return each sample's part of `values` [b, s]."""
        return values.flatten()[self._rows.to(values.device, non_blocking=True)].split(self._sizes)
