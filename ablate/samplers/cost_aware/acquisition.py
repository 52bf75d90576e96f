"""What to train next: a new model, or more of a paused one. See docs/sampler.md."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from ablate.samplers.cost_aware.candidates import CandidatePool
from ablate.samplers.cost_aware.encoding import Encoding, Vector, vectors
from ablate.samplers.cost_aware.front import CostSpan
from ablate.samplers.cost_aware.history import Batch, Trials, TrialState
from ablate.samplers.cost_aware.surrogate import Forecast, Surrogate

SCOUTING = 0.2  # the most of the time that goes to short trainings before any is finished
SCOUTED = 32  # and the most such trainings
FINALISTS = 4  # feasible models that a pick counts
_LEAST_COMPLETE = 3  # trials, before the surrogate takes over
_LONGEST_DESIGN = 8  # trials that go to showing every choice once
_CLIMB_ROUNDS, _DESCENT_ROUNDS = 2, 8  # of local search: for any pick, and for the cheapest model
_RATED = 48  # only so many of a batch, the best by plain gain per second, get the slower `gain_rate`


@dataclass(frozen=True)
class Budget:
    """The training time that a search may still spend, and what each model would take of it."""

    left: float
    total: float
    seconds: Callable[[Batch], np.ndarray]  # [models, rungs]: to reach each rung

    def rates(self, values: np.ndarray, seconds: np.ndarray) -> np.ndarray:
        return np.where(seconds <= self.left, values / seconds, np.nan)

    def still_needed(self, models: Batch, reached: np.ndarray) -> np.ndarray:
        """As `seconds`, for models that have `reached` so many rungs."""
        seconds = self.seconds(models)
        spent = np.where(reached > 0, seconds[np.arange(len(seconds)), reached - 1], 0)
        return np.maximum(seconds - spent[:, None], 1e-12)


class Acquisition:
    """Call `update` before each pick. A model's value is the expected gain of the front, per second under a budget.

    The initial design comes first: with too little to fit yet, it spreads its models over the levels of each parameter
    and over cost. With a budget and several rungs it begins by scouting: a second acquisition searches as if training
    ended at the first rung. Then a few of its leaders are finished, which shows how far the first rung can be trusted.
    """

    def __init__(self, encoding: Encoding, pool: CandidatePool, rungs: int = 1) -> None:
        self._encoding, self._pool, self._rungs = encoding, pool, rungs
        self._surrogate = Surrogate(encoding, rungs)
        self._scout = Acquisition(encoding, pool) if rungs > 1 else None

    def update(self, trials: Trials, budget: Budget | None = None) -> None:
        self._trials, self._budget = trials, budget
        self._reached = np.isfinite(trials.curves[:, -self._rungs :]).sum(axis=1)
        has_covered = len(trials) >= min(self._encoding.most_choices, _LONGEST_DESIGN)
        self._in_design = len(trials.rows(TrialState.COMPLETE)) < _LEAST_COMPLETE or not has_covered
        self._is_scouting, self._front = False, np.arange(len(trials))
        if self._scout and budget and self._in_design:
            states = np.where(self._reached > 0, TrialState.COMPLETE, trials.states)
            self._scout.update(replace(trials, states=states, curves=trials.curves[:, :1]), budget)
            spent = budget.seconds(trials)[:, 0].sum()
            has_room = spent < SCOUTING * budget.total and len(trials) < SCOUTED
            self._is_scouting = has_room or len(trials) < _LEAST_COMPLETE
            self._front = self._scout._front
        typical = self._pool.typical()
        if len(trials):
            self._span = CostSpan.of(typical.log_costs, trials.log_costs)
        if not self._in_design:
            scale = CostSpan.of(typical.log_counts[:, 0], trials.log_counts[:, 0])
            self._front = self._surrogate.fit(trials, scale, self._span)

    @property
    def wants_whole_trials(self) -> bool:
        """Part of a curve says nothing of its end until some trials have ended."""
        return self._in_design and not self._is_scouting

    def new_models(self, fixed: Vector, rng: np.random.Generator, finalists: int = FINALISTS) -> dict[Vector, float]:
        """The values of untried models that have the `fixed` parameters, the best first."""
        if self._scout and self._is_scouting:
            return self._scout.new_models(fixed, rng, finalists)
        starts = np.array(list(filter(self._encoding.contains, vectors(self._trials.points[self._front]))))
        # Local search would take the design to the corners of the space, where all factors are confounded with cost.
        rounds = _DESCENT_ROUNDS if not len(self._trials) else 0 if self._in_design else _CLIMB_ROUNDS
        return self._pool.best(self._value_of_new, starts, rounds, fixed, finalists, rng)

    def paused(self) -> dict[int, tuple[float, float]]:
        """By trial: its value (NaN if there is no time to finish it), and its chance of ending on the front."""
        if not len(rows := self._trials.rows(TrialState.PAUSED)):
            return {}
        if self._in_design:
            return self._first_to_finish(rows)
        forecast = self._surrogate.of_trials(rows)
        prospects = zip(self._value(forecast, self._reached[rows]), self._surrogate.chance(forecast), strict=True)
        return dict(zip(self._trials.numbers[rows].tolist(), prospects, strict=True))

    def _first_to_finish(self, rows: np.ndarray) -> dict[int, tuple[float, float]]:
        """One of the scout's leaders, the most unlike those that are finished. While it scouts, new models go first."""
        trials, budget = self._trials, self._budget
        if budget:
            rows = rows[budget.still_needed(trials[rows], self._reached[rows])[:, -1] <= budget.left]
        if not len(rows):
            return {}
        leaders = trials[np.intersect1d(rows, self._front) if np.isin(rows, self._front).any() else rows]
        if len(whole := trials[trials.rows(TrialState.COMPLETE, TrialState.RUNNING)]):
            merits = self._novelty(leaders, whole) / (budget.seconds(leaders)[:, -1] if budget else 1)
        else:
            merits = -np.abs(leaders.log_costs - np.median(leaders.log_costs))
        return {int(leaders.numbers[merits.argmax()]): (-1 if self._is_scouting else math.inf, 1.0)}

    def _value_of_new(self, models: Batch) -> np.ndarray:
        if not self._in_design:
            return self._value(self._surrogate.of_models(models), np.zeros(len(models), int))
        # The cheapest model is on every front, and gives each cost a level to improve on.
        values = self._novelty(models, self._trials) if len(self._trials) else np.exp(-models.log_costs)
        return self._budget.rates(values, self._budget.seconds(models)[:, -1]) if self._budget else values

    def _value(self, forecast: Forecast, reached: np.ndarray) -> np.ndarray:
        gain = self._surrogate.gain(forecast)
        if not self._budget:
            return gain
        seconds = self._budget.still_needed(forecast, reached)[:, -self._rungs :]  # a scout has one rung
        rates = self._budget.rates(gain, seconds[:, -1])
        if len(best := np.argsort(-rates)[: min(_RATED, np.isfinite(rates).sum())]):
            rates[best] = self._surrogate.gain_rate(forecast[best], seconds[best])
        return rates

    def _novelty(self, models: Batch, others: Batch) -> np.ndarray:
        """High where few of the others have the same level of any parameter, or a like cost. This balances a design."""
        encoding, position = self._encoding, self._span.position(models.log_costs)
        squares = np.square(encoding.features(models.points)[:, None] - encoding.features(others.points))
        membership = encoding.groups[:, None] == np.unique(encoding.groups)
        same_level = np.exp(-4 * squares @ membership).sum(axis=2) / max(membership.shape[1], 1)
        like_cost = np.exp(-np.square(4 * np.subtract.outer(position, self._span.position(others.log_costs))))
        return np.where(position < -1e-3, 0, np.exp(-(same_level + like_cost / 2).sum(axis=1)))
