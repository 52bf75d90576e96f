"""What a search's trials have shown, as arrays of a bounded size."""

import enum
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Self

import numpy as np

from ablate.samplers.cost_aware.front import Front

# Bounds on the trials that a pick learns from, which keep its time level as a study grows.
_MOST_SCORED = 160
_MOST_UNSCORED = 64  # of each state


class TrialState(enum.IntEnum):
    COMPLETE = enum.auto()
    RUNNING = enum.auto()
    PAUSED = enum.auto()
    STOPPED = enum.auto()  # early, for being no better than the front at its cost
    FAILED = enum.auto()  # or diverged, or pruned for another reason


@dataclass(frozen=True)
class Batch:
    """Some models, one to a row of each array."""

    points: np.ndarray  # [models, parameters]
    log_counts: np.ndarray  # [models, counts]: FLOPs, then whatever else the cost and the training time depend on
    log_costs: np.ndarray  # what the front is over

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, rows: np.ndarray) -> Self:
        return type(self)(*(array[rows] for array in vars(self).values()))


@dataclass(frozen=True)
class Trials(Batch):
    numbers: np.ndarray
    states: np.ndarray
    curves: np.ndarray  # [trials, milestones]: the accuracy after some shares of the training, or NaN until then

    def rows(self, *states: TrialState) -> np.ndarray:
        return np.flatnonzero((self.states[:, None] == states).any(axis=1))


class History:
    """Every trial's latest state. Nothing here loops over the trials in Python."""

    def __init__(self, parameters: int, counts: int, milestones: int) -> None:
        self._rows: dict[Hashable, int] = {}
        shapes = [(0, parameters), (0, counts), 0]
        self.trials = Trials(*map(np.zeros, shapes), np.zeros(0, int), np.zeros(0, int), np.zeros((0, milestones)))

    def note(self, number: int, model: Batch, state: TrialState, accuracies: list[float]) -> None:
        """`model` has one row, and a cost of NaN if that is unknown."""
        curve = np.full((1, self.trials.curves.shape[1]), np.nan)
        curve[0, : len(accuracies)] = accuracies
        pairs = zip(vars(self.trials).values(), [*vars(model).values(), [number], [state], curve], strict=True)
        if number in self._rows:
            for array, (value,) in pairs:
                array[self._rows[number]] = value
        else:
            self._rows[number] = len(self._rows)
            self.trials = Trials(*map(np.concatenate, pairs))

    def most_telling(self, rng: np.random.Generator) -> Trials:
        """Those of known cost, oldest first. Of many results, in turn the nearest the front, the newest and any."""
        trials = self.trials
        rows = {state: np.flatnonzero((trials.states == state) & ~np.isnan(trials.log_costs)) for state in TrialState}
        scored, paused = rows.pop(TrialState.COMPLETE), rows.pop(TrialState.PAUSED)
        if len(scored) > _MOST_SCORED:
            log_costs, accuracies = trials.log_costs[scored], trials.curves[scored, -1]
            gaps = Front(log_costs, accuracies, -np.inf).at(log_costs) - accuracies
            turns = np.column_stack([scored[np.argsort(gaps, kind="stable")], scored[::-1], rng.permutation(scored)])
            scored = np.array(list(dict.fromkeys(turns[:_MOST_SCORED].ravel().tolist()))[:_MOST_SCORED])
        return trials[np.sort(np.concatenate([scored, paused, *(each[-_MOST_UNSCORED:] for each in rows.values())]))]
