"""What each trial said of each image. An image takes 8 bytes a trial, however many classes there are."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np
import safetensors.numpy

from ablate.store.files import digest_of, write_atomically
from ablate.store.records import TrialRecord


@dataclass(frozen=True, eq=False)
class Predictions:
    """One value per image of a split, in the split's order."""

    predicted: np.ndarray  # the class
    probability: np.ndarray  # of that class
    auc: np.ndarray  # values whose mean is the AUC, which could not be had from the other two; empty if not wanted


@dataclass(frozen=True, eq=False)
class SplitLabels:
    labels: np.ndarray
    groups: np.ndarray | None = None


def encode(splits: dict[str, Predictions]) -> bytes:
    arrays = {}
    for split, each in splits.items():
        arrays[f"{split}.predicted"] = each.predicted.astype(np.min_scalar_type(each.predicted.max()))
        arrays[f"{split}.probability"] = each.probability.astype(np.float16)
        arrays[f"{split}.auc"] = each.auc.astype(np.float32)
    return safetensors.numpy.save(arrays)


def _arrays(path: Path, digest: str | None = None) -> dict[str, np.ndarray] | None:
    try:
        content = path.read_bytes()
        return None if digest and digest_of(content) != digest else safetensors.numpy.load(content)
    except (OSError, safetensors.SafetensorError):
        return None


def _checksum(arrays: dict[str, np.ndarray]) -> np.ndarray:
    content = b"".join(arrays[name].tobytes() for name in ("labels", "groups") if name in arrays)
    return np.frombuffer(bytes.fromhex(digest_of(content)), np.uint8)


@dataclass(frozen=True)
class RecordedPredictions:
    """What a trial's record says of its predictions on one split."""

    trial: int
    split: str
    fingerprint: str  # of that split
    digest: str | None
    accuracy: float | None

    @classmethod
    def of(cls, record: TrialRecord, split: str, fingerprint: str) -> "RecordedPredictions":
        accuracy = record.test_accuracy if split == "test" else record.accuracy
        return cls(record.trial, split, fingerprint, record.files.get("predictions"), accuracy)


class PredictionFiles:
    """Reading gives None for a file that is missing or damaged."""

    def __init__(self, folder: Path, known: Mapping[str, SplitLabels] | None = None) -> None:
        """`known` labels, by fingerprint, come from the data itself and go before the files."""
        self.folder, self._labels = folder, dict(known or {})

    def trial_file(self, trial: int) -> Path:
        return self.folder / f"{trial:05d}.safetensors"

    def _labels_file(self, fingerprint: str) -> Path:
        return self.folder / f"labels-{fingerprint}.safetensors"

    def of(self, expected: RecordedPredictions) -> Predictions | None:
        arrays = _arrays(self.trial_file(expected.trial), expected.digest) or {}
        names = [f"{expected.split}.{field.name}" for field in fields(Predictions)]
        if not arrays.keys() >= set(names):
            return None
        found = Predictions(*map(arrays.__getitem__, names))
        return found if expected.digest or self._give_their_score(found, expected) else None

    def _give_their_score(self, found: Predictions, expected: RecordedPredictions) -> bool:
        """In place of a digest. The likeliest class never has a probability of zero."""
        if not found.probability.all():
            return False
        if not (truth := self.labels(expected.fingerprint)) or expected.accuracy is None:
            return True
        same_length = len(found.predicted) == len(truth.labels)
        return same_length and math.isclose((found.predicted == truth.labels).mean(), expected.accuracy)

    def is_whole(self, record: TrialRecord, fingerprint: str) -> bool:
        """`fingerprint` is the validation split's."""
        if digest := record.files.get("predictions"):
            return _arrays(self.trial_file(record.trial), digest) is not None
        splits = {"val": fingerprint} | ({"test": record.test_fingerprint or ""} if record.test_scores else {})
        return all(self.of(RecordedPredictions.of(record, *split)) for split in splits.items())

    def has_labels(self, fingerprint: str) -> bool:
        return self._labels_file(fingerprint).is_file()

    def labels(self, fingerprint: str) -> SplitLabels | None:
        arrays = {} if fingerprint in self._labels else _arrays(self._labels_file(fingerprint)) or {}
        if "labels" in arrays and ("checksum" not in arrays or np.array_equal(arrays["checksum"], _checksum(arrays))):
            self._labels[fingerprint] = SplitLabels(arrays["labels"], arrays.get("groups"))
        return self._labels.get(fingerprint)

    def write_labels(self, fingerprint: str, truth: SplitLabels) -> None:
        arrays = {name: values.astype(np.int32) for name, values in vars(truth).items() if values is not None}
        write_atomically(
            self._labels_file(fingerprint), safetensors.numpy.save(arrays | {"checksum": _checksum(arrays)})
        )

    def write_all_labels(self, labels: Mapping[str, SplitLabels]) -> None:
        for fingerprint, truth in labels.items():
            self.write_labels(fingerprint, truth)
