"""What is most worth training next: a new model, or more of a paused one. See docs/sampler.md."""

import math
from collections.abc import Callable, Hashable, Sequence, Set
from dataclasses import dataclass
from functools import partial
from itertools import compress

import numpy as np
from scipy.spatial.distance import cdist

from ablate.samplers.cost_aware.climb import Climb, Score
from ablate.samplers.cost_aware.encoding import Encoding, Vector
from ablate.samplers.cost_aware.gain import CostSpan
from ablate.samplers.cost_aware.history import Outcome, Tried
from ablate.samplers.cost_aware.pool import Pool
from ablate.samplers.cost_aware.surrogate import Forecast, Surrogate, arrays

SCOUTING = 0.2  # the most of the time that goes to short trainings before any is finished
SCOUTED = 32  # and the most such trainings
_OPENING = 3  # scored trials before the surrogate takes over
_OPENING_COST_RANGE = 4  # against about 1 for all the parameters together
_FRONT_NEIGHBOURS = 192
_CLIMB_ROUNDS = 2
_DESCENT_ROUNDS = 8
_RATED = 48  # only so many of a batch, the best by plain gain per second, get the slower `gain_rate`


class Axis:
    """What the front is over. This one is the pool's own cost. Both methods take points and their log costs."""

    def place(self, points: np.ndarray, log_costs: np.ndarray) -> np.ndarray:
        """The log cost that each point has on the front."""
        return log_costs

    def admits(self, points: np.ndarray, log_costs: np.ndarray) -> np.ndarray:
        """Whether each point is within the limits."""
        return np.ones(len(points), bool)


@dataclass(frozen=True)
class Allowance:
    """The training time that a search may still spend, and what each model would take of it, in seconds."""

    left: float
    total: float
    efforts: Callable[[np.ndarray, np.ndarray], np.ndarray]  # of points and log costs: [models, rungs], to reach each

    def still_needed(self, points: np.ndarray, log_costs: np.ndarray, reached: np.ndarray) -> np.ndarray:
        """As `efforts`, for models that have `reached` so many rungs."""
        efforts = self.efforts(points, log_costs)
        spent = np.where(reached > 0, efforts[np.arange(len(efforts)), reached - 1], 0)
        return np.maximum(efforts - spent[:, None], 1e-12)


@dataclass(frozen=True)
class Prospect:
    worth: float  # on the scale of `new_points`; NaN if there is no time to finish it
    chance: float  # of ending on the front


