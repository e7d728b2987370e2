"""`megatron-kl bench`: the ops beside the installed peers, on the same inputs in one run."""

import dataclasses
import json
import os
import platform
from pathlib import Path

import torch
import torch.distributed as dist

from megatron_kl._support import require
from megatron_kl.app import job
from megatron_kl.app.bench import display, measure
from megatron_kl.app.bench.problem import Problem
from megatron_kl.app.options import BenchOptions


def main(options: BenchOptions) -> None:
    if options.output:
        require("matplotlib", "plot")
        Path(options.output).parent.mkdir(parents=True, exist_ok=True)
    with job.process_group(600):
        if options.vocab % dist.get_world_size():
            raise ValueError(f"--vocab {options.vocab} isn't divisible by the {dist.get_world_size()} ranks")
        on_gpu = torch.cuda.is_available()
        if options.cuda_graph and not on_gpu:
            raise ValueError("--cuda-graph needs a GPU")
        machine = {
            "device": torch.cuda.get_device_name() if on_gpu else f"CPU ({platform.machine()})",
            "ranks": dist.get_world_size(),
            "threads": torch.get_num_threads(),
            "huge_pages": os.environ.get("THP_MEM_ALLOC_ENABLE") == "1",
            "triton_interpreter": os.environ.get("TRITON_INTERPRET") == "1",
            "torch": str(torch.__version__),
        }
        passes = {"train": [True], "forward": [False], "both": [True, False]}[options.passes]
        tables = []
        for dtype, backward in ((dtype, backward) for dtype in options.dtypes.split(",") for backward in passes):
            tables.append(measure.compare(Problem(options, dtype, backward)))
            if dist.get_rank() == 0:
                print(display.as_text(tables[-1], machine), flush=True)
        if options.output and dist.get_rank() == 0:
            results = {"options": dataclasses.asdict(options), "machine": machine, "tables": tables}
            Path(f"{options.output}.json").write_text(json.dumps(results, indent=2))
            display.plot(tables, machine, Path(f"{options.output}.png"))
