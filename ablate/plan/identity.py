"""A trial's key: a hash of what it computes, which no later setting or default changes."""

import hashlib
import json
from typing import Any

from ablate.models.family import Architecture
from ablate.study.defaults import BEFORE_IT_EXISTED, present_defaults
from ablate.study.train import TrainSpec

# Any other setting joins a key only where it differs from what ablate did before it had that setting.
ALWAYS_IN_KEY = {
    *("epochs", "batch_size", "lr", "optimizer", "weight_decay", "schedule", "warmup", "warmup_epochs", "min_lr"),
    *("label_smoothing", "clip_grad", "crop", "flip", "randaugment", "mixup", "cutmix", "erasing", "precision"),
}


def on_dataset(key: str, dataset: str | None) -> str:
    """In a run of several data sets, the same settings on another are another trial."""
    return hashlib.sha256(f"{key} {dataset}".encode()).hexdigest()[:16] if dataset else key


def trial_key(
    architecture: Architecture,
    train: TrainSpec,
    weights_digest: str | None,
    normalise: Any,
    teacher_digest: str | None = None,
) -> str:
    recipe = {
        name: value
        for name, value in train.model_dump(mode="json").items()
        if name in ALWAYS_IN_KEY or value != BEFORE_IT_EXISTED.get(key := f"train.{name}", present_defaults()[key])
    }
    if not train.has_own_augmentation:  # a level is no more than the keys that it has set
        recipe.pop("augment", None)
    if teacher_digest:  # in place of where it lies
        recipe["teacher"] = teacher_digest
    if normalise != BEFORE_IT_EXISTED["model.normalise"]:
        recipe["normalise"] = normalise
    text = json.dumps([architecture.identity(), recipe, weights_digest], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]
