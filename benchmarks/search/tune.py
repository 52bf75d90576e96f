"""Choose the sampler's constants with each table left out in turn.

python -m benchmarks.search.tune TABLE... --seeds 20

Each constant is tried at a lower and a higher value, with the others as they are. A figure is the regret over that at
the present value, as a geometric mean over the variants and the numbers of trials. The last lines give the value that
the other tables choose, and what it does on the table that was left out.
"""

import argparse
from collections.abc import Sequence
from itertools import product
from unittest.mock import patch

import numpy as np
import pandas as pd

from ablate.samplers.cost_aware import gaussian_process, rung, surrogate
from benchmarks.replay import replay
from benchmarks.search.tables import VARIANTS, TabularBenchmark, load_or_exit, variant

CONSTANTS = {"PRIOR_STD": gaussian_process, "TREND": rung, "DISTRUST": rung, "KNEE": rung, "COST_RANGE": surrogate}
FACTORS = (0.5, 2)
FIRST_SEED = 1000  # published figures use lower ones


def log_regret(tables: Sequence[TabularBenchmark], trials: Sequence[int], seeds: Sequence[int]) -> float:
    means = []
    for table in tables:
        searches = [list(replay(table, seed, trials=max(trials))) for seed in seeds]
        means += [np.mean([table.regret(rows[:count]) for rows in searches]) for count in trials]
    return float(np.log(np.maximum(means, 1e-3)).mean())


def left_out(ratios: pd.DataFrame) -> pd.DataFrame:
    """`ratios` is [values, tables]. For each table: the value that is best on the others, and its own ratio there."""
    chosen = {table: np.log(ratios.drop(columns=table)).mean(axis=1).idxmin() for table in ratios}
    return pd.DataFrame({table: {"chosen": at, "ratio": ratios.at[at, table]} for table, at in chosen.items()})


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", nargs="+")
    parser.add_argument("--constants", nargs="+", choices=CONSTANTS, default=list(CONSTANTS))
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--trials", nargs="+", type=int, default=[25, 50])
    parser.add_argument("--seeds", type=int, default=20, help="how many")
    options = parser.parse_args(arguments)
    if len(set(options.tables)) < 2:
        parser.error("leaving a table out takes at least two")
    loaded = map(load_or_exit, options.tables)
    tables = {table.name: [variant(table, kind) for kind in options.variants] for table in loaded}
    seeds = range(FIRST_SEED, FIRST_SEED + options.seeds)
    present = {name: log_regret(variants, options.trials, seeds) for name, variants in tables.items()}
    for constant in options.constants:
        value = getattr(CONSTANTS[constant], constant)
        ratios = pd.DataFrame(1.0, index=sorted(value * factor for factor in (1, *FACTORS)), columns=list(tables))
        for factor, name in product(FACTORS, tables):
            with patch.object(CONSTANTS[constant], constant, value * factor):
                ratios.at[value * factor, name] = np.exp(
                    log_regret(tables[name], options.trials, seeds) - present[name]
                )
        print(f"{constant}\n{pd.concat([ratios, left_out(ratios)]).round(2).to_string()}\n", flush=True)


if __name__ == "__main__":
    main()
