"""The tables of docs/benchmarks.md. Each takes the folder of a data set of colour images."""

import math
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import timm

from ablate.plan.loading import load_study
from ablate.plan.planner import Planner
from ablate.plan.survey import survey
from ablate.study.recipes import FROM_SCRATCH
from ablate.study.train import OPTIMIZERS
from ablate.training.batches.batches import Batches
from benchmarks.recipe.regularising import augmentation, distillation
from benchmarks.recipe.runs import Section, digits, header, images, mean, row, trial

BLOCKS = ("attention", "spatial_mlp")
SEEDS = (0, 1, 2)
OLD_START, OLD_TRAIN = {"init": "conv_default"}, {"optimizer": "adamw"}
VIT = {"depths": [4], "heads": 2, "window_size": "global", "position": "absolute", "pool": "token"}
PRETRAINED = {
    "vit_tiny_16": "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k",
    "swin_tiny": "timm/swin_tiny_patch4_window7_224.ms_in1k",
}


def small(block: str, width: int) -> dict[str, object]:
    return {"block": block, "embed_dim": width, "mlp_ratio": 2}


def over_seeds(data: Batches, model: Section, train: Section, seeds: tuple[int, ...] = SEEDS) -> float:
    return mean(trial(data, model, train, seed) for seed in seeds).accuracy


def accuracy(folder: str) -> None:
    header("Block", *(f"Seed {seed}" for seed in SEEDS), "Mean")
    for block in BLOCKS:
        results = [trial(images(folder), small(block, 32), {"epochs": 3, "batch_size": 64}, seed) for seed in SEEDS]
        row(block, *(result.accuracy for result in [*results, mean(results)]))


def small_data(folder: str) -> None:
    header("Data", "Model", "Default", "Old recipe")
    models = {block: small(block, 24) for block in BLOCKS} | {"ViT": small("attention", 24) | VIT}
    sets = [("Digits", digits(), SEEDS), (f"5% of {Path(folder).name}", images(folder, fraction=0.05), (100,))]
    for (name, data, seeds), (title, model) in product(sets, models.items()):
        row(name, title, over_seeds(data, model, {}, seeds), over_seeds(data, model | OLD_START, OLD_TRAIN, seeds))


def widths(folder: str) -> None:
    """Seed 0, and the mean of all seeds where that alone puts the default over a point behind."""
    header("Block", "Width", "Seeds", "Half", "Default", "Double")
    rates = [factor * FROM_SCRATCH["scaled_muon"]["lr"] for factor in (0.5, 1, 2)]
    recipes = [{"epochs": 1, "batch_size": 64, "lr": lr} for lr in rates]
    for block, width in product(BLOCKS, (8, 32, 64)):
        for seeds in (SEEDS[:1], SEEDS):
            scores = [over_seeds(images(folder), small(block, width), train, seeds) for train in recipes]
            row(block, width, len(seeds), *scores)
            if max(scores) - scores[1] <= 1:
                break


def random_models(folder: str) -> None:
    study = load_study(Path(__file__).parents[2] / "search_spaces" / "swin_mlp.yaml")
    models = [each.model.model_dump(exclude_none=True) for each in survey(Planner(study, 1, 10), enough=29).candidates]
    scores = [trial(images(study.spec.data.source, fraction=0.4), model, {"epochs": 1}, 0).accuracy for model in models]
    finite = [score for score in scores if not math.isnan(score)] or [math.nan]
    header("Models", "Diverged", "Worst", "Best")
    row(len(scores), sum(map(math.isnan, scores)), min(finite), max(finite))


def long_run(folder: str) -> None:
    header("Block", "Default", "Old recipe")
    data, train = images(folder, fraction=0.1), {"epochs": 40, "crop": "pad", "flip": True}
    for block in BLOCKS:
        model = small(block, 16)
        row(block, trial(data, model, train, 0).accuracy, trial(data, model | OLD_START, train | OLD_TRAIN, 0).accuracy)


def optimizers(folder: str) -> None:
    header("Optimiser", "Accuracy")
    for name in OPTIMIZERS:
        train = {"optimizer": name, "epochs": 2}
        row(name, trial(images(folder, fraction=0.1), small("spatial_mlp", 24), train, 0).accuracy)


def fine_tuning(folder: str) -> None:
    header("Model", "Default", "With `head_lr_factor: 1`")
    whole = images(folder, fraction=0.015, image_size=64).dataset
    data = Batches(replace(whole, val=whole.val.take(np.arange(0, len(whole.val), 4))), "cpu")
    resnet = partial(timm.create_model, "resnet18.a1_in1k", pretrained=True, num_classes=len(whole.classes))
    models = {name: ({"preset": name, "weights": weights}, None) for name, weights in PRETRAINED.items()}
    for name, (model, build) in (models | {"resnet18": ({"pretrained": True}, resnet)}).items():
        row(name, *(trial(data, model, train, 100, build).accuracy for train in ({}, {"head_lr_factor": 1})))


def cnn(folder: str) -> None:
    header("Optimiser", "Rate", "Accuracy")
    data = images(folder, fraction=0.25)
    build = partial(timm.create_model, "resnet10t", num_classes=len(data.dataset.classes), channels=(16, 32, 64, 128))
    for name, lr in [*product(["scaled_muon"], (2.5e-3, 5e-3, 1e-2)), *product(["adamw"], (1.5e-3, 5e-3))]:
        train = {"epochs": 2, "optimizer": name, "lr": lr, "weight_decay": 0.05}
        row(name, f"{lr:g}", trial(data, {}, train, 100, build).accuracy)


TABLES = {
    table.__name__: table
    for table in (
        accuracy,
        small_data,
        widths,
        random_models,
        long_run,
        optimizers,
        fine_tuning,
        cnn,
        augmentation,
        distillation,
    )
}
