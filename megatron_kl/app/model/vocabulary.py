"""Check whether two models, or a model and a teacher's file, mean the same tokens by the same ids."""

import functools
import hashlib
import json
from collections.abc import Iterable, Sequence

from megatron_kl._support import warn_once
from megatron_kl.app.model.folder import ModelFiles


def _tokens(model: ModelFiles) -> dict[int, str]:
    return {index: token for token, index in model.tokenizer.get_vocab().items()}


def tokenizer_fingerprint(model: ModelFiles) -> str | None:
    """Return a hash of the tokens and their ids. Added tokens are left out, since a family's models differ in those."""
    if not model.has_tokenizer:
        return None
    size = model.tokenizer.vocab_size
    learnt = sorted(item for item in _tokens(model).items() if item[0] < size)
    return hashlib.sha256(json.dumps(learnt).encode()).hexdigest()[:16]


def shared_vocab_size(model: ModelFiles, other: ModelFiles | None) -> int:
    """Count the rows that both heads have. Raise unless the two share a tokenizer, and the other rows are padding."""
    if other is None:
        return model.vocab_size
    sizes = model.vocab_size, other.vocab_size
    unequal = f"the models' vocabularies differ: {model.name} has {sizes[0]} tokens, and {other.name} {sizes[1]}"
    if not (model.has_tokenizer and other.has_tokenizer):
        if sizes[0] != sizes[1]:
            raise ValueError(f"{unequal}. If the rest is padding, give each folder its tokenizer to show that.")
        return sizes[0]
    _check_same_tokens(model, other)
    if sizes[0] == sizes[1]:
        return sizes[0]
    if max(max(_tokens(model)) + 1, other.tokenizer.vocab_size) > min(sizes):
        raise ValueError(f"{unequal}, and the extra ones aren't padding. Both need the same tokenizer.")
    if max(_tokens(other)) >= min(sizes):
        warn_once(
            f"{other.name} has added tokens beyond the {min(sizes)} of {model.name}. Its softmax leaves them out."
        )
    return min(sizes)


@functools.lru_cache(maxsize=1)
def _differences(model: ModelFiles, other: ModelFiles) -> dict[int, str]:
    """Return, for each id that the two name otherwise, a clause that says so."""
    mine, theirs = _tokens(model), _tokens(other)
    return {
        index: f"token {index} is {mine[index]!r} in {model.name}, and {theirs[index]!r} in {other.name}"
        for index in mine.keys() & theirs.keys()
        if mine[index] != theirs[index]
    }


def _check_same_tokens(model: ModelFiles, other: ModelFiles) -> None:
    differences = _differences(model, other)
    if not differences:
        return
    index = min(differences)
    if index < max(model.tokenizer.vocab_size, other.tokenizer.vocab_size):
        raise ValueError(f"the models' vocabularies differ: {differences[index]}. Both need the same tokenizer.")
    warn_once(f"The tokenizers differ in their added tokens: {differences[index]}. Both models get the same ids.")


def check_same_meaning(model: ModelFiles, other: ModelFiles | None, texts: Iterable[tuple[str, Sequence[int]]]) -> None:
    """Raise if one of `texts`, each a place and its ids, has an added token that `other` would read as another."""
    if other is None or not (model.has_tokenizer and other.has_tokenizer):
        return
    differences = _differences(model, other)
    for where, ids in texts if differences else ():
        if ambiguous := differences.keys() & ids:
            raise ValueError(
                f"{where}: the two models would read different texts, because {differences[min(ambiguous)]}. "
                "If both mean the same, give them the same name in the tokenizers."
            )
