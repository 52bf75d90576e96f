"""A run's trials, one to a row: as a DataFrame, and as trials.csv."""

from collections.abc import Callable
from typing import Any

import pandas as pd

from ablate.analysis.costs import study_latency
from ablate.analysis.front import front_trials
from ablate.analysis.trials import factor_value, in_study, unjoined
from ablate.formatting import to_csv
from ablate.store.folder import Snapshot
from ablate.store.records import TrialRecord

COLUMNS = {
    "trial": "int64",
    "status": str,
    "accuracy": "float64",
    "score": "float64",
    "flops": "int64",
    "params": "int64",
    "seed": "int64",
    "epochs": "int64",
    "seconds": "float64",
    "pareto": bool,
}


def _columns_and_rows(snapshot: Snapshot) -> tuple[list[str], list[list[Any]]]:
    manifest, latency = snapshot.manifest, study_latency(snapshot)
    records, front = unjoined(in_study(snapshot)), {record.trial for record in unjoined(front_trials(snapshot))}
    others: dict[str, Callable[[TrialRecord], Any]] = {}
    if latency:
        others["latency_ms"] = latency.of
        others["latency_runtime"] = lambda record: manifest.latency_runtime
    if manifest.kind == "ablation":
        others["arm"] = lambda record: record.arm
    if any(record.fold is not None for record in records):
        others["fold"] = lambda record: record.fold
    rows = [
        [
            *(r.trial, r.status, r.accuracy, r.scores.get(manifest.metric), r.flops, r.params, r.seed),
            *(len(r.curve), round(r.seconds, 3), r.trial in front),
            *(value(r) for value in others.values()),
            *(factor_value(r, key) for key in manifest.factors),
            r.reason,
        ]
        for r in records
    ]
    return [*COLUMNS, *others, *manifest.factors, "reason"], rows


def trials_frame(snapshot: Snapshot) -> pd.DataFrame:
    """One row per trial of the study itself: tuning and confirmation trials are left out."""
    columns, rows = _columns_and_rows(snapshot)
    return pd.DataFrame(rows, columns=columns).astype(COLUMNS)


def front_frame(snapshot: Snapshot) -> pd.DataFrame:
    """The rows of `trials_frame` that are on the front, the cheapest first."""
    order = [record.trial for record in unjoined(front_trials(snapshot))]
    return trials_frame(snapshot).set_index("trial", drop=False).loc[order].reset_index(drop=True)


def trials_csv(snapshot: Snapshot) -> str:
    return to_csv(*_columns_and_rows(snapshot))
