"""The cost that a search's front is over, and its limit on latency."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

import numpy as np
from sklearn.linear_model import BayesianRidge

from ablate.analysis.costs import HasCosts
from ablate.plan.candidate import Candidate
from ablate.samplers.cost_aware.chooser import Axis
from ablate.samplers.cost_aware.encoding import Encoding, Vector
from ablate.study.sections import SearchSpec

MARGIN = 0.95  # of `max_latency`: the next measurement will differ a little
DOUBT = 2  # standard deviations by which a predicted latency must miss the limit for the model not to be timed


class Stopwatch(Protocol):
    def milliseconds(self, key: str) -> float | None: ...

    def time(self, candidates: Sequence[Candidate]) -> None:
        """Call it only while nothing trains."""


class Prices(Axis):
    """The costs of points, given their log FLOPs. A latency is measured, or else predicted from those that are."""

    def __init__(
        self, search: SearchSpec, encoding: Encoding, at: Callable[[Vector], Candidate], stopwatch: Stopwatch | None
    ) -> None:
        self._search, self._encoding, self._at, self._stopwatch = search, encoding, at, stopwatch
        self._timed: dict[Vector, float] = {}  # log milliseconds
        self._regression = BayesianRidge()

    def of(self, model: HasCosts) -> float:
        if self._search.cost != "latency":
            return getattr(model, self._search.cost)
        return self.latency(model)

    def latency(self, model: HasCosts) -> float:
        return (self._stopwatch and self._stopwatch.milliseconds(model.key)) or math.nan

    @property
    def timed(self) -> list[Vector]:
        return list(self._timed)

    def needs_timing(self, point: Vector) -> bool:
        return self._stopwatch is not None and point not in self._timed

    def fits(self, model: HasCosts, margin: float = MARGIN) -> bool:
        return not self._search.max_latency or self.latency(model) <= margin * self._search.max_latency

    def time(self, points: Iterable[Vector]) -> None:
        """Measure the latency of those that have none yet, and fit the regression again."""
        if not self._stopwatch or not (new := {point: self._at(point) for point in filter(self.needs_timing, points)}):
            return
        self._stopwatch.time([model for model in new.values() if math.isnan(self.latency(model))])
        self._timed |= {point: math.log(self.latency(model)) for point, model in new.items()}
        log_flops = np.log([max(self._at(point).flops, 1) for point in self._timed])
        self._centre = log_flops.mean()
        self._regression.fit(self._features(np.array(list(self._timed)), log_flops), list(self._timed.values()))

    def _features(self, points: np.ndarray, log_flops: np.ndarray) -> np.ndarray:
        size = log_flops - self._centre
        return np.column_stack([*self._encoding.features(points), size, size**2 / 4])

    def _log_latencies(self, points: np.ndarray, log_flops: np.ndarray, doubt: float) -> np.ndarray:
        if not len(points):
            return log_flops
        mean, std = self._regression.predict(self._features(points, log_flops), return_std=True)
        measured = np.array([self._timed.get(point, np.nan) for point in map(tuple, points.tolist())])
        return np.where(np.isnan(measured), mean - doubt * std, measured)

    def place(self, points: np.ndarray, log_costs: np.ndarray) -> np.ndarray:
        if self._search.cost == "params":
            return np.log([max(self._at(point).params, 1) for point in map(tuple, points.tolist())])
        if self._search.cost == "flops":
            return log_costs
        limit = math.log(self._search.max_latency or math.inf)
        return np.minimum(self._log_latencies(points, log_costs, doubt=0), limit)

    def admits(self, points: np.ndarray, log_costs: np.ndarray) -> np.ndarray:
        if not self._search.max_latency:
            return super().admits(points, log_costs)
        return self._log_latencies(points, log_costs, DOUBT) <= math.log(MARGIN * self._search.max_latency)
