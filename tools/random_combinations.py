"""Hold random combinations of placement, estimator, reference, layout and resume against the float64 trainer.

    python tools/random_combinations.py --first 100 --count 200 --ranks 8

It needs the `test` extra. A seed and a number of ranks name a combination, so `--first SEED --count 1` repeats one.
"""

import argparse
import sys
import tempfile
import traceback
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import tests.conftest  # noqa: F401  (one thread, and the loopback interface)
from tests.support import combinations
from tests.support.models import TinyModels


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--first", type=int, default=100, help="the first seed")
    parser.add_argument("--count", type=int, default=100, help="how many seeds")
    parser.add_argument("--ranks", type=int, default=4, help="the most ranks in a layout, at least 2")
    options = parser.parse_args()
    if options.count < 1 or options.ranks < 2:
        parser.error("--count must be at least 1, and --ranks at least 2")
    failed = []
    with tempfile.TemporaryDirectory() as models:
        tiny = TinyModels(Path(models))
        for seed in range(options.first, options.first + options.count):
            case = combinations.draw(seed, most_ranks=options.ranks)
            try:
                with tempfile.TemporaryDirectory() as folder:
                    combinations.check(case, tiny, Path(folder))
            except Exception:
                failed.append(seed)
                print(f"seed {seed} FAILED: {case}\n{traceback.format_exc()}", flush=True)
            else:
                print(f"seed {seed} agrees", flush=True)
    print(f"{options.count - len(failed)} of {options.count} agree with float64. Failed seeds: {failed or 'none'}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
