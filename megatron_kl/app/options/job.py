"""Declare the options that `train` and `score` share, and `score`'s own."""

import dataclasses
import json
from typing import Any, Literal

from megatron_kl._support import check_integer, check_number, check_temperature
from megatron_kl.app.model.layout import Layout
from megatron_kl.flags import flag
from megatron_kl.settings import KLSettings, RestWithoutSamples, option


def _require(options: object, *names: str) -> None:
    if missing := [flag(name) for name in names if getattr(options, name) is None]:
        raise ValueError(f"{' and '.join(missing)} must be given")


def parse_template_arguments(text: str | None) -> dict[str, Any]:
    """Return what --chat-template-kwargs spells."""
    problem = f"--chat-template-kwargs must be a JSON object, got {text!r:.80}"
    try:
        arguments = json.loads(text or "{}")
    except (ValueError, RecursionError):
        raise ValueError(problem) from None
    if not isinstance(arguments, dict):
        raise ValueError(problem)
    return arguments


@dataclasses.dataclass(frozen=True, kw_only=True)
class JobOptions(Layout):
    config: str | None = None  # the file that the other options were read from
    model: str | None = option(None, "a Hugging Face name or folder, or 'builtin'")
    ref_model: str | None = option(None, "the reference's name or folder")
    rollouts: str | None = option(None, "a file of rollouts")
    output: str | None = option(None, "where to write: train's folder, or score's file")
    batch_size: int = option(32, "sequences in a step, over all ranks")
    micro_batch_size: int | None = option(None, "sequences in a micro-batch; by default 8")
    max_tokens: int | None = option(None, "with --packed, tokens in a micro-batch, in place of --micro-batch-size")
    vllm_logprobs: Literal["raw", "processed"] | None = option(None, "the logprobs_mode that made a vLLM file")
    reward_key: str | None = option(None, "the entry to train on, where a reward is a dictionary")
    timeout: float = option(600, "seconds that a rank waits for the others")

    def check(self) -> None:
        _require(self, "model", "output")
        for name in ("batch_size", "micro_batch_size", "max_tokens"):
            if getattr(self, name) is not None:
                check_integer(flag(name), getattr(self, name))
        if check_number("--timeout", self.timeout) > 1e8:
            raise ValueError(f"--timeout is in seconds, and at most 1e8, got {self.timeout:g}")
        if self.max_tokens is not None and (self.micro_batch_size is not None or not self.packed):
            raise ValueError("--max-tokens needs --packed, and takes the place of --micro-batch-size")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScoreOptions(JobOptions):
    rollouts: str | None = option(None, "a file of text, of chats, of prompts with completions, or of rollouts")
    text_column: str | None = option(None, "the column of plain text, if it isn't called text")
    window: int | None = option(None, "split plain text into sequences of N tokens; by default the models' context")
    prompt_column: str | None = option(None, "the column of the chat or the prompt, if it isn't recognised")
    answer_column: str | None = option(None, "the column of the completion, if it isn't recognised")
    chat: bool = option(False, "put a prompt and a completion that are text through the chat template too")
    chat_template_kwargs: str | None = option(
        None, 'variables of the chat template as JSON, such as {"enable_thinking": false}; a row\'s own come first'
    )
    temperature: float = option(1.0, "the temperature at which tokens are scored")
    retokenize: bool = option(False, "accept dumps that hold only text, such as verl's and TRL's")
    kl_estimator: str = option("full", "what the field kl holds: full (also called reverse), forward or jsd")
    kl_jsd_beta: float = option(KLSettings.kl_jsd_beta, "the reference's share of jsd's mixture")
    ref_top_k: int | None = option(None, "add the reference's likeliest N tokens, which train takes as its teacher")
    kl_rest: RestWithoutSamples = option(
        KLSettings.kl_rest, "with --ref-top-k, what becomes of the other tokens in ref_top_kl"
    )

    def check(self) -> None:
        super().check()
        if self.ref_top_k is not None:
            check_integer("--ref-top-k", self.ref_top_k)
        elif self.kl_rest != KLSettings.kl_rest:
            raise ValueError("--kl-rest needs --ref-top-k")
        if self.window is not None:
            check_integer("--window", self.window, minimum=2)
        parse_template_arguments(self.chat_template_kwargs)
        _require(self, "ref_model", "rollouts")
        check_temperature("--temperature", self.temperature)
