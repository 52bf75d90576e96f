"""The Optuna sampler."""

import math
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
from optuna import Study
from optuna.distributions import BaseDistribution
from optuna.samplers import BaseSampler
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial
from threadpoolctl import ThreadpoolController

from ablate.errors import InputError
from ablate.samplers.cost_aware.acquisition import Acquisition
from ablate.samplers.cost_aware.candidates import DRAWS, LISTED, CandidatePool, Identified
from ablate.samplers.cost_aware.encoding import Encoding, Vector, vectors
from ablate.samplers.cost_aware.history import Batch, History, TrialState

# One for the process, because the limit on BLAS threads is too. It also keeps the sampler fit for pickling.
_LOCK = threading.RLock()
_thread_pools = cache(ThreadpoolController)


@contextmanager
def one_thread() -> Iterator[None]:
    """On matrices this small, more only wait for each other and for the trials."""
    with _LOCK, _thread_pools().limit(limits=1, user_api="blas"):
        yield


class CostAwareSampler(BaseSampler):
    """Finds the front of accuracy against a cost that is known before training.

    The study's directions must be (maximize, minimize) and its values (accuracy, cost). Each suggestion is the untried
    point that is expected to add most to the area under the front, over log cost. If no untried feasible point can be
    found, it is a repeat; if no feasible point at all, an infeasible one.

    Args:
        distributions: The search space, as for `study.ask`: categorical, integer and float distributions by name. A
            parameter that is not listed here is drawn uniformly.
        cost: Maps a parameter dict to a positive number, or to None if the point is infeasible. Results are cached.
        seed: The same seed and the same results give the same suggestions. By default a random one.
        identity: Maps a feasible parameter dict to a hashable value. Points with equal values count as one model. By
            default each point is a model of its own.

    Example:
        >>> space = {"width": optuna.distributions.IntDistribution(8, 64)}
        >>> sampler = CostAwareSampler(space, cost=lambda params: params["width"] ** 2, seed=0)
        >>> study = optuna.create_study(directions=["maximize", "minimize"], sampler=sampler)
        >>> study.ask(space).params
        {'width': 8}
    """

    def __init__(
        self,
        distributions: Mapping[str, BaseDistribution],
        cost: Callable[[dict[str, Any]], float | None],
        seed: int | None = None,
        *,
        identity: Callable[[dict[str, Any]], Hashable] | None = None,
    ) -> None:
        self._distributions, self._cost, self._identity = dict(distributions), cost, identity
        self._seed = np.random.SeedSequence(seed).entropy
        self._encoding = Encoding(distributions)
        self._study_name: str | None = None

    def _begin(self, study: Study, rng: np.random.Generator) -> None:
        """Count the whole of a small space, or else a sample to predict the costs from."""
        encoding, is_small = self._encoding, self._encoding.size <= LISTED
        self._pool = CandidatePool(encoding, self._count, self._log_cost, counts=1, is_complete=is_small)
        for point in vectors(rng.permutation(encoding.grid()) if is_small else encoding.random(DRAWS, rng)):
            self._pool.count(point)
        self._history = History(len(encoding.free), counts=1, milestones=1)
        self._acquisition = Acquisition(encoding, self._pool)
        self._finished: set[int] = set()
        # A study learns a trial's parameters one `suggest` at a time, and another trial may start in between.
        self._proposed: dict[int, dict[str, Any]] = {}
        self._study_name = study.study_name

    def _count(self, point: Vector) -> Identified | None:
        params = self._encoding.params(point)
        if (cost := self._cost(params)) is None:
            return None
        if not 0 < cost < math.inf:
            raise InputError(f"cost must return a positive number or None, but gave {cost!r} for {params}")
        return Identified(self._identity(params) if self._identity else point, [cost])

    def _log_cost(self, points: np.ndarray, log_counts: np.ndarray) -> np.ndarray:
        return log_counts[:, 0]

    def _read(self, trial: FrozenTrial) -> None:
        params = self._proposed.get(trial.number, {}) | trial.system_attrs.get("fixed_params", {}) | trial.params
        point, state = self._encoding.point(params), _state(trial)
        accuracy, cost = trial.values if state is TrialState.COMPLETE else (math.nan, math.nan)
        # The user's functions may know nothing of a point from an earlier version of the space.
        if counted := self._encoding.contains(point) and self._pool.count(point):
            self._pool.take(counted.identity)
            (cost,) = counted.counts
        log_cost = np.log([cost if 0 < cost < math.inf else math.nan])
        self._history.note(trial.number, Batch(np.array([point]), log_cost[:, None], log_cost), state, [accuracy])
        if state is not TrialState.RUNNING:
            self._finished.add(trial.number)

    def before_trial(self, study: Study, trial: FrozenTrial) -> None:
        if study.directions != [StudyDirection.MAXIMIZE, StudyDirection.MINIMIZE]:
            raise InputError(
                "CostAwareSampler needs a study with directions ['maximize', 'minimize'] for (accuracy, cost), "
                f"not {[direction.name.lower() for direction in study.directions]}"
            )

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        return dict(self._distributions)

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        # With the trial's number in the seed, a reopened study does not replay its first draws.
        rng = np.random.default_rng(np.random.SeedSequence(self._seed, spawn_key=[trial.number]))
        fixed = self._encoding.point(trial.system_attrs.get("fixed_params", {}) | trial.params)
        with one_thread():
            if study.study_name != self._study_name:
                self._begin(study, rng)
            for other in study.get_trials(deepcopy=False):
                if other.number != trial.number and other.number not in self._finished:
                    self._read(other)
            self._acquisition.update(self._history.most_telling(rng))
            point = next(iter(self._acquisition.new_models(fixed, rng)), None) or self._repeat(fixed, rng)
            self._proposed[trial.number] = self._encoding.params(point)
        return self._encoding.params(point)

    def _repeat(self, fixed: Vector, rng: np.random.Generator) -> Vector:
        """A feasible point that has been tried or, failing that, any point."""
        tried = filter(self._encoding.contains, vectors(rng.permutation(self._history.trials.points)))
        points = vectors(np.where(np.isnan(fixed), [*tried, *self._encoding.random(1, rng)], fixed))
        return next(filter(self._pool.count, points), points[-1])

    def sample_independent(
        self, study: Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        """Draws uniformly a parameter that is not in `distributions`."""
        encoding = Encoding({param_name: param_distribution})
        rng = np.random.default_rng(np.random.SeedSequence(self._seed, spawn_key=[trial.number, *param_name.encode()]))
        return encoding.params(vectors(encoding.random(1, rng))[0])[param_name]


def _state(trial: FrozenTrial) -> TrialState:
    if not trial.state.is_finished():
        return TrialState.RUNNING
    if trial.user_attrs.get("stopped"):
        return TrialState.STOPPED
    if trial.state.name == "COMPLETE" and math.isfinite(trial.values[0]):
        return TrialState.COMPLETE
    return TrialState.FAILED
