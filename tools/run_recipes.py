"""Run each Megatron recipe of a checkout of verl or slime, with its own flags, on a tiny model and on the CPU.

    python tools/run_recipes.py verl /src/verl
    python tools/run_recipes.py slime /src/slime --megatron /src/Megatron-slime

A recipe runs three times: stock, with the fused head alone, and with the KL settings of examples/hosts. verl is the
installed one, and the checkout gives only its recipes. The exit status is 1 if any crashes or differs from stock.

The scripts are run by bash, with every program but a few text tools switched off. That is no sandbox, so use a
checkout that you trust.
"""

import argparse
import collections
import importlib
import multiprocessing
import os
import re
import sys
import tempfile
import traceback
from pathlib import Path

TOOLS = Path(__file__).resolve().parent
sys.path.insert(1, str(TOOLS.parent))

from recipes import outcome, scripts
from tests.support.models import TinyModels
from tests.support.ranks import on_ranks


def _on_a_rank(host, job, settings):
    """Return the job's result, or the reason why megatron-kl refused it."""
    silence = os.open(os.devnull, os.O_WRONLY)
    os.dup2(silence, sys.stdout.fileno())
    os.dup2(silence, sys.stderr.fileno())
    try:
        return importlib.import_module(f"recipes.{host}_job").run(job, settings)
    except ValueError as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        if not frame.f_globals["__name__"].startswith("megatron_kl.hosts"):
            raise
        return str(error)


def outcomes(host: str, job) -> tuple[str, str]:
    """Return the outcomes with the fused head alone, and with the KL settings."""

    def attempt(settings, judge):
        try:
            results = on_ranks(job.ranks, _on_a_rank, host, job, settings, timeout=600)
        except AssertionError as error:
            print(error, file=sys.stderr)
            return f"CRASHED: {str(error).splitlines()[-1]}"
        return f"refused: {results[-1]}" if isinstance(results[-1], str) else judge(results)

    def against_stock(ours):
        faults = filter(None, map(outcome.difference, ours, stock))
        return next(faults, None) or outcome.head_of(ours[-1])  # the last pipeline stage has the head

    stock = attempt(None, lambda results: results)
    if isinstance(stock, str):
        return f"{stock} (without megatron-kl)", ""
    return attempt("1", against_stock), attempt(outcome.KL_SETTINGS, lambda _: "acts")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("host", choices=["verl", "slime"])
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--megatron", type=Path, help="the Megatron-LM checkout that the host needs")
    parser.add_argument("--only", default="", help="run the recipes whose path matches this regular expression")
    arguments = parser.parse_args()
    host = arguments.host
    checkout = arguments.checkout.resolve()
    trees = [TOOLS, *([checkout] if host == "slime" else []), *filter(None, [arguments.megatron])]
    sys.path[2:2] = [str(tree.resolve()) for tree in trees]
    os.environ.update(PYTHONPATH=os.pathsep.join(sys.path), SLIME_CHECKOUT=str(checkout))
    os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    os.environ.pop("MEGATRON_KL", None)
    multiprocessing.set_forkserver_preload(["tests.support.preload", f"recipes.{host}_job"])
    configs = importlib.import_module(f"recipes.{host}_config")
    recipes = [path for folder in configs.FOLDERS for path in sorted((checkout / folder).rglob("*.sh"))]
    recipes = [path for path in recipes if configs.is_recipe(path) and re.search(arguments.only, str(path))]
    if not recipes:
        parser.error(f"{checkout} has no such recipe of {host}")

    known = {}
    counts = collections.Counter()
    print("| Recipe | With the fused head alone | With a KL target |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        tiny = TinyModels(Path(folder))
        for script in recipes:
            try:
                job = configs.job_of(script, scripts.launched_by(script, checkout), tiny)
            except outcome.NotRunnableError as error:
                row = (f"not runnable: {error}", "")
            else:
                key = configs.key_of(job)
                row = known[key] = known.get(key) or outcomes(host, job)
            print(f"| {script.relative_to(checkout)} | {' | '.join(row)} |", flush=True)
            counts[tuple(cell.split(":")[0] for cell in row)] += 1
    print(f"\n{len(recipes)} recipes, in {len(known)} configurations that ran:")
    for kinds, count in counts.most_common():
        print(f"{count:4} {', '.join(filter(None, kinds))}")
    sys.exit(any(kind in ("CRASHED", "DIFFERS") for kinds in counts for kind in kinds))


if __name__ == "__main__":
    main()
