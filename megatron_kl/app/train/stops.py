"""Where a response ends: at one of the model's stop tokens, or at a stop string."""

from collections.abc import Sequence

from megatron_kl.app.model.folder import ModelFiles

# A tokenizer may spell the first tokens of a piece differently, such as without their leading space.
_MARGIN = 8


class Stops:
    """Stop strings are looked for in the response's text with its special tokens, so they may span tokens."""

    def __init__(self, model: ModelFiles, strings: Sequence[str]) -> None:
        self._model = model
        self._tokens = model.stop_tokens()
        self._strings = strings
        if strings and not model.has_tokenizer:
            raise ValueError(f"--stop needs text, and {model.name} has no tokenizer")
        # A token is at least one byte.
        self._window = max((len(string.encode()) for string in strings), default=0) + _MARGIN

    def has_ended(self, tokens: list[int]) -> bool:
        """Whether the last token ends the response, given that no earlier one has."""
        if tokens[-1] in self._tokens:
            return True
        if not self._strings:
            return False
        text = self._model.tokenizer.decode(tokens[-self._window :])
        if text.startswith("\N{REPLACEMENT CHARACTER}"):  # half a character can spoil all the byte tokens after it
            text = self._model.tokenizer.decode(tokens)
        return any(string in text for string in self._strings)

    def text(self, tokens: list[int]) -> str:
        """Without special tokens, and without what the last token holds beyond a stop string."""
        text = self._model.tokenizer.decode(tokens, skip_special_tokens=True)
        whole = self._model.tokenizer.decode(tokens)
        ends = [whole.index(string) + len(string) for string in self._strings if string in whole]
        return text.removesuffix(whole[min(ends) :]) if ends else text
