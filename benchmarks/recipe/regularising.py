"""`train.augment: auto` against the named levels, and what a teacher gains."""

import tempfile
from pathlib import Path
from statistics import fmean, stdev

import ablate
from ablate.commands.export import export_run
from ablate.plan.augmenting import automatic_augmentation
from ablate.study.recipes import AUGMENTATIONS
from ablate.training.batches.batches import Batches
from benchmarks.recipe.runs import digits, header, images, row, trial

LEVELS = {"none": {}} | AUGMENTATIONS
MODEL = {"block": "spatial_mlp", "embed_dim": 24, "mlp_ratio": 2}
LONG = 200_000  # images seen, from which one seed must do


def compare_levels(name: str, data: Batches, epochs: int) -> None:
    chosen, _ = automatic_augmentation(data.dataset, epochs)
    seeds = range(1 if epochs * len(data.dataset.train) > LONG else 3)

    def cell(keys: dict[str, object]) -> str:
        scores = [trial(data, MODEL, {"epochs": epochs, "batch_size": 64} | keys, seed).accuracy for seed in seeds]
        return f"{fmean(scores):.1f} ± {stdev(scores):.1f}" if len(scores) > 1 else f"{scores[0]:.1f}"

    cells = [cell(keys) for keys in LEVELS.values()]
    same = [found for found, keys in zip(cells, LEVELS.values(), strict=True) if keys == chosen]
    row(name, epochs, *cells, same[0] if same else cell(chosen), ", ".join(sorted(chosen)) or "none")


def augmentation(folder: str) -> None:
    header("Data", "Epochs", *LEVELS, "auto", "It chose")
    sets = {"Colour": images(folder), "A tenth": images(folder, fraction=0.1)}
    sets |= {"Fashion-MNIST": images("fashion_mnist_sample"), "Digits": digits()}
    for name, data in sets.items():
        for epochs in (4, 40):
            compare_levels(name, data, epochs)


def distillation(folder: str) -> None:
    shared = {"data": {"source": folder}, "train": {"epochs": 8, "batch_size": 64, "augment": "light"}}
    header("Model", "FLOPs", "Accuracy")
    with tempfile.TemporaryDirectory() as scratch:
        big, export, small = (Path(scratch, name) for name in ("big", "export", "small"))
        teacher = ablate.run_study(shared | {"model": MODEL | {"embed_dim": 48}}, big, in_process=True).trials
        export_run(big, export, None, {}, onnx=False)
        ablation = {"arms": {"alone": {}, "taught": {"train.teacher": str(export)}}, "seeds": 3}
        content = shared | {"model": MODEL | {"embed_dim": 16}, "ablation": ablation}
        students = ablate.run_study(content, small, in_process=True).trials
    row("Teacher", int(teacher.flops[0]), 100 * teacher.accuracy[0])
    for arm, trials in students.groupby("arm"):
        row(
            str(arm), int(trials.flops.min()), f"{100 * trials.accuracy.mean():.1f} ± {100 * trials.accuracy.std():.1f}"
        )
