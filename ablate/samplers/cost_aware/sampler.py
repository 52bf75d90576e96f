"""The Optuna sampler."""

import threading
from collections.abc import Iterator, Mapping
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
from ablate.samplers.cost_aware.chooser import Chooser
from ablate.samplers.cost_aware.encoding import Encoding
from ablate.samplers.cost_aware.history import History
from ablate.samplers.cost_aware.pool import CostFunction, Identity, Pool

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
        cost: CostFunction,
        seed: int | None = None,
        *,
        identity: Identity | None = None,
    ) -> None:
        self._distributions = dict(distributions)
        self._seed = np.random.SeedSequence(seed).entropy
        self._encoding = Encoding(distributions)
        self._pool = Pool(self._encoding, cost, identity)
        self._history = History(self._encoding, self._pool)
        self._chooser = Chooser(self._encoding, self._pool)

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
            self._chooser.learn(self._history.read(study, trial), rng)
            point = self._chooser.new_points(fixed).best()
            self._history.record_proposal(study, trial, point)
        return self._encoding.params(point)

    def sample_independent(
        self, study: Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        """Draws uniformly a parameter that is not in `distributions`."""
        encoding = Encoding({param_name: param_distribution})
        rng = np.random.default_rng(np.random.SeedSequence(self._seed, spawn_key=[trial.number, *param_name.encode()]))
        return encoding.params(tuple(encoding.random(1, rng)[0].tolist()))[param_name]
