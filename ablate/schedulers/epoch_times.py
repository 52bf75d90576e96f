"""How long an epoch of a model takes, from the trials so far."""

from itertools import islice
from statistics import median

import numpy as np
from scipy.optimize import nnls
from sklearn.linear_model import ridge_regression

from ablate.samplers.cost_aware.encoding import Encoding, Vector, vectors
from ablate.store.records import TrialRecord

FITTED = 200  # the latest models, which keeps a fit's time level


def epoch_seconds(record: TrialRecord) -> float:
    """The first epoch also warms up, so it counts only while it is the only one."""
    return median(epoch.seconds for epoch in record.curve[1:] or record.curve)


class EpochTimes:
    """Seconds per epoch: measured, or else a fixed part plus one in proportion to FLOPs, corrected for the factors."""

    def __init__(self, encoding: Encoding) -> None:
        self._encoding = encoding
        self.measured: dict[Vector, float] = {}
        self._flops: dict[Vector, int] = {}

    def note(self, point: Vector, record: TrialRecord) -> None:
        self.measured[point], self._flops[point] = max(epoch_seconds(record), 1e-12), max(record.flops, 1)

    def fit(self) -> None:
        points = list(islice(reversed(self.measured), FITTED))
        flops, seconds = np.array([(self._flops[point], self.measured[point]) for point in points]).T
        self._least, self._most, self._seconds_of_most = flops.min(), flops.max(), seconds[flops.argmax()]
        columns = np.column_stack([np.full(len(flops), float(np.ptp(flops) > 0)), flops / self._most])
        self._fixed, self._slope = nnls(columns / seconds[:, None], np.ones(len(seconds)))[0]  # in relative error
        # Such as the batch size, which changes the time and not the FLOPs.
        errors = np.log(seconds / self._by_flops(flops))
        self._weights = ridge_regression(self._features(np.array(points)), errors, alpha=0.1, check_input=False)

    def _features(self, points: np.ndarray) -> np.ndarray:
        return np.column_stack([np.full(len(points), 100.0), self._encoding.features(points)])  # a free intercept

    def _by_flops(self, flops: np.ndarray) -> np.ndarray:
        """No model is taken to be quicker than the smallest that was timed."""
        return self._fixed + self._slope * np.maximum(flops, self._least) / self._most

    def predict(self, points: np.ndarray, flops: np.ndarray) -> np.ndarray:
        predicted = self._by_flops(flops) * np.exp(self._features(points) @ self._weights)
        # Among small models the time hardly follows the FLOPs. A much larger one must not be taken to be as quick.
        ratio = flops / self._most
        predicted = np.maximum(predicted, (ratio > 2) * self._seconds_of_most * np.sqrt(ratio))
        measured = np.array([self.measured.get(point, np.nan) for point in vectors(points)])
        return np.where(np.isnan(measured), predicted, measured)
