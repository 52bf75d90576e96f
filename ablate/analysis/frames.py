"""A run's trials, one to a row: as a DataFrame, and as trials.csv."""

from typing import Any

import pandas as pd

from ablate.analysis.costs import study_latency
from ablate.analysis.front import front_trials
from ablate.analysis.trials import factor_value, in_study
from ablate.formatting import to_csv
from ablate.store.folder import Snapshot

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
    manifest = snapshot.manifest
    front = {record.trial for record in front_trials(snapshot)}
    has_arms, latency = manifest.kind == "ablation", study_latency(snapshot)
    rows = [
        [
            *(r.trial, r.status, r.accuracy, r.scores.get(manifest.metric), r.flops, r.params, r.seed),
            *(len(r.curve), round(r.seconds, 3), r.trial in front),
            *([latency.of(r)] if latency else []),
            *([r.arm] if has_arms else []),
            *(factor_value(r, key) for key in manifest.factors),
            r.reason,
        ]
        for r in in_study(snapshot)
    ]
    return [*COLUMNS, *["latency_ms"] * bool(latency), *["arm"] * has_arms, *manifest.factors, "reason"], rows


def trials_frame(snapshot: Snapshot) -> pd.DataFrame:
    """One row per trial of the study itself: tuning and confirmation trials are left out."""
    columns, rows = _columns_and_rows(snapshot)
    return pd.DataFrame(rows, columns=columns).astype(COLUMNS)


def front_frame(snapshot: Snapshot) -> pd.DataFrame:
    """The rows of `trials_frame` that are on the front, the cheapest first."""
    order = [record.trial for record in front_trials(snapshot)]
    return trials_frame(snapshot).set_index("trial", drop=False).loc[order].reset_index(drop=True)


def trials_csv(snapshot: Snapshot) -> str:
    return to_csv(*_columns_and_rows(snapshot))
