"""The defaults of `train` that depend on the optimiser, and on whether the model starts from pretrained weights."""

from collections.abc import Mapping
from typing import Any

from ablate.registry import spelt_as
from ablate.study.train import OPTIMIZERS

# `adam`, `sgd` and `rmsprop` add the decay to the gradient, where AdamW's 0.05 would swamp it.
FROM_SCRATCH: dict[str, Any] = {
    "optimizer": "scaled_muon",
    "scaled_muon": {"lr": 5e-3, "weight_decay": 0.1},
    "adamw": {"lr": 5e-3, "weight_decay": 0.05},
    "adam": {"lr": 5e-3, "weight_decay": 0.0},
    "sgd": {"lr": 0.1, "weight_decay": 1e-4},
    "lamb": {"lr": 2e-2, "weight_decay": 0.05},
    "lion": {"lr": 1e-3, "weight_decay": 0.25},
    "nadamw": {"lr": 5e-3, "weight_decay": 0.05},
    "adan": {"lr": 1e-2, "weight_decay": 0.02},
    "adafactor": {"lr": 5e-3, "weight_decay": 0.05},
    "rmsprop": {"lr": 3e-4, "weight_decay": 0.0},
    "muon": {"lr": 2e-2, "weight_decay": 0.05},
}
FINE_TUNING = {"optimizer": "adamw"} | {
    name: FROM_SCRATCH[name] | {"lr": FROM_SCRATCH[name]["lr"] / 50} for name in OPTIMIZERS
}
RECIPES = {"from_scratch": FROM_SCRATCH, "fine_tuning": FINE_TUNING}


def recipe_defaults(recipes: Mapping[str, Any], model: Mapping[str, Any], train: Mapping[str, Any]) -> dict[str, Any]:
    """For sections as a file has them. `recipes` is today's `RECIPES`, or those that a run began with."""
    recipe = recipes.get("fine_tuning" if model.get("weights") or model.get("pretrained") else "from_scratch")
    if not recipe:
        return {}
    optimizer = spelt_as(str(train.get("optimizer", recipe["optimizer"])), OPTIMIZERS)
    return {"optimizer": recipe["optimizer"], **recipe.get(optimizer, {})}
