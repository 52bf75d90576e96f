"""Replay the default search, with the product's own scheduler, on a table of trained models.

python -m benchmarks.replay TABLE.csv --budget 10 --seed 0 --json

A budget of 1 is the full training of a model of the table's mean FLOPs.
"""

import argparse
import json
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from ablate.plan.placement import Placement
from ablate.schedulers.search import SearchScheduler
from ablate.store.records import Epoch, TrialRecord
from ablate.study.sections import SearchSpec
from benchmarks.tables import TabularBenchmark, load_or_exit

Trained = dict[int, int]  # the epochs of each model, in the order of starting


@dataclass(frozen=True)
class TableModel:
    """As much of a `Candidate` as a scheduler uses."""

    key: str
    flops: int
    params: int
    train: SimpleNamespace

    def record(self, trial: int, seed: int, phase: str) -> TrialRecord:
        names = dict.fromkeys(("name", "key", "function_key"), self.key)
        empty = {"factors": {}, "model": {}, "traits": {}, "stages": []}
        counts = {"flops": self.flops, "params": self.params}
        return TrialRecord(trial=trial, seed=seed, train=vars(self.train), **names, **empty, **counts)


class TableModels:
    """A table as a scheduler's `Models` and its `Stopwatch`, which tells only the latencies that it is asked for."""

    all_known = True

    def __init__(self, table: TabularBenchmark, seed: int, latency: str | None) -> None:
        self.table, self.distributions, self.placed, self.timed = table, table.distributions, {}, {}
        self.latencies, train = table.costs.get(latency or ""), SimpleNamespace(epochs=table.curves.shape[2])
        scale = 1e6 / min(table.flops.min(), 1e6)  # a record's FLOPs are whole numbers
        counts = zip(table.flops * scale, table.costs.get("params", table.flops), strict=True)
        self.models = [TableModel(str(row), round(f), round(p), train) for row, (f, p) in enumerate(counts)]
        order = np.random.default_rng(seed).permutation(len(self.models))
        self.known = [
            Placement(dict(zip(table.factors, table.models[at], strict=True)), self.models[at]) for at in order
        ]

    def at(self, point: dict[str, Any]) -> TableModel | None:
        return None if (row := self.table.row(point)) is None else self.models[row]

    def spare(self, rng: random.Random) -> Iterator[dict[str, Any]]:
        return (placed.point for placed in rng.sample(self.known, len(self.known)))

    def milliseconds(self, key: str) -> float | None:
        return self.timed.get(key)

    def time(self, candidates: Sequence[TableModel]) -> None:
        self.timed |= {model.key: float(self.latencies[int(model.key)]) for model in candidates}


def recorded_runs(table: TabularBenchmark, seed: int) -> np.ndarray:
    """Which of each model's runs a search with this seed sees."""
    return np.random.default_rng(seed).integers(table.curves.shape[1], size=len(table.models))


def tasks(table: TabularBenchmark, seed: int, latency: str | None = None, **settings: Any) -> Iterator[tuple[int, int]]:
    """Each row that is trained, and until which epoch.

    `settings` are those of a study's `search`. `latency` names the column to take as the cost.
    """
    models, runs, epochs = TableModels(table, seed, latency), recorded_runs(table, seed), table.curves.shape[2]
    search = SearchSpec(seed=seed, **({"cost": "latency"} if latency else {}) | settings)
    scheduler = SearchScheduler([], search, models, "accuracy", models if latency else None)
    if search.budget and search.budget < min(table.flops) / table.flops.mean():
        return  # no model fits, and the scheduler would finish one beyond the budget
    while task := scheduler.next_task():
        row = int(task.record.key)
        seconds, scores = table.flops[row] / table.flops.mean() / epochs, table.curves[row, runs[row]] / 100
        curve = [Epoch(epoch=n + 1, loss=0, seconds=seconds, scores={"accuracy": scores[n]}) for n in range(task.until)]
        ending = {"status": "complete", "scores": curve[-1].scores} if task.until == epochs else {"status": "paused"}
        scheduler.observe(task.record.model_copy(update=ending | {"curve": curve}))
        for record, _ in scheduler.given_up():
            scheduler.observe(record.model_copy(update={"status": "stopped"}))
        yield row, task.until


def replay(table: TabularBenchmark, seed: int, latency: str | None = None, **settings: Any) -> Trained:
    return dict(tasks(table, seed, latency, **settings))


def finished(table: TabularBenchmark, trained: Trained) -> list[int]:
    return [row for row, epochs in trained.items() if epochs == table.curves.shape[2]]


def training(table: TabularBenchmark, trained: Trained) -> float:
    """The budget that was spent."""
    flops = sum(table.flops[row] * epochs for row, epochs in trained.items())
    return flops / table.flops.mean() / table.curves.shape[2]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table")
    parser.add_argument("--budget", type=float)
    parser.add_argument("--trials", type=int)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--latency", metavar="COLUMN", help="search by this cost, and not by FLOPs")
    parser.add_argument("--whole", action="store_true", help="pause no trial")
    parser.add_argument("--json", action="store_true", help="print [[row, epochs trained], ...]; rows count from 0")
    options = parser.parse_args(arguments)
    if any(limit is not None and not limit > 0 for limit in (options.budget, options.trials)):
        parser.error("--budget and --trials must be positive")
    table = load_or_exit(options.table, options.latency)
    settings = {
        "budget": options.budget,
        "trials": options.trials,
        "early_stopping": False if options.whole else "auto",
    }
    trained = replay(table, options.seed, options.latency, **settings)
    if options.json:
        runs = recorded_runs(table, options.seed)
        in_file = [row if table.lines is None else int(table.lines[row, runs[row]]) for row in trained]
        print(json.dumps(list(zip(in_file, trained.values(), strict=True))))
        return
    done = finished(table, trained)
    print(f"{len(trained)} models started and {len(done)} finished, in {training(table, trained):.2f} mean trainings.")
    print(f"Regret: {table.regret(done, options.latency or 'flops'):.3f} points")


if __name__ == "__main__":
    main()
