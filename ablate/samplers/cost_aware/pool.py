"""Feasible points worth scoring, found with few calls to the user's `cost`."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from ablate.errors import InputError
from ablate.samplers.cost_aware.encoding import Encoding, Vector

CostFunction = Callable[[dict[str, Any]], float | None]
Identity = Callable[[dict[str, Any]], Hashable]

_LISTED = 400  # a space of at most this many points is scored whole
_POOL = 2000  # random feasible points kept, which are free to score again
_FIRST_DRAWS = 256
_DRAWS = 48
_SCORED_FROM_POOL = 256
_SCAN = 20_000  # points looked at before the space counts as exhausted
_CACHED = 100_000


class Pool:
    """Draws points of a space, and remembers what each costs and which model it is."""

    def __init__(
        self, encoding: Encoding, cost: CostFunction, identity: Identity | None, listed: Sequence[Vector] = ()
    ) -> None:
        """`listed` holds every feasible point, where they are known: random draws could miss them."""
        self._listed = listed
        self._encoding = encoding
        self._cost = cost
        self._identity = identity
        self._log_costs: dict[Vector, float] = {}
        self._identities: dict[Vector, Hashable] = {}
        self._kept: dict[Vector, float] = {}

    def log_cost(self, point: Vector) -> float:
        """NaN for an infeasible point."""
        if point not in self._log_costs:
            params = self._encoding.params(point)
            cost = self._cost(params)
            if cost is not None and not 0 < cost < math.inf:
                raise InputError(f"cost must return a positive number or None, but gave {cost!r} for {params}")
            if len(self._log_costs) >= _CACHED:
                self._log_costs.clear()
                self._identities.clear()
            self._log_costs[point] = math.nan if cost is None else math.log(cost)
        return self._log_costs[point]

    def identity(self, point: Vector) -> Hashable:
        """What a feasible point has in common with every other that is the same model."""
        if self._identity is None:
            return point
        if point not in self._identities:
            self._identities[point] = self._identity(self._encoding.params(point))
        return self._identities[point]

    def feasible(self, points: np.ndarray) -> dict[Vector, float]:
        """The log cost of each feasible one of `points`."""
        costs = {point: self.log_cost(point) for point in map(tuple, points.tolist())}
        return {point: cost for point, cost in costs.items() if not math.isnan(cost)}

    def draw(self, rng: np.random.Generator) -> np.ndarray:
        """Random feasible points, most of them priced for an earlier suggestion. There may be none."""
        if not self._kept and self._listed:
            self._kept = self.feasible(rng.permutation(np.array(self._listed))[:_POOL])
        elif not self._kept and self._encoding.size <= _LISTED:
            self._kept = self.feasible(self._encoding.grid())
        elif not self._listed and self._encoding.size > _LISTED:
            self._kept |= self.feasible(self._encoding.random(_DRAWS if self._kept else _FIRST_DRAWS, rng))
            self._kept = dict(list(self._kept.items())[-_POOL:])
        pool = list(self._kept)
        chosen = rng.permutation(len(pool))[: None if len(pool) <= _LISTED else _SCORED_FROM_POOL]
        return np.array([pool[index] for index in chosen])

    def typical(self) -> tuple[np.ndarray, np.ndarray]:
        """A fair sample of feasible points, and their log costs."""
        points = np.array(list(self._kept)).reshape(len(self._kept), len(self._encoding.point({})))
        return points, np.fromiter(self._kept.values(), dtype=float)

    def scan(self, rng: np.random.Generator) -> Iterator[np.ndarray]:
        """Batches of points, for when the usual draws hold nothing new: all of the space, if it can be listed."""
        if self._listed or self._encoding.size <= _SCAN:
            points = rng.permutation(np.array(self._listed) if self._listed else self._encoding.grid())
        else:
            # A limit on cost leaves a corner of the space, where uniform draws seldom land.
            points = self._encoding.random(_SCAN, rng, power=rng.choice([1, 1, 4, 16, 1 / 4], (_SCAN, 1)))
        yield from np.array_split(points, math.ceil(len(points) / _FIRST_DRAWS))
