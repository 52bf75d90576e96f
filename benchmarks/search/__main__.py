"""The regret of our search and its peers, on tables of trained models: the mean over seeds ± its standard error.

python -m benchmarks.search TABLE... --budgets 10 25     # at equal training
python -m benchmarks.search TABLE... --trials 25 50      # at equal trials
python -m benchmarks.search TABLE... --trials 25 50 --variants plain cubed --worst-tenth
python -m benchmarks.search TABLE... --trials 50 --parallel 16 --methods ours tpe
python -m benchmarks.search TABLE... --trials 50 --latency ms_gpu --methods ours by_flops
"""

import argparse
import math
from collections.abc import Sequence
from itertools import product

import numpy as np

from benchmarks.search.methods import METHODS, NEED_A_BUDGET, ONE_AT_A_TIME, regrets
from benchmarks.search.tables import VARIANTS, load_or_exit, variant


def summary(found: np.ndarray, worst_tenth: bool) -> str:
    text = f"{found.mean():.2f} ± {found.std(ddof=1) / np.sqrt(len(found)):.2f}"
    return f"{text} ({np.sort(found)[-math.ceil(len(found) / 10) :].mean():.2f})" if worst_tenth else text


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", nargs="+")
    limit = parser.add_mutually_exclusive_group(required=True)
    limit.add_argument("--budgets", nargs="+", type=float)
    limit.add_argument("--trials", nargs="+", type=int)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=[m for m in METHODS if m != "by_flops"])
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=["plain"], help="of each table's accuracies")
    parser.add_argument("--parallel", type=int, default=1, help="trials at a time; leaves out methods that have one")
    parser.add_argument("--latency", metavar="COLUMN", help="search and judge by this cost")
    parser.add_argument("--seeds", type=int, default=10, help="how many")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--worst-tenth", action="store_true", help="add the mean of the worst tenth of the seeds")
    options = parser.parse_args(arguments)
    if options.parallel < 1:
        parser.error("--parallel must be positive")
    kind, limits = ("budget", options.budgets) if options.budgets else ("trials", options.trials)
    methods = [method for method in options.methods if options.budgets or method not in NEED_A_BUDGET]
    methods = [method for method in methods if options.parallel == 1 or method not in ONE_AT_A_TIME]
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    tables = [load_or_exit(source, options.latency) for source in options.tables]
    print(f"| Table, {kind} | {' | '.join(methods)} |\n|---|" + "--:|" * len(methods))
    for table, most in product([variant(*pair) for pair in product(tables, options.variants)], limits):
        settings = {kind: most, "latency": options.latency, "parallel": options.parallel}
        cells = (summary(regrets(table, method, seeds, **settings), options.worst_tenth) for method in methods)
        print(f"| {table.name}, {most:g} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
