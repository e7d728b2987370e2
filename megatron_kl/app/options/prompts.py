"""The options that say how a file of prompts is read."""

import dataclasses
import json
from typing import Any, Literal

from megatron_kl.settings import option


@dataclasses.dataclass(frozen=True, kw_only=True)
class PromptFileOptions:
    max_prompt_tokens: int | None = option(None, "the longest prompt; by default what the model's context leaves")
    long_prompts: Literal["error", "skip", "keep-start", "keep-end"] = option("error", "what to do with longer ones")
    prompt_column: str | None = option(None, "the prompts' column, if it isn't recognised")
    answer_column: str | None = option(None, "the answers' column, or a path such as extra_info.answer")
    chat: bool = option(False, "put text prompts through the chat template too, as a user's message")
    chat_template_kwargs: str | None = option(
        None, 'variables of the chat template as JSON, such as {"enable_thinking": false}; a row\'s own come first'
    )
    assistant_turn: Literal["drop", "continue"] = option("drop", "what becomes of an assistant's turn that ends a chat")

    def template_arguments(self) -> dict[str, Any]:
        """What --chat-template-kwargs spells."""
        problem = f"--chat-template-kwargs must be a JSON object, got {self.chat_template_kwargs!r:.80}"
        try:
            arguments = json.loads(self.chat_template_kwargs or "{}")
        except (ValueError, RecursionError):
            raise ValueError(problem) from None
        if not isinstance(arguments, dict):
            raise ValueError(problem)
        return arguments
