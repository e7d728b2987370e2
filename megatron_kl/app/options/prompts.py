"""The options that say how a file of prompts is read."""

import dataclasses
from typing import Literal

from megatron_kl.settings import option


@dataclasses.dataclass(frozen=True, kw_only=True)
class PromptFileOptions:
    max_prompt_tokens: int | None = option(None, "the longest prompt; by default what the model's context leaves")
    long_prompts: Literal["error", "skip", "keep-start", "keep-end"] = option("error", "what to do with longer ones")
    prompt_column: str | None = option(None, "the prompts' column, if it isn't recognised")
    answer_column: str | None = option(None, "the answers' column, if it isn't recognised")
    chat: bool = option(False, "put text prompts through the chat template too, as a user's message")
