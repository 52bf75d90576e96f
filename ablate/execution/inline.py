"""Running tasks in this process, with no Ray: for a debugger or a profiler."""

from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from ablate.execution.executor import Context, Event, Executor
from ablate.execution.resources import Resources, this_machine
from ablate.execution.worker import Worker
from ablate.schedulers.scheduler import Task
from ablate.study.study import Study


class InlineExecutor(Executor):
    def __init__(self, at_once: int = 1) -> None:
        """Several tasks at once take turns, an event each. That is no faster, but they overlap as they do on Ray."""
        self.machines, self._at_once = [this_machine()], at_once
        self._running: dict[int, Generator[Event, None, None]] = {}

    @contextmanager
    def started(self, context: Context, study: Study, logs: Path) -> Iterator[None]:
        self.worker, threads = Worker(context), torch.get_num_threads()
        try:
            yield
        finally:
            for trial in list(self._running):
                self.release(trial)
            torch.set_num_threads(threads)

    def capacity(self, typical: Resources) -> int:
        return self._at_once

    def submit(self, task: Task, resources: Resources) -> None:
        # The shares of a data-parallel trial's processes become passes of this one.
        alone = replace(resources, processes=1, micro_batches=resources.micro_batches * resources.processes)
        self._running[task.record.trial] = self.worker.run(task, alone)

    def poll(self) -> Event:
        trial = next(iter(self._running))
        self._running[trial] = events = self._running.pop(trial)  # to the back of the line
        return next(events)

    def release(self, trial: int) -> None:
        self._running.pop(trial).close()
