"""The search for the untried model that scores best. Counting a model can be slow, so only the leaders are counted."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from ablate.samplers.cost_aware.count_model import CountModel
from ablate.samplers.cost_aware.encoding import Encoding, Vector, vectors
from ablate.samplers.cost_aware.history import Batch

Score = Callable[[Batch], np.ndarray]  # not negative, and higher is better; NaN rules a model out
Count = Callable[[Vector], "Identified | None"]  # None if the point is infeasible
LogCost = Callable[[np.ndarray, np.ndarray], np.ndarray]  # of points and their log counts; NaN beyond a limit

LISTED = 400  # so many counted models are scored whole
DRAWS = 256
_TYPICAL = 2000  # random points that show how costs are distributed
_LEADERS, _NEIGHBOURS = 4, 48  # of a round of local search
_TRIES, _ROUNDS = 8, 4  # points that are counted before feasibility is predicted anew, and how often it is
_SCAN = 20_000  # points looked at before the space counts as exhausted
_DOUBTED, _DOUBTING_ROUNDS = 32, 8  # of those, the nearest to a limit are counted all the same, so many to a round


class Identified(NamedTuple):
    identity: Hashable  # the same for all points that are one model
    counts: Sequence[float]  # positive; see `Batch.log_counts`
    is_within_limits: bool = True  # or else it only teaches where the limits lie


class CandidatePool:
    def __init__(self, encoding: Encoding, count: Count, log_cost: LogCost, counts: int, is_complete: bool) -> None:
        """It `is_complete` if every feasible model will be counted or entered before the first pick."""
        self._encoding, self._count, self._log_cost, self._is_complete = encoding, count, log_cost, is_complete
        self._counted: dict[Vector, Identified | None] = {}
        self._untried: dict[Hashable, Vector] = {}  # the counted models, by identity
        self.taken: set[Hashable] = set()
        self._model = CountModel(encoding, counts)
        self._draws = encoding.random(_TYPICAL, np.random.default_rng(0))
        self._typical: tuple[np.ndarray, np.ndarray] | None = None
        self._fruitless_rounds = 0

    def count(self, point: Vector) -> Identified | None:
        if point not in self._counted:
            self.enter(point, self._count(point))
        return self._counted[point]

    def enter(self, point: Vector, counted: Identified | None) -> None:
        self._model.add(point, counted and counted.counts)
        if counted and not counted.is_within_limits:
            counted = None
            if self._model.refresh():  # at once, or a scan would count every point that is like it
                self._typical = None
        self._counted[point] = counted
        if counted and counted.identity not in self.taken:
            self._untried.setdefault(counted.identity, point)

    def take(self, identity: Hashable) -> None:
        """This model is never offered again."""
        self.taken.add(identity)
        self._untried.pop(identity, None)

    def batch(self, points: Sequence[Vector]) -> Batch:
        """With true counts where they are known, and predicted ones elsewhere."""
        known = {row: counted.counts for row, point in enumerate(points) if (counted := self._counted.get(point))}
        log_counts = self._model.log_counts(array := self._encoding.array(points))
        log_counts[list(known)] = np.log(list(known.values())).reshape(len(known), self._model.width)
        return Batch(array, log_counts, self._log_cost(array, log_counts))

    def typical(self) -> Batch:
        """A fair sample of the models within the limits. It may be empty."""
        if self._model.refresh() or not self._typical:
            if self._is_complete:
                sample = self.batch(list(islice((p for p, counted in self._counted.items() if counted), _TYPICAL)))
                self._typical = sample.points, sample.log_counts
            else:
                points = self._draws[self._model.chance_feasible(self._draws) > np.linspace(0, 1, _TYPICAL)]
                self._typical = points, self._model.log_counts(points)
        sample = Batch(*self._typical, self._log_cost(*self._typical))
        return sample[~np.isnan(sample.log_costs)]

    def best(
        self, score: Score, starts: np.ndarray, rounds: int, fixed: Vector, finalists: int, rng: np.random.Generator
    ) -> dict[Vector, float]:
        """The scores of untried, counted models that have the `fixed` values (NaN is free), the best first.

        The search begins with random points and the neighbours of `starts`, and goes on for some `rounds` with the
        neighbours of the leaders. Up to `finalists` feasible models are counted.
        """
        scores: dict[Vector, float] = {}

        def rate(points: np.ndarray) -> None:
            pinned = dict.fromkeys(vectors(np.where(np.isnan(fixed), points, fixed)))
            scores.update(self._scores(score, [point for point in pinned if point not in scores]))

        if untried := list(islice(reversed(self._untried.values()), LISTED if self._is_complete else DRAWS // 2)):
            rate(np.array(untried))
        if not self._is_complete or len(self._untried) > LISTED:
            near = [self._encoding.neighbours(starts, _LEADERS * _NEIGHBOURS, rng)] if len(starts) else []
            rate(np.concatenate([self._encoding.random(DRAWS, rng), *near]))
            for _ in range(rounds):
                if leaders := self._most_hopeful(scores)[:_LEADERS]:
                    rate(self._encoding.neighbours(np.array(leaders), _NEIGHBOURS, rng))
        self._count_leaders(score, scores, finalists, _ROUNDS)
        # A model within the limits, if ruled out, shows that the search is over for another reason, such as its budget.
        if not self._is_complete and not self._has_model_within_limits(scores):
            for points in self._scan(rng):
                rate(points)
                self._count_leaders(score, scores, finalists, rounds=0)
                if self._has_model_within_limits(scores):
                    break
            else:
                scores |= self._scores(score, self._misjudged([p for p in scores if p not in self._counted]))
        return {point: scores[point] for point in self._most_hopeful(self._of_counted(scores))}

    def _has_model_within_limits(self, points: Iterable[Vector]) -> bool:
        return not np.isnan(self.batch(list(filter(self._counted.get, points))).log_costs).all()

    def _is_open(self, point: Vector) -> bool:
        """Whether it may be an untried, feasible model."""
        return found.identity not in self.taken if (found := self._counted.get(point)) else point not in self._counted

    def _scores(self, score: Score, points: list[Vector]) -> dict[Vector, float]:
        points = list(filter(self._is_open, points))
        batch, scores = self.batch(points), np.full(len(points), np.nan)
        if (within_limits := ~np.isnan(batch.log_costs)).any():
            scores[within_limits] = score(batch[within_limits])
        return dict(zip(points, scores.tolist(), strict=True))

    def _of_counted(self, scores: dict[Vector, float]) -> dict[Vector, float]:
        return {point: value for point, value in scores.items() if value >= 0 and point in self._counted}

    def _most_hopeful(self, scores: dict[Vector, float]) -> list[Vector]:
        """Those that are not ruled out, by their score times their chance of being feasible."""
        points = list(scores)
        hopes = np.array(list(scores.values())) * self._model.chance_feasible(self._encoding.array(points))
        return [points[row] for row in np.argsort(-hopes, kind="stable")[: np.isfinite(hopes).sum()]]

    def _count_leaders(self, score: Score, scores: dict[Vector, float], finalists: int, rounds: int) -> None:
        """Count the points that may beat the best counted one, and correct their `scores`.

        After so many `rounds` it goes on only while it has no counted one at all.
        """
        for done in range(len(scores)):
            bar = max(self._of_counted(scores).values(), default=-math.inf)
            rivals = {point: value for point, value in scores.items() if value > bar}
            if not rivals or (bar > -math.inf and (done >= rounds or finalists <= 0)):
                return
            found: list[Vector] = []
            for point in self._most_hopeful(rivals)[: _TRIES if done < rounds else None]:
                del scores[point]
                if self.count(point) and self._is_open(point):
                    found.append(point)
                if len(found) >= max(finalists, 1):
                    break
            finalists -= len(found)
            scores |= self._scores(score, found)

    def _misjudged(self, points: list[Vector]) -> list[Vector]:
        """An untried model among points that a mere prediction put beyond a limit, if one can be found."""
        while self._fruitless_rounds < _DOUBTING_ROUNDS and np.isnan((models := self.batch(points)).log_costs).any():
            within = np.log([counted.counts for counted in self._counted.values() if counted])
            gaps = np.abs(models.log_counts - models.log_counts.clip(within.min(axis=0), within.max(axis=0)))
            gaps = np.isnan(models.log_costs) * gaps.sum(axis=1)
            hopes = self._model.chance_feasible(models.points) * np.exp(-gaps)
            for point in (points[row] for row in np.argsort(-hopes, kind="stable")[:_DOUBTED]):
                if self.count(point) and self._is_open(point):
                    self._fruitless_rounds = 0
                    return [point]
            points = list(filter(self._is_open, points))
            self._fruitless_rounds += 1
        return []

    def _scan(self, rng: np.random.Generator) -> Iterator[np.ndarray]:
        """Batches of points, for when the usual draws hold nothing new: all of the space, if it can be listed."""
        if self._encoding.size <= _SCAN:
            points = rng.permutation(self._encoding.grid())
        else:
            # A limit on cost leaves a corner of the space, where uniform draws seldom land.
            points = self._encoding.random(_SCAN, rng, power=rng.choice([1, 1, 4, 16, 1 / 4], (_SCAN, 1)))
        yield from np.array_split(points, math.ceil(len(points) / DRAWS))
