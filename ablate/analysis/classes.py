"""A model's predictions on validation: image by image, and class by class."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from ablate.errors import InputError
from ablate.store.folder import Snapshot
from ablate.store.records import TrialRecord

MOST_SHOWN = 20  # classes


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
    if not files or not (truth := files.truth(snapshot.manifest.data.fingerprint)):
        return None
    found = [each.predicted for r in trials if r.status == "complete" and (each := files.of(r.trial, "val"))]
    if not found:
        return None
    labels, predicted = np.tile(truth.labels, len(found)), np.concatenate(found)
    totals = np.bincount(labels, minlength=len(names))
    shown = np.arange(len(names))
    if len(names) > MOST_SHOWN:
        recalls = np.bincount(labels, labels == predicted, len(names)) / totals.clip(1) + (totals == 0)
        shown = np.argsort(recalls, kind="stable")[:MOST_SHOWN]
    place, side = np.full(len(names), len(shown)), len(shown) + 1
    place[shown] = np.arange(len(shown))
    counts = np.bincount(place[labels] * side + place[predicted], minlength=side**2).reshape(side, side)
    never = np.flatnonzero((totals > 0) & (np.bincount(predicted, minlength=len(names)) == 0))
    rows = counts[:-1, : len(shown) + (len(names) > MOST_SHOWN)].tolist()
    return Confusion([names[at] for at in shown], rows, len(found), [names[at] for at in never])


def predictions_frame(snapshot: Snapshot, trial: int, split: str) -> pd.DataFrame:
    if split not in ("val", "test"):
        raise InputError(f"split is {split!r}; expected val or test")
    if not (record := next((record for record in snapshot.records if record.trial == trial), None)):
        raise InputError(f"there is no trial {trial!r}")
    if record.status != "complete":
        raise InputError(f"trial {trial} is {record.status}, and only a complete one has predictions")
    if not (fingerprint := record.test_fingerprint if split == "test" else snapshot.manifest.data.fingerprint):
        raise InputError(f"trial {trial} was not scored on the test split; only those of `ablate confirm` are")
    files = snapshot.predictions
    if not (files and (truth := files.truth(fingerprint)) and (found := files.of(record.trial, split))):
        raise InputError(f"trial {trial} has no predictions: they were deleted, or it is from ablate 0.1.0")
    names = np.array(snapshot.manifest.data.classes, object)
    columns = {"label": names[truth.labels], "predicted": names[found.predicted]}
    columns |= {"correct": truth.labels == found.predicted, "probability": found.probability.astype(float)}
    return pd.DataFrame(columns | ({} if truth.groups is None else {"group": truth.groups}))
