"""What the loop asks of an executor. It loads no torch, so that Ray can start while that is imported."""

from __future__ import annotations

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from ablate.execution.events import Event
from ablate.execution.resources import Machine, Resources, this_machine
from ablate.study.sections import ResourcesSpec

if TYPE_CHECKING:
    from ablate.data.dataset import Dataset, Split
    from ablate.execution.storage import CheckpointStorage
    from ablate.models.pretrained.weights import StateDict
    from ablate.schedulers.scheduler import Task
    from ablate.study.study import Study
    from ablate.training.loss.teacher import Teacher


@dataclass(frozen=True, eq=False)
class TrialData:
    dataset: Dataset
    test: Split | None = None  # this and the next only in a confirmation
    other_tests: tuple[Split, ...] = ()


@dataclass(frozen=True, eq=False)
class LaunchContext:
    """What is the same for all tasks of a launch."""

    data: dict[str | None, TrialData]  # by the records' `dataset`
    pretrained: dict[str, StateDict]  # by the value of `model.weights`
    storage: CheckpointStorage
    metric: str
    spec: ResourcesSpec
    teachers: dict[str, Teacher] = field(default_factory=dict)  # by the value of `train.teacher`


class Executor(ABC):
    """Runs tasks somewhere. It decides nothing, and writes no record."""

    on_cluster = False
    trains_elsewhere = False  # than in this process
    dashboard: str | None = None
    greeting: str | None = None  # what the user is told once it has started

    @cached_property
    def machines(self) -> list[Machine]:
        """A cluster's are known only once it has started."""
        return [this_machine()]

    def warming_up(self, spec: ResourcesSpec) -> AbstractContextManager[None]:
        """Plan a launch inside this, and the executor gets ready meanwhile."""
        return nullcontext()

    @abstractmethod
    def started(self, context: LaunchContext, study: Study, logs: Path) -> AbstractContextManager[None]:
        """Submit tasks inside this. Leaving it ends all that still run. A failure's logs go in `logs`."""

    @abstractmethod
    def capacity(self, typical: Resources) -> int:
        """How many such tasks it should hold at once."""

    @abstractmethod
    def submit(self, task: Task, resources: Resources) -> None: ...

    @abstractmethod
    def poll(self) -> Event | None:
        """The next event of any task, or None if a moment passes without one."""

    @abstractmethod
    def release(self, trial: int) -> None:
        """End the task whose event was polled last, if it still runs. Nothing more is heard of it."""
