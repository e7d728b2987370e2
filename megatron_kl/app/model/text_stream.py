"""Decode a response one token at a time."""

from typing import Any

from megatron_kl._support import require


class TextStream:
    """A TextStream gives the text that each token adds. A character of several tokens goes to the last of them."""

    def __init__(self, tokenizer: Any) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise ValueError(f"{type(tokenizer).__name__} can't decode token by token: give the model a tokenizer.json")
        self._tokenizer = tokenizer.backend_tokenizer
        self._new_stream = require("tokenizers.decoders", "train").DecodeStream
        self._stream = self._new_stream()
        self._pending: list[int] = []

    def add(self, token: int) -> str:
        self._pending.append(token)
        try:
            text = self._stream.step(self._tokenizer, token)
        except Exception:  # its plain Exception says that an invalid byte has changed text which it gave out before
            self._stream = self._new_stream([token])
            return self.flush()
        if text is not None:
            self._pending = []
        return text or ""

    def flush(self) -> str:
        """Return the text of the tokens that have made no whole character yet."""
        text = self._tokenizer.decode(self._pending, skip_special_tokens=False)
        self._pending = []
        return text
