"""What to train next in a search: Optuna's ask and tell, over a study rebuilt from the records."""

import random
from collections import deque
from collections.abc import Iterable
from itertools import chain
from typing import Any

import optuna
from optuna.trial import TrialState

from ablate.plan.candidate import Candidate
from ablate.plan.placement import place_trials
from ablate.plan.planner import Planner
from ablate.plan.survey import Survey, scattered
from ablate.samplers.choosing import ATTEMPTS, distributions, make_sampler
from ablate.samplers.optuna_view import DIRECTIONS, frozen_trial, objectives
from ablate.schedulers.scheduler import Scheduler, Task
from ablate.schedulers.stopping import reason_to_stop
from ablate.store.records import TrialRecord
from ablate.study.space import Point


class SearchScheduler(Scheduler):
    def __init__(self, records: Iterable[TrialRecord], planner: Planner, survey: Survey, metric: str) -> None:
        super().__init__(records)
        search = planner.study.spec.search
        assert search
        self._planner, self._survey, self._search, self._metric = planner, survey, search, metric
        self._placed = place_trials(planner, survey, self.records.values())
        self._inside = list(self._placed)
        self._taken = {record.key for record in self.records.values() if record.phase == "main"}
        self._unfinished = deque(record for record in self.trials() if not record.ended)
        self.expected = survey.candidates
        available = len(self._placed) + len(survey.found.keys() - self._taken) if survey.whole else search.trials
        self.total = max(min(search.trials, available), len(self._placed))

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._distributions = distributions(planner.study.space)
        self._study = optuna.create_study(
            directions=DIRECTIONS, sampler=make_sampler(search, planner, len(self._taken))
        )
        self._asked: dict[int, optuna.Trial] = {}
        for record in self.trials():
            self.observe(record)

    def trials(self) -> list[TrialRecord]:
        return [self.records[trial] for trial in self._inside]

    def plan(self) -> dict[str, Any]:
        inside = set(self._inside)
        outside = [trial for trial, record in self.records.items() if record.phase == "main" and trial not in inside]
        factors = {trial: placed.candidate.factors for trial, placed in self._placed.items()}
        moved = {trial: now for trial, now in factors.items() if now != self.records[trial].factors}
        return {"outside": sorted(outside), "moved": moved}

    def next_task(self) -> Task | None:
        if self._unfinished:
            return Task.whole(self._unfinished.popleft())
        if len(self._inside) >= self.total:
            return None
        if self._search.sampler == "random":  # so that an interruption changes none of its picks
            self._study.sampler = make_sampler(self._search, self._planner, len(self._taken))
        for _ in range(ATTEMPTS[self._search.sampler]):
            trial = self._study.ask(self._distributions)
            if candidate := self._unseen(trial.params):
                return self._take(trial, candidate)
            self._study.tell(trial, state=TrialState.PRUNED)
        for point in self._spare_points():
            if candidate := self._unseen(point):
                self._study.enqueue_trial(point)
                return self._take(self._study.ask(self._distributions), candidate)
        self.total = len(self._inside)
        return None

    def _unseen(self, point: Point) -> Candidate | None:
        found = self._planner.at(point)
        return found if isinstance(found, Candidate) and found.key not in self._taken else None

    def _spare_points(self) -> Iterable[Point]:
        space, known = self._planner.study.space, [point for point, _ in self._survey.found.values()]
        nearby = (neighbour for point in known for neighbour in space.neighbours(point))
        return chain(scattered(space, random.Random(f"{self._search.seed} {len(self._taken)}")), known, nearby)

    def _take(self, trial: optuna.Trial, candidate: Candidate) -> Task:
        record = self._new_record(candidate, self._search.seed)
        self._taken.add(record.key)
        self._inside.append(record.trial)
        self._asked[record.trial] = trial
        return Task.whole(record)

    def observe(self, record: TrialRecord) -> None:
        super().observe(record)
        if not record.ended:
            return
        if trial := self._asked.pop(record.trial, None):
            trial.set_user_attr("stopped", record.status == "stopped")
            values = objectives(record, self._metric)
            self._study.tell(trial, values, state=None if values else TrialState.PRUNED)
        else:
            point = self._placed[record.trial].point
            self._study.add_trial(frozen_trial(record, self._metric, point, self._distributions))

    def reason_to_stop(self, record: TrialRecord) -> str | None:
        return reason_to_stop(record, self.trials(), self._metric) if self._search.early_stopping else None
