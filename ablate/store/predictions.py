"""What each trial said of each image. An image takes 8 bytes a trial, and with few classes 2 more for each."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import safetensors.numpy

from ablate.store.files import digest_of, write_atomically
from ablate.store.records import TrialRecord

if TYPE_CHECKING:
    from ablate.data.dataset import Split

FEW_CLASSES = 20  # up to so many, every class's probability is kept
TEXTS = ("names", "group_names")  # of a labels file, which holds each as UTF-8, padded with zeros: uint8 [N, longest]


@dataclass(frozen=True, eq=False)
class Predictions:
    """One value per image of a split, in the split's order."""

    predicted: np.ndarray  # the class
    probability: np.ndarray  # of that class
    auc: np.ndarray  # values whose mean is the AUC, which could not be had from the other two; empty if not wanted
    probabilities: np.ndarray | None = None  # [N, classes], for few classes


@dataclass(frozen=True, eq=False)
class SplitLabels:
    labels: np.ndarray
    groups: np.ndarray | None = None
    # Older runs lack the rest.
    digests: np.ndarray | None = None  # uint64; equal for one picture in any split, and for what a function made of it
    names: np.ndarray | None = None  # each image's path from its source, or else its row there
    group_names: np.ndarray | None = None  # the user's own ids


def labels_of_split(split: "Split") -> SplitLabels:
    names, group_names = (None if each is None else np.char.decode(each) for each in (split.names, split.group_names))
    digests = split.digests if split.made_from is None else split.made_from
    return SplitLabels(split.labels, split.groups, digests, names, group_names)


def other_test_split(fingerprint: str) -> str:
    """What a trial's file calls one of `data.tests`."""
    return f"test-{fingerprint}"


def encode(splits: dict[str, Predictions]) -> bytes:
    arrays = {}
    for split, each in splits.items():
        arrays[f"{split}.predicted"] = each.predicted.astype(np.min_scalar_type(each.predicted.max()))
        arrays[f"{split}.probability"] = each.probability.astype(np.float16)
        arrays[f"{split}.auc"] = each.auc.astype(np.float32)
        if each.probabilities is not None:
            arrays[f"{split}.probabilities"] = each.probabilities.astype(np.float16, order="C")
    return safetensors.numpy.save(arrays)


def _arrays(path: Path, digest: str | None = None) -> dict[str, np.ndarray] | None:
    try:
        content = path.read_bytes()
        return None if digest and digest_of(content) != digest else safetensors.numpy.load(content)
    except (OSError, safetensors.SafetensorError):
        return None


def _checksum(arrays: dict[str, np.ndarray]) -> np.ndarray:
    content = b"".join(arrays[name].tobytes() for name in ("labels", "groups", "digests", *TEXTS) if name in arrays)
    return np.frombuffer(bytes.fromhex(digest_of(content)), np.uint8)


def _as_bytes(texts: np.ndarray) -> np.ndarray:
    return np.char.encode(texts).view(np.uint8).reshape(len(texts), -1)


def _as_texts(rows: np.ndarray) -> np.ndarray:
    return np.char.decode(rows.view(f"S{rows.shape[1]}").ravel())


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
        scores = {"val": record.scores, "test": record.test_scores}
        accuracy = scores.get(split, record.other_test_scores.get(fingerprint, {})).get("accuracy")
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
        names = [f"{expected.split}.{name}" for name in ("predicted", "probability", "auc")]
        if not arrays.keys() >= set(names):
            return None
        predicted, probability, auc = (arrays[name] for name in names)
        found = Predictions(predicted, probability, auc, arrays.get(f"{expected.split}.probabilities"))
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
        splits |= {other_test_split(each): each for each in record.other_test_scores}
        return all(self.of(RecordedPredictions.of(record, *split)) for split in splits.items())

    def has_labels(self, fingerprint: str) -> bool:
        return self._labels_file(fingerprint).is_file()

    def labels(self, fingerprint: str) -> SplitLabels | None:
        arrays = {} if fingerprint in self._labels else _arrays(self._labels_file(fingerprint)) or {}
        if "labels" in arrays and ("checksum" not in arrays or np.array_equal(arrays["checksum"], _checksum(arrays))):
            texts = {name: _as_texts(arrays[name]) for name in TEXTS if name in arrays}
            found = SplitLabels(arrays["labels"], arrays.get("groups"), arrays.get("digests"), **texts)
            self._labels[fingerprint] = found
        return self._labels.get(fingerprint)

    def write_labels(self, fingerprint: str, truth: SplitLabels) -> None:
        arrays = {
            name: _as_bytes(values) if name in TEXTS else values.astype(np.uint64 if name == "digests" else np.int32)
            for name, values in vars(truth).items()
            if values is not None
        }
        write_atomically(
            self._labels_file(fingerprint), safetensors.numpy.save(arrays | {"checksum": _checksum(arrays)})
        )

    def write_all_labels(self, labels: Mapping[str, SplitLabels]) -> None:
        for fingerprint, truth in labels.items():
            self.write_labels(fingerprint, truth)
