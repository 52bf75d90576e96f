"""What final score to expect of a model, however far it has trained, and what that would add to the front."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import erfcx, ndtr, ndtri

from ablate.samplers.cost_aware.encoding import Encoding
from ablate.samplers.cost_aware.front import CostSpan, Front
from ablate.samplers.cost_aware.gaussian_process import GaussianProcess
from ablate.samplers.cost_aware.history import Batch, Trials, TrialState
from ablate.samplers.cost_aware.rung import RungModel, Warp

COST_RANGE = 3.0  # how far apart the cheapest and the costliest models lie, where two unordered choices lie 1 apart
QUIRKS = 0.5
MIX = 0.5
_NEAR_COPY = 0.5  # on the same scale
_INCOMPLETE_NOISE = 0.3  # added for a trial that lacks a parameter
_FAILURE_NOISE = 0.2  # some failures, such as a lost machine, say nothing about the model

# What a rung may show, as the mean of each slice of a normal distribution, the best first.
_SLICES = np.array([0.02, 0.05, 0.1, 0.18, 0.25, 0.4])
_OUTCOMES = np.diff(np.exp(-(ndtri(np.r_[0, _SLICES.cumsum()].clip(0, 1)) ** 2) / 2)) / np.sqrt(2 * np.pi) / _SLICES


@dataclass(frozen=True)
class Forecast(Batch):
    """Of the final scores of some models."""

    mean: np.ndarray
    variances: np.ndarray  # [models, rungs]: the part of the variance that reaching each rung removes
    success: np.ndarray  # a discount where trials tend to fail

    @property
    def std(self) -> np.ndarray:
        return np.sqrt(self.variances.sum(axis=1))


class Surrogate:
    """A chain of models, one for each rung. The rungs are the last milestones of the curves."""

    def __init__(self, encoding: Encoding, rungs: int) -> None:
        self._encoding = encoding
        self._rungs = [RungModel(encoding.groups) for _ in range(rungs)]

    def fit(self, trials: Trials, scale: CostSpan, span: CostSpan) -> np.ndarray:
        """Learn from trials of which at least one is scored. Returns the rows of those on the front.

        `scale` spans the FLOPs, which are a feature, and `span` the costs that the front is over.
        """
        self._trials, self._scale, self._span = trials, scale, span
        curves, final = trials.curves[:, -len(self._rungs) :], self._rungs[-1]
        self._reached = np.isfinite(curves).sum(axis=1)
        self._latest = np.zeros(len(trials))  # each trial's score at the last rung that it has reached
        features, noise = self._features(trials), _INCOMPLETE_NOISE * np.isnan(trials.points).any(axis=1)
        self._fit_failures(features)
        unseen = trials.numbers.max() + 1 - len(trials)
        for index, rung in enumerate(self._rungs):
            rows = np.flatnonzero(self._reached > index)
            before = self._latest[rows]
            self._latest[rows] = rung.fit(features[rows], before, curves[rows, index], noise[rows], unseen)
        # `rows` and `before` are now those of the last rung: the finished trials.
        self._learn_from_running(features, rows)
        # A lucky seed would set a level that no model can be expected to beat, so predictions set the levels.
        levels = (1 - MIX) * final.predict(features[rows], before)[0] + MIX * self._latest[rows]
        self._front = Front(trials.log_costs[rows], levels, final.floor)

        stopped, pending = (np.flatnonzero(trials.states == s) for s in (TrialState.STOPPED, TrialState.PENDING))
        if len(self._rungs) == 1 and len(stopped):  # else its curve tells
            final.believe(features[stopped], self._latest[stopped], self._mean_below_front(self.of_trials(stopped)))
        if len(pending):
            # Believing the prediction for a running trial leaves little to gain beside it.
            rows, levels = np.r_[rows, pending], np.r_[levels, self.of_trials(pending).mean]
            self._front = Front(trials.log_costs[rows], levels, final.floor)
            for index, rung in enumerate(self._rungs):
                if len(next_up := pending[self._reached[pending] == index]):
                    known = features[next_up], self._latest[next_up]
                    rung.believe(*known, rung.predict(*known)[0])
        return rows[self._front.members]

    def _learn_from_running(self, features: np.ndarray, finished: np.ndarray) -> None:
        """Where no trial pauses, part of a curve is a noisy view of its end. The finished trials show how noisy."""
        curves, final = self._trials.curves, self._latest[finished]
        passed = np.isfinite(curves).sum(axis=1)
        for milestone in range(curves.shape[1] - len(self._rungs)):
            if len(rows := np.flatnonzero((passed == milestone + 1) & (self._trials.states == TrialState.PENDING))):
                early, running = np.split(Warp(curves[np.r_[finished, rows], milestone]).scores, [len(finished)])
                slope = np.cov(early, final)[0, 1] / (early.var(ddof=1) + 1 / len(final))
                errors = final - final.mean() - slope * (early - early.mean())
                expected = final.mean() + slope * (running - early.mean())
                self._rungs[-1].believe(
                    features[rows], self._latest[rows], expected, (errors @ errors + 1) / len(final)
                )

    def _fit_failures(self, features: np.ndarray) -> None:
        failed, ran = self._trials.states == TrialState.FAILED, self._trials.states != TrialState.PENDING
        self._failures = None
        if failed.any():
            # A repeat that was pruned, or a failure that was run again, adds nothing to the model's own trial.
            rows = ran & ~(failed & (cdist(features, features[~failed]).min(axis=1) == 0))
            self._failures = GaussianProcess(self._encoding.groups)
            self._failures.fit(_first_rung(features[rows]), 1.0 * failed[rows], np.full(rows.sum(), _FAILURE_NOISE))

    def of_models(self, models: Batch) -> Forecast:
        return self._forecast(models, np.zeros(len(models), int), np.zeros(len(models)))

    def of_trials(self, rows: np.ndarray) -> Forecast:
        """Of unfinished trials, by their rows in the last fit."""
        return self._forecast(self._trials[rows], self._reached[rows], self._latest[rows])

    def _forecast(self, models: Batch, reached: np.ndarray, latest: np.ndarray) -> Forecast:
        features, mean = self._features(models), latest.copy()
        variances, success = np.zeros((len(models), len(self._rungs))), np.ones(len(models))
        for index, rung in enumerate(self._rungs):
            if len(rows := np.flatnonzero(reached <= index)):
                variances[rows] *= rung.slope**2
                mean[rows], variances[rows, index] = rung.predict(features[rows], mean[rows])
                # With one run a model, the noise holds the seed's luck and the model's own quirks (what its
                # parameters do not predict): half of each. Quirks are gains, but a near copy of a tried model has
                # none of its own.
                novelty = np.minimum(cdist(features[rows], rung.process.inputs[:, 1:]).min(axis=1) / _NEAR_COPY, 1)
                variances[rows, index] += rung.process.noise * QUIRKS * novelty**2
        if self._failures:
            # A region that always fails stays unknown, so its gain stays high: the plain chance is too mild.
            success = np.clip(1 - self._failures.predict(_first_rung(features))[0], 0.01, 1) ** 4
        return Forecast(models.points, models.log_counts, models.log_costs, mean, variances, success)

    def gain(self, forecast: Forecast) -> np.ndarray:
        """The expected gain of the front from training each model to its end."""
        return self._gain(forecast, forecast.mean[:, None], forecast.std)[:, 0]

    def gain_rate(self, forecast: Forecast, seconds: np.ndarray) -> np.ndarray:
        """The best expected gain per second, of training to some rung and on to the end only if that looks good.

        `seconds` is [models, rungs]: what it takes to reach each rung from where the model stands.
        """
        best = self.gain(forecast) / seconds[:, -1]
        for rung in range(seconds.shape[1] - 1):
            shown = forecast.variances[:, : rung + 1].sum(axis=1)
            hidden = np.sqrt(forecast.variances[:, rung + 1 :].sum(axis=1))
            gains = self._gain(forecast, forecast.mean[:, None] + np.sqrt(shown)[:, None] * _OUTCOMES, hidden)
            spent = seconds[:, rung, None] + _SLICES.cumsum() * (seconds[:, -1] - seconds[:, rung])[:, None]
            rates = ((gains * _SLICES).cumsum(axis=1) / spent).max(axis=1)
            best = np.where(shown > 0, np.maximum(best, rates), best)
        return best

    def chance(self, forecast: Forecast) -> np.ndarray:
        """Of ending on the front."""
        lead = forecast.mean - self._front.at(forecast.log_costs)
        return ndtr(lead / np.sqrt(forecast.std**2 + self._rungs[-1].process.noise))

    def _gain(self, forecast: Forecast, means: np.ndarray, std: np.ndarray) -> np.ndarray:
        """For [models, cases] of means."""
        # Accuracy is steep at the rare, lowest costs, which would undo their low weight.
        lowest = max(self._front.levels[1], self._front.at(np.array([self._span.common]))[0])
        slopes, cases = self._rungs[-1].warp.slope(np.maximum(self._front.levels, lowest)), means.shape[1]
        log_costs = forecast.log_costs.repeat(cases)
        gain = self._front.expected_gain(log_costs, means.ravel(), std.repeat(cases), self._span, slopes)
        return gain.reshape(means.shape) * forecast.success[:, None]

    def _mean_below_front(self, forecast: Forecast) -> np.ndarray:
        """What to expect of models that are known only to be no better than the front: a truncated normal's mean."""
        lead = (forecast.mean - self._front.at(forecast.log_costs)) / forecast.std
        return forecast.mean - forecast.std * np.sqrt(2 / np.pi) / erfcx(lead / np.sqrt(2))

    def _features(self, models: Batch) -> np.ndarray:
        position = self._scale.position(models.log_counts[:, 0])
        return np.column_stack([self._encoding.features(models.points), COST_RANGE * (position - 0.5)])


def _first_rung(features: np.ndarray) -> np.ndarray:
    """As a process's inputs, with no score before."""
    return np.column_stack([np.zeros(len(features)), features])
