"""A process that runs jobs until one fails."""

import argparse
import json
import os
import sys
import tempfile
import traceback
from pathlib import Path

from gpu_run import plan, rehearsal, supervisor


def benchmark(job: plan.Job, folder: Path, *, barred: dict[str, str], rehearse: bool) -> None:
    from megatron_kl.app import bench
    from megatron_kl.app.options import BenchOptions

    options = {**job.bench, **rehearsal.TINY} if rehearse else job.bench
    if rehearse and job.name == "step":
        options.update(rehearsal.TINY_STEP)
        rehearsal.shorten_step()
    watch = bench.measure.PeerSupervision(barred=barred, announce=supervisor.announce_peer)
    bench.run(BenchOptions(**options, output=str(folder / job.name)), watch)


def training(*, rehearse: bool) -> None:
    """The quick start on one GPU, with a lagged reference, a checkpoint and an export."""
    from megatron_kl.app import cli, job, train

    job.import_megatron()
    from megatron.core import parallel_state

    words = ["train", "--config=examples/quickstart.yaml", "--tp=1", "--pp=1", "--kl-penalty-step-lag=20"]
    words += rehearsal.TINY_TRAINING if rehearse else ["--steps=100"]
    parallel_state.destroy_model_parallel()
    with tempfile.TemporaryDirectory() as output:
        _, options = cli.parse([*words, "--output", output])
        train.main(options)
        for name in ("metrics.jsonl", "timings.jsonl"):
            first, *_, last = Path(output, name).read_text().splitlines()
            print(f"The first and last lines of {name}:", first, last, sep="\n")
    parallel_state.destroy_model_parallel()


def run_jobs(names: list[str], folder: Path, *, barred: dict[str, str], rehearse: bool) -> None:
    if rehearse:
        rehearsal.simulate_device()
    if names == ["tests"]:
        from gpu_run import tests

        tests.run(rehearse=rehearse)
        supervisor.announce_done()
        return

    from gpu_run import tiling
    from megatron_kl.app.job import process_group

    with process_group(timeout=600):
        for name in names:
            if name == "training":
                training(rehearse=rehearse)
            elif name == "tiling":
                tiling.sweep(rehearse=rehearse)
            else:
                benchmark(plan.BY_NAME[name], folder, barred=barred, rehearse=rehearse)
            supervisor.announce_done()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("folder", type=Path)
    parser.add_argument("barred", type=json.loads)
    parser.add_argument("names", nargs="+")
    args = parser.parse_args()
    try:
        run_jobs(args.names, args.folder, barred=args.barred, rehearse=args.rehearse)
    except Exception:
        traceback.print_exc()
        sys.stderr.flush()
        os._exit(1)  # an orderly exit could wait for ever on a broken device


if __name__ == "__main__":
    main()
