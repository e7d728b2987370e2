"""Resolve a model's name to its folder, architecture and tokenizer."""

import functools
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from megatron_kl._support import require
from megatron_kl.app.model import builtin, pretrained
from megatron_kl.mcore.hf.architecture import Architecture, UnmappedError
from megatron_kl.mcore.hf.weights import ADAPTER, SIDE_FILES, open_tensors, read_architecture, read_json, stored_tensors

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


def _download(name: str, patterns: list[str]) -> Path:
    hub = require("huggingface_hub", "train")
    try:
        return Path(hub.snapshot_download(name, allow_patterns=patterns))
    except Exception as error:  # the hub's client has its own kinds, and its HTTP library's
        raise ValueError(
            f"{name} is no folder here, and couldn't be downloaded: {str(error).splitlines()[0]}"
        ) from None


def _why_unmapped(folder: Path, *, any_architecture: bool) -> str | None:
    """Return None for an architecture that we map. Raise unless it is that, or transformers may run it and can."""
    try:
        read_architecture(folder)
    except UnmappedError as error:
        if not any_architecture:
            raise
        pretrained.checked_config(folder)
        return error.cause
    return None


def _download_model(name: str, *, any_architecture: bool) -> Path:
    folder = _download(name, ["config.json", ADAPTER])
    _why_unmapped(folder, any_architecture=any_architecture)  # refuse before the large download
    stem = "*" if "transformers_weights" in read_json(folder / "config.json") else "model*"
    return _download(name, [*SIDE_FILES, f"{stem}.safetensors", f"{stem}.safetensors.index.json"])


class ModelFiles:
    """ModelFiles stands for a checked Hugging Face folder.

    With `any_architecture` it may be one that only transformers runs. `unmapped_because` then says why, and it has no
    `architecture`.
    """

    def __init__(self, name: str, seed: int = 0, *, any_architecture: bool = False) -> None:
        self.name = name
        self.folder = Path(name)
        self.learnt_stop_tokens: set[int] = set()
        if name == builtin.NAME:
            self._scratch = tempfile.TemporaryDirectory()
            self.folder = Path(self._scratch.name)
            builtin.write_model(self.folder, seed)
        elif not self.folder.exists():
            if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
                raise ValueError(
                    f"the model {name} doesn't exist: give a folder, or a Hugging Face name such as org/model"
                )
            self.folder = _download_model(name, any_architecture=any_architecture)
        self.unmapped_because = _why_unmapped(self.folder, any_architecture=any_architecture)
        if self.unmapped_because:
            stored_tensors(self.folder)
        else:
            open_tensors(self.folder, self.architecture)

    @functools.cached_property
    def architecture(self) -> Architecture:
        return read_architecture(self.folder)

    @functools.cached_property
    def config(self) -> Any:
        """This is transformers' own reading of config.json."""
        return pretrained.checked_config(self.folder)

    @property
    def vocab_size(self) -> int:
        return (self.config.get_text_config(decoder=True) if self.unmapped_because else self.architecture).vocab_size

    @property
    def context(self) -> int | None:
        """This is the most tokens in a sequence, if the model says."""
        return pretrained.context_of(self.config) if self.unmapped_because else self.architecture.max_length

    @property
    def has_tokenizer(self) -> bool:
        return any((self.folder / name).is_file() for name in _TOKENIZER_FILES)

    @functools.cached_property
    def tokenizer(self) -> Any:
        if not self.has_tokenizer:
            raise ValueError(f"{self.name} has no tokenizer, which text needs: add one, or give token ids")
        settings = self.folder / "tokenizer_config.json"
        if settings.is_file() and read_json(settings).get("auto_map"):
            raise ValueError(
                f"the tokenizer in {self.folder} has code of its own, which no command runs. If transformers' own "
                f"class reads it rightly, remove auto_map from {settings.name}."
            )
        transformers = require("transformers", "train")
        try:
            return transformers.AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False)
        except Exception as error:  # the tokenizers library raises plain Exception
            raise ValueError(f"the tokenizer in {self.folder} can't be read: {error}") from error

    def stop_tokens(self) -> set[int]:
        paths = [path for name in ("config.json", "generation_config.json") if (path := self.folder / name).is_file()]
        listed = [read_json(path).get("eos_token_id") for path in paths]
        if self.has_tokenizer:
            listed.append(self.tokenizer.eos_token_id)
        tokens: set[Any] = set(self.learnt_stop_tokens)
        for entry in listed:
            tokens.update(entry if isinstance(entry, list) else [entry])
        return tokens - {None}

    def learn_stop_tokens(self, teachers: Iterable[int], *, vocab_size: int) -> None:
        """A student learns to end where its teacher does, so it stops at the tokens of both."""
        own = self.stop_tokens()
        taught = {token for token in teachers if token < vocab_size}
        if not taught <= own:
            self.learnt_stop_tokens = own | taught
