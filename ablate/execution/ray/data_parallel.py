"""One trial over several processes, through Ray Train."""

import threading
import uuid
from typing import Any

import ray.train
import ray.train.torch
import torch
from ray.util.queue import Queue

from ablate.execution.executor import Context, Job
from ablate.execution.worker import Emit, failure, train


def _process(config: dict[str, Any]) -> None:
    context, job, events = config["context"], config["job"], config["events"]
    rank = ray.train.get_context().get_world_rank()
    device = ray.train.torch.get_device() if torch.cuda.is_available() else torch.device("cpu")
    try:
        train(context, job, events.put if rank == 0 else lambda event: None, device, rank)
    except Exception as error:
        events.put(failure(error))
        raise


def train_in_parallel(context: Context, job: Job, emit: Emit) -> None:
    """Relay the first process's events until the driver ends the trial, which ends this actor and all it started."""
    allotment, events = job.allotment, Queue(actor_options={"num_cpus": 0})
    trainer = ray.train.torch.TorchTrainer(
        _process,
        train_loop_config={"context": context, "job": job, "events": events},
        torch_config=ray.train.torch.TorchConfig(backend="nccl" if allotment.gpus and context.cuda else "gloo"),
        scaling_config=ray.train.ScalingConfig(
            num_workers=allotment.processes,
            use_gpu=bool(allotment.gpus),
            resources_per_worker={"CPU": allotment.cpus} | ({"GPU": 1} if allotment.gpus else {}),
        ),
        run_config=ray.train.RunConfig(
            name=f"{job.record.name}-{uuid.uuid4().hex[:8]}",
            storage_path=f"{context.storage.root}/ray",
            storage_filesystem=context.storage.filesystem,
        ),
    )

    def fit() -> None:
        try:
            trainer.fit()
        except Exception as error:
            events.put(failure(error))

    threading.Thread(target=fit, daemon=True).start()
    while True:
        emit(events.get())
