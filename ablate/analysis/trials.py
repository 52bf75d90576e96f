"""The trials of a study as a table, and their Pareto front. Light to import: the runner calls it after each trial."""

import csv
import io
import json
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

import moocore
import numpy as np
import pandas as pd

from ablate.store.folder import Snapshot
from ablate.store.records import Phase, TrialRecord
from ablate.study.reading import value_at

COLUMNS = {
    "trial": "int64",
    "status": str,
    "accuracy": "float64",
    "flops": "int64",
    "params": "int64",
    "seed": "int64",
    "epochs": "int64",
    "seconds": "float64",
    "pareto": bool,
}


def in_phase(snapshot: Snapshot, phase: Phase = "main") -> list[TrialRecord]:
    return [record for record in snapshot.records if record.phase == phase]


def by_key(records: Iterable[TrialRecord]) -> defaultdict[str, list[TrialRecord]]:
    groups = defaultdict(list)
    for record in records:
        groups[record.key].append(record)
    return groups


def arm_trials(snapshot: Snapshot) -> defaultdict[str, list[TrialRecord]]:
    """The trials that an ablation compares, by their arm's key."""
    keys, seeds = {arm.key for arm in snapshot.manifest.arms}, set(snapshot.manifest.seeds)
    return by_key(record for record in in_phase(snapshot) if record.key in keys and record.seed in seeds)


def accuracies(records: Iterable[TrialRecord]) -> list[float]:
    return [record.accuracy for record in records if record.status == "complete" and record.accuracy is not None]


def hashable(value: Any) -> Any:
    if isinstance(value, dict):
        return json.dumps(value, sort_keys=True)
    return tuple(map(hashable, value)) if isinstance(value, list | tuple) else value


def factor_value(record: TrialRecord, key: str) -> Any:
    """A trial's value for a dotted key, even one that became a factor after the trial ran. Lists become tuples."""
    if key in record.factors:
        return hashable(record.factors[key])
    return hashable(value_at({"model": record.model, "train": record.train}, key))


def on_front(costs: Sequence[float], scores: Sequence[float]) -> list[bool]:
    """Whether no other point is as cheap and as accurate, and better in one of the two."""
    if not costs:
        return []
    points = np.column_stack([costs, scores]).astype(float)
    return moocore.is_nondominated(points, maximise=[False, True], keep_weakly=True).tolist()


def front_records(snapshot: Snapshot) -> list[TrialRecord]:
    """The complete trials on the front, by rising FLOPs. In an ablation: all those of the arms whose mean is on it."""
    if snapshot.manifest.kind == "ablation":
        # The mean of the seeds that survived would flatter an arm that diverged.
        groups = [g for g in arm_trials(snapshot).values() if all(record.status != "diverged" for record in g)]
    else:
        groups = [[record] for record in in_phase(snapshot)]
    groups = [group for group in groups if accuracies(group)]
    kept = on_front([group[0].flops for group in groups], [fmean(accuracies(group)) for group in groups])
    front = [r for group, keep in zip(groups, kept, strict=True) if keep for r in group if r.status == "complete"]
    return sorted(front, key=lambda record: (record.flops, record.trial))


def _columns_and_rows(snapshot: Snapshot) -> tuple[list[str], list[list[Any]]]:
    manifest = snapshot.manifest
    front = {record.trial for record in front_records(snapshot)}
    has_arms = manifest.kind == "ablation"
    rows = [
        [
            *(r.trial, r.status, r.accuracy, r.flops, r.params, r.seed, len(r.curve), round(r.seconds, 3)),
            r.trial in front,
            *([r.arm] if has_arms else []),
            *(factor_value(r, key) for key in manifest.factors),
            r.reason,
        ]
        for r in in_phase(snapshot)
    ]
    return [*COLUMNS, *(["arm"] if has_arms else []), *manifest.factors, "reason"], rows


def trials_frame(snapshot: Snapshot) -> pd.DataFrame:
    """One row per trial of the study itself: tuning and confirmation trials are left out."""
    columns, rows = _columns_and_rows(snapshot)
    return pd.DataFrame(rows, columns=columns).astype(COLUMNS)


def front_frame(snapshot: Snapshot) -> pd.DataFrame:
    """The rows of `trials_frame` that are on the front, by rising FLOPs."""
    trials = trials_frame(snapshot)
    return trials[trials["pareto"]].sort_values(["flops", "trial"], ignore_index=True)


def _csv_cell(value: Any) -> Any:
    if isinstance(value, tuple):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"  # or a spreadsheet would run it as a formula
    return None if isinstance(value, float) and math.isnan(value) else value


def to_csv(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    for row in (columns, *rows):
        # A bare carriage return is not quoted by every Python, and would start a row of its own.
        writer.writerow(cell.replace("\r", "\n") if isinstance(cell, str) else cell for cell in map(_csv_cell, row))
    return text.getvalue()


def trials_csv(snapshot: Snapshot) -> str:
    return to_csv(*_columns_and_rows(snapshot))
