"""Let the policy sample rollout batches from prompts."""

import random
from collections.abc import Iterator

from megatron_kl.app.model.folder import ModelFiles
from megatron_kl.app.options import TrainOptions
from megatron_kl.app.train.sampler import Sampler, Tokenized
from megatron_kl.app.train.timings import Timings
from megatron_kl.data.rollouts import Rollout
from megatron_kl.mcore.model.chunks import Chunks


class PromptSource:
    """Each lap over the prompts has its own order. `chunks` and `timings` have to be set before the first batch."""

    chunks: Chunks
    timings: Timings

    def __init__(self, options: TrainOptions, model: ModelFiles, vocab_size: int) -> None:
        self._options = options
        self._sampler = Sampler(options, model, vocab_size)
        self.position = 0
        self.distils = options.reward is None
        self.fields = self._sampler.fields
        self.prompts = self._sampler.prompts
        self._lap = -1
        self._order: list[Tokenized] = []

    def texts(self) -> Iterator[tuple[str, list[int]]]:
        """Yield each prompt's place in the file, and its ids."""
        return ((prompt.where, ids) for prompt, ids in self.prompts)

    def _next_prompt(self) -> Tokenized:
        lap, index = divmod(self.position, len(self.prompts))
        if lap != self._lap:
            self._lap = lap
            self._order = list(self.prompts)
            random.Random(f"prompts {self._options.seed} {lap}").shuffle(self._order)
        self.position += 1
        return self._order[index]

    def next_batch(self, step: int) -> list[Rollout]:
        """Return the whole batch, on every rank."""
        options = self._options
        assert options.group_size is not None
        return self._sampler.rollouts(
            self.chunks,
            [self._next_prompt() for _ in range(options.batch_size // options.group_size)],
            group_size=options.group_size,
            seed=f"samples {options.seed} {step}",
            step=step,
            timings=self.timings,
        )
