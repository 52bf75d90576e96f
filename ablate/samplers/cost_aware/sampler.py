"""The Optuna sampler."""

import math
import threading
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
from optuna import Study
from optuna.distributions import BaseDistribution
from optuna.samplers import BaseSampler
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial
from scipy.spatial.distance import cdist
from threadpoolctl import ThreadpoolController

from ablate.errors import InputError
from ablate.samplers.cost_aware.climb import Climb, Score
from ablate.samplers.cost_aware.encoding import Encoding, Vector
from ablate.samplers.cost_aware.gain import Budgets
from ablate.samplers.cost_aware.history import History, Outcome, Tried
from ablate.samplers.cost_aware.pool import CostFunction, Identity, Pool
from ablate.samplers.cost_aware.surrogate import Surrogate

_OPENING = 4  # scored trials before the surrogate takes over
_OPENING_COST_RANGE = 4  # against about 1 for all the parameters together
_FRONT_NEIGHBOURS = 192
_CLIMB_ROUNDS = 2
_DESCENT_ROUNDS = 8

# One for the process, because the limit on BLAS threads is too. It also keeps the sampler fit for pickling.
_LOCK = threading.RLock()
_thread_pools = cache(ThreadpoolController)


class CostAwareSampler(BaseSampler):
    """Finds the front of accuracy against a cost that is known before training.

    The study's directions must be (maximize, minimize) and its values (accuracy, cost). Each suggestion is the untried
    point that is expected to add most to the area under the front, over log cost. If no untried feasible point can be
    found, it is a repeat; if no feasible point at all, an infeasible one.

    Args:
        distributions: The search space, as for `study.ask`.
        cost: Maps a parameter dict to a positive number, or to None if the point is infeasible.
        seed: The same seed and the same results give the same suggestions.
        identity: Maps a feasible parameter dict to a hashable value. Points with equal values count as one.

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
        self._surrogate = Surrogate(self._encoding)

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
        with _LOCK, _thread_pools().limit(limits=1, user_api="blas"):
            history = self._history.read(study, trial)
            point = self._choose(Climb(self._encoding, self._pool, history, fixed, rng), history, rng)
            self._history.record_proposal(study, trial, point)
        return self._encoding.params(point)

    def sample_independent(
        self, study: Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        """Draws uniformly a parameter that is not in `distributions`."""
        encoding = Encoding({param_name: param_distribution})
        rng = np.random.default_rng(np.random.SeedSequence(self._seed, spawn_key=[trial.number, *param_name.encode()]))
        return encoding.params(tuple(encoding.random(1, rng)[0].tolist()))[param_name]

    def _choose(self, climb: Climb, history: Sequence[Tried], rng: np.random.Generator) -> Vector:
        drawn = self._pool.draw(rng)
        known = [tried for tried in history if not math.isnan(tried.log_cost)]
        if not known:
            # The cheapest model is on every front, and gives each budget a level to improve on.
            return climb.best(lambda points, log_costs: -log_costs, [drawn], _DESCENT_ROUNDS)
        log_costs = np.array([tried.log_cost for tried in known])
        budgets = Budgets.of(self._pool.typical_log_costs(), log_costs)
        if sum(tried.outcome is Outcome.SCORED for tried in known) < _OPENING:
            return climb.best(self._novelty(known, budgets), [drawn], rounds=0)
        front = self._surrogate.fit(known, budgets, rng)
        near = self._encoding.neighbours(front, _FRONT_NEIGHBOURS, rng) if len(front) else front
        return climb.best(self._surrogate.gain, [drawn, near], _CLIMB_ROUNDS)

    def _novelty(self, known: Sequence[Tried], budgets: Budgets) -> Score:
        """The distance to the nearest trial, mainly in cost."""

        def place(points: np.ndarray, log_costs: np.ndarray) -> np.ndarray:
            blocks = self._encoding.features(points)
            position = log_costs / (budgets.highest - budgets.common)
            return np.column_stack(
                [*(block / math.sqrt(len(blocks)) for block in blocks), _OPENING_COST_RANGE * position]
            )

        taken = place(np.array([tried.point for tried in known]), np.array([tried.log_cost for tried in known]))

        def novelty(points: np.ndarray, log_costs: np.ndarray) -> np.ndarray:
            distances = cdist(place(points, log_costs), taken).min(axis=1)
            return np.where(log_costs < budgets.common, 0, distances)

        return novelty
