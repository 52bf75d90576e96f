"""What a study's trials say about the points of the space."""

import enum
import math
from collections.abc import Hashable
from typing import NamedTuple

from optuna import Study
from optuna.trial import FrozenTrial, TrialState

from ablate.samplers.cost_aware.encoding import Encoding, Vector
from ablate.samplers.cost_aware.pool import Pool


class Outcome(enum.Enum):
    SCORED = enum.auto()
    PENDING = enum.auto()
    PAUSED = enum.auto()
    STOPPED = enum.auto()  # early, for being no better than the front at its cost
    FAILED = enum.auto()  # or diverged, or pruned for another reason


class Tried(NamedTuple):
    point: Vector
    outcome: Outcome
    accuracies: tuple[float, ...]  # at each rung that it has reached; if scored, the last is the final one
    log_cost: float  # NaN if unknown
    inside: bool  # a feasible point of today's space
    identity: Hashable  # None unless inside


class History:
    """Reads trials, each finished one only once."""

    def __init__(self, encoding: Encoding, pool: Pool) -> None:
        self._encoding = encoding
        self._pool = pool
        self._proposed: dict[tuple[str, int], Vector] = {}
        self._finished: dict[Hashable, Tried] = {}

    def record_proposal(self, study: Study, trial: FrozenTrial, point: Vector) -> None:
        """A study learns a trial's parameters one `suggest` at a time, and another trial may start in between."""
        self._proposed[study.study_name, trial.number] = point

    def read(self, study: Study, current: FrozenTrial) -> list[Tried]:
        history = []
        for trial in study.get_trials(deepcopy=False):
            if trial.number == current.number:
                continue
            key = (study.study_name, trial.number, trial.datetime_complete)
            tried = self._finished.get(key) or self._read_trial(study, trial)
            if trial.state.is_finished():
                self._finished[key] = tried
            history.append(tried)
        return history

    def _read_trial(self, study: Study, trial: FrozenTrial) -> Tried:
        proposed = self._proposed.get((study.study_name, trial.number))
        params = self._encoding.params(proposed) if proposed else {}
        point = self._encoding.point(params | trial.system_attrs.get("fixed_params", {}) | trial.params)
        # The user's functions may know nothing of a point from an earlier version of the space.
        log_cost = self._pool.log_cost(point) if self._encoding.contains(point) else math.nan
        inside = not math.isnan(log_cost)
        outcome = _outcome(trial)
        accuracy, cost = trial.values if outcome is Outcome.SCORED else (math.nan, math.nan)
        if not inside and 0 < cost < math.inf:
            log_cost = math.log(cost)
        accuracies = (accuracy,) if outcome is Outcome.SCORED else ()
        return Tried(point, outcome, accuracies, log_cost, inside, self._pool.identity(point) if inside else None)


def _outcome(trial: FrozenTrial) -> Outcome:
    if not trial.state.is_finished():
        return Outcome.PENDING
    if trial.user_attrs.get("stopped"):
        return Outcome.STOPPED
    if trial.state == TrialState.COMPLETE and math.isfinite(trial.values[0]):
        return Outcome.SCORED
    return Outcome.FAILED
