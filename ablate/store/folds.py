"""With `data.folds`, each fold is a trial with a record. Schedulers and tables see a seed's folds as one record."""

from collections.abc import Iterable, Sequence
from statistics import fmean

from ablate.store.records import Epoch, Manifest, Scores, Status, TrialRecord

PRECEDENCE: tuple[Status, ...] = ("running", "failed", "diverged", "stopped", "paused", "complete")


def _mean(scores: Sequence[Scores]) -> Scores:
    return {metric: fmean(each[metric] for each in scores) for metric in scores[0] if all(metric in s for s in scores)}


def as_fold(whole: TrialRecord, fold: int, trial: int) -> TrialRecord:
    """A fold that has not begun. `whole` may have been joined from others that have."""
    begun = ("status", "reason", "curve", "scores", "test_scores", "other_test_scores", "files", "finished", "folds")
    fresh = {name: TrialRecord.model_fields[name].get_default() for name in begun}
    name = f"{trial:03d}-{whole.name.partition('-')[2]}-fold{fold}"
    return whole.model_copy(update=fresh | {"trial": trial, "fold": fold, "name": name})


def joined(folds: Iterable[TrialRecord], count: int) -> TrialRecord:
    """It has the first fold's number, the folds' mean scores and their summed time. It is never written."""
    parts = sorted(folds, key=lambda record: record.fold or 0)
    first, whole = parts[0], len(parts) == count
    status = min((record.status for record in parts), key=PRECEDENCE.index) if whole else "running"
    curve = [
        Epoch(
            epoch=epochs[0].epoch,
            loss=fmean(epoch.loss for epoch in epochs),
            seconds=sum(epoch.seconds for epoch in epochs),
            scores=_mean([epoch.scores for epoch in epochs]),
        )
        for epochs in zip(*(record.curve for record in parts), strict=False)
        if whole
    ]
    has_scores = status in ("complete", "stopped")
    tests = [name for name in first.other_test_scores if all(name in record.other_test_scores for record in parts)]
    return first.model_copy(
        update={
            "name": first.name.removesuffix(f"-fold{first.fold}"),
            "fold": None,
            "folds": parts,
            "status": status,
            "reason": next((f"fold {r.fold}: {r.reason}" for r in parts if r.status == status and r.reason), None),
            "curve": curve,
            "scores": _mean([record.scores for record in parts]) if has_scores else {},
            "test_scores": _mean([record.test_scores for record in parts]) if has_scores else {},
            "other_test_scores": {name: _mean([r.other_test_scores[name] for r in parts]) for name in tests if whole},
            "files": first.files if whole and all(record.files for record in parts) else {},
            "finished": max(record.finished or 0 for record in parts) if status not in ("running", "paused") else None,
        }
    )


def with_folds_joined(manifest: Manifest, records: Iterable[TrialRecord]) -> list[TrialRecord]:
    """In the order of their first folds. Any other record stays as it is."""
    groups: dict[object, list[TrialRecord]] = {}
    for r in records:
        groups.setdefault(r.trial if r.fold is None else (r.phase, r.key, r.seed, r.test_fingerprint), []).append(r)
    return [
        first if first.fold is None else joined([first, *others], len(manifest.on(first.dataset).data.folds))
        for first, *others in groups.values()
    ]
