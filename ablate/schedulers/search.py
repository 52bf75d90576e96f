"""What to train next in a search: Optuna's ask and tell, over a study rebuilt from the records."""

import random
from collections.abc import Iterable
from itertools import chain

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.samplers import BaseSampler, GPSampler, NSGAIISampler, RandomSampler, TPESampler
from optuna.trial import TrialState

from ablate.analysis.trials import factor_value
from ablate.plan.candidate import Candidate
from ablate.plan.planner import Planner
from ablate.plan.survey import Survey, scattered
from ablate.samplers.optuna_view import DIRECTIONS, frozen_trial
from ablate.schedulers.ablation import Agenda
from ablate.schedulers.stopping import reason_to_stop
from ablate.store.records import TrialRecord
from ablate.store.store import Ledger
from ablate.study.space import Choice, Dimension, Point, Space

# After so many repeats or invalid points in a row, any unseen model is taken. The GP would only repeat itself.
ATTEMPTS = {"cost_aware": 3, "tpe": 20, "nsga2": 50, "gp": 2, "random": 200}


def distribution(dimension: Dimension) -> BaseDistribution:
    if isinstance(dimension, Choice):
        return CategoricalDistribution(dimension.levels)
    kind = IntDistribution if isinstance(dimension.low, int) else FloatDistribution
    return kind(dimension.low, dimension.high, log=dimension.log, step=dimension.step)


def locate(space: Space, record: TrialRecord) -> Point | None:
    """The record's place in the space, which may have changed since, or None if it lies outside."""
    parts = [factor.locate(factor_value(record, factor.key)) for factor in space.factors]
    return None if None in parts else {name: level for part in parts if part for name, level in part.items()}


class SearchAgenda(Agenda):
    def __init__(self, ledger: Ledger, planner: Planner, survey: Survey) -> None:
        search, space = planner.study.spec.search, planner.study.space
        assert search
        self.ledger, self.planner, self.survey, self.search, self.space = ledger, planner, survey, search, space
        records = ledger.of_phase("main")
        self.taken = {record.key for record in records}
        self.expected = survey.candidates
        available = len(self.taken | survey.found.keys()) if survey.whole else search.trials
        self.total = max(min(search.trials, available), len(records))
        self.distributions = {dimension.name: distribution(dimension) for dimension in space.dimensions}
        self.study = optuna.create_study(directions=DIRECTIONS, sampler=self._sampler())
        self._asked: dict[int, optuna.Trial] = {}
        for record in records:
            if record.status != "running":
                self.observe(record)

    @property
    def exhausted(self) -> bool:
        return self.total < self.search.trials

    def _sampler(self) -> BaseSampler:
        seed = (self.search.seed + 7919 * len(self.taken)) % 2**32  # a reopened sampler would replay its draws
        startup = min(10, max(4, self.search.trials // 4))
        match self.search.sampler:
            case "tpe":
                return TPESampler(seed=seed, n_startup_trials=startup)
            case "gp":
                return GPSampler(seed=seed, n_startup_trials=startup)
            case "nsga2":
                return NSGAIISampler(seed=seed, population_size=min(20, max(4, self.search.trials // 4)))
            case "random":
                return RandomSampler(seed=seed)
        from ablate.samplers.cost_aware import CostAwareSampler

        def cost(point: Point) -> int | None:
            return found.cost.flops if isinstance(found := self.planner.at(point), Candidate) else None

        return CostAwareSampler(self.distributions, cost, self.search.seed, identity=lambda p: self.planner.at(p).key)

    def _unseen(self, point: Point) -> Candidate | None:
        found = self.planner.at(point)
        return found if isinstance(found, Candidate) and found.key not in self.taken else None

    def propose(self) -> TrialRecord | None:
        if len(self.taken) >= self.total:
            return None
        if self.search.sampler == "random":  # so that an interruption changes none of its picks
            self.study.sampler = self._sampler()
        for _ in range(ATTEMPTS[self.search.sampler]):
            trial = self.study.ask(self.distributions)
            if candidate := self._unseen(trial.params):
                return self._take(trial, candidate)
            self.study.tell(trial, state=TrialState.PRUNED)
        for point in self._spare_points():
            if candidate := self._unseen(point):
                self.study.enqueue_trial(point)
                return self._take(self.study.ask(self.distributions), candidate)
        self.total = len(self.taken)
        return None

    def _spare_points(self) -> Iterable[Point]:
        known = [point for point, _ in self.survey.found.values()]
        nearby = (neighbour for point in known for neighbour in self.space.neighbours(point))
        return chain(scattered(self.space, random.Random(f"{self.search.seed} {len(self.taken)}")), known, nearby)

    def _take(self, trial: optuna.Trial, candidate: Candidate) -> TrialRecord:
        record = candidate.record(self.ledger.next_number(), self.search.seed)
        self.taken.add(record.key)
        self._asked[record.trial] = trial
        return record

    def observe(self, record: TrialRecord) -> None:
        if trial := self._asked.pop(record.trial, None):
            trial.set_user_attr("stopped", record.status == "stopped")
            if record.status == "complete":
                self.study.tell(trial, [record.accuracy or 0.0, record.flops])
            else:
                self.study.tell(trial, state=TrialState.PRUNED)
        elif (point := locate(self.space, record)) is not None:
            self.study.add_trial(frozen_trial(record, point, self.distributions))

    def reason_to_stop(self, record: TrialRecord) -> str | None:
        return reason_to_stop(record, self.ledger.records.values()) if self.search.early_stopping else None
