"""The models that a search chooses among. A benchmark puts a table of trained ones in their place."""

import random
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Protocol

from optuna.distributions import BaseDistribution

from ablate.plan.candidate import Candidate
from ablate.plan.placement import Placement, place_trials
from ablate.plan.planner import Planner
from ablate.plan.survey import Survey, scattered
from ablate.samplers.choosing import distributions
from ablate.store.records import TrialRecord
from ablate.study.space import Point


class Models(Protocol):
    distributions: dict[str, BaseDistribution]
    known: Sequence[Placement]  # distinct models within the limits on FLOPs and parameters, in a random order
    all_known: bool
    placed: dict[int, Placement]  # the stored trials among them

    def at(self, point: Point) -> Candidate | None:
        """Also a model beyond the limits. None if the point is invalid."""

    def spare(self, rng: random.Random) -> Iterator[Point]:
        """Points to fall back on, for a sampler that only repeats itself."""


class PlannedModels:
    def __init__(self, planner: Planner, survey: Survey, records: Iterable[TrialRecord]) -> None:
        self._planner, self._space = planner, planner.study.space
        self.distributions, self.all_known = distributions(self._space), survey.whole
        self.known: Sequence[Placement] = [Placement(*pair) for pair in survey.found.values()]
        self.placed = place_trials(planner, survey, records)

    def at(self, point: Point) -> Candidate | None:
        return found if isinstance(found := self._planner.at(point), Candidate) else found.candidate

    def spare(self, rng: random.Random) -> Iterator[Point]:
        known = [placement.point for placement in self.known]
        return chain(scattered(self._space, rng), known, chain.from_iterable(map(self._space.neighbours, known)))
