"""New models from one of Optuna's own samplers: ask and tell, over a study that is rebuilt from the records."""

import random
from collections.abc import Callable, Hashable

import optuna
from optuna.trial import TrialState

from ablate.samplers.choosing import ATTEMPTS, make_sampler
from ablate.samplers.optuna_view import DIRECTIONS, frozen_trial
from ablate.schedulers.models import Models
from ablate.store.records import TrialRecord
from ablate.study.sections import SearchSpec
from ablate.study.space import Point


class Proposals:
    def __init__(self, search: SearchSpec, models: Models) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._search, self._models = search, models
        self._study = optuna.create_study(directions=DIRECTIONS)
        self._asked: dict[str, optuna.Trial] = {}  # by key
        self._results = 0

    def propose(self, taken: set[Hashable], admits: Callable[[Point], bool]) -> Point | None:
        """A model that is neither `taken` nor proposed already."""
        search, models = self._search, self._models

        def key_of(point: Point) -> str | None:
            found = models.at(point)
            if found and found.key not in taken and found.key not in self._asked and admits(point):
                return found.key
            return None

        count = len(taken) + sum(key not in taken for key in self._asked)
        self._study.sampler = make_sampler(search, count, self._results)
        for _ in range(ATTEMPTS[search.sampler]):
            trial = self._study.ask(models.distributions)
            if key := key_of(trial.params):
                self._asked[key] = trial
                return trial.params
            self._study.tell(trial, state=TrialState.PRUNED)
        for point in models.spare(random.Random(f"{search.seed} {count}")):
            if key := key_of(point):
                self._study.enqueue_trial(point)
                self._asked[key] = self._study.ask(models.distributions)
                return point
        return None

    def reject(self, key: str) -> None:
        """Without a result. TPE would go on suggesting a point that it was told had failed."""
        if trial := self._asked.pop(key, None):
            self._study.tell(trial, state=TrialState.PRUNED)

    def tell(self, record: TrialRecord, point: Point, values: list[float] | None) -> None:
        self._results += bool(values)
        if trial := self._asked.pop(record.key, None):
            self._study.tell(trial, values, state=None if values else TrialState.PRUNED)
        else:
            self._study.add_trial(frozen_trial(record, values, point, self._models.distributions))
