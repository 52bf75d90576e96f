"""A model of the scores at one rung: an epoch at which a trial can pause, or its last."""

import numpy as np

from ablate.samplers.cost_aware.front import Front
from ablate.samplers.cost_aware.gaussian_process import SLOPE_VARIANCE, GaussianProcess

SLOPE = 0.7  # the prior's, of a score on the score at the rung before
TREND = 0.7  # and on log cost. Without it, a search that has tried only cheap models expects little of others.
OFFSET = 0.5
KNEE = 1.5
HET = 0.5
_REFIT_GROWTH = 1.15  # hyperparameters are tuned again once the trials have grown by this factor


class Warp:
    """Maps accuracies to scores of variance 1, on a log scale of their shortfall from the best.

    Differences among good models then count for more than those among bad ones. Any unit of accuracy gives the same
    scores.
    """

    def __init__(self, accuracies: np.ndarray) -> None:
        shortfalls = accuracies.max() - accuracies
        offset = OFFSET * np.median(shortfalls[shortfalls > 0]) if shortfalls.any() else 1.0
        logs = -np.log1p(shortfalls / offset)
        self._std = logs.std() or 1.0
        self.scores = (logs - logs.mean()) / self._std

    def slope(self, scores: np.ndarray) -> np.ndarray:
        """Accuracy per unit of score, up to a constant."""
        return np.exp(-self._std * scores)


class RungModel:
    """score = slope × the score at the rung before + a function of the model + noise.

    The slope and the size of the other two terms are fitted. They say how far the rung before can be trusted. The
    last of the features is log cost.
    """

    def __init__(self, groups: np.ndarray) -> None:
        self.process, self._tuned_at = GaussianProcess(groups), 0

    def fit(
        self, features: np.ndarray, before: np.ndarray, accuracies: np.ndarray, noise: np.ndarray, unseen: int
    ) -> np.ndarray:
        """Returns the accuracies as scores. The study has `unseen` more trials than these."""
        self.warp = Warp(accuracies)
        self.floor = self.warp.scores.min() - 1
        levels = Front(features[:, -1], self.warp.scores, self.floor).at(features[:, -1])
        scores = levels - _shorten_tail(levels - self.warp.scores)
        self._centre, self._scale, self._middle = before.mean(), before.std() or 1.0, features[:, -1].mean()
        inputs, prior_mean = self._inputs(features, before)
        self.process.fit(inputs, scores - prior_mean, noise + HET * (levels - scores) ** 2)
        if not self._tuned_at <= len(scores) + unseen < self._tuned_at * _REFIT_GROWTH:
            self.process.tune()
            self._tuned_at = len(scores) + unseen
        return scores

    def believe(self, features: np.ndarray, before: np.ndarray, scores: np.ndarray, noise: float = 0) -> None:
        """Take these scores as if they had been seen."""
        inputs, prior_mean = self._inputs(features, before)
        self.process.extend(inputs, scores - prior_mean, np.full(len(scores), noise))

    def predict(self, features: np.ndarray, before: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the variance, without the noise."""
        inputs, prior_mean = self._inputs(features, before)
        mean, variance = self.process.predict(inputs)
        return mean + prior_mean, variance

    @property
    def slope(self) -> float:
        """Of its score on the score at the rung before."""
        return float(SLOPE + SLOPE_VARIANCE * self.process.inputs[:, 0] @ self.process.weights) / self._scale

    def _inputs(self, features: np.ndarray, before: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The process's inputs, and the prior mean at them."""
        before = (before - self._centre) / self._scale
        return np.column_stack([before, features]), SLOPE * before + TREND * (features[:, -1] - self._middle)


def _shorten_tail(gaps: np.ndarray) -> np.ndarray:
    """How far a ruined model lies below the front says little, and would make its good neighbours look bad."""
    if not gaps.any():
        return gaps
    knee = KNEE * np.median(gaps[gaps > 0])
    return np.minimum(gaps, knee) + knee / 2 * np.log1p(2 * np.maximum(gaps - knee, 0) / knee)
