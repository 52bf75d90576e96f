"""A run's trials as an Optuna study, for notebooks. It needs neither Ray nor torch."""

from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from ablate.analysis.costs import study_cost
from ablate.analysis.trials import factor_value, in_study
from ablate.store.folder import Snapshot
from ablate.store.records import TrialRecord
from ablate.study.space import Point, encode

DIRECTIONS = [StudyDirection.MAXIMIZE, StudyDirection.MINIMIZE]


def frozen_trial(
    record: TrialRecord, values: list[float] | None, point: Point, distributions: dict[str, BaseDistribution]
) -> FrozenTrial:
    """Only a complete trial has values. The rest are pruned: TPE would go on suggesting a point that failed."""
    return optuna.trial.create_trial(
        state=TrialState.COMPLETE if values else TrialState.PRUNED,
        values=values,
        params=point,
        distributions={name: distributions[name] for name in point},
        user_attrs={"trial": record.trial, "status": record.status, "stopped": record.status == "stopped"},
        system_attrs={"NSGAIISampler:generation": 0},  # or NSGA-II would not breed from earlier launches
    )


def _spanning(values: list[Any]) -> BaseDistribution:
    if all(type(value) is int for value in values):
        return IntDistribution(min(values), max(values))
    if all(type(value) in (int, float) for value in values):
        return FloatDistribution(min(values), max(values), log=0 < 10 * min(values) <= max(values))
    return CategoricalDistribution(list(dict.fromkeys(values)))


def optuna_study(snapshot: Snapshot) -> optuna.Study:
    """Its parameters are the factors, each over the values that the trials took."""
    records, keys = [r for r in in_study(snapshot) if r.ended], snapshot.manifest.factors
    metric, cost = snapshot.manifest.metric, study_cost(snapshot)
    points = [{key: encode(factor_value(record, key)) for key in keys} for record in records]
    distributions = {key: _spanning([point[key] for point in points]) for key in keys if points}
    study = optuna.create_study(study_name=snapshot.manifest.name, directions=DIRECTIONS)
    study.add_trials(
        frozen_trial(r, [r.scores[metric], cost.of(r) or 0] if r.status == "complete" else None, point, distributions)
        for r, point in zip(records, points, strict=True)
    )
    return study
