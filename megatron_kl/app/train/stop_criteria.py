"""Decide where a response ends: at one of the model's stop tokens, or at a stop string."""

from collections.abc import Callable, Sequence

from megatron_kl.app.model.folder import ModelFiles
from megatron_kl.app.model.text_stream import TextStream


class StopCriteria:
    """Stop strings are looked for in the response's text with its special tokens, so they may span tokens."""

    def __init__(self, model: ModelFiles, strings: Sequence[str]) -> None:
        self._model = model
        self._tokens = model.stop_tokens()
        self._strings = strings
        if strings and not model.has_tokenizer:
            raise ValueError(f"--stop needs text, and {model.name} has no tokenizer")

    def watcher(self) -> Callable[[int], bool]:
        """Return a function that gets one response's tokens in turn, and says whether each ends the response."""
        if not self._strings:
            return self._tokens.__contains__
        stream = TextStream(self._model.tokenizer)
        longest = max(map(len, self._strings))
        tail = ""

        def has_ended(token: int) -> bool:
            nonlocal tail
            tail = tail[-longest:] + stream.add(token)
            return token in self._tokens or any(string in tail for string in self._strings)

        return has_ended

    def text(self, tokens: list[int]) -> str:
        """Decode without special tokens, and without what the last token holds beyond a stop string."""
        text = self._model.tokenizer.decode(tokens, skip_special_tokens=True)
        whole = self._model.tokenizer.decode(tokens)
        ends = [whole.index(string) + len(string) for string in self._strings if string in whole]
        return text.removesuffix(whole[min(ends) :]) if ends else text
