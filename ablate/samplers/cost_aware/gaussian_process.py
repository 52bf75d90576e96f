"""A Gaussian process of scores. By hand, since scikit-learn's checks and gradients would take most of a pick's time."""

import numpy as np
from scipy.linalg import solve_triangular
from scipy.optimize import minimize

# Prior medians, for scores of variance 1: the three terms of the kernel, then the noise.
VARIANCES = [0.3, 0.8, 0.5, 0.03]
PRIOR_STD = 1.0  # of the logarithm of each hyperparameter
SLOPE_VARIANCE = 0.1  # the prior's, of a score's slope on the score at the rung before


class GaussianProcess:
    """Its kernel: Matérn 5/2 for interactions + linear for main effects + a smooth trend in log cost + noise.

    The first input is the score at the rung before, which has a linear term of its own. The last is log cost, and
    `groups` gives the parameter of each between. The first two terms share one relevance per parameter: with one per
    column, a few dozen trials overfit. `log_scales` holds the logarithms of the four variances, then of the relevances.
    """

    def __init__(self, groups: np.ndarray) -> None:
        self._groups = np.r_[groups, groups.max(initial=-1) + 1]
        self._prior = self.log_scales = np.r_[np.log(VARIANCES), np.zeros(self._groups[-1] + 1)]

    @property
    def noise(self) -> float:
        return float(np.exp(self.log_scales[3]))

    def _weighted(self, inputs: np.ndarray) -> np.ndarray:
        relevances = np.exp(self.log_scales[4:])
        return inputs[:, 1:] * np.sqrt(relevances / len(relevances))[self._groups]

    def _terms(self, left: np.ndarray, right: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
        """The kernel's terms without the noise, and the Matérn term's derivative by the squared distance."""
        interactions, main_effects, trend = np.exp(self.log_scales[:3])
        a, b = self._weighted(left), self._weighted(right)
        products = a @ b.T
        distance = np.sqrt(5 * np.maximum((a * a).sum(axis=1)[:, None] + (b * b).sum(axis=1) - 2 * products, 0))
        decay = interactions * np.exp(-distance)
        terms = [
            decay * (1 + distance + distance**2 / 3),
            main_effects * products,
            trend * np.exp(-0.5 * np.subtract.outer(left[:, -1], right[:, -1]) ** 2),
            1 + SLOPE_VARIANCE * np.outer(left[:, 0], right[:, 0]),  # the 1 is for the unknown mean
        ]
        return terms, -5 / 6 * decay * (1 + distance)

    def covariance(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        return sum(self._terms(left, right)[0], start=np.zeros(1))

    def fit(self, inputs: np.ndarray, targets: np.ndarray, noise: np.ndarray) -> None:
        """`noise` is each target's own, on top of the kernel's."""
        self.inputs, self._targets, self._noise = inputs, targets, noise
        root = np.linalg.cholesky(self.covariance(inputs, inputs) + np.diag(self.noise + noise + 1e-8))
        self._whitener = solve_triangular(root, np.eye(len(root)), lower=True, check_finite=False)
        self.weights = self._whitener.T @ (self._whitener @ targets)

    def extend(self, inputs: np.ndarray, targets: np.ndarray, noise: np.ndarray) -> None:
        self.fit(np.r_[self.inputs, inputs], np.r_[self._targets, targets], np.r_[self._noise, noise])

    def tune(self) -> None:
        """Move to the most probable hyperparameters for the data of the last fit."""
        bounds, options = self._prior[:, None] + [-6.0, 5.0], {"maxiter": 12, "ftol": 1e-3}
        self.log_scales = minimize(self.loss, self.log_scales, jac=True, bounds=bounds, options=options).x
        self.fit(self.inputs, self._targets, self._noise)

    def loss(self, log_scales: np.ndarray) -> tuple[float, np.ndarray]:
        """Takes these hyperparameters, and returns their negative log posterior and its gradient."""
        self.log_scales = log_scales
        self.fit(self.inputs, self._targets, self._noise)
        by_covariance = (self._whitener.T @ self._whitener - np.outer(self.weights, self.weights)) / 2
        (terms, derivative), a = self._terms(self.inputs, self.inputs), self._weighted(self.inputs)
        by_distance = by_covariance * derivative
        by_product = np.exp(log_scales[1]) * by_covariance - 2 * by_distance
        by_column = 2 * by_distance.sum(axis=1) @ a**2 + (a * (by_product @ a)).sum(axis=0)
        by_variance = [*(np.vdot(by_covariance, term) for term in terms[:3]), self.noise * by_covariance.trace()]
        z = (log_scales - self._prior) / PRIOR_STD
        loss = self._targets @ self.weights / 2 - np.log(self._whitener.diagonal()).sum() + z @ z / 2
        return loss, np.concatenate([by_variance, np.bincount(self._groups, by_column)]) + z / PRIOR_STD

    def predict(self, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the variance, without the noise."""
        interactions, main_effects, trend = np.exp(self.log_scales[:3])
        linear = main_effects * np.square(self._weighted(inputs)).sum(axis=1) + SLOPE_VARIANCE * inputs[:, 0] ** 2
        covariances = self.covariance(inputs, self.inputs)
        explained = np.square(covariances @ self._whitener.T).sum(axis=1)
        return covariances @ self.weights, np.maximum(interactions + trend + 1 + linear - explained, 1e-12)
