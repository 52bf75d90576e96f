"""One trial, inside a Ray worker."""

import io
import os
import signal
import time
import traceback
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import ray
import safetensors.torch
import torch
from ray import tune
from ray._raylet import setproctitle

from ablate.data.batches import Batches
from ablate.execution.executor import Context, Event, Job
from ablate.execution.storage import StorageError, Torn, checkpoint_name, weights_name
from ablate.registry import BLOCKS, SHIFTS
from ablate.store.records import Epoch
from ablate.study.plugins import load_plugins
from ablate.study.train import TrainSpec
from ablate.training.device import configure_process, device_name
from ablate.training.trainer import Diverged, Execution, Trainer

Emit = Callable[[Event], None]


def trial(config: dict[str, Any]) -> None:
    """The function that Tune runs."""
    context, job = _fetch(config["context"]), ray.get(config["job"])
    epoch = 1

    def emit(event: Event) -> None:
        nonlocal epoch
        last = event.curve[-1].model_dump() if event.curve else {}
        if event.kind == "epoch":
            print(job.record.name, last, flush=True)  # to this worker's log in the Ray dashboard
        tune.report({"event": event, **last})
        # A reused actor keeps its first name in the dashboard, so the process says which trial it is on.
        epoch = max(epoch, len(event.curve) + 1)
        setproctitle(f"ray::{job.record.name} epoch {epoch}")

    if job.allotment.processes > 1:
        from ablate.execution.ray.data_parallel import train_in_parallel

        return train_in_parallel(context, job, emit)
    try:
        use_gpu = job.allotment.gpus and torch.cuda.is_available()
        train(context, job, emit, torch.device("cuda" if use_gpu else "cpu"))
    except Exception as error:
        traceback.print_exc()
        if "CUDA error" in str(error) and "out of memory" not in str(error):
            raise  # the process can no longer use its GPU, so let Tune replace it
        event = failure(error)
    else:
        return
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    emit(event)


def failure(error: BaseException) -> Event:
    if isinstance(error, StorageError):
        return Event("storage_failed", message=str(error))
    frames = traceback.extract_tb(error.__traceback__)
    where = f" ({os.path.basename(frames[-1].filename)}, line {frames[-1].lineno})" if frames else ""  # noqa: PTH119
    message = f"{type(error).__name__}: {str(error).strip()[:500]}{where}"
    memory = isinstance(error, torch.OutOfMemoryError | MemoryError)
    memory = memory or any(words in message for words in ("out of memory", "can't allocate memory"))
    return Event("out_of_memory" if memory else "crashed", message=message)


@lru_cache(maxsize=4)
def _fetch(reference: Any) -> Any:
    return ray.get(reference)


@lru_cache(maxsize=1)
def _batches(dataset: Any, device: torch.device, workers: int, rank: int, world_size: int) -> Batches:
    return Batches(_fetch(dataset), device, workers=workers, rank=rank, world_size=world_size)


def _set_up(context: Context, job: Job, device: torch.device) -> None:
    if context.home:
        os.environ["HOME"] = context.home
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])  # a local Ray starts with it blocked
    load_plugins(context.plugins)
    for registry, entries in zip((BLOCKS, SHIFTS), _fetch(context.registered), strict=True):
        registry.update(entries | registry)
    configure_process(job.allotment.threads)
    if device.type == "cuda":  # so that a trial which outgrows its share fails, and not its neighbour
        torch.cuda.set_per_process_memory_fraction(float(job.allotment.gpus))


def _heartbeat(emit: Emit, seconds: float) -> Callable[[], None]:
    last = time.monotonic()

    def beat() -> None:
        nonlocal last
        if time.monotonic() - last > seconds:
            emit(Event("alive"))
            last = time.monotonic()

    return beat


def train(context: Context, job: Job, emit: Emit, device: torch.device, rank: int = 0) -> None:
    record, allotment, storage = job.record, job.allotment, context.storage
    emit(Event("started", record.curve, device=device_name(device)))
    _set_up(context, job, device)
    batches = _batches(context.dataset, device, allotment.loaders, rank, allotment.processes)
    execution = Execution(allotment.micro_batches, context.compile, _heartbeat(emit, context.heartbeat_seconds))
    pretrained = ray.get(job.pretrained) if job.pretrained else None
    trainer = Trainer(job.architecture, TrainSpec(**record.train), record.seed, batches, execution, pretrained)

    curve: list[Epoch] = []
    try:
        if saved := storage.read(checkpoint_name(record)):
            state = torch.load(io.BytesIO(saved), map_location="cpu", weights_only=True)
            trainer.restore(state)
            curve = [Epoch(**epoch) for epoch in state["curve"]]
    except Torn as error:
        emit(Event("alive", message=f"The checkpoint {error}, so trial {record.trial} starts again."))
    if len(curve) > len(record.curve):  # saved just before a crash, and never reported
        emit(Event("epoch", list(curve)))

    try:
        while trainer.epoch < trainer.recipe.epochs:
            started = time.perf_counter()
            loss, accuracy = trainer.train_epoch(), trainer.evaluate(batches.dataset.val)
            curve.append(
                Epoch(epoch=trainer.epoch, loss=loss, accuracy=accuracy, seconds=time.perf_counter() - started)
            )
            if rank == 0:
                buffer = io.BytesIO()
                torch.save(trainer.state() | {"curve": [epoch.model_dump() for epoch in curve]}, buffer)
                storage.write(checkpoint_name(record), buffer.getvalue())
            emit(Event("epoch", list(curve)))
        test_accuracy = trainer.evaluate(_fetch(context.test)) if context.test else None
    except Diverged as error:
        return emit(Event("diverged", curve, str(error)))
    if rank == 0 and record.phase == "main":
        weights = {name: tensor.cpu().contiguous().clone() for name, tensor in trainer.net.state_dict().items()}
        storage.write(weights_name(record), safetensors.torch.save(weights))
    emit(Event("complete", curve, test_accuracy=test_accuracy))
