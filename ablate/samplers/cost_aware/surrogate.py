"""What final score to expect of a model, however far it has trained, and what that would add to the front."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import erfcx, ndtr, ndtri
from sklearn.gaussian_process import GaussianProcessRegressor

from ablate.samplers.cost_aware.encoding import Encoding
from ablate.samplers.cost_aware.gain import CostSpan, Front
from ablate.samplers.cost_aware.history import Outcome, Tried
from ablate.samplers.cost_aware.kernel import AccuracyKernel
from ablate.samplers.cost_aware.process import Process

# From points and their log costs, to the log costs that the front is over.
Place = Callable[[np.ndarray, np.ndarray], np.ndarray]

_UNSCORED = 100  # the most trials without a score that a process sees
_COST_RANGE = 3.5  # how far apart the cheapest and the costliest models lie, where two unordered choices lie 1 apart
_NEAR_COPY = 0.5  # on the same scale
_INCOMPLETE_NOISE = 0.3  # added for a trial that lacks a parameter
_FAILURE_NOISE = 0.2  # some failures, such as a lost machine, say nothing about the model

# What a rung may show, as the mean of each slice of a normal distribution, the best first.
_SLICES = np.array([0.02, 0.05, 0.1, 0.18, 0.25, 0.4])
_OUTCOMES = np.diff(np.exp(-(ndtri(np.r_[0, _SLICES.cumsum()].clip(0, 1)) ** 2) / 2)) / np.sqrt(2 * np.pi) / _SLICES


@dataclass(frozen=True)
class Forecast:
    """Of the final scores of some models."""

    points: np.ndarray
    log_costs: np.ndarray
    mean: np.ndarray
    variances: np.ndarray  # [models, rungs]: the part of the variance that reaching each rung removes

    @property
    def std(self) -> np.ndarray:
        return np.sqrt(self.variances.sum(axis=1))

    def take(self, rows: np.ndarray) -> "Forecast":
        return Forecast(self.points[rows], self.log_costs[rows], self.mean[rows], self.variances[rows])


class Surrogate:
    """A chain of processes, one for each rung. The last rung is the end of training."""

    def __init__(self, encoding: Encoding, rungs: int, place: Place) -> None:
        self._encoding, self._place = encoding, place
        widths = [block.shape[1] for block in encoding.features(np.array([encoding.point({})]))]
        self._groups = np.repeat(np.arange(len(widths) + 1), [*widths, 1])
        self._processes = [Process(self._groups) for _ in range(rungs)]

    def fit(self, history: Sequence[Tried], scale: CostSpan, span: CostSpan, rng: np.random.Generator) -> np.ndarray:
        """Learn from trials of known cost, at least one of them scored. Returns the points of the front.

        `scale` spans the costs that are a feature of the processes, and `span` the costs that the front is over.
        """
        self._scale, self._span = scale, span
        self._points, self._log_costs = arrays(history)
        self._reached = np.array([len(tried.accuracies) for tried in history])
        self._latest = np.zeros(len(history))  # each trial's score at the last rung that it has reached
        features, final = self._features(self._points, self._log_costs), self._processes[-1]
        noise = _INCOMPLETE_NOISE * np.isnan(self._points).any(axis=1)
        for rung, process in enumerate(self._processes):
            rows = np.flatnonzero(self._reached > rung)
            accuracies, before = np.array([history[row].accuracies[rung] for row in rows.tolist()]), self._latest[rows]
            self._latest[rows] = process.fit(features[rows], accuracies, before, noise[rows], rng)
        # A lucky seed would set a level that no model can be expected to beat, so predictions set the levels.
        # `rows` and `before` are now those of the last rung: the finished trials.
        levels = final.predict(features[rows], before)[0]
        self._front = Front(self._place(self._points[rows], self._log_costs[rows]), levels, final.floor)

        def where(outcome: Outcome) -> np.ndarray:
            return np.flatnonzero([tried.outcome is outcome for tried in history])

        self._counts_quirks = False
        if len(self._processes) == 1 and len(stopped := where(Outcome.STOPPED)[-_UNSCORED:]):  # else its curve tells
            final.believe(features[stopped], self._latest[stopped], self._mean_below_front(self.of_trials(stopped)))
        if len(pending := where(Outcome.PENDING)):
            # Believing the prediction for a running trial leaves little to gain beside it.
            rows, levels = np.r_[rows, pending], np.r_[levels, self.of_trials(pending).mean]
            self._front = Front(self._place(self._points[rows], self._log_costs[rows]), levels, final.floor)
            for rung, process in enumerate(self._processes):
                if len(next_up := pending[self._reached[pending] == rung]):
                    known = features[next_up], self._latest[next_up]
                    process.believe(*known, process.predict(*known)[0])
        else:  # no prediction removes the quirks, so counting them would pile parallel trials on to one cost
            self._counts_quirks = True
        self._fit_failures(history, features)
        return np.array([history[row].point for row in rows[self._front.members] if history[row].inside])

    def _fit_failures(self, history: Sequence[Tried], features: np.ndarray) -> None:
        # A repeat that was pruned, or a failure that was run again, adds nothing to the model's own trial.
        settled = {tried.identity for tried in history if tried.inside and tried.outcome is not Outcome.FAILED}
        failed = [at for at, t in enumerate(history) if t.outcome is Outcome.FAILED and t.identity not in settled]
        ran = [at for at, tried in enumerate(history) if tried.outcome not in (Outcome.FAILED, Outcome.PENDING)]
        self._failure = None
        if failed := failed[-_UNSCORED:]:
            rows = [*ran[-3 * _UNSCORED :], *failed]
            process = GaussianProcessRegressor(AccuracyKernel.prior(self._groups), alpha=_FAILURE_NOISE, optimizer=None)
            self._failure = process.fit(_first_rung(features[rows]), np.isin(rows, failed).astype(float))

    def of_points(self, points: np.ndarray, log_costs: np.ndarray) -> Forecast:
        return self._forecast(points, log_costs, np.zeros(len(points), int), np.zeros(len(points)))

    def of_trials(self, rows: np.ndarray) -> Forecast:
        """Of unfinished trials, by their places in the history."""
        return self._forecast(self._points[rows], self._log_costs[rows], self._reached[rows], self._latest[rows])

    def _forecast(self, points: np.ndarray, log_costs: np.ndarray, reached: np.ndarray, latest: np.ndarray) -> Forecast:
        features, mean = self._features(points, log_costs), latest.copy()
        variances = np.zeros((len(points), len(self._processes)))
        for rung, process in enumerate(self._processes):
            if len(rows := np.flatnonzero(reached <= rung)):
                variances[rows] *= process.slope**2
                mean[rows], variances[rows, rung] = process.predict(features[rows], mean[rows])
                # With one run a model, the noise holds the seed's luck and the model's own quirks (what its
                # parameters do not predict): half of each. Quirks are gains, but a near copy of a tried model has
                # none of its own.
                quirks = process.kernel.noise / 2 if self._counts_quirks else 0
                novelty = np.minimum(cdist(features[rows], process.seen).min(axis=1) / _NEAR_COPY, 1)
                variances[rows, rung] += quirks * novelty**2
        return Forecast(points, log_costs, mean, variances)

    def gain(self, forecast: Forecast) -> np.ndarray:
        """The expected gain of the front from training each model to its end."""
        return self._gain(forecast, forecast.mean[:, None], forecast.std)[:, 0]

    def gain_rate(self, forecast: Forecast, efforts: np.ndarray) -> np.ndarray:
        """The best expected gain per effort, of training to some rung and on to the end only if that looks good.

        `efforts` is [models, rungs]: what it takes to reach each rung from where the model stands.
        """
        best = self.gain(forecast) / efforts[:, -1]
        for rung in range(efforts.shape[1] - 1):
            shown = forecast.variances[:, : rung + 1].sum(axis=1)
            hidden = np.sqrt(forecast.variances[:, rung + 1 :].sum(axis=1))
            gains = self._gain(forecast, forecast.mean[:, None] + np.sqrt(shown)[:, None] * _OUTCOMES, hidden)
            spent = efforts[:, rung, None] + _SLICES.cumsum() * (efforts[:, -1] - efforts[:, rung])[:, None]
            rates = ((gains * _SLICES).cumsum(axis=1) / spent).max(axis=1)
            best = np.where(shown > 0, np.maximum(best, rates), best)
        return best

    def chance(self, forecast: Forecast) -> np.ndarray:
        """Of ending on the front."""
        level = self._front.at(self._place(forecast.points, forecast.log_costs))
        return ndtr((forecast.mean - level) / np.sqrt(forecast.std**2 + self._processes[-1].kernel.noise))

    def _gain(self, forecast: Forecast, means: np.ndarray, std: np.ndarray) -> np.ndarray:
        """For [models, cases] of means. It is discounted where trials tend to fail."""
        # Accuracy is steep at the rare, lowest costs, which would undo their low weight.
        lowest = max(self._front.levels[1], self._front.at(np.array([self._span.common]))[0])
        worth = self._processes[-1].warp.slope(np.maximum(self._front.levels, lowest))
        places, cases = self._place(forecast.points, forecast.log_costs), means.shape[1]
        gain = self._front.expected_gain(places.repeat(cases), means.ravel(), std.repeat(cases), self._span, worth)
        if self._failure is None:
            return gain.reshape(means.shape)
        # A region that always fails stays unknown, so its gain stays high: the plain chance of success is too mild.
        failure = self._failure.predict(_first_rung(self._features(forecast.points, forecast.log_costs)))
        return gain.reshape(means.shape) * np.clip(1 - failure, 0.01, 1)[:, None] ** 4

    def _mean_below_front(self, forecast: Forecast) -> np.ndarray:
        """What to expect of models that are known only to be no better than the front: a truncated normal's mean."""
        lead = (forecast.mean - self._front.at(self._place(forecast.points, forecast.log_costs))) / forecast.std
        return forecast.mean - forecast.std * np.sqrt(2 / np.pi) / erfcx(lead / np.sqrt(2))

    def _features(self, points: np.ndarray, log_costs: np.ndarray) -> np.ndarray:
        position = (log_costs - self._scale.common) / (self._scale.highest - self._scale.common)
        return np.column_stack([*self._encoding.features(points), _COST_RANGE * (position - 0.5)])


def arrays(trials: Sequence[Tried]) -> tuple[np.ndarray, np.ndarray]:
    """Their points and their log costs."""
    return np.array([tried.point for tried in trials]), np.array([tried.log_cost for tried in trials])


def _first_rung(features: np.ndarray) -> np.ndarray:
    """As the kernel's inputs, with no score before."""
    return np.column_stack([np.zeros(len(features)), features])
