"""The regret of our search and its peers, on tables of trained models: the mean over seeds ± its standard error.

python -m benchmarks.search TABLE... --budgets 10 25     # at equal training
python -m benchmarks.search TABLE... --trials 25 50      # at equal trials
python -m benchmarks.search TABLE... --trials 50 --latency ms_gpu --methods ours by_flops
"""

import argparse
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from functools import cache
from itertools import product, tee
from typing import Any

import numpy as np

from ablate.study.sections import MAX_TRIALS
from benchmarks.replay import Trained, finished, replay, tasks
from benchmarks.search import peers
from benchmarks.search.tables import TabularBenchmark, load_or_exit


@cache
def _botorch_rows(table: TabularBenchmark, seed: int) -> Iterator[int]:
    """It knows nothing of the limit, so copies of one slow search serve for all."""
    return tee(peers.qlognehvi(table, seed), 1)[0]


def _botorch(table: TabularBenchmark, seed: int, trials: int | None, budget: float | None, **_: Any) -> Trained:
    return peers.whole_trials(table, copy(_botorch_rows(table, seed)), trials, budget)


def _ours(**settings: Any) -> Callable[..., Trained]:
    return lambda table, seed, **limits: replay(table, seed, **limits | settings)


def _by_trials(table: TabularBenchmark, seed: int, budget: float, **_: Any) -> Trained:
    """The search as it goes without a budget, cut off when that much is spent."""
    rows = (row for row, _ in tasks(table, seed, trials=min(len(table.models), MAX_TRIALS)))
    return peers.whole_trials(table, rows, None, budget)


METHODS: dict[str, Callable[..., Trained]] = {
    "ours": _ours(),
    "whole": _ours(early_stopping=False),
    "by_trials": _by_trials,
    "by_trials_twice": lambda table, seed, budget, **_: _by_trials(table, seed, 2 * budget),
    "by_flops": _ours(latency=None),
    "qlognehvi": _botorch,
    "mo_asha": lambda table, seed, budget, **_: peers.mo_asha(table, seed, budget),
    "one_epoch": lambda table, seed, budget, **_: peers.one_epoch_then_the_best(table, seed, budget),
    "tpe": _ours(sampler="tpe"),
    "random": _ours(sampler="random"),
}
NEED_A_BUDGET = ("whole", "by_trials", "by_trials_twice", "mo_asha", "one_epoch")


def regrets(table: TabularBenchmark, method: str, seeds: Sequence[int], **limits: Any) -> np.ndarray:
    """Only models that were trained to the end count."""
    limits = {"trials": None, "budget": None, "latency": None} | limits
    searches = (METHODS[method](table, seed, **limits) for seed in seeds)
    return np.array([table.regret(finished(table, trained), limits["latency"] or "flops") for trained in searches])


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", nargs="+")
    limit = parser.add_mutually_exclusive_group(required=True)
    limit.add_argument("--budgets", nargs="+", type=float)
    limit.add_argument("--trials", nargs="+", type=int)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=[m for m in METHODS if m != "by_flops"])
    parser.add_argument("--latency", metavar="COLUMN", help="search and judge by this cost")
    parser.add_argument("--seeds", type=int, default=10, help="how many")
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args(arguments)
    kind, limits = ("budget", options.budgets) if options.budgets else ("trials", options.trials)
    methods = [method for method in options.methods if options.budgets or method not in NEED_A_BUDGET]
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    tables = [load_or_exit(source, options.latency) for source in options.tables]
    print(f"| Table, {kind} | {' | '.join(methods)} |\n|---|" + "--:|" * len(methods))
    for table, most in product(tables, limits):
        found = (regrets(table, method, seeds, latency=options.latency, **{kind: most}) for method in methods)
        cells = (f"{each.mean():.2f} ± {each.std(ddof=1) / np.sqrt(len(each)):.2f}" for each in found)
        print(f"| {table.name}, {most:g} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
