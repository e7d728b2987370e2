"""Tokenizers with the chat templates of real models, and chats to put through them."""

import importlib.util
import re
from pathlib import Path

import pytest
import tokenizers
import transformers

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "where"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "d", "parameters": PARAMETERS}}]
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}


def user(content, **fields):
    return {"role": "user", "content": content, **fields}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def trl_template(name):
    if (trl := importlib.util.find_spec("trl")) is None:
        pytest.skip("the chat templates come with trl")
    return (Path(trl.origin).parent / "chat_templates" / f"{name}.jinja").read_text()


def byte_tokenizer(template, *, end="</s>", around="<s> $A"):
    """It has a token for each byte, one for " b", and the template's special ones. It puts some `around` a text."""
    alphabet = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "Ġb"]
    vocabulary = {byte: index for index, byte in enumerate(alphabet)}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("Ġ", "b")]))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(["<s>", "</s>", end, *sorted(set(re.findall(r"<\|\w+\|>", template or "")))])
    around = tokenizers.processors.TemplateProcessing(around, special_tokens=[("<s>", 257), ("</s>", 258)])
    core.post_processor = tokenizers.processors.Sequence([tokenizers.processors.ByteLevel(trim_offsets=True), around])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token=end)
    tokenizer.chat_template = template
    return tokenizer
