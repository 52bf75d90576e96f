"""Early stopping that knows the front.

A trial is stopped once it is unlikely to end above the best finished model that costs no more. Where it will end is
predicted from finished trials of its own kind alone, so a slow starter is judged by how slow starters end. The rule
has no state but the records.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtr

from ablate.analysis.costs import STUDY_COST
from ablate.store.records import TrialRecord

LEAST_EXAMPLES = 4
LEAST_CHANCE = 0.2
LEAST_SPREAD = 0.002  # of score: a few examples can fall on a line by luck


@dataclass(frozen=True)
class Curve:
    kind: Hashable  # trials of one kind learn at a similar pace
    cost: float
    scores: Sequence[float]  # by epoch


def chance_of_front(trial: Curve, finished: Sequence[Curve]) -> tuple[float, float]:
    """The chance that `trial` ends above every finished model of no greater cost, and the score to beat."""
    bar = max((other.scores[-1] for other in finished if other.cost <= trial.cost), default=0.0)
    kin = [other.scores for other in finished if other.kind == trial.kind]
    epoch, now = len(trial.scores) - 1, trial.scores[-1]
    if len(kin) < LEAST_EXAMPLES or now >= bar:
        return 1.0, bar
    # A line from this epoch's score to the last one's, with its prediction interval.
    early, final = np.array([curve[epoch] for curve in kin]), np.array([curve[-1] for curve in kin])
    offsets, distance = early - early.mean(), now - early.mean()
    scatter = max(float(offsets @ offsets), 1e-12)
    slope = float(np.clip(offsets @ final / scatter, 0, 1))
    residuals = final - final.mean() - slope * offsets
    spread = max(np.sqrt(residuals @ residuals / (len(kin) - 2)), LEAST_SPREAD)
    error = spread * np.sqrt(1 + 1 / len(kin) + distance**2 / scatter)
    return float(stdtr(len(kin) - 2, (final.mean() + slope * distance - bar) / error)), bar


def _curve(record: TrialRecord, metric: str) -> Curve:
    kind = next(iter(record.traits.values())), record.train["epochs"], record.model["weights"]
    return Curve(kind, STUDY_COST.of(record) or 0, [epoch.scores[metric] for epoch in record.curve])


def reason_to_stop(trial: TrialRecord, records: Iterable[TrialRecord], metric: str) -> str | None:
    finished = [_curve(record, metric) for record in records if record.status == "complete"]
    chance, bar = chance_of_front(_curve(trial, metric), finished)
    if chance >= LEAST_CHANCE:
        return None
    return f"after epoch {len(trial.curve)}, a {chance:.0%} chance of beating {bar:.1%} from a model of no greater cost"
