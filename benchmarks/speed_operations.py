"""Operations in a step. On a GPU each is a launch, and a small trial's time goes to those."""

from collections import Counter
from collections.abc import Callable
from itertools import count
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ablate.data.dataset import Dataset, open_dataset
from ablate.models.families import architecture_of
from ablate.study.data import DataSpec
from ablate.study.train import TrainSpec
from ablate.training.batches.batches import Batches
from ablate.training.device import best_device, configure_process
from ablate.training.optim.scaled_muon import ScaledMuon
from ablate.training.trainer import Trainer
from benchmarks.speed_steps import Step, in_turns

STEPS = {
    "`scaled_muon`, padding": ("scaled_muon", True),
    "`scaled_muon`, a shape at a time": ("scaled_muon", False),
    "`adamw`": ("adamw", False),
}
KINDS = ("operations", "casts", "copies")
NO_WORK = ("empty", "empty_like", "new_empty", "empty_strided", "_unsafe_view", "_pin_memory", "is_pinned")


class _Counting(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), func.overloadpacket.__name__
        if func.namespace == "aten" and not func.is_view and name not in NO_WORK:
            self.counts["operations"] += 1
            if name == "_to_copy":
                self.counts["casts" if result.device == args[0].device else "copies"] += 1
        return result


def counted(work: Callable[[], object]) -> Counter[str]:
    """The `operations` that are no mere view, and the `casts` and the `copies` between devices among them."""
    with _Counting() as counting:
        work()
    return counting.counts


def default_step(dataset: Dataset, optimizer: str, pads: bool, dtype: torch.dtype | None = None) -> Step:
    """A trial's own, for the default model, once the optimiser has made its state."""
    architecture = architecture_of({}, dataset.image_size, dataset.channels, len(dataset.classes))
    trainer = Trainer(architecture, TrainSpec(optimizer=optimizer), 0, Batches(dataset, best_device()))
    trainer.step.dtype = dtype or trainer.step.dtype
    if isinstance(trainer.step.optimizer, ScaledMuon):
        trainer.step.optimizer.pads_small_matrices = pads
    steps = (step for _ in count() for step in trainer.steps())
    next(steps)
    return steps.__next__


def per_step(dataset: Dataset, optimizer: str, pads: bool = True) -> Counter[str]:
    return counted(default_step(dataset, optimizer, pads, torch.bfloat16))


def main() -> None:
    def row(name: str, counts: Any, time: str = "") -> None:
        print(f"| {name} |", *(f"{counts[kind]:.0f} |" for kind in KINDS), f"{time} |")

    configure_process(1)
    dataset = open_dataset(DataSpec(image_size=32, channels=3, fraction=0.16))
    times = in_turns([default_step(dataset, *step) for step in STEPS.values()], best_device())
    print("\n| Part of a step | Operations | Casts | Copies from the host | ms, in this device's precision |")
    print("|---|--:|--:|--:|--:|")
    for (name, step), seconds in zip(STEPS.items(), times, strict=True):
        row(f"Model and {name}", per_step(dataset, *step), f"{1e3 * seconds:.1f}")
