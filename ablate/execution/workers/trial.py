"""One task, in whichever process trains it: from the trial's checkpoint to its weights."""

import io
import math
import time
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import safetensors.torch
import torch

from ablate.analysis.metrics import all_scores, predictions_from
from ablate.console import notify
from ablate.data.dataset import Split
from ablate.execution.events import Event
from ablate.execution.executor import LaunchContext
from ablate.execution.resources import Resources
from ablate.execution.storage import DamagedFile, checkpoint_name, predictions_name, weights_name
from ablate.models.families import resolve
from ablate.models.family import DataShape
from ablate.schedulers.scheduler import Task
from ablate.store.migrations import upgraded_curve
from ablate.store.predictions import Predictions, encode, other_test_split
from ablate.store.records import FORMAT_VERSION, Epoch, Scores, Signature, TrialRecord
from ablate.study.model import recorded_model
from ablate.study.study import references_in
from ablate.study.train import TrainSpec
from ablate.training.batches.batches import Batches
from ablate.training.device import device_name
from ablate.training.lanes import Lane, Ready, Result, Work
from ablate.training.signature import difference, signature_of
from ablate.training.trainer import Diverged, Execution, Trainer

IDLE_DATA_BYTES = 4_000_000_000  # of data sets and folds, that a worker keeps ready for later trials
Events = Generator[Event | Ready | None, None, None]


