"""A model's predictions on validation: image by image, and class by class."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from ablate.errors import InputError
from ablate.store.folder import Snapshot
from ablate.store.predictions import RecordedPredictions, SplitLabels, other_test_split
from ablate.store.records import Manifest, TrialRecord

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


def _on_validation(snapshot: Snapshot, record: TrialRecord) -> tuple[SplitLabels, np.ndarray] | None:
    """The truth and the predicted classes, fold after fold. None if a file is lost."""
    files, data = snapshot.predictions, snapshot.manifest.on(record.dataset).data
    truths, predicted = [], []
    for part in record.parts:
        expected = RecordedPredictions.of(part, "val", data.val_fingerprint(part.fold))
        if not (files and (truth := files.labels(expected.fingerprint)) and (found := files.of(expected))):
            return None
        truths.append(truth)
        predicted.append(found.predicted)
    groups = [truth.groups for truth in truths if truth.groups is not None]
    labels = np.concatenate([truth.labels for truth in truths])
    return SplitLabels(labels, np.concatenate(groups) if groups else None), np.concatenate(predicted)


def confusion_of(snapshot: Snapshot, trials: list[TrialRecord]) -> Confusion | None:
    """Of trials that differ in seed alone."""
    found = [each for record in trials if record.status == "complete" and (each := _on_validation(snapshot, record))]
    if not found:
        return None
    names = snapshot.manifest.on(trials[0].dataset).data.classes
    labels = np.concatenate([truth.labels for truth, _ in found])
    predicted = np.concatenate([classes for _, classes in found])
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

    complete = [record for record in trials if record.status == "complete"]
    found = [each for record in complete if (each := _on_validation(snapshot, record))]
    if not found or len(found) < len(complete):
        return False
    truth = found[0][0]
    rows = np.arange(len(truth.labels))
    if truth.groups is not None:  # a group's images of one class count as one
        rows = np.unique(np.stack([truth.groups, truth.labels]), axis=1, return_index=True)[1]
    labels, classes = truth.labels[rows], len(snapshot.manifest.on(trials[0].dataset).data.classes)
    totals = np.bincount(labels, minlength=classes)
    tests = present if (present := np.count_nonzero(totals)) > 2 else 1

    def p_value(predicted: np.ndarray) -> float:
        hits, said = (np.bincount(values, minlength=classes) for values in (labels[labels == predicted], predicted))
        return float(hypergeom.sf(hits - 1, len(labels), totals, said).min() * tests)

    level = max(alpha / among, min(alpha, NEARLY_PERFECT * p_value(labels)))
    return all(p_value(predicted[rows]) <= level for _, predicted in found)


def predictions_frame(snapshot: Snapshot, trial: int, split: str) -> pd.DataFrame:
    """With folds, `trial` is one fold's, and its validation images are those that the fold holds out."""
    if not (record := next((record for record in snapshot.records if record.trial == trial), None)):
        raise InputError(f"there is no trial {trial!r}")
    manifest = snapshot.manifest.on(record.dataset)
    expected = _recorded(manifest, record, split)
    files = snapshot.predictions
    if not (files and (truth := files.labels(expected.fingerprint)) and (found := files.of(expected))):
        command = "confirm" if record.phase == "confirm" else "run"
        again = f"they are missing or damaged, and `ablate {command}` makes them again"
        why = again if "predictions" in record.files else "it is from ablate 0.1.0"
        raise InputError(f"trial {trial} has no predictions: {why}")
    classes = np.array(manifest.data.classes, object)
    columns = {
        "label": classes[truth.labels],
        "predicted": classes[found.predicted],
        "correct": truth.labels == found.predicted,
        "probability": found.probability.astype(float),
        "group": truth.groups if truth.group_names is None else truth.group_names,
        "path": truth.names,
        "fold": record.fold,
    }
    if found.probabilities is not None:
        columns |= dict(zip("probability_" + classes, found.probabilities.T.astype(float), strict=True))
    return pd.DataFrame({name: values for name, values in columns.items() if values is not None})


def _recorded(manifest: Manifest, record: TrialRecord, split: str) -> RecordedPredictions:
    if split not in (known := ["val", "test", *manifest.study["data"].get("tests", {})]):
        raise InputError(f"split is {split!r}; expected {', '.join(known[:-1])} or {known[-1]}")
    if record.status != "complete":
        raise InputError(f"trial {record.trial} is {record.status}, and only a complete one has predictions")
    if split == "val":
        return RecordedPredictions.of(record, split, manifest.data.val_fingerprint(record.fold))
    if split == "test" and record.test_fingerprint:
        return RecordedPredictions.of(record, split, record.test_fingerprint)
    if (fingerprint := manifest.other_tests.get(split, "")) in record.other_test_scores:
        return RecordedPredictions.of(record, other_test_split(fingerprint), fingerprint)
    what = "the test split" if split == "test" else f"the test set {split}, as it is now"
    raise InputError(f"trial {record.trial} was not scored on {what}; only those of `ablate confirm` are")
