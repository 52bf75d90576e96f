"""Running tasks in this process, with no Ray: for a debugger or a profiler."""

from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from ablate.execution.events import Event
from ablate.execution.executor import Executor, LaunchContext
from ablate.execution.resources import Resources
from ablate.execution.workers.worker import Worker
from ablate.schedulers.scheduler import Task
from ablate.study.study import Study
from ablate.training.lanes import allow_many_streams

POLL_SECONDS = 1


class InlineExecutor(Executor):
    def __init__(self, at_once: int | None = None) -> None:
        """By default one task at a time, unless `resources.trials_per_worker` is a number."""
        allow_many_streams()
        self._at_once = at_once
        self._events: deque[Event] = deque()

    @contextmanager
    def started(self, context: LaunchContext, study: Study, logs: Path) -> Iterator[None]:
        asked, threads = context.spec.trials_per_worker, torch.get_num_threads()
        self._at_once = self._at_once or (1 if asked == "auto" else asked)
        try:
            with closing(Worker(context)) as self._worker:
                yield
        finally:
            torch.set_num_threads(threads)

    def capacity(self, typical: Resources) -> int:
        return self._at_once or 1

    def submit(self, task: Task, resources: Resources) -> None:
        # The shares of a data-parallel trial's processes become passes of this one.
        alone = replace(resources, processes=1, micro_batches=resources.micro_batches * resources.processes)
        self._worker.join(task, alone)

    def poll(self) -> Event | None:
        self._events = self._events or deque(self._worker.advance(POLL_SECONDS))
        return self._events.popleft() if self._events else None

    def release(self, trial: int) -> None:
        self._worker.leave(trial)
        self._events = deque(event for event in self._events if event.trial != trial)
