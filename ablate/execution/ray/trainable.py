"""The function that Tune runs for each task."""

from typing import Any

import ray
from ray import tune
from ray._raylet import setproctitle

from ablate.execution.executor import Event
from ablate.execution.ray.remote import run_task


def train_trial(config: dict[str, Any]) -> None:
    setup, task, resources = ray.get(config["task"])
    name, epoch = task.record.name, len(task.record.curve) + 1

    def emit(event: Event) -> None:
        nonlocal epoch
        last = {**event.curve[-1].model_dump(exclude={"scores"}), **event.curve[-1].scores} if event.curve else {}
        if event.kind == "epoch":
            print(name, last, flush=True)  # to this worker's log in the Ray dashboard
        tune.report({"event": event, **last})
        # A reused actor keeps its first name in the dashboard, so the process says which trial it is on.
        epoch = max(epoch, len(event.curve) + 1)
        setproctitle(f"ray::{name} epoch {epoch}")

    if resources.processes == 1:
        return run_task(setup, task, resources, emit)
    from ablate.execution.ray.data_parallel import train_in_parallel  # Ray Train is slow to import

    train_in_parallel(setup, task, resources, emit)
