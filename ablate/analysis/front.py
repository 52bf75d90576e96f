"""The Pareto front of score against a cost. Every table, figure and command takes its front from here."""

import math
from collections import defaultdict
from collections.abc import Iterable
from itertools import compress

import moocore
import numpy as np

from ablate.analysis.costs import Cost, study_cost
from ablate.analysis.results import Result, results_of
from ablate.store.folder import Snapshot
from ablate.store.records import TrialRecord

Priced = list[tuple[float, Result]]


def front_by(cost: Cost, results: Iterable[Result]) -> Priced:
    """The complete results that no other on their own data set beats, with their costs, the cheapest first."""
    by_dataset: dict[str | None, Priced] = defaultdict(list)
    for result in results:
        if result.status == "complete" and (price := cost.of(result.record)) is not None:
            by_dataset[result.record.dataset].append((price, result))
    front: Priced = []
    for priced in by_dataset.values():
        points = np.array([(price, result.score) for price, result in priced], float)
        front += compress(priced, moocore.is_nondominated(points, maximise=[False, True], keep_weakly=True))
    return sorted(front, key=lambda pair: pair[0])


def front_trials(snapshot: Snapshot) -> list[TrialRecord]:
    """The complete trials on the run's own front, the cheapest first. Of an ablation: all those of the arms on it."""
    front = front_by(study_cost(snapshot), results_of(snapshot))
    return [trial for _, result in front for trial in result.trials if trial.status == "complete"]


def choices(cost: Cost, results: Iterable[Result]) -> Priced:
    """The front without its dearer twins: a model that only repeats a cheaper one's function is never the best."""
    cheapest: dict[str, tuple[float, Result]] = {}
    for price, result in front_by(cost, results):
        cheapest.setdefault(result.record.function_key, (price, result))
    return list(cheapest.values())


def front_progress(snapshot: Snapshot) -> list[tuple[float, float, int]]:
    """Each time a search's front grew: the training seconds spent, its hypervolume over today's, and the trial.

    The hypervolume is in log cost and score, from just past the dearest and the worst complete trials.
    """
    cost = study_cost(snapshot)
    ended = sorted((r for r in results_of(snapshot) if r.record.curve), key=lambda r: r.record.finished or math.inf)
    points = {r.id: (math.log(cost.of(r.record) or 1), -r.score) for r in ended if r.status == "complete"}
    if not points:
        return []
    corner = [max(values) + (0.1 * (max(values) - min(values)) or 1) for values in zip(*points.values(), strict=True)]
    front: list[Result] = []
    steps: list[tuple[float, float, int]] = []
    spent = 0.0
    for result in ended:
        spent += result.record.seconds
        front = [kept for _, kept in front_by(cost, [*front, result])]
        if any(kept is result for kept in front):
            steps.append((spent, moocore.hypervolume([points[r.id] for r in front], ref=corner), result.id))
    return [(seconds, volume / steps[-1][1], trial) for seconds, volume, trial in steps]