class Chooser:
    """Call `learn` before each choice. Worth is the expected gain of the front (per second, with an allowance).

    A rung is an epoch at which a trial can pause, or its last. The opening lasts until a few trials have finished: with
    nothing to fit yet, it picks models that are far apart. With an allowance and several rungs the opening begins by
    scouting: a second chooser searches as if training ended at the first rung. Then a few of its leaders are finished,
    which shows what the first rung is worth.
    """

    def __init__(self, encoding: Encoding, pool: Pool, rungs: int = 1, axis: Axis | None = None) -> None:
        self._encoding, self._pool, self._axis = encoding, pool, axis or Axis()
        self._surrogate = Surrogate(encoding, rungs, self._axis.place)
        self._scout = Chooser(encoding, pool, 1, axis) if rungs > 1 else None

    def learn(self, history: Sequence[Tried], rng: np.random.Generator, allowance: Allowance | None = None) -> None:
        self._history, self._rng, self._allowance, self._drawn = history, rng, allowance, self._pool.draw(rng)
        self._known = [tried for tried in history if not math.isnan(tried.log_cost)]
        self._paused = np.flatnonzero([tried.outcome is Outcome.PAUSED for tried in self._known])
        self._is_opening = sum(tried.outcome is Outcome.SCORED for tried in self._known) < _OPENING
        self._is_scouting = False
        self._front: np.ndarray = np.zeros(0)
        if self._scout and allowance and self._is_opening:
            self._scout.learn(list(map(_as_if_ended, history)), rng, allowance)
            spent = allowance.efforts(*arrays(self._known))[:, 0].sum() if self._known else 0
            has_room = spent < SCOUTING * allowance.total and len(history) < SCOUTED
            self._is_scouting = has_room or len(history) < _OPENING
            self._front = self._scout._front
        if not self._known:
            return
        points, log_costs = self._pool.typical()
        admitted = self._axis.admits(points, log_costs)
        points, log_costs = points[admitted], log_costs[admitted]
        known_points, known_log_costs = arrays(self._known)
        self._span = CostSpan.of(self._axis.place(points, log_costs), self._axis.place(known_points, known_log_costs))
        if not self._is_opening:
            self._front = self._surrogate.fit(self._known, CostSpan.of(log_costs, known_log_costs), self._span, rng)

    @property
    def wants_whole_trials(self) -> bool:
        """Part of a curve says nothing of its end until some trials have ended."""
        return self._is_opening and not self._is_scouting

    def new_points(self, fixed: Vector, taken: Set[Hashable] = frozenset(), also: Sequence[Vector] = ()) -> Climb:
        """Points with the `fixed` values, by their worth, of models that are neither tried nor `taken`."""
        if self._scout and self._is_scouting:
            return self._scout.new_points(fixed, taken, also)
        batches = [self._drawn, np.array(also)]
        climb = Climb(self._encoding, self._pool, self._history, taken, fixed, self._rng)
        if not self._known:
            # The cheapest model is on every front, and gives each cost a level to improve on.
            cheapness = self._within_limits(lambda points, log_costs: -self._axis.place(points, log_costs))
            climb.run(cheapness, batches, _DESCENT_ROUNDS)
        elif self._is_opening:
            climb.run(self._within_limits(partial(self._novelty, self._known)), batches, rounds=0)
        else:
            near = [self._encoding.neighbours(self._front, _FRONT_NEIGHBOURS, self._rng)] if len(self._front) else []
            climb.run(self._within_limits(self._worth_of_points), [*batches, *near], _CLIMB_ROUNDS)
        return climb

    def paused(self) -> dict[Vector, Prospect]:
        if not (trials := [self._known[row] for row in self._paused]):
            return {}
        if self._is_opening:
            return self._first_to_finish(trials)
        forecast = self._surrogate.of_trials(self._paused)
        worth = self._worth(forecast, _reached(trials))
        prospects = map(Prospect, worth.tolist(), self._surrogate.chance(forecast).tolist())
        return {tried.point: prospect for tried, prospect in zip(trials, prospects, strict=True)}

    def _first_to_finish(self, paused: list[Tried]) -> dict[Vector, Prospect]:
        """One of the scout's leaders, the most unlike those that are finished. While it scouts, new models go first."""
        if allowance := self._allowance:
            fits = allowance.still_needed(*arrays(paused), _reached(paused))[:, -1] <= allowance.left
            paused = list(compress(paused, fits))
        front = set(map(tuple, self._front.tolist()))
        if not (leaders := [tried for tried in paused if tried.point in front] or paused):
            return {}
        points, log_costs = arrays(leaders)
        whole = [tried for tried in self._known if tried.outcome in (Outcome.SCORED, Outcome.PENDING)]
        merits = self._novelty(whole, points, log_costs) if whole else -np.abs(log_costs - np.median(log_costs))
        return {leaders[int(merits.argmax())].point: Prospect(-1 if self._is_scouting else math.inf, 1.0)}

    def _within_limits(self, score: Score) -> Score:
        def limited(points: np.ndarray, log_costs: np.ndarray) -> np.ndarray:
            scores, fits = np.full(len(points), np.nan), self._axis.admits(points, log_costs)
            if self._allowance:
                fits &= self._allowance.efforts(points, log_costs)[:, -1] <= self._allowance.left
            if fits.any():
                scores[fits] = score(points[fits], log_costs[fits])
            return scores

        return limited

    def _worth_of_points(self, points: np.ndarray, log_costs: np.ndarray) -> np.ndarray:
        return self._worth(self._surrogate.of_points(points, log_costs), np.zeros(len(points), int))

    def _worth(self, forecast: Forecast, reached: np.ndarray) -> np.ndarray:
        gain = self._surrogate.gain(forecast)
        if not self._allowance:
            return gain
        efforts = self._allowance.still_needed(forecast.points, forecast.log_costs, reached)
        efforts = efforts[:, -forecast.variances.shape[1] :]  # a scout has one rung
        rates = np.where(efforts[:, -1] <= self._allowance.left, gain / efforts[:, -1], np.nan)
        if len(best := np.argsort(-rates)[: min(_RATED, np.isfinite(rates).sum())]):
            rates[best] = self._surrogate.gain_rate(forecast.take(best), efforts[best])
        return rates

    def _novelty(self, others: list[Tried], points: np.ndarray, log_costs: np.ndarray) -> np.ndarray:
        """The distance to the nearest of the others, mainly in cost."""

        def spread_out(points: np.ndarray, log_costs: np.ndarray) -> np.ndarray:
            blocks = self._encoding.features(points)
            position = self._axis.place(points, log_costs) / (self._span.highest - self._span.common)
            return np.column_stack([*(b / math.sqrt(len(blocks)) for b in blocks), _OPENING_COST_RANGE * position])

        distances = cdist(spread_out(points, log_costs), spread_out(*arrays(others))).min(axis=1)
        distances[self._axis.place(points, log_costs) < self._span.common] = 0
        return distances / self._allowance.efforts(points, log_costs)[:, -1] if self._allowance else distances


def _as_if_ended(tried: Tried) -> Tried:
    """The trial as the scout sees it: finished at its first rung."""
    return tried._replace(outcome=Outcome.SCORED, accuracies=tried.accuracies[:1]) if tried.accuracies else tried


def _reached(trials: Sequence[Tried]) -> np.ndarray:
    return np.array([len(tried.accuracies) for tried in trials])
