"""The cost that a search's front is over, and its limits on cost."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import numpy as np
from sklearn.linear_model import BayesianRidge

from ablate.analysis.costs import HasCosts
from ablate.plan.candidate import Candidate
from ablate.samplers.cost_aware.encoding import Encoding, Vector, vectors
from ablate.study.sections import SearchSpec

MARGIN = 0.95  # of `max_latency`: the next measurement will differ a little
DOUBT = 2  # standard deviations by which a predicted latency must miss the limit for the model not to be timed
FLOPS, PARAMS, EPOCHS = COUNTS = 0, 1, 2  # the columns of a search's log counts


class LatencyMeter(Protocol):
    def milliseconds(self, key: str) -> float | None: ...

    def time(self, candidates: Sequence[Candidate]) -> None:
        """Call it only while nothing trains."""


class CostAxis:
    """A latency is measured, or else predicted from those that are."""

    def __init__(
        self, search: SearchSpec, encoding: Encoding, at: Callable[[Vector], Candidate], meter: LatencyMeter | None
    ) -> None:
        self._search, self._encoding, self._at, self._meter = search, encoding, at, meter
        self._timed: dict[Vector, float] = {}  # log milliseconds
        self._log_flops: list[float] = []  # of the same models
        self._regression = BayesianRidge()

    def cost(self, model: HasCosts) -> float:
        return self.latency(model) if self._search.cost == "latency" else max(getattr(model, self._search.cost), 1)

    def latency(self, model: HasCosts) -> float:
        return (self._meter and self._meter.milliseconds(model.key)) or math.nan

    def needs_timing(self, point: Vector) -> bool:
        return self._meter is not None and point not in self._timed

    def fits(self, model: HasCosts, margin: float = MARGIN) -> bool:
        return not self._search.max_latency or self.latency(model) <= margin * self._search.max_latency

    def time(self, points: Iterable[Vector]) -> None:
        """Measure the latency of those that have none yet, and fit the regression again."""
        if not self._meter or not (new := {point: self._at(point) for point in filter(self.needs_timing, points)}):
            return
        self._meter.time([model for model in new.values() if math.isnan(self.latency(model))])
        self._timed |= {point: math.log(self.latency(model)) for point, model in new.items()}
        self._log_flops += [math.log(max(model.flops, 1)) for model in new.values()]
        self._centre = np.mean(self._log_flops)
        features = self._features(np.array(list(self._timed)), np.array(self._log_flops))
        self._regression.fit(features, list(self._timed.values()))

    def _features(self, points: np.ndarray, log_flops: np.ndarray) -> np.ndarray:
        size = log_flops - self._centre
        return np.column_stack([self._encoding.features(points), size, size**2 / 4])

    def counts_fit(self, flops: Any, params: Any) -> Any:
        """Of one model, or of arrays."""
        search = self._search
        fits = (flops >= (search.min_flops or 0)) & (flops <= (search.max_flops or math.inf))
        return fits & (params <= (search.max_params or math.inf))

    def log_costs(self, points: np.ndarray, log_counts: np.ndarray) -> np.ndarray:
        """NaN for a model beyond a limit."""
        search, (flops, params, _) = self._search, np.exp(log_counts).round().T
        fits = self.counts_fit(flops, params)
        log_costs = log_counts[:, PARAMS if search.cost == "params" else FLOPS]
        if self._meter and len(points):
            mean, std = self._regression.predict(self._features(points, log_counts[:, FLOPS]), return_std=True)
            measured = np.array([self._timed.get(point, np.nan) for point in vectors(points)])
            limit = math.log(MARGIN * (search.max_latency or math.inf))
            fits &= np.where(np.isnan(measured), mean - DOUBT * std, measured) <= limit
            if search.cost == "latency":
                log_costs = np.where(np.isnan(measured), np.minimum(mean, limit), measured)
        return np.where(fits, log_costs, np.nan)
