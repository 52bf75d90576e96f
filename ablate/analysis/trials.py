"""Which of a run's records answer its study file."""

import json
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from ablate.analysis.costs import study_latency
from ablate.errors import InputError
from ablate.store.folder import Snapshot
from ablate.store.folds import with_folds_joined
from ablate.store.records import Phase, TrialRecord
from ablate.study.reading import value_at


def in_study(snapshot: Snapshot, phase: Phase = "main") -> list[TrialRecord]:
    """The trials that the study file, as last launched, holds, under its present factors and names for arms.

    The folds of one seed are one record here, whose `parts` they are.
    """
    return with_folds_joined(snapshot.manifest, _held(snapshot, phase))


def unjoined(records: Iterable[TrialRecord]) -> list[TrialRecord]:
    """As they are stored, with each fold on its own."""
    return [part for record in records for part in record.parts]


def _held(snapshot: Snapshot, phase: Phase) -> list[TrialRecord]:
    manifest = snapshot.manifest
    records = [record for record in snapshot.records if record.phase == phase]
    if phase == "confirm":
        return [r for r in records if r.test_fingerprint == manifest.on(r.dataset).test_fingerprint]
    outside = set(manifest.outside)
    records = [record for record in records if record.trial not in outside]
    if phase == "tune":
        return records
    if manifest.kind == "search":
        moved, limit = manifest.moved, (manifest.study.get("search") or {}).get("max_latency")
        if limit and (latency := study_latency(snapshot)):  # `ablate latency` may have timed them again since
            records = [record for record in records if (latency.of(record) or 0) <= limit]
        return [r.model_copy(update={"factors": moved[r.trial]}) if r.trial in moved else r for r in records]
    # Of arms that share their trials, the baseline or else the first names them.
    arms = sorted((arm for arm in manifest.arms if not arm.pending), key=lambda arm: not arm.baseline)
    labels = {arm.key: {"arm": arm.name, "factors": arm.factors} for arm in reversed(arms)}
    return [record.model_copy(update=labels[record.key]) for record in records if record.key in labels]


def complete_trial(snapshot: Snapshot, trial: int) -> TrialRecord:
    """One that the user has named, by the number of any of its folds."""
    record = next((record for record in in_study(snapshot) if trial in (p.trial for p in record.parts)), None)
    if not record or record.status != "complete":
        state = record.status if record else "not in the study"
        raise InputError(f"trial {trial} is {state}; only a complete one can be chosen")
    return record


def by_key(records: Iterable[TrialRecord]) -> defaultdict[str, list[TrialRecord]]:
    groups = defaultdict(list)
    for record in records:
        groups[record.key].append(record)
    return groups


def arm_trials(snapshot: Snapshot) -> dict[str, list[TrialRecord]]:
    """The trials that an ablation compares, by their arm's name."""
    trials = by_key(in_study(snapshot))
    return {arm.name: [] if arm.pending else trials[arm.key] for arm in snapshot.manifest.arms}


def hashable(value: Any) -> Any:
    if isinstance(value, dict):
        return json.dumps(value, sort_keys=True)
    return tuple(map(hashable, value)) if isinstance(value, list | tuple) else value


def factor_value(record: TrialRecord, key: str) -> Any:
    """A trial's value for a dotted key, even one that became a factor after the trial ran. Lists become tuples."""
    if key in record.factors:
        return hashable(record.factors[key])
    return hashable(value_at({"model": record.model, "train": record.train}, key))
