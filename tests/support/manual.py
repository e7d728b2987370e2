"""Find the programs in a manual's pages, and run them."""

import re
import shlex
import tempfile

import torch

from tests.support.loops import Loop, lm_loss
from tests.support.models import make_rollouts


def code_blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.M | re.S)


def command_lines(text):
    """Return the words that follow `megatron-kl` in each command line."""
    pattern = r"(?:^megatron-kl|-m megatron_kl) +((?:train|score|bench|report|run|doctor)\b.*)$"
    return [shlex.split(line, comments=True) for line in re.findall(pattern, text.replace("\\\n", " "), re.M)]


def run_snippets(snippets, folder):
    """Run each snippet on this rank. Those that need a model get a new one from `folder`."""
    for code in snippets:
        with tempfile.TemporaryDirectory() as scratch:
            names = _readers_own(folder, scratch) if "KLRegularizer(" in code else {}
            try:
                exec(code, {"__name__": "snippet", **names})
            except Exception as error:
                error.add_note(f"The snippet was:\n{code}")
                raise


def _readers_own(folder, scratch):
    """Return the model, optimizer and data, which the manual leaves to its reader."""
    from megatron_kl.app.model.build import build_model

    loop = Loop(folder, make_rollouts())
    given = loop.arguments(lm_loss)
    batches = [{**batch, "advantages": torch.ones(2, 1)} for batch in given["data_iterator"][0]]

    def forward_step(data, model):
        batch = next(data)
        return given["forward_step_func"](iter([{name: batch[name] for name in batch if name != "advantages"}]), model)

    return {
        "model": loop.model,
        "optimizer": loop.optimizer.megatron,
        "folder": scratch,
        "checkpoint": folder,
        "teacher": build_model(folder, loop.layout),
        "data": iter(batches * 9),
        "forward_step": forward_step,
        "shapes": {"seq_length": 1, "micro_batch_size": 1},
    }
