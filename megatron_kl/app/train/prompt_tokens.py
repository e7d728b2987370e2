"""The prompts of a file, as the tokens that the model's own tokenizer and template make of them."""

import warnings
from pathlib import Path

from megatron_kl.app.model import builtin
from megatron_kl.app.model.folder import ModelFiles
from megatron_kl.app.options import TrainOptions
from megatron_kl.data.prompts import Prompt, read_prompts
from megatron_kl.data.records import Record


def _encode(prompt: Prompt, model: ModelFiles, chat: bool) -> list[int]:
    if prompt.ids is not None:
        return prompt.ids
    tokenizer = model.tokenizer
    content = prompt.content
    if isinstance(content, str) and not chat:
        return tokenizer.encode(content)
    if not tokenizer.chat_template:
        raise ValueError(f"{prompt.where}: chat messages need a chat template, and {model.name} has none")
    messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
    try:
        text = tokenizer.apply_chat_template(
            messages, tools=prompt.columns.get("tools") or None, add_generation_prompt=True, tokenize=False
        )
    except Exception as error:  # a template is a program, and raises what it likes
        raise ValueError(f"{prompt.where}: the chat template refused these messages: {error}") from None
    return tokenizer.encode(text, add_special_tokens=False)


def tokenized_prompts(
    options: TrainOptions, model: ModelFiles, vocab_size: int, *, path: str | None = None, needs_answer: bool = True
) -> list[tuple[Prompt, list[int]]]:
    """Every prompt of `path`, by default --prompts, with its ids, after --long-prompts has dealt with long ones."""
    path = path or str(options.prompts)
    columns = {"prompt_column": options.prompt_column, "answer_column": options.answer_column}
    source = builtin.prompts() if path == builtin.NAME else read_prompts(Path(path), **columns)
    limit = options.max_prompt_tokens
    if limit is None:
        limit = model.architecture.max_length - options.max_new_tokens
    if limit < 1:
        raise ValueError("there is no room for a prompt: raise --max-prompt-tokens, or lower --max-new-tokens")
    kept = []
    long = 0
    for prompt in source:
        ids = Record(prompt.where, {}).check_vocabulary("the prompt", _encode(prompt, model, options.chat), vocab_size)
        if not ids:
            raise ValueError(f"{prompt.where}: the prompt has no tokens")
        if len(ids) > limit and options.long_prompts == "error":
            raise ValueError(
                f"{prompt.where}: the prompt has {len(ids)} tokens, over the limit of {limit}. Raise "
                "--max-prompt-tokens, or set --long-prompts to skip, keep-start or keep-end."
            )
        long += len(ids) > limit
        if len(ids) <= limit or options.long_prompts != "skip":
            kept.append((prompt, ids[-limit:] if options.long_prompts == "keep-end" else ids[:limit]))
    if not kept:
        raise ValueError(f"all {long} prompts in {path} are over the limit of {limit} tokens")
    if long:
        fate = "skipped" if options.long_prompts == "skip" else "cut short"
        warnings.warn(f"{long} prompt(s) are over the limit of {limit} tokens, and were {fate}.", stacklevel=1)
    return kept
