"""A Gaussian process of the scores at one rung, given each model's score at the rung before."""

import numpy as np
from scipy.linalg import solve_triangular
from sklearn.gaussian_process import GaussianProcessRegressor

from ablate.samplers.cost_aware.gain import Front
from ablate.samplers.cost_aware.kernel import SLOPE, SLOPE_VARIANCE, AccuracyKernel

# The prior slope on log cost. Without it, a search that has tried only cheap models expects little of others.
TREND = 0.5

# Bounds on the trials that a process sees, which keep a suggestion's time level as a study grows.
_SEEN = 200
_FOR_HYPERPARAMETERS = 120
_REFIT_GROWTH = 1.15  # hyperparameters are fitted again once the trials have grown by this factor


class Warp:
    """Maps accuracies to scores of variance 1, on a log scale of their shortfall from the best.

    Differences among good models then count for more than those among bad ones. Any unit of accuracy gives the same
    scores.
    """

    def __init__(self, accuracies: np.ndarray) -> None:
        shortfalls = accuracies.max() - accuracies
        offset = np.median(shortfalls[shortfalls > 0]) / 2 if shortfalls.any() else 1.0
        logs = -np.log1p(shortfalls / offset)
        self._std = logs.std() or 1.0
        self.scores = (logs - logs.mean()) / self._std

    def slope(self, scores: np.ndarray) -> np.ndarray:
        """Accuracy per unit of score, up to a constant."""
        return np.exp(-self._std * scores)


class Process:
    """score = slope × the score at the rung before + a function of the model + noise.

    The slope and the size of the other two terms are fitted. They say how far the rung before can be trusted.
    """

    def __init__(self, groups: np.ndarray) -> None:
        self.kernel, self._tuned_at = AccuracyKernel.prior(groups), 0

    def fit(
        self,
        features: np.ndarray,
        accuracies: np.ndarray,
        before: np.ndarray,
        noise: np.ndarray,
        rng: np.random.Generator,
    ) -> np.ndarray:
        """The last feature is log cost, and `noise` is added to the fitted one. Returns the accuracies as scores."""
        self.warp = Warp(accuracies)
        self.floor = self.warp.scores.min() - 1
        levels = Front(features[:, -1], self.warp.scores, self.floor).at(features[:, -1])
        gaps = levels - self.warp.scores
        scores, seen = levels - _shorten_tail(gaps), _most_telling_first(gaps, rng)[:_SEEN]
        self._centre, self._scale = before.mean(), before.std() or 1.0
        self._middle = features[:, -1].mean()
        inputs = self._inputs(features, before)[seen]
        self._data = [inputs, scores[seen] - self._prior_mean(inputs), 1e-8 + noise[seen]]
        if not self._tuned_at <= len(scores) < self._tuned_at * _REFIT_GROWTH:
            inputs, targets, noise = (part[:_FOR_HYPERPARAMETERS] for part in self._data)
            tuner = GaussianProcessRegressor(self.kernel, alpha=noise, optimizer=self.kernel.most_probable)
            self.kernel, self._tuned_at = tuner.fit(inputs, targets).kernel_, len(scores)
        self._condition()
        return scores

    def _condition(self) -> None:
        """By hand, since scikit-learn's checks of its input would take most of a suggestion's time."""
        inputs, targets, noise = self._data
        root = np.linalg.cholesky(self.kernel(inputs) + np.diag(noise))
        self._whitener = solve_triangular(root, np.eye(len(root)), lower=True, check_finite=False)
        self._weights = self._whitener.T @ (self._whitener @ targets)

    def believe(self, features: np.ndarray, before: np.ndarray, scores: np.ndarray) -> None:
        """Take these scores as if they had been seen."""
        inputs = self._inputs(features, before)
        more = inputs, scores - self._prior_mean(inputs), np.full(len(scores), 1e-8)
        self._data = [np.concatenate(pair) for pair in zip(self._data, more, strict=True)]
        self._condition()

    def predict(self, features: np.ndarray, before: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the variance, without the noise."""
        inputs = self._inputs(features, before)
        covariances = self.kernel(inputs, self._data[0])
        variances = self.kernel.diag(inputs) - np.square(covariances @ self._whitener.T).sum(axis=1)
        return covariances @ self._weights + self._prior_mean(inputs), np.maximum(variances, 1e-12)

    @property
    def seen(self) -> np.ndarray:
        return self._data[0][:, 1:]

    @property
    def slope(self) -> float:
        """Of its score on the score at the rung before."""
        return float(SLOPE + SLOPE_VARIANCE * self._data[0][:, 0] @ self._weights) / self._scale

    def _prior_mean(self, inputs: np.ndarray) -> np.ndarray:
        return SLOPE * inputs[:, 0] + TREND * (inputs[:, -1] - self._middle)

    def _inputs(self, features: np.ndarray, before: np.ndarray) -> np.ndarray:
        return np.column_stack([(before - self._centre) / self._scale, features])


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
