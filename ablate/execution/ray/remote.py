"""A worker in one of Ray's processes. The dispatcher imports this, so torch loads only when a worker needs it."""

from __future__ import annotations

import signal
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any

import ray

from ablate.execution.events import Event, failure

if TYPE_CHECKING:
    from ablate.execution.resources import Resources
    from ablate.execution.workers.worker import Worker

STOP_SIGNALS = [signal.SIGTERM, signal.SIGHUP]


@dataclass(frozen=True)
class Setup:
    """What a process needs before it can train. The first four are references into Ray's object store."""

    context: Any
    plugins: Any
    registered: Any  # what the driver's own program registered
    resources: Any  # of the first task
    hang_timeout: float


def open_worker(setup: Setup, resources: Resources, rank: int = 0) -> Worker:
    from ablate.execution.workers.worker import Worker
    from ablate.registry import KINDS
    from ablate.study.plugins import load_plugins

    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)  # a local Ray starts with them blocked
    load_plugins(ray.get(setup.plugins))
    for (kind, name), entry in ray.get(setup.registered).items():
        KINDS[kind][name] = entry
    worker = Worker(ray.get(setup.context), rank)
    worker.load_data(resources)
    return worker


class RemoteWorker:
    """An actor. Its methods are called in this order."""

    def warm_up(self) -> None:
        """All that takes long and needs nothing of the study."""
        for module in ("ablate.execution.workers.worker", "torch._dynamo"):  # any optimiser imports the second
            import_module(module)
        import torch

        from ablate.training.lanes import allow_many_streams

        allow_many_streams()
        if ray.get_gpu_ids() and torch.cuda.is_available():
            torch.zeros(1, device="cuda")

    def open(self, setup: Setup) -> None:
        self._hang_timeout = setup.hang_timeout
        try:
            self._worker: Worker | Exception = open_worker(setup, ray.get(setup.resources))
        except Exception as error:  # a new process would fare no better, so each task is told
            self._worker = error

    def advance(self, leaving: list[int], joining: dict[int, Any], seconds: float) -> list[Event]:
        """`joining` has a reference to each trial's task and resources."""
        if isinstance(self._worker, Exception):
            return [failure(trial, self._worker) for trial in joining]
        for trial in leaving:
            self._worker.leave(trial)
        for work in joining.values():
            self._worker.join(*ray.get(work))
        self._worker.require_progress(self._hang_timeout)
        return self._worker.advance(seconds)
