"""Write what `score` gives: a line for each rollout, and a summary beside them."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from megatron_kl.app import files
from megatron_kl.app.model.text_stream import TextStream
from megatron_kl.app.options import ScoreOptions
from megatron_kl.app.score.heads import Scored
from megatron_kl.app.score.summary import Summary
from megatron_kl.data.records import normal_key, with_fields
from megatron_kl.data.rollouts import Rollout
from megatron_kl.settings import values_of


def token_texts(tokenizer: Any, ids: Sequence[int]) -> list[str]:
    """Return the text that each token adds. The last one also gets any bytes that make no character."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        return [tokenizer.decode([token]) for token in ids]
    stream = TextStream(tokenizer)
    texts = [stream.add(token) for token in ids]
    if texts:
        texts[-1] += stream.flush()
    return texts


def _argmax_texts(tokenizer: Any, scores: Scored) -> dict[str, str]:
    """Return, by its id, the text of each token that one model likes best where the other doesn't."""
    pairs = zip(scores["policy_argmax"], scores["ref_argmax"], strict=True)
    disputed = {token for pair in pairs if pair[0] != pair[1] for token in pair}
    return {str(token): tokenizer.decode([token]) for token in sorted(disputed)}


def _holds_scores(path: Path) -> bool:
    with path.open("rb") as file:
        return all(b'"policy_logprobs": [' in line and b'"kl": [' in line for line in file)


def _holds_a_summary(path: Path) -> bool:
    return files.has_keys(path, "per_token", "rollouts_with_sampler_logprobs")


class Output:
    """Rank 0 writes the Output. `about` goes on every line, and so does the text if there is a `tokenizer`."""

    _file: TextIO

    def __init__(self, options: ScoreOptions, summary: Summary, *, about: dict[str, Any], tokenizer: Any) -> None:
        self._options = options
        self._summary = summary
        self._about = about
        self._tokenizer = tokenizer
        self._path = Path(str(options.output))

    @contextlib.contextmanager
    def writing(self, inputs: Sequence[Path]) -> Iterator[None]:
        """Both files get their names when the block ends well, and earlier ones stay until then."""
        files.check_output(self._path, is_ours=_holds_scores, inputs=inputs)
        summary_path = self._path.with_name(f"{self._path.stem}.summary.json")
        files.check_output(summary_path, is_ours=_holds_a_summary, inputs=inputs)
        with files.written_whole(self._path) as self._file:
            yield
            self._file.flush()
            settings = values_of(self._options, ScoreOptions)
            with files.written_whole(summary_path) as file:
                json.dump({**self._summary.result(), "settings": settings}, file, indent=2)

    def add(self, rollout: Rollout, scores: Scored) -> None:
        line = self._line(rollout, scores)
        with files.naming(self._path):
            self._file.write(line)
        self._summary.add(rollout, scores)

    def _line(self, rollout: Rollout, scores: Scored) -> str:
        if not all(np.isfinite(values).all() for values in scores.values()):
            raise ValueError(
                f"{rollout.where}: a model's output isn't finite. Check its weights, or try --dtype bf16 or fp32."
            )
        added: dict[str, Any] = {**scores, **self._about}
        if self._tokenizer is not None:
            added["prompt_text"] = self._tokenizer.decode(rollout.prompt_ids)
            added["response_tokens"] = token_texts(self._tokenizer, rollout.response_ids)
            added["argmax_texts"] = _argmax_texts(self._tokenizer, scores)
        # An earlier teacher's top-k would pass for one of this temperature, so it moves aside as a replaced field does.
        names = map(normal_key, rollout.fields)
        stale = [name for name in names if name.startswith("ref_top_") and name not in added]
        fields = with_fields(rollout.fields, {**added, **dict.fromkeys(stale)})
        line = {name: value for name, value in fields.items() if name not in stale}
        return json.dumps(line, ensure_ascii=False, default=str) + "\n"
