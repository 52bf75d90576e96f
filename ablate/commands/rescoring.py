"""The scores behind `ablate evaluate`, and their table."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch

from ablate.analysis.metrics import FACTS, predictions_from
from ablate.analysis.stats.images import ImageEffects, largest_weight
from ablate.analysis.stats.samples import Sample
from ablate.console import notify
from ablate.data.dataset import Dataset, Split
from ablate.errors import RunFailed
from ablate.formatting import FLOPS_MEANING, counted, listed, quantity
from ablate.models.export.config import Config
from ablate.registry import METRICS
from ablate.report.tables.notes import level
from ablate.report.tables.table import Table
from ablate.store.predictions import Predictions
from ablate.training.batches.batches import Batches
from ablate.training.predictor import forward_of

if TYPE_CHECKING:
    from ablate.commands.evaluate import StoredModel


def scores_table(
    title: str, rows: list[tuple["StoredModel", Split]], metric: str, alpha: float, device: torch.device
) -> Table:
    """Each model comes with the images as it sees them."""
    scored = []
    for number, (model, split) in enumerate(rows, 1):
        notify(f"[{number}/{len(rows)}] {model.name}")
        seeds = [[_predictions(*load(), model, split, device) for load in folds] for folds in model.seeds]
        scored.append({name: _sample(seeds, split, name) for name in FACTS})
    return _table(title, [model for model, _ in rows], scored, rows[0][1], metric, alpha)


def _predictions(
    net: torch.nn.Module, config: Config, model: "StoredModel", split: Split, device: torch.device
) -> Predictions:
    (forward, size), steps = forward_of(net, device, config), config.preprocessing
    dataset = Dataset(model.classes, model.preparation, steps.mean, steps.std, "", train=replace(split), val=split)
    batches = Batches(dataset, "cpu", keeps_pixels=False).evaluate(split, size)
    logits = np.concatenate([forward(images.numpy()) for images, _ in batches])
    if not np.isfinite(logits).all():
        raise RunFailed(f"{model.name} gives NaN or infinity on these images, so it has no score")
    return predictions_from(split.labels, logits)


def _sample(seeds: list[list[Predictions]], split: Split, metric: str) -> Sample:
    """A seed's score is the mean of its folds'."""
    if metric == "auc" and len(np.unique(split.labels)) < 2:
        return Sample(())
    values = [np.mean([METRICS[metric](split.labels, fold) for fold in folds], axis=0) for folds in seeds]
    effects = ImageEffects.of(values, split.groups, largest_weight(metric, split.labels))
    scores = tuple(float(each.mean()) for each in values)
    if len(scores) == 1 and len(effects.effects) > 1:
        scores *= 2  # with no spread between seeds, the interval is that of these weights, over the images alone
    return Sample(scores, find_images=lambda: effects)


def _table(
    title: str, models: list["StoredModel"], scored: list[dict[str, Sample]], split: Split, first: str, alpha: float
) -> Table:
    """`first` is the metric that the models were compared by."""
    table = Table(title)
    table.add_column("Arm" if "arm" in models[0].facts else "Model", [model.name for model in models], numeric=False)
    if "flops" in models[0].facts:
        table.add_column("FLOPs", [quantity(model.facts["flops"]) for model in models])
        table.add_column("Params", [quantity(model.facts["params"]) for model in models])
    table.add_column("Seeds", [str(len(model.seeds)) for model in models])
    for metric in dict.fromkeys([first, *FACTS]):
        table.add_column(FACTS[metric].title, [samples[metric].mean_text(alpha) for samples in scored])
    for model, samples in zip(models, scored, strict=True):
        row = model.facts | {"n": len(model.seeds), "images": len(split)}
        for name, sample in {"score": samples[first], **samples}.items():
            row[name] = sample.mean
            row[f"{name}_low"], row[f"{name}_high"] = sample.interval(alpha)
        table.values.append(row)
    groups = "" if split.groups is None else f" in {counted(len(np.unique(split.groups)), 'group')}"
    table.add_note(
        f"On {counted(len(split), 'image')}{groups}. The {level(alpha)} intervals cover the choice of these, "
        "and of seeds where there are several"
    )
    table.add_note("Images that a model was trained on are not left out, and would flatter it")
    if any(len(model.seeds[0]) > 1 for model in models):
        table.add_note("A seed's score is the mean over the models of its folds")
    if absent := [name for label, name in enumerate(models[0].classes) if label not in split.labels]:
        table.add_note(f"There are no images of {listed(absent)}, so means over classes differ from validation's")
    table.add_note(FLOPS_MEANING)
    return table
