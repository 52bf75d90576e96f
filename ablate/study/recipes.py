"""The defaults of `train` that follow from the optimiser, the level of augmentation, and any pretrained weights."""

from collections.abc import Mapping
from typing import Any

from ablate.registry import spelt_as
from ablate.study.train import LEVELS, OPTIMIZERS

# `adam`, `sgd` and `rmsprop` add the decay to the gradient, where AdamW's 0.05 would swamp it.
FROM_SCRATCH: dict[str, Any] = {
    "optimizer": "scaled_muon",
    "scaled_muon": {"lr": 5e-3, "weight_decay": 0.1},
    "adamw": {"lr": 5e-3, "weight_decay": 0.05},
    "adam": {"lr": 5e-3, "weight_decay": 0.0},
    "sgd": {"lr": 0.1, "weight_decay": 1e-4},
    "lamb": {"lr": 1e-2, "weight_decay": 0.05},
    "lion": {"lr": 2e-3, "weight_decay": 0.25},
    "nadamw": {"lr": 5e-3, "weight_decay": 0.05},
    "adan": {"lr": 2e-2, "weight_decay": 0.02},
    "adafactor": {"lr": 5e-3, "weight_decay": 0.05},
    "rmsprop": {"lr": 6e-4, "weight_decay": 0.0},
    "muon": {"lr": 1e-2, "weight_decay": 0.05},
}
# A rate that spares the pretrained layers is too low for the new head.
FINE_TUNING: dict[str, Any] = {
    "optimizer": "adamw",
    "scaled_muon": {"lr": 1e-3, "weight_decay": 0.05, "head_lr_factor": 5},
    "adamw": {"lr": 3e-4, "weight_decay": 0.05, "head_lr_factor": 20},
    "adam": {"lr": 3e-4, "weight_decay": 0.0, "head_lr_factor": 20},
    "sgd": {"lr": 6e-3, "weight_decay": 1e-4, "head_lr_factor": 20},
    "lamb": {"lr": 3e-3, "weight_decay": 0.05, "head_lr_factor": 20},
    "lion": {"lr": 1e-4, "weight_decay": 0.25, "head_lr_factor": 20},
    "nadamw": {"lr": 3e-4, "weight_decay": 0.05, "head_lr_factor": 20},
    "adan": {"lr": 1e-3, "weight_decay": 0.02, "head_lr_factor": 20},
    "adafactor": {"lr": 3e-4, "weight_decay": 0.05, "head_lr_factor": 20},
    "rmsprop": {"lr": 4e-5, "weight_decay": 0.0, "head_lr_factor": 20},
    "muon": {"lr": 6e-4, "weight_decay": 0.05, "head_lr_factor": 20},
}
RECIPES = {"from_scratch": FROM_SCRATCH, "fine_tuning": FINE_TUNING}

AUGMENTATION_KEYS = ("crop", "flip", "randaugment", "mixup", "cutmix", "erasing")
# A study names these, so they never change.
LIGHT, MIXING = {"crop": "pad", "flip": True}, {"mixup": 0.8, "cutmix": 1.0}
AUGMENTATIONS: dict[str, dict[str, Any]] = {
    "light": LIGHT,
    "medium": LIGHT | MIXING,
    "strong": LIGHT | MIXING | {"randaugment": 9.0, "erasing": 0.25},
}


def tuned_as(optimizer: str) -> str | None:
    """Which of our tuned optimisers this is, also as `torch.optim:SGD`."""
    return spelt_as(optimizer.removeprefix("torch.optim:"), OPTIMIZERS)


def recipe_defaults(recipes: Mapping[str, Any], model: Mapping[str, Any], train: Mapping[str, Any]) -> dict[str, Any]:
    """For sections as a file has them. `recipes` is today's `RECIPES`, or those that a run began with."""
    level = AUGMENTATIONS.get(spelt_as(str(train.get("augment")), LEVELS) or "none", {})
    recipe = recipes.get("fine_tuning" if model.get("weights") or model.get("pretrained") else "from_scratch")
    if not recipe:
        return dict(level)
    # Any other gets Adam's, which has no decay: there is no telling how it would apply one.
    optimizer = tuned_as(str(train.get("optimizer", recipe["optimizer"]))) or "adam"
    return {"optimizer": recipe["optimizer"], **recipe.get(optimizer, {}), **level}
