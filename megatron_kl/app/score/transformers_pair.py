"""Score examples under two models that transformers runs, each whole on every rank."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
import torch.distributed as dist

from megatron_kl._support import announce
from megatron_kl.app.model import build, pretrained
from megatron_kl.app.model.batches import Example
from megatron_kl.app.model.folder import ModelFiles
from megatron_kl.app.options import ScoreOptions
from megatron_kl.app.score.heads import Scored, Tokens, compare_heads
from megatron_kl.app.score.transformers_model import TransformersModel
from megatron_kl.distributed import groups
from megatron_kl.flags import flag
from megatron_kl.mcore.model.chunks import DTYPES


def _reason(model: ModelFiles, other: ModelFiles) -> str:
    unmapped = model if model.unmapped_because else other
    return f"{unmapped.name} has no map to Megatron ({unmapped.unmapped_because})"


class TransformersPair:
    """It has MegatronPair's interface. Beside a model that we don't map, transformers runs the other too."""

    reports = True

    def __init__(self, model: ModelFiles, other: ModelFiles, options: ScoreOptions, *, vocab_size: int) -> None:
        self._options = options
        self._vocab_size = vocab_size
        self._device = groups.device_for(dist.group.WORLD)
        self.dp_rank = dist.get_rank()
        announce(f"{_reason(model, other)}.")
        with groups.failing_together(dist.group.WORLD):
            self._models = [self._load(model), self._load(other)]

    @staticmethod
    def check(model: ModelFiles, other: ModelFiles, options: ScoreOptions) -> None:
        given = [flag(name) for name in ("tp", "pp", "cp", "ep") if getattr(options, name) > 1]
        given += ["--packed"] * options.packed
        given += ["--transformer-impl"] * (options.transformer_impl == "transformer_engine")
        if given:
            raise ValueError(
                f"{_reason(model, other)}, so transformers runs both models, on one rank or data-parallel. "
                f"Leave out {' and '.join(given)}."
            )

    def _load(self, files: ModelFiles) -> TransformersModel:
        dtype = DTYPES[build.dtype_name(self._options)]
        loaded = pretrained.load(files.folder, files.config, dtype=dtype).to(self._device)
        model = TransformersModel(loaded, name=files.name, vocab_size=self._vocab_size)
        if model.width != files.vocab_size:
            raise ValueError(f"{files.name} has {model.width} logits, but its config.json says {files.vocab_size}")
        announce(f"{model.path()}.")
        return model

    def compare(self, microbatches: Sequence[Sequence[Example]], *, has_keep_sets: bool) -> list[Scored]:
        """Return each example's scores. This is a collective, only so that all ranks hear of an error."""
        if not all(model.takes_padding and not model.obstacle for model in self._models):
            # That also holds no more than one sequence's logits.
            microbatches = [[example] for examples in microbatches for example in examples]
        results = []
        with groups.failing_together(dist.group.WORLD):
            for examples in filter(None, microbatches):
                results += self._compare(examples, has_keep_sets=has_keep_sets)
        return results

    def _compare(self, examples: Sequence[Example], *, has_keep_sets: bool) -> list[Scored]:
        # Padding goes at the end, where the trial has shown that a causal model doesn't see it.
        inputs = [
            torch.tensor([*example.prompt, *example.response][: max(example.scored.stop, 1)]) for example in examples
        ]
        ids = torch.nn.utils.rnn.pad_sequence(inputs, batch_first=True).to(self._device)
        policy, reference = (model.up_to_the_head(ids) for model in self._models)
        tokens = _tokens(examples, has_keep_sets=has_keep_sets)
        tokens = Tokens._make(None if part is None else part.to(self._device) for part in tokens)
        columns = compare_heads(policy, reference, tokens, self._options, vocab_size=self._vocab_size, tp_group=None)
        ends = itertools.accumulate((len(example.response) for example in examples), initial=0)
        lists = {name: values.tolist() for name, values in columns.items()}
        return [{name: values[begin:end] for name, values in lists.items()} for begin, end in itertools.pairwise(ends)]


def _tokens(examples: Sequence[Example], *, has_keep_sets: bool) -> Tokens:
    scored = torch.zeros(len(examples), max(example.scored.stop for example in examples), dtype=torch.bool)
    for row, example in zip(scored, examples, strict=True):
        row[example.scored] = True
    labels = torch.tensor([token for example in examples for token in example.response], dtype=torch.long)
    if not has_keep_sets:
        return Tokens(places=scored.nonzero(), labels=labels)
    sizes = [np.zeros(len(each.response), int) if each.keep_sets is None else each.keep_sets.sizes for each in examples]
    ids = [each.keep_sets.ids for each in examples if each.keep_sets is not None]
    return Tokens(
        places=scored.nonzero(),
        labels=labels,
        keep_ids=torch.from_numpy(np.concatenate([np.zeros(0, np.int32), *ids])),
        keep_offsets=torch.from_numpy(np.concatenate([[0], *sizes]).cumsum()),
    )
