"""A worker in one of Ray's processes. The dispatcher imports this, so torch loads only when a worker needs it."""

from __future__ import annotations

import signal
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any

import ray

from ablate.execution.events import Event, failure

if TYPE_CHECKING:
    from ablate.execution.workers.worker import Worker

STOP_SIGNALS = [signal.SIGTERM, signal.SIGHUP]


@dataclass(frozen=True)
class WorkerSetup:
    """What a process needs before it can train. The first three are references into Ray's object store."""

    context: Any
    plugins: Any
    registered: Any  # what the driver's own program registered
    hang_timeout: float


def open_worker(setup: WorkerSetup, rank: int = 0) -> Worker:
    from ablate.execution.workers.worker import Worker
    from ablate.registry import KINDS
    from ablate.usercode.plugins import load_plugins

    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)  # a local Ray starts with them blocked
    load_plugins(ray.get(setup.plugins))
    for (kind, name), entry in ray.get(setup.registered).items():
        KINDS[kind][name] = entry
    return Worker(ray.get(setup.context), rank)


class RemoteWorker:
    """An actor."""

    _worker: Worker | None = None

    def warm_up(self) -> None:
        """All that takes long and needs nothing of the study."""
        for module in ("ablate.execution.workers.worker", "torch._dynamo"):  # any optimiser imports the second
            import_module(module)
        import torch

        from ablate.training.lanes import allow_many_streams

        allow_many_streams()
        if ray.get_gpu_ids() and torch.cuda.is_available():
            torch.zeros(1, device="cuda")

    def change(self, setup: WorkerSetup, leaving: list[int], joining: dict[int, Any]) -> list[Event]:
        """`joining` has a reference to each trial's task and resources. The events are of those that could not."""
        for trial in leaving:
            if self._worker:
                self._worker.leave(trial)
        failures = []
        for trial, work in joining.items():
            try:
                self._worker = self._worker or open_worker(setup)
                self._worker.join(*ray.get(work))
            except Exception as error:
                failures.append(failure(trial, error))
        return failures

    def advance(self, seconds: float, hang_timeout: float) -> list[Event]:
        assert self._worker
        self._worker.require_progress(hang_timeout)
        return self._worker.advance(seconds)
