"""What every logger does, and what it is given."""

import json
import re
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from ablate.store.records import Epoch, Manifest, TrialRecord
from ablate.study.reading import flatten


class Logger(ABC):
    """One of its runs stands for one trial, however often that is paused, retried or resumed.

    Making one imports its library and reaches no server. Its other methods are called from a thread of its own.
    """

    destination: str  # for the user
    is_disabled = False  # by its library's own settings
    shares_run_ids = False  # whether a trial keeps its run's id from one destination to the next

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder, self.manifest = folder, manifest

    def address(self) -> str:
        """All that tells the destination from another. Empty for one in the run folder, which moves with it."""
        return ""

    def address_of(self, destination: str, run: str) -> str | None:
        """Where a run lies whose log names its destination only in part. None unless that can be told from here."""
        return destination

    @abstractmethod
    def create(self, record: TrialRecord) -> str:
        """Start the trial's run, with its settings, and give its id."""

    @abstractmethod
    def send(self, run: str, record: TrialRecord, epochs: list[Epoch]) -> None:
        """The epochs that it does not have yet, and the trial's status."""

    def close(self) -> None:  # noqa: B027 - not every logger holds anything open
        pass

    def settings(self, record: TrialRecord) -> dict[str, Any]:
        """By dotted key, as numbers, truth values and text."""
        facts = record.model_dump(include={"trial", "phase", "seed", "fold", "arm", "flops", "params"})
        facts |= {"study": self.manifest.name, "data.source": self.manifest.on(record.dataset).data.source}
        facts |= {key: level for key, level in record.factors.items() if key.startswith("data.")}
        facts |= dict(flatten({"model": record.model, "train": record.train}))
        return {k: v if isinstance(v, int | float | str) else json.dumps(v) for k, v in facts.items() if v is not None}


def without_password(text: str) -> str:
    """In any address that it names."""
    return re.sub(r"(?<=://)[^/]*@", "", text)


def epoch_metrics(epoch: Epoch) -> dict[str, float]:
    scores = {f"val/{name}": score for name, score in epoch.scores.items()}
    return {"train/loss": epoch.loss, "train/seconds": epoch.seconds} | scores


def final_metrics(record: TrialRecord) -> dict[str, float]:
    return {f"test/{name}": score for name, score in record.test_scores.items()}


def scalars(record: TrialRecord, epochs: list[Epoch]) -> list[tuple[str, float, int]]:
    """The name, value and step of each metric of these epochs, and of any test score."""
    steps = [*((epoch.epoch, epoch_metrics(epoch)) for epoch in epochs), (len(record.curve), final_metrics(record))]
    return [(name, value, step) for step, metrics in steps for name, value in metrics.items()]
