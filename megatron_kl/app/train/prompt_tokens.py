"""Read the prompts of a file, as the tokens that the model's own tokenizer and template make of them."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from megatron_kl._support import warn_once
from megatron_kl.app.conversations.template import template_arguments
from megatron_kl.app.conversations.tool_calls import for_template
from megatron_kl.app.model import builtin
from megatron_kl.app.model.folder import ModelFiles
from megatron_kl.app.options import TrainOptions
from megatron_kl.app.train.rewards import Reward
from megatron_kl.data import chats
from megatron_kl.data.prompts import Prompt, read_prompts
from megatron_kl.data.records import Record


def _text_ids(text: str, tokenizer: Any) -> list[int]:
    """Return the text's ids with the tokens that the tokenizer puts around a text, unless the text has them already."""
    encoded = tokenizer(text, return_special_tokens_mask=True)
    ids = encoded["input_ids"]
    added = encoded["special_tokens_mask"]
    if all(added):
        return ids
    start = added.index(0)
    end = len(ids) - added[::-1].index(0)
    before, own, after = ids[:start], ids[start:end], ids[end:]
    if own[: len(before)] == before:
        before = []
    if own[len(own) - len(after) :] == after:
        after = []
    return [*before, *own, *after]


def _left_out(messages: chats.Messages, ids: list[int], encode: Callable[[chats.Messages], list[int]]) -> str | None:
    """Many templates pass over a role or a call that they don't know. Another one then gives the same `ids`."""
    for index, message in enumerate(messages):
        changes: dict[str, dict[str, Any]] = {}
        if message["role"] not in ("user", "assistant"):
            changes[f"a message whose role is {message['role']!r:.40}"] = {"content": f"Not {message['content']}"}
        if calls := message.get("tool_calls"):
            renamed = {
                **calls[-1],
                "function": {**calls[-1]["function"], "name": f"not_{calls[-1]['function']['name']}"},
            }
            changes["a tool call"] = {"tool_calls": [*calls[:-1], renamed]}
        for what, change in changes.items():
            if encode([*messages[:index], message | change, *messages[index + 1 :]]) == ids:
                return what
    return None


def _chat_ids(prompt: Prompt, model: ModelFiles, defaults: dict[str, Any]) -> list[int]:
    tokenizer = model.tokenizer
    row = Record(prompt.where, prompt.columns)
    if not tokenizer.chat_template:
        raise row.error(f"chat messages need a chat template, and {model.name} has none")
    arguments = template_arguments(row, tokenizer, defaults)

    def encode(messages: chats.Messages) -> list[int]:
        try:
            return tokenizer.apply_chat_template(
                for_template(messages, tokenizer, arguments),
                add_generation_prompt=not prompt.ends_with_assistant,
                continue_final_message=prompt.ends_with_assistant,
                return_dict=False,
                **arguments,
            )
        except Exception as error:  # a template is a program, and raises what it likes
            raise row.error(f"the chat template refused these messages: {error!s:.300}") from None

    content = prompt.content
    messages = content if isinstance(content, list) else [{"role": "user", "content": content}]
    ids = encode(messages)
    if what := _left_out(messages, ids, encode):
        raise row.error(f"the chat template leaves out {what}. Put it into a user's text, or use another model.")
    if isinstance(content, str):
        opening = tokenizer.added_tokens_decoder.get(ids[0]) if ids else None
        if opening is not None and opening.special and content.lstrip().startswith(opening.content):
            raise row.error(f"the text starts with {opening.content}, which --chat would add again: leave --chat out")
    return ids


def _encode(prompt: Prompt, model: ModelFiles, options: TrainOptions) -> list[int]:
    if isinstance(prompt.content, list) or (prompt.content is not None and options.chat):
        return _chat_ids(prompt, model, options.template_arguments())
    if options.chat_template_kwargs or prompt.columns.get("chat_template_kwargs") or prompt.columns.get("tools"):
        warn_once("Tools and chat_template_kwargs have no effect on token ids, or on text without --chat.")
    if prompt.content is None:
        return prompt.ids or []
    return _text_ids(prompt.content, model.tokenizer)


def _prompts(path: str, options: TrainOptions, reward: Reward | None) -> list[Prompt]:
    if path == builtin.NAME:
        return builtin.prompts()
    return read_prompts(
        Path(path),
        prompt_column=options.prompt_column,
        answer_column=options.answer_column,
        needs_answer=reward is not None and reward.takes_answer,
        reward_columns=reward.parameters if reward else (),
        chat=options.chat,
        continue_assistant=options.assistant_turn == "continue",
    )


def tokenized_prompts(
    options: TrainOptions, model: ModelFiles, vocab_size: int, *, path: str | None = None, reward: Reward | None = None
) -> list[tuple[Prompt, list[int]]]:
    """Return the prompts of `path`, by default --prompts, with their ids, after --long-prompts and --bad-answers."""
    path = path or str(options.prompts)
    limit = options.max_prompt_tokens
    if limit is None:
        limit = model.architecture.max_length - options.max_new_tokens
    if limit < 1:
        raise ValueError("there is no room for a prompt: raise --max-prompt-tokens, or lower --max-new-tokens")
    kept = []
    long = 0
    for prompt in _prompts(path, options, reward):
        ids = Record(prompt.where, {}).check_vocabulary("the prompt", _encode(prompt, model, options), vocab_size)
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
    if reward is None:
        return kept
    readable = set(map(id, reward.check((prompt for prompt, _ in kept), skip=options.bad_answers == "skip")))
    return [(prompt, ids) for prompt, ids in kept if id(prompt) in readable]
