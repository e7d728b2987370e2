"""Run an unmodified script of Megatron-LM or Megatron Bridge, with our adapter."""

import argparse
import importlib.util
import itertools
import os
import runpy
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from megatron_kl import cpu
from megatron_kl._support import in_place_of, patched
from megatron_kl.data.text import check_file
from megatron_kl.mcore import core


def main(arguments: argparse.Namespace) -> None:
    script = Path(arguments.script)
    check_file(script)
    sys.argv = [str(script), *arguments.arguments]
    # As Python does, so that a checkout's own Megatron is the one found.
    sys.path.insert(0, str(script.resolve().parent))
    on_cpu = cpu.enable()
    core()
    if importlib.util.find_spec("megatron.training") is None:
        raise ValueError(
            "megatron.training wasn't found: run a script of a Megatron-LM checkout, or use megatron-core 0.21"
        )
    if on_cpu:
        cpu.enable_megatron_lm()
    from megatron_kl.hosts import megatron_bridge, megatron_lm

    megatron_lm.install()
    megatron_bridge.install()
    # Every os.exec* ends in one of these two.
    with patched(os, execv=in_place_of(os.execv, _exec), execve=in_place_of(os.execve, _exec)):
        runpy.run_path(str(script.absolute()), run_name="__main__")  # its __file__ has to outlast a chdir


def _exec(execute: Callable[..., Any], path: Any, argv: Sequence[Any], *rest: Any, **keywords: Any) -> Any:
    """Bridge's scripts replace their process to set its environment. The new one would train without the KL."""
    words = [os.fsdecode(word) for word in argv]
    python = [*words[:1], *itertools.takewhile(lambda word: word.startswith("-"), words[1:])]
    command = words[len(python) :]
    if command and command[0].endswith(".py") and Path(python[0]).name.startswith("python"):
        argv = [*python, "-m", "megatron_kl", "run", *command]
    return execute(path, argv, *rest, **keywords)
