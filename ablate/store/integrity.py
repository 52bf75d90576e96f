"""Whether the files that a complete trial left are still the ones that it was scored with."""

from collections.abc import Mapping
from pathlib import Path

import safetensors

from ablate.errors import InputError
from ablate.store.files import digest_of
from ablate.store.folder import RunFolder
from ablate.store.predictions import PredictionFiles, SplitLabels
from ablate.store.records import Manifest, TrialRecord

BLANK = bytes(64)  # training leaves no run of zeros this long in a layer's weight


def digests(folder: RunFolder, record: TrialRecord) -> dict[str, str | None]:
    """For the record of a trial whose files have just been written."""
    files = {"weights": folder.weights_file(record.trial)} if record.phase == "main" else {}
    files["predictions"] = folder.predictions.trial_file(record.trial)
    return {name: digest_of(path.read_bytes()) for name, path in files.items()}


def _weights_fault(path: Path, digest: str | None) -> str | None:
    """Without a digest, only a torn file and zeroed bytes can be told."""
    try:
        content = path.read_bytes()
        if digest:
            return None if digest_of(content) == digest else "damaged"
        tensors = safetensors.deserialize(content)
    except FileNotFoundError:
        return "missing"
    except (OSError, safetensors.SafetensorError):
        return "damaged"
    return "damaged" if any(name.endswith("weight") and BLANK in t["data"] for name, t in tensors) else None


def checked_weights(folder: RunFolder, record: TrialRecord) -> Path:
    """A trial's weights file. Raises unless it is the one that the trial's scores are of."""
    path = folder.weights_file(record.trial)
    if fault := _weights_fault(path, record.files.get("weights")):
        raise InputError(f"{path} is {fault}. Run the study again: that trains trial {record.trial} anew.")
    return path


def has_lost_files(
    folder: RunFolder, manifest: Manifest, record: TrialRecord, labels: Mapping[str, SplitLabels]
) -> bool:
    if record.status != "complete":
        return False
    if "weights" in record.files and _weights_fault(folder.weights_file(record.trial), record.files["weights"]):
        return True
    predictions = PredictionFiles(folder.predictions.folder, labels)
    return "predictions" in record.files and not predictions.is_whole(
        record, manifest.on(record.dataset).data.val_fingerprint(record.fold)
    )
