"""What final score to expect of a model, however far it has trained, and what that would add to the front."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import erfcx, ndtr, ndtri

from ablate.samplers.cost_aware.encoding import Encoding
from ablate.samplers.cost_aware.front import CostSpan, Front
from ablate.samplers.cost_aware.gaussian_process import GaussianProcess
from ablate.samplers.cost_aware.history import Batch, Trials, TrialState
from ablate.samplers.cost_aware.rung import RungModel, warp

COST_RANGE = 3.0  # how far apart the cheapest and the costliest models lie, where two unordered choices lie 1 apart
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
        """Learn from trials of which some are complete. Returns the rows of those on the front.

        `scale` spans the FLOPs, which are a feature, and `span` the costs that the front is over.
        """
        self._trials, self._scale, self._span = trials, scale, span
        curves, final = trials.curves[:, -len(self._rungs) :], self._rungs[-1]
        self._reached = np.isfinite(curves).sum(axis=1)
        self._latest = np.zeros(len(trials))  # each trial's score at the last rung that it has reached
        features, unseen = self._features(trials), trials.numbers.max() + 1 - len(trials)
        self._fit_failures(features)
        for index, rung in enumerate(self._rungs):
            rows = np.flatnonzero(self._reached > index)
            before = self._latest[rows]
            self._latest[rows] = rung.fit(features[rows], before, curves[rows, index], unseen)
        # `rows` and `before` are now those of the last rung: the finished trials.
        self._learn_from_running(features, rows)
        # A lucky seed would set a level that no model can be expected to beat, so predictions set the levels.
        levels = final.predict(features[rows], before)[0]
        self._front = Front(trials.log_costs[rows], levels, final.floor)

        if len(self._rungs) == 1 and len(stopped := trials.rows(TrialState.STOPPED)):  # else its curve tells
            # All that is known is that it was no better than the front. This is the mean of a truncated normal.
            forecast = self.of_trials(stopped)
            lead = (forecast.mean - self._front.at(forecast.log_costs)) / forecast.std
            means = forecast.mean - forecast.std * np.sqrt(2 / np.pi) / erfcx(lead / np.sqrt(2))
            final.believe(features[stopped], self._latest[stopped], means)
        if len(running := trials.rows(TrialState.RUNNING)):
            # Believing the prediction for a running trial leaves little to gain beside it.
            rows, levels = np.r_[rows, running], np.r_[levels, self.of_trials(running).mean]
            self._front = Front(trials.log_costs[rows], levels, final.floor)
        for index, rung in enumerate(self._rungs):
            if len(next_up := running[self._reached[running] == index]):
                known = features[next_up], self._latest[next_up]
                rung.believe(*known, rung.predict(*known)[0])
        return rows[self._front.members]

    def _learn_from_running(self, features: np.ndarray, finished: np.ndarray) -> None:
        """Where no trial pauses, part of a curve is a noisy view of its end. The finished trials show how noisy."""
        curves, final = self._trials.curves, self._latest[finished]
        passed = np.isfinite(curves).sum(axis=1)
        for milestone in range(curves.shape[1] - len(self._rungs)):
            if len(rows := np.flatnonzero((passed == milestone + 1) & (self._trials.states == TrialState.RUNNING))):
                early, so_far = np.split(warp(curves[np.r_[finished, rows], milestone])[0], [len(finished)])
                early, so_far = early - early.mean(), so_far - early.mean()
                slope = early @ final / (early @ early + 1)
                noise = final.var() + (1 - slope * early @ final) / len(final)
                self._rungs[-1].believe(features[rows], self._latest[rows], final.mean() + slope * so_far, noise)

    def _fit_failures(self, features: np.ndarray) -> None:
        failed, ran = self._trials.states == TrialState.FAILED, self._trials.states != TrialState.RUNNING
        self._failures = None
        if failed.any():
            # A repeat that was pruned, or a failure that was run again, adds nothing to the model's own trial.
            rows = ran & ~(failed & (cdist(features, features[~failed]).min(axis=1) == 0))
            self._failures = GaussianProcess(self._encoding.groups)
            inputs = np.insert(features[rows], 0, 0, axis=1)  # with no rung before
            self._failures.fit(inputs, failed[rows].astype(float), np.full(len(inputs), _FAILURE_NOISE))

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
        if self._failures:
            # A region that always fails stays unknown, so its gain stays high: the plain chance is too mild.
            success = np.clip(1 - self._failures.predict(np.insert(features, 0, 0, axis=1))[0], 0.01, 1) ** 4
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
        slopes = np.exp(-self._rungs[-1].unit * np.maximum(self._front.levels, lowest))  # accuracy per unit of score
        log_costs, std = forecast.log_costs.repeat(means.shape[1]), std.repeat(means.shape[1])
        gain = self._front.expected_gain(log_costs, means.ravel(), std, self._span, slopes)
        return gain.reshape(means.shape) * forecast.success[:, None]

    def _features(self, models: Batch) -> np.ndarray:
        position = self._scale.position(models.log_counts[:, 0])
        return np.column_stack([self._encoding.features(models.points), COST_RANGE * (position - 0.5)])
