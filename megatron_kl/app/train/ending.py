"""What happens when a run has reached its last step."""

import contextlib

from megatron_kl.app.model.folder import ModelFiles
from megatron_kl.app.options import TrainOptions
from megatron_kl.app.run_folder import RunFolder
from megatron_kl.app.train.no_gradient import check_has_learnt
from megatron_kl.distributed import groups
from megatron_kl.mcore.hf.export import export
from megatron_kl.mcore.model.chunks import Chunks


def end_run(
    options: TrainOptions, folder: RunFolder | None, chunks: Chunks, model: ModelFiles, *, has_teacher: bool
) -> None:
    """Export the weights, unless the run learnt nothing. A collective, in which only rank 0 has a `folder`."""
    with groups.failing_together(chunks.world):
        if folder:
            folder.flush()
            check_has_learnt(options, list(folder.metrics()), has_teacher=has_teacher)
    if options.export:
        _export(folder, chunks, model)
    with groups.failing_together(chunks.world):
        if folder:
            folder.finish()


def _export(folder: RunFolder | None, chunks: Chunks, model: ModelFiles) -> None:
    with contextlib.ExitStack() as stack:
        with groups.failing_together(chunks.world):
            staged = stack.enter_context(folder.exporting()) if folder else None
        export(chunks, model.folder, staged)
        with groups.failing_together(chunks.world):
            stack.close()
