"""Megatron 0.16 spawns a queue's process at a rank's first save, and that process then imports torch anew."""

import contextlib
import functools
import multiprocessing


@functools.cache
def forked_queue():
    return multiprocessing.get_context("fork").Manager().Queue()


def fork_instead():
    with contextlib.suppress(ImportError):
        import megatron.core.dist_checkpointing.strategies.torch  # noqa: F401
        from megatron.core.dist_checkpointing.strategies import filesystem_async

        filesystem_async._get_write_results_queue = forked_queue
        filesystem_async.get_write_results_queue = lambda *_: forked_queue()  # its name in 0.19
