"""What a search's trials have shown, as arrays of a bounded size."""

import enum
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Self

import numpy as np

from ablate.samplers.cost_aware.front import Front

# Bounds on the trials that a pick learns from, which keep its time level as a study grows.
_MOST_COMPLETE = 160
_MOST_OTHERS = 64  # of each state, except that all paused trials are rated


class TrialState(enum.IntEnum):
    """`STOPPED` is early, for being no better than the front. `FAILED` is also diverged, or otherwise pruned."""

    COMPLETE, RUNNING, PAUSED, STOPPED, FAILED = range(5)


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
        models = np.zeros((0, parameters)), np.zeros((0, counts)), np.zeros(0)
        self.trials = Trials(*models, np.zeros(0, int), np.zeros(0, int), np.zeros((0, milestones)))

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
        done, paused = rows.pop(TrialState.COMPLETE), rows.pop(TrialState.PAUSED)
        if len(done) > _MOST_COMPLETE:
            log_costs, accuracies = trials.log_costs[done], trials.curves[done, -1]
            gaps = Front(log_costs, accuracies, -np.inf).at(log_costs) - accuracies
            turns = np.column_stack([done[np.argsort(gaps, kind="stable")], done[::-1], rng.permutation(done)])
            done = np.array(list(dict.fromkeys(turns[:_MOST_COMPLETE].ravel().tolist()))[:_MOST_COMPLETE])
        return trials[np.sort(np.concatenate([done, paused, *(each[-_MOST_OTHERS:] for each in rows.values())]))]
