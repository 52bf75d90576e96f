"""One task, in whichever process trains it: from the trial's checkpoint to its weights."""

import bdb
import io
import time
import traceback
from collections.abc import Callable, Generator, Iterator
from functools import lru_cache, partial
from pathlib import PurePath

import safetensors.torch
import torch

from ablate.analysis.metrics import all_scores, predictions_from
from ablate.data.splits import Split
from ablate.errors import is_users
from ablate.execution.executor import Context, Event
from ablate.execution.memory_use import is_out_of_memory
from ablate.execution.resources import Resources
from ablate.execution.storage import StorageError, Torn, checkpoint_name, predictions_name, weights_name
from ablate.models.families import resolve
from ablate.models.family import DataShape
from ablate.schedulers.scheduler import Task
from ablate.store.migrations import upgraded_curve
from ablate.store.predictions import Predictions, encode
from ablate.store.records import FORMAT_VERSION, Epoch, TrialRecord
from ablate.study.model import recorded_model
from ablate.study.train import TrainSpec
from ablate.training.batches.batches import Batches
from ablate.training.device import configure_process, device_name
from ablate.training.signature import signature_of
from ablate.training.trainer import Diverged, Execution, Trainer


def failure(trial: int, error: BaseException) -> Event:
    if isinstance(error, StorageError):
        return Event(trial, "storage_failed", message=str(error))
    frames = list(traceback.extract_tb(error.__traceback__))
    frames = [frame for frame in frames if is_users(frame.filename)] or frames
    where = f" ({PurePath(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
    message = f"{type(error).__name__}: {str(error).strip()[:500]}{where}"
    return Event(trial, "out_of_memory" if is_out_of_memory(error) else "crashed", message=message)


class Worker:
    """Keep one across tasks: it holds the data on its device."""

    def __init__(self, context: Context, rank: int = 0) -> None:
        self.context, self.rank = context, rank
        dataset = context.dataset
        self._shape = DataShape(dataset.image_size, dataset.channels, len(dataset.classes))
        self._batches = lru_cache(maxsize=1)(partial(Batches, dataset, rank=rank))
        self._signature = lru_cache(maxsize=256)(signature_of)

    def run(
        self, task: Task, resources: Resources, on_step: Callable[[], None] = lambda: None
    ) -> Generator[Event, None, None]:
        """The task's events, of which the last is its outcome."""
        on_gpu = resources.gpus and torch.cuda.is_available()
        device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
        try:
            yield Event(task.record.trial, "started", device=device_name(device))
            yield from self._train(task, resources, device, on_step)
            return
        except Exception as error:
            # The user has left the debugger, or the process can no longer use its GPU and must be replaced.
            if isinstance(error, bdb.BdbQuit) or ("CUDA error" in str(error) and "out of memory" not in str(error)):
                raise
            traceback.print_exc()
            outcome = failure(task.record.trial, error)
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()
        yield outcome

    def _train(
        self, task: Task, resources: Resources, device: torch.device, on_step: Callable[[], None]
    ) -> Iterator[Event]:
        record, context, event = task.record, self.context, partial(Event, task.record.trial)
        configure_process(resources.threads)
        architecture = resolve(recorded_model(record.model), self._shape)
        if architecture.uses_outside_code and self.rank == 0:
            yield event("built", signature=self._signature(architecture))
        batches = self._batches(device, workers=resources.loaders, world_size=resources.processes)
        if (statistics := record.model["normalise"]) != "data":
            batches = batches.normalised_by(**statistics)
        trainer = Trainer(
            architecture,
            TrainSpec(**record.train),
            record.seed,
            batches,
            Execution(resources.micro_batches, context.compile, on_step),
            context.pretrained[name] if (name := record.model["weights"]) else None,
        )
        try:
            curve = self._restore(record, trainer)
        except Torn as error:
            curve = []
            yield event("alive", message=f"The checkpoint {error}, so trial {record.trial} starts again.")
        else:
            if record.curve and not curve:
                yield event("alive", message=f"Trial {record.trial} has no checkpoint, so it starts again.")
        if len(curve) > len(record.curve):  # saved just before a crash, and never reported
            yield event("epoch", curve)
        val, predictions = context.dataset.val, {}
        try:
            while trainer.epoch < task.until:
                started = time.perf_counter()
                loss, predictions["val"] = trainer.train_epoch(), _predict(trainer, val)
                scores, seconds = all_scores(val.labels, predictions["val"]), time.perf_counter() - started
                curve = [*curve, Epoch(epoch=trainer.epoch, loss=loss, scores=scores, seconds=seconds)]
                self._save(record, trainer, curve)
                yield event("epoch", curve)
            if trainer.epoch < trainer.recipe.epochs:
                yield event("paused", curve)
                return
            for name, split in (("val", val), ("test", context.test)):
                if split is not None and name not in predictions:  # validation too, after a crash past the last epoch
                    predictions[name] = _predict(trainer, split)
        except Diverged as error:
            yield event("diverged", curve, str(error))
            return
        if self.rank == 0 and record.phase == "main":
            weights = {name: tensor.cpu().contiguous().clone() for name, tensor in trainer.net.state_dict().items()}
            context.storage.write(weights_name(record), safetensors.torch.save(weights))
        if self.rank == 0:
            context.storage.write(predictions_name(record), encode(predictions))
        test_scores = {} if context.test is None else all_scores(context.test.labels, predictions["test"])
        yield event("complete", curve, test_scores=test_scores)

    def _restore(self, record: TrialRecord, trainer: Trainer) -> list[Epoch]:
        if not (saved := self.context.storage.read(checkpoint_name(record))):
            return []
        state = torch.load(io.BytesIO(saved), map_location="cpu", weights_only=True)
        trainer.restore(state)
        return [Epoch(**epoch) for epoch in upgraded_curve(state["curve"], state.get("format_version", 1))]

    def _save(self, record: TrialRecord, trainer: Trainer, curve: list[Epoch]) -> None:
        if self.rank == 0:
            buffer, ours = io.BytesIO(), {"format_version": FORMAT_VERSION, "curve": [e.model_dump() for e in curve]}
            torch.save(trainer.state() | ours, buffer)
            self.context.storage.write(checkpoint_name(record), buffer.getvalue())


def _predict(trainer: Trainer, split: Split) -> Predictions:
    return predictions_from(split.labels, trainer.predict(split))
