"""What one of Ray's processes needs before it can train: the launch's context, and the user's code."""

import signal
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import ray
import torch

from ablate.execution.executor import Event
from ablate.execution.memory_use import allocator_fraction
from ablate.execution.ray.session import STOP_SIGNALS
from ablate.execution.resources import Resources
from ablate.execution.worker import Worker, failure
from ablate.registry import KINDS
from ablate.schedulers.scheduler import Task
from ablate.study.plugins import Plugin, load_plugins


@dataclass(frozen=True)
class Setup:
    context: Any  # a reference into Ray's object store, as is `registered`
    plugins: tuple[Plugin, ...]
    registered: Any  # what the driver's own program registered
    cuda: bool  # false where Ray's GPUs are only logical
    heartbeat_seconds: float


@lru_cache(maxsize=1)
def _worker(setup: Setup, rank: int) -> Worker:
    load_plugins(setup.plugins)
    for (kind, name), entry in ray.get(setup.registered).items():
        KINDS[kind][name] = entry
    return Worker(ray.get(setup.context), rank)


def run_task(setup: Setup, task: Task, resources: Resources, emit: Callable[[Event], None], rank: int = 0) -> None:
    trial, last = task.record.trial, time.monotonic()

    def heartbeat() -> None:
        nonlocal last
        if time.monotonic() - last > setup.heartbeat_seconds:
            emit(Event(trial, "alive"))
            last = time.monotonic()

    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)  # a local Ray starts with them blocked
    try:
        worker = _worker(setup, rank)
    except Exception as error:
        return emit(failure(trial, error))
    if resources.gpus and torch.cuda.is_available():
        card_bytes = torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory
        torch.cuda.set_per_process_memory_fraction(allocator_fraction(resources.gpus, card_bytes))
    card = f"{ray.get_runtime_context().get_node_id()} {ray.get_gpu_ids()}" if resources.gpus else None
    for event in worker.run(task, resources, heartbeat):
        emit(replace(event, card=card))
