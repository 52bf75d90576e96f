"""The part `time`. It is not in `__main__`, which a spawned process does not import."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np

from ablate.training.device import configure_process
from benchmarks.recipe.runs import Result, header, images, mean, row, trial
from benchmarks.recipe.tables import SEEDS
from benchmarks.speed.peers import Shape, timm_swin

PEER_RATES = 1.5e-3, 3e-3, 6e-3  # to begin with


def shape_for(folder: str) -> Shape:
    dataset = images(folder).dataset
    return Shape("", 32, 4, 32, (2, 2), (2, 4), 4, 64, 2, dataset.channels, len(dataset.classes))


def peer(folder: str, epochs: int, lr: float) -> Result:
    """In our loop, with our batches and fused AdamW, so that the peer loses no time to a DataLoader."""
    configure_process(1)
    shape = shape_for(folder)
    train = {"epochs": epochs, "batch_size": shape.batch_size, "optimizer": "adamw", "lr": lr}
    return trial(images(folder), {}, train, SEEDS[0], partial(timm_swin, shape))


def ours(folder: str, epochs: int) -> Result:
    shape = shape_for(folder)
    model, train = shape.section("attention") | {"init": "scaled"}, {"epochs": epochs, "batch_size": shape.batch_size}
    return mean(trial(images(folder), model, train, seed) for seed in SEEDS)


def time_to_accuracy(folder: str, peer_epochs: int, processes: int) -> None:
    low, middle, high = PEER_RATES
    run = partial(peer, folder, peer_epochs)
    timed = run(middle)  # a step takes as long at any rate, so only this run needs the machine to itself
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        below, above = (pool.map if processes > 1 else map)(run, (low, high))
    accuracies = {low: below.accuracy, middle: timed.accuracy, high: above.accuracy}
    # Until a worse rate lies on each side of the best. NaN diverged, and a tie goes to the earlier rate.
    while (best := max(accuracies, key=lambda lr: np.nan_to_num(accuracies[lr]))) in (min(accuracies), max(accuracies)):
        lr = 2 * best if best == max(accuracies) else best / 2
        accuracies[lr] = run(lr).accuracy
    target = accuracies[best]
    header("Recipe", "Epochs", "Accuracy", "CPU time, s")
    for lr, accuracy in sorted(accuracies.items()):
        row(f"timm's Swin, AdamW at {lr:g}", peer_epochs, accuracy, timed.seconds if lr == middle else "")
    for epochs in range(1, peer_epochs + 1):  # whole runs, as the schedule depends on a run's length
        result = ours(folder, epochs)
        row(f"ablate's default, mean of {len(SEEDS)} seeds", epochs, result.accuracy, result.seconds)
        if result.accuracy >= target:
            print(f"\nThe default reaches {target:.1f}% in {timed.seconds / result.seconds:.1f} times less CPU time.")
            return
    print(f"\nThe default does not reach {target:.1f}%.")
