"""Run the commands on forked ranks, through the real argument parser."""

import importlib
import json
import shutil
import warnings

import pytest
import safetensors.torch
import tokenizers
import torch

from megatron_kl.app import cli
from tests.support.models import load, read_jsonl
from tests.support.ranks import on_ranks

# The tiny models' logprobs are near -4.6, where fp32's spacing is 2^-21, and each is off by about one such step. So a
# difference of two is off by two, however small it is. A mean over a few dozen tokens was seen at a quarter of that.
LOG_RATIO_ROUNDING = 2 * 2**-21


def arguments(command, **options):
    words = [command]
    for name, value in options.items():
        flag = name.replace("_", "-")
        if isinstance(value, list):
            words += [f"--{flag}={each}" for each in value]
        elif isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        elif value is not None:
            words += [f"--{flag}", str(value)]
    return words


def execute(command, **options):
    """In this rank's process. Returns the warnings."""
    command, chosen = cli.parse(arguments(command, **options))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            importlib.import_module(f"megatron_kl.app.{command}").main(chosen)
        finally:
            importlib.import_module("megatron.core.parallel_state").destroy_model_parallel()
    return [str(warning.message) for warning in caught]


def train(ranks, output, **options):
    """The run's metrics. It saves no checkpoint unless asked to."""
    on_ranks(ranks, execute, "train", output=output, **{"save_interval": 0, **options})
    return read_jsonl(output / "metrics.jsonl")


def _refusal(command, options):
    with pytest.raises((ValueError, OSError)) as caught:
        execute(command, **options)
    assert cli._is_users(caught.value), "this would show a traceback"
    return str(caught.value)


def refusal(ranks, command, **options):
    """The one message with which every rank stops."""
    messages = on_ranks(ranks, _refusal, command, options, timeout=90)
    assert len(set(messages)) == 1, messages
    return messages[0]


def trained_tokenizer(model, folder):
    """A copy of a model of 300 tokens, with a byte-level BPE as GPT-2's and a chat template. Token 0 is <end>."""
    shutil.copytree(model, folder)
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    text = ["the answer is a number", "what comes after seven"] * 2
    tokenizer.train_from_iterator(text, vocab_size=300, special_tokens=["<end>", "<turn>"], show_progress=False)
    tokenizer.save(str(folder / "tokenizer.json"))
    template = "{% for message in messages %}{{ message.content }}<turn>{% endfor %}"
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<end>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def exported(output):
    return safetensors.torch.load_file(output / "hf" / "model.safetensors")


def assert_same_metrics(
    got, expected, rel=1e-4, keys=("loss", "grad_norm", "kl/mean", "kl/coef", "kl/ref_step"), *, estimator="k3"
):
    # The loss sums advantages of size 1 and either sign, each times the exponential of a log ratio.
    cancelling = {"loss"}
    # These are means of log ratios of either sign. The others square a small log ratio, which shrinks its error.
    if estimator in ("k1", "full"):
        cancelling.add("kl/mean")
    assert [row["step"] for row in got] == [row["step"] for row in expected]
    for mine, theirs in zip(got, expected, strict=True):
        for key in keys:
            floor = max(rel * 1e-3, LOG_RATIO_ROUNDING if key in cancelling else 0)
            wanted = None if theirs[key] is None else pytest.approx(theirs[key], rel=rel, abs=floor)
            assert mine[key] == wanted, f"step {mine['step']}: {key} is {mine[key]}, not {theirs[key]}"


def assert_identical_weights(first, second):
    torch.testing.assert_close(exported(first), exported(second), rtol=0, atol=0)


def assert_same_weights(output, oracle):
    """Each weight has moved by about 3e-3, so this shows every parameter's gradient, and the export."""
    trained = dict(load(output / "hf").named_parameters())
    errors = torch.cat([(trained[name] - value).abs().flatten() for name, value in oracle.policy.named_parameters()])
    assert errors.quantile(0.999) < 2e-5
    for name, value in oracle.policy.named_parameters():
        assert (trained[name] - value).abs().mean() < 3e-5 or "k_proj.bias" in name, name
