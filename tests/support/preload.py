"""Imported once by the server that ranks are forked from, so that a launch costs no imports. Always CPU mode."""

import atexit
import contextlib
import gc
import os

os.environ.update(CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1")

import hypothesis  # noqa: F401
import pytest  # noqa: F401
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaForCausalLM  # noqa: F401

from megatron_kl.app import job

job.import_megatron()

import megatron_kl.app.train.loop
import megatron_kl.ops.kernels.triton_backend  # noqa: F401
from tests.support import checkpoint_queue, commands, interpreter, loops  # noqa: F401

interpreter.speed_up()
checkpoint_queue.fork_instead()

with contextlib.suppress(ImportError):
    import peft  # noqa: F401
with contextlib.suppress(ImportError):
    import verl.workers.engine_workers  # noqa: F401
gc.freeze()
gc.set_threshold(700)  # ranks get Python's default back
atexit.register(gc.unfreeze)  # or Triton would list its frozen objects as leaks
