"""A Gaussian process of accuracy, and the gain of the front that it expects from a point."""

from collections.abc import Sequence

import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import erfcx
from sklearn.gaussian_process import GaussianProcessRegressor

from ablate.samplers.cost_aware.encoding import Encoding
from ablate.samplers.cost_aware.gain import Budgets, Front
from ablate.samplers.cost_aware.history import Outcome, Tried
from ablate.samplers.cost_aware.kernel import AccuracyKernel

# Bounds on the trials that the process sees, which keep a suggestion's time level as a study grows.
_SCORED = 200
_UNSCORED = 100
_FOR_HYPERPARAMETERS = 120

_REFIT_GROWTH = 1.15  # hyperparameters are fitted again once the scored trials have grown by this factor
_COST_RANGE = 3.5  # how far apart the cheapest and the dearest models lie, where two unordered choices lie 1 apart
_NEAR_COPY = 0.5  # on the same scale
_INCOMPLETE_NOISE = 0.3  # added for a trial that lacks a parameter
_FAILURE_NOISE = 0.2  # some failures, such as a lost machine, say nothing about the model


class Warp:
    """Maps accuracies to scores of variance 1, on a log scale of their shortfall from the best.

    Differences among good models then count for more than those among bad ones. Any unit of accuracy gives the same
    scores.
    """

    def __init__(self, accuracies: np.ndarray) -> None:
        shortfalls = accuracies.max() - accuracies
        offset = np.median(shortfalls[shortfalls > 0]) / 2 if shortfalls.any() else 1.0
        logs = -np.log1p(shortfalls / offset)
        self._spread = logs.std() or 1.0
        self.scores = (logs - logs.mean()) / self._spread

    def slope(self, scores: np.ndarray) -> np.ndarray:
        """Accuracy per unit of score, up to a constant."""
        return np.exp(-self._spread * scores)


