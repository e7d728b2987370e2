"""What happens when a run has reached its last step."""

import contextlib

from megatron_kl.app.model.folder import ModelFiles
from megatron_kl.app.options import TrainOptions
from megatron_kl.app.run_folder import RunFolder
from megatron_kl.mcore.hf.export import export
from megatron_kl.mcore.model.chunks import Chunks
from megatron_kl.ops import groups


def end_run(options: TrainOptions, folder: RunFolder | None, chunks: Chunks, model: ModelFiles) -> None:
    """Export the weights, unless the run learnt nothing. A collective, in which only rank 0 has a `folder`."""
    with groups.failing_together(chunks.world):
        if folder:
            folder.flush()
            if folder.skipped_every_step():
                remedy = "a lower --initial-loss-scale, or --dtype bf16" if chunks.config.fp16 else "--dtype fp32"
                raise ValueError(
                    "every step was skipped, because its gradient wasn't finite. The run learnt nothing, and nothing "
                    f"is exported. Check the model's weights and the data, or try {remedy}."
                )
    if not options.export:
        return
    with contextlib.ExitStack() as stack:
        with groups.failing_together(chunks.world):
            staged = stack.enter_context(folder.exporting()) if folder else None
        export(chunks, model.folder, staged)
        with groups.failing_together(chunks.world):
            stack.close()
