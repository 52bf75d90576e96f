"""What each trial said of each image. An image takes 8 bytes a trial, however many classes there are."""

from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np
import safetensors.numpy

from ablate.store.files import write_atomically


@dataclass(frozen=True, eq=False)
class Predictions:
    """One value per image of a split, in the split's order."""

    predicted: np.ndarray  # the class
    probability: np.ndarray  # of that class
    auc: np.ndarray  # values whose mean is the AUC, which could not be had from the other two; empty if not wanted


@dataclass(frozen=True, eq=False)
class Truth:
    labels: np.ndarray
    groups: np.ndarray | None = None


def encode(splits: dict[str, Predictions]) -> bytes:
    arrays = {}
    for split, each in splits.items():
        arrays[f"{split}.predicted"] = each.predicted.astype(np.min_scalar_type(each.predicted.max()))
        arrays[f"{split}.probability"] = each.probability.astype(np.float16)
        arrays[f"{split}.auc"] = each.auc.astype(np.float32)
    return safetensors.numpy.save(arrays)


def _arrays(path: Path) -> dict[str, np.ndarray]:
    try:
        return safetensors.numpy.load(path.read_bytes())
    except (OSError, safetensors.SafetensorError):
        return {}


class PredictionFiles:
    """Reading gives None for a file that is missing or damaged."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._truths: dict[str, Truth] = {}

    def trial_file(self, trial: int) -> Path:
        return self.folder / f"{trial:05d}.safetensors"

    def _truth_file(self, fingerprint: str) -> Path:
        return self.folder / f"labels-{fingerprint}.safetensors"

    def of(self, trial: int, split: str) -> Predictions | None:
        arrays, names = _arrays(self.trial_file(trial)), [f"{split}.{field.name}" for field in fields(Predictions)]
        return Predictions(*map(arrays.__getitem__, names)) if arrays.keys() >= set(names) else None

    def truth(self, fingerprint: str) -> Truth | None:
        if fingerprint not in self._truths and "labels" in (arrays := _arrays(self._truth_file(fingerprint))):
            self._truths[fingerprint] = Truth(arrays["labels"], arrays.get("groups"))
        return self._truths.get(fingerprint)

    def write_truth(self, fingerprint: str, truth: Truth) -> None:
        arrays = {name: values.astype(np.int32) for name, values in vars(truth).items() if values is not None}
        write_atomically(self._truth_file(fingerprint), safetensors.numpy.save(arrays))