class Surrogate:
    """Keeps the hyperparameters between suggestions. After `fit`, `gain` scores candidates."""

    def __init__(self, encoding: Encoding) -> None:
        self._encoding = encoding
        widths = [block.shape[1] for block in encoding.features(np.array([encoding.point({})]))]
        self._kernel = AccuracyKernel.prior(np.repeat(np.arange(len(widths) + 1), [*widths, 1]))
        self._tuned_at = 0

    def fit(self, history: Sequence[Tried], budgets: Budgets, rng: np.random.Generator) -> np.ndarray:
        """Learn from trials of known cost, at least one of them scored. Returns the points of the front."""
        self._budgets = budgets
        scored = [tried for tried in history if tried.outcome is Outcome.SCORED]
        # A repeat that was pruned, or a failure that was run again, adds nothing to the model's own trial.
        settled = {tried.identity for tried in history if tried.inside and tried.outcome is not Outcome.FAILED}
        failed = [tried for tried in history if tried.outcome is Outcome.FAILED and tried.identity not in settled]
        stopped = [tried for tried in history if tried.outcome is Outcome.STOPPED][-_UNSCORED:]
        pending = [tried for tried in history if tried.outcome is Outcome.PENDING]

        kept, scores = self._training_set(scored, rng)
        if not self._tuned_at <= len(scored) < self._tuned_at * _REFIT_GROWTH:
            tuned = self._process(kept[:_FOR_HYPERPARAMETERS], scores[:_FOR_HYPERPARAMETERS], tune=True)
            self._kernel, self._tuned_at = tuned.kernel_, len(scored)
        self._accuracy = self._process(kept, scores)
        self._front = self._predicted_front(kept)
        if stopped:
            scores = np.r_[scores, self._mean_below_front(*_arrays(stopped))]
            self._accuracy = self._process(kept + stopped, scores)
        if pending:
            # Believing the prediction for a running trial leaves little to gain beside it.
            scores = np.r_[scores, self._accuracy.predict(self._features(*_arrays(pending)))]
            self._accuracy = self._process(kept + stopped + pending, scores)
            self._front = self._predicted_front(kept + pending)
        # No prediction removes the quirks, so counting them would pile parallel trials on to one cost.
        self._quirks = 0.0 if pending else self._kernel.noise / 2
        self._failure = self._failure_process(kept + stopped, failed[-_UNSCORED:]) if failed else None

        contenders = kept + pending
        return np.array([contenders[index].point for index in self._front.members if contenders[index].inside])

    def gain(self, points: np.ndarray, log_costs: np.ndarray) -> np.ndarray:
        """The expected gain of the front, discounted where trials tend to fail."""
        mean, std = self._predict(points, log_costs)
        std = np.sqrt(std**2 + self._quirk_variance(points, log_costs))
        # Accuracy is steep at the rare, cheapest budgets, which would undo their low weight.
        lowest = max(self._front.levels[1], self._front.at(np.array([self._budgets.common]))[0])
        worth = self._warp.slope(np.maximum(self._front.levels, lowest))
        gain = self._front.expected_gain(log_costs, mean, std, self._budgets, worth)
        if self._failure is None:
            return gain
        # A region that always fails stays unknown, so its gain stays high: the plain chance of success is too mild.
        return gain * np.clip(1 - self._failure.predict(self._features(points, log_costs)), 0.01, 1) ** 4

    def _quirk_variance(self, points: np.ndarray, log_costs: np.ndarray) -> np.ndarray:
        """With one run a model, the fitted noise holds both the seed's luck and the model's own quirks: half of each.

        Quirks are gains, but a near copy of a tried model has none of its own.
        """
        distances = cdist(self._features(points, log_costs), self._accuracy.X_train_).min(axis=1)
        return self._quirks * np.minimum(distances / _NEAR_COPY, 1) ** 2

    def _training_set(self, scored: Sequence[Tried], rng: np.random.Generator) -> tuple[list[Tried], np.ndarray]:
        log_costs = np.array([tried.log_cost for tried in scored])
        self._warp = Warp(np.array([tried.accuracy for tried in scored]))
        self._floor = self._warp.scores.min() - 1
        levels = Front(log_costs, self._warp.scores, self._floor).at(log_costs)
        gaps = levels - self._warp.scores
        order = _most_telling_first(gaps, rng)[:_SCORED]
        return [scored[index] for index in order], (levels - _shorten_tail(gaps))[order]

    def _mean_below_front(self, points: np.ndarray, log_costs: np.ndarray) -> np.ndarray:
        """What to expect of models that are known only to be no better than the front: a truncated normal's mean."""
        mean, std = self._predict(points, log_costs)
        lead = (mean - self._front.at(log_costs)) / std
        return mean - std * np.sqrt(2 / np.pi) / erfcx(lead / np.sqrt(2))

    def _failure_process(self, ran: list[Tried], failed: list[Tried]) -> GaussianProcessRegressor:
        kernel = AccuracyKernel.prior(self._kernel.groups)
        process = GaussianProcessRegressor(kernel, alpha=_FAILURE_NOISE, optimizer=None)
        return process.fit(self._features(*_arrays(ran + failed)), np.r_[np.zeros(len(ran)), np.ones(len(failed))])

    def _features(self, points: np.ndarray, log_costs: np.ndarray) -> np.ndarray:
        position = (log_costs - self._budgets.common) / (self._budgets.highest - self._budgets.common)
        return np.column_stack([*self._encoding.features(points), _COST_RANGE * (position - 0.5)])

    def _process(self, trials: Sequence[Tried], scores: np.ndarray, tune: bool = False) -> GaussianProcessRegressor:
        points, log_costs = _arrays(trials)
        process = GaussianProcessRegressor(
            self._kernel,
            alpha=1e-8 + _INCOMPLETE_NOISE * np.isnan(points).any(axis=1),
            optimizer=self._kernel.most_probable if tune else None,
        )
        return process.fit(self._features(points, log_costs), scores)

    def _predict(self, points: np.ndarray, log_costs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        mean, std = self._accuracy.predict(self._features(points, log_costs), return_std=True)
        return mean, np.maximum(std, 1e-6)

    def _predicted_front(self, trials: Sequence[Tried]) -> Front:
        """A lucky seed would set a level that no model can be expected to beat, so predictions set the levels."""
        points, log_costs = _arrays(trials)
        return Front(log_costs, self._accuracy.predict(self._features(points, log_costs)), self._floor)


def _arrays(trials: Sequence[Tried]) -> tuple[np.ndarray, np.ndarray]:
    return np.array([tried.point for tried in trials]), np.array([tried.log_cost for tried in trials])


def _shorten_tail(gaps: np.ndarray) -> np.ndarray:
    """How far a ruined model lies below the front says little, and would make its good neighbours look bad."""
    if not gaps.any():
        return gaps
    knee = 1.5 * np.median(gaps[gaps > 0])
    return np.minimum(gaps, knee) + knee / 2 * np.log1p(2 * np.maximum(gaps - knee, 0) / knee)


def _most_telling_first(gaps: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """An order of the trials that takes in turn the nearest to the front, the newest and any."""
    turns = np.column_stack([np.argsort(gaps, kind="stable"), np.arange(len(gaps))[::-1], rng.permutation(len(gaps))])
    return np.array(list(dict.fromkeys(turns.ravel().tolist())))
