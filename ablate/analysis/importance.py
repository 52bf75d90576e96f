"""Which factors of a search go with the score once cost is accounted for. See docs/statistics.md."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import fdtrc

from ablate.analysis.costs import study_cost
from ablate.analysis.stats.intervals import COST_ONLY
from ablate.analysis.stats.looks import DEFAULT_ALPHA
from ablate.analysis.trials import factor_value, in_study
from ablate.formatting import setting
from ablate.registry import KINDS, Entry
from ablate.store.folder import Snapshot

MATTERS, UNCLEAR, TOO_FEW = "matters", "no clear effect", "too few trials"
TRIALS_PER_VALUE = 4
FEWEST_SPARE_TRIALS = 8  # beyond the coefficients of the fit
LEAST_SHARE = 0.02  # in a large search, anything less is more likely a flaw of the fit than an effect
TRIALS_PER_KNOT, MOST_KNOTS = 100, 8
MOST_CATEGORIES = 4  # a number with more values than this is fitted as a curve


@dataclass(frozen=True)
class Importance:
    factor: str
    verdict: str
    share: float = math.nan  # of the variation that cost, and the factors listed before it that matter, leave
    p: float = math.nan
    best: str | None = None


def _twin_names(factor: str) -> dict[str, str]:
    """If the factor picks a registered part: one name for all that are registered as computing the same function."""
    entries: Mapping[str, Entry] = KINDS.get(factor.removeprefix("model."), {})
    functions = {name: entry.same_function_as or name for name, entry in entries.items()}
    twins = {name: [other for other in functions if functions[other] == functions[name]] for name in functions}
    return {name: " or ".join(names) for name, names in twins.items() if len(names) > 1}


def _merge_twins(value: Any, names: dict[str, str]) -> Any:
    """A list whose parts are then all the same is that one value."""
    if not isinstance(value, tuple):
        return names.get(value, value)
    merged = tuple(_merge_twins(part, names) for part in value)
    return merged[0] if len(set(merged)) == 1 else merged


def _powers(values: np.ndarray, degree: int) -> np.ndarray:
    return np.vander((values - values.mean()) / (values.std() or 1), degree + 1, increasing=True)


def _cost_curve(log_costs: np.ndarray) -> np.ndarray:
    """A cubic spline's columns, as supple as the trials can afford. With few it is a plain polynomial."""
    columns = _powers(log_costs, min(3, 1 + len(log_costs) // 15))
    knots = min(len(log_costs) // TRIALS_PER_KNOT, MOST_KNOTS)
    places = np.quantile(columns[:, 1], np.arange(1, knots + 1) / (knots + 1))
    return np.hstack([columns, (columns[:, 1:2] - places).clip(0) ** 3])


def _with_factor(known: np.ndarray, factor: np.ndarray, others: np.ndarray) -> np.ndarray:
    """A factor's effect on ranks changes with all else that moves them. Unfitted, that passes for other factors'."""
    crossed = (factor[:, :, None] * others[:, None]).reshape(len(factor), -1)
    affordable = len(known) >= TRIALS_PER_VALUE * (known.shape[1] + crossed.shape[1])
    return np.hstack([known, crossed if affordable else factor])


def _encode(values: list[Any]) -> tuple[np.ndarray, list[str]]:
    """A factor's columns in the fit, and for each trial the group of values that it belongs to."""
    if len(set(values)) > MOST_CATEGORIES and all(isinstance(value, int | float) for value in values):
        series = pd.Series(values)
        thirds = series.groupby(pd.cut(series.rank(), 3), observed=True)
        spans = zip(thirds.transform("min"), thirds.transform("max"), strict=True)
        labels = [" to ".join(dict.fromkeys(map(setting, span))) for span in spans]
        return _powers(series.rank().to_numpy(), 2)[:, 1:], labels
    labels = list(map(setting, values))
    return pd.get_dummies(labels, drop_first=True).to_numpy(float), labels


def _residuals(columns: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, int]:
    coefficients, _, rank, _ = np.linalg.lstsq(columns, target, rcond=1e-9)
    return target - columns @ coefficients, len(target) - int(rank)


def _test(factor: str, columns: np.ndarray, labels: list[str], known: np.ndarray, target: np.ndarray) -> Importance:
    """The F test of adding a factor's columns to those already `known`."""
    if len(target) < TRIALS_PER_VALUE * (columns.shape[1] + 1):
        return Importance(factor, TOO_FEW)
    before, spare_before = _residuals(known, target)
    after, spare = _residuals(np.hstack([known, columns]), target)
    if spare < FEWEST_SPARE_TRIALS:
        return Importance(factor, TOO_FEW)
    if spare == spare_before:
        return Importance(factor, "cannot be told apart from cost or other factors")
    unexplained, left = float(before @ before), max(float(after @ after), 1e-12)
    if unexplained < 1e-9:
        return Importance(factor, UNCLEAR, 0.0, 1.0)
    f = max(0.0, unexplained - left) / (spare_before - spare) / (left / spare)
    share = max(0.0, 1 - (left / spare) / (unexplained / spare_before))
    best = str(pd.Series(before).groupby(labels).mean().idxmax())
    return Importance(factor, UNCLEAR, share, float(fdtrc(spare_before - spare, spare, f)), best)


def factor_importance(snapshot: Snapshot) -> list[Importance]:
    """The factors that matter, in the order found, and then the others."""
    cost = study_cost(snapshot)
    complete = [record for record in in_study(snapshot) if record.status == "complete"]
    # Twins on one seed are one experiment, not two.
    trials = list({(r.function_key, r.seed): r for r in sorted(complete, key=lambda r: -(cost.of(r) or 0))}.values())
    untested, waiting = [], {}
    for factor in snapshot.manifest.factors:
        values = [factor_value(record, factor) for record in trials]
        tried = {factor_value(record, factor) for record in complete}
        if names := _twin_names(factor):
            values = [_merge_twins(value, names) for value in values]
        if len(set(values)) > 1:
            waiting[factor] = _encode(values)
        else:
            untested.append(Importance(factor, COST_ONLY if len(tried) > 1 else TOO_FEW))
    if not waiting:
        return untested

    # Ranks, since one collapsed run must not dominate.
    target = pd.Series([record.scores[snapshot.manifest.metric] for record in trials]).rank().to_numpy()
    known = plain = _cost_curve(np.log([cost.of(record) or 1 for record in trials]))
    found: list[Importance] = []
    while True:
        tests = [_test(factor, *encoded, known, target) for factor, encoded in waiting.items()]
        tests.sort(key=lambda test: (math.isnan(test.p), test.p, -test.share))
        if not tests or not tests[0].p * len(tests) < DEFAULT_ALPHA or tests[0].share < LEAST_SHARE:
            return [*found, *(replace(test, best=None) for test in tests), *untested]
        found.append(replace(tests[0], verdict=MATTERS))
        columns = waiting.pop(tests[0].factor)[0]
        known, plain = _with_factor(known, columns, plain), np.hstack([plain, columns])
