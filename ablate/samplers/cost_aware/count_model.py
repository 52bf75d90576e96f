"""Predicts a point's FLOPs and other counts, and whether it is feasible, from the points that have been counted."""

from collections import deque
from collections.abc import Sequence

import numpy as np
from scipy.special import boxcox, inv_boxcox

from ablate.samplers.cost_aware.encoding import Encoding, Vector

_REMEMBERED = 256  # the latest points, which keeps a fit's time level
_REFIT_GROWTH = 0.1
_POWERS = np.array([0, 0.25, 0.5, 1])  # a width multiplies a count (0), and a layer adds to it (1)
_INTERACTIONS = np.array([0, 0.1])  # their variance, over that of the main effects


class CountModel:
    """A kernel regression of each count. The likelihood chooses the count's power, and whether factors interact."""

    def __init__(self, encoding: Encoding, width: int) -> None:
        self._encoding, self.width = encoding, width
        self._feasible: deque[tuple[Vector, Sequence[float]]] = deque(maxlen=_REMEMBERED)
        self._unfitted = 0
        self._known = np.zeros(0)  # the features of the last fit
        levels = encoding.one_hot(np.array([encoding.free])).shape[1]
        self._pairs = np.zeros((2, levels, levels))  # how many infeasible and feasible points have each pair of levels

    def add(self, point: Vector, counts: Sequence[float] | None) -> None:
        """An infeasible point has no counts."""
        one_hot = self._encoding.one_hot(np.array([point]))
        self._pairs[int(bool(counts))] += one_hot.T @ one_hot
        if counts:
            self._feasible.append((point, counts))
            self._unfitted += 1

    def refresh(self) -> bool:
        """Fit the regression again if there is enough that is new, and say so."""
        if len(self._feasible) < 2 or self._unfitted < _REFIT_GROWTH * len(self._feasible):
            return False
        points, counts = map(np.array, zip(*self._feasible, strict=True))
        self._known, self._unfitted = self._features(points), 0
        self._centre, self._spread = self._known.mean(axis=0), self._known.var(axis=0).sum() or 1
        self._unit, self._range = np.exp(np.log(counts).mean(axis=0)), np.array([counts.min(0) / 4, counts.max(0) * 4])
        # In units of the geometric mean, the likelihoods at different powers can be compared (Box and Cox).
        targets = boxcox(counts / self._unit, _POWERS[:, None, None])  # [powers, points, counts]
        linear, smooth = self._kernels(self._known)
        covariances = linear + _INTERACTIONS[:, None, None] * smooth + 1e-6 * np.eye(len(points))
        weights = np.linalg.inv(covariances)[:, None] @ targets
        volumes = np.exp(np.linalg.slogdet(covariances)[1] / len(points))
        losses = (weights * targets).sum(axis=2) * volumes[:, None, None]  # [interactions, powers, counts]
        kinds, powers = np.divmod(losses.reshape(-1, self.width).argmin(axis=0), len(_POWERS))
        self._interactions, self._powers = _INTERACTIONS[kinds], _POWERS[powers]
        self._weights = weights[kinds, powers, :, np.arange(self.width)].T
        return True

    def log_counts(self, points: np.ndarray) -> np.ndarray:
        if not len(self._known):
            return np.zeros((len(points), self.width))
        linear, smooth = self._kernels(self._features(points))
        fitted = linear @ self._weights + self._interactions * (smooth @ self._weights)
        fitted = fitted.clip(*boxcox(self._range / self._unit, self._powers))  # a sum can fall below zero
        return np.log(self._unit * inv_boxcox(fitted, self._powers))

    def _kernels(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        left, right = ((each - self._centre) / np.sqrt(self._spread) for each in (features, self._known))
        products = left @ right.T
        return 1 + products, np.exp(products - (left**2).sum(axis=1)[:, None] / 2 - (right**2).sum(axis=1) / 2)

    def chance_feasible(self, points: np.ndarray) -> np.ndarray:
        """Most limits rule out pairs of levels, as of a width and a number of heads that does not divide it.

        So a pair that no feasible point has is the more suspect, the more infeasible ones have it.
        """
        one_hot, (infeasible, feasible) = self._encoding.one_hot(points), self._pairs
        return 1 / (1 + (one_hot @ (infeasible * (feasible == 0)) * one_hot).sum(axis=1)) ** 2

    def _features(self, points: np.ndarray) -> np.ndarray:
        return np.column_stack([self._encoding.features(points), self._encoding.logarithms(points)])
