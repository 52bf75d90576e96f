"""A model's predictions on validation: image by image, and class by class."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from ablate.errors import InputError
from ablate.store.folder import Snapshot
from ablate.store.predictions import RecordedPredictions
from ablate.store.records import TrialRecord

MOST_SHOWN = 20  # classes
FEW = 10  # validation images of a class
NEARLY_PERFECT = 3  # times the p-value of a model that makes no mistake


@dataclass(frozen=True)
class Confusion:
    """Summed over seeds. Of many classes it has those of the lowest recall, and a last column for all others."""

    classes: list[str]
    counts: list[list[int]]  # a row for each true class, a column for each predicted one
    seeds: int
    never_predicted: list[str]  # of all classes

    @property
    def recalls(self) -> list[float]:
        return [row[at] / sum(row) if sum(row) else np.nan for at, row in enumerate(self.counts)]


def confusion_of(snapshot: Snapshot, trials: list[TrialRecord]) -> Confusion | None:
    files, names = snapshot.predictions, snapshot.manifest.data.classes
    if not files or not (truth := files.labels(fingerprint := snapshot.manifest.data.fingerprint)):
        return None
    complete = (RecordedPredictions.of(record, "val", fingerprint) for record in trials if record.status == "complete")
    found = [each.predicted for each in map(files.of, complete) if each]
    if not found:
        return None
    labels, predicted = np.tile(truth.labels, len(found)), np.concatenate(found)
    totals = np.bincount(labels, minlength=len(names))
    shown = np.arange(len(names))
    if len(names) > MOST_SHOWN:
        recalls = np.where(totals, np.bincount(labels, labels == predicted, len(names)) / totals.clip(1), 1)
        shown = np.argsort(recalls, kind="stable")[:MOST_SHOWN]
    place, side = np.full(len(names), len(shown)), len(shown) + 1
    place[shown] = np.arange(len(shown))
    counts = np.bincount(place[labels] * side + place[predicted], minlength=side**2).reshape(side, side)
    never = np.flatnonzero((totals > 0) & (np.bincount(predicted, minlength=len(names)) == 0))
    rows = (counts[:-1] if len(names) > MOST_SHOWN else counts[:-1, :-1]).tolist()
    return Confusion([names[at] for at in shown], rows, len(found), [names[at] for at in never])


def beats_shuffling(snapshot: Snapshot, trials: list[TrialRecord], alpha: float, among: int) -> bool:
    """Whether each trial finds some class more often than its answers would in random order, by Fisher's exact test.

    Few images allow few p-values, so the correction for being `among` many stops short of the least of them.
    """
    from scipy.stats import hypergeom  # which is slow to import

    files, fingerprint = snapshot.predictions, snapshot.manifest.data.fingerprint
    if not files or not (truth := files.labels(fingerprint)):
        return False
    rows = np.arange(len(truth.labels))
    if truth.groups is not None:  # a group's images of one class count as one
        rows = np.unique(np.stack([truth.groups, truth.labels]), axis=1, return_index=True)[1]
    labels, classes = truth.labels[rows], len(snapshot.manifest.data.classes)
    totals = np.bincount(labels, minlength=classes)
    tests = present if (present := np.count_nonzero(totals)) > 2 else 1

    def p_value(predicted: np.ndarray) -> float:
        hits, said = (np.bincount(values, minlength=classes) for values in (labels[labels == predicted], predicted))
        return float(hypergeom.sf(hits - 1, len(labels), totals, said).min() * tests)

    level = max(alpha / among, min(alpha, NEARLY_PERFECT * p_value(labels)))
    found = (files.of(RecordedPredictions.of(r, "val", fingerprint)) for r in trials if r.status == "complete")
    return all(each and p_value(each.predicted[rows]) <= level for each in found)


def predictions_frame(snapshot: Snapshot, trial: int, split: str) -> pd.DataFrame:
    if split not in ("val", "test"):
        raise InputError(f"split is {split!r}; expected val or test")
    if not (record := next((record for record in snapshot.records if record.trial == trial), None)):
        raise InputError(f"there is no trial {trial!r}")
    if record.status != "complete":
        raise InputError(f"trial {trial} is {record.status}, and only a complete one has predictions")
    if not (fingerprint := record.test_fingerprint if split == "test" else snapshot.manifest.data.fingerprint):
        raise InputError(f"trial {trial} was not scored on the test split; only those of `ablate confirm` are")
    files, expected = snapshot.predictions, RecordedPredictions.of(record, split, fingerprint)
    if not (files and (truth := files.labels(fingerprint)) and (found := files.of(expected))):
        command = "confirm" if record.phase == "confirm" else "run"
        again = f"they are missing or damaged, and `ablate {command}` makes them again"
        why = again if "predictions" in record.files else "it is from ablate 0.1.0"
        raise InputError(f"trial {trial} has no predictions: {why}")
    names = np.array(snapshot.manifest.data.classes, object)
    columns = {"label": names[truth.labels], "predicted": names[found.predicted]}
    columns |= {"correct": truth.labels == found.predicted, "probability": found.probability.astype(float)}
    return pd.DataFrame(columns | ({} if truth.groups is None else {"group": truth.groups}))
