"""Imported once by the server that ranks are forked from, so that a launch costs no imports. Always CPU mode."""

import contextlib
import functools
import gc
import multiprocessing
import os

os.environ.update(CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1")

import hypothesis  # noqa: F401
import pytest  # noqa: F401
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaForCausalLM  # noqa: F401

from megatron_kl.app import job

job.import_megatron()

import megatron_kl.app.train.loop
import megatron_kl.ops.kernels.triton_backend  # noqa: F401
from tests.support import interpreter

interpreter.patch_once_for_each_launch()

with contextlib.suppress(ImportError):
    import megatron.core.dist_checkpointing.strategies.torch  # noqa: F401
    from megatron.core.dist_checkpointing.strategies import filesystem_async

    # Megatron 0.16 spawns this queue's process at a rank's first save, and it then imports torch anew.
    forked_queue = functools.cache(lambda: multiprocessing.get_context("fork").Manager().Queue())
    filesystem_async._get_write_results_queue = forked_queue
with contextlib.suppress(ImportError):
    import verl.workers.engine_workers  # noqa: F401
gc.freeze()