class WorkerState:
    """What a worker's trials have in common, and what outlasts them: above all the data on the device."""

    def __init__(self, context: LaunchContext, rank: int, clock: Callable[[], float]) -> None:
        self.context, self.rank, self.clock = context, rank, clock
        self._batches: WeakValueDictionary[object, Batches] = WeakValueDictionary()  # while any trial uses them
        datasets = [each.dataset for each in context.data.values()]
        largest = max(len(each.train) * each.channels * math.prod(each.image_size) for each in datasets)
        self._recent: deque[Batches] = deque(maxlen=max(IDLE_DATA_BYTES // largest, 1))
        self.signature = lru_cache(maxsize=256)(signature_of)
        self.helpers = ThreadPoolExecutor(thread_name_prefix="ablate")

    def batches(self, record: TrialRecord, device: torch.device, given: Resources) -> Batches:
        options = {"workers": given.loaders, "world_size": given.processes}
        key = record.dataset, record.fold, device, given.keeps_pixels, *options.values()
        if (batches := self._batches.get(key)) is None:
            if not given.keeps_pixels:  # after running out of memory
                self._recent.clear()
            data = self.context.data[record.dataset]
            dataset = data.dataset.fold(record.fold)
            batches = Batches(
                dataset, device, rank=self.rank, test=data.test, keeps_pixels=given.keeps_pixels, **options
            )
            self._batches[key] = batches
            self._recent.append(batches)
        return batches

    def aside(self, job: Callable[..., Result], *arguments: Any) -> Work[Result]:
        """In a thread, while the other trials go on. It must not touch the device, or any global generator."""
        future = self.helpers.submit(job, *arguments)
        yield future.done
        return future.result()


class Trial:
    def __init__(self, task: Task, resources: Resources, device: torch.device, lane: Lane, shared: WorkerState) -> None:
        self._task, self._record, self._resources = task, task.record, resources
        self._device, self._lane, self._shared, self._context = device, lane, shared, shared.context
        self._batches = shared.batches(task.record, device, resources)
        self._signature: Signature | None = None
        self._curve: list[Epoch] = []

    def events(self) -> Events:
        """The last is its outcome."""
        record, dataset = self._record, self._batches.dataset
        yield Event(record.trial, "started", device=device_name(self._device))
        shape = DataShape(dataset.image_size, dataset.channels, len(dataset.classes))
        architecture = resolve(recorded_model(record.model), shape)
        if architecture.uses_outside_code:
            self._signature = self._shared.signature(architecture)
            yield Event(record.trial, "built", signature=self._signature)
        pretrained = self._context.pretrained[name] if (name := record.model["weights"]) else None
        recipe = TrainSpec(**record.train)
        teacher = self._context.teachers[recipe.teacher] if recipe.teacher else None
        trainer = Trainer(
            architecture, recipe, record.seed, self._normalised_batches(), self._execution(), pretrained, teacher
        )
        yield from self._restore(trainer)
        if len(self._curve) > len(record.curve):  # saved just before a crash, and never reported
            yield Event(record.trial, "epoch", self._curve)
        try:
            yield from self._train(trainer)
        except Diverged as error:
            yield Event(record.trial, "diverged", self._curve, str(error))

    def _normalised_batches(self) -> Batches:
        batches, statistics = self._batches, self._record.model["normalise"]
        return batches if statistics == "data" else batches.normalised_by(**statistics)

    def _execution(self) -> Execution:
        given, compile = self._resources, self._context.spec.compile
        return Execution(
            given.micro_batches,
            compile,
            given.graphs,
            given.scoring_batch,
            self._lane,
            self._shared.clock,
            self._task.until,
        )

    def _train(self, trainer: Trainer) -> Events:
        context, clock, saved = self._context, self._shared.clock, time.monotonic()
        last, predictions = trainer.recipe.epochs, {}
        while trainer.epoch < self._task.until:
            started = clock()
            loss = yield from trainer.training()
            with_auc = trainer.epoch == last or context.metric == "auc"
            predictions["val"], scores = yield from self._score(trainer, self._batches.dataset.val, with_auc)
            self._curve = [
                *self._curve,
                Epoch(epoch=trainer.epoch, loss=loss, scores=scores, seconds=clock() - started),
            ]
            is_due = time.monotonic() - saved >= context.spec.checkpoint_every
            if is_due or self._task.until == trainer.epoch < last:
                yield from self._save(trainer)
                saved = time.monotonic()
            yield Event(self._record.trial, "epoch", self._curve)
        if trainer.epoch < last:
            yield Event(self._record.trial, "paused", self._curve)
            return
        if not predictions:  # after a crash past the last epoch
            predictions["val"], _ = yield from self._score(trainer, self._batches.dataset.val, with_auc=True)
        data, test_scores, others = context.data[self._record.dataset], Scores(), {}
        if data.test is not None:
            predictions["test"], test_scores = yield from self._score(trainer, data.test, with_auc=True)
        for split in data.other_tests:
            found, others[split.fingerprint] = yield from self._score(trainer, split, with_auc=True)
            predictions[other_test_split(split.fingerprint)] = found
        if self._shared.rank == 0:
            yield from self._shared.aside(self._write_results, trainer.weights(), predictions)
        yield Event(self._record.trial, "complete", self._curve, test_scores=test_scores, other_test_scores=others)

    def _score(self, trainer: Trainer, split: Split, with_auc: bool) -> Work[tuple[Predictions, Scores]]:
        logits = yield from trainer.predicting(split)
        return (yield from self._shared.aside(_scored, split.labels, logits, with_auc))

    def _restore(self, trainer: Trainer) -> Work[None]:
        try:
            state = yield from self._shared.aside(self._read_checkpoint)
        except DamagedFile as error:
            return notify(f"The checkpoint {error}, so trial {self._record.trial} starts again.")
        if not state:
            if self._record.status == "paused":
                notify(f"Trial {self._record.trial} has no checkpoint, so it starts again.")
            return
        # A worker does not wait for the driver's verdict on its network, so one that was refused may have left this.
        if self._signature and state.get("signature") and difference(Signature(**state["signature"]), self._signature):
            return notify(f"Trial {self._record.trial} has a checkpoint of another network, so it starts again.")
        has_outside_code = self._signature or references_in({}, self._record.train)
        if has_outside_code and not self._record.curve:  # no record says which code wrote it
            return
        if not trainer.can_restore(state):
            return notify(
                f"Trial {self._record.trial} starts again, as no checkpoint holds the objects that its code changes. "
                "Keep such state in buffers, or in plain attributes of a layer."
            )
        trainer.restore(state)
        self._curve = [Epoch(**epoch) for epoch in upgraded_curve(state["curve"], state.get("format_version", 1))]

    def _read_checkpoint(self) -> dict[str, Any] | None:
        saved = self._context.storage.read(checkpoint_name(self._record))
        return torch.load(io.BytesIO(saved), map_location="cpu", weights_only=True) if saved else None

    def _save(self, trainer: Trainer) -> Work[None]:
        if self._shared.rank == 0:
            ours = {"format_version": FORMAT_VERSION, "curve": [epoch.model_dump() for epoch in self._curve]}
            signature = {"signature": self._signature and self._signature.model_dump()}
            yield from self._shared.aside(self._write_checkpoint, trainer.state() | ours | signature)

    def _write_checkpoint(self, state: dict[str, Any]) -> None:
        torch.save(state, buffer := io.BytesIO())
        self._context.storage.write(checkpoint_name(self._record), buffer.getvalue())

    def _write_results(self, weights: dict[str, Any], predictions: dict[str, Predictions]) -> None:
        if self._record.phase == "main":
            apart = {name: tensor.contiguous().clone() for name, tensor in weights.items()}  # tied ones too
            self._context.storage.write(weights_name(self._record), safetensors.torch.save(apart))
        self._context.storage.write(predictions_name(self._record), encode(predictions))


def _scored(labels: np.ndarray, logits: np.ndarray, with_auc: bool) -> tuple[Predictions, Scores]:
    predictions = predictions_from(labels, logits, with_auc)
    return predictions, all_scores(labels, predictions)
