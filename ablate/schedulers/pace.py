"""How long an epoch of a model takes, from the trials so far."""

from collections.abc import Mapping
from statistics import median

import numpy as np
from scipy.optimize import nnls
from sklearn.linear_model import Ridge

from ablate.samplers.cost_aware.encoding import Encoding, Vector
from ablate.store.records import TrialRecord


def epoch_seconds(record: TrialRecord) -> float:
    """The first epoch also warms up, so it counts only while it is the only one."""
    return median(epoch.seconds for epoch in record.curve[1:] or record.curve)


class Pace:
    """Seconds per epoch: measured, or else a fixed part plus one in proportion to FLOPs, corrected for the factors."""

    def __init__(self, encoding: Encoding, timed: Mapping[Vector, TrialRecord]) -> None:
        self._encoding = encoding
        self._measured = {point: max(epoch_seconds(record), 1e-12) for point, record in timed.items()}
        self._flops = flops = np.array([max(record.flops, 1) for record in timed.values()], float)
        self._seconds = seconds = np.array(list(self._measured.values()))
        columns = np.column_stack([np.full(len(flops), float(np.ptp(flops) > 0)), flops / flops.mean()])
        self._fixed, self._slope = nnls(columns / seconds[:, None], np.ones(len(seconds)))[0]  # in relative error
        # Such as the batch size, which changes the time and not the FLOPs.
        ridge = Ridge(alpha=0.1).fit(self._features(np.array(list(timed))), np.log(seconds / self._by_flops(flops)))
        self._weights, self._offset = ridge.coef_, ridge.intercept_

    def _features(self, points: np.ndarray) -> np.ndarray:
        return np.column_stack([np.zeros(len(points)), *self._encoding.features(points)])

    def _by_flops(self, flops: np.ndarray) -> np.ndarray:
        """No model is taken to be quicker than the smallest that was timed."""
        return self._fixed + self._slope * np.maximum(flops, self._flops.min()) / self._flops.mean()

    def __call__(self, points: np.ndarray, flops: np.ndarray) -> np.ndarray:
        predicted = self._by_flops(flops) * np.exp(self._features(points) @ self._weights + self._offset)
        # Among small models the time hardly follows the FLOPs. A much larger one must not be taken to be as quick.
        largest = self._flops.argmax()
        ratio = flops / self._flops[largest]
        predicted = np.maximum(predicted, (ratio > 2) * self._seconds[largest] * np.sqrt(ratio))
        measured = np.array([self._measured.get(point, np.nan) for point in map(tuple, points.tolist())])
        return np.where(np.isnan(measured), predicted, measured)
