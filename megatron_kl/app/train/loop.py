"""A training run from start to end: check the inputs, resume, step, log and save."""

import contextlib
import dataclasses
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from megatron_kl._support import require, warn_once
from megatron_kl.app import inputs
from megatron_kl.app.model import build
from megatron_kl.app.model.folder import ModelFiles
from megatron_kl.app.model.vocabulary import shared_vocab_size
from megatron_kl.app.options import TrainOptions
from megatron_kl.app.run_folder import RunFolder
from megatron_kl.app.train import resume
from megatron_kl.app.train.ending import end_run
from megatron_kl.app.train.evaluation import Evaluation
from megatron_kl.app.train.file_source import FileSource
from megatron_kl.app.train.prompt_source import PromptSource
from megatron_kl.app.train.rollout_metrics import Watch
from megatron_kl.app.train.saved_rollouts import saved_row
from megatron_kl.app.train.seeding import seed_globally
from megatron_kl.app.train.trainer import Trainer, is_precomputed
from megatron_kl.data.rollouts import Rollout
from megatron_kl.mcore.hf.export import side_files
from megatron_kl.mcore.regularizer import check_settings
from megatron_kl.ops import groups
from megatron_kl.ops.kernels.registry import choose_backend


def _check(options: TrainOptions) -> None:
    """Before a download or a model's loading can take minutes."""
    # Whether kl_rest can act may depend on what the file of rollouts holds.
    check_settings(dataclasses.replace(options, kl_rest=TrainOptions.kl_rest))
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


def _data(options: TrainOptions, model: ModelFiles, vocab_size: int) -> tuple[PromptSource | FileSource, TrainOptions]:
    """The source of rollouts, and the options with the defaults that follow from it."""
    source: PromptSource | FileSource
    if options.prompts:
        options = options.resolved(distils=options.reward is None)
        source = PromptSource(options, model, vocab_size)
    else:
        source = FileSource(options, model, vocab_size)
        exact = "ref_top_ids" in source.fields or "sampler_logprobs" not in source.fields
        options = options.resolved(distils=source.distils, exact=exact)
    check_settings(options)
    for message in options.idle(distils=source.distils):
        warn_once(message)
    return source, options


def _evaluation(
    options: TrainOptions, model: ModelFiles, vocab_size: int, source: PromptSource | FileSource
) -> Evaluation | None:
    if not options.eval_prompts:
        return None
    evaluation = Evaluation(options, model, vocab_size, precomputed=is_precomputed(source.fields))
    if isinstance(source, PromptSource):
        evaluation.warn_of_overlap(source.prompts)
    return evaluation


def _open_folder(options: TrainOptions, model: ModelFiles, reference: ModelFiles | None) -> RunFolder:
    return RunFolder(options, inputs=inputs.all_files(options, model, reference), side_files=side_files(model.folder))


@contextlib.contextmanager
def _noting_sigterm() -> Iterator[threading.Event]:
    asked = threading.Event()
    before = signal.signal(signal.SIGTERM, lambda *_: asked.set())
    try:
        yield asked
    finally:
        signal.signal(signal.SIGTERM, before)


def _take_step(
    options: TrainOptions, step: int, source: PromptSource | FileSource, trainer: Trainer, evaluation: Evaluation | None
) -> tuple[list[Rollout], dict[str, Any]]:
    """The step's rollouts, and its line of metrics."""
    held_out = evaluation.run(trainer, "eval/initial/") if evaluation and step == 0 else {}
    seed_globally(options.seed, step)
    with trainer.timings.phase("step"):
        rollouts = source.next_batch(step)
        metrics = trainer.step(rollouts)
    if evaluation and evaluation.is_due(step + 1):
        held_out |= evaluation.run(trainer, "eval/")
    return rollouts, metrics | held_out


def train(options: TrainOptions) -> None:
    world = dist.group.WORLD
    first = dist.get_rank() == 0
    with contextlib.ExitStack() as stack:
        with groups.failing_together(world):
            tqdm = require("tqdm", "train").tqdm
            _check(options)
            model, reference = _models(options)
            vocab_size = shared_vocab_size(model, reference)
            source, options = _data(options, model, vocab_size)
            precomputed = is_precomputed(source.fields)
            evaluation = _evaluation(options, model, vocab_size, source)
            folder = stack.enter_context(contextlib.closing(_open_folder(options, model, reference))) if first else None
        saver = resume.Saver(options, model, reference, precomputed=precomputed)
        manifest = saver.newest(folder)
        start = manifest["step"] if manifest else 0
        source.position = manifest["data_position"] if manifest else 0
        if isinstance(source, FileSource):
            source.check_steps(options.steps - start)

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

        asked_to_stop = stack.enter_context(_noting_sigterm())
        bar = stack.enter_context(tqdm(initial=start, total=options.steps, unit="step", disable=not first))
        watch = Watch(samples=options.prompts is not None)
        for step in range(start, options.steps):
            rollouts, metrics = _take_step(options, step, source, trainer, evaluation)
            watch.see(metrics)
            asked_here = torch.tensor(int(asked_to_stop.is_set()), device=trainer.chunks.device)
            stop = groups.all_reduce(asked_here, world).item() > 0
            due = (step + 1) % (options.save_interval or options.steps) == 0 or step + 1 == options.steps
            save = stop or (due and options.save_interval != 0)
            with groups.failing_together(world):
                if folder:
                    rows = list(map(saved_row, rollouts)) if options.save_rollouts else None
                    folder.log(metrics, timings=trainer.timings.take(), rollouts=rows)
                    if save:
                        folder.flush()
            shown = ("kl/mean",) if source.distils else ("reward", "kl/mean", "kl/coef")
            bar.set_postfix({name: metrics[name] for name in shown}, refresh=False)
            bar.update()
            if save:
                saver.save(trainer, source.position)
            if stop:
                if first:
                    bar.write(
                        f"Stopped by SIGTERM and saved after {step + 1} steps. Pass --resume to go on.", sys.stderr
                    )
                return
        end_run(options, folder, trainer.chunks, model)
