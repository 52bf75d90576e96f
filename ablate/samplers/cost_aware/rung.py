"""A model of the scores at one rung: an epoch at which a trial can pause, or its last."""

import numpy as np

from ablate.samplers.cost_aware.front import Front
from ablate.samplers.cost_aware.gaussian_process import SLOPE_VARIANCE, GaussianProcess

SLOPE = 0.7  # the prior's, of a score on the score at the rung before
TREND = 0.7  # and on log cost. Without it, a search that has tried only cheap models expects little of others.
DISTRUST = 0.3  # the variance added to a score, for each unit of its squared gap below the front
KNEE = 3  # median gaps below the front, beyond which a gap counts less and less
_REFIT_GROWTH = 1.15  # hyperparameters are tuned again once the trials have grown by this factor


def warp(accuracies: np.ndarray) -> tuple[np.ndarray, float]:
    """Scores of variance 1, on a log scale of the shortfall from the best, and the size of their unit on that scale.

    Differences among good models then count for more than those among bad ones, whatever the unit of accuracy.
    """
    shortfalls = accuracies.max() - accuracies
    logs = -np.log1p(shortfalls / (np.median(shortfalls[shortfalls > 0]) / 2 if shortfalls.any() else 1))
    unit = logs.std() or 1.0
    return (logs - logs.mean()) / unit, unit


class RungModel:
    """score = slope × the score at the rung before + a function of the features (the last is log cost) + noise.

    The slope and the size of the other two terms are fitted. They say how far the rung before can be trusted.
    """

    def __init__(self, groups: np.ndarray) -> None:
        self.process, self._tuned_at = GaussianProcess(groups), 0

    def fit(self, features: np.ndarray, before: np.ndarray, accuracies: np.ndarray, unseen: int) -> np.ndarray:
        """Returns the accuracies as scores. The study has `unseen` more trials than the surrogate sees."""
        scores, self.unit = warp(accuracies)
        self.floor = scores.min() - 1
        # One choice can ruin a model. How far it then falls says little, and least of all about its other choices.
        levels = Front(features[:, -1], scores, self.floor).at(features[:, -1])
        knee = KNEE * np.median((levels - scores)[levels > scores]) if (levels > scores).any() else 1
        gaps = knee * np.log1p((levels - scores) / knee)
        self._centre, self._scale, self._middle = before.mean(), before.std() or 1.0, features[:, -1].mean()
        inputs, prior_mean = self._inputs(features, before)
        self.process.fit(inputs, levels - gaps - prior_mean, DISTRUST * gaps**2)
        if not self._tuned_at <= len(scores) + unseen < self._tuned_at * _REFIT_GROWTH:
            self.process.tune()
            self._tuned_at = len(scores) + unseen
        return levels - gaps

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
