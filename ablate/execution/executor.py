"""What the loop asks of an executor, and what it hears back."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from ablate.data.dataset import Dataset
from ablate.data.splits import Split
from ablate.execution.resources import Machine, Resources
from ablate.execution.storage import Storage
from ablate.models.checkpoints import State
from ablate.schedulers.scheduler import Task
from ablate.store.records import Epoch, Scores, Signature
from ablate.study.study import Study


@dataclass(frozen=True, eq=False)
class Context:
    """What is the same for all tasks of a launch."""

    dataset: Dataset
    test: Split | None  # only in a confirmation
    pretrained: dict[str, State]  # by the value of `model.weights`
    storage: Storage
    compile: str


Progress = Literal["started", "built", "alive", "epoch"]
Outcome = Literal["complete", "paused", "diverged", "crashed", "out_of_memory", "storage_failed"]
FAILURES = ("crashed", "out_of_memory", "storage_failed")


@dataclass(frozen=True)
class Event:
    trial: int
    kind: Progress | Outcome
    curve: list[Epoch] = field(default_factory=list)
    message: str = ""
    device: str | None = None
    card: str | None = None  # the node and the GPU that Ray gave it
    signature: Signature | None = None
    test_scores: Scores = field(default_factory=dict)


class Executor(ABC):
    """Runs tasks somewhere. It decides nothing, and writes no record."""

    machines: list[Machine]  # a cluster's are known only once it has started
    on_cluster = False
    dashboard: str | None = None
    greeting: str | None = None  # what the user is told once it has started

    @abstractmethod
    def started(self, context: Context, study: Study, logs: Path) -> AbstractContextManager[None]:
        """Submit tasks inside this. Leaving it ends all that still run. A failure's logs go in `logs`."""

    @abstractmethod
    def capacity(self, typical: Resources) -> int:
        """How many tasks it should hold at once."""

    @abstractmethod
    def submit(self, task: Task, resources: Resources) -> None: ...

    @abstractmethod
    def poll(self) -> Event | None:
        """The next event of any task, or None if a moment passes without one."""

    @abstractmethod
    def release(self, trial: int) -> None:
        """End the task whose event was polled last, if it still runs. Nothing more is heard of it."""
