"""Run an unmodified script of Megatron-LM or Megatron Bridge, with our adapter."""

import argparse
import importlib.util
import runpy
import sys
from pathlib import Path

from megatron_kl import cpu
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
    runpy.run_path(str(script), run_name="__main__")
