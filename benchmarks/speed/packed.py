"""Whole studies on one device, beside the best that timm gives: eager and compiled, alone and in several processes.

Ours is a real ablation in this process, which builds, augments, clips, scores and saves. timm takes a bare step with
fused AdamW on one batch, and its time to compile is shown and not counted. The images are noise.
"""

import multiprocessing
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ablate.execution import run
from ablate.execution.resources import Resources
from ablate.execution.workers.inline import InlineExecutor
from ablate.plan.loading import study_for_run
from ablate.training.device import best_device, configure_process
from benchmarks.speed.peers import Shape
from benchmarks.speed.steps import PEERS, SHAPES, seconds, stepper

PEER_SECONDS = 2
SPAWN = multiprocessing.get_context("spawn")


@dataclass(frozen=True)
class Case:
    shape: Shape
    block: str
    optimizer: str
    trials: int
    epochs: int
    steps: int  # in an epoch
    processes: int  # of the peer's, where it runs in several


CIFAR_SWIN = Shape("CIFAR Swin", 32, 2, 96, (2, 6, 4), (3, 6, 12), 4, 128, mlp_ratio=2, classes=100)
SWIN_T = replace(SHAPES[2], batch_size=128)
CASES = {
    "tiny": Case(SHAPES[0], "attention", "scaled_muon", trials=32, epochs=10, steps=300, processes=6),
    "cifar": Case(CIFAR_SWIN, "attention", "adamw", trials=8, epochs=4, steps=300, processes=3),
    "swin_t": Case(SWIN_T, "attention", "adamw", trials=2, epochs=10, steps=40, processes=1),
    "swin_mlp_t": Case(SWIN_T, "spatial_mlp", "adamw", trials=2, epochs=10, steps=40, processes=1),
}


def for_a_cpu(case: Case) -> Case:
    """Only to rehearse."""
    shape = replace(case.shape, batch_size=2 if case.shape is SWIN_T else 8, classes=2)
    return replace(case, shape=shape, trials=min(case.trials, 2), epochs=2, steps=2, processes=min(case.processes, 2))


class OneWorker(InlineExecutor):
    """It takes as many trials at once as a worker on Ray does."""

    def capacity(self, typical: Resources) -> int:
        self.crowd = typical.crowd
        return typical.crowd

    @contextmanager
    def started(self, *arguments: Any) -> Iterator[None]:
        start = time.perf_counter()
        with super().started(*arguments):
            yield
        self.seconds = time.perf_counter() - start


def ours(case: Case, compile: str) -> dict[str, float]:
    """Seconds for a step, over all trials."""
    shape, rng, images = case.shape, np.random.default_rng(0), case.steps * case.shape.batch_size
    with tempfile.TemporaryDirectory() as scratch:
        arrays = {}
        for split, count in (("train", images), ("val", max(images // 10, 2))):
            size = count, shape.image_size, shape.image_size, shape.channels
            arrays |= {f"{split}_images": rng.integers(256, size=size, dtype=np.uint8)}
            arrays |= {f"{split}_labels": np.arange(count) % shape.classes}
        np.savez(data := Path(scratch, "noise.npz"), **arrays)
        train = {"epochs": case.epochs, "batch_size": shape.batch_size, "optimizer": case.optimizer, "lr": 1e-4}
        content = {
            "data": {"source": str(data), "image_size": shape.image_size},
            "model": shape.section(case.block),
            "train": train | {"crop": "pad", "flip": True},
            "space": {"train.lr": {"choice": [1e-4 + 1e-6 * trial for trial in range(case.trials)]}},
            "ablation": {"design": "grid", "seeds": 1},
            "resources": {"compile": compile},
        }
        study, folder = study_for_run(content, (), Path(scratch, "run"))
        run.run_into(study, folder, worker := OneWorker(), lambda folder: None, retry_failed=False)
        curves = [record.curve for record in folder.read().records]
    later = np.mean([epoch.seconds for curve in curves for epoch in curve[1:]]) / case.steps
    whole = worker.seconds / (sum(map(len, curves)) * case.steps)
    title = f"ours, `compile: {compile}`, {len(curves)} trials, {min(worker.crowd, len(curves))} at a time"
    return {f"{title}, start to end": whole, f"{title}, after their first epochs": float(later)}


def _peer_process(case: Case, compiled: bool, barrier: Any) -> tuple[float, float]:
    """The seconds until it is warm, and then its steps a second."""
    configure_process(1)
    device, net, start = best_device(), PEERS[case.block][1](case.shape), time.perf_counter()
    if compiled:  # with its CUDA graphs where launches are the limit
        net.compile(dynamic=False, mode="reduce-overhead" if case.shape.image_size < 100 else None)
    step = stepper(net, case.shape, device)
    for _ in range(2):
        seconds(step, device)
    ready, times = time.perf_counter() - start, []
    barrier.wait(900)
    end = time.perf_counter() + PEER_SECONDS
    while time.perf_counter() < end:
        times.append(seconds(step, device))
    return ready, len(times) / sum(times)


def peer(case: Case, compiled: bool, processes: int) -> tuple[float, float]:
    with SPAWN.Manager() as manager, ProcessPoolExecutor(processes, SPAWN) as pool:
        barrier = manager.Barrier(processes)
        running = [pool.submit(_peer_process, case, compiled, barrier) for _ in range(processes)]
        ready, rates = zip(*(process.result() for process in running), strict=True)
    return max(ready), 1 / sum(rates)


def compare(name: str) -> None:
    on_gpu = best_device().type == "cuda"
    case = CASES[name] if on_gpu else for_a_cpu(CASES[name])
    timings = []
    for compile in ("never", "always") if on_gpu and case.shape is SWIN_T else ("never",):
        with ProcessPoolExecutor(1, SPAWN) as fresh:  # which gives the card's memory back
            timings.append(fresh.submit(ours, case, compile).result())
    mine = [min(steps) for steps in zip(*(timing.values() for timing in timings), strict=True)]
    print(f"\n{case.shape.name}, {case.block}, batch {case.shape.batch_size}, {case.optimizer}\n")
    print("| | ms a step | Over our best, start to end | Over our best, later |\n|---|--:|--:|--:|")
    for title, step in (row for timing in timings for row in timing.items()):
        print(f"| {title} | {1e3 * step:.2f} | | |", flush=True)
    for compiled in (False, True) if on_gpu or name == "tiny" else (False,):  # a CPU compiles for too long
        for processes in sorted({1, case.processes}):
            ready, step = peer(case, compiled, processes)
            title = f"{PEERS[case.block][0]}, {f'compiled in {ready:.0f} s' if compiled else 'eager'}, × {processes}"
            print(f"| {title} | {1e3 * step:.2f} |", *(f"{step / each:.2f} |" for each in mine), flush=True)


def main() -> None:
    for name in CASES:
        compare(name)
