"""Replay the default search, with the product's own scheduler, on a table of trained models.

python -m benchmarks.replay TABLE.csv --budget 10 --seed 0 --json

A budget of 1 is the full training of a model of the table's mean FLOPs. With `--parallel`, so many tasks run at once on
a simulated clock, where an epoch's time is in proportion to FLOPs.
"""

import argparse
import heapq
import json
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from ablate.plan.placement import Placement
from ablate.plan.survey import SURVEYED
from ablate.schedulers.search import SearchScheduler
from ablate.store.records import Epoch, TrialRecord
from ablate.study.sections import SearchSpec
from benchmarks.search.tables import TabularBenchmark, load_or_exit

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
    """A table as a scheduler's `Models` and its `LatencyMeter`.

    As in a real search, the scheduler starts with a sample of the models, and must ask for any other's cost or latency.
    """

    def __init__(self, table: TabularBenchmark, search: SearchSpec, latency: str | None) -> None:
        self.table, self.distributions, self.placed, self.timed = table, table.distributions, {}, {}
        self.latencies, self._train = table.costs.get(latency or ""), SimpleNamespace(epochs=table.curves.shape[2])
        self._scale = 1e6 / min(table.flops.min(), 1e6)  # a record's FLOPs are whole numbers
        self._order = np.random.default_rng(search.seed).permutation(len(table.models)).tolist()
        enough = max(search.trials or 0, SURVEYED)
        self.known = [Placement(self._point(row), self._model(row)) for row in self._order[: enough + 1]]
        self.all_known = len(table.models) <= enough

    def _point(self, row: int) -> dict[str, Any]:
        return dict(zip(self.table.factors, self.table.models[row], strict=True))

    def _model(self, row: int) -> TableModel:
        params = self.table.costs.get("params", self.table.flops)[row]
        return TableModel(str(row), round(self.table.flops[row] * self._scale), round(params), self._train)

    def at(self, point: dict[str, Any]) -> TableModel | None:
        return None if (row := self.table.row(point)) is None else self._model(row)

    def spare(self, rng: random.Random) -> Iterator[dict[str, Any]]:
        return map(self._point, rng.sample(self._order, len(self._order)))

    def milliseconds(self, key: str) -> float | None:
        return self.timed.get(key)

    def time(self, candidates: Sequence[TableModel]) -> None:
        self.timed |= {model.key: float(self.latencies[int(model.key)]) for model in candidates}


def recorded_runs(table: TabularBenchmark, seed: int) -> np.ndarray:
    """Which of each model's runs a search with this seed sees."""
    return np.random.default_rng(seed).integers(table.curves.shape[1], size=len(table.models))


def tasks(
    table: TabularBenchmark, seed: int, latency: str | None = None, parallel: int = 1, **settings: Any
) -> Iterator[tuple[int, int]]:
    """Each row that is trained, and until which epoch, as the scheduler hands them out.

    `settings` are those of a study's `search`. `latency` names the column to take as the cost.
    """
    search = SearchSpec(seed=seed, **({"cost": "latency"} if latency else {}) | settings)
    models, runs, epochs = TableModels(table, search, latency), recorded_runs(table, seed), table.curves.shape[2]
    scheduler = SearchScheduler([], search, models, "accuracy", models if latency else None)
    epoch_seconds = table.flops / table.flops.mean() / epochs
    if search.budget and search.budget < epoch_seconds.min() * epochs:
        return  # no model fits, and the scheduler would finish one beyond the budget
    running: list[tuple[float, int, TrialRecord, int]] = []  # a heap, by when each task's present epoch ends

    def start_epoch(now: float, record: TrialRecord, until: int) -> None:
        heapq.heappush(running, (now + epoch_seconds[int(record.key)], record.trial, record, until))

    now = 0.0
    while True:
        while len(running) < parallel and (task := scheduler.next_task()):
            start_epoch(now, task.record.model_copy(update={"status": "running"}), task.until)
            yield int(task.record.key), task.until
        if not running:
            return
        now, _, record, until = heapq.heappop(running)
        row, done = int(record.key), len(record.curve) + 1
        scores = {"accuracy": table.curves[row, runs[row], done - 1] / 100}
        epoch = Epoch(epoch=done, loss=0, seconds=epoch_seconds[row], scores=scores)
        record = record.model_copy(update={"curve": [*record.curve, epoch]})
        if done < until:
            scheduler.hear_epoch(record)
            start_epoch(now, record, until)
        elif done == epochs:
            scheduler.observe(record.model_copy(update={"status": "complete", "scores": scores}))
        else:
            scheduler.observe(record.model_copy(update={"status": "paused"}))
            for hopeless, _ in scheduler.given_up():
                scheduler.observe(hopeless.model_copy(update={"status": "stopped"}))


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
    parser.add_argument("--parallel", type=int, default=1, help="trials at a time")
    parser.add_argument("--latency", metavar="COLUMN", help="search by this cost, and not by FLOPs")
    parser.add_argument("--whole", action="store_true", help="pause no trial")
    parser.add_argument("--json", action="store_true", help="print [[row, epochs trained], ...]; rows count from 0")
    options = parser.parse_args(arguments)
    if any(limit is not None and not limit > 0 for limit in (options.budget, options.trials, options.parallel)):
        parser.error("--budget, --trials and --parallel must be positive")
    table = load_or_exit(options.table, options.latency)
    settings = {
        "budget": options.budget,
        "trials": options.trials,
        "parallel": options.parallel,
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
