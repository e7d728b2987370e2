"""Run `train` from start to end: check the inputs, resume, take the steps and export."""

import contextlib
import dataclasses
import functools

import torch.distributed as dist

from megatron_kl._support import require, warn_once
from megatron_kl.app import inputs
from megatron_kl.app.model import build
from megatron_kl.app.model.folder import ModelFiles
from megatron_kl.app.model.vocabulary import check_same_meaning, shared_vocab_size
from megatron_kl.app.options import TrainOptions
from megatron_kl.app.run_folder import RunFolder
from megatron_kl.app.train import resume, signals
from megatron_kl.app.train.earlier_export import proven_files
from megatron_kl.app.train.evaluation import Evaluation
from megatron_kl.app.train.file_source import FileSource
from megatron_kl.app.train.no_gradient import check_can_learn, check_has_learnt, is_another_model
from megatron_kl.app.train.prompt_source import PromptSource
from megatron_kl.app.train.sft_source import SftSource
from megatron_kl.app.train.steps import Source, StepLoop
from megatron_kl.app.train.trainer import Trainer, is_precomputed
from megatron_kl.distributed import groups
from megatron_kl.mcore.hf.export import export, side_files
from megatron_kl.mcore.model.chunks import Chunks
from megatron_kl.mcore.step.checks import check_settings
from megatron_kl.ops.divergences import is_dense
from megatron_kl.ops.kernels.registry import choose_backend


def _check(options: TrainOptions) -> None:
    """Check the settings before a download or a model's loading can take minutes."""
    # Whether kl_rest can act may depend on what the file of rollouts holds.
    check_settings(dataclasses.replace(options.resolved(distils=False), kl_rest=TrainOptions.kl_rest))
    try:
        choose_backend(options.kl_backend, groups.device_for(dist.group.WORLD))
    except RuntimeError as error:
        raise ValueError(f"--kl-backend: {error}") from None


def _models(options: TrainOptions) -> tuple[ModelFiles, ModelFiles | None]:
    model = ModelFiles(str(options.model), options.seed)
    build.check_fit(model.architecture, options)
    if options.ref_model is None:
        return model, None
    reference = ModelFiles(options.ref_model, options.seed)
    build.reference_layout(reference.architecture, options)
    return model, reference


def _data(options: TrainOptions, model: ModelFiles, vocab_size: int) -> tuple[Source, TrainOptions]:
    """Return the source of rollouts, and the options with the defaults that follow from it."""
    source: Source
    if options.sft is not None:
        options = options.resolved(distils=False, exact=True)
        source = SftSource(options, model, vocab_size)
    elif options.prompts:
        options = options.resolved(distils=options.reward is None)
        source = PromptSource(options, model, vocab_size)
    else:
        source = FileSource(options, model, vocab_size)
        options = source.resolved_options()
    check_settings(options)
    if options.sft is not None and not is_dense(options.kl_estimator):
        raise ValueError(
            f"--kl-estimator {options.kl_estimator} is a KL only on tokens that the policy sampled, and those of --sft "
            "weren't: use full, forward or jsd"
        )
    for message in options.ineffective_options(distils=source.distils):
        warn_once(message)
    return source, options


def _evaluation(options: TrainOptions, model: ModelFiles, vocab_size: int, source: Source) -> Evaluation | None:
    if not options.eval_prompts:
        return None
    evaluation = Evaluation(options, model, vocab_size, precomputed=is_precomputed(source.fields))
    if not isinstance(source, FileSource):
        evaluation.warn_of_overlap(ids for _, ids in source.texts())
    return evaluation


def _open_folder(options: TrainOptions, model: ModelFiles, reference: ModelFiles | None) -> RunFolder:
    return RunFolder(
        options,
        inputs=inputs.all_files(options, model, reference),
        side_files=side_files(model.folder),
        prove_export=functools.partial(proven_files, source=model.folder),
    )


def _end_run(
    options: TrainOptions, folder: RunFolder | None, chunks: Chunks, model: ModelFiles, *, has_teacher: bool
) -> None:
    """Export the weights, unless the run learnt nothing. This is a collective, in which only rank 0 has a `folder`."""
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
        export(chunks, model.folder, staged, stop_tokens=model.learnt_stop_tokens)
        with groups.failing_together(chunks.world):
            stack.close()


def train(options: TrainOptions) -> None:
    world = dist.group.WORLD
    first = dist.get_rank() == 0
    with contextlib.ExitStack() as stack:
        with groups.failing_together(world):
            require("tqdm", "train")
            _check(options)
            model, reference = _models(options)
            vocab_size = shared_vocab_size(model, reference)
            if reference is not None and options.kl_coef != 0:
                model.learn_stop_tokens(reference.stop_tokens(), vocab_size=vocab_size)
            source, options = _data(options, model, vocab_size)
            check_same_meaning(model, reference, source.texts())
            precomputed = is_precomputed(source.fields)
            evaluation = _evaluation(options, model, vocab_size, source)
            if evaluation:
                check_same_meaning(model, reference, evaluation.texts())
            has_teacher = first and options.kl_coef != 0 and (precomputed or is_another_model(reference, model))
            folder = stack.enter_context(contextlib.closing(_open_folder(options, model, reference))) if first else None
        checkpointer = resume.Checkpointer(options, folder, model, reference, precomputed=precomputed)
        manifest = checkpointer.newest()
        start = manifest["step"] if manifest else 0
        source.position = manifest["data_position"] if manifest else 0
        if isinstance(source, FileSource):
            source.check_steps(options.steps - start)
        with groups.failing_together(world):
            if first and start == 0 and not isinstance(source, SftSource):
                check_can_learn(options, source, has_teacher=has_teacher)

        build.start_model_parallel(options, options.seed, options.timeout)
        trainer = Trainer(options, model, reference, source.fields, vocab_size=vocab_size)
        if isinstance(source, PromptSource):
            source.chunks = trainer.chunks
            source.timings = trainer.timings
        if manifest:
            resume.restore(trainer, manifest)
        with groups.failing_together(world):
            if folder:
                folder.start(start)

        stack.enter_context(signals.listening())
        steps = StepLoop(
            options, source=source, trainer=trainer, evaluation=evaluation, folder=folder, checkpointer=checkpointer
        )
        if steps.run(owes_evaluation=bool(manifest and manifest.get("owes_evaluation"))):
            _end_run(options, folder, trainer.chunks, model, has_teacher=has_teacher)
