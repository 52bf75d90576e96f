"""Replay searches on recorded learning curves, with and without early stopping.

python -m benchmarks.stopping benchmarks/swin_table.csv
"""

import argparse
from dataclasses import dataclass

import numpy as np
import optuna

from ablate.schedulers.stopping import LEAST_CHANCE, Curve, chance_of_front
from benchmarks.samplers import SAMPLERS, replay
from benchmarks.tables import TabularBenchmark, load_table


@dataclass(frozen=True)
class Step:
    row: int
    complete: bool
    flops: float  # a model's FLOPs times the epochs that it was trained for


def search(table: TabularBenchmark, sampler: str, trials: int, seed: int, early_stopping: bool) -> list[Step]:
    block = table.factors.index("model.block")
    steps: list[Step] = []
    finished: list[Curve] = []

    def stops(row: int, points: np.ndarray) -> bool:
        curves = [
            Curve(table.models[row][block], table.flops[row], points[:n] / 100) for n in range(1, len(points) + 1)
        ]
        hopeless = (c for c in curves[:-1] if early_stopping and chance_of_front(c, finished)[0] < LEAST_CHANCE)
        last = next(hopeless, curves[-1])
        if complete := last is curves[-1]:
            finished.append(last)
        steps.append(Step(row, complete, last.cost * len(last.scores)))
        return not complete

    replay(table, SAMPLERS[sampler](table, seed), trials, seed, stops)
    return steps


def outcome(table: TabularBenchmark, steps: list[Step]) -> tuple[float, float]:
    """The regret over complete trials alone, and the training FLOPs."""
    return table.regret(step.row for step in steps if step.complete), sum(step.flops for step in steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table")
    parser.add_argument("--samplers", nargs="+", default=["cost_aware", "random"], choices=SAMPLERS)
    parser.add_argument("--trials", nargs="+", type=int, default=[25, 50, 100])
    parser.add_argument("--seeds", type=int, default=20)
    arguments = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    table = load_table(arguments.table)
    print("| sampler | trials | training FLOPs saved | regret without | regret with | mean change (s.e.) |")
    print("|---|" + "---:|" * 5)
    for sampler in arguments.samplers:
        runs = [
            [search(table, sampler, max(arguments.trials), seed, stopping) for seed in range(arguments.seeds)]
            for stopping in (False, True)
        ]
        for trials in arguments.trials:
            plain, stopped = (np.array([outcome(table, steps[:trials]) for steps in seeds]).T for seeds in runs)
            change = stopped[0] - plain[0]
            cells = [f"{np.median(1 - stopped[1] / plain[1]):.0%}", f"{np.median(plain[0]):.3f}"]
            cells += [
                f"{np.median(stopped[0]):.3f}",
                f"{change.mean():+.3f} ({change.std(ddof=1) / len(change) ** 0.5:.3f})",
            ]
            print(f"| {sampler} | {trials} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
