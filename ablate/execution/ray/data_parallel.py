"""One task over several processes, through Ray Train."""

import threading
import uuid
from collections.abc import Callable
from typing import Any

import ray.train
import ray.train.torch
import torch
from ray.util.queue import Queue

from ablate.execution.executor import Event
from ablate.execution.ray.remote import Setup, run_task
from ablate.execution.resources import Resources
from ablate.execution.worker import failure
from ablate.schedulers.scheduler import Task

FAILURES = ("crashed", "out_of_memory", "storage_failed")


def _process(config: dict[str, Any]) -> None:
    rank = ray.train.get_context().get_world_rank()

    def emit(event: Event) -> None:
        if rank == 0 or event.kind in FAILURES:
            config["events"].put(event)

    if config["resources"].gpus and torch.cuda.is_available():
        torch.cuda.set_device(ray.train.torch.get_device())
    run_task(config["setup"], config["task"], config["resources"], emit, rank)


def train_in_parallel(setup: Setup, task: Task, resources: Resources, emit: Callable[[Event], None]) -> None:
    """Relay the first process's events until the driver ends the task, which ends this actor and all it started."""
    events, storage = Queue(actor_options={"num_cpus": 0}), ray.get(setup.context).storage
    trainer = ray.train.torch.TorchTrainer(
        _process,
        train_loop_config={"setup": setup, "task": task, "resources": resources, "events": events},
        torch_config=ray.train.torch.TorchConfig(backend="nccl" if resources.gpus and setup.cuda else "gloo"),
        scaling_config=ray.train.ScalingConfig(
            num_workers=resources.processes,
            use_gpu=bool(resources.gpus),
            resources_per_worker={"CPU": resources.cpus} | ({"GPU": 1} if resources.gpus else {}),
        ),
        run_config=ray.train.RunConfig(
            name=f"{task.record.name}-{uuid.uuid4().hex[:8]}",
            storage_path=f"{storage.root}/ray",
            storage_filesystem=storage.filesystem,
        ),
    )

    def fit() -> None:
        try:
            trainer.fit()
        except Exception as error:
            events.put(failure(task.record.trial, error))

    threading.Thread(target=fit, daemon=True).start()
    while True:
        emit(events.get())
