"""Predicts a point's FLOPs and other counts, and whether it is feasible, from the points that have been counted."""

from collections import deque
from collections.abc import Sequence

import numpy as np
from scipy.special import boxcox, inv_boxcox
from sklearn.linear_model import RidgeCV
from sklearn.tree import DecisionTreeClassifier

from ablate.samplers.cost_aware.encoding import Encoding, Vector

_REMEMBERED = 512  # the latest points, which keeps a fit's time level
_REFIT_GROWTH = 0.2
_POWERS = np.array([0, 0.25, 0.5, 1])  # a width multiplies a count (0), and a layer adds to it (1)


class CountModel:
    """A ridge regression of each count, raised to the power at which it fits best, and a decision tree."""

    def __init__(self, encoding: Encoding, width: int) -> None:
        self._encoding, self.width = encoding, width
        self._feasible: deque[tuple[Vector, Sequence[float]]] = deque(maxlen=_REMEMBERED)
        self._verdicts: deque[tuple[Vector, bool]] = deque(maxlen=_REMEMBERED)
        self._unfitted = 0
        self._ridge: RidgeCV | None = None
        self._tree: DecisionTreeClassifier | None = None
        self._tree_is_stale = False

    def add(self, point: Vector, counts: Sequence[float] | None) -> None:
        """An infeasible point has no counts."""
        self._verdicts.append((point, bool(counts)))
        if counts:
            self._feasible.append((point, counts))
            self._unfitted += 1
        else:
            self._tree_is_stale = True

    def refresh(self) -> bool:
        """Fit the regression again if there is enough that is new, and say so."""
        if len(self._feasible) < 2 or self._unfitted < _REFIT_GROWTH * len(self._feasible):
            return False
        points, counts = map(np.array, zip(*self._feasible, strict=True))
        self._unit, self._least = np.exp(np.log(counts).mean(axis=0)), counts.min(axis=0)
        # With counts in units of their geometric mean, the errors at different powers can be compared (Box and Cox).
        targets = boxcox((counts / self._unit)[:, :, None], _POWERS).reshape(len(points), -1)
        self._ridge = RidgeCV(np.logspace(-4, 1, 6), alpha_per_target=True).fit(self._features(points), targets)
        self._best_power = self._ridge.best_score_.reshape(self.width, -1).argmax(axis=1)
        self._unfitted = 0
        return True

    def log_counts(self, points: np.ndarray) -> np.ndarray:
        if not self._ridge:
            return np.zeros((len(points), self.width))
        chosen, powers = np.arange(self.width) * len(_POWERS) + self._best_power, _POWERS[self._best_power]
        fitted = self._features(points) @ self._ridge.coef_[chosen].T + self._ridge.intercept_[chosen]
        # A sum can fall to zero or below, where a count cannot.
        return np.log(self._unit * inv_boxcox(np.maximum(fitted, boxcox(self._least / self._unit / 4, powers)), powers))

    def chance_feasible(self, points: np.ndarray) -> np.ndarray:
        if self._tree_is_stale:
            known, is_feasible = map(np.array, zip(*self._verdicts, strict=True))
            self._tree = DecisionTreeClassifier(min_samples_leaf=4, random_state=0)
            leaves = self._tree.fit(self._features(known), is_feasible).apply(self._features(known))
            self._chances = (np.bincount(leaves, is_feasible) + 0.5) / (np.bincount(leaves) + 1)
            self._tree_is_stale = False
        return self._chances[self._tree.apply(self._features(points))] if self._tree else np.ones(len(points))

    def _features(self, points: np.ndarray) -> np.ndarray:
        return np.column_stack([self._encoding.features(points), self._encoding.logarithms(points)])
