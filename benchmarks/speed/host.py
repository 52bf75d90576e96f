"""The host's work for a step, which bounds how fast a GPU can be fed: `python -m benchmarks.speed.host`.

It needs no GPU. A real worker runs a trial on a card whose replays do nothing. The pixels count as lying there, and
chunks are as long as they are on a GPU. The time is that of the quickest epoch.
"""

import math
import tempfile
from contextlib import closing
from types import SimpleNamespace
from typing import Any
from unittest.mock import MagicMock, patch

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ablate.data.dataset import Dataset, Split
from ablate.data.images.preparation import Preparation
from ablate.execution.executor import LaunchContext, TrialData
from ablate.execution.resources import Resources
from ablate.execution.storage import CheckpointStorage
from ablate.execution.workers.worker import Worker
from ablate.plan.loading import load_study
from ablate.plan.planner import Planner
from ablate.schedulers.scheduler import Task
from ablate.study.train import TrainSpec
from ablate.training import lanes
from ablate.training.batches import batches as module
from ablate.training.batches.batches import Batches, Chunk
from ablate.training.batches.draws import Span
from ablate.training.graph import Replayer
from ablate.training.lanes import CudaLane, Lane
from ablate.training.step import Step

BATCH, EPOCHS = 64, 7
LAUNCH_MS = 0.01  # assumed for each operation or copy that reaches a GPU; a view is taken to cost a fifth of that
FULL = {"flip": True, "randaugment": 9, "mixup": 0.8, "cutmix": 1.0, "erasing": 0.25}
RECIPES: dict[str, dict[str, object]] = {
    "none": {},
    "pad crop and flip": {"crop": "pad", "flip": True},
    "full, pad crop": {"crop": "pad", **FULL},
    "full, resized crop": {"crop": "resized", **FULL},
}


class Counted(TorchDispatchMode):
    launches = views = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.views += func.is_view
        self.launches += not func.is_view
        return func(*args, **(kwargs or {}))


def made_up(count: int, channels: int, side: int, classes: int = 100) -> Dataset:
    rng = np.random.default_rng(0)
    pixels = rng.integers(256, size=(count, channels, side, side), dtype=np.uint8)
    split = Split(pixels, rng.integers(classes, size=count), np.zeros(count, np.uint64), False)
    preparation = Preparation(image_size=(side, side), channels=channels, fit="stretch")
    return Dataset(
        list(map(str, range(classes))),
        preparation,
        [0.5] * channels,
        [0.3] * channels,
        "",
        split,
        split.take(np.arange(1)),
    )


class IdleLane(CudaLane):
    def __init__(self) -> None:
        with patch.object(lanes, "cuda", MagicMock()):
            super().__init__(0)
        event = SimpleNamespace(query=lambda: True)
        self._stream = SimpleNamespace(query=lambda: True, record_event=lambda: event, synchronize=lambda: None)

    entered = Lane.entered

    def replay(self) -> None:
        pass


def _no_pixels(batches: Batches, span: Span, *_: object) -> Chunk:
    steps, batch_size = span.batches.shape
    return Chunk(torch.empty(steps, 0), torch.empty(steps, 0), batch_size)


def _as_if_captured(replayer: Replayer, lane: CudaLane) -> list[None]:
    replayer._gradients = []
    return []


def epoch_ms(dataset: Dataset, train: dict[str, object]) -> float:
    """What is left is the order, every draw, their packing for the device, the rates, and the worker's turns."""
    study = load_study({"model": {"embed_dim": 8, "depths": [1]}, "train": train | {"epochs": EPOCHS + 1}})
    record = Planner(study, dataset.channels, len(dataset.classes)).candidate({}).record(0, 0)
    with (
        tempfile.TemporaryDirectory() as scratch,
        patch.object(Batches, "_made", _no_pixels),
        patch.object(Step, "__call__", lambda *_: []),
        patch.object(Replayer, "_captured", _as_if_captured),
        patch("ablate.execution.workers.worker.new_lane", lambda _: IdleLane()),
        closing(
            Worker(
                LaunchContext(
                    {None: TrialData(dataset)}, {}, CheckpointStorage.at(scratch, "s"), "accuracy", study.spec.resources
                )
            )
        ) as worker,
    ):
        worker.join(Task(record, EPOCHS), Resources(graphs=True))
        while not ((events := worker.advance(1)) and events[-1].is_last):
            pass
    return 1000 * min(epoch.seconds for epoch in events[-1].curve)


def per_step(dataset: Dataset, train: dict[str, object]) -> tuple[float, float, float]:
    """Milliseconds without the tensor operations, those that are launched, and milliseconds with their launches."""
    steps = math.ceil(len(dataset.train) / BATCH)
    with (
        patch.object(module, "_free_bytes", lambda _: math.inf),
        patch.object(module, "CPU_CHUNK_BYTES", module.GPU_CHUNK_BYTES),
    ):
        batches = Batches(dataset, "cpu")
        with Counted() as counted:
            for _ in batches.train(TrainSpec.model_validate(train), 0, 0):
                pass
        host = epoch_ms(dataset, train)
    launching = LAUNCH_MS * (counted.launches + counted.views / 5)
    return host / steps, counted.launches / steps, (host + launching) / steps


def main() -> None:
    torch.set_num_threads(1)
    print(f"Per step of {BATCH} images of 32 px; a launch is taken to cost {LAUNCH_MS} ms.")
    print("| Images | Augmentation | Host, ms | Launches | With launches, ms |\n|---|---|--:|--:|--:|")
    for name, channels in (("colour", 3), ("grey", 1)):
        dataset = made_up(45_000, channels, 32)
        for augmentation, settings in RECIPES.items():
            host, launches, total = per_step(dataset, {"batch_size": BATCH, **settings})
            print(f"| {name} | {augmentation} | {host:.4f} | {launches:.1f} | {total:.4f} |")


if __name__ == "__main__":
    main()
