"""The search, within one suggestion, for the untried point that scores best."""

import math
from collections.abc import Callable, Hashable, Sequence, Set

import numpy as np

from ablate.samplers.cost_aware.encoding import Encoding, Vector
from ablate.samplers.cost_aware.history import Tried
from ablate.samplers.cost_aware.pool import Pool

# Of points and their log costs. Higher is better, and NaN rules a point out.
Score = Callable[[np.ndarray, np.ndarray], np.ndarray]

_LEADERS = 4
_NEIGHBOURS = 48


class Climb:
    """Looks for the best-scoring feasible point that is no model tried before, and has the `fixed` values."""

    def __init__(
        self,
        encoding: Encoding,
        pool: Pool,
        history: Sequence[Tried],
        taken: Set[Hashable],
        fixed: Vector,
        rng: np.random.Generator,
    ) -> None:
        self._encoding = encoding
        self._pool = pool
        self._tried = np.array([tried.point for tried in history if tried.inside])
        self._tried_points = {tried.point for tried in history if tried.inside}
        self._taken = {tried.identity for tried in history if tried.inside} | set(taken)
        self._fixed = np.array(fixed)
        self._rng = rng
        self._ruled_out = False
        self._scores: dict[Vector, float] = {}

    def run(self, score: Score, batches: Sequence[np.ndarray], rounds: int) -> None:
        """Score `batches`, then for some `rounds` the neighbours of the leaders."""
        self._add(score, batches)
        if not self.leaders() and len(self._tried):
            self._add(score, [self._encoding.neighbours(self._tried, 4 * _NEIGHBOURS, self._rng)])
        if not self.leaders() and not self._ruled_out:
            for batch in self._pool.scan(self._rng):
                self._add(score, [batch])
                if self.leaders():
                    break
        for _ in range(rounds if self.leaders() else 0):
            self._add(score, [self._encoding.neighbours(np.array(list(self.leaders())), _NEIGHBOURS, self._rng)])

    def best(self) -> Vector:
        return next(iter(leaders)) if (leaders := self.leaders()) else self._repeat()

    def _pinned(self, points: np.ndarray) -> np.ndarray:
        return np.where(np.isnan(self._fixed), points, self._fixed)

    def _add(self, score: Score, batches: Sequence[np.ndarray]) -> None:
        feasible: dict[Vector, float] = {}
        for batch in filter(len, batches):
            feasible |= self._pool.feasible(self._pinned(batch))
        if new := [point for point in feasible if point not in self._scores and point not in self._tried_points]:
            scores = score(np.array(new), np.array([feasible[point] for point in new]))
            self._ruled_out |= bool(np.isnan(scores).any())
            self._scores.update(pair for pair in zip(new, scores.tolist(), strict=True) if not math.isnan(pair[1]))

    def leaders(self, count: int = _LEADERS) -> dict[Vector, float]:
        """The best few distinct, untried models with their scores. Identities are asked for only this far down."""
        leaders: dict[Hashable, Vector] = {}
        for point in sorted(self._scores, key=self._scores.__getitem__, reverse=True):
            identity = self._pool.identity(point)
            if identity in self._taken:
                del self._scores[point]
            elif identity not in leaders:
                leaders[identity] = point
                if len(leaders) == count:
                    break
        return {point: self._scores[point] for point in leaders.values()}

    def _repeat(self) -> Vector:
        """A feasible point that has been tried or, failing that, any point."""
        points = self._pinned(self._tried if len(self._tried) else self._encoding.random(1, self._rng))
        choices = list(self._pool.feasible(points)) or [tuple(points[0].tolist())]
        return choices[self._rng.integers(len(choices))]
