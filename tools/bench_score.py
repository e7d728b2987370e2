"""`score` against two plain transformers passes with log_softmax, on SmolLM2-135M-Instruct and its base model.

python tools/bench_score.py [--sequences 4] [--length 256] [--rounds 3]

Every token is scored, in one batch and in fp32 on a CPU. The models are loaded and their tokenizers compared
beforehand, and memory is the peak above that. `score`'s time includes reading and checking its file, and writing its
lines and summary. The plain passes only compute the KL and the logprobs, in place where they can. One round warms up,
and the others are interleaved.
"""

import argparse
import contextlib
import functools
import io
import json
import logging
import statistics
import tempfile
import time
from pathlib import Path

import torch
import transformers

from megatron_kl._support import patched
from megatron_kl.app import cli, job
from megatron_kl.app.bench.meters import peak_bytes
from megatron_kl.app.model.folder import ModelFiles
from megatron_kl.distributed import groups

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-135M")
PLAIN = "two plain passes"


def plain_passes(files, ids):
    from megatron_kl.app.model.build import DTYPES, Layout, dtype_name

    device = groups.device_for(torch.distributed.group.WORLD)
    load = functools.partial(transformers.AutoModelForCausalLM.from_pretrained, dtype=DTYPES[dtype_name(Layout())])
    models = [load(each.folder).to(device) for each in files]
    ids = ids.to(device)

    @torch.no_grad()
    def work():
        p, q = (model(ids[:, :-1], use_cache=False).logits.log_softmax(-1, dtype=torch.float32) for model in models)
        for each in (p, q):
            each.gather(2, ids[:, 1:, None]).tolist()
        return q.neg_().add_(p).mul_(p.exp_()).sum(-1).mean().item()

    return work


def score_with(kind, files, ids, folder):
    from megatron_kl.app.score import loop

    rows = ({"prompt_ids": row[:1], "response_ids": row[1:]} for row in ids.tolist())
    (folder / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    paths = [f"--rollouts={folder}/in.jsonl", f"--output={folder}/out.jsonl", f"--micro-batch-size={len(ids)}"]
    _, options = cli.parse(["score", f"--model={MODELS[0]}", f"--ref-model={MODELS[1]}", *paths])
    pair = kind(*files, options, vocab_size=files[0].vocab_size)
    loaded = type("Loaded", (), {"__new__": lambda *_, **__: pair, "check": kind.check})
    by_name = dict(zip(MODELS, files, strict=True))

    def work():
        with (
            patched(loop, MegatronPair=loaded, ModelFiles=lambda name, **_: by_name[name]),
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.redirect_stderr(io.StringIO()),
        ):
            loop.score(options)
        return json.loads((folder / "out.summary.json").read_text())["drift"]["kl_mean"]["value"]

    return work


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"sequences": 4, "length": 256, "rounds": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    arguments = parser.parse_args()
    logging.getLogger("megatron_kl").setLevel(logging.ERROR)
    transformers.logging.disable_progress_bar()
    with job.process_group(timeout=600), tempfile.TemporaryDirectory() as folder:
        job.import_megatron()
        from megatron_kl.app.score.loop import MegatronPair, TransformersPair

        files = [ModelFiles(name) for name in MODELS]
        tokens = files[0].tokenizer.encode((Path(__file__).parents[1] / "LICENSE").read_text())
        ids = torch.tensor(tokens)[torch.arange(arguments.sequences * arguments.length) % len(tokens)]
        ids = ids.view(arguments.sequences, -1)
        contenders = {
            PLAIN: plain_passes(files, ids),
            "score": score_with(MegatronPair, files, ids, Path(folder)),
            "score, through transformers": score_with(TransformersPair, files, ids, Path(folder)),
        }
        kls = {name: work() for name, work in contenders.items()}
        samples = {name: [] for name in contenders}
        for _ in range(arguments.rounds):
            for name, work in contenders.items():

                def timed(work=work, name=name):
                    start = time.perf_counter(), time.process_time()
                    work()
                    samples[name].append([time.perf_counter() - start[0], time.process_time() - start[1]])

                peak = peak_bytes(timed)
                samples[name][-1].append(peak / 2**20)
    medians = {name: list(map(statistics.median, zip(*rows, strict=True))) for name, rows in samples.items()}
    for name, figures in medians.items():
        parts = zip(figures, ("s", "CPU s", "MiB"), medians[PLAIN], strict=True)
        shown = ", ".join(f"{value:.1f} {unit} ({value / plain:.2f}x)" for value, unit, plain in parts)
        print(f"{name:<28} {shown}, mean KL {kls[name]:.6f}")


if __name__ == "__main__":
    main()
