"""The covariance of accuracy between models, and the fit of its hyperparameters."""

from collections.abc import Callable

import numpy as np
from scipy.optimize import minimize
from sklearn.gaussian_process.kernels import Kernel

# Prior medians, for accuracies scaled to variance 1: the three terms of the kernel, then the noise.
_VARIANCES = [0.3, 0.3, 0.7, 0.03]
_VARIANCE_STDS = [1.2, 1.2, 1.2, 1.8]  # prior standard deviations of their logarithms
_RELEVANCE_STD = 1.0
_ITERATIONS = 12
SLOPE, SLOPE_VARIANCE = 0.7, 0.1  # the prior of a score's slope on the score at the rung before


class AccuracyKernel(Kernel):
    """A Matérn 5/2 term for interactions + a linear term for main effects + a smooth trend in log cost + noise.

    The first input is the score at the rung before, which has a linear term of its own. `groups` gives the parameter
    of each other column; the last is log cost. The first two terms share one relevance per parameter. With one per
    column, as scikit-learn's own kernels have, a few dozen trials overfit.
    `log_scales` holds the logarithms of the four variances, then of the relevances.
    """

    def __init__(self, groups: np.ndarray, log_scales: np.ndarray) -> None:
        self.groups = groups
        self.log_scales = log_scales

    @classmethod
    def prior(cls, groups: np.ndarray) -> "AccuracyKernel":
        return cls(groups, np.r_[np.log(_VARIANCES), np.zeros(groups[-1] + 1)])

    @property
    def theta(self) -> np.ndarray:
        return self.log_scales

    @theta.setter
    def theta(self, theta: np.ndarray) -> None:
        self.log_scales = np.array(theta)

    @property
    def bounds(self) -> np.ndarray:
        return self.prior(self.groups).log_scales[:, None] + [-6.0, 5.0]

    @property
    def noise(self) -> float:
        return float(np.exp(self.log_scales[3]))

    def is_stationary(self) -> bool:
        return False

    def _weighted(self, features: np.ndarray) -> np.ndarray:
        relevances = np.exp(self.log_scales[4:])
        return features[:, 1:] * np.sqrt(relevances / len(relevances))[self.groups]

    def diag(self, X: np.ndarray) -> np.ndarray:
        """Leaves out the noise, so that predictions are of a model's mean accuracy over seeds."""
        interactions, main_effects, trend = np.exp(self.log_scales[:3])
        linear = main_effects * np.square(self._weighted(X)).sum(axis=1) + SLOPE_VARIANCE * X[:, 0] ** 2
        return interactions + trend + 1 + linear

    def __call__(
        self, X: np.ndarray, Y: np.ndarray | None = None, eval_gradient: bool = False
    ) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
        interactions, main_effects, trend, noise = np.exp(self.log_scales[:4])
        other = X if Y is None else Y
        left, right = self._weighted(X), self._weighted(other)
        products = left @ right.T
        distance = np.sqrt(5 * _squared_distances(left, right, products))
        decay = interactions * np.exp(-distance)
        terms = [
            decay * (1 + distance + distance**2 / 3),
            main_effects * products,
            trend * np.exp(-0.5 * np.subtract.outer(X[:, -1], other[:, -1]) ** 2),
        ]
        if Y is None:
            terms.append(noise * np.eye(len(X)))
        # The 1 is for the unknown mean.
        covariance = sum(terms, start=1 + SLOPE_VARIANCE * np.outer(X[:, 0], other[:, 0]))
        if not eval_gradient:
            return covariance
        slope = -5 / 6 * decay * (1 + distance)  # of the Matérn term, by squared distance
        for group in range(self.groups[-1] + 1):
            block = left[:, self.groups == group]
            products = block @ block.T
            terms.append(slope * _squared_distances(block, block, products) + main_effects * products)
        return covariance, np.moveaxis(np.array(terms), 0, -1)

    def most_probable(
        self, objective: Callable[[np.ndarray], tuple[float, np.ndarray]], start: np.ndarray, bounds: np.ndarray
    ) -> tuple[np.ndarray, float]:
        """An `optimizer` for GaussianProcessRegressor that adds log-normal priors to the likelihood."""
        centres = self.prior(self.groups).log_scales
        stds = np.r_[_VARIANCE_STDS, np.full(len(centres) - 4, _RELEVANCE_STD)]

        def with_prior(theta: np.ndarray) -> tuple[float, np.ndarray]:
            loss, gradient = objective(theta)
            z = (theta - centres) / stds
            return loss + z @ z / 2, gradient + z / stds

        options = {"maxiter": _ITERATIONS, "ftol": 1e-3}
        result = minimize(with_prior, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options)
        return result.x, result.fun


def _squared_distances(left: np.ndarray, right: np.ndarray, products: np.ndarray) -> np.ndarray:
    return np.maximum(np.square(left).sum(axis=1)[:, None] + np.square(right).sum(axis=1) - 2 * products, 0)
