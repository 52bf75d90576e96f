"""What the driver sends to a worker, and what it hears back."""

from dataclasses import dataclass, field
from typing import Any, Literal

from ablate.execution.storage import Storage
from ablate.models.windowed.specs import Architecture
from ablate.store.records import Epoch, TrialRecord
from ablate.study.plugins import Plugin


@dataclass(frozen=True)
class Allotment:
    """What one trial reserves. The figures are per training process."""

    processes: int = 1
    threads: int = 1
    loaders: int = 0
    gpus: float = 0.0
    micro_batches: int = 1

    @property
    def cpus(self) -> int:
        return self.threads + self.loaders


@dataclass(frozen=True)
class Context:
    """The same for all trials of a launch. Large values are references into Ray's object store."""

    dataset: Any
    test: Any
    plugins: tuple[Plugin, ...]
    registered: Any  # the blocks and shifts that the driver's own program registered
    storage: Storage
    cuda: bool  # false where Ray's GPUs are only logical
    compile: str
    heartbeat_seconds: float
    home: str | None  # the user's real HOME, where a local Ray was started with a private one


@dataclass(frozen=True)
class Job:
    record: TrialRecord
    architecture: Architecture
    allotment: Allotment
    pretrained: Any = None


Kind = Literal["started", "alive", "epoch", "complete", "diverged", "crashed", "out_of_memory", "storage_failed"]


@dataclass(frozen=True)
class Event:
    kind: Kind
    curve: list[Epoch] = field(default_factory=list)
    message: str = ""
    device: str | None = None
    test_accuracy: float | None = None
